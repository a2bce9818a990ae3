//! Builds a store's state in RAM, and each core's queues, for drives that may serve.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::catalog::newest_catalog;
use super::discovery::StoreDevice;
use super::inheritance::{Inherited, Snapshot};
use super::memory_plan::{MemoryPlan, write_pool_bytes};
use super::provision::Provisioner;
use super::quorum::Quorum;
use super::unlock::unlock;
use crate::background::Background;
use crate::background::recovery::{Recorded, Recovery, Stored};
use crate::base::clock::{Clock, Now};
use crate::base::config::Config;
use crate::base::error::Error;
use crate::base::error::{Doing, Result};
use crate::base::hash::Hasher;
use crate::base::ids::TenantId;
use crate::base::limits::TENANTS_MAX;
use crate::base::memory_file::MemoryFile;
use crate::cache::HotCache;
use crate::device::Pool;
use crate::device::host::Host;
use crate::device::io::{Scheduler, Tolerance};
use crate::format::Geometry;
use crate::format::cipher::Cipher;
use crate::format::journal::TenantFloor;
use crate::format::secret::HashSecret;
use crate::format::superblock::{State, Superblock};
use crate::index::{Index, IndexMemory};
use crate::log::ownership::HEARTBEAT_US;
use crate::log::write_budget::WriteBudget;
use crate::state::cores::Cores;
use crate::state::drive::{Allowance, Drive, StoreWide};
use crate::state::store::{Routing, StoreState};
use crate::state::tenant::{Capacity, SavedTenants, Tenants};

/// A store that has yet to recover.
pub(crate) struct Assembled {
    /// By core, and then by drive. Declared first, so that they are dropped before the devices.
    pub queues: Vec<Vec<Scheduler>>,
    pub state: StoreState,
    pub background: Background,
    pub plan: MemoryPlan,
}

pub(crate) fn assemble(
    config: &Config,
    quorum: Quorum,
    inherited: Option<Inherited>,
    host: &dyn Host,
) -> Result<Assembled> {
    let Quorum { drives: devices, missing, ids } = quorum;
    let superblocks: Vec<_> = devices.iter().map(|drive| &drive.file.superblock).collect();
    let geometries: Vec<_> = superblocks.iter().map(|superblock| superblock.geometry).collect();
    let (hash_secret, keyring) = unlock(config, devices.iter().map(StoreDevice::secret))?;
    let (catalog, catalog_files) =
        newest_catalog((config, keyring.as_ref()), &devices, &ids, host)?;
    let has_tenants = config.tenants || !catalog.entries.is_empty();
    if has_tenants && !config.tenants && !config.is_tool {
        return Err(Error::Invalid(
            "this store has tenants; serve it with --tenants, or erase it with `windrow format --force`".to_owned(),
        ));
    }
    let overhead_bytes =
        devices.iter().map(|drive| drive.device.info().overhead_bytes).sum::<usize>()
            + if has_tenants { Tenants::MEMORY_BYTES } else { 0 }
            + if has_tenants && keyring.is_some() { TENANTS_MAX * Cipher::MEMORY_BYTES } else { 0 };
    let plan = MemoryPlan::new(config, &geometries, overhead_bytes, has_tenants)?;
    let read_journal = |StoreDevice { device, file, .. }: &StoreDevice| {
        let provisioner = Provisioner::new(&**device, host)?;
        Ok(provisioner.read_with(async |io| Recorded::read(io, &file.superblock).await))
    };
    let journals = devices.iter().map(read_journal).collect::<Result<Vec<_>>>()?;

    let clock = Arc::new(resume_clock(&superblocks, host.now()));
    // Recovery carries out a clearing that has come due, and finds out what damage has cost.
    let needs_recovery = superblocks.iter().any(|one| one.clear_at.has_passed(clock.seconds()))
        || journals.iter().any(|journal| journal.is_damaged);
    let (mut snapshot, file) =
        inherited.filter(|(snapshot, _)| !needs_recovery && snapshot.fits(&plan)).unzip();
    let memory = IndexMemory::new(file.or_else(|| config.hands_over.then(MemoryFile::new)?.ok()));
    let indexes = new_indexes(&geometries, &plan, snapshot.as_ref(), &memory)?;
    let flash_bytes = geometries.iter().map(|drive| drive.size_bytes).sum();
    let ids = Arc::new(ids);
    let tenants = has_tenants.then(|| {
        let index_entries = indexes.iter().map(|index| index.capacity() as u64).sum();
        let capacity = Capacity { flash_bytes, index_entries, partitions: indexes.len() as u64 };
        let snapshots = snapshot.iter_mut().flat_map(|all| all.accounts.drain(..)).collect();
        let saved =
            SavedTenants { catalog, floors: newest_floors(&superblocks, &journals), snapshots };
        let tenants = Tenants::new(saved, capacity, Arc::clone(&ids), !config.is_tool);
        tenants.advance(clock.seconds());
        Arc::new(tenants)
    });
    let store_wide = StoreWide { ids, clock, tenants, keyring: keyring.map(Arc::new) };
    let cores = Cores::new(config.cores).doing(|| "make an event descriptor".to_owned())?;

    let (mut drives, mut indexes) = (Vec::new(), indexes.into_iter());
    for (number, StoreDevice { device, file, .. }) in devices.iter().enumerate() {
        let geometry @ Geometry { partitions, size_bytes, .. } = file.superblock.geometry;
        let pool = Pool::new(device.allocate(write_pool_bytes(config, partitions as usize))?);
        let share =
            |all: u64| (u128::from(all) * u128::from(size_bytes) / u128::from(flash_bytes)) as u64;
        drives.push(Drive::new(
            Arc::clone(device),
            &file.superblock,
            indexes.by_ref().take(partitions as usize),
            Allowance {
                write_pool: pool,
                budget: WriteBudget::new(
                    config.write_budget_bytes.map(share),
                    device.write_unit_bytes(),
                ),
                touches_max: plan.touches_max[number],
                unit_bytes: config
                    .unit_bytes
                    .unwrap_or(device.write_unit_bytes().min(geometry.unit_bytes_max())),
            },
            cores.doorbell(cores.writer_of(number)),
            &store_wide,
        ));
    }
    let queues = (0..config.cores).map(|core| new_queues(config, &plan, &drives, &cores, core));
    let queues = queues.collect::<Result<_>>()?;
    let routing = routing((config, &hash_secret), &superblocks, missing);
    let hot_cache = HotCache::new(plan.hot_bytes_max, plan.shared_bytes)
        .doing(|| "allocate the hot cache (lower the memory limit)".to_owned())?;
    let mut snapshots = snapshot.into_iter().flat_map(|all| all.drives);
    let stored = |(drive, recorded): (StoreDevice, _)| Stored {
        file: drive.file,
        recorded,
        snapshots: snapshots.next(),
    };
    let stored = devices.into_iter().zip(journals).map(stored).collect();
    let background =
        Background::new(Recovery::new(stored, &drives, plan.recovery_bytes), catalog_files);
    let state = StoreState::new(
        config.clone(),
        routing,
        drives.into(),
        store_wide,
        hot_cache,
        memory,
        cores,
    );
    Ok(Assembled { queues, state, background, plan })
}

/// One index for each partition of each drive.
fn new_indexes(
    drives: &[Geometry],
    plan: &MemoryPlan,
    snapshot: Option<&Snapshot>,
    memory: &IndexMemory,
) -> Result<Vec<Index>> {
    let indexes = drives.iter().enumerate().flat_map(|(number, drive)| {
        (0..drive.partitions as usize).map(move |partition| match snapshot {
            Some(all) => {
                Index::adopt(&all.drives[number][partition].index, drive.size_bytes, memory)
            }
            None => Index::new(plan.index_buckets[number], drive.size_bytes, memory),
        })
    });
    indexes
        .collect::<std::io::Result<_>>()
        .doing(|| "allocate the index (lower the memory limit)".to_owned())
}

/// One core's queue to each drive.
fn new_queues(
    config: &Config,
    plan: &MemoryPlan,
    drives: &[Drive],
    cores: &Cores,
    core: usize,
) -> Result<Vec<Scheduler>> {
    let queue = |(number, drive): (usize, &Drive)| {
        let write_pool = (cores.writer_of(number) == core).then(|| drive.writes().pool());
        Scheduler::new(
            drive.device(),
            plan.core_pools,
            write_pool,
            cores.doorbell(core),
            Tolerance::of(config),
        )
    };
    drives.iter().enumerate().map(queue).collect()
}

fn resume_clock(superblocks: &[&Superblock], now: Now) -> Clock {
    // After a crash the clock may have run up to a heartbeat past the superblock's time. Skipping
    // ahead keeps items that expired meanwhile from coming back.
    let unrecorded_ms = |state| if state == State::Stopped { 0 } else { HEARTBEAT_US / 900 };
    let resumed =
        superblocks.iter().map(|one| one.written_at.resumed(unrecorded_ms(one.state), now));
    let start = resumed.max_by_key(|reading| reading.store_ms).expect("a store has a drive");
    let reached =
        |one: &&Superblock| one.written_at.store_ms.saturating_add(unrecorded_ms(one.state));
    let mut clock = Clock::new(start, now);
    clock.reached_ms = superblocks.iter().map(reached).max().unwrap_or(0);
    clock
}

fn routing(
    (config, secret): (&Config, &HashSecret),
    superblocks: &[&Superblock],
    missing_drives: usize,
) -> Routing {
    let membership = &superblocks[0].membership;
    let holder = |share| superblocks.iter().position(|one| one.salt == membership.holder(share));
    Routing {
        hasher: Hasher::new(secret, config.tag_mask),
        holders: std::array::from_fn(|share| holder(share).expect("holders are present") as u8),
        missing_drives,
    }
}

/// Each tenant's highest floor on any of the drives, with its latest delayed clearing. What only a
/// stale drive has was never acknowledged, and the store has since served without it.
fn newest_floors(
    superblocks: &[&Superblock],
    journals: &[Recorded],
) -> BTreeMap<TenantId, TenantFloor> {
    let all_are_stale = superblocks.iter().all(|one| one.state == State::Stale);
    let drives = superblocks.iter().zip(journals);
    let current = drives.filter(|(one, _)| all_are_stale || one.state != State::Stale);
    let mut floors = BTreeMap::new();
    for (&id, &floor) in current.flat_map(|(_, journal)| &journal.floors) {
        let known: &mut TenantFloor = floors.entry(id).or_default();
        let latest = std::cmp::max_by_key(*known, floor, |one| one.version);
        *known = TenantFloor { serial: known.serial.max(floor.serial), ..latest };
    }
    floors
}
