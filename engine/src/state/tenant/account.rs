//! What the store knows of one tenant's items.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use parking_lot::{Mutex, MutexGuard};

use super::Tenants;
use super::age_groups::{AgeGroups, GROUPS_MAX, Load};
use crate::base::clock::Expiry;
use crate::format::Position;
use crate::format::watermark::Watermark;
use crate::state::live_data::Charge;

/// How much of its quota a tenant uses. Items that have expired count until a lookup or reclaim
/// finds them.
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
}

/// One tenant's floors and usage. Partitions are numbered across all drives.
pub(super) struct Account {
    /// Rises when the tenant is deleted.
    incarnation: AtomicU32,
    /// By partition: the packed log position before which the tenant's records are gone. Floors
    /// change only under the lock, as does `clear_at`.
    floors: Box<[AtomicU64]>,
    clear_at: AtomicU32,
    /// A bit for each drive whose logs may lack a watermark for these floors.
    pub(super) unmarked_drives: AtomicU32,
    state: Mutex<AccountState>,
}

pub(super) struct AccountState {
    pub groups: AgeGroups,
    /// By partition: the highest floor that its log has a watermark for.
    pub marked: Box<[u64]>,
    quota_bytes: u64,
    /// The total size of the tenant's uploads in progress.
    uploading_bytes: u64,
    evictions: u64,
}

impl Account {
    pub(super) fn new(partitions: usize) -> Self {
        let (groups, marked) = (AgeGroups::new(partitions), vec![0; partitions].into());
        Self {
            incarnation: AtomicU32::new(1),
            floors: (0..partitions).map(|_| AtomicU64::new(0)).collect(),
            clear_at: AtomicU32::new(Expiry::NEVER.0),
            unmarked_drives: AtomicU32::new(0),
            state: Mutex::new(AccountState {
                groups,
                marked,
                quota_bytes: 0,
                uploading_bytes: 0,
                evictions: 0,
            }),
        }
    }

    pub(super) fn memory_bytes(partitions: usize) -> usize {
        size_of::<Self>() + (GROUPS_MAX + 2) * (partitions * size_of::<u64>() + 80)
    }

    /// Whether the tenant's record at this place is gone.
    pub fn hides(&self, partition: usize, at: Position) -> bool {
        at.pack() < self.floor(partition)
    }

    pub(super) fn floor(&self, partition: usize) -> u64 {
        self.floors[partition].load(Acquire)
    }

    pub(super) fn incarnation(&self) -> u32 {
        self.incarnation.load(Acquire)
    }

    pub(super) fn clear_at(&self) -> Expiry {
        Expiry(self.clear_at.load(Acquire))
    }

    pub(super) fn raise_floor(&self, partition: usize, floor: u64) {
        self.floors[partition].fetch_max(floor, Release);
    }

    fn raise_floors(&self, floors: &[u64]) {
        floors
            .iter()
            .enumerate()
            .for_each(|(partition, &floor)| self.raise_floor(partition, floor));
        self.unmarked_drives.store(u32::MAX, Release);
    }
}

/// A locked account.
pub(crate) struct AccountGuard<'a> {
    tenants: &'a Tenants,
    pub(super) account: &'a Account,
    pub(super) state: MutexGuard<'a, AccountState>,
}

impl<'a> AccountGuard<'a> {
    pub(super) fn new(tenants: &'a Tenants, account: &'a Account) -> Self {
        Self { tenants, account, state: account.state.lock() }
    }

    pub fn usage(&self) -> Usage {
        let AccountState { groups, quota_bytes, evictions, .. } = &*self.state;
        let Load { items, bytes, weight } = groups.total;
        Usage {
            items,
            bytes,
            charged_bytes: weight,
            quota_bytes: *quota_bytes,
            evictions: *evictions,
        }
    }

    /// Whether the quota could hold this item, if it held nothing else.
    pub fn could_hold(&self, charge: Charge) -> bool {
        self.tenants.weight_of(charge) <= self.state.quota_bytes
    }

    /// Caps an expiry at the time of a pending clearing. Items written meanwhile then expire with
    /// the clearing, so nothing need be written when it comes due.
    pub fn cap(&self, expiry: Expiry) -> Expiry {
        match (expiry, self.account.clear_at()) {
            (Expiry::NEVER, only) | (only, Expiry::NEVER) => only,
            (own, clearing) => Expiry(own.0.min(clearing.0)),
        }
    }

    /// Whether a watermark in the log says that the record at this place is gone.
    pub fn has_marked(&self, partition: usize, at: Position) -> bool {
        at.pack() < self.state.marked[partition]
    }

    /// The watermark to append to a partition's log: for `clearing` if one is given, or else for a
    /// floor that has no watermark yet.
    pub fn watermark(&self, partition: usize, clearing: Option<Expiry>) -> Option<Watermark> {
        let (floor, clear_at) = (self.account.floor(partition), self.account.clear_at());
        match clearing {
            None if floor <= self.state.marked[partition] => None,
            Some(at) if at == clear_at => Some(Watermark {
                floor: self.state.groups.end_in(partition),
                from: at,
                is_clearing: true,
            }),
            // A clearing that gets here has been carried out, or replaced by a later one that
            // writes its own watermarks.
            _ => {
                let is_clearing = clearing.is_some() && clear_at == Expiry::NEVER;
                Some(Watermark { floor, from: Expiry::PAST, is_clearing })
            }
        }
    }

    pub fn note_appended(&mut self, partition: usize, watermark: Watermark) {
        if watermark.from == Expiry::PAST {
            self.state.marked[partition] = watermark.floor;
        }
    }

    /// Evicts the oldest items until a new one fits. `uploaded_bytes` of it came as an upload.
    pub fn make_room_for(&mut self, charge: Charge, uploaded_bytes: u64) {
        if self.tenants.enforces {
            self.make_room(self.tenants.weight_of(charge), uploaded_bytes);
        }
    }

    pub fn add(&mut self, partition: usize, at: Position, charge: Charge) {
        let (load, state) = (self.load_of(charge), &mut *self.state);
        state.groups.add(partition, at, load, state.quota_bytes);
    }

    pub fn remove(&mut self, partition: usize, at: Position, charge: Charge) {
        if !self.account.hides(partition, at) {
            let load = self.load_of(charge);
            self.state.groups.remove(partition, at, load);
        }
    }

    /// Reserves quota for an upload. Returns false if other uploads leave too little of the quota.
    pub fn begin_upload(&mut self, bytes: u64) -> bool {
        let fits = self.state.uploading_bytes + bytes <= self.state.quota_bytes;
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

    pub(super) fn load_of(&self, charge: Charge) -> Load {
        let totals = charge.totals();
        Load { items: totals.items, bytes: totals.bytes, weight: self.tenants.weight_of(charge) }
    }

    pub(super) fn set_quota(&mut self, quota_bytes: u64) {
        self.state.quota_bytes = quota_bytes;
        self.make_room(0, 0);
    }

    pub(super) fn make_room(&mut self, bytes: u64, uploaded_bytes: u64) {
        let state = &mut *self.state;
        let others_bytes = state.uploading_bytes.saturating_sub(uploaded_bytes);
        let set_aside_bytes = if self.tenants.uploads_need_room() { others_bytes } else { 0 };
        let room_bytes = state.quota_bytes.saturating_sub(set_aside_bytes + bytes);
        while state.groups.total.weight > room_bytes {
            let items = state.groups.drop_oldest(|ends| self.account.raise_floors(ends));
            // A deleted tenant's items do not count as evictions.
            if state.quota_bytes > 0 {
                state.evictions += items;
                self.tenants.count_evictions(items);
            }
        }
    }

    /// Clears all the tenant's items at `at`, replacing any pending clearing.
    pub fn clear(&mut self, at: Expiry, now: u32) {
        self.set_clear_at(at);
        self.clear_if_due(now);
    }

    pub(super) fn set_clear_at(&mut self, at: Expiry) {
        self.account.clear_at.store(at.0, Release);
    }

    pub(super) fn clear_if_due(&mut self, now: u32) {
        if self.account.clear_at().has_passed(now) {
            self.state.groups.drop_all(|ends| self.account.raise_floors(ends));
            self.set_clear_at(Expiry::NEVER);
        }
    }

    /// Deletes the tenant's items, and invalidates its [`KeySpace`](crate::base::ids::KeySpace).
    pub fn close(&mut self) {
        self.account.incarnation.fetch_add(1, Relaxed);
        self.clear(Expiry::PAST, u32::MAX);
        (self.state.quota_bytes, self.state.evictions) = (0, 0);
    }
}
