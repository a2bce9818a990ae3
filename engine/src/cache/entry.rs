//! An entry of a cell's table, in one word.
//!
//! ```text
//! │ stamp: 20 bits │ tag of the record id: 10 │ tag of the key: 14 │ offset: 18 │ hits: 2 │
//! ```
//!
//! No item is at offset 0. Such a slot is empty, or a ghost: the trace of an item that left the
//! small queue unread. A ghost's stamp is the queue's pass in which it left.

use crate::format::RecordId;

const HITS_MAX: u64 = 3;
const OFFSET_SHIFT: u32 = 2;
const KEY_SHIFT: u32 = 20;
const RECORD_SHIFT: u32 = 34;
const STAMP_SHIFT: u32 = 44;
const KEY_MASK: u64 = (1 << RECORD_SHIFT) - (1 << KEY_SHIFT);
const RECORD_MASK: u64 = (1 << STAMP_SHIFT) - (1 << RECORD_SHIFT);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct TableEntry(pub u64);

impl TableEntry {
    pub const EMPTY: Self = Self(0);

    /// An entry for an item that has no offset yet.
    pub fn new(fingerprint: u32, record_id: RecordId) -> Self {
        let bits = record_id.address.0 ^ record_id.generation.0.rotate_left(48);
        let record_tag =
            bits.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - STAMP_SHIFT) & RECORD_MASK;
        Self(u64::from(fingerprint) << KEY_SHIFT & KEY_MASK | record_tag)
    }

    /// The entry for an item at `offset`. The stamp distinguishes it from earlier entries with the
    /// same offset.
    pub fn placed(self, offset: usize, stamp: u32, hits: u8) -> Self {
        let tags = self.0 & (KEY_MASK | RECORD_MASK);
        Self(
            u64::from(stamp) << STAMP_SHIFT
                | tags
                | (offset as u64) << OFFSET_SHIFT
                | u64::from(hits),
        )
    }

    pub fn offset(self) -> usize {
        (self.0 % (1 << KEY_SHIFT)) as usize >> OFFSET_SHIFT
    }

    pub fn hits(self) -> u8 {
        (self.0 & HITS_MAX) as u8
    }

    pub fn with_hit(self) -> Option<Self> {
        (self.0 & HITS_MAX < HITS_MAX).then(|| Self(self.0 + 1))
    }

    pub fn passes_before(self, pass: u32) -> u64 {
        (u64::from(pass) << STAMP_SHIFT).wrapping_sub(self.0 >> STAMP_SHIFT << STAMP_SHIFT)
            >> STAMP_SHIFT
    }

    pub fn has_key_of(self, other: Self) -> bool {
        (self.0 ^ other.0) & KEY_MASK == 0 && self != Self::EMPTY
    }

    pub fn has_record_of(self, other: Self) -> bool {
        (self.0 ^ other.0) & (KEY_MASK | RECORD_MASK) == 0 && self.offset() != 0
    }

    pub fn is_same_but_for_hits(self, other: Self) -> bool {
        self.0 ^ other.0 <= HITS_MAX
    }
}
