//! A cache of records in RAM, in whatever memory the index has not taken yet.
//!
//! ```text
//! │ cell │ cell │ cell │ … │ given back, as the index grew │
//!     └─ a table, a small queue and a main queue of its own (`cell.rs`)
//! ```
//!
//! A copy is used only if its record id is the one that the index points to, so a change to a key
//! needs no invalidation, and no copy can be stale. Reads take no lock, and a write that would have
//! to wait is skipped.

mod cell;
mod entry;
mod extents;
mod item;
mod words;

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering;

use crossbeam_utils::CachePadded;
use extents::{CellMemory, Extents};
pub(crate) use item::RecordView;

use crate::base::hash::{KeyHash, mix};
use crate::base::prefetch::Prefetches;
use crate::base::shared::{AtomicU64, AtomicUsize};
use crate::device::io::Fetched;
use crate::format::RecordId;
use crate::log::contents::{Contents, Want};

const CELL_BYTES_MIN: usize = 4096;
/// The largest cell whose offsets fit in a table entry.
const CELL_BYTES_MAX: usize = 2 << 20;

/// Why a record is offered to the cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OfferedOn {
    Read,
    Write,
    /// A write of a new key, amid many and no reads. It is not worth another item's place.
    Load,
}

/// Where a key's copy would be, for as long as the number of cells stays the same.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    cell: u32,
    fingerprint: u32,
}

pub(crate) struct HotCache {
    extents: Extents,
    /// How many cells the keys are first spread over, how many may be in use, and how many are.
    span: AtomicUsize,
    cells_max: AtomicUsize,
    live: AtomicUsize,
    resident_words: CachePadded<AtomicUsize>,
    /// The RAM that the cache and the index may take together.
    shared_bytes: AtomicUsize,
}

impl HotCache {
    pub fn new(bytes_max: usize, shared_bytes: usize) -> io::Result<Self> {
        let cell_bytes = bytes_max.clamp(CELL_BYTES_MIN, CELL_BYTES_MAX) & !(CELL_BYTES_MIN - 1);
        let cells = bytes_max / cell_bytes;
        Ok(Self {
            extents: Extents::new(cells, cell_bytes / size_of::<u64>())?,
            span: AtomicUsize::new(cells),
            cells_max: AtomicUsize::new(cells),
            live: AtomicUsize::new(0),
            resident_words: CachePadded::default(),
            shared_bytes: AtomicUsize::new(shared_bytes),
        })
    }

    /// Makes the addresses for a cache of `bytes_max`. If that is the largest so far, the keys get
    /// new places, and the cache fills anew.
    pub fn reserve(&self, bytes_max: usize) -> io::Result<()> {
        let cells = bytes_max / self.extents.cell_bytes();
        self.extents.reserve(cells)?;
        self.span.fetch_max(cells, Ordering::Release);
        Ok(())
    }

    /// Changes the sizes of [`Self::new`], within what is reserved. It releases a cell at a time, so
    /// that no core that calls [`Self::fit`] meanwhile has more than that to do.
    pub fn resize(&self, bytes_max: usize, shared_bytes: usize, taken_bytes: impl Fn() -> usize) {
        let kept_bytes = bytes_max.min(shared_bytes.saturating_sub(taken_bytes()));
        let [kept, cells] = [kept_bytes, bytes_max].map(|bytes| bytes / self.extents.cell_bytes());
        for cells_max in (kept..self.live.load(Ordering::Relaxed)).rev() {
            self.cells_max.store(cells_max, Ordering::Relaxed);
            self.fit(taken_bytes());
        }
        self.shared_bytes.store(shared_bytes, Ordering::Relaxed);
        self.cells_max.store(cells, Ordering::Release);
        self.fit(taken_bytes());
    }

    /// The RAM that the cache takes now.
    pub fn resident_bytes(&self) -> usize {
        self.resident_words.load(Ordering::Relaxed) * size_of::<u64>()
    }

    /// The RAM that is left for the cache once the index and any loans have `taken_bytes`.
    pub fn room_bytes(&self, taken_bytes: usize) -> usize {
        self.shared_bytes.load(Ordering::Relaxed).saturating_sub(taken_bytes)
    }

    /// Adds or releases cells, so that the cache fits in its [room](Self::room_bytes).
    pub fn fit(&self, taken_bytes: usize) {
        let room = self.room_bytes(taken_bytes) / self.extents.cell_bytes();
        let cells = room.min(self.cells_max.load(Ordering::Acquire));
        if self.live.load(Ordering::Relaxed) == cells {
            return;
        }
        for number in cells..self.live.swap(cells, Ordering::AcqRel) {
            let CellMemory { queues, array, words } = self.extents.memory(number);
            let queues = &mut queues.lock();
            array.allow_huge_pages(words.clone(), false);
            if let words @ 1.. = queues.resident_words() {
                self.resident_words.fetch_sub(words, Ordering::Relaxed);
                self.extents.cell(number).empty(queues);
            }
            array.release(words);
        }
    }

    /// A key's place, if the cache has any cells. A key whose cell is out of use is rehashed among
    /// the cells before that one, so giving up a cell moves no other cell's keys.
    #[inline]
    pub fn place_of(&self, hash: KeyHash) -> Option<Place> {
        let live = Some(self.live.load(Ordering::Relaxed)).filter(|&live| live > 0)?;
        let (mut bits, mut cell) = (mix(hash.place), self.span.load(Ordering::Acquire));
        let fingerprint = bits as u32;
        loop {
            cell = (((bits >> 32) * cell as u64) >> 32) as usize;
            if cell < live {
                return Some(Place { cell: cell as u32, fingerprint });
            }
            bits = mix(bits);
        }
    }

    /// A word of the cache line that a search starts with.
    #[inline]
    pub fn line_of(&self, place: Place) -> *const AtomicU64 {
        self.extents.cell(place.cell as usize).bucket(place.fingerprint).as_ptr()
    }

    /// Whether [`Self::read`] is likely to succeed. If so, about the first `bytes` of the copy are
    /// prefetched.
    #[inline]
    pub fn prefetch_if_present(
        &self,
        place: Place,
        record_id: RecordId,
        bytes: usize,
        prefetches: &Prefetches,
    ) -> bool {
        self.extents.cell(place.cell as usize).expect(
            place.fingerprint,
            record_id,
            bytes,
            prefetches,
        )
    }

    /// The record at `record_id`. `hold` allocates a buffer of the given size for the copy.
    #[inline(always)]
    pub fn read(
        &self,
        place: Place,
        record_id: RecordId,
        want: Want,
        hold: impl FnOnce(usize) -> Fetched,
    ) -> Option<Contents> {
        self.extents.cell(place.cell as usize).read(place.fingerprint, record_id, want, hold)
    }

    /// Takes a copy of a sound record, whose entry in the index is under `hash`, unless that would
    /// mean waiting.
    pub fn offer(&self, hash: KeyHash, record: &RecordView<'_>, occasion: OfferedOn) {
        let Some(Place { cell, fingerprint }) = self.place_of(hash) else { return };
        let number = cell as usize;
        let CellMemory { queues, array, words: Range { start, .. } } = self.extents.memory(number);
        let Some(queues) = &mut queues.try_lock() else { return };
        let was_full = queues.is_full();
        // Under the lock, so that a cell which has been given back stays untouched.
        if number >= self.live.load(Ordering::Relaxed) || (was_full && occasion == OfferedOn::Load)
        {
            return;
        }
        self.extents.cell(number).insert(queues, fingerprint, record, occasion);
        let grown = queues.grow(|words| array.populate(start + words.start..start + words.end));
        if grown > 0 {
            self.resident_words.fetch_add(grown, Ordering::Relaxed);
        }
        // Cells fill evenly, so when one is full huge pages waste nothing.
        if number == 0 && queues.is_full() && !was_full {
            self.extents.allow_huge_pages(self.live.load(Ordering::Relaxed));
        }
    }
}

#[cfg(test)]
mod tests;
