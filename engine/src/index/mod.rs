//! One partition's index: a cuckoo table of 8-byte entries that holds no keys.
//!
//! A key may be in either of two buckets, each a cache line. An entry's other bucket follows from
//! its tag, so entries can move without their keys. The table grows in place as keys arrive. Any
//! core may search at any time; changes are made under the partition's lock.

mod entry;
mod ghosts;
mod probe;
mod reads;
mod rebuild;
mod room;
mod shape;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize, Ordering};

use arrayvec::ArrayVec;
use crossbeam_utils::CachePadded;
use entry::Packing;
pub(crate) use entry::Pointer;
pub(crate) use ghosts::Ghosts;
use probe::Probe;
pub(crate) use reads::Reads;
pub(crate) use rebuild::{Aside, Rebuild};
use shape::Shape;

use crate::base::hash::KeyHash;
use crate::base::memory::{Array, Pages, Prefetches};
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

/// The entries whose tag matches a key's.
pub(crate) type Candidates = ArrayVec<(Slot, Pointer), { 2 * BUCKET_SLOTS }>;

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
    version: CachePadded<Version>,
    len: CachePadded<AtomicUsize>,
}

struct Version {
    /// Rises after an entry is copied to another bucket and before its old slot is reused. A
    /// search that saw no rise missed nothing.
    moves: AtomicU64,
    shape: AtomicUsize,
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
            version: CachePadded::new(Version { moves: AtomicU64::new(0), shape }),
            len: CachePadded::default(),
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
        hashes.flat_map(|hash| self.lines_of(hash)).for_each(|word| prefetches.add(word));
        prefetches.issue();
    }

    /// A word of each cache line that a search would read.
    #[inline]
    pub fn lines_of(&self, hash: KeyHash) -> [&AtomicU64; 2] {
        self.buckets_of(hash).map(|bucket| &self.words[bucket * BUCKET_SLOTS])
    }

    #[inline]
    pub fn candidates(&self, hash: KeyHash) -> Candidates {
        let (mask, wanted) = self.packing.pattern(hash);
        let mut found = Candidates::new();
        loop {
            let moves = self.version.moves.load(Ordering::Acquire);
            let buckets = self.buckets_of(hash);
            let mut matches = self.matches(buckets, mask, wanted);
            if buckets[0] == buckets[1] {
                matches >>= BUCKET_SLOTS;
            }
            while matches != 0 {
                let bit = matches.trailing_zeros();
                let slot =
                    Slot::at(buckets[bit as usize / BUCKET_SLOTS], bit % BUCKET_SLOTS as u32);
                let word = self.words[slot.0].load(Ordering::Acquire);
                if word & mask == wanted && word != 0 {
                    found.push((slot, self.packing.unpack(word)));
                }
                matches &= matches - 1;
            }
            if self.version.moves.load(Ordering::Acquire) == moves {
                return found;
            }
            found.clear();
        }
    }

    /// The entry of the record at `address`.
    pub fn find(&self, hash: KeyHash, address: Address) -> Option<(Slot, Pointer)> {
        self.candidates(hash).iter().find(|(_, pointer)| pointer.address == address).copied()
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

    /// Removes every entry, and gives the RAM back.
    pub fn clear(&self) {
        if self.len.swap(0, Ordering::Relaxed) != 0 || self.shape().buckets > self.full.columns {
            self.words.release(0..self.words.len());
            self.rows.release(0..self.rows.len());
            self.reshape(self.full.smallest());
        }
    }

    fn shape(&self) -> Shape {
        Shape::unpack(self.full.columns, self.version.shape.load(Ordering::Acquire))
    }

    fn reshape(&self, new: Shape) {
        let growth = self.resident_bytes(new).wrapping_sub(self.resident_bytes(self.shape()));
        self.footprint.0.fetch_add(growth, Ordering::Relaxed);
        self.version.shape.store(new.pack(), Ordering::Release);
        self.version.moves.fetch_add(1, Ordering::Release);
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
        shape.homes(hash, self.packing).map(|home| shape.bucket(home))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;
    use crate::base::hash::mix;

    fn key(number: u64) -> (KeyHash, Pointer) {
        let hash = KeyHash { place: mix(number), tag: mix(!number) as u32 };
        (hash, Pointer::new(Address((number + 1) * 8), 100, Reads::None))
    }

    fn insert(index: &Index, number: u64) -> bool {
        let (hash, pointer) = key(number);
        index.vacancy(hash).inspect(|&slot| index.set(slot, hash, pointer)).is_some()
    }

    fn find(index: &Index, number: u64) -> Option<Slot> {
        let (hash, pointer) = key(number);
        index.find(hash, pointer.address).map(|(slot, _)| slot)
    }

    #[test]
    fn it_fills_to_its_limit_and_loses_nothing_on_any_size_of_device() {
        for device_bytes in [16 << 20, 4 << 40, 64 << 40] {
            let index = Index::new(10_007, device_bytes, &Footprint::default()).unwrap();
            let stored = (0..).take_while(|&number| insert(&index, number)).count();
            assert_eq!(stored, 9984 * BUCKET_SLOTS * FULL_PERCENT / 100);
            assert!((0..stored as u64).all(|number| find(&index, number).is_some()));
        }
    }

    #[test]
    fn it_takes_memory_as_keys_arrive_and_gives_it_back_when_cleared() {
        let footprint = Footprint::default();
        let index = Index::new(30_000, 1 << 40, &footprint).unwrap();
        let least = footprint.bytes();
        assert!(least * 100 < index.bytes_max());
        for _ in 0..2 {
            for number in 0..index.capacity() {
                assert!(insert(&index, number as u64));
                assert!(
                    footprint.bytes() <= (least + 13 * number).min(index.bytes_max() + (64 << 10))
                );
            }
            assert_eq!(footprint.bytes(), index.bytes_max());
            index.clear();
            assert_eq!((footprint.bytes(), find(&index, 0)), (least, None));
        }
    }

    #[test]
    fn a_search_never_misses_an_entry_while_the_table_grows() {
        for _ in 0..20 {
            let index = Index::new(4096, 1 << 40, &Footprint::default()).unwrap();
            assert!((0..8).all(|number| insert(&index, number)));
            std::thread::scope(|scope| {
                let filler = scope.spawn(|| (8..30_000).all(|number| insert(&index, number)));
                while !filler.is_finished() {
                    assert!((0..8).all(|number| find(&index, number).is_some()));
                }
                assert!(filler.join().unwrap());
            });
        }
    }

    #[test]
    fn a_search_never_misses_an_entry_that_is_being_moved() {
        let index = Index::new(16, 1 << 40, &Footprint::default()).unwrap();
        assert!((0..110).all(|number| insert(&index, number)));
        let stop = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for number in 1000..400_000 {
                    insert(&index, number);
                    find(&index, number - 10).inspect(|&slot| index.remove(slot));
                }
                stop.store(true, Ordering::Relaxed);
            });
            while !stop.load(Ordering::Relaxed) {
                assert!((0..110).all(|number| find(&index, number).is_some()));
            }
        });
        assert!(index.version.moves.load(Ordering::Relaxed) > 10_000);
    }
}
