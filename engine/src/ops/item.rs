//! The item that a lookup returns.

use crate::base::clock::Expiry;
use crate::ops::commit::Attributes;
use crate::ops::large::Large;

/// What a lookup found.
#[derive(Debug)]
pub struct Item<'a> {
    /// The client's opaque flags.
    pub flags: u32,
    /// Differs for each value that the key has had.
    pub cas: u64,
    /// When the item expires.
    pub expiry: Expiry,
    /// Two opaque bits for the caller.
    pub marks: u8,
    /// How often it was read before, up to 2. Reclaim lowers this.
    pub reads: u8,
    /// Seconds since the item's segment was opened, or since the store was opened if that is later.
    pub age_seconds: u32,
    /// Empty if only the header was wanted.
    pub value: Value<'a>,
}

impl Item<'_> {
    /// The attributes that would leave the item unchanged.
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
    /// The whole value.
    Bytes(&'a [u8]),
    /// A value too long for one read: see
    /// [`Worker::read_large`](crate::nonblocking::Worker::read_large).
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
