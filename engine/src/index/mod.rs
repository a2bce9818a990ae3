//! One partition's index: a cuckoo table of 8-byte entries that holds no keys.
//!
//! A key may be in either of two buckets, each a cache line. An entry's other bucket follows from
//! its tag, so entries can move without their keys. Any core may search at any time; changes are
//! made under the partition's lock.

mod entry;
mod rebuild;

use std::io;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use arrayvec::ArrayVec;
use crossbeam_utils::CachePadded;
pub(crate) use entry::Pointer;
use entry::{Packing, READS_MAX};
pub(crate) use rebuild::Rebuild;

use crate::format::Address;
use crate::hash::KeyHash;
use crate::memory::{Words, prefetch};

const BUCKET_SLOTS: usize = 8;
pub(crate) const BUCKET_BYTES: usize = BUCKET_SLOTS * size_of::<u64>();
/// How many buckets a search for room may queue. It is ample up to 99% full.
const SEARCH_BUCKETS_MAX: usize = 256;
/// Reclaim makes room from here on.
const CROWDED_PERCENT: usize = 93;
/// New keys wait from here on.
const FULL_PERCENT: usize = 96;

/// An entry's place in the table, good until the next change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot(usize);

/// The entries that may be a key's.
pub(crate) type Candidates = ArrayVec<(Slot, Pointer), { 2 * BUCKET_SLOTS }>;

pub(crate) struct Index {
    words: Words,
    buckets: usize,
    packing: Packing,
    /// Rises after an entry is copied to its other bucket and before its old slot is reused. A
    /// search that saw no rise missed nothing.
    moves: CachePadded<AtomicU64>,
    len: CachePadded<AtomicUsize>,
}

impl Index {
    pub fn new(buckets: usize, device_bytes: u64) -> io::Result<Self> {
        Ok(Self {
            words: Words::zeroed(buckets * BUCKET_SLOTS)?,
            buckets,
            packing: Packing::new(device_bytes),
            moves: CachePadded::default(),
            len: CachePadded::default(),
        })
    }

    pub fn len(&self) -> usize {
        self.len.load(Ordering::Relaxed)
    }

    pub fn buckets(&self) -> usize {
        self.buckets
    }

    /// How many entries it holds before it is crowded.
    pub fn capacity(&self) -> usize {
        self.words.len() * CROWDED_PERCENT / 100
    }

    pub fn is_crowded(&self) -> bool {
        self.len() > self.capacity()
    }

    pub fn prefetch(&self, hash: KeyHash) {
        for bucket in self.buckets_of(hash) {
            prefetch(&self.words[bucket * BUCKET_SLOTS]);
        }
    }

    pub fn candidates(&self, hash: KeyHash) -> Candidates {
        let tag = self.packing.tag_of_hash(hash);
        let [first, second] = self.buckets_of(hash);
        let mut found = Candidates::new();
        loop {
            let moves = self.moves.load(Ordering::Acquire);
            for bucket in [first, second].into_iter().take(1 + usize::from(first != second)) {
                for (slot, word) in self.slots(bucket) {
                    if self.packing.tag(word) == tag && word != 0 {
                        found.push((slot, self.packing.unpack(word)));
                    }
                }
            }
            if self.moves.load(Ordering::Acquire) == moves {
                return found;
            }
            found.clear();
        }
    }

    /// The entry of the record at `address`.
    pub fn find(&self, hash: KeyHash, address: Address) -> Option<(Slot, Pointer)> {
        self.candidates(hash).into_iter().find(|(_, pointer)| pointer.address == address)
    }

    /// Counts a read, without the lock. One that races with a change is lost, harmlessly.
    pub fn count_read(&self, slot: Slot, address: Address) {
        let _ = self.words[slot.0].fetch_update(Ordering::Relaxed, Ordering::Relaxed, |word| {
            (self.packing.unpack(word).address == address && word & READS_MAX < READS_MAX)
                .then_some(word + 1)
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
        for (slot, word) in (0..self.buckets).flat_map(|bucket| self.slots(bucket)) {
            if word != 0 && doomed(slot, self.packing.unpack(word)) {
                self.remove(slot);
            }
        }
    }

    pub fn clear(&self) {
        if self.len.swap(0, Ordering::Relaxed) != 0 {
            self.words.clear();
        }
    }

    /// Empties a slot for `hash` by the shortest chain of moves, and reports each as `(from, to)`.
    fn make_room(&self, hash: KeyHash, mut moved: impl FnMut(Slot, Slot)) -> Option<Slot> {
        let homes = self.buckets_of(hash);
        let empty = |bucket| self.slots(bucket).filter(|&(_, word)| word == 0);
        let emptier = homes.into_iter().max_by_key(|&bucket| empty(bucket).count())?;
        if let Some((slot, _)) = empty(emptier).next() {
            return Some(slot);
        }
        // Each step is a full bucket, with the step and the slot whose entry would move into it.
        let mut steps = ArrayVec::<(usize, Option<(usize, Slot)>), SEARCH_BUCKETS_MAX>::new();
        steps.extend(homes.map(|bucket| (bucket, None)));
        let mut step = 0;
        let (mut mover, mut hole) = 'search: loop {
            for (slot, word) in self.slots(steps.get(step)?.0) {
                let other = self.other_bucket(steps[step].0, self.packing.tag(word));
                if let Some((hole, _)) = empty(other).next() {
                    break 'search (Some((step, slot)), hole);
                }
                let _ = steps.try_push((other, Some((step, slot))));
            }
            step += 1;
        };
        while let Some((step, from)) = mover {
            self.words[hole.0].store(self.words[from.0].load(Ordering::Relaxed), Ordering::Release);
            self.moves.fetch_add(1, Ordering::Release);
            moved(from, hole);
            (mover, hole) = (steps[step].1, from);
        }
        self.words[hole.0].store(0, Ordering::Release);
        Some(hole)
    }

    fn slots(&self, bucket: usize) -> impl Iterator<Item = (Slot, u64)> {
        let first = bucket * BUCKET_SLOTS;
        let words = self.words[first..first + BUCKET_SLOTS].iter();
        (first..).map(Slot).zip(words.map(|word| word.load(Ordering::Acquire)))
    }

    fn buckets_of(&self, hash: KeyHash) -> [usize; 2] {
        let first = self.scale(hash.place);
        [first, self.other_bucket(first, self.packing.tag_of_hash(hash))]
    }

    /// The two buckets add up to a function of the tag, so each leads to the other.
    fn other_bucket(&self, bucket: usize, tag: u64) -> usize {
        let sum = self.scale(tag.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        if sum >= bucket { sum - bucket } else { sum + self.buckets - bucket }
    }

    fn scale(&self, bits: u64) -> usize {
        ((u128::from(bits) * self.buckets as u128) >> 64) as usize
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;
    use crate::hash::mix;

    fn key(number: u64) -> (KeyHash, Pointer) {
        let hash = KeyHash { place: mix(number), tag: mix(!number) as u32 };
        (hash, Pointer::new(Address((number + 1) * 8), 100, 0))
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
            let index = Index::new(10_007, device_bytes).unwrap();
            let stored = (0..).take_while(|&number| insert(&index, number)).count();
            assert_eq!(stored, 10_007 * BUCKET_SLOTS * FULL_PERCENT / 100);
            assert!((0..stored as u64).all(|number| find(&index, number).is_some()));
        }
    }

    #[test]
    fn a_search_never_misses_an_entry_that_is_being_moved() {
        let index = Index::new(16, 1 << 40).unwrap();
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
        assert!(index.moves.load(Ordering::Relaxed) > 10_000);
    }
}
