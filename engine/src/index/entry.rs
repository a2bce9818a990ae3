//! What the index keeps of a record, in one word.
//!
//! ```text
//! │ tag: what is left, up to 32 bits │ address / 8: as the device needs │ sectors: 8 │ reads: 2 │
//! ```

use super::Reads;
use crate::base::hash::KeyHash;
use crate::format::Address;
use crate::format::record::ALIGN_BYTES;

const SECTORS_SHIFT: u32 = 2;
const ADDRESS_SHIFT: u32 = 10;
const SECTOR_BYTES: u64 = 512;

/// Where a record is, and how often it has been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pointer {
    pub address: Address,
    /// How many 512-byte sectors the record touches.
    sectors: u8,
    pub reads: Reads,
}

impl Pointer {
    /// By how much [`Self::size_bytes_max`] is too large, on average.
    pub const EXCESS_BYTES_MEAN: usize = SECTOR_BYTES as usize / 2;

    pub fn new(address: Address, size_bytes: usize, reads: Reads) -> Self {
        let sectors = (address.0 % SECTOR_BYTES + size_bytes as u64).div_ceil(SECTOR_BYTES);
        Self { address, sectors: sectors.try_into().expect("a record is under 128 KiB"), reads }
    }

    /// The record's size, or up to 511 bytes more.
    pub fn size_bytes_max(self) -> usize {
        (u64::from(self.sectors) * SECTOR_BYTES - self.address.0 % SECTOR_BYTES) as usize
    }
}

/// How entries are packed for a device of some size. An empty entry is zero, which cannot be a real
/// entry, as no record lies at address 0.
#[derive(Clone, Copy, Debug)]
pub(super) struct Packing {
    tag_shift: u32,
}

impl Packing {
    pub fn new(device_bytes: u64) -> Self {
        let address_bits = (device_bytes / ALIGN_BYTES as u64).next_power_of_two().ilog2();
        Self { tag_shift: (ADDRESS_SHIFT + address_bits).max(32) }
    }

    pub fn tag_of_hash(self, hash: KeyHash) -> u64 {
        self.tag(u64::from(hash.tag) << self.tag_shift)
    }

    /// The mask of an entry's tag bits, and the value of those bits for `hash`.
    pub fn pattern(self, hash: KeyHash) -> (u64, u64) {
        (u64::MAX << self.tag_shift, u64::from(hash.tag) << self.tag_shift)
    }

    pub fn tag(self, word: u64) -> u64 {
        word >> self.tag_shift
    }

    pub fn pack(self, hash: KeyHash, pointer: Pointer) -> u64 {
        u64::from(hash.tag) << self.tag_shift
            | (pointer.address.0 / ALIGN_BYTES as u64) << ADDRESS_SHIFT
            | u64::from(pointer.sectors) << SECTORS_SHIFT
            | pointer.reads as u64
    }

    pub fn unpack(self, word: u64) -> Pointer {
        let units = (word & ((1 << self.tag_shift) - 1)) >> ADDRESS_SHIFT;
        Pointer {
            address: Address(units * ALIGN_BYTES as u64),
            sectors: (word >> SECTORS_SHIFT) as u8,
            reads: Reads::from_bits(word),
        }
    }
}
