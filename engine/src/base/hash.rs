//! The keyed hash that identifies a key in the index and in summaries.

use serde::{Deserialize, Serialize};
use siphasher::sip128::SipHasher13;

use crate::base::ids::TenantId;

/// A bijection that spreads every input bit over the output: the finaliser of SplitMix64.
pub(crate) fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// 96 bits of a key's hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct KeyHash {
    /// The low bits choose the partition and the drive, and the high ones the bucket.
    pub place: u64,
    /// The index keeps as much of this as an entry has room for.
    pub tag: u32,
}

impl KeyHash {
    pub const BYTES: usize = 12;
    /// The bits of `place` that decide where on flash a key lives.
    const HOME_MASK: u64 = (1 << 24) - 1;

    /// The key's share: one of 256 groups of keys, each of which is placed on one drive.
    pub fn share(self) -> usize {
        usize::from((self.place >> 16) as u8)
    }

    pub fn partition(self, partitions: usize) -> usize {
        (usize::from(self.place as u16) * partitions) >> 16
    }

    /// The index hash of chunk `id` of this key's value. It maps to the key's own drive and
    /// partition. Only the low 32 bits of the id are used, as a summary entry has no room for more.
    pub fn of_chunk(self, id: u64) -> Self {
        let place = mix(self.place ^ mix(u64::from(id as u32) + 1));
        let tag = mix(place ^ u64::from(self.tag)) as u32;
        Self { place: place & !Self::HOME_MASK | self.place & Self::HOME_MASK, tag }
    }

    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let bytes = (u128::from(self.tag) << 64 | u128::from(self.place)).to_le_bytes();
        *bytes.first_chunk().expect("12 of 16 bytes")
    }

    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let (place, tag) = (bytes.first_chunk().expect("8"), bytes.last_chunk().expect("4"));
        Self { place: u64::from_le_bytes(*place), tag: u32::from_le_bytes(*tag) }
    }
}

/// Hashes keys under a store's secret, so that clients cannot aim keys at one bucket.
pub(crate) struct Hasher {
    keyed: SipHasher13,
    tag_mask: u32,
}

impl Hasher {
    /// Tests narrow `tag_mask`, to make the index's rare collisions common.
    pub fn new(secret: &[u8; 16], tag_mask: u32) -> Self {
        Self { keyed: SipHasher13::new_with_key(secret), tag_mask }
    }

    /// Each tenant's keys are hashed under a secret of their own.
    pub fn hash(&self, tenant: TenantId, key: &[u8]) -> KeyHash {
        let hash = if tenant == TenantId::NONE {
            self.keyed.hash(key)
        } else {
            let ((first, second), id) = (self.keyed.keys(), u64::from(tenant.0));
            SipHasher13::new_with_keys(mix(first ^ id), mix(second ^ id)).hash(key)
        };
        KeyHash { place: hash.h1, tag: hash.h2 as u32 & self.tag_mask }
    }
}
