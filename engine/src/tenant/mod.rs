//! Tenants: key spaces of their own, each with a quota, in the same logs and the same index.
//!
//! ```text
//! a partition's log   │ a b a a │ b a b b │ a a b a …
//! tenant a            ──── gone ──▲── floor
//! ```
//!
//! A tenant has a floor in each log, and its records before that are gone. Eviction by quota,
//! `flush_all` and deletion all just raise floors. The entries stay in the index until reclaim
//! meets them, and a watermark in the log (`watermark.rs`) tells recovery of the floor.

mod account;
mod catalog;
mod catalog_file;
mod eras;
mod restore;
mod watermark;

use std::sync::atomic::{AtomicU64, Ordering};

pub use account::Usage;
pub(crate) use account::{Account, Tab};
pub(crate) use catalog::Catalog;
pub use catalog::{Listing, TenantError};
pub(crate) use catalog_file::CatalogFile;
use parking_lot::Mutex;
pub(crate) use restore::Restoration;

use crate::ledger::Charge;

/// The most tenants that a store can have.
pub const TENANTS_MAX: usize = 1024;
/// Quotas may add up to this share of the devices. Reclaim needs the rest to be dead records.
const QUOTA_PERCENT_MAX: u64 = 75;
/// Full quotas take at most this share of the index, so that a sweep always finds entries to drop.
const INDEX_PERCENT_MAX: u64 = 80;
/// Large values on their way in may take this share of all quotas before they evict anything.
const UPLOADS_PERCENT_MAX: u64 = 10;

/// What a record says of its tenant. A deleted tenant's is given out again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TenantId(pub u16);

impl TenantId {
    /// That of all records in a store without tenants.
    pub const NONE: Self = Self(0);
}

/// A key space. Once its tenant is deleted it holds nothing and takes nothing, whoever has its id
/// next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tenant {
    pub(crate) id: TenantId,
    life: u32,
}

impl Tenant {
    /// The only key space of a store without tenants.
    pub const NONE: Self = Self { id: TenantId::NONE, life: 0 };
}

pub(crate) struct Tenants {
    /// By id, from 1.
    accounts: Box<[Account]>,
    pub catalog: Mutex<Catalog>,
    /// What quotas may add up to.
    quotas_bytes_max: u64,
    /// A smaller item counts as this much, so that a quota also bounds a tenant's part of the index.
    item_bytes_min: u64,
    /// A tool that moves records must not evict any.
    enforces: bool,
    pub evictions: AtomicU64,
    /// Those of all tenants.
    uploading_bytes: AtomicU64,
}

impl Tenants {
    /// `partitions` are those of all drives.
    pub fn new(
        catalog: Catalog,
        partitions: usize,
        flash_bytes: u64,
        index_capacity: u64,
        enforces: bool,
    ) -> Self {
        let quotas_bytes_max = flash_bytes * QUOTA_PERCENT_MAX / 100;
        let tenants = Self {
            accounts: (0..TENANTS_MAX).map(|_| Account::new(partitions)).collect(),
            catalog: Mutex::new(catalog),
            quotas_bytes_max,
            item_bytes_min: (quotas_bytes_max * 100).div_ceil(index_capacity * INDEX_PERCENT_MAX),
            enforces,
            evictions: AtomicU64::new(0),
            uploading_bytes: AtomicU64::new(0),
        };
        tenants.apply_quotas(&tenants.catalog.lock());
        tenants
    }

    /// The most RAM that they take.
    pub fn memory_bytes(partitions: usize) -> usize {
        TENANTS_MAX * Account::memory_bytes(partitions)
    }

    pub fn account(&self, id: TenantId) -> Option<&Account> {
        self.accounts.get(usize::from(id.0).checked_sub(1)?)
    }

    /// Locks an account. A partition's lock, if one is needed, comes first.
    pub fn tab(&self, id: TenantId) -> Option<Tab<'_>> {
        Some(Tab::new(self, self.account(id)?))
    }

    pub fn is_current(&self, tenant: Tenant) -> bool {
        self.account(tenant.id).is_some_and(|account| account.life() == tenant.life)
    }

    /// Evicts what recovery has brought back past each quota, and all that has no tenant.
    pub fn settle(&self) {
        self.ids().filter_map(|id| self.tab(id)).for_each(|mut tab| tab.make_room(0, 0));
    }

    /// Carries out the delayed clearings whose time is `now`.
    pub fn clear_due(&self, now: u32) {
        for account in self.accounts.iter().filter(|account| account.clear_at().has_passed(now)) {
            Tab::new(self, account).clear_if_due(now);
        }
    }

    /// The items of all tenants, and their bytes.
    pub fn total(&self) -> (u64, u64) {
        let usages = self.ids().filter_map(|id| Some(self.tab(id)?.usage()));
        usages.fold((0, 0), |(items, bytes), usage| (items + usage.items, bytes + usage.bytes))
    }

    fn ids(&self) -> impl Iterator<Item = TenantId> + use<> {
        (1..=self.accounts.len() as u16).map(TenantId)
    }

    /// While a drive is missing the quotas may not fit, and then each shrinks in proportion.
    fn apply_quotas(&self, catalog: &Catalog) {
        let whole = u128::from(catalog.quotas_bytes().max(self.quotas_bytes_max));
        for (id, entry) in &catalog.entries {
            let share = u128::from(entry.quota_bytes) * u128::from(self.quotas_bytes_max) / whole;
            self.tab(*id).expect("a catalog's ids are checked").set_quota(share as u64);
        }
    }

    /// Each chunk of a large value has an index entry too.
    fn weight_of(&self, charge: Charge) -> u64 {
        let tally = charge.tally();
        tally.bytes.max(self.item_bytes_min * (tally.items + tally.chunks))
    }

    /// Until then an upload evicts only when it is committed, as it may depend on an older item.
    fn uploads_need_room(&self) -> bool {
        self.uploading_bytes.load(Ordering::Relaxed)
            > self.quotas_bytes_max / 100 * UPLOADS_PERCENT_MAX
    }

    fn count_evictions(&self, items: u64) {
        self.evictions.fetch_add(items, Ordering::Relaxed);
    }
}
