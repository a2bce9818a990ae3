//! Enlarges a stopped store, or changes its drives, and keeps its data.
//!
//! Keys that change drives are copied first, and the copies are ignored until the new membership is
//! agreed. So a resize that is cut short leaves the store as it was or as it should be, and can be
//! run again.

mod at_start;
mod mover;
mod replacement;

pub use at_start::resize_and_open;
pub(super) use replacement::leftover_of;

use crate::api::store::Store;
use crate::base::config::{Config, ShareCounts};
use crate::base::device_spec::DeviceSpec;
use crate::base::error::{Error, Result};
use crate::device::Access;
use crate::device::host::{Host, System};
use crate::format::membership::{Membership, SHARES};
use crate::format::superblock::Superblock;
use crate::format::{Generation, Salt};
use crate::log::superblock::SuperblockFile;
use crate::open::discovery::{Discovery, StoreDevice};
use crate::open::placement::PresentDrives;
use crate::open::provision::{Provisioner, plan};
use crate::open::quorum::{Quorum, promise};

/// What a resize does besides giving the store the devices, and the sizes, of its [`Config`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Resize {
    /// Drives to move the keys off.
    pub remove: Vec<DeviceSpec>,
    /// Gives up the drives that are missing, and their keys.
    pub forget_missing: bool,
}

impl Resize {
    /// Resizes the store. `progress` is told the share of the copying that is done, from 0 to 1.
    pub fn run(&self, config: &Config, progress: &mut dyn FnMut(f64)) -> Result<()> {
        self.apply(&config.for_tool(), &System, progress)
    }

    /// If `config` evicts, the store is a cache: it keeps what fits, and without a majority of its
    /// drives it keeps nothing. Otherwise a resize that would lose a key is refused.
    pub(crate) fn apply(
        &self,
        config: &Config,
        host: &dyn Host,
        progress: &mut dyn FnMut(f64),
    ) -> Result<()> {
        let devices = config.devices.iter().chain(&self.remove).cloned().collect();
        let all = Config { devices, ..config.clone() };
        let mut discovery = Discovery::new(&all, host, Access::Write)?;
        self.check(&discovery, config.evict)?;
        discovery.check_blank()?;
        let mut sizes = Vec::new();
        for StoreDevice { spec, device, file } in &discovery.members {
            let stored_bytes = file.superblock.geometry.size_bytes;
            let wanted = spec.size_bytes.unwrap_or(device.info().size_bytes);
            let size_bytes =
                if self.removes(spec) { stored_bytes } else { plan(spec, wanted)?.size_bytes };
            if size_bytes < stored_bytes {
                return Err(Error::Invalid(format!(
                    "{spec} holds {stored_bytes} bytes and cannot shrink; add a smaller drive, and \
                     take this one out with --remove"
                )));
            }
            sizes.push(size_bytes);
        }
        for (StoreDevice { device, file, .. }, size_bytes) in
            discovery.members.iter_mut().zip(sizes)
        {
            if size_bytes > file.superblock.geometry.size_bytes {
                Provisioner::claim(&**device, host)?.enlarge(file, size_bytes)?;
            }
        }
        let superblocks = discovery.members.iter().map(|drive| &drive.file.superblock);
        let served_until_ms = superblocks
            .filter(|superblock| superblock.has_run())
            .map(|superblock| superblock.written_at.wall_ms)
            .max();
        discovery.format_candidates(true)?;

        let superblocks: Vec<_> =
            discovery.members.iter().map(|drive| &drive.file.superblock).collect();
        let quorum = Quorum::agree(
            discovery.members.clone(),
            &PresentDrives::new(&superblocks),
            host,
            false,
        )?;
        let old = quorum.drives[0].file.superblock.membership.clone();
        let staying = quorum.drives.iter().filter(|drive| !self.removes(&drive.spec));
        let staying: Vec<_> = staying
            .map(|StoreDevice { spec, file: SuperblockFile { superblock, .. }, .. }| {
                (superblock.salt, spec.final_bytes.unwrap_or(superblock.geometry.size_bytes))
            })
            .collect();
        let mut new = Membership { epoch: old.epoch + 1, promised: old.epoch + 1, ..old.clone() };
        new.regroup(&staying, Generation(quorum.ids.take(0)));

        let counts = |drive: &StoreDevice| {
            let salt = drive.file.superblock.salt;
            let held = |by: &Membership| (0..SHARES).filter(|&n| by.holder(n) == salt).count();
            ShareCounts { before: held(&old), after: held(&new) }
        };
        let resizing = Some(quorum.drives.iter().map(counts).collect());
        let moving = Config { served_until_ms, resizing, ..all.clone() };
        let (_, mut workers) = Store::with_quorum(&moving, quorum, host)?;
        mover::move_keys(workers.remove(0).start(), &old, &new, host, progress)?;
        commit(discovery.members, &old, &new, host)
    }

    fn removes(&self, spec: &DeviceSpec) -> bool {
        self.remove.contains(spec)
    }

    fn check(&self, discovery: &Discovery<'_>, is_cache: bool) -> Result<()> {
        let refuse = |message: String| Err(Error::Invalid(message));
        if let Some(error) = discovery.unusable.first() {
            return refuse(format!(
                "{error}; if that drive is dead, leave it out and add --forget-missing"
            ));
        }
        if let Some(candidate) =
            discovery.candidates.iter().find(|candidate| self.removes(&candidate.spec))
        {
            return refuse(format!(
                "{} is not a drive of this store; leave it out",
                candidate.spec
            ));
        }
        if discovery.members.is_empty() {
            return refuse(
                "none of these devices holds a store that has run; name its drives".to_owned(),
            );
        }
        if discovery.members.len() + discovery.candidates.len() == self.remove.len() {
            return refuse("no drive would be left; name one with --device".to_owned());
        }
        let superblocks: Vec<&Superblock> =
            discovery.members.iter().map(|drive| &drive.file.superblock).collect();
        let present = PresentDrives::new(&superblocks);
        let (missing, all) = (present.missing(), present.newest.membership.members.len());
        if !present.has_majority() && !is_cache {
            return refuse(format!(
                "these drives are not a majority of one run of the store ({missing} of {all} are \
                 missing); name more, or first serve from them with --start-empty"
            ));
        }
        if missing > 0 && !self.forget_missing {
            return refuse(format!(
                "{missing} of the store's {all} drives are missing; name each with --device or \
                 --remove, or give up their keys with --forget-missing"
            ));
        }
        Ok(())
    }
}

/// Agrees the new membership. Drives that leave are told first and drives that join last, so that
/// the old drives and the new can never both have a majority.
fn commit(
    mut drives: Vec<StoreDevice>,
    old: &Membership,
    new: &Membership,
    host: &dyn Host,
) -> Result<()> {
    for StoreDevice { device, file, .. } in &mut drives {
        *file = Provisioner::new(&**device, host)?.reread()?;
    }
    promise(&mut drives, new, host)?;
    let order = |salt: Salt| (new.number_of(salt).is_some(), old.number_of(salt).is_none());
    drives.sort_by_key(|drive| order(drive.file.superblock.salt));
    drives.iter_mut().try_for_each(|StoreDevice { device, file, .. }| {
        file.superblock.membership = new.clone();
        Provisioner::claim(&**device, host)?.write_superblock(file)
    })
}
