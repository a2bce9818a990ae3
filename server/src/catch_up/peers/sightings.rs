//! Whether a peer that does not answer has really been down all along.
//!
//! A node that returns does not wait for such a peer, so it must learn of every run that another node
//! can have seen. Each node therefore gets a *witness* for its new stamp before it acknowledges a
//! change, and the nodes pass on what they have seen.

use super::{Peers, raise};
use crate::catch_up::messages::Sighting;
use crate::catch_up::now_us;
use crate::catch_up::peer::{Contact, Peer};
use crate::catch_up::stored::{Duty, Known};

/// The longest that replies wait for a witness, as every peer may be silent.
const WITNESS_WAIT_US: u64 = 250_000;
/// While a peer is out of contact, one of the others is asked for its sightings about this often.
const SIGHTINGS_PERIOD_US: u64 = 100_000;

/// A node's wait for a witness.
#[derive(Clone, Copy)]
pub(super) struct Unwitnessed {
    since_us: u64,
    until_us: u64,
}

impl Peers {
    pub(super) fn seek_witness(&mut self) {
        let since_us = now_us();
        self.unwitnessed = Some(Unwitnessed { since_us, until_us: since_us + WITNESS_WAIT_US });
        self.signals.demand(since_us);
    }

    /// Notes that the record has been opened. Only now can a peer meet this node for the first time.
    pub fn note_record(&mut self, record: u64) {
        self.own.record = record;
        self.unwitnessed.iter_mut().for_each(|wait| wait.until_us = now_us() + WITNESS_WAIT_US);
        self.publish();
    }

    /// Until when replies to changes are held. There is no need if no peer can be reached.
    pub(super) fn held_until_us(&mut self) -> u64 {
        let others = || self.list.values().filter(|peer| peer.counts());
        self.unwitnessed
            .take_if(|wait| others().all(|peer| peer.is_lost() && peer.asked_us >= wait.since_us));
        self.unwitnessed.map_or(0, |wait| wait.until_us)
    }

    /// Notes that a peer is running with this stamp. Returns whether this node is its witness, once the
    /// state has been saved. One that still needs a witness itself may never be asked.
    pub fn witness(&mut self, run: Known) -> bool {
        let Some(id) = self.id_of(run.record) else { return false };
        // Another node's sighting of the same run is still news, as that has been in contact with it.
        self.sight(id, Known { links: 0, ..run });
        !self.signals.holds_replies()
    }

    pub fn note_link(&mut self) {
        raise(&mut self.own.links);
    }

    /// What this node knows of its peers.
    pub fn sightings(&self) -> Vec<Sighting> {
        let sighting = |(&id, peer): (&u64, &Peer)| {
            Some(Sighting { id, known: peer.seen?, is_in_contact: peer.contact == Contact::Linked })
        };
        self.list.iter().filter_map(sighting).collect()
    }

    pub(super) fn wants_sightings(&self, id: u64, peer: &Peer, now_us: u64) -> bool {
        let is_due = now_us >= peer.told_us + SIGHTINGS_PERIOD_US * self.list.len() as u64;
        let mut lost = self.list.values().filter(|other| other.is_lost());
        peer.duty == Duty::Backlog
            || peer.contact != Contact::Linked
            || lost.any(|other| is_due || other.seen_by == Some(id))
    }

    /// Takes note of what the peer `teller` knows of the others.
    pub(super) fn believe(&mut self, teller: u64, sightings: &[Sighting]) {
        self.list.entry(teller).and_modify(|peer| peer.told_us = now_us());
        self.forget_teller(teller);
        for &Sighting { id, known, is_in_contact } in sightings {
            let is_own = known.record == self.own.record;
            // Two lists may have different names for one node.
            let id = self.id_of(known.record).filter(|_| !is_own).unwrap_or(id);
            let Some(peer) = self.list.get_mut(&id).filter(|peer| peer.counts()) else { continue };
            if is_own {
                // This node need not be able to reach itself under its name.
                if peer.known.is_none() {
                    (peer.contact, peer.duty, peer.seen) = (Contact::Myself, Duty::None, None);
                }
                continue;
            }
            if is_in_contact && peer.contact != Contact::Linked {
                peer.seen_by = peer.seen_by.or(Some(teller));
                if peer.note_running() {
                    self.signals.note_news();
                }
            }
            self.sight(id, known);
        }
    }

    pub(super) fn forget_teller(&mut self, id: u64) {
        self.list.values_mut().for_each(|peer| _ = peer.seen_by.take_if(|&mut by| by == id));
    }

    fn sight(&mut self, id: u64, run: Known) {
        let is_new = |peer: &&mut Peer| peer.seen.is_none_or(|seen| run.is_later_than(seen));
        if let Some(peer) = self.list.get_mut(&id).filter(is_new) {
            peer.seen = Some(run);
            peer.note_running();
            self.signals.note_news();
        }
    }

    fn id_of(&self, record: u64) -> Option<u64> {
        let has_it = |peer: &Peer| peer.seen.is_some_and(|seen| seen.record == record);
        self.list.iter().find(|(_, peer)| has_it(peer)).map(|(&id, _)| id)
    }
}
