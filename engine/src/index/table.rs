//! A cuckoo table of 8-byte entries.
//!
//! A key may be in either of two buckets, each a cache line. An entry's other bucket follows from
//! its tag, so entries can move without their keys. The table grows in place as keys arrive, up to
//! its full size.

use std::io;
use std::sync::atomic::Ordering;

use crossbeam_utils::CachePadded;

use super::clear::Stale;
use super::entry::Packing;
use super::probe::Probe;
use super::shape::Shape;
use super::{BUCKET_BYTES, BUCKET_SLOTS, FULL_PERCENT, Ghosts, IndexMemory, Pointer, Reads, Slot};
use crate::base::hash::KeyHash;
use crate::base::memory::Pages;
use crate::base::prefetch::Prefetches;
use crate::base::shared::{Array, AtomicU8, AtomicU64, AtomicUsize};
use crate::format::Address;

pub(crate) struct Table {
    pub(super) words: Array<AtomicU64>,
    /// The row of each entry whose bucket may still be split: see `room.rs`.
    pub(super) rows: Array<AtomicU8>,
    /// The largest shape that the table can grow to. The arrays may have room for more.
    full: AtomicUsize,
    pub(super) packing: Packing,
    probe: Probe,
    pub(super) memory: IndexMemory,
    ghosts: Ghosts,
    shape: AtomicUsize,
    /// Rises after an entry is copied to another bucket and before its old slot is reused. A
    /// search that saw no rise missed nothing. One that finds its entry does not look here.
    pub(super) moves: CachePadded<AtomicU64>,
    pub(super) len: CachePadded<AtomicUsize>,
    pub(super) stale: Stale,
    /// The slots before this have been given their huge pages.
    pub(super) prefaulted: AtomicUsize,
}

impl Table {
    /// A table with room for `buckets`, at the `offsets` in the memory's file or else empty. It must
    /// be [opened](Self::open).
    pub(super) fn new(
        buckets: usize,
        offsets: Option<[u64; 2]>,
        packing: Packing,
        memory: &IndexMemory,
    ) -> io::Result<Self> {
        let (slots, [words_at, rows_at]) =
            (buckets * BUCKET_SLOTS, offsets.map_or([None; 2], |offsets| offsets.map(Some)));
        Ok(Self {
            words: memory.array(slots, Pages::Growing, words_at)?,
            rows: memory.array(slots / 2, Pages::Small, rows_at)?,
            full: AtomicUsize::new(0),
            packing,
            probe: Probe::detect(),
            memory: memory.clone(),
            ghosts: Ghosts::new(buckets * BUCKET_BYTES / Ghosts::INDEX_BYTES_EACH, memory)?,
            shape: AtomicUsize::new(0),
            moves: CachePadded::default(),
            len: CachePadded::default(),
            stale: Stale::default(),
            prefaulted: AtomicUsize::new(0),
        })
    }

    /// Starts a use of a table that is new or has been [closed](Self::close).
    pub(super) fn open(&self, full: Shape, shape: Shape) {
        self.full.store(full.pack(), Ordering::Relaxed);
        self.shape.store(shape.pack(), Ordering::Release);
        self.words.limit_huge_pages(full.slots());
        self.ghosts.reset(full.buckets * BUCKET_BYTES / Ghosts::INDEX_BYTES_EACH);
        self.memory.add(self.resident_bytes(shape));
    }

    /// Gives back the last of the RAM of a table that has been cleared and released.
    pub(super) fn close(&self) {
        self.words.release(0..self.words.len());
        self.rows.release(0..self.rows.len());
        self.ghosts.reset(0);
        self.prefaulted.store(0, Ordering::Relaxed);
        self.memory.subtract(self.resident_bytes(self.shape()));
    }

    pub fn len(&self) -> usize {
        self.len.load(Ordering::Relaxed)
    }

    pub fn ghosts(&self) -> &Ghosts {
        &self.ghosts
    }

    /// The table's size when fully grown.
    pub fn bytes_max(&self) -> usize {
        self.full().buckets * BUCKET_BYTES
    }

    pub(super) fn full(&self) -> Shape {
        Shape::unpack(self.full.load(Ordering::Relaxed))
    }

    pub(super) fn entries_max(&self) -> usize {
        self.full().slots() * FULL_PERCENT / 100
    }

    pub fn prefetch(&self, hashes: impl Iterator<Item = KeyHash>) {
        let prefetches = Prefetches::default();
        hashes.for_each(|hash| prefetches.add(self.lines_of(hash)));
        prefetches.issue();
    }

    /// A word of each cache line that a search would read.
    #[inline]
    pub fn lines_of(&self, hash: KeyHash) -> [*const AtomicU64; 2] {
        let ([first, second], start) = (self.buckets_of(hash), self.words.as_ptr());
        [start.wrapping_add(first * BUCKET_SLOTS), start.wrapping_add(second * BUCKET_SLOTS)]
    }

    /// Counts a read, without the lock. A count that races with a change is lost, which is
    /// harmless.
    pub fn count_read(&self, slot: Slot, address: Address) {
        // The slot may be one of a larger table that this one has just replaced.
        let Some(word) = self.words.get(slot.0) else { return };
        let _ = word.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |word| {
            let Pointer { address: own, reads, .. } = self.packing.unpack(word);
            (own == address).then_some(word & !Reads::MASK | reads.raised() as u64)
        });
    }

    /// An empty slot for `hash`, unless the table is full.
    pub(super) fn vacancy(&self, hash: KeyHash) -> Option<Slot> {
        if self.len() >= self.entries_max() {
            return None;
        }
        self.make_room(hash, |_, _| {})
    }

    /// Fills an empty slot, or replaces an entry in one step.
    pub(super) fn set(&self, slot: Slot, hash: KeyHash, pointer: Pointer) {
        if self.words[slot.0].load(Ordering::Relaxed) == 0 {
            self.len.store(self.len() + 1, Ordering::Relaxed);
        }
        self.words[slot.0].store(self.packing.pack(hash, pointer), Ordering::Release);
    }

    pub(super) fn remove(&self, slot: Slot) {
        self.words[slot.0].store(0, Ordering::Release);
        self.len.store(self.len() - 1, Ordering::Relaxed);
    }

    /// Removes every entry that `doomed` picks, in one pass over the table.
    pub(super) fn remove_if(&self, mut doomed: impl FnMut(Slot, Pointer) -> bool) {
        for (slot, word) in (0..self.shape().buckets).flat_map(|bucket| self.slots(bucket)) {
            if word != 0 && doomed(slot, self.packing.unpack(word)) {
                self.remove(slot);
            }
        }
    }

    #[inline]
    pub(super) fn shape(&self) -> Shape {
        Shape::unpack(self.shape.load(Ordering::Acquire))
    }

    pub(super) fn reshape(&self, new: Shape) {
        self.memory.add(self.resident_bytes(new).wrapping_sub(self.resident_bytes(self.shape())));
        self.shape.store(new.pack(), Ordering::Release);
        self.count_move();
    }

    pub(super) fn count_move(&self) {
        self.moves.store(self.moves.load(Ordering::Relaxed) + 1, Ordering::Release);
    }

    #[inline(always)]
    pub(super) fn matches(&self, buckets: [usize; 2], mask: u64, wanted: u64) -> u32 {
        let (all, _) = self.words.as_chunks();
        self.probe.matches([&all[buckets[0]], &all[buckets[1]]], mask, wanted)
    }

    pub(super) fn slots(&self, bucket: usize) -> impl Iterator<Item = (Slot, u64)> {
        let first = bucket * BUCKET_SLOTS;
        let words = self.words[first..first + BUCKET_SLOTS].iter();
        (first..).map(Slot).zip(words.map(|word| word.load(Ordering::Acquire)))
    }

    #[inline(always)]
    pub(super) fn buckets_of(&self, hash: KeyHash) -> [usize; 2] {
        let shape = self.shape();
        let [first, second] = shape.homes(hash, self.packing);
        [shape.bucket(first), shape.bucket(second)]
    }
}
