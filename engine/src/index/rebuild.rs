//! Fills an index from summaries.
//!
//! A tag cannot tell an overwrite from a collision, and reading keys would be far too slow. So
//! while one partition is rebuilt, each slot has a side note with 64 more bits of the hash.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::{Index, Pointer, Slot};
use crate::hash::KeyHash;
use crate::memory::{Array, Pages};

/// An index that is being filled. Each entry has a word of the caller's beside it.
pub(crate) struct Rebuild<'a> {
    index: &'a Index,
    /// For each slot, the hash's `place` and the caller's word.
    notes: Array<AtomicU64>,
}

impl<'a> Rebuild<'a> {
    /// The side notes' size, as a multiple of the index's.
    pub const SIZE_FACTOR: usize = 2;

    pub fn new(index: &'a Index) -> io::Result<Self> {
        Ok(Self {
            index,
            notes: Array::zeroed(index.words.len() * Self::SIZE_FACTOR, Pages::Huge)?,
        })
    }

    pub fn prefetch(&self, hash: KeyHash) {
        self.index.prefetch(hash);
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

    fn word(&self, slot: Slot) -> u64 {
        self.notes[2 * slot.0 + 1].load(Relaxed)
    }
}
