//! Checksums that are valid only at the place where they were written.

use super::{Address, Generation};
use crate::base::hash::mix;

pub(super) fn crc(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// A drive's random id. No client learns it, so no client can forge a record inside a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Salt(pub u64);

impl Salt {
    pub fn at(self, generation: Generation, address: Address) -> Binding {
        Binding((mix(mix(self.0 ^ generation.0) ^ address.0) >> 32) as u32)
    }
}

/// Ties a checksum to a drive, a segment's generation and an address, so that former contents and
/// misdirected writes fail it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Binding(u32);

impl Binding {
    /// Fills the first four bytes with the checksum of the rest.
    pub(super) fn sign(self, bytes: &mut [u8]) {
        let checksum = crc(&bytes[4..]) ^ self.0;
        bytes[..4].copy_from_slice(&checksum.to_le_bytes());
    }

    pub(super) fn verifies(self, bytes: &[u8]) -> bool {
        bytes[..4] == (crc(&bytes[4..]) ^ self.0).to_le_bytes()
    }
}
