//! The segment allocator: which of a drive's segments are free.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence};

use parking_lot::Mutex;

use crate::base::clock::Clock;
use crate::format::block::Identity;
use crate::format::note::Target;
use crate::format::summary::Codec;
use crate::format::{Address, Generation, Geometry, RecordId, Salt, SegmentId, Stream};
use crate::log::id_lease::IdLease;
use crate::log::segment::Segment;

/// What a record is appended for. The last free segments are kept for the purposes that make room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Store,
    Delete,
    Reclaim,
}

/// One victim's copies may need this many segments.
const RESERVE_MIN: usize = 2;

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
    /// Reclaim cannot free its reserve, so it makes do with the least.
    is_cramped: AtomicBool,
    expired_bytes: AtomicU64,
    reclaim_wanted: AtomicBool,
    clearings: AtomicU64,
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
            reserve: (geometry.segments() / 128).clamp(RESERVE_MIN, 128),
            is_cramped: AtomicBool::new(false),
            expired_bytes: AtomicU64::new(0),
            reclaim_wanted: AtomicBool::new(true),
            clearings: AtomicU64::new(0),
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

    /// How many victims reclaim may be copying at once.
    pub fn victims_max(&self) -> usize {
        if self.is_cramped() { 1 } else { self.reserve / RESERVE_MIN }
    }

    /// How many segments reclaim keeps free: its reserve, and a margin so that writers seldom wait.
    pub fn free_target(&self) -> usize {
        self.reserve + 1 + (self.segments.len() / 64).clamp(2, 256)
    }

    pub fn is_cramped(&self) -> bool {
        self.is_cramped.load(Ordering::Relaxed)
    }

    /// Lets clients take most of the reserve, until [`Self::restore_reserve`] finds it whole.
    pub fn cramp(&self) {
        self.is_cramped.store(true, Ordering::Relaxed);
    }

    /// Returns whether the drive has just ceased to be cramped.
    pub fn restore_reserve(&self) -> bool {
        self.free() > self.reserve + 1 && self.is_cramped.swap(false, Ordering::Relaxed)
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

    /// The segment that a note names, unless that has been freed since.
    pub fn segment_of(&self, target: Target) -> Option<SegmentId> {
        let (id, _) = self.geometry.locate(target.address);
        target.is_in(self.segments.get(id.0 as usize)?.generation()).then_some(id)
    }

    /// Whether the record that a note names will still be there when this segment is freed. Segments
    /// are told apart by address, as two may agree in the half of the generation that a note has.
    pub fn outlasts(&self, target: Target, segment: &Codec) -> bool {
        self.segment_of(target).is_some_and(|id| self.geometry.start(id) != segment.start)
    }

    /// The bytes of expired items that have left the index, in all segments that are in use.
    pub fn expired_bytes(&self) -> u64 {
        self.expired_bytes.load(Ordering::Relaxed)
    }

    pub fn note_expired(&self, address: Address, bytes: u32) {
        self.segment_at(address).expired_bytes.add(bytes);
        self.expired_bytes.fetch_add(bytes.into(), Ordering::Relaxed);
    }

    /// Whether a segment holds new items, or mostly copies that have not earned their place either.
    pub fn is_unproven(&self, id: SegmentId) -> bool {
        let segment = self.segment(id);
        segment.place().1 == Stream::New
            || segment.unproven_bytes.get() > self.geometry.segment_bytes / 4 * 3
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
        // Whoever takes a request that is there already must see what led to this one too.
        fence(Ordering::SeqCst);
        if !self.reclaim_wanted.load(Ordering::Relaxed) {
            self.reclaim_wanted.store(true, Ordering::Release);
        }
    }

    /// Whether reclaim has been wanted since the last call.
    pub fn take_reclaim_request(&self) -> bool {
        self.reclaim_wanted.load(Ordering::Relaxed)
            && self.reclaim_wanted.swap(false, Ordering::SeqCst)
    }

    /// Notes that a partition has given up all its segments.
    pub fn count_clearing(&self) {
        self.clearings.fetch_add(1, Ordering::SeqCst);
    }

    pub fn clearings(&self) -> u64 {
        self.clearings.load(Ordering::SeqCst)
    }

    pub fn free(&self) -> usize {
        self.free_len.load(Ordering::Relaxed)
    }

    /// Whether `purpose` may add to an open segment. Without this, clients would fill the
    /// segments that reclaim opens from its reserve.
    pub fn may_append(&self, purpose: Purpose) -> bool {
        self.free() >= self.min_free(purpose)
    }

    /// Takes a free segment. `identity` is given its generation and the time.
    pub fn allocate(
        &self,
        purpose: Purpose,
        identity: impl FnOnce(Generation, u32) -> Identity,
    ) -> Option<(SegmentId, Identity)> {
        self.want_reclaim();
        let identity = identity(Generation(self.ids.take(1)?), self.clock.seconds());
        let id = self.take(purpose)?;
        self.segment(id).begin(&identity, 0, identity.opened_at);
        Some((id, identity))
    }

    fn take(&self, purpose: Purpose) -> Option<SegmentId> {
        let mut free = self.free.lock();
        if free.len() <= self.min_free(purpose) {
            return None;
        }
        self.free_len.store(free.len() - 1, Ordering::Relaxed);
        free.pop_front()
    }

    /// Ends the use of segments that recovery will no longer look for. They become free at once, or
    /// after a discard.
    pub fn release(&self, ids: &[SegmentId], discards: bool) {
        ids.iter().for_each(|&id| self.forget(id));
        if discards {
            let mut dead = self.dead.lock();
            dead.extend(ids);
            self.dead_len.fetch_add(ids.len(), Ordering::Relaxed);
        } else {
            self.add_free(ids);
        }
    }

    /// Ends the use of a segment without freeing it.
    pub fn forget(&self, id: SegmentId) {
        let segment = self.segment(id);
        segment.end();
        self.expired_bytes.fetch_sub(segment.expired_bytes.get().into(), Ordering::Relaxed);
        segment.expired_bytes.set(0);
    }

    fn add_free(&self, ids: &[SegmentId]) {
        let mut free = self.free.lock();
        free.extend(ids);
        self.free_len.store(free.len(), Ordering::Relaxed);
    }

    pub fn dead(&self) -> usize {
        self.dead_len.load(Ordering::Relaxed)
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
        self.add_free(&run);
        self.dead_len.fetch_sub(run.len(), Ordering::Relaxed);
    }

    /// How many free segments `purpose` must leave.
    pub fn min_free(&self, purpose: Purpose) -> usize {
        match purpose {
            Purpose::Store if self.is_cramped() => RESERVE_MIN,
            Purpose::Delete if self.is_cramped() => RESERVE_MIN - 1,
            Purpose::Store => self.reserve + 1,
            Purpose::Delete => self.reserve - 1,
            Purpose::Reclaim => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::clock::{Now, Reading};
    use crate::base::doorbell::Doorbell;
    use crate::base::ids::Ids;
    use crate::format::block::Layout;
    use crate::format::{BLOCK_BYTES, Sequence};
    use crate::log::group_commit::GroupCommit;

    #[test]
    fn a_record_outlasts_a_segment_that_is_four_billion_ids_younger() {
        let group_commit = GroupCommit::new(Arc::new(Doorbell::new().unwrap()));
        let ids = IdLease::new(Arc::new(Ids::resume(0, None)), Arc::new(group_commit));
        let clock = Clock::new(Reading { store_ms: 0, wall_ms: 0 }, Now::read());
        let geometry = Geometry::for_size(Geometry::SIZE_BYTES_MIN).unwrap();
        let allocator = SegmentAllocator::new(Salt(1), geometry, Arc::new(ids), Arc::new(clock));
        let [old, young] = [(1, 7), (2, 7 + (1 << 32))].map(|(number, generation)| {
            let identity = Identity {
                partition: 0,
                stream: Stream::New,
                sequence: Sequence(number.into()),
                generation: Generation(generation),
                previous_end: 0,
                opened_at: 0,
                layout: Layout::new(false, BLOCK_BYTES),
            };
            allocator.segment(SegmentId(number)).begin(&identity, 0, 0);
            allocator.codec(SegmentId(number), identity)
        });
        let target = allocator.record_at(old.start.plus(64)).into();
        assert!(allocator.outlasts(target, &young));
        assert!(!allocator.outlasts(target, &old));
        allocator.forget(SegmentId(1));
        assert!(!allocator.outlasts(target, &young));
    }
}
