//! Opening a store, and looking at it as a whole.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use crate::budget::{Budget, dma_bytes_max};
use crate::clock::{Clock, Now};
use crate::config::Config;
use crate::device::{self, Device, OpenOptions};
use crate::doorbell::Doorbell;
use crate::drive::Drive;
use crate::error::{Doing, Error, Result};
use crate::format::record::VALUE_BYTES_MAX;
use crate::format::root::State;
use crate::hash::Hasher;
use crate::ids::Ids;
use crate::index::BUCKET_BYTES;
use crate::io::IoParts;
use crate::provision::{Entropy, Provisioner};
use crate::recovery::Recovery;
use crate::root_file::RootFile;
use crate::shared::{CoreState, Shared};
use crate::stats::Stats;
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
    /// It will never serve. Its cores should be closed, and one of them gives the cause.
    Failed,
}

impl Store {
    /// Opens the devices, and formats those that are blank. The store recovers once each of the
    /// returned cores has been started on a thread of its own.
    pub fn open(config: &Config) -> Result<(Self, Vec<Core>)> {
        Self::open_on(config, open_devices(config)?, Now::read(), &mut system_entropy)
    }

    /// Makes the devices an empty store. Unless `force` is set, they must be blank.
    pub fn format(config: &Config, force: bool) -> Result<()> {
        let devices = open_devices(config)?;
        let mut plans = Vec::new();
        for (device, spec) in devices.iter().zip(&config.devices) {
            let provisioner = Provisioner::new(&**device)?;
            if !force && provisioner.examine(spec.size_bytes)?.is_some() {
                let name = &device.info().name;
                return Err(Error::Invalid(format!(
                    "{name} already holds a windrow store; add --force to erase it"
                )));
            }
            plans
                .push((provisioner.plan(spec.size_bytes, config.default_file_bytes)?, provisioner));
        }
        for (geometry, provisioner) in plans {
            provisioner.format(geometry, Now::read(), &mut system_entropy)?;
        }
        Ok(())
    }

    pub(crate) fn open_on(
        config: &Config,
        devices: Vec<Arc<dyn Device>>,
        now: Now,
        entropy: Entropy<'_>,
    ) -> Result<(Self, Vec<Core>)> {
        let (files, budget) = provision(config, &devices, now, entropy)?;
        let bells = (0..config.cores).map(|_| Doorbell::new().map(Arc::new));
        let bells: Vec<_> = bells
            .collect::<std::io::Result<_>>()
            .doing(|| "make an event descriptor".to_owned())?;

        let first = &files[0].root;
        let ids = Arc::new(Ids::resume(first.id_ceiling, now));
        // After a crash the clock may have run a heartbeat past the root, and items expired by it.
        let unrecorded_ms = if first.state == State::Stopped { 0 } else { HEARTBEAT_US / 900 };
        let clock = Arc::new(Clock::resume(first.written_at, unrecorded_ms, now));
        let hasher = Hasher::new(&first.secret, config.tag_mask);

        let mut drives = Vec::new();
        for (number, (device, file)) in devices.into_iter().zip(&files).enumerate() {
            let bell = Arc::clone(&bells[Shared::writer_of(number, config.cores)]);
            let buckets = budget.index_buckets[number];
            drives.push(Drive::new(
                device,
                file,
                buckets,
                bell,
                Arc::clone(&ids),
                Arc::clone(&clock),
            )?);
        }
        let shared = Arc::new(Shared {
            config: config.clone(),
            hasher,
            ids,
            clock,
            recovery: Recovery::new(files, &drives, budget.spare_bytes),
            drives: drives.into(),
            cores: bells.into_iter().map(CoreState::new).collect(),
            spare_bytes: budget.spare_bytes,
            cores_running: AtomicUsize::new(config.cores),
        });

        let core = |(number, state): (usize, &CoreState)| {
            let parts = shared.drives.iter().enumerate().map(|(drive_number, drive)| {
                let writes = Shared::writer_of(drive_number, config.cores) == number;
                let write_pool = writes.then_some(&drive.write_pool);
                IoParts::new(&*drive.device, budget.core_pools, write_pool, &state.doorbell)
            });
            Ok(Core::new(Arc::clone(&shared), number, parts.collect::<Result<_>>()?))
        };
        let cores = shared.cores.iter().enumerate().map(core).collect::<Result<_>>()?;
        Ok((Self(shared), cores))
    }

    /// Whether the store serves yet.
    pub fn status(&self) -> Status {
        self.0.recovery.status()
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

    /// The store's figures as they are now.
    pub fn stats(&self) -> Stats {
        let mut stats =
            Stats { backend: self.0.drives[0].device.info().backend, ..Stats::default() };
        for drive in &self.0.drives {
            stats.device_bytes += drive.geometry.size_bytes;
            stats.free_bytes += drive.space.free() as u64 * u64::from(drive.geometry.segment_bytes);
            stats.failed_devices += u64::from(drive.has_failed());
            for partition in &drive.partitions {
                stats.index_capacity += partition.index.capacity() as u64;
                stats.index_bytes += (partition.index.buckets() * BUCKET_BYTES) as u64;
                if !drive.has_failed() {
                    let live = partition.lock().ledger.live(self.0.clock.seconds());
                    stats.items += live.items;
                    stats.live_bytes += live.bytes;
                }
            }
        }
        self.0.cores.iter().for_each(|core| core.counters.add_to(&mut stats));
        stats
    }
}

fn system_entropy(bytes: &mut [u8]) -> std::io::Result<()> {
    getrandom::fill(bytes).map_err(|cause| std::io::Error::other(cause.to_string()))
}

fn open_devices(config: &Config) -> Result<Vec<Arc<dyn Device>>> {
    if config.devices.len() != 1 {
        return Err(Error::Invalid("a store has exactly one device; name one".to_owned()));
    }
    if !(1..=Config::CORES_MAX).contains(&config.cores) {
        return Err(Error::Invalid(format!("a store has from 1 to {} cores", Config::CORES_MAX)));
    }
    let options = OpenOptions {
        backend: config.backend,
        dma_bytes: dma_bytes_max(config),
        queues: config.cores,
    };
    config.devices.iter().map(|spec| device::open(spec, options)).collect()
}

/// Finds or makes each device's root. Nothing is written until all is known to be in order.
fn provision(
    config: &Config,
    devices: &[Arc<dyn Device>],
    now: Now,
    entropy: Entropy<'_>,
) -> Result<(Vec<RootFile>, Budget)> {
    let mut found = Vec::new();
    let mut geometries = Vec::new();
    for (device, spec) in devices.iter().zip(&config.devices) {
        let provisioner = Provisioner::new(&**device)?;
        let file = provisioner.examine(spec.size_bytes)?;
        geometries.push(match &file {
            Some(file) => file.root.geometry,
            None => provisioner.plan(spec.size_bytes, config.default_file_bytes)?,
        });
        found.push((provisioner, file));
    }
    let overhead_bytes = devices.iter().map(|device| device.info().overhead_bytes).sum();
    let budget = Budget::new(config, &geometries, overhead_bytes)?;
    let files = found.into_iter().zip(geometries).map(|((provisioner, file), geometry)| {
        file.map_or_else(|| provisioner.format(geometry, now, entropy), Ok)
    });
    Ok((files.collect::<Result<_>>()?, budget))
}
