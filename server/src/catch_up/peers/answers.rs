//! What to ask a peer next, and what its answer means.

use std::mem::take;

use super::{GRACE_US, Peers};
use crate::catch_up::dropper::{Order, Pass};
use crate::catch_up::messages::{Answer, Question};
use crate::catch_up::now_us;
use crate::catch_up::peer::{Contact, Deferred, Moment, Node, Peer};
use crate::catch_up::record::Position;
use crate::catch_up::stored::{Duty, SavedPeer};

/// How often the end of a record is asked for while deferred drops are made.
const FOLLOW_US: u64 = 100_000;
/// A peer that is back this soon, as a new process that has had no outage, was upgraded in place.
const UPGRADE_US: u64 = 5_000_000;

/// A question that a link is about to send.
#[derive(Clone, Copy)]
pub struct Asked {
    pub question: Question,
    pub at_us: u64,
    generation: u64,
    /// It is about the part of the backlog that was deferred.
    is_deferred: bool,
}

impl Peers {
    /// None if the node has left the list.
    pub fn node(&self, id: u64) -> Option<Node> {
        self.list
            .get(&id)
            .filter(|peer| peer.contact != Contact::Myself)
            .map(|peer| peer.node.clone())
    }

    pub fn ask(&self, id: u64) -> Option<Asked> {
        let (peer, at_us) = (self.list.get(&id)?, now_us());
        let (generation, unwitnessed) =
            (peer.generation, self.signals.holds_replies().then_some(self.own));
        if let Some(deferred) = peer.deferred.as_ref().filter(|deferred| deferred.is_due) {
            let from = Some(deferred.cursor);
            let question = Question { from, wants_all: false, wants_sightings: false, unwitnessed };
            return Some(Asked { question, at_us, generation, is_deferred: true });
        }
        let question = Question {
            from: (peer.duty != Duty::None && peer.contact == Contact::Linked)
                .then_some(peer.cursor),
            wants_all: peer.duty >= Duty::Grace,
            wants_sightings: self.wants_sightings(id, peer, at_us),
            unwitnessed,
        };
        Some(Asked { question, at_us, generation, is_deferred: false })
    }

    /// The listed node that has this record, unless that is node `id`. A name may for a while resolve
    /// to an address that another node has taken over.
    pub fn other_with(&self, id: u64, record: u64) -> Option<&Node> {
        let has_it = |peer: &&Peer| peer.known.is_some_and(|known| known.record == record);
        let other = self.list.values().find(has_it);
        other.filter(|_| self.list.get(&id).filter(has_it).is_none()).map(|peer| &peer.node)
    }

    /// Takes note of an answer. Returns what to do with its entries, unless they are not wanted.
    pub fn hear(
        &mut self,
        (id, process): (u64, u64),
        asked: Asked,
        answer: &Answer,
    ) -> Option<Order> {
        if asked.question.wants_sightings {
            self.believe(id, &answer.sightings);
        }
        let is_current = asked.question.unwitnessed.is_some_and(|run| run.is_same_run(self.own));
        self.unwitnessed.take_if(|_| answer.is_witness && is_current);
        let is_replaced = self.meet(id, process, answer)?;
        if self.queue_until_us.is_some_and(|until_us| now_us() < until_us) {
            self.note_moment();
        }
        self.publish();
        self.note_reach(id, asked, answer);
        let oldest = self.history.front().cloned();
        let peer = self.list.get(&id)?;
        let is_wanted = peer.generation == asked.generation && asked.question.from.is_some();
        let name = &peer.node.name;
        let reason_to_empty = if is_replaced {
            Some(format!("{name} has lost its record of the changes that this node has missed"))
        } else if is_wanted
            && answer.end.is_none()
            && (peer.duty >= Duty::Grace || asked.is_deferred)
            && after_gap(peer, answer).is_none()
        {
            Some(format!(
                "the record of changes on {name} does not reach back far enough, or was cleared by \
                 flush_all"
            ))
        } else {
            None
        };
        let (pass, older_than, last) = match &peer.deferred {
            Some(part) if asked.is_deferred => (Pass::Deferred, &part.older_than, part.end),
            _ if defers(peer, answer) => (Pass::Hide, &peer.older_than, answer.head),
            _ => (Pass::Drop, &peer.older_than, answer.head),
        };
        (is_wanted || is_replaced).then_some(Order {
            pass,
            is_last: is_replaced || answer.end.is_none_or(|end| end >= last),
            older_than: older_than.clone().or(oldest)?,
            has_returned: peer.duty >= Duty::Grace || asked.is_deferred,
            unix_seconds: answer.unix_seconds,
            reason_to_empty,
        })
    }

    /// A backlog's entries from after the return may be newer than any copy here.
    fn note_reach(&mut self, id: u64, asked: Asked, answer: &Answer) {
        let lately = self.moment_before(now_us());
        let is_backlog = |peer: &&mut Peer| peer.duty == Duty::Backlog && !asked.is_deferred;
        if let Some(peer) = self.list.get_mut(&id).filter(is_backlog)
            && answer.end > Some(*peer.first_head.get_or_insert(answer.head))
        {
            peer.older_than =
                peer.older_than.take().into_iter().chain(lately).max_by_key(|it| it.at_us);
        }
    }

    /// Works out what has happened to a peer since its last answer. Returns whether it has another
    /// record in place of one that this node needs.
    fn meet(&mut self, id: u64, process: u64, answer: &Answer) -> Option<bool> {
        let (now_us, sender) = (now_us(), answer.sender);
        let peer = self.list.get_mut(&id).filter(|peer| peer.contact != Contact::Myself)?;
        let is_same = |saved: &SavedPeer| saved.known.is_some_and(|it| it.record == sender.record);
        if let Some(at) = self.former.iter().position(is_same).filter(|_| peer.known.is_none()) {
            peer.restore(&self.former.remove(at)?, self.drops);
        }
        let (known, contact) = (peer.known, std::mem::replace(&mut peer.contact, Contact::Linked));
        let is_upgraded =
            |at_us| ![0, process].contains(&peer.process) && now_us < at_us + UPGRADE_US;
        let was_apart = matches!(contact, Contact::Lost { at_us, .. } if !is_upgraded(at_us));
        let was_silent = matches!(contact, Contact::Lost { is_silent: true, .. });
        if contact != Contact::Linked {
            tracing::info!("in contact with {}", peer.node.name);
        }
        let is_replaced = known.or(peer.seen).is_some_and(|known| known.record != sender.record);
        if is_replaced && peer.duty == Duty::Backlog {
            // It stays unknown until the cache has been emptied.
            return Some(true);
        }
        let is_same_run = known.is_some_and(|known| known.is_same_run(sender));
        if !is_same_run || contact != Contact::Linked {
            self.signals.note_news();
        }
        let (was_alone, was_excused) = (take(&mut peer.was_alone), take(&mut peer.is_excused));
        peer.meet(sender);
        (peer.process, peer.down_us, peer.seen_by) = (process, None, None);
        if known.is_none() || is_replaced {
            let is_concerned = is_replaced || was_excused || peer.duty == Duty::Backlog;
            peer.restart_at(if is_concerned { answer.start } else { answer.head });
        }
        let has_returned = known.is_some() && !is_same_run;
        let is_reunion = match peer.duty {
            Duty::Backlog => peer.older_than.is_none(),
            _ => was_apart && is_same_run,
        };
        peer.is_awaited = true;
        if !self.drops {
            return Some(false);
        } else if is_reunion {
            // Both have been running, so either may have stood in for the other.
            let now = Moment { at_us: now_us, mark: self.store.mark() };
            peer.owe_backlog(Some(now.clone()), true, was_alone);
            // Other peers' answers may have let new items in since this node was cut off.
            if peer.hides {
                self.note_return(now, true);
            }
        } else if peer.duty == Duty::Backlog && was_apart {
            // It may have run out of reach, so any of its entries may be from after the return.
            peer.first_head = Some(Position::default());
        } else if (was_excused || (has_returned && was_silent)) && peer.duty != Duty::Backlog {
            // It may have stood in for this node, before or after an outage of its own.
            peer.owe_backlog(Some(Moment { at_us: now_us, mark: self.store.mark() }), true, false);
            peer.is_precaution = true;
        } else if has_returned && peer.duty != Duty::Backlog {
            match peer.duty {
                Duty::None => peer.rewind(Duty::StandIn),
                _ if now_us >= peer.until_us => peer.duty = Duty::StandIn,
                _ => {}
            }
            peer.until_us = now_us + GRACE_US;
        }
        Some(false)
    }

    /// Notes that a peer's entries have made this node drop a copy.
    pub fn note_drop(&mut self, id: u64) {
        if let Some(peer) = self.list.get_mut(&id).filter(|peer| peer.duty == Duty::Grace) {
            peer.stood_in_us = Some(now_us());
        }
    }

    /// Notes that an answer has been acted on. Returns whether there is no more to ask for now.
    pub fn advance(&mut self, id: u64, asked: Asked, answer: &Answer, has_emptied: bool) -> bool {
        let (now_us, older_than) = (now_us(), self.moment_before(asked.at_us));
        let Some(peer) = self.list.get_mut(&id) else { return false };
        if peer.generation != asked.generation {
            return false;
        }
        if let Some(part) = peer.deferred.as_mut().filter(|_| asked.is_deferred && !has_emptied) {
            part.cursor = answer.end.unwrap_or(part.end);
            part.is_due =
                now_us < peer.asked_us + FOLLOW_US && !self.signals.is_demanded(peer.asked_us);
            if part.cursor >= part.end {
                peer.deferred = None;
                self.signals.note_news();
                self.publish();
            }
            return false;
        }
        if let Some(end) =
            answer.end.filter(|_| asked.question.from.is_some() && defers(peer, answer))
        {
            let cursor = peer.deferred.as_ref().map_or(peer.cursor, |part| part.cursor);
            let older_than = peer.older_than.clone();
            peer.deferred = Some(Deferred { cursor, end, older_than, is_due: false });
        }
        match (asked.question.from, answer.end) {
            _ if has_emptied => {
                peer.meet(answer.sender);
                peer.restart_at(answer.head);
            }
            (None, _) if peer.duty != Duty::None => return false,
            (None, _) => peer.cursor = answer.head,
            (Some(_), Some(end)) => peer.cursor = end,
            (Some(from), None) => {
                // A missing page is no concern of a stand-in.
                let next_page = Position::start_of(from.page + 1).min(answer.head);
                peer.cursor = after_gap(peer, answer).unwrap_or(next_page);
            }
        }
        let is_at_end = peer.cursor == answer.head && answer.has_all;
        if is_at_end {
            if peer.duty == Duty::Backlog {
                (peer.duty, peer.until_us) = (Duty::Grace, now_us + GRACE_US);
                self.signals.note_news();
            }
            // The links go on while a core or a drive hangs, and must keep the way back to its start.
            if !self.signals.may_be_in_outage(now_us) {
                peer.sample(peer.cursor, older_than.clone(), now_us);
            }
            (peer.asked_us, peer.older_than, peer.reached) = (asked.at_us, older_than, peer.cursor);
        }
        let may_end = peer.deferred.is_none() && (is_at_end || peer.duty == Duty::StandIn);
        if now_us >= peer.until_us && may_end {
            peer.duty = Duty::None;
        }
        peer.deferred.iter_mut().for_each(|part| part.is_due = is_at_end);
        let is_idle = is_at_end && peer.deferred.is_none();
        self.publish();
        is_idle
    }
}

/// Whether an answer is one of several for a backlog, so that its keys are only hidden for now.
fn defers(peer: &Peer, answer: &Answer) -> bool {
    peer.duty == Duty::Backlog && peer.hides && answer.end.is_some_and(|end| end < answer.head)
}

/// Where a precaution goes on, if the gap at its cursor does not show that the peer has taken changes
/// out of contact. The peer may have trimmed the margin before that time, or have emptied itself.
fn after_gap(peer: &Peer, answer: &Answer) -> Option<Position> {
    let has_overflowed = answer.first > peer.reached;
    let is_in_margin = peer.cursor < peer.reached;
    let after = if is_in_margin || has_overflowed { peer.reached } else { answer.emptied };
    let after = after.min(answer.head);
    (peer.is_precaution && peer.cursor < after).then_some(after)
}
