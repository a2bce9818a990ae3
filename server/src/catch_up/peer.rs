//! What a node knows of one other node in the list.

use std::collections::VecDeque;

use windrow_engine::nonblocking::Mark;

use super::record::Position;
use super::stored::{Duty, Known, SavedPeer};
use crate::access::Digest;

/// Clients may give a node up before its peers notice anything. So a node that returns reads from
/// this long before its last contact.
const MARGIN_US: u64 = 3_000_000;
const SAMPLE_PERIOD_US: u64 = 100_000;

/// A line of the list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// For the log.
    pub name: String,
    /// An address, or a name to resolve.
    pub host: String,
    pub port: u16,
}

impl Node {
    /// The same on every node that has the same line.
    pub(super) fn id(&self) -> u64 {
        Digest::of(&[self.name.as_bytes(), b" ", self.host.as_bytes()]).prefix()
    }
}

/// A time, and the store's mark from then.
#[derive(Clone)]
pub(super) struct Moment {
    pub at_us: u64,
    pub mark: Mark,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Contact {
    Untried,
    Linked,
    /// `is_silent` if a link that worked has timed out, and was not closed from the other end.
    Lost {
        at_us: u64,
        is_silent: bool,
    },
    Myself,
    /// Another kind of server, or a windrow that does not catch up.
    KeepsNoRecord,
}

/// How far this node had no more need of a peer's record at some time.
#[derive(Clone, Default)]
struct Sample {
    at_us: u64,
    position: Position,
    older_than: Option<Moment>,
}

/// A part of a backlog whose keys are only hidden so far, as dropping a copy takes a read.
pub(super) struct Deferred {
    /// How far its copies have been dropped, and where it ends.
    pub cursor: Position,
    pub end: Position,
    pub older_than: Option<Moment>,
    /// The record's end has been asked for since this part last was.
    pub is_due: bool,
}

pub(super) struct Peer {
    pub node: Node,
    pub contact: Contact,
    /// None until it has answered.
    pub known: Option<Known>,
    /// Its latest run, from its own answers or questions, or from another peer.
    pub seen: Option<Known>,
    /// A peer that is in contact with it, while this node is not.
    pub seen_by: Option<u64>,
    /// When it last told of its own sightings.
    pub told_us: u64,
    pub process: u64,
    /// Since when it is known not to have served.
    pub down_us: Option<u64>,
    /// No other peer was in contact either, at some time since it was lost.
    pub was_alone: bool,
    pub duty: Duty,
    /// In its backlog: the items are hidden until that is read, and also if it does not answer.
    pub hides: bool,
    pub is_awaited: bool,
    /// It seemed to be down all along in an outage, and has not answered since.
    pub is_excused: bool,
    /// The backlog is read although the peer has probably only been down. So some gaps in it do not
    /// empty the cache.
    pub is_precaution: bool,
    /// When a duty other than the backlog ends.
    pub until_us: u64,
    /// With a duty: how far its record has been applied.
    pub cursor: Position,
    /// Where its record ended when this node last had all that it needed.
    pub reached: Position,
    /// Copies from before this are dropped. It is none until a node that is cut off is back.
    pub older_than: Option<Moment>,
    /// Where its record ended at the first answer in this backlog. Later entries are from after the
    /// return.
    pub first_head: Option<Position>,
    /// When a change of its own last made this node drop a copy, after catching up.
    pub stood_in_us: Option<u64>,
    /// It lasts only as long as the link.
    pub deferred: Option<Deferred>,
    /// Rises when the cursor is moved, so that answers to earlier questions are ignored.
    pub generation: u64,
    /// When the last question that reached its record's end, or the last failed attempt, began.
    pub asked_us: u64,
    /// From the start of the margin on.
    samples: VecDeque<Sample>,
}

impl Peer {
    pub fn new(node: Node) -> Self {
        Self {
            node,
            contact: Contact::Untried,
            known: None,
            seen: None,
            seen_by: None,
            told_us: 0,
            process: 0,
            down_us: None,
            was_alone: false,
            duty: Duty::None,
            hides: false,
            is_awaited: false,
            is_excused: false,
            is_precaution: false,
            until_us: 0,
            cursor: Position::default(),
            reached: Position::default(),
            older_than: None,
            first_head: None,
            stood_in_us: None,
            deferred: None,
            generation: 0,
            asked_us: 0,
            samples: VecDeque::new(),
        }
    }

    /// Whether it is another node, and may keep a record.
    pub fn counts(&self) -> bool {
        !matches!(self.contact, Contact::Myself | Contact::KeepsNoRecord)
    }

    pub fn is_lost(&self) -> bool {
        matches!(self.contact, Contact::Lost { .. })
    }

    /// Whether it may have taken this node's changes in an outage that began at this time.
    pub fn may_stand_in(&self, began_us: u64) -> bool {
        match self.duty {
            Duty::Backlog if self.is_awaited => true,
            _ => self.seen.is_some() && self.down_us.is_none_or(|down_us| down_us > began_us),
        }
    }

    /// Notes what it has said of itself in an answer, which one of its questions may have overtaken.
    pub fn meet(&mut self, run: Known) {
        let later = self.seen.filter(|seen| seen.record == run.record && seen.is_later_than(run));
        (self.known, self.seen) = (Some(run), later.or(Some(run)));
    }

    /// Notes a sign that it has not been down all along. Returns whether that is news.
    pub fn note_running(&mut self) -> bool {
        let must_wait = self.duty == Duty::Backlog && !self.is_awaited;
        self.is_awaited |= must_wait;
        self.down_us.take().is_some() || must_wait
    }

    /// Notes that all of its record before `position` has been applied, or is of no concern.
    pub fn sample(&mut self, position: Position, older_than: Option<Moment>, now_us: u64) {
        let is_due = self.samples.back().is_none_or(|last| now_us >= last.at_us + SAMPLE_PERIOD_US);
        if is_due && self.deferred.is_none() {
            self.samples.push_back(Sample { at_us: now_us, position, older_than });
            // Old samples go slowly, as a core may have yet to notice the pause that has aged them.
            let old = self.samples.iter().skip(1).take(2);
            self.samples.drain(..old.filter(|next| next.at_us + MARGIN_US <= now_us).count());
        }
    }

    /// Forgets the samples. Nothing before `position` will be asked for again.
    pub fn restart_at(&mut self, position: Position) {
        (self.samples, self.cursor) = ([Sample { position, ..Sample::default() }].into(), position);
        self.reached = position;
        (self.generation, self.deferred) = (self.generation + 1, None);
    }

    /// Takes on a duty, from the margin before the last contact.
    pub fn rewind(&mut self, duty: Duty) {
        let Sample { position, older_than, .. } = self.samples.front().cloned().unwrap_or_default();
        (self.duty, self.cursor, self.older_than) = (duty, position, older_than);
        (self.generation, self.deferred) = (self.generation + 1, None);
    }

    /// Makes the deferred part a backlog again.
    pub fn undefer(&mut self) {
        if let Some(Deferred { older_than, .. }) = self.deferred.take() {
            self.owe_backlog(older_than, true, true);
        }
    }

    pub fn owe_backlog(&mut self, older_than: Option<Moment>, is_awaited: bool, hides: bool) {
        let hid = self.duty == Duty::Backlog && self.hides;
        self.rewind(Duty::Backlog);
        (self.is_precaution, self.first_head, self.stood_in_us) = (false, None, None);
        (self.older_than, self.is_awaited, self.hides) = (older_than, is_awaited, hides || hid);
    }

    pub fn save(&self) -> SavedPeer {
        SavedPeer {
            id: self.node.id(),
            known: self.known,
            seen: self.seen,
            since: self.samples.front().map(|sample| sample.position).unwrap_or_default(),
            is_awaited: self.may_stand_in(u64::MAX),
            reached: self.reached,
            is_lost: self.is_lost(),
            is_silent: matches!(self.contact, Contact::Lost { is_silent: true, .. }),
            is_excused: self.is_excused,
            duty: if self.deferred.is_some() { Duty::Backlog } else { self.duty },
        }
    }

    /// Takes what an earlier run knew, or what was known under another name. A store that now
    /// `drops` nothing owes nothing either.
    pub fn restore(&mut self, saved: &SavedPeer, drops: bool) {
        (self.known, self.seen, self.is_excused) = (saved.known, saved.seen, saved.is_excused);
        self.down_us = (!saved.is_awaited).then_some(0);
        self.restart_at(saved.since);
        self.reached = saved.reached;
        if drops && saved.duty == Duty::Backlog && saved.is_awaited {
            (self.duty, self.is_awaited) = (Duty::Backlog, true);
        }
    }
}
