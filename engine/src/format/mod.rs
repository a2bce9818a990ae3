//! The bytes on a device, as `docs/format.md` describes them. Nothing here does I/O.
//!
//! ```text
//! device   │ superblock │ segment 1 │ segment 2 │ … │ superblock, journal │ …
//! segment  │ batch │ batch │ … →        ← … │ summary 1 │ summary 0 │ seal │
//! batch    │ header │ record │ record │ … │ zeros up to a multiple of 4 KiB │
//! ```

pub(crate) mod block;
pub(crate) mod catalog;
mod checksum;
pub(crate) mod cipher;
pub(crate) mod compression;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod geometry;
pub(crate) mod journal;
pub(crate) mod manifest;
pub(crate) mod membership;
pub(crate) mod note;
pub(crate) mod record;
pub(crate) mod secret;
pub(crate) mod summary;
pub(crate) mod superblock;
pub(crate) mod version_1;

use serde::{Deserialize, Serialize};

pub(crate) use checksum::{Binding, Salt};
pub(crate) use geometry::Geometry;

/// The unit of writing. No block is written twice in one use of its segment, so a torn write
/// cannot harm data that was flushed.
pub(crate) const BLOCK_BYTES: usize = 4096;
pub(crate) const BATCH_BYTES_MAX: usize = 256 << 10;

/// A byte's offset on its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Address(pub u64);

impl Address {
    pub fn plus(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

/// A segment's number on its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SegmentId(pub u32);

/// Identifies one use of one segment. Later uses have higher numbers, and no number repeats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Generation(pub u64);

/// A record's address and its segment's generation. No other record ever has the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RecordId {
    pub address: Address,
    pub generation: Generation,
}

/// One of a partition's two logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Stream {
    /// What clients write.
    New = 0,
    /// What reclaim has kept.
    Main = 1,
}

impl Stream {
    pub const BOTH: [Self; 2] = [Self::New, Self::Main];
}

/// A segment's place in its log, counted from 1. Reclaim leaves gaps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Sequence(pub u64);

impl Sequence {
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// A place in a log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Position {
    pub sequence: Sequence,
    pub offset: u32,
}

impl Position {
    const OFFSET_BITS: u32 = 24;

    pub fn pack(self) -> u64 {
        self.sequence.0 << Self::OFFSET_BITS | u64::from(self.offset)
    }

    pub fn unpack(packed: u64) -> Self {
        let offset = (packed % (1 << Self::OFFSET_BITS)) as u32;
        Self { sequence: Sequence(packed >> Self::OFFSET_BITS), offset }
    }
}
