//! Fills an index from summaries.
//!
//! A tag cannot tell an overwrite from a collision, and reading keys would be far too slow. So
//! while one partition is rebuilt, each slot has a side note with 64 more bits of the hash.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::{BUCKET_SLOTS, Index, Pointer, Slot};
use crate::hash::KeyHash;
use crate::memory::{Array, Pages, Prefetches};

/// An index that is being filled. Each entry has a word of the caller's beside it.
pub(crate) struct Rebuild<'a> {
    index: &'a Index,
    /// For each slot, the hash's `place` and the caller's word.
    notes: Array<AtomicU64>,
}

impl<'a> Rebuild<'a> {
    /// The side notes' size, as a multiple of the index's.
    pub const SIZE_FACTOR: usize = 2;

    /// The index must be empty. It is sized for `records` at once, which is quicker than growing.
    pub fn new(index: &'a Index, records: usize) -> io::Result<Self> {
        index.reshape(index.shape_for(records));
        Ok(Self {
            index,
            notes: Array::zeroed(index.words.len() * Self::SIZE_FACTOR, Pages::Huge)?,
        })
    }

    /// Brings in the buckets of `hashes`, and their notes.
    pub fn prefetch(&self, hashes: impl Iterator<Item = KeyHash>) {
        let prefetches = Prefetches::default();
        for bucket in hashes.flat_map(|hash| self.index.buckets_of(hash)) {
            let first = bucket * BUCKET_SLOTS;
            prefetches.add(&self.index.words[first]);
            prefetches.add(&self.notes[2 * first]);
            prefetches.add(&self.notes[2 * first + BUCKET_SLOTS]);
        }
        prefetches.issue();
    }

    /// Removes the entry of `hash`, and returns its word.
    pub fn remove(&self, hash: KeyHash) -> Option<u64> {
        let mut slots = self.index.candidates(hash).into_iter().map(|(slot, _)| slot);
        let slot = slots.find(|slot| self.notes[2 * slot.0].load(Relaxed) == hash.place)?;
        self.index.remove(slot);
        Some(self.word(slot))
    }

    /// Adds an entry for a hash that has none. False if there is no room at all.
    pub fn insert(&self, hash: KeyHash, pointer: Pointer, word: u64) -> bool {
        let note = |slot: Slot, place, word| {
            self.notes[2 * slot.0].store(place, Relaxed);
            self.notes[2 * slot.0 + 1].store(word, Relaxed);
        };
        let follow =
            |from: Slot, to| note(to, self.notes[2 * from.0].load(Relaxed), self.word(from));
        let Some(slot) = self.index.make_room(hash, follow) else { return false };
        self.index.set(slot, hash, pointer);
        note(slot, hash.place, word);
        true
    }

    /// Removes the entries that `doomed` picks by their pointer and word.
    pub fn remove_if(&self, mut doomed: impl FnMut(Pointer, u64) -> bool) {
        self.index.remove_if(|slot, pointer| doomed(pointer, self.word(slot)));
    }

    /// Makes the index as small as its entries allow, if many of the records were dead.
    pub fn finish(self) {
        let (index, notes) = (self.index, &self.notes);
        let fitting = index.shape_for(index.len());
        if fitting.buckets >= index.shape().buckets / 8 * 7 {
            return;
        }
        // The entries wait at the start of the notes, where they overwrite none that is unread.
        let mut end = 0;
        let slots = (0..index.shape().buckets).flat_map(|bucket| index.slots(bucket));
        for (slot, word) in slots.filter(|&(_, word)| word != 0) {
            notes[end].store(notes[2 * slot.0].load(Relaxed), Relaxed);
            notes[end + 1].store(word, Relaxed);
            end += 2;
        }
        index.clear();
        index.reshape(fitting);
        for [place, word] in notes[..end].as_chunks().0 {
            let word = word.load(Relaxed);
            let hash = KeyHash { place: place.load(Relaxed), tag: index.packing.tag(word) as u32 };
            let slot =
                index.make_room(hash, |_, _| {}).expect("a table can grow to hold them again");
            index.set(slot, hash, index.packing.unpack(word));
        }
    }

    fn word(&self, slot: Slot) -> u64 {
        self.notes[2 * slot.0 + 1].load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::Address;
    use crate::hash::mix;
    use crate::index::Footprint;

    #[test]
    fn the_index_ends_at_the_size_of_its_keys_whatever_the_guess() {
        let key = |number: u64| {
            let hash = KeyHash { place: mix(number), tag: mix(!number) as u32 };
            (hash, Pointer::new(Address((number + 1) * 8), 100, 0))
        };
        for records in [0, 20_000, 1_000_000] {
            let footprint = Footprint::default();
            let index = Index::new(20_000, 4 << 40, &footprint).unwrap();
            let rebuild = Rebuild::new(&index, records).unwrap();
            assert!((0..20_000).all(|number| rebuild.insert(key(number).0, key(number).1, number)));
            assert!((10_000..20_000).all(|number| rebuild.remove(key(number).0) == Some(number)));
            rebuild.finish();
            assert!(footprint.bytes() < 10_000 * 12);
            for (number, (hash, pointer)) in (0..20_000).map(|number| (number, key(number))) {
                assert_eq!(index.find(hash, pointer.address).is_some(), number < 10_000);
            }
        }
    }
}
