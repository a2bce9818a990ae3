//! The header of every batch and summary block. Any one header identifies its segment.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Address, Generation, Position, Salt, Sequence};

pub(crate) const HEADER_BYTES: usize = size_of::<Raw>();

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Raw {
    checksum: U32,
    role: U16,
    partition: U16,
    sequence: U64,
    generation: U64,
    flushed: U64,
    previous_end: U32,
    bytes: U32,
    count: U32,
    body_crc: U32,
    opened_at: U32,
    /// Zeros. They keep the records that follow on multiples of 8 bytes.
    spare: U32,
}

/// Which log a segment belongs to, and where in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    pub partition: u16,
    pub sequence: Sequence,
    pub generation: Generation,
    /// Where the previous segment's batches end. Recovery uses it to check that no batch is
    /// missing.
    pub previous_end: u32,
    /// The second, on the store's clock, in which the segment took its first record.
    pub opened_at: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// `bytes` counts this header and the records, but not the padding. `only_copies` is set if
    /// reclaim wrote all the records.
    Batch { bytes: u32, only_copies: bool },
    /// A full block of summary entries.
    Summary { body_crc: u32 },
    /// The last block of a summary. `count` is the number of records in the whole segment.
    Seal { data_end: u32, count: u32, body_crc: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BlockHeader {
    pub identity: Identity,
    /// How far the log was durable when this header was written. A bad block before that position
    /// is damage, not a torn tail.
    pub flushed: Position,
    pub role: Role,
}

impl BlockHeader {
    pub fn encode(&self, salt: Salt, address: Address, out: &mut [u8]) {
        let (role, bytes, count, body_crc) = match self.role {
            Role::Batch { bytes, only_copies } => (1, bytes, only_copies.into(), 0),
            Role::Summary { body_crc } => (2, 0, 0, body_crc),
            Role::Seal { data_end, count, body_crc } => (3, data_end, count, body_crc),
        };
        let raw = Raw {
            checksum: 0.into(),
            role: role.into(),
            partition: self.identity.partition.into(),
            sequence: self.identity.sequence.0.into(),
            generation: self.identity.generation.0.into(),
            flushed: self.flushed.pack().into(),
            previous_end: self.identity.previous_end.into(),
            bytes: bytes.into(),
            count: count.into(),
            body_crc: body_crc.into(),
            opened_at: self.identity.opened_at.into(),
            spare: 0.into(),
        };
        out[..HEADER_BYTES].copy_from_slice(raw.as_bytes());
        salt.at(self.identity.generation, address).sign(&mut out[..HEADER_BYTES]);
    }

    /// Reads a header of any generation, if it was written at `address`.
    pub fn decode(block: &[u8], salt: Salt, address: Address) -> Option<Self> {
        let (raw, _) = Raw::ref_from_prefix(block).ok()?;
        let (bytes, body_crc) = (raw.bytes.get(), raw.body_crc.get());
        let role = match raw.role.get() {
            1 => Role::Batch { bytes, only_copies: raw.count.get() == 1 },
            2 => Role::Summary { body_crc },
            3 => Role::Seal { data_end: bytes, count: raw.count.get(), body_crc },
            _ => return None,
        };
        let identity = Identity {
            partition: raw.partition.get(),
            sequence: Sequence(raw.sequence.get()),
            generation: Generation(raw.generation.get()),
            previous_end: raw.previous_end.get(),
            opened_at: raw.opened_at.get(),
        };
        let sound = salt.at(identity.generation, address).verifies(raw.as_bytes())
            && identity.sequence <= Position::unpack(u64::MAX).sequence;
        sound.then(|| Self { identity, flushed: Position::unpack(raw.flushed.get()), role })
    }
}
