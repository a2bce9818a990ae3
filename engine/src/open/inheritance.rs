//! Opens a store that another program has stopped and handed over: on that program's descriptors,
//! and with its index if that still fits.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::discovery::Discovery;
use super::memory_plan::MemoryPlan;
use super::outline::{Outline, is_near};
use super::quorum::Quorum;
use crate::base::clock::Now;
use crate::base::config::Config;
use crate::base::device_spec::DeviceSpec;
use crate::base::error::{Doing, Error, Result};
use crate::base::memory_file::MemoryFile;
use crate::device::host::Host;
use crate::device::{self, Access, Descriptors, Device, OpenOptions};
use crate::format::superblock::Superblock;
use crate::index::Index;
use crate::state::drive::Drive;
use crate::state::partition::PartitionSnapshot;
use crate::state::store::StoreState;
use crate::state::tenant::AccountSnapshot;

/// A program that finds another layout rebuilds the index. It must rise with any change to how a
/// table places its entries, or to what a [`Snapshot`] holds or means.
const SNAPSHOT_LAYOUT: u8 = 3;

/// A store that has been stopped, on its way to another program.
#[derive(Debug)]
pub struct Handover {
    /// What the store says of itself.
    pub bytes: Vec<u8>,
    /// The descriptors of its devices and its index. They must arrive in this order.
    pub files: Vec<OwnedFd>,
}

/// What recovery would otherwise rebuild.
#[derive(Serialize, Deserialize)]
pub(crate) struct Snapshot {
    /// By drive, and then by partition.
    pub drives: Vec<Vec<PartitionSnapshot>>,
    pub accounts: Vec<AccountSnapshot>,
}

/// A snapshot, and the file that its indexes are in.
pub(crate) type Inherited = (Snapshot, MemoryFile);

impl Snapshot {
    fn of(store: &StoreState) -> Option<Self> {
        let drive =
            |drive: &Drive| drive.partitions().iter().map(|one| one.lock().snapshot()).collect();
        Some(Self {
            drives: store.drives().iter().map(drive).collect::<Option<_>>()?,
            accounts: store.tenants().map(|tenants| tenants.snapshots()).unwrap_or_default(),
        })
    }

    pub(super) fn fits(&self, plan: &MemoryPlan) -> bool {
        self.drives.iter().zip(&plan.index_buckets).all(|(partitions, &planned)| {
            let capacity = |one: &PartitionSnapshot| Index::capacity_of(one.index.buckets_max());
            partitions.iter().all(|one| is_near(capacity(one), Index::capacity_of(planned)))
        })
    }
}

impl Handover {
    /// Every worker must have been closed.
    pub(crate) fn of(store: &StoreState, plan: &MemoryPlan) -> Result<Self> {
        if let Some(drive) = store.drives().iter().find(|one| one.stopped_at_counter().is_none()) {
            return Err(Error::Failed(drive.name().to_owned()));
        }
        let (mut bytes, file) = (Outline::of(store, plan).encode(), store.index_memory().file());
        let snapshot =
            file.filter(|_| store.upkeep().is_at_rest()).and_then(|_| Snapshot::of(store));
        let mut copy = || {
            let mut files = Vec::new();
            for drive in store.drives() {
                files.extend(drive.device().descriptors()?.into_iter().flatten());
            }
            if let Some((snapshot, file)) = snapshot.as_ref().zip(file) {
                files.push(file.as_fd().try_clone_to_owned()?);
                let encoded = postcard::to_allocvec(&(SNAPSHOT_LAYOUT, snapshot));
                bytes.extend(encoded.expect("it has only plain fields"));
            }
            io::Result::Ok(files)
        };
        let files =
            copy().doing(|| "copy the store's descriptors (raise `ulimit -n`)".to_owned())?;
        Ok(Self { bytes, files })
    }

    /// Opens the drives. The configuration that is returned is the one to assemble them with.
    pub(crate) fn open(
        self,
        config: &Config,
        host: &dyn Host,
    ) -> Result<(Config, Quorum, Option<Inherited>)> {
        let (outline, rest) = Outline::decode(&self.bytes)?;
        let mut config = outline.restrict(config);
        let number =
            |spec: &DeviceSpec| outline.drives.iter().position(|one| one.name == spec.to_string());
        config.devices.sort_by_key(number);
        let mut files = self.files;
        let file = if rest.is_empty() { None } else { files.pop() };
        let mut files = files.into_iter();
        let paths = config.devices.iter().filter(|spec| spec.as_path().is_some());
        let descriptors =
            paths.map_while(|spec| Some((spec.clone(), [files.next()?, files.next()?])));
        let heir =
            Heir { host, outline: &outline, descriptors: RefCell::new(descriptors.collect()) };

        let discovery = Discovery::new(&config, &heir, Access::Write)?;
        let stored = discovery.members.iter().map(|drive| &drive.file.superblock);
        let is_untouched =
            stored.clone().filter(|one| heir.has_written(one)).count() == outline.drives.len();
        let shares = stored.map(|one| one.membership.shares.clone()).next();
        let quorum = Quorum::among(discovery, &config, &heir)?;
        let is_valid = is_untouched
            && Some(&quorum.drives[0].file.superblock.membership.shares) == shares.as_ref();
        let snapshot = rest.strip_prefix(&[SNAPSHOT_LAYOUT]).filter(|_| is_valid);
        let snapshot = snapshot.and_then(|bytes| postcard::from_bytes(bytes).ok());
        Ok((config, quorum, snapshot.zip(file.and_then(|file| MemoryFile::adopt(file).ok()))))
    }
}

/// The host as the program that takes a store over finds it.
struct Heir<'a> {
    host: &'a dyn Host,
    outline: &'a Outline,
    descriptors: RefCell<Vec<(DeviceSpec, Descriptors)>>,
}

impl Host for Heir<'_> {
    fn open(&self, spec: &DeviceSpec, options: OpenOptions) -> Result<Arc<dyn Device>> {
        match self.descriptors.borrow_mut().extract_if(.., |(own, _)| own == spec).next() {
            Some((_, descriptors)) => device::adopt(spec, descriptors, options),
            None => self.host.open(spec, options),
        }
    }

    fn random(&self) -> Result<u64> {
        self.host.random()
    }

    fn now(&self) -> Now {
        self.host.now()
    }

    fn sleep(&self, duration: Duration) {
        self.host.sleep(duration);
    }

    fn has_written(&self, superblock: &Superblock) -> bool {
        let stored = Some((superblock.salt.0, superblock.counter));
        self.outline.drives.iter().any(|drive| drive.stopped_as == stored)
    }
}
