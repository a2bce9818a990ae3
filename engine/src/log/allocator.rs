//! The segment allocator: which of a drive's segments are free, and what a reader must know of those
//! that are in use.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::base::clock::Clock;
use crate::format::block::Identity;
use crate::format::summary::Codec;
use crate::format::{Address, Generation, Geometry, Position, RecordId, Salt, SegmentId, Sequence};
use crate::log::id_lease::IdLease;

/// What a record is appended for. The last free segments are kept for the purposes that make room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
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
    /// When the segment was opened or recovered, in seconds on the store's clock. Live-data
    /// accounting measures its records' lifetimes from then.
    opened_at: AtomicU32,
}

impl Segment {
    pub fn generation(&self) -> Generation {
        Generation(self.generation.load(Ordering::Acquire))
    }

    /// The segment's place in its log. Unless the partition is locked, check the generation
    /// afterwards.
    pub fn sequence(&self) -> Sequence {
        Sequence(self.sequence.load(Ordering::Acquire))
    }

    pub fn opened_at(&self) -> u32 {
        self.opened_at.load(Ordering::Relaxed)
    }

    pub fn is_written(&self, offset: u32) -> bool {
        offset < self.written_bytes.load(Ordering::Acquire)
    }

    pub fn set_written(&self, bytes: u32) {
        self.written_bytes.store(bytes, Ordering::Release);
    }

    /// Starts a use of the segment, before any index entry points into it.
    pub fn begin(&self, generation: Generation, sequence: Sequence, written_bytes: u32, now: u32) {
        self.opened_at.store(now, Ordering::Relaxed);
        self.set_written(written_bytes);
        self.generation.store(generation.0, Ordering::Release);
        self.sequence.store(sequence.0, Ordering::Release);
    }
}

pub(crate) struct SegmentAllocator {
    salt: Salt,
    geometry: Geometry,
    segments: Box<[Segment]>,
    /// Oldest first, which spreads wear and keeps writes in order.
    free: Mutex<VecDeque<SegmentId>>,
    free_len: AtomicUsize,
    /// The segments that must be discarded before they are free.
    dead: Mutex<VecDeque<SegmentId>>,
    /// The length of `dead`, plus the segments whose discard is in flight.
    dead_len: AtomicUsize,
    reserve: usize,
    reclaim_wanted: AtomicBool,
    ids: Arc<IdLease>,
    clock: Arc<Clock>,
}

impl SegmentAllocator {
    /// No segment is free until recovery has released those that are in no log.
    pub fn new(salt: Salt, geometry: Geometry, ids: Arc<IdLease>, clock: Arc<Clock>) -> Self {
        Self {
            salt,
            geometry,
            segments: (0..geometry.segments()).map(|_| Segment::default()).collect(),
            free: Mutex::default(),
            free_len: AtomicUsize::new(0),
            dead: Mutex::default(),
            dead_len: AtomicUsize::new(0),
            reserve: (geometry.segments() / 128).clamp(2, 128),
            reclaim_wanted: AtomicBool::new(true),
            ids,
            clock,
        }
    }

    pub fn salt(&self) -> Salt {
        self.salt
    }

    pub fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    /// How many free segments only reclaim may take.
    pub fn reserve(&self) -> usize {
        self.reserve
    }

    /// How many further segments reclaim keeps free, so that writers seldom wait.
    pub fn margin(&self) -> usize {
        (self.segments.len() / 64).clamp(2, 256)
    }

    pub fn segment(&self, id: SegmentId) -> &Segment {
        &self.segments[id.0 as usize]
    }

    pub fn segment_at(&self, address: Address) -> &Segment {
        self.segment(self.geometry.locate(address).0)
    }

    /// The record that is at `address` now.
    pub fn record_at(&self, address: Address) -> RecordId {
        RecordId { address, generation: self.segment_at(address).generation() }
    }

    /// Where in its log an indexed record is.
    pub fn position_of(&self, address: Address) -> Position {
        let (id, offset) = self.geometry.locate(address);
        Position { sequence: self.segment(id).sequence(), offset }
    }

    /// Whether the record at `address` can be read from the device, or is still in a write buffer.
    pub fn is_written(&self, address: Address) -> bool {
        let (id, offset) = self.geometry.locate(address);
        self.segment(id).is_written(offset)
    }

    /// How to encode and decode one use of a segment.
    pub fn codec(&self, id: SegmentId, identity: Identity) -> Codec {
        let (start, segment_bytes) = (self.geometry.start(id), self.geometry.segment_bytes);
        Codec { salt: self.salt, identity, start, segment_bytes }
    }

    /// Asks the next core that polls to check whether anything must be reclaimed.
    pub fn want_reclaim(&self) {
        if !self.reclaim_wanted.load(Ordering::Relaxed) {
            self.reclaim_wanted.store(true, Ordering::Release);
        }
    }

    /// Whether reclaim has been wanted since the last call.
    pub fn take_reclaim_request(&self) -> bool {
        self.reclaim_wanted.load(Ordering::Relaxed)
            && self.reclaim_wanted.swap(false, Ordering::Acquire)
    }

    pub fn free(&self) -> usize {
        self.free_len.load(Ordering::Relaxed)
    }

    /// Whether `purpose` may add to an open segment. Without this, clients would fill the
    /// segments that reclaim opens from its reserve.
    pub fn may_append(&self, purpose: Purpose) -> bool {
        self.free() >= self.min_free(purpose)
    }

    /// Takes a free segment, to be the one at `sequence` in a log.
    pub fn allocate(
        &self,
        purpose: Purpose,
        sequence: Sequence,
    ) -> Option<(SegmentId, Generation)> {
        self.want_reclaim();
        let generation = Generation(self.ids.take(1)?);
        let id = self.take(purpose)?;
        self.segment(id).begin(generation, sequence, 0, self.clock.seconds());
        Some((id, generation))
    }

    fn take(&self, purpose: Purpose) -> Option<SegmentId> {
        let mut free = self.free.lock();
        if free.len() <= self.min_free(purpose) {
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

    /// Queues segments for a discard, after which they become free.
    pub fn queue_discard(&self, ids: impl Iterator<Item = SegmentId>) {
        let mut dead = self.dead.lock();
        let before = dead.len();
        dead.extend(ids);
        self.dead_len.fetch_add(dead.len() - before, Ordering::Relaxed);
    }

    /// Takes the next run of up to `most` adjacent segments to discard.
    pub fn next_discard(&self, most: usize) -> Option<Vec<SegmentId>> {
        let mut dead = (self.dead() > 0).then(|| self.dead.lock())?;
        let neighbours =
            dead.iter().zip(dead.front()?.0..).take(most).take_while(|(id, next)| id.0 == *next);
        let count = neighbours.count();
        Some(dead.drain(..count).collect())
    }

    pub fn finish_discard(&self, run: Vec<SegmentId>) {
        let count = run.len();
        self.release(run);
        self.dead_len.fetch_sub(count, Ordering::Relaxed);
    }

    /// How many free segments `purpose` must leave.
    pub fn min_free(&self, purpose: Purpose) -> usize {
        match purpose {
            Purpose::Store => self.reserve + 1,
            Purpose::Delete => self.reserve,
            Purpose::Reclaim => 0,
        }
    }
}
