//! Decides, from what the links report, which records to read and whether the items are hidden.
//!
//! ```text
//! this node has returned    Backlog ──► Grace ──► None
//! the peer has returned               StandIn ──► None
//! ```

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use windrow_engine::nonblocking::Store;

use super::dropper::Order;
use super::messages::{Answer, Question, Sighting};
use super::peer::{Contact, Moment, Node, Peer};
use super::record::Position;
use super::signals::{Gate, Signals, Summary};
use super::stored::{Duty, SavedPeer, State};
use super::{PAUSE, Report, arrival, now_us, since_epoch};

pub(super) const NODES_MAX: usize = 256;
/// How long the records are followed after a return. Dalli and twemproxy keep a node ejected for
/// 30 to 60 s.
pub(super) const GRACE_US: u64 = 120_000_000;
/// A copy that was stored this shortly before a peer's change may be a replica of that change.
const REPLICA_US: u64 = 1_000_000;
/// For this long after a return, a store may be one that its client is just giving up.
const QUEUE_US: u64 = 2 * arrival::WAIT_US;
/// Peers that fall silent within this time of each other have not failed by chance.
const TOGETHER_US: u64 = 3_000_000;
/// A peer that is back this soon, as a new process that has had no outage, was upgraded in place.
const UPGRADE_US: u64 = 5_000_000;

/// Why clients may have sent this node's changes elsewhere, and since when.
#[derive(Clone, Copy, Debug)]
pub enum Outage {
    Start { took: Duration },
    Pause { began_us: u64 },
    Stall { began_us: u64 },
    CutOff { began_us: u64 },
}

/// A question that a link is about to send.
#[derive(Clone, Copy)]
pub(super) struct Asked {
    pub question: Question,
    pub at_us: u64,
    generation: u64,
}

/// Why a link has failed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Loss {
    Silence,
    /// The other end has refused or closed the connection, which shows that the network works.
    Refusal,
    Myself,
    NoRecord,
}

pub(super) struct Peers {
    store: Store,
    signals: Arc<Signals>,
    drops: bool,
    list: BTreeMap<u64, Peer>,
    /// The last peers that have left the list. One may come back under another name.
    former: VecDeque<SavedPeer>,
    /// Rises with each of this node's outages.
    stamp: u64,
    outages: u64,
    returned_us: u64,
    /// Requests may have queued in the last outage. Until this time every copy counts as older.
    queue_until_us: Option<u64>,
    /// The moments of about the last [`REPLICA_US`], and none from before the return.
    history: VecDeque<Moment>,
    is_hiding: bool,
    /// The items are hidden because a client has waited too long for a question after this time.
    overdue_us: Option<u64>,
}

/// What happens to this node.
impl Peers {
    pub fn new(store: Store, signals: Arc<Signals>, drops: bool) -> Self {
        Self {
            store,
            signals,
            drops,
            list: BTreeMap::new(),
            former: VecDeque::new(),
            stamp: 0,
            outages: 0,
            returned_us: 0,
            queue_until_us: None,
            history: VecDeque::new(),
            is_hiding: false,
            overdue_us: None,
        }
    }

    pub fn set_nodes(&mut self, nodes: Vec<Node>) {
        let mut old = std::mem::take(&mut self.list);
        for node in nodes {
            let id = node.id();
            self.list.insert(id, old.remove(&id).unwrap_or_else(|| Peer::new(node)));
        }
        old.values().for_each(|peer| self.remember(peer.save()));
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
        self.stamp = state.stamp;
        for saved in &state.peers {
            let Some(peer) = self.list.get_mut(&saved.id) else {
                self.remember(saved.clone());
                continue;
            };
            peer.restore(saved);
            if goes_on && saved.is_lost {
                peer.contact = Contact::Lost { at_us: 0, is_silent: false };
            }
            if goes_on && self.drops && saved.duty != Duty::None {
                peer.rewind(saved.duty);
                peer.until_us = now.at_us + GRACE_US;
            }
        }
        self.history.push_back(now);
        if state.record == 0 {
            self.raise_stamp();
        } else if !goes_on {
            self.begin_outage(Outage::Start { took: took.max(paused.unwrap_or_default()) });
        }
        self.publish();
    }

    pub fn begin_outage(&mut self, outage: Outage) {
        self.raise_stamp();
        if !self.drops {
            return;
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
        // The wall clock only keeps the stamp rising if the store is replaced.
        self.stamp = (self.stamp + 1).max(since_epoch().as_millis() as u64);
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
        self.is_hiding = true;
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

/// What the links report.
impl Peers {
    /// None if the node has left the list.
    pub fn node(&self, id: u64) -> Option<Node> {
        self.list
            .get(&id)
            .filter(|peer| peer.contact != Contact::Myself)
            .map(|peer| peer.node.clone())
    }

    pub fn ask(&self, id: u64) -> Option<Asked> {
        let peer = self.list.get(&id)?;
        let question = Question {
            from: (peer.duty != Duty::None && peer.contact == Contact::Linked)
                .then_some(peer.cursor),
            wants_all: peer.duty >= Duty::Grace,
            wants_sightings: peer.duty == Duty::Backlog,
        };
        Some(Asked { question, at_us: now_us(), generation: peer.generation })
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
        own_record: u64,
    ) -> Option<Order> {
        self.believe(&answer.sightings, own_record);
        let is_replaced = self.meet(id, process, answer)?;
        if self.queue_until_us.is_some_and(|until_us| now_us() < until_us) {
            self.note_moment();
        }
        self.publish();
        let oldest = self.history.front().cloned();
        let peer = self.list.get(&id)?;
        let is_wanted = peer.generation == asked.generation && asked.question.from.is_some();
        let name = &peer.node.name;
        let reason_to_empty = if is_replaced {
            Some(format!("{name} has lost its record of the changes that this node has missed"))
        } else if is_wanted && answer.end.is_none() && peer.duty == Duty::Backlog {
            Some(format!(
                "the record of changes on {name} does not reach back far enough, or was cleared by \
                 flush_all"
            ))
        } else {
            None
        };
        (is_wanted || is_replaced).then_some(Order {
            older_than: peer.older_than.clone().or(oldest)?,
            has_returned: peer.duty >= Duty::Grace,
            unix_seconds: answer.unix_seconds,
            reason_to_empty,
        })
    }

    /// A peer that seemed to be down all along is waited for if another has seen it run since.
    fn believe(&mut self, sightings: &[Sighting], own_record: u64) {
        for Sighting { id, known, is_in_contact } in sightings {
            let Some(peer) = self.list.get_mut(id) else { continue };
            if known.record == own_record && peer.known.is_none() {
                // This node need not be able to reach itself under its name.
                (peer.contact, peer.duty) = (Contact::Myself, Duty::None);
            } else if peer.duty == Duty::Backlog && peer.counts() && !peer.is_awaited {
                peer.is_awaited =
                    *is_in_contact || peer.known.is_some_and(|own| own.stamp < known.stamp);
                self.signals.note_news();
            }
        }
    }

    /// Works out what has happened to a peer since its last answer. Returns whether it has another
    /// record in place of one that this node needs.
    fn meet(&mut self, id: u64, process: u64, answer: &Answer) -> Option<bool> {
        let (now_us, sender) = (now_us(), answer.sender);
        let peer = self.list.get_mut(&id).filter(|peer| peer.contact != Contact::Myself)?;
        let is_same = |saved: &SavedPeer| saved.known.is_some_and(|it| it.record == sender.record);
        if let Some(at) = self.former.iter().position(is_same).filter(|_| peer.known.is_none()) {
            peer.restore(&self.former.remove(at)?);
        }
        let (known, contact) = (peer.known, std::mem::replace(&mut peer.contact, Contact::Linked));
        let is_upgraded = |at_us| process != peer.process && now_us < at_us + UPGRADE_US;
        let was_apart = matches!(contact, Contact::Lost { at_us, .. } if !is_upgraded(at_us));
        if contact != Contact::Linked {
            tracing::info!("in contact with {}", peer.node.name);
        }
        let is_replaced = known.is_some_and(|known| known.record != sender.record);
        if is_replaced && peer.duty == Duty::Backlog && peer.is_awaited {
            // It stays unknown until the cache has been emptied.
            return Some(true);
        }
        if known != Some(sender) || contact != Contact::Linked {
            self.signals.note_news();
        }
        let was_alone = std::mem::take(&mut peer.was_alone);
        (peer.known, peer.process, peer.down_us) = (Some(sender), process, None);
        if known.is_none() || is_replaced {
            let is_concerned = is_replaced || peer.duty == Duty::Backlog;
            peer.restart_at(if is_concerned { answer.start } else { answer.head });
        }
        let has_returned = known.is_some_and(|known| known != sender);
        let is_reunion = match peer.duty {
            Duty::Backlog => peer.older_than.is_none(),
            _ => was_apart && known == Some(sender),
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

    /// Notes that an answer has been acted on. Returns whether there is no more to ask for now.
    pub fn advance(&mut self, id: u64, asked: Asked, answer: &Answer, has_emptied: bool) -> bool {
        let (now_us, older_than) = (now_us(), self.moment_before(asked.at_us));
        let Some(peer) = self.list.get_mut(&id) else { return false };
        if peer.generation != asked.generation {
            return false;
        }
        let last_page = Position::start_of(answer.head.page);
        match (asked.question.from, answer.end) {
            _ if has_emptied => {
                peer.known = Some(answer.sender);
                peer.restart_at(answer.head);
            }
            (None, _) if peer.duty != Duty::None => return false,
            (None, _) => peer.cursor = answer.head,
            (Some(_), Some(end)) => peer.cursor = end,
            // A flush_all has taken the pages, and its entry is in the last.
            (Some(from), None) if from < last_page => peer.cursor = last_page,
            (Some(_), None) => peer.cursor = answer.head,
        }
        let is_at_end = peer.cursor == answer.head && answer.has_all;
        if is_at_end {
            if peer.duty == Duty::Backlog {
                (peer.duty, peer.until_us) = (Duty::Grace, now_us + GRACE_US);
                self.signals.note_news();
            }
            peer.sample(peer.cursor, older_than.clone(), now_us);
            (peer.asked_us, peer.older_than) = (asked.at_us, older_than);
        }
        if now_us >= peer.until_us && (is_at_end || peer.duty == Duty::StandIn) {
            peer.duty = Duty::None;
        }
        self.publish();
        is_at_end
    }

    /// Notes that a link, or an attempt at one, has failed. It began to wait at `began_us`.
    pub fn lose(&mut self, id: u64, loss: Loss, began_us: u64, cause: &str) {
        let now_us = now_us();
        let Some(peer) = self.list.get_mut(&id).filter(|peer| peer.contact != Contact::Myself)
        else {
            return;
        };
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
            (peer.known, peer.duty) = (None, Duty::None);
        } else if before != Contact::Linked {
            peer.asked_us = began_us.max(peer.asked_us);
            if peer.down_us.is_none() {
                peer.down_us = Some(now_us);
                self.signals.note_news();
            }
        }
        if peer.contact != before {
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

/// What follows.
impl Peers {
    fn publish(&mut self) {
        let returned_us = self.returned_us;
        let is_excused =
            |peer: &Peer| !peer.is_awaited && peer.is_lost() && peer.asked_us >= returned_us;
        let owes = |peer: &Peer| peer.duty == Duty::Backlog && peer.hides;
        let is_waiting = self.list.values().any(|peer| owes(peer) && !is_excused(peer));
        if !is_waiting {
            self.list
                .values_mut()
                .filter(|peer| owes(peer))
                .for_each(|peer| peer.duty = Duty::None);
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
        let is_hiding = self.is_hiding && (is_waiting || is_overdue);

        // The gate closes before the items are shown, and opens after they are hidden.
        self.store.pause_renewals(is_following);
        self.signals.publish(Summary {
            gate: if is_hiding { Gate::Hiding } else { gate },
            is_apart,
            returned_us,
            had_queue: self.queue_until_us.is_some(),
            asked_us,
            nodes: self.list.len(),
        });
        if std::mem::replace(&mut self.is_hiding, is_hiding) && !is_hiding {
            self.store.hide_before(None);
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

    /// This node's stamp, and what it knows of its peers if that is wanted.
    pub fn sightings(&self, are_wanted: bool) -> (u64, Vec<Sighting>) {
        let sighting = |(&id, peer): (&u64, &Peer)| {
            Some(Sighting {
                id,
                known: peer.known?,
                is_in_contact: peer.contact == Contact::Linked,
            })
        };
        let peers = self.list.iter().take(if are_wanted { NODES_MAX } else { 0 });
        (self.stamp, peers.filter_map(sighting).collect())
    }

    pub fn saved(&self) -> (u64, Vec<SavedPeer>) {
        (self.stamp, self.list.values().filter(|peer| peer.counts()).map(Peer::save).collect())
    }

    /// The fields that are not about peers are 0.
    pub fn report(&self) -> Report {
        let others = || self.list.values().filter(|peer| peer.counts());
        let count = |is: fn(&Peer) -> bool| others().filter(|peer| is(peer)).count() as u64;
        Report {
            is_hiding: self.is_hiding,
            outages: self.outages,
            in_contact: count(|peer| peer.contact == Contact::Linked),
            out_of_contact: count(|peer| peer.contact != Contact::Linked),
            awaited: self.awaited().count() as u64,
            followed: count(|peer| peer.duty != Duty::None && peer.contact == Contact::Linked),
            ..Report::default()
        }
    }
}
