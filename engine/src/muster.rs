//! Opens the devices that were named, and sorts them by what they hold. Nothing is written until
//! all of them are known to be in order.

use std::io::ErrorKind;
use std::sync::Arc;

use crate::budget::Budget;
use crate::config::Config;
use crate::device::{Access, Device, DeviceSpec};
use crate::error::{Error, Result};
use crate::format::membership::{DRIVES_MAX, Membership};
use crate::format::root::Root;
use crate::format::{Geometry, Salt};
use crate::host::Host;
use crate::ownership::QUIET;
use crate::provision::{Provisioner, plan};
use crate::root_file::RootFile;

/// A device that holds part of the store.
#[derive(Clone)]
pub(crate) struct Mounted {
    pub spec: DeviceSpec,
    pub device: Arc<dyn Device>,
    pub file: RootFile,
}

/// A device that holds no part of a store that has ever run.
pub(crate) struct Vacant {
    pub spec: DeviceSpec,
    /// None for a file that does not exist.
    device: Option<Arc<dyn Device>>,
    /// The root of a store that was formatted and never started.
    unused: Option<RootFile>,
}

pub(crate) struct Muster<'a> {
    config: &'a Config,
    host: &'a dyn Host,
    pub mounted: Vec<Mounted>,
    pub vacant: Vec<Vacant>,
    /// Why each of the other devices cannot be used. It may be a drive that has died.
    pub unusable: Vec<Error>,
}

impl<'a> Muster<'a> {
    pub fn new(config: &'a Config, host: &'a dyn Host, access: Access) -> Result<Self> {
        let mut muster = Self::empty(config, host)?;
        for spec in in_opening_order(config) {
            muster.examine(spec, access)?;
        }
        muster.check_quiet()?;
        // A drive that was formatted with the others is one of them, even if it has yet to run.
        let roots = || {
            muster
                .vacant
                .iter()
                .filter_map(|vacant| Some((&vacant.spec, &vacant.unused.as_ref()?.root)))
        };
        // A reader cannot format such drives anew, so it takes them as they are.
        let never_run = roots().next().filter(|_| access == Access::Read);
        let has_run = roots().find(|(_, root)| root.has_run());
        let Some((first, Root { secret, .. })) = has_run.or(never_run) else {
            return Ok(muster);
        };
        if let Some((other, _)) = roots().find(|(_, root)| root.has_run() && root.secret != *secret)
        {
            return Err(Error::Invalid(format!(
                "{first} and {other} belong to different stores; leave one out, or erase it with \
                 `windrow format --force`"
            )));
        }
        let secret = *secret;
        let belongs = |vacant: &mut Vacant| {
            vacant.unused.as_ref().is_some_and(|file| file.root.secret == secret)
        };
        for Vacant { spec, device, unused } in muster.vacant.extract_if(.., belongs) {
            let (device, file) = device.zip(unused).expect("its root was read");
            if let Some(twin) =
                muster.mounted.iter().find(|other| other.file.root.salt == file.root.salt)
            {
                let twin = &twin.spec;
                return Err(Error::Invalid(format!(
                    "{twin} and {spec} are copies of one drive; leave one out"
                )));
            }
            muster.mounted.push(Mounted { spec, device, file });
        }
        Ok(muster)
    }

    /// Takes every device for vacant, whatever it holds.
    pub fn unexamined(config: &'a Config, host: &'a dyn Host) -> Result<Self> {
        let mut muster = Self::empty(config, host)?;
        for spec in in_opening_order(config) {
            let device = muster.open_if_there(spec, Access::Write)?;
            let unused = match device.as_deref().filter(|device| device.info().shared) {
                Some(device) => Provisioner::new(device, host)?.examine().unwrap_or(None),
                None => None,
            };
            muster.vacant.push(Vacant { spec: spec.clone(), device, unused });
        }
        muster.check_quiet()?;
        muster.vacant.iter_mut().for_each(|vacant| vacant.unused = None);
        Ok(muster)
    }

    /// Refuses a size that is not the drive's.
    pub fn check_sizes(&self) -> Result<()> {
        let unused =
            self.vacant.iter().filter_map(|vacant| Some((&vacant.spec, vacant.unused.as_ref()?)));
        for (spec, file) in
            self.mounted.iter().map(|drive| (&drive.spec, &drive.file)).chain(unused)
        {
            let stored_bytes = file.root.geometry.size_bytes;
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

    /// Refuses a vacant device that is not blank.
    pub fn check_blank(&self) -> Result<()> {
        let devices = self.vacant.iter().filter(|vacant| vacant.unused.is_none());
        devices
            .flat_map(|vacant| &vacant.device)
            .try_for_each(|device| Provisioner::new(&**device, self.host)?.check_blank())
    }

    /// Formats the vacant devices. If there are mounted ones, the new drives are of the same store,
    /// but not yet its members. With `budgeted`, the memory limit must allow for them all.
    pub fn format_vacant(&mut self, budgeted: bool) -> Result<()> {
        let mut drives = Vec::new();
        for Vacant { spec, device, unused } in &self.vacant {
            let present = unused.as_ref().map(|file| file.root.geometry.size_bytes);
            let present = present.or(device.as_ref().map(|device| device.info().size_bytes));
            let size_bytes = spec.size_bytes.or(present.filter(|&bytes| bytes != 0));
            let geometry = plan(spec, size_bytes.unwrap_or(self.config.default_file_bytes))?;
            drives.push((Salt(self.host.random()?), geometry));
        }
        if budgeted {
            let mounted = self.mounted.iter().map(|drive| drive.file.root.geometry);
            let geometries: Vec<_> =
                mounted.chain(drives.iter().map(|&(_, geometry)| geometry)).collect();
            Budget::new(self.config, &geometries, 0)?;
        }
        let (secret, membership) = match self.mounted.first() {
            Some(Mounted { file, .. }) => (
                file.root.secret,
                Membership { epoch: 0, promised: 0, ..file.root.membership.clone() },
            ),
            None => {
                let secret =
                    u128::from(self.host.random()?) << 64 | u128::from(self.host.random()?);
                let sizes: Vec<_> =
                    drives.iter().map(|(salt, geometry)| (*salt, geometry.size_bytes)).collect();
                (secret.to_le_bytes(), Membership::new(&sizes))
            }
        };
        for (Vacant { spec, device, .. }, (salt, geometry)) in
            std::mem::take(&mut self.vacant).into_iter().zip(drives)
        {
            let device = device.map_or_else(|| self.open(&spec, Access::Create), Ok)?;
            let root = Root::new(salt, secret, geometry, membership.clone(), self.host.now());
            let file = Provisioner::claim(&*device, self.host)?.format(root)?;
            self.mounted.push(Mounted { spec, device, file });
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
        Ok(Self { config, host, mounted: Vec::new(), vacant: Vec::new(), unusable: Vec::new() })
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
        let unused = match device.as_deref() {
            Some(device) => Provisioner::new(device, self.host)?.examine(),
            None => Ok(None),
        };
        match unused {
            Ok(unused) => self.vacant.push(Vacant { spec: spec.clone(), device, unused }),
            Err(error) if is_the_drives_fault(&error) => self.unusable.push(error),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Refuses a drive that another host is using.
    fn check_quiet(&self) -> Result<()> {
        let with_roots =
            self.vacant.iter().filter_map(|one| one.device.as_deref().zip(one.unused.as_ref()));
        let mut watched = with_roots
            .filter(|(device, file)| device.info().shared && file.root.has_run())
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
        self.host.open(spec, self.config.open_options(access))
    }
}

/// SPDK starts once, and on huge pages only for a PCIe device.
fn in_opening_order(config: &Config) -> Vec<&DeviceSpec> {
    let mut specs: Vec<_> = config.devices.iter().collect();
    specs.sort_by_key(|spec| spec.as_pci().is_none());
    specs
}

/// Judges an error from reading a drive's root.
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
