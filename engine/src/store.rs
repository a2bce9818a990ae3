//! Opening a store, and looking at it as a whole.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::allowance::Allowance;
use crate::budget::Budget;
use crate::clock::Clock;
use crate::config::Config;
use crate::device::{Access, Health};
use crate::doorbell::Doorbell;
use crate::drive::Drive;
use crate::error::{Doing, Error, Result};
use crate::format::record::VALUE_BYTES_MAX;
use crate::format::root::State;
use crate::hash::Hasher;
use crate::host::{Host, System};
use crate::hot::HotCache;
use crate::index::Footprint;
use crate::io::Scheduler;
use crate::muster::{Mounted, Muster};
use crate::recovery::Recovery;
use crate::roll_call::Roll;
use crate::shared::{CoreState, Shared};
use crate::sizes::Sizes;
use crate::stats::{Latencies, Stats};
use crate::tenant::{CatalogFile, Tenants};
use crate::worker::Core;
use crate::writer::HEARTBEAT_US;

/// An open store. All work on it is done by its cores; this is for watching them.
#[derive(Clone)]
pub struct Store(pub(crate) Arc<Shared>);

/// How far a store has come since it was opened.
#[derive(Debug)]
pub enum Status {
    /// The cores are rebuilding the index.
    Recovering {
        /// From 0 to 100.
        percent: u8,
    },
    /// It serves.
    Ready,
    /// Recovery has failed, or every drive has. Its cores should be closed, and one of them gives the cause.
    Failed,
}

impl Store {
    /// Opens the devices, and formats them if all are blank. The store recovers once each of the
    /// returned cores has been started on a thread of its own.
    pub fn open(config: &Config) -> Result<(Self, Vec<Core>)> {
        config.check_write_budget()?;
        Self::open_on(config, &System)
    }

    /// Makes the devices an empty store. Unless `force` is set, they must be blank.
    pub fn format(config: &Config, force: bool) -> Result<()> {
        if force {
            return Muster::unexamined(config, &System)?.format_vacant(false);
        }
        let mut muster = Muster::new(config, &System, Access::Write)?;
        muster.unusable.pop().map_or(Ok(()), Err)?;
        if let Some(Mounted { spec, .. }) = muster.mounted.first() {
            return Err(Error::Invalid(format!(
                "{spec} already holds a windrow store; add --force to erase it"
            )));
        }
        muster.check_blank()?;
        muster.format_vacant(false)
    }

    pub(crate) fn open_on(config: &Config, host: &dyn Host) -> Result<(Self, Vec<Core>)> {
        Self::start(config, Roll::call(config, host)?, host)
    }

    pub(crate) fn start(config: &Config, roll: Roll, host: &dyn Host) -> Result<(Self, Vec<Core>)> {
        let roots = || roll.drives.iter().map(|drive| &drive.file.root);
        let geometries: Vec<_> = roots().map(|root| root.geometry).collect();
        let (catalog, catalog_files) = CatalogFile::gather(config, &roll.drives, host)?;
        let has_tenants = config.tenants || !catalog.entries.is_empty();
        if has_tenants && !config.tenants && !config.is_tool {
            return Err(Error::Invalid("this store has tenants; serve it with --tenants, or erase it with `windrow format --force`".to_owned()));
        }
        let partitions = geometries.iter().map(|drive| drive.partitions as usize).sum();
        let overhead_bytes =
            roll.drives.iter().map(|drive| drive.device.info().overhead_bytes).sum::<usize>()
                + if has_tenants { Tenants::memory_bytes(partitions) } else { 0 };
        let budget = Budget::new(config, &geometries, overhead_bytes)?;
        let bells = (0..config.cores).map(|_| Doorbell::new().map(Arc::new));
        let bells: Vec<_> = bells
            .collect::<std::io::Result<_>>()
            .doing(|| "make an event descriptor".to_owned())?;

        // After a crash the clock may have run a heartbeat past the root, and items expired by it.
        let unrecorded_ms = |state| if state == State::Stopped { 0 } else { HEARTBEAT_US / 900 };
        let now = host.now();
        let resumed =
            roots().map(|root| root.written_at.resumed_ms(unrecorded_ms(root.state), now));
        let clock = Arc::new(Clock::new(resumed.max().unwrap_or(0), now));
        let first = &roll.drives[0].file.root;
        let hasher = Hasher::new(&first.secret, config.tag_mask);
        let holder = |share| roots().position(|root| root.salt == first.membership.holder(share));
        let holders =
            std::array::from_fn(|share| holder(share).expect("holders are present") as u8);

        let ids = Arc::new(roll.ids);
        let (mut drives, footprint) = (Vec::new(), Footprint::default());
        let flash_bytes: u128 = geometries.iter().map(|drive| u128::from(drive.size_bytes)).sum();
        for (number, drive) in roll.drives.iter().enumerate() {
            let bell = Arc::clone(&bells[Shared::writer_of(number, config.cores)]);
            let first = drives.iter().map(|drive: &Drive| drive.partitions.len()).sum();
            let index = (first, budget.index_buckets[number], &footprint);
            let share = |all: u64| {
                u128::from(all) * u128::from(geometries[number].size_bytes) / flash_bytes
            };
            let allowance = Allowance::new(config.write_budget_bytes.map(|all| share(all) as u64));
            drives.push(Drive::new(
                drive,
                config,
                index,
                allowance,
                bell,
                Arc::clone(&ids),
                Arc::clone(&clock),
            )?);
        }
        let tenants = has_tenants.then(|| {
            let indexes = drives.iter().flat_map(|drive| &drive.partitions).map(|one| &one.index);
            let capacity = indexes.map(|index| index.capacity() as u64).sum();
            Arc::new(Tenants::new(
                catalog,
                partitions,
                flash_bytes as u64,
                capacity,
                !config.is_tool,
            ))
        });
        drives.iter_mut().for_each(|drive| drive.tenants.clone_from(&tenants));
        let files = roll.drives.into_iter().map(|drive| drive.file).collect();
        let shared = Arc::new(Shared {
            config: config.clone(),
            hasher,
            holders,
            ids,
            clock,
            recovery: Recovery::new(files, &drives, budget.recovery_bytes),
            drives: drives.into(),
            drives_missing: roll.missing,
            tenants,
            catalog_files,
            footprint,
            hot: HotCache::new(budget.hot_bytes_max, budget.shared_bytes)
                .doing(|| "allocate the hot cache (lower the memory limit)".to_owned())?,
            cores: bells.into_iter().map(CoreState::new).collect(),
            spare_bytes: budget.spare_bytes,
            fixed_bytes: budget.fixed_bytes,
            cores_running: AtomicUsize::new(config.cores),
        });

        let core = |(number, state): (usize, &CoreState)| {
            let parts = shared.drives.iter().enumerate().map(|(drive_number, drive)| {
                let writes = Shared::writer_of(drive_number, config.cores) == number;
                let write_pool = writes.then_some(&drive.write_pool);
                Scheduler::new(
                    &*drive.device,
                    budget.core_pools,
                    write_pool,
                    &state.doorbell,
                    config.tolerance(),
                )
            });
            Ok(Core::new(Arc::clone(&shared), number, parts.collect::<Result<_>>()?))
        };
        let cores = shared.cores.iter().enumerate().map(core).collect::<Result<_>>()?;
        Ok((Self(shared), cores))
    }

    /// Whether the store serves yet.
    pub fn status(&self) -> Status {
        match self.0.drives.iter().all(Drive::has_failed) {
            true => Status::Failed,
            false => self.0.recovery.status(),
        }
    }

    /// The longest value that this store takes: a quarter of its smallest device at most.
    pub fn value_bytes_max(&self) -> u64 {
        self.0
            .drives
            .iter()
            .map(|drive| drive.geometry.size_bytes / 4)
            .fold(VALUE_BYTES_MAX, u64::min)
    }

    /// How much of the memory limit is the caller's once the store is ready.
    pub fn spare_bytes(&self) -> usize {
        self.0.spare_bytes
    }

    /// The sizes of the items in the index, where expired ones stay until they are met.
    pub fn sizes(&self) -> Sizes {
        let mut sizes = Sizes::default();
        let drives = self.0.drives.iter().filter(|drive| !drive.has_failed());
        for partition in drives.flat_map(|drive| &drive.partitions) {
            sizes.merge(&partition.lock().ledger.sizes);
        }
        sizes
    }

    /// The store's figures as they are now.
    pub fn stats(&self) -> Stats {
        let mut stats = Stats {
            backend: self.0.drives[0].device.info().backend,
            devices: self.0.drives.len() as u64,
            missing_devices: self.0.drives_missing as u64,
            index_bytes: self.0.footprint.bytes() as u64,
            buffer_bytes: self.0.fixed_bytes as u64,
            hot_cache_bytes: self.0.hot.resident_bytes() as u64,
            ..Stats::default()
        };
        for drive in &self.0.drives {
            stats.device_bytes += drive.geometry.size_bytes;
            stats.log_bytes += drive.log_bytes();
            stats.free_bytes += drive.space.free() as u64 * u64::from(drive.geometry.segment_bytes);
            let free = drive.space.free() as u64;
            stats.free_segments += free;
            stats.used_segments += (drive.geometry.segments() as u64 - 1).saturating_sub(free);
            stats.failed_devices += u64::from(drive.has_failed());
            stats.disconnected_devices += u64::from(drive.service.is_disconnected());
            for partition in &drive.partitions {
                stats.index_capacity += partition.index.capacity() as u64;

                if !drive.has_failed() {
                    let (books, now) = (partition.lock(), self.0.clock.seconds());
                    let (live, oldest) =
                        (books.ledger.live(now), books.log.member(books.log.tail()));
                    let age = oldest.map_or(0, |oldest| now.saturating_sub(oldest.opened_at));
                    stats.oldest_seconds = stats.oldest_seconds.max(age.into());
                    stats.items += live.items;
                    stats.live_bytes += live.bytes;
                }
            }
        }
        self.0.cores.iter().for_each(|core| core.counters.add_to(&mut stats));
        if let Some(tenants) = &self.0.tenants {
            (stats.items, stats.live_bytes) = tenants.total();
            stats.quota_evictions = tenants.evictions.load(Ordering::Relaxed);
            stats.evictions += stats.quota_evictions;
        }
        stats
    }

    /// Asks each drive that can tell, and gives its name too. This blocks.
    pub fn health(&self) -> Vec<(String, Health)> {
        let drives = self.0.drives.iter();
        drives.filter_map(|drive| Some((drive.name().to_owned(), drive.device.health()?))).collect()
    }

    /// How long each core's reads for clients have taken.
    pub fn read_latencies(&self) -> impl Iterator<Item = &Latencies> + Clone {
        self.0.cores.iter().map(|core| &core.counters.read_latency)
    }
}
