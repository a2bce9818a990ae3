//! The journal: what a drive's logs consist of, and what has been committed and is not in them yet.
//!
//! It has two halves. Each starts with a checkpoint, which says everything, and goes on with one
//! round for each commit. When a half is full, the next checkpoint starts the other.
//!
//! ```text
//! half    │ checkpoint │ round │ round │ … →
//! round   │ header │ item │ item │ … │ zeros up to a multiple of the unit of writing │
//! ```

use serde::{Deserialize, Serialize, Serializer};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::checksum::crc;
use super::{
    Address, BLOCK_BYTES, Generation, Geometry, Position, RecordId, Salt, SegmentId, Sequence,
    Stream,
};
use crate::base::hash::KeyHash;

const MAGIC: [u8; 8] = *b"journal\0";
pub(crate) const HEADER_BYTES: usize = size_of::<RawHeader>();

/// A place in the journal. A half's generation rises each time that it is started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct JournalPosition {
    pub generation: Generation,
    pub offset: u32,
}

/// Where a drive's journal is, as its superblock has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct JournalRoot {
    /// The segment that starts with the superblock's second copy.
    pub anchor: SegmentId,
    /// The segments of one half, and then those of the other. If there are none, the halves share
    /// the rest of the anchor.
    pub segments: Vec<SegmentId>,
    /// The journal is durable at least this far. The generation is 0 until the first start.
    pub flushed: JournalPosition,
    /// The second in which the drive left format 1, or 0 if it never had that format.
    pub migrated_at: u32,
}

impl JournalRoot {
    pub const SEGMENTS_MAX: usize = 128;
    /// Where a new drive has its anchor. It starts a segment of any size, on any device.
    pub const ANCHOR: Address = Address(8 << 20);

    pub fn new(anchor: SegmentId) -> Self {
        Self { anchor, segments: Vec::new(), flushed: JournalPosition::default(), migrated_at: 0 }
    }

    /// How many segments the journal should have: a 256th of a small drive, and on a large one
    /// enough for a checkpoint that lists every segment.
    pub fn segments_for(geometry: &Geometry) -> usize {
        2 * ((geometry.segments() / 512).min(8) + (geometry.segments() >> 19).min(32))
    }

    /// The segments that are kept from the logs.
    pub fn taken(&self) -> impl Iterator<Item = SegmentId> {
        self.segments.iter().copied().chain([self.anchor])
    }

    pub fn half_bytes(&self, geometry: &Geometry) -> usize {
        match self.segments.len() {
            0 => geometry.segment_bytes as usize / 2 - geometry.unit_bytes_max(),
            count => count / 2 * geometry.segment_bytes as usize,
        }
    }

    /// The address of an offset in a half, and how many bytes follow it without a break.
    pub fn locate(&self, geometry: &Geometry, half: usize, offset: usize) -> (Address, usize) {
        let (half_bytes, segment_bytes) =
            (self.half_bytes(geometry), geometry.segment_bytes as usize);
        let at = half * half_bytes + offset;
        if self.segments.is_empty() {
            let start = geometry.start(self.anchor).plus(geometry.unit_bytes_max());
            return (start.plus(at), half_bytes - offset);
        }
        let (segment, within) = (self.segments[at / segment_bytes], at % segment_bytes);
        (geometry.start(segment).plus(within), segment_bytes - within)
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RawHeader {
    checksum: U32,
    body_crc: U32,
    magic: [u8; 8],
    generation: U64,
    body_bytes: U32,
    /// Including this header and the padding.
    round_bytes: U32,
}

/// The header of a round, or of a checkpoint.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RoundHeader {
    pub generation: Generation,
    pub round_bytes: usize,
    body_bytes: usize,
    body_crc: u32,
}

impl RoundHeader {
    /// Reads a header of any generation, if it was written at `address`.
    pub fn decode(block: &[u8], salt: Salt, address: Address) -> Option<Self> {
        let (raw, _) = RawHeader::ref_from_prefix(block).ok()?;
        let header = Self {
            generation: Generation(raw.generation.get()),
            round_bytes: raw.round_bytes.get() as usize,
            body_bytes: raw.body_bytes.get() as usize,
            body_crc: raw.body_crc.get(),
        };
        let is_sound = raw.magic == MAGIC
            && salt.at(header.generation, address).verifies(raw.as_bytes())
            && header.round_bytes.is_multiple_of(BLOCK_BYTES)
            && HEADER_BYTES + header.body_bytes <= header.round_bytes;
        is_sound.then_some(header)
    }

    /// The items of the round that starts `bytes`, if all of it is sound.
    pub fn items<'a>(&self, bytes: &'a [u8]) -> Option<Vec<Item<'a>>> {
        let body = bytes.get(HEADER_BYTES..HEADER_BYTES + self.body_bytes);
        let (mut rest, mut items) = (body.filter(|body| crc(body) == self.body_crc)?, Vec::new());
        while !rest.is_empty() {
            let item;
            (item, rest) = postcard::take_from_bytes(rest).ok()?;
            items.push(item);
        }
        Some(items)
    }
}

/// A tenant's floor, and its delayed clearing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TenantFloor {
    /// Its items with lower serial numbers are dead.
    pub serial: u64,
    /// Rises when `clear_at` changes, so that the newest among several drives is known.
    pub version: u64,
    pub clear_at: u32,
}

/// One fact in a round. Variants are stored by number, so new ones go last.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Item<'a> {
    /// The first generation of this run. A segment that is not listed can be part of a log only if
    /// it is this new.
    Run(Generation),
    Tenant(u16, TenantFloor),
    /// The items that follow are about this partition.
    Partition(u16),
    /// The partition has no segments but those listed from here on. Copies that are marked with a
    /// sequence before `floor` are dead.
    Restart {
        floor: Sequence,
    },
    /// Segments that are flushed. Each is given as the step from the sequence before it, or from 0,
    /// and as the number of blocks that its batches take.
    Segments {
        stream: Stream,
        list: Vec<(u64, u16)>,
        last_is_open: bool,
        next: Sequence,
    },
    Retired(Stream, Sequence),
    /// Part of the open batch of the new log, which belongs at `address`.
    Batch {
        address: Address,
        from: u32,
        #[serde(serialize_with = "in_one_piece")]
        bytes: &'a [u8],
    },
    /// The changes to all keys that were noted as changing end before this position of the new log.
    Settled(Position),
    /// The key is a miss after a crash, unless it is settled.
    Changing([u8; KeyHash::BYTES]),
    /// The record has this expiry in place of its own.
    Touched(RecordId, u32),
}

fn in_one_piece<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

/// A round that is being put together.
pub(crate) struct RoundBuffer(Vec<u8>);

impl Default for RoundBuffer {
    fn default() -> Self {
        Self(vec![0; HEADER_BYTES])
    }
}

impl RoundBuffer {
    pub fn push(&mut self, item: &Item<'_>) {
        self.0 = postcard::to_extend(item, std::mem::take(&mut self.0)).expect("a vector grows");
    }

    /// Pushes a partition's number and the items that `fill` pushes, unless it pushes none.
    pub fn about<T>(&mut self, partition: u16, fill: impl FnOnce(&mut Self) -> T) -> T {
        let before = self.0.len();
        self.push(&Item::Partition(partition));
        let (after, result) = (self.0.len(), fill(self));
        if self.0.len() == after {
            self.0.truncate(before);
        }
        result
    }

    pub fn is_empty(&self) -> bool {
        self.0.len() == HEADER_BYTES
    }

    pub fn padded_bytes(&self, unit_bytes: usize) -> usize {
        self.0.len().next_multiple_of(unit_bytes)
    }

    /// The bytes to write at `address`.
    pub fn finish(
        self,
        salt: Salt,
        generation: Generation,
        address: Address,
        unit_bytes: usize,
    ) -> Vec<u8> {
        let (round_bytes, mut bytes) = (self.padded_bytes(unit_bytes), self.0);
        let raw = RawHeader {
            checksum: 0.into(),
            body_crc: crc(&bytes[HEADER_BYTES..]).into(),
            magic: MAGIC,
            generation: generation.0.into(),
            body_bytes: ((bytes.len() - HEADER_BYTES) as u32).into(),
            round_bytes: (round_bytes as u32).into(),
        };
        bytes[..HEADER_BYTES].copy_from_slice(raw.as_bytes());
        salt.at(generation, address).sign(&mut bytes[..HEADER_BYTES]);
        bytes.resize(round_bytes, 0);
        bytes
    }
}
