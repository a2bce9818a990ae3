//! The state of a store that all its cores share.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::cores::Cores;
use super::drive::{Drive, StoreWide};
use super::tenant::Tenants;
use super::upkeep::Upkeep;

use crate::base::clock::{Clock, Now};
use crate::base::config::Config;
use crate::base::evictions::{AgeCounters, EvictionListener};
use crate::base::hash::{Hasher, KeyHash};
use crate::cache::HotCache;
use crate::format::membership::SHARES;
use crate::index::IndexMemory;
use crate::log::keyring::Keyring;

/// How a key finds its drive.
pub(crate) struct Routing {
    pub hasher: Hasher,
    /// The number of the drive that holds each share of the keys.
    pub holders: [u8; SHARES],
    /// How many of the store's drives were not there at the start.
    pub missing_drives: usize,
}

pub(crate) struct StoreState {
    config: Config,
    routing: Routing,
    drives: Box<[Drive]>,
    clock: Arc<Clock>,
    tenants: Option<Arc<Tenants>>,
    keyring: Option<Arc<Keyring>>,
    hot_cache: HotCache,
    /// What the hot cache has lent to the caller.
    lent_bytes: AtomicUsize,
    index_memory: IndexMemory,
    cores: Cores,
    upkeep: Upkeep,
    /// Apart from what every request reads.
    eviction_ages: Box<AgeCounters>,
    eviction_listener: OnceLock<Arc<dyn EvictionListener>>,
    is_ready: AtomicBool,
    /// The second by which the counts of live data judge expiry. It changes only under `counting`.
    counted_at: AtomicU32,
    counting: Mutex<()>,
}

impl StoreState {
    pub fn new(
        config: Config,
        routing: Routing,
        drives: Box<[Drive]>,
        StoreWide { clock, tenants, keyring, .. }: StoreWide,
        hot_cache: HotCache,
        index_memory: IndexMemory,
        cores: Cores,
    ) -> Self {
        let is_ready = AtomicBool::new(false);
        Self {
            config,
            routing,
            drives,
            clock,
            tenants,
            keyring,
            hot_cache,
            lent_bytes: AtomicUsize::new(0),
            index_memory,
            cores,
            upkeep: Upkeep::default(),
            eviction_ages: Box::default(),
            eviction_listener: OnceLock::new(),
            is_ready,
            counted_at: AtomicU32::new(0),
            counting: Mutex::default(),
        }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn hasher(&self) -> &Hasher {
        &self.routing.hasher
    }

    pub fn drives(&self) -> &[Drive] {
        &self.drives
    }

    /// The number of the drive that holds a key.
    #[inline]
    pub fn drive_of(&self, hash: KeyHash) -> usize {
        self.routing.holders[hash.share()].into()
    }

    pub fn missing_drives(&self) -> usize {
        self.routing.missing_drives
    }

    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    pub fn tenants(&self) -> Option<&Tenants> {
        self.tenants.as_deref()
    }

    /// None unless the store is encrypted.
    pub fn keyring(&self) -> Option<&Arc<Keyring>> {
        self.keyring.as_ref()
    }

    pub fn hot_cache(&self) -> &HotCache {
        &self.hot_cache
    }

    /// The RAM that all indexes have taken so far.
    pub fn index_bytes(&self) -> usize {
        self.index_memory.bytes()
    }

    pub fn index_memory(&self) -> &IndexMemory {
        &self.index_memory
    }

    pub fn upkeep(&self) -> &Upkeep {
        &self.upkeep
    }

    /// Tenants keep their own, as reclaim evicts nothing of theirs unless it lacks room.
    pub fn eviction_ages(&self) -> &AgeCounters {
        self.tenants().map_or(&self.eviction_ages, Tenants::eviction_ages)
    }

    pub fn eviction_listener(&self) -> &OnceLock<Arc<dyn EvictionListener>> {
        &self.eviction_listener
    }

    pub fn cores(&self) -> &Cores {
        &self.cores
    }

    /// Whether recovery is over.
    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Ordering::Acquire)
    }

    /// Lets the cores serve, once every drive has recovered.
    pub fn mark_ready(&self) {
        self.tenants.iter().for_each(|tenants| tenants.enforce_quotas());
        if self.keyring.as_ref().is_some_and(|keyring| keyring.is_rotating) {
            tracing::info!("the master key has been replaced, and the old one is no longer needed");
        }
        self.is_ready.store(true, Ordering::Release);
        self.cores.wake_all();
    }

    /// Moves the clock on, carries out the clearings that have come due, and gives the hot cache
    /// whatever memory the index has left.
    pub fn advance(&self, now: Now) {
        self.clock.advance(now, |second| {
            self.drives.iter().for_each(|drive| drive.clear_if_due(second));
            self.tenants.iter().for_each(|tenants| tenants.clear_if_due(second));
        });
        // One core does this, and the others go on serving.
        if !self.is_counted()
            && let Some(_alone) = self.counting.try_lock()
        {
            let second = self.clock.seconds();
            let partitions = self.drives.iter().flat_map(Drive::partitions);
            partitions.for_each(|partition| partition.lock().begin_second(second));
            self.tenants.iter().for_each(|tenants| tenants.advance(second));
            self.counted_at.store(second, Ordering::Release);
        }
        self.fit_hot_cache();
    }

    /// Whether the counts of live data have caught up with the clock.
    pub fn is_counted(&self) -> bool {
        self.counted_at.load(Ordering::Acquire) >= self.clock.seconds()
    }

    /// Changes a loan of `held_bytes` to as much of `wanted_bytes` as there is. Only half of what the
    /// index leaves is lent, so that it can go on growing until loans are paid back.
    pub fn resize_loan(&self, held_bytes: usize, wanted_bytes: usize) -> usize {
        let lendable_bytes = self.hot_cache.room_bytes(self.index_bytes()) / 2;
        let mut granted_bytes = 0;
        let _ = self.lent_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |lent_bytes| {
            let others_bytes = lent_bytes - held_bytes;
            granted_bytes = wanted_bytes.min(lendable_bytes.saturating_sub(others_bytes));
            Some(others_bytes + granted_bytes)
        });
        self.fit_hot_cache();
        granted_bytes
    }

    /// Gives the hot cache other sizes. This takes as long as releasing its RAM does.
    pub fn resize_hot_cache(&self, bytes_max: usize, shared_bytes: usize) {
        self.hot_cache.resize(bytes_max, shared_bytes, || self.taken_bytes());
    }

    fn fit_hot_cache(&self) {
        self.hot_cache.fit(self.taken_bytes());
    }

    /// What the hot cache must leave to others.
    fn taken_bytes(&self) -> usize {
        self.index_bytes() + self.lent_bytes.load(Ordering::Relaxed)
    }
}
