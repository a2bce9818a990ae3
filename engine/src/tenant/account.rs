//! What the store knows of one tenant's items.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use parking_lot::{Mutex, MutexGuard};

use super::Tenants;
use super::eras::{ERAS_MAX, Eras, Load};
use crate::clock::Expiry;
use crate::format::Position;
use crate::ledger::Charge;

/// How much of its quota a tenant uses. Items that have expired count until they are met.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Its items.
    pub items: u64,
    /// What they take of the log.
    pub bytes: u64,
    /// The same, where no item counts as less than its share of the index.
    pub charged_bytes: u64,
    /// The most that may be charged now.
    pub quota_bytes: u64,
    /// Items that have made way for its newer ones since the store was opened.
    pub evictions: u64,
}

/// Partitions are numbered across all drives.
pub(crate) struct Account {
    /// Rises when the tenant is deleted.
    life: AtomicU32,
    /// By partition. They change under the lock, as does `clear_at`.
    floors: Box<[AtomicU64]>,
    clear_at: AtomicU32,
    /// A bit for each drive whose logs may lack a watermark for these floors.
    pub(super) unmarked_drives: AtomicU32,
    books: Mutex<Books>,
}

pub(super) struct Books {
    pub eras: Eras,
    /// By partition: the highest floor that its log has a watermark for.
    pub marked: Box<[u64]>,
    quota_bytes: u64,
    /// Large values that are on their way in.
    uploading_bytes: u64,
    evictions: u64,
}

impl Account {
    pub(super) fn new(partitions: usize) -> Self {
        let (eras, marked) = (Eras::new(partitions), vec![0; partitions].into());
        Self {
            life: AtomicU32::new(1),
            floors: (0..partitions).map(|_| AtomicU64::new(0)).collect(),
            clear_at: AtomicU32::new(Expiry::NEVER.0),
            unmarked_drives: AtomicU32::new(0),
            books: Mutex::new(Books {
                eras,
                marked,
                quota_bytes: 0,
                uploading_bytes: 0,
                evictions: 0,
            }),
        }
    }

    pub(super) fn memory_bytes(partitions: usize) -> usize {
        size_of::<Self>() + (ERAS_MAX + 2) * (partitions * size_of::<u64>() + 80)
    }

    /// Whether the tenant's record at this place is gone.
    pub fn hides(&self, partition: usize, at: Position) -> bool {
        at.pack() < self.floor(partition)
    }

    pub(super) fn floor(&self, partition: usize) -> u64 {
        self.floors[partition].load(Acquire)
    }

    pub(super) fn life(&self) -> u32 {
        self.life.load(Acquire)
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

/// An account, locked.
pub(crate) struct Tab<'a> {
    tenants: &'a Tenants,
    pub account: &'a Account,
    pub(super) books: MutexGuard<'a, Books>,
}

impl<'a> Tab<'a> {
    pub(super) fn new(tenants: &'a Tenants, account: &'a Account) -> Self {
        Self { tenants, account, books: account.books.lock() }
    }

    pub fn usage(&self) -> Usage {
        let Books { eras, quota_bytes, evictions, .. } = &*self.books;
        let Load { items, bytes, weight } = eras.total;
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
        self.tenants.weight_of(charge) <= self.books.quota_bytes
    }

    /// What is written while a clearing is pending expires with it, so that nothing need be
    /// written when it comes due.
    pub fn cap(&self, expiry: Expiry) -> Expiry {
        match (expiry, self.account.clear_at()) {
            (Expiry::NEVER, only) | (only, Expiry::NEVER) => only,
            (own, clearing) => Expiry(own.0.min(clearing.0)),
        }
    }

    /// Whether a watermark in the log says that the record at this place is gone.
    pub fn has_marked(&self, partition: usize, at: Position) -> bool {
        at.pack() < self.books.marked[partition]
    }

    /// Evicts the oldest items until a new one fits. `uploaded_bytes` of it came as an upload.
    pub fn make_room_for(&mut self, charge: Charge, uploaded_bytes: u64) {
        if self.tenants.enforces {
            self.make_room(self.tenants.weight_of(charge), uploaded_bytes);
        }
    }

    pub fn add(&mut self, partition: usize, at: Position, charge: Charge) {
        let (load, books) = (self.load_of(charge), &mut *self.books);
        books.eras.add(partition, at, load, books.quota_bytes);
    }

    pub fn remove(&mut self, partition: usize, at: Position, charge: Charge) {
        if !self.account.hides(partition, at) {
            let load = self.load_of(charge);
            self.books.eras.remove(partition, at, load);
        }
    }

    /// Sets room aside for a large value, unless the quota is taken up by such values.
    pub fn begin_upload(&mut self, bytes: u64) -> bool {
        let fits = self.books.uploading_bytes + bytes <= self.books.quota_bytes;
        if fits {
            self.books.uploading_bytes += bytes;
            self.tenants.uploading_bytes.fetch_add(bytes, Relaxed);
            self.make_room(0, 0);
        }
        fits
    }

    pub fn end_upload(&mut self, bytes: u64) {
        self.books.uploading_bytes -= bytes;
        self.tenants.uploading_bytes.fetch_sub(bytes, Relaxed);
    }

    pub(super) fn load_of(&self, charge: Charge) -> Load {
        let tally = charge.tally();
        Load { items: tally.items, bytes: tally.bytes, weight: self.tenants.weight_of(charge) }
    }

    pub(super) fn set_quota(&mut self, quota_bytes: u64) {
        self.books.quota_bytes = quota_bytes;
        self.make_room(0, 0);
    }

    pub(super) fn make_room(&mut self, bytes: u64, uploaded_bytes: u64) {
        let books = &mut *self.books;
        let others_bytes = books.uploading_bytes.saturating_sub(uploaded_bytes);
        let set_aside_bytes = if self.tenants.uploads_need_room() { others_bytes } else { 0 };
        let room_bytes = books.quota_bytes.saturating_sub(set_aside_bytes + bytes);
        while books.eras.total.weight > room_bytes {
            let items = books.eras.drop_oldest(|ends| self.account.raise_floors(ends));
            // Those of a deleted tenant were not evicted.
            if books.quota_bytes > 0 {
                books.evictions += items;
                self.tenants.count_evictions(items);
            }
        }
    }

    /// Ends all items at `at`, in place of any clearing that is pending.
    pub(super) fn clear(&mut self, at: Expiry, now: u32) {
        self.set_clear_at(at);
        self.clear_if_due(now);
    }

    pub(super) fn set_clear_at(&mut self, at: Expiry) {
        self.account.clear_at.store(at.0, Release);
    }

    pub(super) fn clear_if_due(&mut self, now: u32) {
        if self.account.clear_at().has_passed(now) {
            self.books.eras.drop_all(|ends| self.account.raise_floors(ends));
            self.set_clear_at(Expiry::NEVER);
        }
    }

    /// Ends the tenant's items, and all use of the handles to it.
    pub(super) fn close(&mut self) {
        self.account.life.fetch_add(1, Relaxed);
        self.clear(Expiry::PAST, u32::MAX);
        (self.books.quota_bytes, self.books.evictions) = (0, 0);
    }
}
