//! Opens the devices that were named, and sorts them by what they hold. Nothing is written until
//! all of them are known to be in order.

use std::io::ErrorKind;
use std::sync::Arc;

use crate::base::config::Config;
use crate::base::device_spec::DeviceSpec;
use crate::base::error::{Error, Result};
use crate::base::limits::DRIVES_MAX;
use crate::device::host::Host;
use crate::device::{Access, Device};
use crate::format::cipher::Cipher;
use crate::format::membership::Membership;
use crate::format::secret::{Secret, Unwrapped};
use crate::format::superblock::Superblock;
use crate::format::{Geometry, Salt};
use crate::log::ownership::QUIET;
use crate::log::superblock::SuperblockFile;
use crate::open::memory_plan::{MemoryPlan, open_options};
use crate::open::provision::{Overwritten, Provisioner, plan};
use crate::open::unlock::unlock;

/// A device that holds part of the store.
#[derive(Clone)]
pub(crate) struct StoreDevice {
    pub spec: DeviceSpec,
    pub device: Arc<dyn Device>,
    pub file: SuperblockFile,
}

impl StoreDevice {
    pub fn secret(&self) -> (&DeviceSpec, &Secret) {
        (&self.spec, &self.file.superblock.secret)
    }
}

/// A device that holds no part of a store that has ever run.
pub(crate) struct Candidate {
    pub spec: DeviceSpec,
    /// None for a file that does not exist.
    device: Option<Arc<dyn Device>>,
    /// The superblock of a store that was formatted and never started.
    stored: Option<SuperblockFile>,
}

pub(crate) struct Discovery<'a> {
    config: &'a Config,
    host: &'a dyn Host,
    pub members: Vec<StoreDevice>,
    pub candidates: Vec<Candidate>,
    /// Why each of the other devices cannot be used. It may be a drive that has died.
    pub unusable: Vec<Error>,
}

impl<'a> Discovery<'a> {
    pub fn new(config: &'a Config, host: &'a dyn Host, access: Access) -> Result<Self> {
        let mut discovery = Self::empty(config, host)?;
        for spec in in_opening_order(config) {
            discovery.examine(spec, access)?;
        }
        discovery.check_quiet()?;
        // A drive that was formatted with the others is one of them, even if it has yet to run.
        let superblocks = || {
            discovery.candidates.iter().filter_map(|candidate| {
                Some((&candidate.spec, &candidate.stored.as_ref()?.superblock))
            })
        };
        // A reader cannot format such drives anew, so it takes them as they are.
        let never_run = superblocks().next().filter(|_| access == Access::Read);
        let has_run = superblocks().find(|(_, superblock)| superblock.has_run());
        let Some((first, Superblock { secret, .. })) = has_run.or(never_run) else {
            // Formatting them anew without their key would quietly give a store in the clear.
            let secrets = superblocks().map(|(spec, superblock)| (spec, &superblock.secret));
            for drive in secrets.filter(|(_, secret)| secret.wrapped().is_some()) {
                unlock(config, std::iter::once(drive))?;
            }
            return Ok(discovery);
        };
        let id = secret.store_id();
        if let Some((other, _)) = superblocks()
            .find(|(_, superblock)| superblock.has_run() && superblock.secret.store_id() != id)
        {
            return Err(Error::Invalid(format!(
                "{first} and {other} belong to different stores; leave one out, or erase it with \
                 `windrow format --force`"
            )));
        }
        let belongs = |candidate: &mut Candidate| {
            candidate.stored.as_ref().is_some_and(|file| file.superblock.secret.store_id() == id)
        };
        for Candidate { spec, device, stored } in discovery.candidates.extract_if(.., belongs) {
            let (device, file) = device.zip(stored).expect("its superblock was read");
            if let Some(twin) = discovery
                .members
                .iter()
                .find(|other| other.file.superblock.salt == file.superblock.salt)
            {
                let twin = &twin.spec;
                return Err(Error::Invalid(format!(
                    "{twin} and {spec} are copies of one drive; leave one out"
                )));
            }
            discovery.members.push(StoreDevice { spec, device, file });
        }
        unlock(config, discovery.members.iter().map(StoreDevice::secret))?;
        // A drive that was missing when the key was replaced must not bring the old key back.
        let epoch = |drive: &StoreDevice| drive.file.superblock.membership.epoch;
        let newest = discovery.members.iter().map(epoch).max();
        let current = discovery.members.iter().filter(|drive| Some(epoch(drive)) == newest);
        if current.clone().any(|drive| drive.file.superblock.secret.wrapped().is_some()) {
            unlock(config, current.map(StoreDevice::secret))?;
        }
        Ok(discovery)
    }

    /// Takes every device for candidate, whatever it holds.
    pub fn unexamined(config: &'a Config, host: &'a dyn Host) -> Result<Self> {
        let mut discovery = Self::empty(config, host)?;
        for spec in in_opening_order(config) {
            let device = discovery.open_if_there(spec, Access::Write)?;
            let stored = match device.as_deref().filter(|device| device.info().shared) {
                Some(device) => {
                    Provisioner::new(device, host)?.examine(Overwritten::Accept).unwrap_or(None)
                }
                None => None,
            };
            discovery.candidates.push(Candidate { spec: spec.clone(), device, stored });
        }
        discovery.check_quiet()?;
        discovery.candidates.iter_mut().for_each(|candidate| candidate.stored = None);
        Ok(discovery)
    }

    /// The candidates' devices. A file that does not exist has none.
    pub fn into_devices(
        self,
    ) -> impl Iterator<Item = (DeviceSpec, Option<Arc<dyn Device>>)> + use<> {
        self.candidates.into_iter().map(|candidate| (candidate.spec, candidate.device))
    }

    /// Refuses a size that is not the drive's.
    pub fn check_sizes(&self) -> Result<()> {
        for StoreDevice { spec, file, .. } in &self.members {
            let stored_bytes = file.superblock.geometry.size_bytes;
            if let Some(given_bytes) = spec.size_bytes
                && Geometry::whole_blocks(given_bytes) != stored_bytes
            {
                return Err(Error::SizeMismatch {
                    device: spec.to_string(),
                    stored_bytes,
                    given_bytes,
                });
            }
        }
        Ok(())
    }

    /// Refuses a candidate that is neither blank nor disposable.
    pub fn check_blank(&self) -> Result<()> {
        for Candidate { spec, device, .. } in
            self.candidates.iter().filter(|one| one.stored.is_none())
        {
            let Some(device) = device else { continue };
            match Provisioner::new(&**device, self.host)?.check_blank() {
                Err(Error::Foreign { .. }) if spec.is_disposable => {
                    tracing::warn!("taking over {spec}; what it held is discarded");
                }
                checked => checked?,
            }
        }
        Ok(())
    }

    /// The geometry that each candidate gets when it is formatted.
    pub fn plan_candidates(&self) -> Result<Vec<Geometry>> {
        let geometry = |Candidate { spec, device, stored }: &Candidate| {
            let present = stored.as_ref().map(|file| file.superblock.geometry.size_bytes);
            let present = present.or(device.as_ref().map(|device| device.info().size_bytes));
            let size_bytes = spec.size_bytes.or(present.filter(|&bytes| bytes != 0));
            let size_bytes = size_bytes.unwrap_or(self.config.default_file_bytes);
            let layout = plan(spec, spec.final_bytes.unwrap_or(size_bytes))?;
            Ok(Geometry {
                size_bytes: Geometry::whole_blocks(size_bytes),
                partitions: self.config.partitions.unwrap_or(layout.partitions),
                ..layout
            })
        };
        self.candidates.iter().map(geometry).collect()
    }

    /// Formats the vacant devices. If there are mounted ones, the new drives are of the same store,
    /// but not yet its members. With `budgeted`, the memory limit must allow for them all.
    pub fn format_candidates(&mut self, budgeted: bool) -> Result<()> {
        let mut drives = Vec::new();
        for geometry in self.plan_candidates()? {
            drives.push((Salt(self.host.random()?), geometry));
        }
        if budgeted {
            let members = self.members.iter().map(|drive| drive.file.superblock.geometry);
            let geometries: Vec<_> =
                members.chain(drives.iter().map(|&(_, geometry)| geometry)).collect();
            MemoryPlan::new(self.config, &geometries, 0, self.config.tenants)?;
        }
        let (secret, membership) = match self.members.first() {
            Some(StoreDevice { file, .. }) => (
                file.superblock.secret.clone(),
                Membership { epoch: 0, promised: 0, ..file.superblock.membership.clone() },
            ),
            None => {
                let secret =
                    u128::from(self.host.random()?) << 64 | u128::from(self.host.random()?);
                let sizes: Vec<_> =
                    drives.iter().map(|(salt, geometry)| (*salt, geometry.size_bytes)).collect();
                let (secret, master) =
                    (secret.to_le_bytes(), self.config.key.as_ref().map(Cipher::new));
                let wrapped = master.map(|master| Unwrapped::new(secret, false).wrap(&master));
                (wrapped.map_or(Secret::Clear(secret), Secret::Wrapped), Membership::new(&sizes))
            }
        };
        for (Candidate { spec, device, .. }, (salt, geometry)) in
            std::mem::take(&mut self.candidates).into_iter().zip(drives)
        {
            let device = device.map_or_else(|| self.open(&spec, Access::Create), Ok)?;
            let superblock = Superblock::new(
                salt,
                secret.clone(),
                geometry,
                membership.clone(),
                self.host.now(),
            );
            let file = Provisioner::claim(&*device, self.host)?.format(superblock)?;
            self.members.push(StoreDevice { spec, device, file });
        }
        Ok(())
    }

    fn empty(config: &'a Config, host: &'a dyn Host) -> Result<Self> {
        if !(1..=DRIVES_MAX).contains(&config.devices.len()) {
            return Err(Error::Invalid(format!("name from 1 to {DRIVES_MAX} devices")));
        }
        if !(1..=Config::CORES_MAX).contains(&config.cores) {
            return Err(Error::Invalid(format!(
                "a store has from 1 to {} cores",
                Config::CORES_MAX
            )));
        }
        for (number, spec) in config.devices.iter().enumerate() {
            if config.devices[..number].iter().any(|other| other.to_string() == spec.to_string()) {
                return Err(Error::Invalid(format!("{spec} is named twice; name it once")));
            }
        }
        Ok(Self { config, host, members: Vec::new(), candidates: Vec::new(), unusable: Vec::new() })
    }

    /// Adds a device to the vacant or to the unusable ones. A drive that a store starts without is
    /// emptied when it returns, so only a fault of the drive's own makes it unusable. All else is an
    /// error.
    fn examine(&mut self, spec: &DeviceSpec, access: Access) -> Result<()> {
        let device = match self.open_if_there(spec, access) {
            Err(error @ Error::Unavailable(_)) => {
                self.unusable.push(error);
                return Ok(());
            }
            opened => opened?,
        };
        let overwritten = match self.config.accept_damage {
            true => Overwritten::Accept,
            false if self.config.auto_format || spec.is_disposable => Overwritten::Ignore,
            false => Overwritten::Refuse,
        };
        let stored = match device.as_deref() {
            Some(device) => Provisioner::new(device, self.host)?.examine(overwritten),
            None => Ok(None),
        };
        match stored {
            Ok(stored) => self.candidates.push(Candidate { spec: spec.clone(), device, stored }),
            Err(error) if is_the_drives_fault(&error) => self.unusable.push(error),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Refuses a drive that another host is using.
    fn check_quiet(&self) -> Result<()> {
        let with_superblocks =
            self.candidates.iter().filter_map(|one| one.device.as_deref().zip(one.stored.as_ref()));
        let mut watched = with_superblocks
            .filter(|(device, file)| may_have_owner(*device, &file.superblock, self.host))
            .peekable();
        if watched.peek().is_some() {
            tracing::info!("watching for {} s that no other host uses the store", QUIET.as_secs());
            self.host.sleep(QUIET);
        }
        watched.try_for_each(|(device, file)| {
            Provisioner::new(device, self.host)?.check_unchanged(file)
        })
    }

    fn open_if_there(&self, spec: &DeviceSpec, access: Access) -> Result<Option<Arc<dyn Device>>> {
        match self.open(spec, access) {
            Err(Error::Io { cause, .. })
                if cause.kind() == ErrorKind::NotFound && spec.as_path().is_some() =>
            {
                Ok(None)
            }
            opened => opened.map(Some),
        }
    }

    fn open(&self, spec: &DeviceSpec, access: Access) -> Result<Arc<dyn Device>> {
        self.host.open(spec, open_options(self.config, access))
    }
}

/// Whether another host may be using the drive.
pub(super) fn may_have_owner(device: &dyn Device, stored: &Superblock, host: &dyn Host) -> bool {
    device.info().shared && stored.has_run() && !host.has_written(stored)
}

/// SPDK starts once, and on huge pages only for a PCIe device.
fn in_opening_order(config: &Config) -> Vec<&DeviceSpec> {
    let mut specs: Vec<_> = config.devices.iter().collect();
    specs.sort_by_key(|spec| spec.pci_address().is_none());
    specs
}

/// Judges an error from reading a drive's superblock.
fn is_the_drives_fault(error: &Error) -> bool {
    use ErrorKind::{InvalidInput, OutOfMemory, PermissionDenied, ResourceBusy, Unsupported};
    match error {
        Error::DamagedRoot(_) | Error::Truncated { .. } => true,
        // Linux reports another host's reservation as `EBADE`.
        Error::Io { cause, .. } => {
            cause.raw_os_error() != Some(libc::EBADE)
                && !matches!(
                    cause.kind(),
                    InvalidInput | OutOfMemory | PermissionDenied | ResourceBusy | Unsupported
                )
        }
        _ => false,
    }
}
