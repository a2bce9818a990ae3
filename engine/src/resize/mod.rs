//! Enlarges a stopped store, or changes its drives, and keeps its data.
//!
//! Keys that change drives are copied first, and mean nothing where they land until the new
//! membership is agreed. So a resize that is cut short leaves the store as it was or as it should
//! be, and can be run again.

mod mover;

use crate::config::Config;
use crate::device::{Access, DeviceSpec};
use crate::error::{Error, Result};
use crate::format::membership::Membership;
use crate::format::root::Root;
use crate::format::{Generation, Salt};
use crate::host::{Host, System};
use crate::muster::{Mounted, Muster};
use crate::placement::Census;
use crate::provision::{Provisioner, plan};
use crate::roll_call::{Roll, promise};
use crate::store::Store;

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
    /// Does it. `progress` is told the share of the copying that is done, from 0 to 1.
    pub fn run(&self, config: &Config, progress: &mut dyn FnMut(f64)) -> Result<()> {
        self.run_on(config, &System, progress)
    }

    pub(crate) fn run_on(
        &self,
        config: &Config,
        host: &dyn Host,
        progress: &mut dyn FnMut(f64),
    ) -> Result<()> {
        let devices = config.devices.iter().chain(&self.remove).cloned().collect();
        let all = Config { devices, ..config.for_tool() };
        let mut muster = Muster::new(&all, host, Access::Write)?;
        self.check(&muster)?;
        muster.check_blank()?;
        let mut sizes = Vec::new();
        for Mounted { spec, device, file } in &muster.mounted {
            let stored_bytes = file.root.geometry.size_bytes;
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
        for (Mounted { device, file, .. }, size_bytes) in muster.mounted.iter_mut().zip(sizes) {
            if size_bytes > file.root.geometry.size_bytes {
                Provisioner::claim(&**device, host)?.enlarge(file, size_bytes)?;
            }
        }
        let roots = muster.mounted.iter().map(|drive| &drive.file.root);
        let served_until_ms =
            roots.filter(|root| root.has_run()).map(|root| root.written_at.wall_ms).max();
        muster.format_vacant(true)?;

        let roots: Vec<_> = muster.mounted.iter().map(|drive| &drive.file.root).collect();
        let roll = Roll::agree(muster.mounted.clone(), &Census::new(&roots), host, false)?;
        let old = roll.drives[0].file.root.membership.clone();
        let staying = roll.drives.iter().filter(|drive| !self.removes(&drive.spec));
        let staying: Vec<_> = staying
            .map(|drive| (drive.file.root.salt, drive.file.root.geometry.size_bytes))
            .collect();
        let mut new = Membership { epoch: old.epoch + 1, promised: old.epoch + 1, ..old.clone() };
        new.regroup(&staying, Generation(roll.ids.take(0)));

        let (_, mut cores) = Store::start(&Config { served_until_ms, ..all.clone() }, roll, host)?;
        mover::move_keys(cores.remove(0).start(), &old, &new, host, progress)?;
        commit(muster.mounted, &old, &new, host)
    }

    fn removes(&self, spec: &DeviceSpec) -> bool {
        self.remove.contains(spec)
    }

    fn check(&self, muster: &Muster<'_>) -> Result<()> {
        let refuse = |message: String| Err(Error::Invalid(message));
        if let Some(error) = muster.unusable.first() {
            return refuse(format!(
                "{error}; if that drive is dead, leave it out and add --forget-missing"
            ));
        }
        if let Some(vacant) = muster.vacant.iter().find(|vacant| self.removes(&vacant.spec)) {
            return refuse(format!("{} is not a drive of this store; leave it out", vacant.spec));
        }
        if muster.mounted.is_empty() {
            return refuse(
                "none of these devices holds a store that has run; name its drives".to_owned(),
            );
        }
        if muster.mounted.len() + muster.vacant.len() == self.remove.len() {
            return refuse("no drive would be left; name one with --device".to_owned());
        }
        let roots: Vec<&Root> = muster.mounted.iter().map(|drive| &drive.file.root).collect();
        let census = Census::new(&roots);
        let (missing, all) = (census.missing(), census.newest.membership.members.len());
        if !census.has_majority() {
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
/// the old drives and the new can never both pass for the store.
fn commit(
    mut drives: Vec<Mounted>,
    old: &Membership,
    new: &Membership,
    host: &dyn Host,
) -> Result<()> {
    for Mounted { device, file, .. } in &mut drives {
        *file = Provisioner::new(&**device, host)?.reread()?;
    }
    promise(&mut drives, new, host)?;
    let order = |salt: Salt| (new.number_of(salt).is_some(), old.number_of(salt).is_none());
    drives.sort_by_key(|drive| order(drive.file.root.salt));
    drives.iter_mut().try_for_each(|Mounted { device, file, .. }| {
        file.root.membership = new.clone();
        Provisioner::claim(&**device, host)?.write_root(file)
    })
}
