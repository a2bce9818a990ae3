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
mod item;
mod words;

use std::io;
use std::sync::atomic::Ordering;

use cell::{Cell, Queues};
use crossbeam_utils::CachePadded;
pub(crate) use item::RecordView;
use parking_lot::Mutex;

use crate::base::hash::{KeyHash, mix};
use crate::base::memory::Pages;
use crate::base::prefetch::Prefetches;
use crate::base::shared::{Array, AtomicU64, AtomicUsize};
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
    words: Array<AtomicU64>,
    cell_words: usize,
    queues: Box<[CachePadded<Mutex<Queues>>]>,
    /// How many cells are in use.
    live: AtomicUsize,
    resident_words: CachePadded<AtomicUsize>,
    /// The RAM that the cache and the index may take together.
    shared_bytes: usize,
}

impl HotCache {
    pub fn new(bytes_max: usize, shared_bytes: usize) -> io::Result<Self> {
        let cell_bytes = bytes_max.clamp(CELL_BYTES_MIN, CELL_BYTES_MAX) & !(CELL_BYTES_MIN - 1);
        let (cells, cell_words) = (bytes_max / cell_bytes, cell_bytes / size_of::<u64>());
        Ok(Self {
            // Keys spread over all cells, so on huge pages a few items would take all the RAM, and
            // stall for its zeroing.
            words: Array::zeroed(cells * cell_words, Pages::Small)?,
            cell_words,
            queues: (0..cells).map(|_| Mutex::new(Queues::new(cell_words)).into()).collect(),
            live: AtomicUsize::new(0),
            resident_words: CachePadded::default(),
            shared_bytes,
        })
    }

    /// The RAM that the cache takes now.
    pub fn resident_bytes(&self) -> usize {
        self.resident_words.load(Ordering::Relaxed) * size_of::<u64>()
    }

    /// The RAM that is left for the cache once the index and any loans have `taken_bytes`.
    pub fn room_bytes(&self, taken_bytes: usize) -> usize {
        self.shared_bytes.saturating_sub(taken_bytes)
    }

    /// Adds or releases cells, so that the cache fits in its [room](Self::room_bytes).
    pub fn fit(&self, taken_bytes: usize) {
        let room = self.room_bytes(taken_bytes) / self.cell_bytes();
        let cells = room.min(self.queues.len());
        if self.live.load(Ordering::Relaxed) == cells {
            return;
        }
        for number in cells..self.live.swap(cells, Ordering::Relaxed) {
            let queues = &mut self.queues[number].lock();
            let words = number * self.cell_words..(number + 1) * self.cell_words;
            self.words.allow_huge_pages(words.clone(), false);
            if let words @ 1.. = queues.resident_words() {
                self.resident_words.fetch_sub(words, Ordering::Relaxed);
                self.cell(number).empty(queues);
            }
            self.words.release(words);
        }
    }

    /// A key's place, if the cache has any cells. A key whose cell is out of use is rehashed among
    /// the cells before that one, so giving up a cell moves no other cell's keys.
    #[inline]
    pub fn place_of(&self, hash: KeyHash) -> Option<Place> {
        let live = Some(self.live.load(Ordering::Relaxed)).filter(|&live| live > 0)?;
        let (mut bits, mut cell) = (mix(hash.place), self.queues.len());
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
        self.cell(place.cell as usize).bucket(place.fingerprint).as_ptr()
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
        self.cell(place.cell as usize).expect(place.fingerprint, record_id, bytes, prefetches)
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
        self.cell(place.cell as usize).read(place.fingerprint, record_id, want, hold)
    }

    /// Takes a copy of a sound record, whose entry in the index is under `hash`, unless that would
    /// mean waiting.
    pub fn offer(&self, hash: KeyHash, record: &RecordView<'_>, occasion: OfferedOn) {
        let Some(Place { cell, fingerprint }) = self.place_of(hash) else { return };
        let number = cell as usize;
        let Some(queues) = &mut self.queues[number].try_lock() else { return };
        let was_full = queues.is_full();
        // Under the lock, so that a cell which has been given back stays untouched.
        if number >= self.live.load(Ordering::Relaxed) || (was_full && occasion == OfferedOn::Load)
        {
            return;
        }
        self.cell(number).insert(queues, fingerprint, record, occasion);
        let start = number * self.cell_words;
        let grown =
            queues.grow(|words| self.words.populate(start + words.start..start + words.end));
        if grown > 0 {
            self.resident_words.fetch_add(grown, Ordering::Relaxed);
        }
        // Cells fill evenly, so when one is full huge pages waste nothing.
        if number == 0 && queues.is_full() && !was_full {
            let words = self.live.load(Ordering::Relaxed) * self.cell_words;
            self.words.allow_huge_pages(0..words, true);
        }
    }

    #[inline]
    fn cell(&self, number: usize) -> Cell<'_> {
        Cell(&self.words[number * self.cell_words..][..self.cell_words])
    }

    fn cell_bytes(&self) -> usize {
        self.cell_words * size_of::<u64>()
    }
}

#[cfg(test)]
mod tests;
