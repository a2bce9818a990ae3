//! The ids of tenants, and the counter that all other ids come from.

use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;

use crate::base::limits::DRIVES_MAX;

/// The id range is split into regions of 2^42 ids, which is more than one run can use.
const REGION_BITS: u32 = 42;
/// Only damage could ask for more.
const ID_MAX: u64 = 1 << 62;

/// The number that a record carries to name its tenant. A deleted tenant's id is reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TenantId(pub u16);

impl TenantId {
    /// The id of every record in a store without tenants.
    pub const NONE: Self = Self(0);
    /// The id of the records in [`KeySpace::RESERVED`]. The hot cache has 15 bits for an id.
    pub const RESERVED: Self = Self(0x7fff);

    /// Whether records with this id are a tenant's, and so have serial numbers and an account.
    pub fn is_tenant(self) -> bool {
        self != Self::NONE && self != Self::RESERVED
    }
}

/// The keys of one tenant. Once that tenant is deleted, its key space is empty and refuses writes,
/// even if a new tenant gets the same id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeySpace {
    pub(crate) id: TenantId,
    /// Tells this tenant from others that have had the id.
    pub(crate) incarnation: u32,
}

impl KeySpace {
    /// The only key space of a store without tenants.
    pub const DEFAULT: Self = Self { id: TenantId::NONE, incarnation: 0 };
    /// The caller's own records, in a store with or without tenants. They are never evicted or
    /// hidden, count as no items, and may not have large values. One that has expired may be found
    /// until it is reclaimed. A crash leaves a key that was changing with its old value or its new
    /// one. A clearing of [`Self::DEFAULT`] and a start that empties the store remove them.
    pub const RESERVED: Self = Self { id: TenantId::RESERVED, incarnation: 0 };

    /// 0 for the default key space, and at most [`TENANTS_MAX`](crate::tenants::TENANTS_MAX) for a
    /// tenant's. A new tenant may get the number of a deleted one.
    #[inline]
    pub fn number(self) -> usize {
        self.id.0.into()
    }
}

/// Gives out numbers that never repeat: CAS values, segment generations and the ids of chunks.
/// They start at 1 and are spent sparingly, because some clients hold a CAS in 32 bits.
pub(crate) struct Ids(CachePadded<AtomicU64>);

impl Ids {
    /// Continues from the highest id ceiling of the drives that are present. Missing drives may
    /// have issued higher ids, or may still do so elsewhere. In that case `side`, the number of the
    /// first present drive, selects a fresh region. Two runs with the same `side` share a drive, so
    /// the later run sees the earlier run's ceiling.
    pub fn resume(ceiling: u64, side: Option<usize>) -> Self {
        let ceiling = ceiling.clamp(1, ID_MAX);
        let next = side.map_or(ceiling, |side| {
            let region =
                ((ceiling >> REGION_BITS) + 1).next_multiple_of(DRIVES_MAX as u64) + side as u64;
            // The low bits go on counting, as the low half of a chunk's id should not repeat soon.
            (region << REGION_BITS) | (ceiling % (1 << 32))
        });
        Self(AtomicU64::new(next).into())
    }

    /// Whoever takes an id sees what was done before each earlier call.
    pub fn take(&self, count: u64) -> u64 {
        self.0.fetch_add(count, Ordering::AcqRel)
    }

    /// Gives out no id below `first` from now on.
    pub fn skip_to(&self, first: u64) {
        self.0.fetch_max(first.min(ID_MAX), Ordering::AcqRel);
    }
}
