//! Which buckets a key may be in, at each size of a growing table.
//!
//! The buckets lie in up to 256 rows. A table starts as one row and grows by linear hashing: it
//! splits its buckets in order, each by one more bit of its entries' rows, and doubles in a round.
//!
//! ```text
//! │ split │ not yet split │ their new halves │
//! 0                       round              buckets
//! ```

use super::BUCKET_SLOTS;
use super::entry::Packing;
use crate::base::hash::KeyHash;

/// A row's number must fit a byte.
const ROUNDS_MAX: u32 = 8;
/// The table grows above this load. Halfway through a doubling, the unsplit buckets are then full.
pub(super) const GROW_PERCENT: usize = 80;

/// One of a key's two places in a table that has all its rows.
#[derive(Clone, Copy, Debug)]
pub(super) struct Home {
    pub row: u8,
    pub column: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub columns: usize,
    /// How many rounds of splits are over.
    pub rounds: u32,
    pub buckets: usize,
}

impl Shape {
    /// The largest shape of at most `buckets`. Many columns keep what rounding loses small.
    pub fn within(buckets: usize) -> Self {
        let buckets = buckets.min(u32::MAX as usize);
        let rounds = (buckets.ilog2() / 2).min(ROUNDS_MAX);
        let columns = buckets >> rounds;
        Self { columns, rounds, buckets: columns << rounds }
    }

    pub fn smallest(self) -> Self {
        self.resized(0)
    }

    pub fn slots(self) -> usize {
        self.buckets * BUCKET_SLOTS
    }

    /// The shape that a table whose full size is `self` would have grown to with this many entries.
    pub fn fitting(self, entries: usize) -> Self {
        self.resized((entries * 100).div_ceil(BUCKET_SLOTS * GROW_PERCENT))
    }

    /// The shape nearest to `buckets`, for a table whose full size is `self`.
    fn resized(self, buckets: usize) -> Self {
        let buckets = buckets.clamp(self.columns, self.buckets);
        Self { rounds: (buckets / self.columns).ilog2(), buckets, ..self }
    }

    pub fn pack(self) -> usize {
        self.buckets << 32 | self.columns << 4 | self.rounds as usize
    }

    pub fn unpack(packed: usize) -> Self {
        let low = packed as u32;
        Self { columns: low as usize >> 4, rounds: low % 16, buckets: packed >> 32 }
    }

    /// The number of buckets when the current round of splits began.
    pub fn round(self) -> usize {
        self.columns << self.rounds
    }

    /// This shape with up to `count` more buckets, without going past the current round of splits.
    pub fn grown(self, count: usize) -> Self {
        let buckets = (self.buckets + count).min(2 * self.round());
        Self { buckets, rounds: self.rounds + u32::from(buckets == 2 * self.round()), ..self }
    }

    pub fn bucket(self, home: Home) -> usize {
        let row = usize::from(home.row) & ((2 << self.rounds) - 1);
        let bucket = row * self.columns + home.column;
        if bucket < self.buckets { bucket } else { bucket - self.round() }
    }

    pub fn homes(self, hash: KeyHash, packing: Packing) -> [Home; 2] {
        // The bits below the row's choose the partition and the drive.
        let first = Home { row: (hash.place >> 24) as u8, column: self.scale(hash.place) };
        [first, self.other_home(first, packing.tag_of_hash(hash))]
    }

    /// Each home leads to the other by the tag alone, so an entry can move without its key.
    pub fn other_home(self, home: Home, tag: u64) -> Home {
        let bits = tag.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let sum = self.scale(bits);
        let column = if sum >= home.column { sum } else { sum + self.columns } - home.column;
        Home { row: home.row ^ (bits >> 32) as u8, column }
    }

    fn scale(self, bits: u64) -> usize {
        ((u128::from(bits) * self.columns as u128) >> 64) as usize
    }
}
