//! What any core may read of a segment without a lock. It changes under the lock of the partition
//! that uses the segment.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

use serde::{Deserialize, Serialize};

use crate::base::clock::Expiry;
use crate::format::block::Identity;
use crate::format::{Address, Generation, RecordId, Sequence, Stream};

/// A number of bytes that only the holder of the partition's lock changes.
#[derive(Default)]
pub(crate) struct Tally(AtomicU32);

impl Tally {
    pub fn get(&self) -> u32 {
        self.0.load(Relaxed)
    }

    pub fn set(&self, bytes: u32) {
        self.0.store(bytes, Relaxed);
    }

    pub fn add(&self, bytes: u32) {
        self.set(self.get().saturating_add(bytes));
    }

    pub fn subtract(&self, bytes: u32) {
        self.set(self.get().saturating_sub(bytes));
    }
}

#[derive(Default)]
pub(crate) struct Segment {
    /// 0 while it is free.
    generation: AtomicU64,
    sequence: AtomicU64,
    /// Records from this offset on may still be only in write buffers.
    written_bytes: AtomicU32,
    /// When the segment was opened or recovered, in seconds on the store's clock. Live-data
    /// accounting measures its records' lifetimes from then.
    opened_at: AtomicU32,
    /// No indexed item in it expires before this.
    first_expiry: AtomicU32,
    /// A bit for each 64th of its records, by address: whether one of them has been touched.
    touched: AtomicU64,
    /// The items that the index points at.
    pub item_bytes: Tally,
    /// An estimate of the chunks and tombstones that are still needed. A sweep corrects it.
    pub other_bytes: Tally,
    /// The items that have left the index because they expired.
    pub expired_bytes: Tally,
    /// What reclaim has copied here only to compact, although nobody had read it.
    pub unproven_bytes: Tally,
    partition: AtomicU8,
    stream: AtomicU8,
    /// It is sealed, wholly written, and in a log.
    is_reclaimable: AtomicBool,
}

/// What a sealed segment's summary and its log do not say of it.
#[derive(Serialize, Deserialize)]
pub(crate) struct SegmentSnapshot {
    pub generation: Generation,
    pub opened_at: u32,
    first_expiry: u32,
    tallies: [u32; 3],
    pub expired_bytes: u32,
}

impl Segment {
    pub fn snapshot(&self) -> SegmentSnapshot {
        SegmentSnapshot {
            generation: self.generation(),
            opened_at: self.opened_at(),
            first_expiry: self.first_expiry().0,
            tallies: self.tallies().map(Tally::get),
            expired_bytes: self.expired_bytes.get(),
        }
    }

    /// The allocator must be told of the expired bytes.
    pub fn restore(&self, identity: &Identity, snapshot: &SegmentSnapshot) {
        self.begin(identity, u32::MAX, snapshot.opened_at);
        self.note_expiry(Expiry(snapshot.first_expiry));
        self.tallies().into_iter().zip(snapshot.tallies).for_each(|(own, bytes)| own.set(bytes));
    }

    fn tallies(&self) -> [&Tally; 3] {
        [&self.item_bytes, &self.other_bytes, &self.unproven_bytes]
    }

    /// Starts a use of the segment, before any index entry points into it.
    pub fn begin(&self, identity: &Identity, written_bytes: u32, now: u32) {
        self.opened_at.store(now, Relaxed);
        self.first_expiry.store(Expiry::NEVER.0, Relaxed);
        self.tallies().into_iter().for_each(|tally| tally.set(0));
        self.touched.store(0, Release);
        self.partition.store(identity.partition as u8, Relaxed);
        self.stream.store(identity.stream as u8, Relaxed);
        self.set_written(written_bytes);
        self.generation.store(identity.generation.0, Release);
        self.sequence.store(identity.sequence.0, Release);
    }

    pub(super) fn end(&self) {
        self.generation.store(0, Release);
    }

    pub fn generation(&self) -> Generation {
        Generation(self.generation.load(Acquire))
    }

    /// The segment's partition, log, and place in it. Unless the partition is locked, check the
    /// generation afterwards.
    pub fn place(&self) -> (usize, Stream, Sequence) {
        let stream = Stream::BOTH[usize::from(self.stream.load(Relaxed))];
        (self.partition.load(Relaxed).into(), stream, Sequence(self.sequence.load(Acquire)))
    }

    pub fn opened_at(&self) -> u32 {
        self.opened_at.load(Relaxed)
    }

    pub fn is_written(&self, offset: u32) -> bool {
        offset < self.written_bytes.load(Acquire)
    }

    pub(super) fn set_written(&self, bytes: u32) {
        self.written_bytes.store(bytes, Release);
    }

    pub fn note_touch(&self, address: Address) {
        self.touched.fetch_or(touch_bit(address), Release);
    }

    /// False only if a record of this segment is sure to have the expiry that it was written with.
    #[inline]
    pub fn may_be_touched(&self, record: RecordId) -> bool {
        self.touched.load(Acquire) & touch_bit(record.address) != 0
            || self.generation() != record.generation
    }

    pub fn is_reclaimable(&self) -> bool {
        self.is_reclaimable.load(Acquire)
    }

    pub(super) fn set_reclaimable(&self, is_reclaimable: bool) {
        self.is_reclaimable.store(is_reclaimable, Release);
    }

    /// About how much reclaim would have to copy to keep everything.
    pub fn live_bytes(&self) -> u32 {
        self.item_bytes.get().saturating_add(self.other_bytes.get())
    }

    pub fn first_expiry(&self) -> Expiry {
        Expiry(self.first_expiry.load(Relaxed))
    }

    pub fn note_expiry(&self, expiry: Expiry) {
        self.first_expiry.store(self.first_expiry().earlier(expiry).0, Relaxed);
    }

    /// Returns the first expiry, and forgets it, for a sweep that will note them all again.
    pub fn take_first_expiry(&self) -> Expiry {
        Expiry(self.first_expiry.swap(Expiry::NEVER.0, Relaxed))
    }
}

#[inline]
fn touch_bit(address: Address) -> u64 {
    1 << (address.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58)
}
