//! Gives an index another full size while it is in use.
//!
//! An entry lacks the bits of its hash that a table of another size needs. So the caller opens a
//! *draft*, and names the hash and address of each record from the summaries. Changes meanwhile go
//! to both tables. The draft never has an entry that the current table lacks, so it is complete once
//! it has as many.

use std::io;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::{Index, NO_TABLE, Pointer, Shape, Slot, TABLES_MAX, Table};
use crate::base::hash::KeyHash;
use crate::format::Address;

/// A table that searches do not use. It must be [released](Index::release_spare).
pub(crate) struct Spare(usize);

/// All of these need the partition's lock, but for the first two.
impl Index {
    pub fn needs_resize(&self) -> bool {
        self.wanted().buckets != self.full().buckets
    }

    pub(super) fn wanted(&self) -> Shape {
        Shape::unpack(self.wanted.load(Relaxed))
    }

    /// Sets the size that it should have, and returns the one that it was to have before.
    pub fn want(&self, buckets_max: usize) -> usize {
        Shape::unpack(self.wanted.swap(Shape::within(buckets_max).pack(), Relaxed)).buckets
    }

    pub fn give_up_resize(&self) {
        self.wanted.store(self.full().pack(), Relaxed);
    }

    /// Whether its entries would fit the size that it should have.
    pub fn fits_wanted(&self) -> bool {
        self.len() <= Self::entries_max(self.wanted().buckets)
    }

    /// The last spare table must have been released.
    pub fn open_draft(&self) -> io::Result<Spare> {
        let (full, current) = (self.wanted(), self.current.load(Relaxed) % TABLES_MAX);
        let suits = |&number: &usize| {
            number != current
                && self.tables[number].get().is_none_or(|table| table.words.len() >= full.slots())
        };
        let number = (0..TABLES_MAX).find(suits).ok_or(io::ErrorKind::OutOfMemory)?;
        if self.tables[number].get().is_none() {
            let buckets = full.buckets.next_power_of_two();
            let table = Table::new(buckets, None, self.packing, &self.memory)?;
            self.tables[number].get_or_init(|| Box::new(table));
        }
        self.table(number).open(full, full.fitting(self.len()));
        self.draft.store(number, Relaxed);
        Ok(Spare(number))
    }

    /// Whether there is a draft, and it has the size that is wanted now.
    pub fn is_drafting(&self) -> bool {
        self.draft().is_some_and(|draft| draft.full().buckets == self.wanted().buckets)
    }

    /// Takes one more of a spare table's huge pages, without the lock. Returns whether it has.
    pub fn prefault_spare(&self, spare: &Spare) -> bool {
        self.table(spare.0).prefault()
    }

    /// Gives the draft the entries of those of these records that have one.
    pub fn copy_to_draft(&self, records: impl Iterator<Item = (KeyHash, Address)> + Clone) {
        let Some(draft) = self.draft() else { return };
        for table in [draft, self] {
            table.prefetch(records.clone().map(|(hash, _)| hash));
        }
        for (hash, address) in records {
            if let Some((_, pointer)) = self.find(hash, address)
                && draft.slot_of(hash, address).is_none()
            {
                draft.insert(hash, pointer);
            }
        }
    }

    /// Makes the draft the current table if it is complete, and then changes `spare` to the old one.
    pub fn finish_draft(&self, spare: &mut Spare) -> bool {
        let is_complete = self.draft().is_some_and(|draft| draft.len() == self.len());
        if is_complete {
            let old = self.current.load(Relaxed);
            self.current.store((old / TABLES_MAX + 1) * TABLES_MAX + spare.0, Release);
            self.draft.store(NO_TABLE, Relaxed);
            spare.0 = old % TABLES_MAX;
        }
        is_complete
    }

    pub(super) fn abandon_draft(&self) {
        self.draft.store(NO_TABLE, Relaxed);
    }

    /// Gives back some of a spare table's RAM, and returns the table if it has more.
    pub fn release_spare(&self, spare: Spare) -> Option<Spare> {
        self.abandon_draft();
        let table = self.table(spare.0);
        table.clear();
        if table.release_some() {
            return Some(spare);
        }
        table.close();
        None
    }

    #[inline]
    pub(super) fn draft(&self) -> Option<&Table> {
        let number = self.draft.load(Relaxed);
        (number != NO_TABLE).then(|| self.table(number))
    }

    /// Takes the entry that is in `slot` of the current table out of the draft.
    #[cold]
    pub(super) fn remove_from(&self, draft: &Table, slot: Slot, hash: KeyHash) {
        let copy = self.revisit(slot, hash).and_then(|old| draft.slot_of(hash, old.address));
        copy.inspect(|&copy| draft.remove(copy));
    }
}

impl Table {
    fn slot_of(&self, hash: KeyHash, address: Address) -> Option<Slot> {
        self.glance(hash, |slot, pointer| (pointer.address == address).then_some(slot))
    }

    /// An entry that finds no room leaves the draft incomplete.
    #[cold]
    pub(super) fn insert(&self, hash: KeyHash, pointer: Pointer) {
        self.make_room(hash, |_, _| {}).inspect(|&slot| self.set(slot, hash, pointer));
    }
}
