//! A drive's segments: which are free, and what a reader must know of the others.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::format::{Generation, Geometry, SegmentId, Sequence};

/// Who wants room in the log. The last free segments are kept for those who make more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Claimant {
    Store,
    Delete,
    Reclaim,
}

/// What any core may read of a segment without a lock.
#[derive(Default)]
pub(crate) struct Segment {
    generation: AtomicU64,
    sequence: AtomicU64,
    /// Records from this offset on may still be only in write buffers.
    written_bytes: AtomicU32,
    /// When its records were entered in the ledger, at the earliest.
    since: AtomicU32,
}

impl Segment {
    pub fn generation(&self) -> Generation {
        Generation(self.generation.load(Ordering::Acquire))
    }

    /// Its place in its log. Unless the partition is locked, check the generation afterwards.
    pub fn sequence(&self) -> Sequence {
        Sequence(self.sequence.load(Ordering::Acquire))
    }

    pub fn since(&self) -> u32 {
        self.since.load(Ordering::Relaxed)
    }

    pub fn is_written(&self, offset: u32) -> bool {
        offset < self.written_bytes.load(Ordering::Acquire)
    }

    pub fn set_written(&self, bytes: u32) {
        self.written_bytes.store(bytes, Ordering::Release);
    }

    /// Starts a use of the segment, before any index entry points into it.
    pub fn begin(&self, generation: Generation, sequence: Sequence, written_bytes: u32, now: u32) {
        self.since.store(now, Ordering::Relaxed);
        self.set_written(written_bytes);
        self.generation.store(generation.0, Ordering::Release);
        self.sequence.store(sequence.0, Ordering::Release);
    }
}

pub(crate) struct Space {
    segments: Box<[Segment]>,
    /// Oldest first, which spreads wear and keeps writes in order.
    free: Mutex<VecDeque<SegmentId>>,
    free_len: AtomicUsize,
    /// Those that wait to be discarded before they are free.
    dead: Mutex<VecDeque<SegmentId>>,
    /// Counts those that are being discarded too.
    dead_len: AtomicUsize,
    /// The segments that only reclaim may take.
    pub reserve: usize,
    /// How many more it keeps free, so that writers seldom wait.
    pub margin: usize,
}

impl Space {
    pub fn new(geometry: &Geometry) -> Self {
        let count = geometry.segments();
        Self {
            segments: (0..count).map(|_| Segment::default()).collect(),
            free: Mutex::default(),
            free_len: AtomicUsize::new(0),
            dead: Mutex::default(),
            dead_len: AtomicUsize::new(0),
            reserve: (count / 128).clamp(2, 128),
            margin: (count / 64).clamp(2, 256),
        }
    }

    pub fn segment(&self, id: SegmentId) -> &Segment {
        &self.segments[id.0 as usize]
    }

    pub fn free(&self) -> usize {
        self.free_len.load(Ordering::Relaxed)
    }

    /// Whether `claimant` may add to an open segment. Without this, clients would fill the
    /// segments that reclaim opens from its reserve.
    pub fn admits(&self, claimant: Claimant) -> bool {
        self.free() >= self.floor(claimant)
    }

    pub fn take(&self, claimant: Claimant) -> Option<SegmentId> {
        let mut free = self.free.lock();
        if free.len() <= self.floor(claimant) {
            return None;
        }
        self.free_len.store(free.len() - 1, Ordering::Relaxed);
        free.pop_front()
    }

    pub fn release(&self, ids: impl IntoIterator<Item = SegmentId>) {
        let mut free = self.free.lock();
        free.extend(ids);
        self.free_len.store(free.len(), Ordering::Relaxed);
    }

    pub fn dead(&self) -> usize {
        self.dead_len.load(Ordering::Relaxed)
    }

    /// Hands segments to the trimmer.
    pub fn bury(&self, ids: impl Iterator<Item = SegmentId>) {
        let mut dead = self.dead.lock();
        let before = dead.len();
        dead.extend(ids);
        self.dead_len.fetch_add(dead.len() - before, Ordering::Relaxed);
    }

    /// The next segments to discard, which are neighbours.
    pub fn next_dead_run(&self, most: usize) -> Option<Vec<SegmentId>> {
        let mut dead = (self.dead() > 0).then(|| self.dead.lock())?;
        let neighbours =
            dead.iter().zip(dead.front()?.0..).take(most).take_while(|(id, next)| id.0 == *next);
        let count = neighbours.count();
        Some(dead.drain(..count).collect())
    }

    pub fn revive(&self, run: Vec<SegmentId>) {
        let count = run.len();
        self.release(run);
        self.dead_len.fetch_sub(count, Ordering::Relaxed);
    }

    /// How many free segments `claimant` must leave.
    pub fn floor(&self, claimant: Claimant) -> usize {
        match claimant {
            Claimant::Store => self.reserve + 1,
            Claimant::Delete => self.reserve,
            Claimant::Reclaim => 0,
        }
    }
}
