//! Notes: the records that hold no data, and tell recovery what is dead and in which order the rest
//! was written.
//!
//! A note fits in a record's header, and its summary entry repeats all of it.

use serde::{Deserialize, Serialize};

use super::record::{ALIGN_BYTES, Kind, RecordHeader};
use super::summary::{Codec, Entry};
use super::{Address, Generation, RecordId, Sequence, Stream};
use crate::base::clock::Expiry;
use crate::base::hash::KeyHash;
use crate::base::ids::TenantId;

pub(crate) const NOTE_BYTES: usize = 32;

/// A place in one use of a segment. There is room for only the low half of the generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Target {
    pub address: Address,
    generation: u32,
}

impl Target {
    /// No record is in segment 0.
    pub const NONE: Self = Self { address: Address(0), generation: 0 };

    pub fn is_in(self, generation: Generation) -> bool {
        self != Self::NONE && generation.0 != 0 && self.generation == generation.0 as u32
    }
}

impl From<RecordId> for Target {
    fn from(RecordId { address, generation }: RecordId) -> Self {
        Self { address, generation: generation.0 as u32 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Note {
    /// The record at `target` is dead, so this note must last as long as that segment. In the new
    /// log it also ends whichever record the key has at that point.
    Tombstone { hash: KeyHash, target: Target },
    /// In the new log: the segment that starts here has dead records that no tombstone names. It
    /// must be reclaimed before any other, or they could come back.
    Overdue(Target),
    /// In the main log: the records that follow were copied before the new log's segment with this
    /// sequence was sealed, and after the one before it.
    Mark(Sequence),
}

impl Note {
    pub fn encode(self) -> (KeyHash, RecordHeader) {
        let (hash, target) = match self {
            Self::Tombstone { hash, target } => (hash, target),
            Self::Overdue(target) => (KeyHash { place: 0, tag: 0 }, target),
            Self::Mark(sequence) => (KeyHash { place: sequence.0, tag: 0 }, Target::NONE),
        };
        let units = target.address.0 / ALIGN_BYTES as u64;
        let header = RecordHeader {
            kind: Kind::Note,
            cas: hash.place,
            flags: hash.tag,
            expiry: Expiry(target.generation),
            value_crc: units as u32,
            tenant: TenantId((units >> 32) as u16),
            ..RecordHeader::of_shape(0)
        };
        (hash, header)
    }

    pub fn hash_in(header: &RecordHeader) -> KeyHash {
        KeyHash { place: header.cas, tag: header.flags }
    }

    pub(super) fn address_in(header: &RecordHeader) -> Address {
        let units = u64::from(header.tenant.0) << 32 | u64::from(header.value_crc);
        Address(units * ALIGN_BYTES as u64)
    }

    /// The note that an entry of this segment stands for, if it is one.
    pub fn of(entry: &Entry, codec: &Codec) -> Option<Self> {
        let (address, generation) = entry.target()?;
        let target = Target { address, generation };
        Some(match codec.identity.stream {
            Stream::Main if target == Target::NONE => Self::Mark(Sequence(entry.hash.place)),
            _ if target != Target::NONE && address.0.is_multiple_of(codec.segment_bytes.into()) => {
                Self::Overdue(target)
            }
            _ => Self::Tombstone { hash: entry.hash, target },
        })
    }
}
