//! Decides, from what the links report, which records to read and whether the items are hidden.
//!
//! ```text
//! this node has returned    Backlog ──► Grace ──► None
//! the peer has returned               StandIn ──► None
//! ```

mod answers;
mod losses;
mod sightings;
mod summary;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use windrow_engine::nonblocking::Store;

pub(super) use losses::Loss;
use sightings::Unwitnessed;

use super::peer::{Contact, Moment, Node, Peer};
use super::signals::Signals;
use super::stored::{Duty, Known, SavedPeer, State};
use super::{PAUSE, arrival, now_us};
use crate::process::clock::since_epoch;

pub(super) const NODES_MAX: usize = 256;
/// How long the records are followed after a return. Dalli and twemproxy keep a node ejected for
/// 30 to 60 s.
pub(super) const GRACE_US: u64 = 120_000_000;
/// A copy that was stored this shortly before a peer's change may be a replica of that change.
const REPLICA_US: u64 = 1_000_000;
/// For this long after a return, a store may be one that its client is just giving up.
const QUEUE_US: u64 = 2 * arrival::WAIT_US;

/// Why clients may have sent this node's changes elsewhere, and since when.
#[derive(Clone, Copy, Debug)]
pub enum Outage {
    Start { took: Duration },
    Pause { began_us: u64 },
    Stall { began_us: u64 },
    CutOff { began_us: u64 },
}

pub(super) struct Peers {
    store: Store,
    signals: Arc<Signals>,
    drops: bool,
    list: BTreeMap<u64, Peer>,
    /// The last peers that have left the list. One may come back under another name.
    former: VecDeque<SavedPeer>,
    own: Known,
    unwitnessed: Option<Unwitnessed>,
    outages: u64,
    returned_us: u64,
    /// Requests may have queued in the last outage. Until this time every copy counts as older.
    queue_until_us: Option<u64>,
    /// The moments of about the last [`REPLICA_US`], and none from before the return.
    history: VecDeque<Moment>,
    /// All items from before the return are hidden, or at least those whose drops were deferred.
    is_hiding: bool,
    is_hiding_suspects: bool,
    /// The items are hidden because a client has waited too long for a question after this time.
    overdue_us: Option<u64>,
}

impl Peers {
    pub fn new(store: Store, signals: Arc<Signals>, drops: bool) -> Self {
        Self {
            store,
            signals,
            drops,
            list: BTreeMap::new(),
            former: VecDeque::new(),
            own: Known { record: 0, stamp: 0, links: 0 },
            unwitnessed: None,
            outages: 0,
            returned_us: 0,
            queue_until_us: None,
            history: VecDeque::new(),
            is_hiding: false,
            is_hiding_suspects: false,
            overdue_us: None,
        }
    }

    pub fn set_nodes(&mut self, nodes: Vec<Node>) {
        let mut old = std::mem::take(&mut self.list);
        for node in nodes {
            let id = node.id();
            self.list.insert(id, old.remove(&id).unwrap_or_else(|| Peer::new(node)));
        }
        for (&id, peer) in &old {
            self.forget_teller(id);
            self.remember(peer.save());
        }
        self.signals.note_news();
        self.publish();
    }

    fn remember(&mut self, saved: SavedPeer) {
        self.former.push_front(saved);
        self.former.truncate(NODES_MAX);
    }

    /// Takes up what the last run has saved. A node that has never kept a record has no outage to
    /// catch up with.
    pub fn open(&mut self, state: &State, paused: Option<Duration>, took: Duration) {
        let now = self.now();
        let goes_on = state.is_closed
            && paused.is_some_and(|paused| paused < PAUSE)
            && state.peers.iter().all(|saved| saved.duty != Duty::Backlog);
        (self.own.record, self.own.stamp) = (state.record, state.stamp);
        for saved in &state.peers {
            let Some(peer) = self.list.get_mut(&saved.id) else {
                self.remember(saved.clone());
                continue;
            };
            peer.restore(saved, self.drops);
            if goes_on && saved.is_lost {
                peer.contact = Contact::Lost { at_us: 0, is_silent: saved.is_silent };
            }
            if goes_on && self.drops && saved.duty != Duty::None {
                peer.rewind(saved.duty);
                peer.until_us = now.at_us + GRACE_US;
            }
        }
        self.history.push_back(now);
        if state.record == 0 {
            self.raise_stamp();
            self.seek_witness();
        } else if !goes_on {
            self.begin_outage(Outage::Start { took: took.max(paused.unwrap_or_default()) });
        }
        self.publish();
    }

    pub fn begin_outage(&mut self, outage: Outage) {
        self.raise_stamp();
        if !matches!(outage, Outage::CutOff { .. }) {
            self.seek_witness();
        }
        if !self.drops {
            return self.publish();
        }
        let now = self.now();
        let (began_us, what) = match outage {
            Outage::Start { .. } => (0, "has started"),
            Outage::Pause { began_us } => (began_us, "was paused"),
            Outage::Stall { began_us } => (began_us, "has waited long for its drive"),
            Outage::CutOff { began_us } => (began_us, "is cut off from its peers"),
        };
        let was_hiding = self.is_hiding;
        let older_than = (!matches!(outage, Outage::CutOff { .. })).then(|| now.clone());
        for peer in self.list.values_mut().filter(|peer| peer.counts()) {
            peer.owe_backlog(older_than.clone(), peer.may_stand_in(began_us), true);
        }
        self.outages += 1;
        self.note_return(now, !matches!(outage, Outage::Start { took } if took < PAUSE));
        if !was_hiding {
            tracing::info!("this node {what}, so its items are hidden until it has caught up");
        }
        self.publish();
    }

    fn raise_stamp(&mut self) {
        raise(&mut self.own.stamp);
        self.signals.note_news();
    }

    fn note_return(&mut self, now: Moment, had_queue: bool) {
        self.hide(&now);
        (self.returned_us, self.queue_until_us) =
            (now.at_us, had_queue.then_some(now.at_us + QUEUE_US));
        self.signals.demand(now.at_us);
        self.history = [now].into();
    }

    pub fn hide_until_asked(&mut self, since_us: u64) {
        if !self.is_hiding {
            tracing::debug!("hiding the items, as a peer is slow to answer");
            self.hide(&self.now());
            self.overdue_us = Some(since_us);
            self.publish();
        }
    }

    fn hide(&mut self, now: &Moment) {
        self.store.hide_before(Some(&now.mark));
        (self.is_hiding, self.is_hiding_suspects) = (true, true);
    }

    /// Call this about ten times a second. Returns the ids of the listed nodes.
    pub fn tick(&mut self) -> Vec<u64> {
        if self.drops {
            self.note_moment();
        }
        self.list.keys().copied().collect()
    }

    fn note_moment(&mut self) {
        let now = self.now();
        let last_us = self.history.back().map_or(0, |last| last.at_us);
        if self.queue_until_us.is_some_and(|until_us| last_us < until_us) {
            self.history.clear();
            let returned = self.list.values_mut().filter(|peer| peer.duty >= Duty::Grace);
            returned.flat_map(|peer| &mut peer.older_than).for_each(|older| *older = now.clone());
        }
        while self.history.get(1).is_some_and(|next| next.at_us + 2 * REPLICA_US < now.at_us) {
            self.history.pop_front();
        }
        self.history.push_back(now);
    }

    fn now(&self) -> Moment {
        Moment { at_us: now_us(), mark: self.store.mark() }
    }

    /// The moment before which a copy is older than every change after `at_us`.
    fn moment_before(&self, at_us: u64) -> Option<Moment> {
        let earlier = self.history.iter().rfind(|moment| moment.at_us + REPLICA_US <= at_us);
        earlier.or(self.history.front()).cloned()
    }
}

/// The wall clock only keeps a count rising where its last value has been lost.
fn raise(count: &mut u64) {
    *count = (*count + 1).max(since_epoch().as_millis() as u64);
}
