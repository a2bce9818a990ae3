//! A record's key and value in RAM, verified, decrypted and decompressed.

use std::ops::Range;

use super::keyring::CoreKeys;
use crate::base::hash::KeyHash;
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
    /// It has not been decrypted, as its value is not wanted, it is not authentic, or its tenant's
    /// key is gone. `key` is then the key's hash, and only a manifest's `value` means anything.
    pub is_opaque: bool,
}

impl Contents {
    /// Checks the record that starts `bytes`. Returns none if its header or key is damaged.
    pub fn decode(
        (io, keys): (&Io, Option<&CoreKeys>),
        binding: Binding,
        mut bytes: Fetched,
        want: Want,
    ) -> Option<Self> {
        let header = RecordHeader::decode(&bytes, binding)?;
        if !header.is_encrypted && keys.is_some_and(|keys| !keys.is_converting()) {
            return None;
        }
        let value = match want.includes_value_of(&header) {
            true => header.checked_value(&bytes).map(|_| header.value_range()),
            false => Some(0..0),
        };
        let is_read = want.includes_value_of(&header) && value.is_some();
        let is_opaque = header.is_encrypted && !(is_read && keys?.decrypt(&header, &mut bytes));
        let start = header.key_range().start;
        let key = if is_opaque { start..start + KeyHash::BYTES } else { header.bare_key_range() };
        let mut contents = Self { header, bytes, key, value, is_opaque };
        if header.compressed && is_read && !is_opaque {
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
        Some(Self { header: self.header, bytes, key, value: Some(value), is_opaque: false })
    }
}
