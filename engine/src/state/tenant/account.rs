//! What the store knows of one tenant's items.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crossbeam_utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::age_groups::{AgeGroups, Load, Member};
use super::{Origin, Tenants};
use crate::base::clock::Expiry;
use crate::format::journal::TenantFloor;
use crate::state::live_data::Charge;

/// An item that is read is written again as new if this share of the quota is newer than it.
const RENEWAL_PERCENT: u64 = 25;
/// Renewals may write this many times what the tenant does, so reads alone soon write nothing.
const RENEWALS_PER_WRITE: u64 = 2;

/// How much of its quota a tenant uses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Its items.
    pub items: u64,
    /// The log space that its items take.
    pub bytes: u64,
    /// The bytes charged to the quota: like `bytes`, but each item counts as at least its share of
    /// the index.
    pub charged_bytes: u64,
    /// The most that may be charged now.
    pub quota_bytes: u64,
    /// Items evicted to keep the tenant within its quota, since the store was opened.
    pub evictions: u64,
    /// The time from the last write or renewal of the item that was evicted last, to its eviction.
    pub evicted_age_seconds: u32,
}

/// One tenant's floor and usage. The atomics change only under the lock.
pub(super) struct Account {
    /// Rises when the tenant is deleted.
    incarnation: AtomicU32,
    /// The tenant's items with lower serial numbers are gone.
    floor: AtomicU64,
    /// Its items with lower serial numbers are renewed when they are read.
    renew_below: AtomicU64,
    /// A new item with a lower serial number would not count as one of its newest. It is `u64::MAX`
    /// during a clearing.
    newest_from: AtomicU64,
    clear_at: AtomicU32,
    quota_bytes: AtomicU64,
    /// A bit for each drive whose journal may not know of the floor or the delayed clearing.
    pub(super) unjournaled_drives: AtomicU32,
    /// Apart from what every request reads.
    busy: CachePadded<Busy>,
}

struct Busy {
    state: Mutex<AccountState>,
    items: AtomicU64,
    bytes: AtomicU64,
}

#[derive(Default)]
struct AccountState {
    groups: AgeGroups,
    /// Counts the changes of `clear_at`.
    version: u64,
    /// The renewals that the tenant's writes have not yet made up for.
    renewed_bytes: u64,
    /// The total size of the tenant's uploads in progress.
    uploading_bytes: u64,
    evictions: u64,
    evicted_age_seconds: u32,
}

/// An account, for the program that takes the store over.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct AccountSnapshot {
    pub(super) floor: TenantFloor,
    pub(super) groups: AgeGroups,
}

impl Account {
    pub(super) const MEMORY_BYTES: usize = size_of::<Self>() + AgeGroups::MEMORY_BYTES_MAX;

    pub(super) fn new(AccountSnapshot { floor, groups }: AccountSnapshot) -> Self {
        let TenantFloor { serial, version, clear_at } = floor;
        let state = Mutex::new(AccountState { version, groups, ..AccountState::default() });
        Self {
            incarnation: AtomicU32::new(1),
            floor: AtomicU64::new(serial),
            renew_below: AtomicU64::new(0),
            unjournaled_drives: AtomicU32::new(0),
            newest_from: AtomicU64::new(0),
            clear_at: AtomicU32::new(clear_at),
            quota_bytes: AtomicU64::new(0),
            busy: Busy { state, items: AtomicU64::new(0), bytes: AtomicU64::new(0) }.into(),
        }
    }

    pub(super) fn floor(&self) -> u64 {
        self.floor.load(Acquire)
    }

    pub(super) fn renew_below(&self) -> u64 {
        self.renew_below.load(Relaxed)
    }

    /// The least serial number for a new item.
    pub(super) fn serial_min(&self) -> u64 {
        self.newest_from.load(Acquire).max(self.floor())
    }

    pub(super) fn clear_at(&self) -> Expiry {
        Expiry(self.clear_at.load(Acquire))
    }

    pub(super) fn quota_bytes(&self) -> u64 {
        self.quota_bytes.load(Relaxed)
    }

    /// Its items, and their bytes.
    pub(super) fn total(&self) -> (u64, u64) {
        (self.busy.items.load(Relaxed), self.busy.bytes.load(Relaxed))
    }

    pub(super) fn incarnation(&self) -> u32 {
        self.incarnation.load(Acquire)
    }
}

/// A locked account.
pub(crate) struct AccountGuard<'a> {
    tenants: &'a Tenants,
    account: &'a Account,
    state: MutexGuard<'a, AccountState>,
}

impl Drop for AccountGuard<'_> {
    fn drop(&mut self) {
        let (account, groups) = (self.account, &self.state.groups);
        account.busy.items.store(groups.total.items, Relaxed);
        account.busy.bytes.store(groups.total.bytes, Relaxed);
        let newest_from = groups.newest_from(account.quota_bytes());
        for (gauge, serial) in
            [(&account.newest_from, newest_from), (&account.renew_below, self.renew_below())]
        {
            if gauge.load(Relaxed) != serial {
                gauge.store(serial, Release);
            }
        }
    }
}

impl<'a> AccountGuard<'a> {
    pub(super) fn new(tenants: &'a Tenants, account: &'a Account) -> Self {
        Self { tenants, account, state: account.busy.state.lock() }
    }

    pub fn usage(&self) -> Usage {
        let AccountState { groups, evictions, .. } = &*self.state;
        let Load { items, bytes, weight } = groups.total;
        Usage {
            items,
            bytes,
            charged_bytes: weight,
            quota_bytes: self.account.quota_bytes(),
            evictions: *evictions,
            evicted_age_seconds: self.state.evicted_age_seconds,
        }
    }

    pub(super) fn snapshot(&self) -> AccountSnapshot {
        AccountSnapshot { floor: self.tenant_floor(), groups: self.state.groups.clone() }
    }

    pub(super) fn tenant_floor(&self) -> TenantFloor {
        let (serial, clear_at) = (self.account.floor(), self.account.clear_at().0);
        TenantFloor { serial, version: self.state.version, clear_at }
    }

    /// Evicts the oldest items until a new one fits. `uploaded_bytes` of it came as an upload.
    pub(super) fn make_room_for(&mut self, charge: Charge, uploaded_bytes: u64) {
        if self.tenants.enforces {
            self.make_room(self.tenants.weight_of(charge), uploaded_bytes);
        }
    }

    pub(super) fn add(&mut self, charge: Charge) {
        self.add_within(charge, self.account.quota_bytes());
    }

    /// Adds an item that recovery has found.
    pub fn restore(&mut self, charge: Charge) {
        self.add_within(charge, 0);
    }

    fn add_within(&mut self, charge: Charge, quota_bytes: u64) {
        if charge.serial >= self.account.floor() {
            let member = self.member_of(charge);
            self.state.groups.add(member, quota_bytes, self.tenants.expiry_bins.load(Relaxed));
        }
    }

    pub(super) fn remove(&mut self, charge: Charge) {
        let member = self.member_of(charge);
        self.state.groups.remove(member);
    }

    pub(super) fn note_write(&mut self, charge: Charge, origin: Origin) {
        let (weight, state) = (self.tenants.weight_of(charge), &mut *self.state);
        state.renewed_bytes = match origin {
            Origin::Renewal => state.renewed_bytes + weight,
            Origin::Client => state.renewed_bytes.saturating_sub(RENEWALS_PER_WRITE * weight),
        };
    }

    /// A tenant that uses under half of its quota is far from evicting anything.
    fn renew_below(&self) -> u64 {
        let (AccountState { groups, renewed_bytes, .. }, quota_bytes) =
            (&*self.state, self.account.quota_bytes());
        match *renewed_bytes < quota_bytes && groups.total.weight > quota_bytes / 2 {
            true => groups.start_of_newest(quota_bytes / 100 * RENEWAL_PERCENT),
            false => 0,
        }
    }

    /// Reserves quota for an upload. Returns false if other uploads leave too little of the quota.
    pub fn begin_upload(&mut self, bytes: u64) -> bool {
        let fits = self.state.uploading_bytes + bytes <= self.account.quota_bytes();
        if fits {
            self.state.uploading_bytes += bytes;
            self.tenants.uploading_bytes.fetch_add(bytes, Relaxed);
            self.make_room(0, 0);
        }
        fits
    }

    pub fn end_upload(&mut self, bytes: u64) {
        self.state.uploading_bytes -= bytes;
        self.tenants.uploading_bytes.fetch_sub(bytes, Relaxed);
    }

    fn member_of(&self, charge: Charge) -> Member {
        let (totals, weight) = (charge.totals(), self.tenants.weight_of(charge));
        let load = Load { items: totals.items, bytes: totals.bytes, weight };
        Member { serial: charge.serial, expiry: charge.expiry, load }
    }

    pub(super) fn set_quota(&mut self, quota_bytes: u64) {
        self.account.quota_bytes.store(quota_bytes, Relaxed);
        self.make_room(0, 0);
    }

    pub(super) fn make_room(&mut self, bytes: u64, uploaded_bytes: u64) {
        let state = &*self.state;
        let others_bytes = state.uploading_bytes.saturating_sub(uploaded_bytes);
        let set_aside_bytes = if self.tenants.uploads_need_room() { others_bytes } else { 0 };
        let room_bytes = self.account.quota_bytes().saturating_sub(set_aside_bytes + bytes);
        while self.state.groups.total.weight > room_bytes {
            let age_seconds = self.state.groups.oldest_seconds();
            let Some(dropped) = self.drop_oldest() else { break };
            // A deleted tenant's items do not count as evictions.
            if self.account.quota_bytes() > 0 {
                self.state.evictions += dropped.items;
                self.state.evicted_age_seconds =
                    age_seconds.unwrap_or(self.state.evicted_age_seconds);
                self.tenants.count_evictions(dropped.items, age_seconds);
            }
        }
    }

    fn drop_oldest(&mut self) -> Option<Load> {
        let (floor, dropped) = self.state.groups.drop_oldest()?;
        self.tenants.hidden_bytes.fetch_add(dropped.bytes, Relaxed);
        self.raise_floor(floor);
        Some(dropped)
    }

    fn raise_floor(&mut self, floor: u64) {
        self.account.floor.fetch_max(floor, Release);
        self.tenants.mark_unjournaled(self.account);
    }

    /// Clears all the tenant's items at `at`, replacing any pending clearing.
    pub fn clear(&mut self, at: Expiry, now: u32) {
        self.set_clear_at(at);
        self.advance(now);
    }

    pub fn set_clear_at(&mut self, at: Expiry) {
        self.account.clear_at.store(at.0, Release);
        self.state.version += 1;
        self.tenants.mark_unjournaled(self.account);
    }

    /// Stops counting what has expired by `now`, and carries out a delayed clearing if it is due.
    pub(super) fn advance(&mut self, now: u32) {
        if self.account.clear_at().has_passed(now) {
            // A change that gets an id above the floor must also see the floor, or it could carry a
            // cleared value over. It sees this first, and waits for the lock.
            self.account.newest_from.store(u64::MAX, Relaxed);
            // At once, so that no reader sees some of the items gone and others not.
            self.raise_floor(self.tenants.ids.take(0));
            while self.drop_oldest().is_some() {}
            self.set_clear_at(Expiry::NEVER);
        }
        self.state.groups.expire(now);
        self.state.groups.trim_expiries(self.tenants.expiry_bins.load(Relaxed));
    }

    /// Deletes the tenant's items, and invalidates its [`KeySpace`](crate::base::ids::KeySpace).
    pub fn close(&mut self) {
        self.account.incarnation.fetch_add(1, Relaxed);
        self.clear(Expiry::PAST, Expiry::PAST.0);
        self.account.quota_bytes.store(0, Relaxed);
        (self.state.evictions, self.state.evicted_age_seconds) = (0, 0);
    }
}
