//! One partition's index: a hash table that holds no keys.
//!
//! Any core may search at any time. Changes are made under the partition's lock. The index has one
//! current [`Table`], and while it is being resized a draft too (`resize.rs`).

mod clear;
mod entry;
mod ghosts;
mod memory;
mod probe;
mod reads;
mod rebuild;
mod resize;
mod room;
mod search;
mod shape;
mod snapshot;
mod table;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::Ordering;

use entry::Packing;
pub(crate) use entry::Pointer;
pub(crate) use ghosts::Ghosts;
pub(crate) use memory::IndexMemory;
pub(crate) use reads::Reads;
pub(crate) use rebuild::{Aside, Rebuild};
use shape::Shape;
pub(crate) use snapshot::IndexSnapshot;
use table::Table;

use crate::base::hash::KeyHash;
use crate::base::shared::AtomicUsize;

const BUCKET_SLOTS: usize = 8;
pub(crate) const BUCKET_BYTES: usize = BUCKET_SLOTS * size_of::<u64>();
/// Above this load, reclaim makes room in the index.
const CROWDED_PERCENT: usize = 93;
/// At this load, new keys must wait for room.
const FULL_PERCENT: usize = 96;
/// A store that does not evict keeps what lies past this for overwrites of large values.
const RESERVED_FROM_PERCENT: usize = 94;
/// An index has at most two tables for each power of two that its size can be.
const TABLES_MAX: usize = 64;
const NO_TABLE: usize = usize::MAX;

/// An entry's place in the table, good until the next change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot(usize);

impl Slot {
    fn at(bucket: usize, place: u32) -> Self {
        Self(bucket * BUCKET_SLOTS + place as usize)
    }
}

/// What only reads is done on its current table.
pub(crate) struct Index {
    /// A search may still be in a table that has been replaced. So a table is never dropped, but
    /// gives its RAM back and is used again.
    tables: [OnceLock<Box<Table>>; TABLES_MAX],
    /// The number of the current table, plus [`TABLES_MAX`] for each one before it.
    current: AtomicUsize,
    draft: AtomicUsize,
    /// The full shape that it should have.
    wanted: AtomicUsize,
}

impl std::ops::Deref for Index {
    type Target = Table;

    #[inline(always)]
    fn deref(&self) -> &Table {
        self.table(self.current.load(Ordering::Acquire))
    }
}

impl Index {
    pub fn new(buckets_max: usize, device_bytes: u64, memory: &IndexMemory) -> io::Result<Self> {
        let full = Shape::within(buckets_max);
        let table = Table::new(full.buckets, None, Packing::new(device_bytes), memory)?;
        table.open(full, full.smallest());
        Ok(Self::of(table))
    }

    fn of(table: Table) -> Self {
        let (wanted, mut table) = (table.full().pack(), Some(Box::new(table)));
        Self {
            tables: std::array::from_fn(|_| table.take().map_or_else(OnceLock::new, Into::into)),
            current: AtomicUsize::new(0),
            draft: AtomicUsize::new(NO_TABLE),
            wanted: AtomicUsize::new(wanted),
        }
    }

    /// How many entries an index that is made with `buckets_max` holds when it is full.
    pub fn entries_max(buckets_max: usize) -> usize {
        Shape::within(buckets_max).slots() * FULL_PERCENT / 100
    }

    /// How many entries such an index holds before it is crowded.
    pub fn capacity_of(buckets_max: usize) -> usize {
        Shape::within(buckets_max).slots() * CROWDED_PERCENT / 100
    }

    /// How many entries it holds before it is crowded.
    pub fn capacity(&self) -> usize {
        self.usable_slots() * CROWDED_PERCENT / 100
    }

    pub fn unreserved_room(&self) -> usize {
        (self.usable_slots() * RESERVED_FROM_PERCENT / 100).saturating_sub(self.len())
    }

    pub fn is_crowded(&self) -> bool {
        self.len() > self.capacity()
    }

    /// An empty slot for `hash`, unless the index is full.
    pub fn vacancy(&self, hash: KeyHash) -> Option<Slot> {
        let fits = self.draft().is_none_or(|draft| self.len() < draft.entries_max());
        fits.then(|| Table::vacancy(self, hash))?
    }

    /// Fills an empty slot, or replaces an entry in one step.
    pub fn set(&self, slot: Slot, hash: KeyHash, pointer: Pointer) {
        if let Some(draft) = self.draft() {
            self.remove_from(draft, slot, hash);
            draft.insert(hash, pointer);
        }
        Table::set(self, slot, hash, pointer);
    }

    /// `hash` is that of the entry, unless that is unknown.
    pub fn remove(&self, slot: Slot, hash: Option<KeyHash>) {
        match (self.draft(), hash) {
            (Some(draft), Some(hash)) => self.remove_from(draft, slot, hash),
            (Some(_), None) => self.abandon_draft(),
            (None, _) => {}
        }
        Table::remove(self, slot);
    }

    /// Removes every entry that `doomed` picks, in one pass over the table.
    pub fn remove_if(&self, doomed: impl FnMut(Slot, Pointer) -> bool) {
        self.abandon_draft();
        Table::remove_if(self, doomed);
    }

    /// Removes every entry.
    pub fn clear(&self) {
        self.draft().inspect(|draft| draft.clear());
        Table::clear(self);
    }

    /// An index that is about to shrink already counts as the smaller one.
    fn usable_slots(&self) -> usize {
        self.full().slots().min(self.wanted().slots())
    }

    #[inline(always)]
    fn table(&self, number: usize) -> &Table {
        self.tables[number % TABLES_MAX].get().expect("only a table that was made has a number")
    }
}
