//! A watermark: a tombstone for all of one tenant's records before some place in its log.
//!
//! Unlike a key's tombstone, it has an expiry. In place of a key it has 12 bytes that its summary
//! entry repeats as the hash, so that recovery need not read it.

use super::record::Kind;
use super::summary::Entry;
use crate::base::clock::Expiry;
use crate::base::hash::KeyHash;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Watermark {
    /// A packed log position. The tenant's records before it are deleted.
    pub floor: u64,
    /// When it takes effect.
    pub from: Expiry,
    /// Whether it comes from a clearing, and so replaces any watermark that has not yet taken
    /// effect.
    pub is_clearing: bool,
}

impl Watermark {
    pub fn encode(self) -> (KeyHash, Expiry) {
        (KeyHash { place: self.floor, tag: self.is_clearing.into() }, self.from)
    }

    pub fn of(entry: &Entry) -> Option<Self> {
        let (floor, from, is_clearing) = (entry.hash.place, entry.expiry(), entry.hash.tag != 0);
        (entry.kind == Kind::Tombstone && from != Expiry::NEVER).then_some(Self {
            floor,
            from,
            is_clearing,
        })
    }
}
