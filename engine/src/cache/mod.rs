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

use std::io;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use cell::{Cell, Queues};
pub(crate) use item::RecordView;
use parking_lot::Mutex;

use crate::base::hash::{KeyHash, mix};
use crate::base::memory::{Array, Pages, Prefetches};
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
}

pub(crate) struct HotCache {
    words: Array<AtomicU64>,
    cell_words: usize,
    queues: Box<[Mutex<Queues>]>,

    /// How many cells are in use.
    live: AtomicUsize,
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
            queues: (0..cells).map(|_| Mutex::new(Queues::new(cell_words))).collect(),

            live: AtomicUsize::new(0),
            shared_bytes,
        })
    }

    /// The RAM that the cache takes now.
    pub fn resident_bytes(&self) -> usize {
        self.queues.iter().map(|queues| queues.lock().used_words()).sum::<usize>()
            * size_of::<u64>()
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
            if queues.used_words() > 0 {
                self.cell(number).empty(queues);
            }
            self.words.release(words);
        }
    }

    /// A word of the cache line that a search for `hash` starts with.
    pub fn line_of(&self, hash: KeyHash) -> Option<&AtomicU64> {
        self.place_of(hash).map(|(number, fingerprint)| &self.cell(number).bucket(fingerprint)[0])
    }

    /// Whether [`Self::read`] is likely to succeed. If so, the copy is added to `prefetches`.
    pub fn prefetch_if_present(
        &self,
        hash: KeyHash,
        record_id: RecordId,
        prefetches: &Prefetches,
    ) -> bool {
        self.place_of(hash).is_some_and(|(number, fingerprint)| {
            self.cell(number).expect(fingerprint, record_id, prefetches)
        })
    }

    /// The record at `record_id`, whose entry in the index is under `hash`. `hold` allocates a
    /// buffer of the given size for the copy.
    pub fn read(
        &self,
        hash: KeyHash,
        record_id: RecordId,
        want: Want,
        hold: impl FnOnce(usize) -> Fetched,
    ) -> Option<Contents> {
        let (number, fingerprint) = self.place_of(hash)?;
        self.cell(number).read(fingerprint, record_id, want, hold)
    }

    /// Takes a copy of a sound record, unless that would mean waiting.
    pub fn offer(&self, hash: KeyHash, record: &RecordView<'_>, occasion: OfferedOn) {
        let Some((number, fingerprint)) = self.place_of(hash) else { return };
        let Some(queues) = &mut self.queues[number].try_lock() else { return };
        // Under the lock, so that a cell which has been given back stays untouched.
        if number < self.live.load(Ordering::Relaxed) {
            let was_full = queues.is_full();
            self.cell(number).insert(queues, fingerprint, record, occasion);
            // Cells fill evenly, so when one is full huge pages waste nothing.
            if number == 0 && queues.is_full() && !was_full {
                self.words
                    .allow_huge_pages(0..self.live.load(Ordering::Relaxed) * self.cell_words, true);
            }
        }
    }

    /// A key's cell, and its fingerprint there. A key whose cell is out of use is rehashed among
    /// the cells before that one, so giving up a cell moves no other cell's keys.
    fn place_of(&self, hash: KeyHash) -> Option<(usize, u32)> {
        let live = Some(self.live.load(Ordering::Relaxed)).filter(|&live| live > 0)?;
        let (mut bits, mut number) = (mix(hash.place), self.queues.len());
        let fingerprint = bits as u32;
        loop {
            number = (((bits >> 32) * number as u64) >> 32) as usize;
            if number < live {
                return Some((number, fingerprint));
            }
            bits = mix(bits);
        }
    }

    fn cell(&self, number: usize) -> Cell<'_> {
        Cell(&self.words[number * self.cell_words..][..self.cell_words])
    }

    fn cell_bytes(&self) -> usize {
        self.cell_words * size_of::<u64>()
    }
}

#[cfg(test)]
mod tests;
