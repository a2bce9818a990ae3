//! Makes room for a new entry: by moving others to their second buckets, and by growing.
//!
//! A split needs a bit of the hash that an entry has no room for. So while the table can still
//! grow, each slot has its row in a byte beside it, which searches never read.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release};

use arrayvec::ArrayVec;

use super::shape::{GROW_PERCENT, Home, Shape};
use super::{BUCKET_SLOTS, Slot, Table};
use crate::base::hash::KeyHash;
use crate::base::prefetch::{Prefetches, prefetch};

/// How many buckets a search for room may queue. It is ample up to 99% full.
const SEARCH_BUCKETS_MAX: usize = 256;
/// How many buckets one step of growth splits, in a few microseconds. An insert seldom needs two
/// steps.
const SPLITS_MAX: usize = 64;
/// The memory of row bytes that are no longer needed is released this many slots at a time.
const RELEASE_SLOTS: usize = 64 << 10;
/// A huge page may be taken when the table has come this close to it.
const AHEAD_SLOTS: usize = 32 << 10;

/// A planned move of one entry to its other bucket, with the row that the entry will have there.
#[derive(Clone, Copy)]
struct Move {
    /// The search step whose bucket the entry leaves.
    step: usize,
    from: Slot,
    row: u8,
}

impl Table {
    /// Empties a slot for `hash`, and reports each entry that moves as `(from, to)`.
    pub(super) fn make_room(
        &self,
        hash: KeyHash,
        mut moved: impl FnMut(Slot, Slot),
    ) -> Option<Slot> {
        if self.len() * 100 >= self.shape().buckets * BUCKET_SLOTS * GROW_PERCENT {
            self.grow(&mut moved);
        }
        loop {
            let slot = self.displace(hash, &mut moved);
            if slot.is_some() || !self.grow(&mut moved) {
                return slot;
            }
        }
    }

    /// The most RAM that a table of `shape` takes.
    pub(super) fn resident_bytes(&self, shape: Shape) -> usize {
        let rows = shape.slots().min(self.row_count()) - self.rows_released(shape);
        self.resident_slots(shape) * size_of::<u64>() + rows
    }

    pub(super) fn resident_slots(&self, shape: Shape) -> usize {
        let slots = shape.slots();
        self.huge_page_of(slots + AHEAD_SLOTS)
            .or(self.huge_page_of(slots))
            .map_or(slots, |page| page.end)
    }

    fn huge_page_of(&self, slot: usize) -> Option<Range<usize>> {
        self.words.huge_page_of(slot).filter(|page| page.end <= self.full().slots())
    }

    /// Takes the next huge page that the table has reached or is about to, and returns whether there
    /// was one. Finding and zeroing it can take milliseconds. Any thread may call this, without the
    /// lock.
    pub fn prefault(&self) -> bool {
        let (done, end) = (self.prefaulted.load(Relaxed), self.resident_slots(self.shape()));
        let mut pages = (done..end).step_by(AHEAD_SLOTS).filter_map(|slot| self.huge_page_of(slot));
        let Some(page) = pages.next() else { return false };
        if self.prefaulted.compare_exchange(done, page.end, Relaxed, Relaxed).is_ok() {
            self.words.take_huge_page(page);
        }
        true
    }

    /// Prefetches the rows that an insertion would write.
    #[inline]
    pub fn prefetch_rows(&self, hash: KeyHash, prefetches: &Prefetches) {
        let shape = self.shape();
        for bucket in self.buckets_of(hash).into_iter().filter(|&at| !self.is_final(shape, at)) {
            prefetches.add([self.rows.as_ptr().wrapping_add(bucket * BUCKET_SLOTS)]);
        }
    }

    /// Empties a slot by the shortest chain of moves.
    fn displace(&self, hash: KeyHash, moved: &mut impl FnMut(Slot, Slot)) -> Option<Slot> {
        let shape = self.shape();
        let homes = shape.homes(hash, self.packing);
        let buckets = homes.map(|home| shape.bucket(home));
        let empty = self.matches(buckets, u64::MAX, 0);
        let (first, second) = (empty as u8, (empty >> BUCKET_SLOTS) as u8);
        if empty != 0 {
            let side = usize::from(second.count_ones() > first.count_ones());
            let slot = Slot::at(buckets[side], [first, second][side].trailing_zeros());
            self.set_row(shape, slot, homes[side].row);
            return Some(slot);
        }

        // Each step is a full bucket, with the move that would fill a hole in it.
        let mut steps = ArrayVec::<(usize, Option<Move>), SEARCH_BUCKETS_MAX>::new();
        steps.extend(buckets.map(|bucket| (bucket, None)));
        let mut step = 0;
        let (mut next, mut hole) = 'search: loop {
            let (bucket, start) = (steps.get(step)?.0, steps.len());
            for (from, word) in self.slots(bucket) {
                let home = shape.other_home(self.home(shape, from), self.packing.tag(word));
                prefetch(&self.words[shape.bucket(home) * BUCKET_SLOTS]);
                let _ =
                    steps.try_push((shape.bucket(home), Some(Move { step, from, row: home.row })));
            }
            for &(other, mover) in &steps[start..] {
                if let Some((hole, _)) = self.slots(other).find(|&(_, word)| word == 0) {
                    break 'search (mover, hole);
                }
            }
            step += 1;
        };
        while let Some(Move { step: left, from, row }) = next {
            self.words[hole.0].store(self.words[from.0].load(Relaxed), Release);
            self.set_row(shape, hole, row);
            self.count_move();
            moved(from, hole);
            (next, hole, step) = (steps[left].1, from, left);
        }
        self.words[hole.0].store(0, Release);
        self.set_row(shape, hole, homes[step].row);
        Some(hole)
    }

    /// Splits the next few buckets. Returns false if the table has its full size.
    pub(super) fn grow(&self, moved: &mut impl FnMut(Slot, Slot)) -> bool {
        let old = self.shape();
        if old.buckets == self.full().buckets {
            return false;
        }
        let new = old.grown((old.buckets / 16).clamp(1, SPLITS_MAX));
        let mut left = ArrayVec::<Slot, { SPLITS_MAX * BUCKET_SLOTS }>::new();
        self.scrub(old.buckets..new.buckets);
        for half in old.buckets..new.buckets {
            let entries = self.slots(half - old.round()).filter(|&(_, word)| word != 0);
            let rows = entries.map(|(slot, word)| (slot, word, self.rows[slot.0].load(Relaxed)));
            for ((from, word, row), at) in
                rows.filter(|(.., row)| row >> old.rounds & 1 == 1).zip(0..)
            {
                let to = Slot::at(half, at);
                self.words[to.0].store(word, Relaxed);
                self.set_row(new, to, row);
                moved(from, to);
                left.push(from);
            }
        }
        self.reshape(new);
        left.iter().for_each(|slot| self.words[slot.0].store(0, Release));
        self.rows.release(self.rows_released(old)..self.rows_released(new));
        true
    }

    fn home(&self, shape: Shape, slot: Slot) -> Home {
        let bucket = slot.0 / BUCKET_SLOTS;
        let row = match self.is_final(shape, bucket) {
            true => (bucket / shape.columns) as u8,
            false => self.rows[slot.0].load(Relaxed),
        };
        Home { row, column: bucket % shape.columns }
    }

    fn set_row(&self, shape: Shape, slot: Slot, row: u8) {
        if !self.is_final(shape, slot.0 / BUCKET_SLOTS) {
            self.rows[slot.0].store(row, Relaxed);
        }
    }

    /// Whether a bucket will not be split again, so that its position gives its entries' row.
    fn is_final(&self, shape: Shape, bucket: usize) -> bool {
        let half = self.full().buckets / 2;
        bucket >= half || bucket + half < shape.buckets
    }

    /// Only the first half of the buckets can be split.
    fn row_count(&self) -> usize {
        self.full().buckets / 2 * BUCKET_SLOTS
    }

    /// How many row bytes have been released. Releasing them during the last doubling keeps the
    /// table within the RAM of its full size.
    fn rows_released(&self, shape: Shape) -> usize {
        match shape.buckets.saturating_sub(self.full().buckets / 2) * BUCKET_SLOTS {
            all if all >= self.row_count() => self.row_count(),
            some => some - some % RELEASE_SLOTS,
        }
    }
}
