//! What a running store tells the program that is to take it over, and whether that one can.

use serde::{Deserialize, Serialize};

use super::memory_plan::MemoryPlan;
use super::unlock::unlock;
use crate::base::config::Config;
use crate::base::device_spec::DeviceSpec;
use crate::base::error::{Error, Result};
use crate::device;
use crate::format::Geometry;
use crate::format::secret::{Secret, Wrapped};
use crate::index::Index;
use crate::state::drive::Drive;
use crate::state::store::StoreState;

/// A program that finds another version refuses to take the store over. It must rise with a change to
/// [`Outline`] or to what is suspended, and with a new store format.
const VERSION: u8 = 1;
/// An index is taken over if the new plan would make it at most this much larger or smaller.
const TOLERANCE_PERCENT: usize = 2;

#[derive(Serialize, Deserialize)]
pub(crate) struct Outline {
    /// The devices that the configuration names, with their sizes. Some may be missing.
    named: Vec<(String, Option<u64>)>,
    pub drives: Vec<DriveOutline>,
    has_missing_drives: bool,
    has_tenants: bool,
    /// The secrets of a store that is encrypted.
    wrapped: Option<Wrapped>,
    overhead_bytes: usize,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct DriveOutline {
    pub name: String,
    pub geometry: Geometry,
    /// The salt and the counter of its last superblock, once it has been stopped.
    pub stopped_as: Option<(u64, u64)>,
    /// Of each partition.
    index_capacity: usize,
}

/// Whether an index of one capacity will do where another is planned.
pub(super) fn is_near(capacity: usize, planned: usize) -> bool {
    capacity.abs_diff(planned) * 100 <= planned * TOLERANCE_PERCENT
}

impl Outline {
    pub fn of(store: &StoreState, plan: &MemoryPlan) -> Self {
        let drive = |drive: &Drive| DriveOutline {
            name: drive.name().to_owned(),
            geometry: *drive.geometry(),
            stopped_as: drive.stopped_at_counter().map(|counter| (drive.salt().0, counter)),
            index_capacity: drive.partitions()[0].index().capacity(),
        };
        let named = store.config().devices.iter().map(|spec| (spec.to_string(), spec.size_bytes));
        Self {
            named: named.collect(),
            drives: store.drives().iter().map(drive).collect(),
            has_missing_drives: store.missing_drives() > 0,
            has_tenants: store.tenants().is_some(),
            wrapped: store.keyring().map(|keyring| keyring.wrapped.clone()),
            overhead_bytes: plan.overhead_bytes,
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(&(VERSION, self)).expect("it has only plain fields")
    }

    /// Also returns the bytes that follow it.
    pub fn decode(bytes: &[u8]) -> Result<(Self, &[u8])> {
        let known = bytes.strip_prefix(&[VERSION]).map(postcard::take_from_bytes);
        let decoded = known.and_then(|decoded| decoded.ok());
        decoded.ok_or_else(|| needs_restart("this release keeps its store in another way"))
    }

    /// Refuses a configuration with which the store could not start, or would have to be resized.
    pub fn check(&self, config: &Config) -> Result<()> {
        config.check_write_budget()?;
        let is_named = |spec: &DeviceSpec| {
            let has_size = |drive: &DriveOutline| {
                spec.size_bytes.map(Geometry::whole_blocks) == Some(drive.geometry.size_bytes)
            };
            self.named.iter().any(|(name, size_bytes)| {
                *name == spec.to_string()
                    && (spec.size_bytes.is_none()
                        || spec.size_bytes == *size_bytes
                        || self.drive(spec).is_some_and(has_size))
            })
        };
        let is_kept = |(name, _): &(String, _)| {
            config.devices.iter().filter(|spec| spec.to_string() == *name).count() == 1
        };
        if !config.devices.iter().all(is_named) || !self.named.iter().all(is_kept) {
            return Err(needs_restart("the devices or their sizes have changed"));
        }
        if config.tenants != self.has_tenants {
            return Err(needs_restart("--tenants has been added or removed"));
        }
        let secret = self.wrapped.clone().map_or(Secret::Clear([0; _]), Secret::Wrapped);
        unlock(config, config.devices.iter().take(1).map(|spec| (spec, &secret)))?;
        if !config.evict && self.has_missing_drives {
            return Err(Error::Invalid("a drive is missing, and -M gives up no keys".to_owned()));
        }
        config.devices.iter().try_for_each(|spec| device::check_backend(spec, config.backend))?;
        let geometries: Vec<_> = self.drives.iter().map(|drive| drive.geometry).collect();
        let plan = MemoryPlan::new(config, &geometries, self.overhead_bytes, self.has_tenants)?;
        let shrinks = |(drive, &buckets): (&DriveOutline, _)| {
            let planned = Index::capacity_of(buckets);
            planned < drive.index_capacity && !is_near(drive.index_capacity, planned)
        };
        if !config.evict && self.drives.iter().zip(&plan.index_buckets).any(shrinks) {
            return Err(Error::Invalid(
                "the index would get smaller, and -M gives up no keys; raise the memory limit, or \
                 first lower that of the running store"
                    .to_owned(),
            ));
        }
        Ok(())
    }

    /// The configuration for going on with exactly the drives that serve now, and all that they hold.
    pub fn restrict(&self, config: &Config) -> Config {
        let present = config.devices.iter().filter(|spec| self.drive(spec).is_some());
        Config {
            devices: present.map(|spec| DeviceSpec { size_bytes: None, ..spec.clone() }).collect(),
            start_empty: false,
            discard_after: None,
            auto_format: false,
            ..config.clone()
        }
    }

    fn drive(&self, spec: &DeviceSpec) -> Option<&DriveOutline> {
        self.drives.iter().find(|drive| drive.name == spec.to_string())
    }
}

fn needs_restart(cause: &str) -> Error {
    Error::Invalid(format!("{cause}, which needs a restart"))
}
