//! Empties an index at once, and gives its RAM back later.
//!
//! A clearing only shrinks the table to its smallest shape. The buckets beyond that are *stale*: no
//! search reaches them, and each is zeroed before the table grows over it.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::{BUCKET_BYTES, BUCKET_SLOTS, Table};
use crate::base::shared::AtomicUsize;

/// One huge page is released at a time.
const RELEASE_BUCKETS: usize = (2 << 20) / BUCKET_BYTES;

#[derive(Default)]
pub(super) struct Stale {
    /// Where the stale buckets end, or 0 once they have been released.
    pub end: AtomicUsize,
    /// What they add to the count of memory until then.
    pub bytes: AtomicUsize,
}

impl Table {
    /// Removes every entry.
    pub(super) fn clear(&self) {
        let (old, new) = (self.shape(), self.full().smallest());
        if old.buckets > new.buckets {
            let bytes = self.resident_bytes(old) - self.resident_bytes(new);
            let before = self.stale.bytes.fetch_max(bytes, Relaxed);
            self.memory.add(bytes.saturating_sub(before));
            self.stale.end.fetch_max(self.resident_slots(old) / BUCKET_SLOTS, Relaxed);
            self.reshape(new);
        }
        if self.len.swap(0, Relaxed) != 0 {
            self.prefaulted.store(0, Relaxed);
            self.words.release(0..new.slots());
        }
    }

    pub fn has_stale_buckets(&self) -> bool {
        self.stale.end.load(Relaxed) > 0
    }

    /// Gives back some of the RAM that a clearing has left. Returns whether there is more.
    pub fn release_some(&self) -> bool {
        let (used, end) = (self.shape().buckets, self.stale.end.load(Relaxed));
        let start = (end.saturating_sub(1) / RELEASE_BUCKETS * RELEASE_BUCKETS).max(used);
        if start < end {
            let (slots, rows) = (start * BUCKET_SLOTS..end * BUCKET_SLOTS, self.rows.len());
            self.rows.release(slots.start.min(rows)..slots.end.min(rows));
            self.prefaulted.fetch_min(slots.start, Relaxed);
            self.words.release(slots);
        }
        if start == used {
            self.memory.subtract(self.stale.bytes.swap(0, Relaxed));
        }
        self.stale.end.store(if start == used { 0 } else { start }, Relaxed);
        self.has_stale_buckets()
    }

    /// Empties buckets that the table is about to grow over.
    pub(super) fn scrub(&self, buckets: Range<usize>) {
        let end = self.stale.end.load(Relaxed).clamp(buckets.start, buckets.end);
        let words = &self.words[buckets.start * BUCKET_SLOTS..end * BUCKET_SLOTS];
        words.iter().for_each(|word| word.store(0, Relaxed));
    }
}
