//! Tenants: key spaces of their own, each with a quota, in the same logs and the same index.
//!
//! Each item of a tenant has a serial number, which stays the same wherever reclaim moves the item.
//! The tenant has a floor, and its items below that are gone. Eviction by quota, `flush_all` and
//! deletion all just raise the floor, which the journal records. The items' entries stay in the
//! index until a lookup or a sweep finds them. An item that is read is written again with a new
//! serial number before the floor reaches it.

mod account;
mod age_groups;
mod catalog;
mod deferred;
mod intervals;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering};

use account::Account;
pub use account::Usage;
pub(crate) use account::{AccountGuard, AccountSnapshot};
use age_groups::AgeGroups;
pub(crate) use catalog::Catalog;
pub(crate) use deferred::{Adjustment, DeferredCharges, Origin};
use parking_lot::{Mutex, MutexGuard};

use crate::base::clock::Expiry;
use crate::base::evictions::AgeCounters;
use crate::base::ids::{Ids, KeySpace, TenantId};
use crate::base::limits::TENANTS_MAX;
use crate::format::journal::TenantFloor;
use crate::state::live_data::Charge;

/// What a store's tenants start from.
pub(crate) struct SavedTenants {
    pub catalog: Catalog,
    pub floors: BTreeMap<TenantId, TenantFloor>,
    /// By id, if the store is taken over. Otherwise recovery fills the accounts.
    pub snapshots: Vec<AccountSnapshot>,
}

/// What a store's tenants share.
pub(crate) struct Capacity {
    pub flash_bytes: u64,
    pub index_entries: u64,
    pub partitions: u64,
}

/// Quotas may add up to this share of the devices. Reclaim needs the rest to be dead records.
const QUOTA_PERCENT_MAX: u64 = 75;
/// Full quotas take at most this share of the index, so that a sweep always finds entries to drop.
const INDEX_PERCENT_MAX: u64 = 80;
/// Uploads in progress may take this share of all quotas before they evict anything.
const UPLOADS_PERCENT_MAX: u64 = 10;
/// The charges that partitions have deferred add up to this fraction of a quota at most.
const QUOTA_BYTES_PER_DEFERRED_BYTE: u64 = 64;

pub(crate) struct Tenants {
    /// By id, from 1.
    accounts: Box<[Account]>,
    catalog: Mutex<Catalog>,
    /// What quotas may add up to.
    quotas_bytes_max: u64,
    /// A smaller item counts as this much, so that a quota also bounds a tenant's part of the index.
    item_bytes_min: u64,
    /// An item is light if its tenant's quota could hold this many like it.
    light_items_min: u64,
    /// How finely each tenant's expiry times are kept.
    expiry_bins: AtomicUsize,
    ids: Arc<Ids>,
    /// Whether quotas evict. This is false for an offline tool, which must not evict the records
    /// that it moves.
    enforces: bool,
    are_renewals_paused: AtomicBool,
    evictions: AtomicU64,
    eviction_ages: Box<AgeCounters>,
    /// The total size of all tenants' uploads in progress.
    uploading_bytes: AtomicU64,
    hidden_bytes: AtomicU64,
    /// A bit for each drive whose journal may not know of some account's floor.
    unjournaled_drives: AtomicU32,
}

impl Tenants {
    /// The most RAM that all accounts take.
    pub const MEMORY_BYTES: usize = TENANTS_MAX * Account::MEMORY_BYTES;

    pub fn new(saved: SavedTenants, capacity: Capacity, ids: Arc<Ids>, enforces: bool) -> Self {
        let SavedTenants { catalog, floors, snapshots } = saved;
        let Capacity { flash_bytes, index_entries, partitions } = capacity;
        let mut snapshots = snapshots.into_iter();
        let account = |id| {
            let floor = floors.get(&id).copied().unwrap_or_default();
            let saved = snapshots.next().unwrap_or(AccountSnapshot { floor, ..Default::default() });
            ids.skip_to(saved.floor.serial);
            Account::new(saved)
        };
        let deferred_max = partitions * DeferredCharges::COUNT_MAX as u64;
        let quotas_bytes_max = flash_bytes * QUOTA_PERCENT_MAX / 100;
        let tenants = Self {
            accounts: (1..=TENANTS_MAX as u16).map(TenantId).map(account).collect(),
            catalog: Mutex::new(catalog),
            quotas_bytes_max,
            item_bytes_min: (quotas_bytes_max * 100).div_ceil(index_entries * INDEX_PERCENT_MAX),
            light_items_min: deferred_max * QUOTA_BYTES_PER_DEFERRED_BYTE,
            expiry_bins: AtomicUsize::new(0),
            ids,
            enforces,
            are_renewals_paused: AtomicBool::new(false),
            eviction_ages: Box::default(),
            evictions: AtomicU64::new(0),
            uploading_bytes: AtomicU64::new(0),
            hidden_bytes: AtomicU64::new(0),
            unjournaled_drives: AtomicU32::new(0),
        };
        tenants.apply_quotas(&tenants.catalog.lock());
        tenants
    }

    pub fn snapshots(&self) -> Vec<AccountSnapshot> {
        self.accounts.iter().map(|account| AccountGuard::new(self, account).snapshot()).collect()
    }

    fn account(&self, id: TenantId) -> Option<&Account> {
        self.accounts.get(usize::from(id.0).checked_sub(1)?)
    }

    /// Locks an account. A partition's lock, if one is needed, must be taken first.
    pub fn lock_account(&self, id: TenantId) -> Option<AccountGuard<'_>> {
        Some(AccountGuard::new(self, self.account(id)?))
    }

    /// Whether the tenant has evicted or cleared its item with this serial number.
    #[inline]
    pub fn hides(&self, id: TenantId, serial: u64) -> bool {
        self.account(id).is_some_and(|account| serial < account.floor())
    }

    /// When the tenant's delayed clearing is due.
    pub fn clear_at(&self, id: TenantId) -> Expiry {
        self.account(id).map_or(Expiry::NEVER, Account::clear_at)
    }

    /// Whether the quota could hold this item, if it held nothing else.
    pub fn could_hold(&self, charge: Charge) -> bool {
        self.holds(charge, 1)
    }

    /// Whether the item may be [charged later](DeferredCharges), and have a serial number that was
    /// taken ahead.
    pub fn is_light(&self, charge: Charge) -> bool {
        self.holds(charge, self.light_items_min)
    }

    fn holds(&self, charge: Charge, count: u64) -> bool {
        let quota_bytes = self.account(charge.tenant).map_or(0, Account::quota_bytes);
        self.weight_of(charge) * count <= quota_bytes
    }

    /// Whether an id that has just been taken will do as a new item's serial number. If not, this
    /// has waited for any clearing, and an id that is fresh from the counter will do.
    pub fn accepts_serial(&self, id: TenantId, serial: u64) -> bool {
        let Some(account) = self.account(id) else { return true };
        let least = account.serial_min();
        if least == u64::MAX {
            drop(AccountGuard::new(self, account));
        }
        serial >= least
    }

    /// Whether a read should renew the tenant's item with this serial number.
    #[inline]
    pub fn renews(&self, id: TenantId, serial: u64) -> bool {
        self.account(id).is_some_and(|account| serial < account.renew_below())
    }

    pub fn pause_renewals(&self, are_paused: bool) {
        self.are_renewals_paused.store(are_paused, Ordering::SeqCst);
    }

    pub fn are_renewals_paused(&self) -> bool {
        self.are_renewals_paused.load(Ordering::SeqCst)
    }

    /// The total size of all the items that floors have hidden since the start.
    pub fn hidden_bytes(&self) -> u64 {
        self.hidden_bytes.load(Ordering::Relaxed)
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

    /// The floors that a drive's journal may not know of, or else `all` that there are.
    pub fn take_floors(&self, drive: usize, all: bool) -> Vec<(TenantId, TenantFloor)> {
        let take = |drives: &AtomicU32| {
            drives.load(Ordering::SeqCst) & 1 << drive != 0
                && drives.fetch_and(!(1 << drive), Ordering::SeqCst) != 0
        };
        if !take(&self.unjournaled_drives) && !all {
            return Vec::new();
        }
        let wanted = |(_, account): &(TenantId, &Account)| take(&account.unjournaled_drives) || all;
        let floor = |(id, account)| (id, AccountGuard::new(self, account).tenant_floor());
        let floors = self.ids().zip(&self.accounts).filter(wanted).map(floor);
        floors.filter(|(_, floor)| *floor != TenantFloor::default()).collect()
    }

    fn mark_unjournaled(&self, account: &Account) {
        account.unjournaled_drives.store(u32::MAX, Ordering::SeqCst);
        self.unjournaled_drives.store(u32::MAX, Ordering::SeqCst);
    }

    /// Stops counting what has expired by `now`, and carries out the delayed clearings that are due.
    pub fn advance(&self, now: u32) {
        self.accounts.iter().for_each(|account| AccountGuard::new(self, account).advance(now));
    }

    /// Like [`Self::advance`], but only for the accounts that have a clearing due.
    pub fn clear_if_due(&self, now: u32) {
        let due = self.accounts.iter().filter(|account| account.clear_at().has_passed(now));
        due.for_each(|account| AccountGuard::new(self, account).advance(now));
    }

    /// The items of all tenants, and their bytes.
    pub fn total(&self) -> (u64, u64) {
        let totals = self.accounts.iter().map(Account::total);
        totals.fold((0, 0), |all, (items, bytes)| (all.0 + items, all.1 + bytes))
    }

    pub fn ids(&self) -> impl Iterator<Item = TenantId> + use<> {
        (1..=self.accounts.len() as u16).map(TenantId)
    }

    /// While a drive is missing the quotas may not fit, and then each shrinks in proportion.
    fn apply_quotas(&self, catalog: &Catalog) {
        let expiry_bins = AgeGroups::expiry_bins_for(catalog.entries.len());
        self.expiry_bins.store(expiry_bins, Ordering::Relaxed);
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

    pub fn eviction_ages(&self) -> &AgeCounters {
        &self.eviction_ages
    }

    fn count_evictions(&self, items: u64, age_seconds: Option<u32>) {
        age_seconds.inspect(|&age_seconds| self.eviction_ages.add(items, age_seconds));
        self.evictions.fetch_add(items, Ordering::Relaxed);
    }
}
