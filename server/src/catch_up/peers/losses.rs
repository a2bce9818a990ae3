//! What the failure of a link means.

use super::{Outage, Peers};
use crate::catch_up::now_us;
use crate::catch_up::peer::{Contact, Moment};
use crate::catch_up::stored::Duty;

/// Peers that fall silent within this time of each other have not failed by chance.
const TOGETHER_US: u64 = 3_000_000;

/// Clients that have sent a peer this node's keys so lately may still have been at it.
const STANDING_IN_US: u64 = 3_000_000;

/// Why a link has failed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    Silence,
    /// The other end has refused or closed the connection, which shows that the network works.
    Refusal,
    Myself,
    NoRecord,
}

impl Peers {
    /// Notes that a link, or an attempt at one, has failed. It began to wait at `began_us`.
    pub fn lose(&mut self, id: u64, loss: Loss, began_us: u64, cause: &str) {
        let now_us = now_us();
        self.forget_teller(id);
        let Some(peer) = self.list.get_mut(&id).filter(|peer| peer.contact != Contact::Myself)
        else {
            return;
        };
        peer.undefer();
        let (before, name) = (peer.contact, &peer.node.name);
        match (loss, before) {
            // A name that has been another node's may be out of date.
            (Loss::Myself, _) if peer.known.is_none() => peer.contact = Contact::Myself,
            (Loss::NoRecord, Contact::KeepsNoRecord) => {}
            (Loss::NoRecord, _) => {
                tracing::warn!(
                    "{name} keeps no record of changes ({cause}), so this node will not learn of \
                     those that it takes; run windrow with --cluster there"
                );
                peer.contact = Contact::KeepsNoRecord;
            }
            (_, Contact::Untried | Contact::Linked) => {
                tracing::warn!("out of contact with {name}: {cause}");
                // A question that was sent before a pause has timed out for that reason.
                let is_silent = loss == Loss::Silence
                    && before == Contact::Linked
                    && began_us > self.returned_us;
                peer.contact = Contact::Lost { at_us: now_us, is_silent };
            }
            _ => {}
        }
        if !peer.counts() {
            (peer.known, peer.seen, peer.duty) = (None, None, Duty::None);
        } else if before != Contact::Linked {
            peer.asked_us = began_us.max(peer.asked_us);
            if peer.down_us.is_none() && peer.seen_by.is_none() {
                peer.down_us = Some(now_us);
                self.signals.note_news();
            }
        }
        let has_changed = peer.contact != before;
        if peer.duty == Duty::Grace
            && peer.stood_in_us.is_some_and(|at_us| began_us < at_us + STANDING_IN_US)
        {
            tracing::warn!(
                "clients were still sending this node's keys to {}, so the items are hidden until it \
                 has told of its last changes",
                peer.node.name
            );
            let now = Moment { at_us: now_us, mark: self.store.mark() };
            peer.owe_backlog(Some(now.clone()), true, true);
            self.note_return(now, false);
        }
        if has_changed {
            self.signals.note_news();
            self.check_isolation(now_us);
        }
        self.publish();
    }

    /// One silent peer may have died. Several at once, with none left, mean that this node is cut off.
    fn check_isolation(&mut self, now_us: u64) {
        if self.list.values().any(|peer| peer.contact == Contact::Linked) {
            return;
        }
        let mut silent = 0;
        for peer in self.list.values_mut() {
            if let Contact::Lost { at_us, is_silent } = &mut peer.contact {
                peer.was_alone = true;
                silent += usize::from(*is_silent && now_us < *at_us + TOGETHER_US);
            }
        }
        if silent >= 2 {
            self.begin_outage(Outage::CutOff { began_us: now_us.saturating_sub(TOGETHER_US) });
        }
    }
}
