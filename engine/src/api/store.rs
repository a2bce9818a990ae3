//! Opening a store, and looking at it as a whole.

use std::sync::Arc;

use super::memory::Memory;
use super::worker::UnstartedWorker;

use crate::background::Background;
use crate::base::config::Config;
use crate::base::error::Result;
use crate::base::evictions::EvictionListener;
use crate::base::stats::{Latencies, Stats};
use crate::device::Health;
use crate::device::host::{Host, System};
use crate::format::Geometry;
use crate::format::record::VALUE_BYTES_MAX;
use crate::open::assemble::Assembled;
use crate::open::assemble::assemble;
use crate::open::quorum::Quorum;
use crate::ops::tenants::TenantAdmin;
use crate::state::drive::Drive;
use crate::state::sizes::Sizes;
use crate::state::store::StoreState;

/// An open store. Its workers do all the work on it; this is for watching it, from any thread.
#[derive(Clone)]
pub struct Store {
    state: Arc<StoreState>,
    background: Arc<Background>,
    pub(super) memory: Arc<Memory>,
}

/// How far a store has come since it was opened.
#[derive(Debug)]
pub enum Status {
    /// The workers are rebuilding the index.
    Recovering {
        /// From 0 to 100.
        percent: u8,
    },
    /// The store is serving.
    Ready,
    /// Recovery has failed, or every drive has. Close the workers, and one of them gives the cause.
    Failed,
}

impl Store {
    /// Opens the devices, and formats them if all are blank. There is a worker for each of
    /// [`Config::cores`]. The store recovers once each has been started on a thread of its own.
    pub fn open(config: &Config) -> Result<(Self, Vec<UnstartedWorker>)> {
        config.check_write_budget()?;
        Self::open_on(config, &System)
    }

    pub(crate) fn open_on(
        config: &Config,
        host: &dyn Host,
    ) -> Result<(Self, Vec<UnstartedWorker>)> {
        Self::with_quorum(config, Quorum::gather(config, host)?, host)
    }

    pub(crate) fn with_quorum(
        config: &Config,
        quorum: Quorum,
        host: &dyn Host,
    ) -> Result<(Self, Vec<UnstartedWorker>)> {
        Ok(Self::of(assemble(config, quorum, None, host)?))
    }

    pub(super) fn of(assembled: Assembled) -> (Self, Vec<UnstartedWorker>) {
        let Assembled { queues, state, background, plan } = assembled;
        let store = Self {
            state: Arc::new(state),
            background: Arc::new(background),
            memory: Arc::new(Memory::new(plan)),
        };
        let worker = |(number, queues)| UnstartedWorker::new(store.clone(), number, queues);
        let workers = queues.into_iter().enumerate().map(worker).collect();
        (store, workers)
    }

    pub(crate) fn state(&self) -> &Arc<StoreState> {
        &self.state
    }

    pub(crate) fn background(&self) -> &Arc<Background> {
        &self.background
    }

    /// Whether the store serves.
    pub fn status(&self) -> Status {
        let recovery = self.background.recovery();
        if self.state.drives().iter().all(Drive::has_failed) {
            Status::Failed
        } else if self.state.is_ready() {
            Status::Ready
        } else if recovery.has_failed(&self.state) {
            Status::Failed
        } else {
            Status::Recovering { percent: recovery.percent() }
        }
    }

    /// The longest value that this store takes: a quarter of its smallest device at most.
    pub fn value_bytes_max(&self) -> u64 {
        value_bytes_max(self.state.drives().iter().map(Drive::geometry))
    }

    /// Whether it was opened with [`Config::key`].
    pub fn is_encrypted(&self) -> bool {
        self.state.keyring().is_some()
    }

    /// The way to manage its tenants, if it was opened with [`Config::tenants`].
    pub fn tenants(&self) -> Option<TenantAdmin<'_>> {
        TenantAdmin::new(&self.state)
    }

    /// A histogram of the log space that items take: the largest size of each step that has any,
    /// and their count, from small to large. Expired items count until a lookup or reclaim finds
    /// them.
    pub fn item_sizes(&self) -> Vec<(u64, u64)> {
        let mut sizes = Sizes::default();
        let drives = self.state.drives().iter().filter(|drive| !drive.has_failed());
        for partition in drives.flat_map(Drive::partitions) {
            sizes.merge(partition.lock().live_data().sizes());
        }
        sizes.counts().collect()
    }

    /// The store's figures as they are now. This takes no lock.
    pub fn stats(&self) -> Stats {
        let state = &self.state;
        let mut stats = Stats {
            backend: state.drives()[0].device().info().backend,
            devices: state.drives().len() as u64,
            missing_devices: state.missing_drives() as u64,
            index_bytes: state.index_bytes() as u64,
            buffer_bytes: self.memory.first_plan.fixed_bytes as u64,
            hot_cache_bytes: state.hot_cache().resident_bytes() as u64,
            eviction_ages: state.eviction_ages().read(),
            ..Stats::default()
        };
        state
            .drives()
            .iter()
            .for_each(|drive| add_drive(drive, state.clock().seconds(), &mut stats));
        state.cores().all_counters().for_each(|counters| counters.add_to(&mut stats));
        if let Some(tenants) = state.tenants() {
            (stats.items, stats.live_bytes) = tenants.total();
            stats.quota_evictions = tenants.evictions();
            stats.evictions += stats.quota_evictions;
        }
        stats
    }

    /// The second that the store's clock is at. Expiries count on this clock.
    pub fn seconds(&self) -> u32 {
        self.state.clock().seconds()
    }

    /// Has reclaim tell `listener` what it evicts. A store has one listener, so a later call does
    /// nothing.
    pub fn listen_to_evictions(&self, listener: Arc<dyn EvictionListener>) {
        self.state.eviction_listener().get_or_init(|| listener);
    }

    /// The name and the health log of each drive that has one. This blocks.
    pub fn health(&self) -> Vec<(String, Health)> {
        let drives = self.state.drives().iter();
        drives
            .filter_map(|drive| Some((drive.name().to_owned(), drive.device().health()?)))
            .collect()
    }

    /// How long each worker's reads for clients have taken.
    pub fn read_latencies(&self) -> impl Iterator<Item = &Latencies> + Clone {
        self.state.cores().all_counters().map(|counters| &counters.read_latency)
    }

    /// How long each worker's flushes of a device have taken.
    pub fn flush_latencies(&self) -> impl Iterator<Item = &Latencies> + Clone {
        self.state.cores().all_counters().map(|counters| &counters.flush_latency)
    }
}

pub(super) fn value_bytes_max<'a>(drives: impl Iterator<Item = &'a Geometry>) -> u64 {
    drives.map(|drive| drive.size_bytes / 4).fold(VALUE_BYTES_MAX, u64::min)
}

fn add_drive(drive: &Drive, now: u32, stats: &mut Stats) {
    let (geometry, free) = (drive.geometry(), drive.allocator().free() as u64);
    stats.device_bytes += geometry.size_bytes;
    stats.log_bytes += drive.log_bytes();
    stats.evicting_bytes += drive.evicting_bytes();
    stats.free_bytes += free * u64::from(geometry.segment_bytes);
    stats.free_segments += free;
    stats.used_segments += (geometry.segments() as u64 - 1).saturating_sub(free);
    stats.failed_devices += u64::from(drive.has_failed());
    stats.disconnected_devices += u64::from(drive.service().is_disconnected());
    for partition in drive.partitions() {
        stats.index_capacity += partition.index().capacity() as u64;
        if !drive.has_failed() {
            let (live, oldest) = (partition.gauges().live(), partition.gauges().oldest_opened_at());
            let age = oldest.map_or(0, |opened_at| now.saturating_sub(opened_at));
            stats.oldest_seconds = stats.oldest_seconds.max(age.into());
            let reserved = partition.gauges().reserved();
            stats.items += live.items.saturating_sub(reserved.items);
            stats.live_bytes += live.bytes.saturating_sub(reserved.bytes);
        }
    }
}
