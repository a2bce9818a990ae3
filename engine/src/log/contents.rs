//! A record's key and value in RAM, verified and decompressed.

use std::ops::Range;

use crate::device::io::{Fetched, Io};
use crate::format::record::{Kind, RecordHeader};
use crate::format::{Binding, compression};

/// How much of an item a lookup reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    /// Enough to replace or delete it.
    Header,
    /// The value too.
    Value,
    /// The value, for a client's read. This counts as a hit, which helps the item survive eviction.
    Hit,
}

impl Want {
    /// Whether the record's value must be read. A large item's manifest has a value of a few bytes that
    /// lists its chunks, and even a delete needs that.
    pub(crate) fn includes_value_of(self, header: &RecordHeader) -> bool {
        self != Self::Header || header.kind == Kind::Large
    }
}

pub(crate) struct Contents {
    pub header: RecordHeader,
    pub bytes: Fetched,
    pub key: Range<usize>,
    /// None if it is damaged, and empty if it was not wanted.
    pub value: Option<Range<usize>>,
}

impl Contents {
    /// Checks the record that starts `bytes`. Returns none if its header or key is damaged.
    pub fn decode(io: &Io, binding: Binding, bytes: Fetched, want: Want) -> Option<Self> {
        let header = RecordHeader::decode(&bytes, binding)?;
        let value = match want.includes_value_of(&header) {
            true => header.checked_value(&bytes).map(|_| header.value_range()),
            false => Some(0..0),
        };
        let mut contents = Self { header, bytes, key: header.key_range(), value };
        if header.compressed && want.includes_value_of(&header) {
            match contents.decompressed(io) {
                Some(original) => return Some(original),
                None => contents.value = None,
            }
        }
        Some(contents)
    }

    #[inline]
    pub fn key(&self) -> &[u8] {
        &self.bytes[self.key.clone()]
    }

    #[inline]
    pub fn value(&self) -> Option<&[u8]> {
        Some(&self.bytes[self.value.clone()?])
    }

    fn decompressed(&self, io: &Io) -> Option<Self> {
        let (key, stored) = (0..self.key.len(), self.value()?);
        let value = key.end..key.end + compression::original_bytes(stored)?;
        let mut bytes = io.hold(value.end);
        bytes[key.clone()].copy_from_slice(self.key());
        compression::decompress(stored, &mut bytes[value.clone()])?;
        Some(Self { header: self.header, bytes, key, value: Some(value) })
    }
}
