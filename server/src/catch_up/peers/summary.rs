//! What follows from the state of all peers: for the items, for the cores, and for those who ask.

use super::Peers;
use crate::catch_up::peer::{Contact, Peer};
use crate::catch_up::signals::{Gate, Summary};
use crate::catch_up::stored::{Duty, Known, SavedPeer};
use crate::catch_up::{Report, now_us};

impl Peers {
    /// Call this after every change.
    pub(super) fn publish(&mut self) {
        let (returned_us, held_until_us) = (self.returned_us, self.held_until_us());
        let is_excused =
            |peer: &Peer| !peer.is_awaited && peer.is_lost() && peer.asked_us >= returned_us;
        let owes = |peer: &Peer| peer.duty == Duty::Backlog && peer.hides;
        let is_waiting = self.list.values().any(|peer| owes(peer) && !is_excused(peer));
        if !is_waiting {
            for peer in self.list.values_mut().filter(|peer| owes(peer)) {
                (peer.duty, peer.is_excused) = (Duty::None, true);
            }
        }

        let others = || self.list.values().filter(|peer| peer.counts());
        let followed = || others().filter(|peer| peer.duty >= Duty::Grace && !peer.is_lost());
        let lost = || others().filter(|peer| peer.known.is_some());
        let is_alone = self.drops && lost().all(Peer::is_lost);
        let (gate, asked_us) = match followed().map(|peer| peer.asked_us).min() {
            Some(asked_us) => (Gate::Returned, asked_us),
            None => match lost().map(|peer| peer.asked_us).min() {
                Some(asked_us) if is_alone => (Gate::Alone, asked_us),
                _ => (Gate::Open, 0),
            },
        };
        let is_apart = others().any(|peer| peer.contact != Contact::Linked);
        let is_following = others().any(|peer| peer.duty != Duty::None && !peer.is_lost());
        let is_overdue = gate == Gate::Returned && self.overdue_us.is_some_and(|us| asked_us < us);
        let is_hiding = self.is_hiding_suspects && (is_waiting || is_overdue);
        let is_hiding_suspects = is_hiding || others().any(|peer| peer.deferred.is_some());
        if is_hiding && !self.is_hiding {
            self.store.narrow_hiding(false);
        }

        // The gate closes before the items are shown, and opens after they are hidden.
        self.store.pause_renewals(is_following);
        self.signals.publish(Summary {
            gate: if is_hiding { Gate::Hiding } else { gate },
            is_apart,
            returned_us,
            had_queue: self.queue_until_us.is_some(),
            asked_us,
            held_until_us,
            nodes: self.list.len(),
        });
        if std::mem::replace(&mut self.is_hiding_suspects, is_hiding_suspects)
            && !is_hiding_suspects
        {
            self.store.hide_before(None);
        }
        if std::mem::replace(&mut self.is_hiding, is_hiding) && !is_hiding {
            self.store.narrow_hiding(true);
            if self.overdue_us.take().is_none() {
                let seconds = (now_us() - returned_us) as f64 / 1e6;
                tracing::info!("caught up after {seconds:.2} s");
            }
        }
    }

    /// The names of the peers that keep the items hidden, and do not answer.
    pub fn awaited(&self) -> impl Iterator<Item = &str> {
        let is_awaited = |peer: &&Peer| peer.duty == Duty::Backlog && peer.is_awaited && peer.hides;
        let lost = self.list.values().filter(|peer| peer.is_lost());
        lost.filter(is_awaited).map(|peer| &*peer.node.name)
    }

    pub fn own(&self) -> Known {
        self.own
    }

    pub fn saved(&self) -> (u64, Vec<SavedPeer>) {
        (self.own.stamp, self.list.values().filter(|peer| peer.counts()).map(Peer::save).collect())
    }

    /// The fields that are not about peers are 0.
    pub fn report(&self) -> Report {
        let others = || self.list.values().filter(|peer| peer.counts());
        let count = |is: fn(&Peer) -> bool| others().filter(|peer| is(peer)).count() as u64;
        Report {
            is_hiding: self.is_hiding,
            is_dropping: others().any(|peer| peer.deferred.is_some()),
            outages: self.outages,
            in_contact: count(|peer| peer.contact == Contact::Linked),
            out_of_contact: count(|peer| peer.contact != Contact::Linked),
            awaited: self.awaited().count() as u64,
            followed: count(|peer| peer.duty != Duty::None && peer.contact == Contact::Linked),
            ..Report::default()
        }
    }
}
