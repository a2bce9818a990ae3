//! What only format 1 has: the bounds of its logs in the superblock, and tenants' watermarks.
//!
//! Its segments are valid in format 2 as they are. `background/recovery/version_1.rs` takes a drive
//! from the one format to the other.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::record::Kind;
use super::summary::Entry;
use super::{Generation, Position, Sequence};
use crate::base::clock::Expiry;

/// What the superblock knows of one partition's only log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Bounds {
    /// Segments before this one are dead, and those from it on have no gaps.
    pub tail: Sequence,
    /// The log is durable at least this far.
    pub flushed: Position,
    /// Where the log ended at the last start or clean stop.
    pub resumed: Position,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Root {
    /// The first generation after the last start.
    pub resumed_generation: Generation,
    pub logs: Vec<Bounds>,
}

impl Root {
    pub(super) fn encode_logs(&self, out: &mut [u8]) {
        let fields = |log: &Bounds| [log.tail.0, log.flushed.pack(), log.resumed.pack()];
        let words: Vec<_> = self.logs.iter().flat_map(fields).map(U64::new).collect();
        words.write_to_prefix(out).expect("there is room for the most partitions");
    }

    pub(super) fn decode(
        resumed_generation: Generation,
        bytes: &[u8],
        count: usize,
    ) -> Option<Self> {
        let (raw, _) = <[[U64; 3]]>::ref_from_prefix_with_elems(bytes, count).ok()?;
        let bounds = |&[tail, flushed, resumed]: &[U64; 3]| Bounds {
            tail: Sequence(tail.get()),
            flushed: Position::unpack(flushed.get()),
            resumed: Position::unpack(resumed.get()),
        };
        Some(Self { resumed_generation, logs: raw.iter().map(bounds).collect() })
    }
}

/// A tombstone for all of one tenant's records before some place in its log. Unlike a key's
/// tombstone it has an expiry, and its summary entry has its fields in place of a hash.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Watermark {
    pub floor: Position,
    /// When it takes effect.
    pub from: Expiry,
    /// Whether it replaces any watermark that has not yet taken effect.
    pub is_clearing: bool,
}

impl Watermark {
    pub fn of(entry: &Entry) -> Option<Self> {
        let (floor, from) = (Position::unpack(entry.hash.place), entry.expiry());
        let watermark = Self { floor, from, is_clearing: entry.hash.tag != 0 };
        (entry.kind == Kind::Version1Tombstone && from != Expiry::NEVER).then_some(watermark)
    }
}
