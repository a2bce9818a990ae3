//! Tenants: key spaces of their own, each with a quota, in the same logs and the same index.
//!
//! ```text
//! a partition's log   │ a b a a │ b a b b │ a a b a …
//! tenant a            ──── gone ──▲── floor
//! ```
//!
//! A tenant has a floor in each log, and its records before that are gone. Eviction by quota,
//! `flush_all` and deletion all just raise floors. The entries stay in the index until reclaim
//! reaches them, and a watermark in the log (`ops/clear.rs`) tells recovery of the floor.

mod account;
mod age_groups;
mod catalog;
mod restore;

use std::sync::atomic::{AtomicU64, Ordering};

use account::Account;
pub(crate) use account::AccountGuard;
pub use account::Usage;
pub(crate) use catalog::Catalog;
use parking_lot::{Mutex, MutexGuard};
pub(crate) use restore::Restoration;

use crate::base::ids::{KeySpace, TenantId};
use crate::base::limits::TENANTS_MAX;
use crate::format::Position;
use crate::state::live_data::Charge;

/// Quotas may add up to this share of the devices. Reclaim needs the rest to be dead records.
const QUOTA_PERCENT_MAX: u64 = 75;
/// Full quotas take at most this share of the index, so that a sweep always finds entries to drop.
const INDEX_PERCENT_MAX: u64 = 80;
/// Uploads in progress may take this share of all quotas before they evict anything.
const UPLOADS_PERCENT_MAX: u64 = 10;

pub(crate) struct Tenants {
    /// By id, from 1.
    accounts: Box<[Account]>,
    catalog: Mutex<Catalog>,
    /// What quotas may add up to.
    quotas_bytes_max: u64,
    /// A smaller item counts as this much, so that a quota also bounds a tenant's part of the index.
    item_bytes_min: u64,
    /// Whether quotas evict. This is false for an offline tool, which must not evict the records
    /// that it moves.
    enforces: bool,
    evictions: AtomicU64,
    /// The total size of all tenants' uploads in progress.
    uploading_bytes: AtomicU64,
}

impl Tenants {
    /// `partitions` counts the partitions of all drives.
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

    /// The most RAM that all accounts take.
    pub fn memory_bytes(partitions: usize) -> usize {
        TENANTS_MAX * Account::memory_bytes(partitions)
    }

    fn account(&self, id: TenantId) -> Option<&Account> {
        self.accounts.get(usize::from(id.0).checked_sub(1)?)
    }

    /// Locks an account. A partition's lock, if one is needed, must be taken first.
    pub fn lock_account(&self, id: TenantId) -> Option<AccountGuard<'_>> {
        Some(AccountGuard::new(self, self.account(id)?))
    }

    /// Whether the tenant has evicted or cleared its record at this position of a partition's log.
    #[inline]
    pub fn hides(&self, id: TenantId, partition: usize, at: Position) -> bool {
        self.account(id).is_some_and(|account| account.hides(partition, at))
    }

    /// The key space of the tenant that has this id now, or will have it next.
    pub fn key_space(&self, id: TenantId) -> KeySpace {
        KeySpace {
            id,
            incarnation: self.account(id).expect("it is within the limit").incarnation(),
        }
    }

    /// False once the key space's tenant has been deleted.
    pub fn is_current(&self, space: KeySpace) -> bool {
        self.account(space.id).is_some_and(|account| account.incarnation() == space.incarnation)
    }

    pub fn catalog(&self) -> MutexGuard<'_, Catalog> {
        self.catalog.lock()
    }

    /// Replaces the list of tenants with what `change` makes of it, unless that fails. `version`
    /// should be later than any that another run has used.
    pub fn change_catalog<E>(
        &self,
        version: impl FnOnce() -> u64,
        change: impl FnOnce(&mut Catalog) -> Result<(), E>,
    ) -> Result<(), E> {
        let catalog = &mut *self.catalog.lock();
        let mut changed = catalog.clone();
        change(&mut changed)?;
        *catalog = Catalog { version: version().max(catalog.version + 1), ..changed };
        self.apply_quotas(catalog);
        Ok(())
    }

    /// What quotas may add up to.
    pub fn quotas_bytes_max(&self) -> u64 {
        self.quotas_bytes_max
    }

    /// How many items have been evicted to keep within quotas.
    pub fn evictions(&self) -> u64 {
        self.evictions.load(Ordering::Relaxed)
    }

    /// Evicts whatever recovery brought back beyond each quota, and all items of deleted tenants.
    pub fn enforce_quotas(&self) {
        self.ids()
            .filter_map(|id| self.lock_account(id))
            .for_each(|mut account| account.make_room(0, 0));
    }

    /// Calls `write` for each tenant whose floors may lack watermarks on a drive. If `write`
    /// returns false, that tenant is offered again on the next call.
    pub fn for_each_unmarked(&self, drive: usize, mut write: impl FnMut(TenantId) -> bool) {
        let bit = 1 << drive;
        for (id, account) in self.ids().zip(&self.accounts) {
            let drives = &account.unmarked_drives;
            if drives.load(Ordering::Relaxed) & bit != 0 {
                drives.fetch_and(!bit, Ordering::Acquire);
                if !write(id) {
                    drives.fetch_or(bit, Ordering::Relaxed);
                }
            }
        }
    }

    /// Carries out the delayed clearings whose time is `now`.
    pub fn clear_due(&self, now: u32) {
        for account in self.accounts.iter().filter(|account| account.clear_at().has_passed(now)) {
            AccountGuard::new(self, account).clear_if_due(now);
        }
    }

    /// The items of all tenants, and their bytes.
    pub fn total(&self) -> (u64, u64) {
        let usages = self.ids().filter_map(|id| Some(self.lock_account(id)?.usage()));
        usages.fold((0, 0), |(items, bytes), usage| (items + usage.items, bytes + usage.bytes))
    }

    pub fn ids(&self) -> impl Iterator<Item = TenantId> + use<> {
        (1..=self.accounts.len() as u16).map(TenantId)
    }

    /// While a drive is missing the quotas may not fit, and then each shrinks in proportion.
    fn apply_quotas(&self, catalog: &Catalog) {
        let whole = u128::from(catalog.quotas_bytes().max(self.quotas_bytes_max));
        for (id, entry) in &catalog.entries {
            let share = u128::from(entry.quota_bytes) * u128::from(self.quotas_bytes_max) / whole;
            self.lock_account(*id).expect("a catalog's ids are checked").set_quota(share as u64);
        }
    }

    /// What an item counts against its quota: its bytes, or the minimum for its index entries if
    /// that is more. Each chunk of a large value has an index entry too.
    fn weight_of(&self, charge: Charge) -> u64 {
        let totals = charge.totals();
        totals.bytes.max(self.item_bytes_min * (totals.items + totals.chunks))
    }

    /// Whether uploads in progress are large enough that they must evict now. Otherwise an upload
    /// evicts only when it is committed, as it may depend on an older item.
    fn uploads_need_room(&self) -> bool {
        self.uploading_bytes.load(Ordering::Relaxed)
            > self.quotas_bytes_max / 100 * UPLOADS_PERCENT_MAX
    }

    fn count_evictions(&self, items: u64) {
        self.evictions.fetch_add(items, Ordering::Relaxed);
    }
}
