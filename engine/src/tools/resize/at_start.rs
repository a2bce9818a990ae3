//! Resizes a store as it is opened, if the devices or the sizes that are named have changed.
//!
//! Each step is one resize, and is chosen from what the devices hold. So a start that is cut short
//! is continued by the next.

use super::Resize;
use super::replacement::Replacement;
use crate::api::store::Store;
use crate::api::worker::UnstartedWorker;
use crate::base::config::{Config, Durability};
use crate::base::device_spec::DeviceSpec;
use crate::base::error::Result;
use crate::device::Access;
use crate::device::host::System;
use crate::format::{Geometry, Salt};
use crate::open::discovery::{Discovery, StoreDevice};
use crate::open::memory_plan::MemoryPlan;
use crate::open::placement::PresentDrives;
use crate::open::provision::plan;
use crate::open::quorum::Quorum;

/// A drive keeps its layout when it is enlarged. A cache's file that grows by more than this
/// factor is replaced instead, to get a layout that suits it.
const GROWTH_IN_PLACE_MAX: u64 = 10;

/// Like [`Store::open`], but first enlarges drives and adds new ones, as [`Config::devices`] asks.
/// A cache's files also shrink, and keep what fits. A cache whose devices are all
/// [disposable](DeviceSpec::disposable) gives up the drives that are no longer named.
///
/// `progress` is told the share of the current copying that is done, from 0 to 1.
pub fn resize_and_open(
    config: &Config,
    progress: &mut dyn FnMut(f64),
) -> Result<(Store, Vec<UnstartedWorker>)> {
    config.check_write_budget()?;
    loop {
        let mut discovery = Discovery::new(config, &System, Access::Write)?;
        let Some(step) = next_step(config, &mut discovery)? else {
            return Store::with_quorum(config, Quorum::among(discovery, config, &System)?, &System);
        };
        drop(discovery);
        step.run(config, progress)?;
    }
}

struct Step {
    /// The store's drives, with the sizes that they have after this step.
    devices: Vec<DeviceSpec>,
    /// The number of a device to replace, and the size of its new file unless that exists.
    replaced: Option<(usize, Replacement, Option<u64>)>,
    /// How many index entries the server will have room for.
    entries_max: usize,
}

impl Step {
    fn run(self, config: &Config, progress: &mut dyn FnMut(f64)) -> Result<()> {
        let config = Config {
            devices: self.devices,
            evict: config.evict,
            start_empty: config.start_empty,
            // Under `Shutdown`, a crash would empty the store.
            durability: Durability::Always,
            tenants: false,
            resized_entries_max: self.entries_max,
            ..config.for_tool()
        };
        match self.replaced {
            Some((number, file, size_bytes)) => file.run(config, number, size_bytes, progress),
            None => Resize { remove: Vec::new(), forget_missing: true }
                .apply(&config, &System, progress),
        }
    }
}

/// How one drive gets the size that it is given.
enum Change {
    None,
    Enlarge,
    /// The new file starts at this size, and is enlarged once the old one has made room.
    Replace(Replacement, u64),
    /// It cannot, for this reason.
    Impossible(String),
}

/// The next resize, or none if the store is as near to `config` as it can safely be brought.
fn next_step(config: &Config, discovery: &mut Discovery<'_>) -> Result<Option<Step>> {
    let drives = discovery.members.clone();
    let superblocks: Vec<_> = drives.iter().map(|drive| &drive.file.superblock).collect();
    if drives.is_empty() {
        return Ok(None);
    }
    let present = PresentDrives::new(&superblocks);
    let is_member = |drive: &StoreDevice| {
        present.newest.membership.number_of(drive.file.superblock.salt).is_some()
    };
    let candidates = discovery.candidates.iter().map(|candidate| candidate.spec.clone());
    let mut devices: Vec<_> = drives.iter().map(at_stored_size).chain(candidates).collect();
    for (number, drive) in drives.iter().enumerate() {
        match Replacement::of(&drive.spec).filter(Replacement::has_begun) {
            Some(file) if is_member(drive) => file.abandon()?,
            Some(file) => {
                tracing::info!("finishing the resize of {}, which was cut short", drive.spec);
                devices.truncate(drives.len());
                let replaced = Some((number, file, None));
                return Ok(Some(Step { devices, replaced, entries_max: usize::MAX }));
            }
            None => {}
        }
    }

    let is_safe = discovery.unusable.is_empty()
        && drives.iter().any(is_member)
        && may_regroup(config, &present, drives.iter().filter(|drive| is_member(drive)));
    let mut changes = Vec::new();
    for drive in &drives {
        changes.push(match wanted_bytes(drive) == stored(drive).size_bytes {
            true => Change::None,
            false if is_safe => change_of(config, drive)?,
            false => Change::Impossible("not all of the store's drives are there".to_owned()),
        });
    }
    let is_impossible = |change: &Change| matches!(change, Change::Impossible(_));
    // The quorum refuses such a start, and says why.
    if !config.evict && changes.iter().any(is_impossible) {
        return Ok(None);
    }
    let has_other_drives =
        present.missing() > 0 || !discovery.candidates.is_empty() || !drives.iter().all(is_member);
    let size_of = |salt: Salt| {
        let drive = superblocks.iter().find(|superblock| superblock.salt == salt);
        drive.expect("no member is missing").geometry.size_bytes
    };
    let is_due = is_safe
        && (has_other_drives
            || changes.iter().any(|change| matches!(change, Change::Enlarge | Change::Replace(..)))
            // An earlier start may have enlarged a drive, and not lived to move keys to it.
            || (config.evict && !present.newest.membership.is_balanced(size_of)));
    if !is_due {
        keep_sizes(&mut discovery.members, &changes);
        return Ok(None);
    }

    let mut geometries = discovery.plan_candidates()?;
    let mut replaced = None;
    for (number, (drive, change)) in drives.iter().zip(changes).enumerate() {
        let (spec, size_bytes) = (&mut devices[number], wanted_bytes(drive));
        geometries.push(match change {
            Change::None | Change::Impossible(_) => stored(drive),
            Change::Enlarge => {
                spec.size_bytes = Some(size_bytes);
                Geometry { size_bytes, ..stored(drive) }
            }
            Change::Replace(file, first_bytes) => {
                spec.final_bytes = Some(size_bytes);
                replaced.get_or_insert((number, file, Some(first_bytes)));
                plan(spec, size_bytes)?
            }
        });
    }
    // A store that could not start afterwards is left as it is.
    let entries_max =
        MemoryPlan::new(config, &geometries, 0, config.tenants)?.index_entries_max(&geometries);
    let replaced = replaced.filter(|_| !has_other_drives && present.has_majority());
    report(&present, &geometries);
    Ok(Some(Step { devices, replaced, entries_max }))
}

/// Whether the drives that are named may become the store's members, without giving up a key that
/// an ordinary start would keep or ask about.
fn may_regroup<'a>(
    config: &Config,
    present: &PresentDrives<'_>,
    mut members: impl Iterator<Item = &'a StoreDevice>,
) -> bool {
    if config.evict {
        let is_disposable = config.devices.iter().all(|spec| spec.is_disposable);
        return present.missing() == 0 || (is_disposable && !config.tenants);
    }
    present.missing() == 0
        && present.has_majority()
        && !members.any(|drive| present.is_stale(&drive.file.superblock))
}

fn change_of(config: &Config, drive: &StoreDevice) -> Result<Change> {
    let (old, new) = (stored(drive), plan(&drive.spec, wanted_bytes(drive))?);
    let replace = |least_bytes: u64| {
        if !config.evict {
            return Err("the store may not evict".to_owned());
        }
        let file = Replacement::of(&drive.spec).ok_or("only a regular file can shrink")?;
        let room_bytes = file.room_bytes().map_err(|cause| cause.to_string())?;
        let size_bytes = Geometry::whole_blocks(room_bytes).min(new.size_bytes);
        match size_bytes >= least_bytes && (Geometry { size_bytes, ..new }).is_valid() {
            true => Ok(Change::Replace(file, size_bytes)),
            false => Err("its file system has too little room for a copy".to_owned()),
        }
    };
    let is_outgrown = new.size_bytes > GROWTH_IN_PLACE_MAX * old.size_bytes
        && new != Geometry { size_bytes: new.size_bytes, ..old };
    Ok(match new.size_bytes < old.size_bytes {
        true => replace(0).unwrap_or_else(Change::Impossible),
        false if is_outgrown => replace(old.size_bytes).unwrap_or(Change::Enlarge),
        false => Change::Enlarge,
    })
}

/// Lets a cache start on the drives that cannot be given their new sizes.
fn keep_sizes(drives: &mut [StoreDevice], changes: &[Change]) {
    for (drive, change) in drives.iter_mut().zip(changes) {
        if let Change::Impossible(cause) = change {
            tracing::warn!(
                "{} stays at {} MiB, because {cause}; change that, or erase the store",
                drive.spec,
                stored(drive).size_bytes >> 20
            );
            drive.spec.size_bytes = None;
        }
    }
}

fn report(present: &PresentDrives<'_>, geometries: &[Geometry]) {
    let size_bytes: u64 = geometries.iter().map(|geometry| geometry.size_bytes).sum();
    tracing::info!(
        device_mib = size_bytes >> 20,
        devices = geometries.len(),
        "resizing the store to match its flags"
    );
    if !present.has_majority() {
        tracing::warn!(
            "these drives are not a majority of one run of the store, so it starts empty"
        );
    } else if present.missing() > 0 {
        tracing::warn!("giving up {} of the store's drives, and their keys", present.missing());
    }
}

fn stored(drive: &StoreDevice) -> Geometry {
    drive.file.superblock.geometry
}

fn wanted_bytes(drive: &StoreDevice) -> u64 {
    drive.spec.size_bytes.map_or(stored(drive).size_bytes, Geometry::whole_blocks)
}

/// A resize would give a drive that has no size all of its device.
fn at_stored_size(drive: &StoreDevice) -> DeviceSpec {
    DeviceSpec { size_bytes: Some(stored(drive).size_bytes), ..drive.spec.clone() }
}
