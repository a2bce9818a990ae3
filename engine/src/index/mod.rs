//! One partition's index: a cuckoo table of 8-byte entries that holds no keys.
//!
//! A key may be in either of two buckets, each a cache line. An entry's other bucket follows from
//! its tag, so entries can move without their keys. The table grows in place as keys arrive. Any
//! core may search at any time; changes are made under the partition's lock.

mod clear;
mod entry;
mod ghosts;
mod probe;
mod reads;
mod rebuild;
mod room;
mod search;
mod shape;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use clear::Stale;
use crossbeam_utils::CachePadded;
use entry::Packing;
pub(crate) use entry::Pointer;
pub(crate) use ghosts::Ghosts;
use probe::Probe;
pub(crate) use reads::Reads;
pub(crate) use rebuild::{Aside, Rebuild};
use shape::Shape;

use crate::base::hash::KeyHash;
use crate::base::memory::Pages;
use crate::base::prefetch::Prefetches;
use crate::base::shared::{Array, AtomicU8, AtomicU64, AtomicUsize};
use crate::format::Address;

const BUCKET_SLOTS: usize = 8;
pub(crate) const BUCKET_BYTES: usize = BUCKET_SLOTS * size_of::<u64>();
/// Above this load, reclaim makes room in the index.
const CROWDED_PERCENT: usize = 93;
/// At this load, new keys must wait for room.
const FULL_PERCENT: usize = 96;
/// A store that does not evict keeps what lies past this for overwrites of large values.
const RESERVED_FROM_PERCENT: usize = 94;

/// An entry's place in the table, good until the next change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot(usize);

impl Slot {
    fn at(bucket: usize, place: u32) -> Self {
        Self(bucket * BUCKET_SLOTS + place as usize)
    }
}

/// The RAM that all indexes of a store take, at most.
#[derive(Clone, Default)]
pub(crate) struct Footprint(Arc<CachePadded<AtomicUsize>>);

impl Footprint {
    pub fn bytes(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

pub(crate) struct Index {
    words: Array<AtomicU64>,
    /// The row of each entry whose bucket may still be split: see `room.rs`.
    rows: Array<AtomicU8>,
    /// The largest shape that the table can grow to.
    full: Shape,
    packing: Packing,
    probe: Probe,
    footprint: Footprint,
    ghosts: Ghosts,
    shape: AtomicUsize,
    /// Rises after an entry is copied to another bucket and before its old slot is reused. A
    /// search that saw no rise missed nothing. One that finds its entry does not look here.
    moves: CachePadded<AtomicU64>,
    len: CachePadded<AtomicUsize>,
    stale: Stale,
}

impl Index {
    pub fn new(buckets_max: usize, device_bytes: u64, footprint: &Footprint) -> io::Result<Self> {
        let full = Shape::within(buckets_max);
        let shape = AtomicUsize::new(full.smallest().pack());
        let index = Self {
            words: Array::zeroed(full.buckets * BUCKET_SLOTS, Pages::Growing)?,
            rows: Array::zeroed(full.buckets / 2 * BUCKET_SLOTS, Pages::Small)?,
            full,
            packing: Packing::new(device_bytes),
            probe: Probe::detect(),
            footprint: footprint.clone(),
            ghosts: Ghosts::new(full.buckets * BUCKET_BYTES / Ghosts::INDEX_BYTES_EACH, footprint)?,
            shape,
            moves: CachePadded::default(),
            len: CachePadded::default(),
            stale: Stale::default(),
        };
        footprint.0.fetch_add(index.resident_bytes(full.smallest()), Ordering::Relaxed);
        Ok(index)
    }

    /// How many entries an index that is made with `buckets_max` holds when it is full.
    pub fn entries_max(buckets_max: usize) -> usize {
        Shape::within(buckets_max).buckets * BUCKET_SLOTS * FULL_PERCENT / 100
    }

    pub fn len(&self) -> usize {
        self.len.load(Ordering::Relaxed)
    }

    pub fn ghosts(&self) -> &Ghosts {
        &self.ghosts
    }

    /// The table's size when fully grown.
    pub fn bytes_max(&self) -> usize {
        self.full.buckets * BUCKET_BYTES
    }

    /// How many entries it holds before it is crowded.
    pub fn capacity(&self) -> usize {
        self.words.len() * CROWDED_PERCENT / 100
    }

    pub fn unreserved_room(&self) -> usize {
        (self.words.len() * RESERVED_FROM_PERCENT / 100).saturating_sub(self.len())
    }

    pub fn is_crowded(&self) -> bool {
        self.len() > self.capacity()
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
        let _ = self.words[slot.0].fetch_update(Ordering::Relaxed, Ordering::Relaxed, |word| {
            let Pointer { address: own, reads, .. } = self.packing.unpack(word);
            (own == address).then_some(word & !Reads::MASK | reads.raised() as u64)
        });
    }

    /// An empty slot for `hash`, unless the table is full.
    pub fn vacancy(&self, hash: KeyHash) -> Option<Slot> {
        if self.len() >= self.words.len() * FULL_PERCENT / 100 {
            return None;
        }
        self.make_room(hash, |_, _| {})
    }

    /// Fills an empty slot, or replaces an entry in one step.
    pub fn set(&self, slot: Slot, hash: KeyHash, pointer: Pointer) {
        if self.words[slot.0].load(Ordering::Relaxed) == 0 {
            self.len.store(self.len() + 1, Ordering::Relaxed);
        }
        self.words[slot.0].store(self.packing.pack(hash, pointer), Ordering::Release);
    }

    pub fn remove(&self, slot: Slot) {
        self.words[slot.0].store(0, Ordering::Release);
        self.len.store(self.len() - 1, Ordering::Relaxed);
    }

    /// Removes every entry that `doomed` picks, in one pass over the table.
    pub fn remove_if(&self, mut doomed: impl FnMut(Slot, Pointer) -> bool) {
        for (slot, word) in (0..self.shape().buckets).flat_map(|bucket| self.slots(bucket)) {
            if word != 0 && doomed(slot, self.packing.unpack(word)) {
                self.remove(slot);
            }
        }
    }

    #[inline]
    fn shape(&self) -> Shape {
        Shape::unpack(self.full.columns, self.shape.load(Ordering::Acquire))
    }

    fn reshape(&self, new: Shape) {
        let growth = self.resident_bytes(new).wrapping_sub(self.resident_bytes(self.shape()));
        self.footprint.0.fetch_add(growth, Ordering::Relaxed);
        self.shape.store(new.pack(), Ordering::Release);
        self.count_move();
    }

    fn count_move(&self) {
        self.moves.store(self.moves.load(Ordering::Relaxed) + 1, Ordering::Release);
    }

    #[inline(always)]
    fn matches(&self, buckets: [usize; 2], mask: u64, wanted: u64) -> u32 {
        let (all, _) = self.words.as_chunks();
        self.probe.matches([&all[buckets[0]], &all[buckets[1]]], mask, wanted)
    }

    fn slots(&self, bucket: usize) -> impl Iterator<Item = (Slot, u64)> {
        let first = bucket * BUCKET_SLOTS;
        let words = self.words[first..first + BUCKET_SLOTS].iter();
        (first..).map(Slot).zip(words.map(|word| word.load(Ordering::Acquire)))
    }

    #[inline(always)]
    fn buckets_of(&self, hash: KeyHash) -> [usize; 2] {
        let shape = self.shape();
        let [first, second] = shape.homes(hash, self.packing);
        [shape.bucket(first), shape.bucket(second)]
    }
}
