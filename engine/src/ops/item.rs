//! What a lookup gives.

use crate::base::clock::Expiry;
use crate::ops::commit::Attributes;
use crate::ops::large::Large;

/// What a lookup found.
#[derive(Debug)]
pub struct Item<'a> {
    /// The client's own bits.
    pub flags: u32,
    /// Differs for each value that the key has had.
    pub cas: u64,
    /// When it goes.
    pub expiry: Expiry,
    /// The caller's own two bits.
    pub marks: u8,
    /// How often it was read before, up to 3. Reclaim lowers this.
    pub reads: u8,
    /// Since its segment was opened, or since the store was if that is later.
    pub age_seconds: u32,
    /// Empty if only the head was wanted.
    pub value: Value<'a>,
}

impl Item<'_> {
    /// What would leave it as it is.
    pub fn attributes(&self) -> Attributes {
        Attributes {
            marks: self.marks,
            cas: Some(self.cas),
            ..Attributes::new(self.flags, self.expiry)
        }
    }
}

/// An item's value.
#[derive(Clone, Copy, Debug)]
pub enum Value<'a> {
    /// All of it.
    Bytes(&'a [u8]),
    /// It is too long for one read: see [`Worker::read_large`](crate::nonblocking::Worker::read_large).
    Large(Large),
}

impl Value<'_> {
    /// The value's length.
    pub fn size_bytes(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Large(large) => large.chunks.value_bytes(),
        }
    }
}
