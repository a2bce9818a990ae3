//! The header of every batch and summary block. Any one header identifies its segment.

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Address, BLOCK_BYTES, Generation, Position, Salt, Sequence, Stream};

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
    version: u8,
    stream: u8,
    has_serials: u8,
    unit_shift: u8,
}

/// How a segment is laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Layout {
    /// It was written in format 1, and has been kept as it was.
    pub is_version_1: bool,
    /// Its summary entries have room for the serial numbers of tenants' items.
    pub has_serials: bool,
    /// Batches are padded to a block shifted left by this.
    pub unit_shift: u8,
}

impl Layout {
    const UNIT_SHIFT_MAX: u8 = 4;

    /// The layout of new segments. `unit_bytes` is a power of two from 4 KiB to 64 KiB.
    pub fn new(has_serials: bool, unit_bytes: usize) -> Self {
        let unit_shift = (unit_bytes / BLOCK_BYTES).ilog2() as u8;
        Self { is_version_1: false, has_serials, unit_shift }
    }

    pub fn unit_bytes(self) -> usize {
        BLOCK_BYTES << self.unit_shift
    }

    /// The space that a batch of this length takes.
    pub fn padded(self, bytes: usize) -> usize {
        bytes.next_multiple_of(self.unit_bytes())
    }
}

/// Which log a segment belongs to, and where in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    pub partition: u16,
    pub stream: Stream,
    pub sequence: Sequence,
    pub generation: Generation,
    /// Where the previous segment's batches end. Recovery uses it to check that no batch is
    /// missing.
    pub previous_end: u32,
    /// The second, on the store's clock, in which the segment took its first record.
    pub opened_at: u32,
    pub layout: Layout,
}

/// Who wrote a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Log = 0,
    /// Format 1's reclaim wrote all its records.
    Version1Reclaim = 1,
    /// Recovery, from the journal. It may be shorter than the batch that a crash tore, so nothing
    /// that was written before it can follow it.
    Journal = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// `bytes` counts this header and the records, but not the padding.
    Batch { bytes: u32, origin: Origin },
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
            Role::Batch { bytes, origin } => (1, bytes, origin as u32, 0),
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
            version: if self.identity.layout.is_version_1 { 0 } else { 2 },
            stream: self.identity.stream as u8,
            has_serials: self.identity.layout.has_serials.into(),
            unit_shift: self.identity.layout.unit_shift,
        };
        out[..HEADER_BYTES].copy_from_slice(raw.as_bytes());
        salt.at(self.identity.generation, address).sign(&mut out[..HEADER_BYTES]);
    }

    /// Reads a header of any generation, if it was written at `address`.
    pub fn decode(block: &[u8], salt: Salt, address: Address) -> Option<Self> {
        let (raw, _) = Raw::ref_from_prefix(block).ok()?;
        let (bytes, body_crc) = (raw.bytes.get(), raw.body_crc.get());
        let origins = [Origin::Log, Origin::Version1Reclaim, Origin::Journal];
        let role = match raw.role.get() {
            1 => Role::Batch { bytes, origin: *origins.get(raw.count.get() as usize)? },
            2 => Role::Summary { body_crc },
            3 => Role::Seal { data_end: bytes, count: raw.count.get(), body_crc },
            _ => return None,
        };
        let identity = Identity {
            partition: raw.partition.get(),
            stream: *Stream::BOTH.get(usize::from(raw.stream))?,
            sequence: Sequence(raw.sequence.get()),
            generation: Generation(raw.generation.get()),
            previous_end: raw.previous_end.get(),
            opened_at: raw.opened_at.get(),
            layout: Layout {
                is_version_1: raw.version == 0,
                has_serials: raw.has_serials != 0,
                unit_shift: Some(raw.unit_shift)
                    .filter(|&shift| shift <= Layout::UNIT_SHIFT_MAX)?,
            },
        };
        let sound = salt.at(identity.generation, address).verifies(raw.as_bytes())
            && identity.sequence <= Position::unpack(u64::MAX).sequence;
        sound.then(|| Self { identity, flushed: Position::unpack(raw.flushed.get()), role })
    }
}
