//! The record of changes, as all cores share it: their outboxes, and its newest page.
//!
//! The record is a series of numbered pages of entries. The recorder moves the outboxes into it in
//! numbered rounds. A reply that must not go before its entry is durable waits for a round.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};
use windrow_engine::nonblocking::Doorbell;

use super::entry::{Entry, Kind};
use super::lock;
use super::recent::Recent;

/// A page is one record of the store, and an outbox always fits in one.
pub(super) const PAGE_BYTES_MAX: usize = 60 << 10;
/// An outbox that holds this much is emptied without waiting for the recorder's timer.
const BULK_BYTES: usize = 24 << 10;

/// A place in a record, between two entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub page: u64,
    pub offset: u32,
}

impl Position {
    pub(super) fn start_of(page: u64) -> Self {
        Self { page, offset: 0 }
    }
}

/// The end of the record.
#[derive(Default)]
pub(super) struct Tail {
    /// Names the record. It is 0 until the record has been opened.
    pub id: u64,
    /// The record's first page, and its first that has not been trimmed.
    pub start: u64,
    pub first: u64,
    /// The page that was open when this node last emptied itself, which took those before it.
    pub emptied: u64,
    /// The page that takes entries. Those before it are in the store.
    pub page: u64,
    pub bytes: Vec<u8>,
    /// Peers are told nothing beyond this, because a crash may give those positions other entries.
    pub durable: Position,
}

#[repr(align(128))]
struct Outbox {
    entries: Mutex<Vec<u8>>,
    is_full: AtomicBool,
    recent: Mutex<Recent>,
    /// The last round that the core has asked for.
    awaited: AtomicU64,
    doorbell: Arc<Doorbell>,
}

pub(super) struct Record {
    outboxes: Box<[Outbox]>,
    tail: Mutex<Tail>,
    has_bulk: AtomicBool,
    started: AtomicU64,
    wanted: AtomicU64,
    finished: AtomicU64,
    running_cores: AtomicUsize,
}

impl Record {
    pub fn new(doorbells: Vec<Arc<Doorbell>>) -> Self {
        let outbox = |doorbell| Outbox {
            entries: Mutex::new(Vec::with_capacity(PAGE_BYTES_MAX)),
            is_full: AtomicBool::new(false),
            recent: Mutex::new(Recent::new()),
            awaited: AtomicU64::new(0),
            doorbell,
        };
        Self {
            running_cores: doorbells.len().into(),
            outboxes: doorbells.into_iter().map(outbox).collect(),
            tail: Mutex::default(),
            has_bulk: AtomicBool::new(false),
            started: AtomicU64::new(0),
            wanted: AtomicU64::new(0),
            finished: AtomicU64::new(0),
        }
    }

    pub fn tail(&self) -> MutexGuard<'_, Tail> {
        lock(&self.tail)
    }

    /// Whether the core's outbox takes another entry. If not, the core is woken after the next round.
    #[inline]
    pub fn has_room(&self, core: usize) -> bool {
        let is_full = self.outboxes[core].is_full.load(Relaxed);
        if is_full {
            self.ask(core);
        }
        !is_full
    }

    /// The outbox must have room. Only the recorder ever competes for its lock.
    #[inline]
    pub fn add(&self, core: usize, entry: &Entry<'_>) {
        let outbox = &self.outboxes[core];
        let mut entries = lock(&outbox.entries);
        let was_bulk = entries.len() >= BULK_BYTES;
        entry.encode(&mut entries);
        if entries.len() >= BULK_BYTES {
            outbox.is_full.store(entries.len() + Entry::BYTES_MAX > PAGE_BYTES_MAX, Relaxed);
            if !was_bulk {
                self.has_bulk.store(true, SeqCst);
                self.wake_recorder();
            }
        }
    }

    /// Returns the round after which all that is in the outboxes now is durable. A round raises
    /// `started` before it empties them, so the next one is sure to.
    pub fn ask(&self, core: usize) -> u64 {
        let (round, awaited) = (self.started.load(SeqCst) + 1, &self.outboxes[core].awaited);
        if awaited.load(Relaxed) < round {
            awaited.store(round, SeqCst);
            self.wanted.fetch_max(round, SeqCst);
            self.wake_recorder();
        }
        round
    }

    /// Like [`Self::ask`], unless the core has lately asked for an entry that says as much.
    #[inline]
    pub fn ask_unless_recent(&self, core: usize, entry: (u64, Kind), now_us: u64) -> u64 {
        lock(&self.outboxes[core].recent).round_for(entry, now_us, || self.ask(core))
    }

    pub fn finished(&self) -> u64 {
        self.finished.load(SeqCst)
    }

    /// Call this before the pages are cleared, so that no peer finds the gap without its cause.
    pub fn note_emptying(&self) {
        let tail = &mut *self.tail();
        tail.emptied = tail.page;
    }

    pub fn note_stopped(&self) {
        self.running_cores.fetch_sub(1, SeqCst);
        self.wake_recorder();
    }

    fn wake_recorder(&self) {
        self.outboxes[0].doorbell.ring();
    }
}

/// The recorder's side.
impl Record {
    pub fn have_all_stopped(&self) -> bool {
        self.running_cores.load(SeqCst) == 0
    }

    pub fn has_bulk(&self) -> bool {
        self.has_bulk.load(SeqCst)
    }

    /// Whether a core waits for a round after this one.
    pub fn is_wanted_after(&self, round: u64) -> bool {
        self.wanted.load(SeqCst) > round
    }

    /// Returns the round's number. The outboxes must be emptied next.
    pub fn start_round(&self) -> u64 {
        self.started.fetch_add(1, SeqCst) + 1
    }

    /// Passes each outbox's entries to `take`. `spare` is an empty buffer, and stays one.
    pub fn empty_outboxes(&self, spare: &mut Vec<u8>, mut take: impl FnMut(&[u8])) {
        self.has_bulk.store(false, SeqCst);
        for outbox in &self.outboxes {
            let mut entries = lock(&outbox.entries);
            if !entries.is_empty() {
                std::mem::swap(&mut *entries, spare);
                outbox.is_full.store(false, Relaxed);
                drop(entries);
                take(spare);
                spare.clear();
            }
        }
    }

    /// Returns how far the record was durable before.
    pub fn finish_round(&self, round: u64, end: Position) -> Position {
        let old_end = std::mem::replace(&mut self.tail().durable, end);
        let before = self.finished.swap(round, SeqCst);
        let waiting = self.outboxes.iter().filter(|one| one.awaited.load(SeqCst) > before);
        waiting.for_each(|outbox| outbox.doorbell.ring());
        old_end
    }
}
