//! Fills an index from summaries.
//!
//! A tag cannot tell an overwrite from a collision, and reading keys would be far too slow. So
//! while one partition is rebuilt, each slot has a side note with 64 more bits of the hash.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use super::{BUCKET_SLOTS, Pointer, Slot, Table};
use crate::base::hash::KeyHash;
use crate::base::ids::TenantId;
use crate::base::memory::Pages;
use crate::base::prefetch::Prefetches;
use crate::base::shared::{Array, AtomicU16, AtomicU64};

/// A word of the caller's data, the entry's tenant, and a word that is kept only for tenants.
pub(crate) type Aside = (u64, TenantId, u64);

/// An index that is being filled. Each entry has a note beside it.
pub(crate) struct Rebuild<'a> {
    index: &'a Table,
    /// For each slot, the hash's `place` and the caller's word.
    notes: Array<AtomicU64>,
    /// For each slot, the rest of its aside. These take no RAM in a store without tenants.
    tenants: Array<AtomicU16>,
    serials: Array<AtomicU64>,
    has_tenants: bool,
}

impl<'a> Rebuild<'a> {
    /// The side notes' size, as a multiple of the index's.
    pub fn size_factor(has_tenants: bool) -> f64 {
        if has_tenants { 3.25 } else { 2.0 }
    }

    /// The index must be empty. It is sized for `records` at once, which is quicker than growing.
    pub fn new(index: &'a Table, records: usize, has_tenants: bool) -> io::Result<Self> {
        while index.release_some() {}
        index.reshape(index.full().fitting(records));
        while index.prefault() {}
        let slots = index.full().slots();
        Ok(Self {
            index,
            notes: Array::zeroed(slots * 2, Pages::Huge)?,
            tenants: Array::zeroed(slots, Pages::Small)?,
            serials: Array::zeroed(slots, Pages::Small)?,
            has_tenants,
        })
    }

    /// Prefetches the buckets of `hashes`, and their notes.
    pub fn prefetch(&self, hashes: impl Iterator<Item = KeyHash>) {
        let prefetches = Prefetches::default();
        for bucket in hashes.flat_map(|hash| self.index.buckets_of(hash)) {
            let first = bucket * BUCKET_SLOTS;
            let notes = &self.notes[2 * first..];
            prefetches.add::<AtomicU64, _>([
                &self.index.words[first],
                &notes[0],
                &notes[BUCKET_SLOTS],
            ]);
        }
        prefetches.issue();
    }

    /// Removes the entry of `hash` if `is_meant` accepts its pointer, and returns what it was.
    pub fn remove(
        &self,
        hash: KeyHash,
        is_meant: impl Fn(Pointer) -> bool,
    ) -> Option<(Pointer, Aside)> {
        let (slot, pointer) = self.index.glance(hash, |slot, pointer| {
            let is_own = self.notes[2 * slot.0].load(Relaxed) == hash.place;
            (is_own && is_meant(pointer)).then_some((slot, pointer))
        })?;
        self.index.remove(slot);
        Some((pointer, self.note(slot)))
    }

    /// Adds an entry for a hash that has none. False if there is no room at all.
    pub fn insert(&self, hash: KeyHash, pointer: Pointer, new: Aside) -> bool {
        let note = |slot: Slot, place, (word, tenant, serial): Aside| {
            if self.has_tenants {
                self.tenants[slot.0].store(tenant.0, Relaxed);
                self.serials[slot.0].store(serial, Relaxed);
            }
            self.notes[2 * slot.0].store(place, Relaxed);
            self.notes[2 * slot.0 + 1].store(word, Relaxed);
        };
        let follow =
            |from: Slot, to| note(to, self.notes[2 * from.0].load(Relaxed), self.note(from));
        let Some(slot) = self.index.make_room(hash, follow) else { return false };
        self.index.set(slot, hash, pointer);
        note(slot, hash.place, new);
        true
    }

    /// Removes the entries that `doomed` picks by their pointer and note.
    pub fn remove_if(&self, mut doomed: impl FnMut(Pointer, Aside) -> bool) {
        self.index.remove_if(|slot, pointer| doomed(pointer, self.note(slot)));
    }

    /// Makes the index as small as its entries allow, if many of the records were dead. With
    /// `is_tight`, it does so however little that saves.
    pub fn finish(self, is_tight: bool) {
        let (index, notes) = (self.index, &self.notes);
        let fitting = index.full().fitting(index.len());
        let slack = if is_tight { 0 } else { index.shape().buckets / 8 };
        if fitting.buckets + slack >= index.shape().buckets {
            return;
        }
        // Each entry's place and word go to the front of the notes, never over one still unread.
        let slots = (0..index.shape().buckets).flat_map(|bucket| index.slots(bucket));
        let entries = slots.filter(|&(_, word)| word != 0);
        let words = entries.flat_map(|(slot, word)| [notes[2 * slot.0].load(Relaxed), word]);
        let end = words.zip(notes.iter()).map(|(word, note)| note.store(word, Relaxed)).count();
        index.clear();
        while index.release_some() {}
        index.reshape(fitting);
        while index.prefault() {}
        for [place, word] in notes[..end].as_chunks().0 {
            let word = word.load(Relaxed);
            let hash = KeyHash { place: place.load(Relaxed), tag: index.packing.tag(word) as u32 };
            let slot =
                index.make_room(hash, |_, _| {}).expect("a table can grow to hold them again");
            index.set(slot, hash, index.packing.unpack(word));
        }
    }

    fn note(&self, slot: Slot) -> Aside {
        let word = self.notes[2 * slot.0 + 1].load(Relaxed);
        match self.has_tenants {
            true => (
                word,
                TenantId(self.tenants[slot.0].load(Relaxed)),
                self.serials[slot.0].load(Relaxed),
            ),
            false => (word, TenantId::NONE, 0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::hash::mix;
    use crate::format::Address;
    use crate::index::{Index, IndexMemory};

    #[test]
    fn the_index_ends_at_the_size_of_its_keys_whatever_the_guess() {
        let key = |number: u64| {
            let hash = KeyHash { place: mix(number), tag: mix(!number) as u32 };
            (hash, Pointer::new(Address((number + 1) * 8), 100, crate::index::Reads::None))
        };
        for records in [0, 20_000, 1_000_000] {
            let memory = IndexMemory::default();
            let index = Index::new(20_000, 4 << 40, &memory).unwrap();
            let rebuild = Rebuild::new(&index, records, false).unwrap();
            assert!((0..20_000).all(|number| rebuild.insert(
                key(number).0,
                key(number).1,
                (number, TenantId::NONE, 0)
            )));
            assert!((10_000..20_000).all(|number| rebuild.remove(key(number).0, |_| true)
                == Some((key(number).1, (number, TenantId::NONE, 0)))));
            rebuild.finish(false);
            assert!(memory.bytes() < 10_000 * 12);
            for (number, (hash, pointer)) in (0..20_000).map(|number| (number, key(number))) {
                assert_eq!(index.find(hash, pointer.address).is_some(), number < 10_000);
            }
        }
    }
}
