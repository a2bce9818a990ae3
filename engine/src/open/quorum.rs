//! The quorum: decides whether the drives that are present may serve, and agrees their membership.

use std::time::Duration;

use crate::base::config::Config;
use crate::base::error::{Error, Result};
use crate::base::ids::Ids;
use crate::device::Access;
use crate::device::host::Host;
use crate::format::Generation;
use crate::format::membership::Membership;
use crate::format::superblock::{State, Superblock};
use crate::log::ownership::LEASE_US;
use crate::log::superblock::SuperblockFile;
use crate::open::discovery::{Discovery, StoreDevice, may_have_owner};
use crate::open::placement::PresentDrives;
use crate::open::provision::Provisioner;

/// The drives of a store that is about to start, with its membership in each superblock.
pub(crate) struct Quorum {
    pub drives: Vec<StoreDevice>,
    pub missing: usize,
    pub ids: Ids,
}

impl Quorum {
    /// Opens a store to serve, or makes one if all its devices are blank.
    pub fn gather(config: &Config, host: &dyn Host) -> Result<Self> {
        Self::among(Discovery::new(config, host, Access::Write)?, config, host)
    }

    /// Like [`Self::gather`], for devices that are open already.
    pub fn among(mut discovery: Discovery<'_>, config: &Config, host: &dyn Host) -> Result<Self> {
        if discovery.members.is_empty() {
            discovery.unusable.pop().map_or(Ok(()), Err)?;
            if !config.auto_format {
                discovery.check_blank()?;
            }
            discovery.format_candidates(true)?;
        }
        discovery.check_sizes()?;

        let superblocks: Vec<_> =
            discovery.members.iter().map(|drive| &drive.file.superblock).collect();
        let present = PresentDrives::new(&superblocks);
        let (members, others): (Vec<_>, Vec<_>) = discovery
            .members
            .iter()
            .cloned()
            .partition(|drive| present.is_member(&drive.file.superblock));
        let strangers = others
            .iter()
            .map(|drive| &drive.spec)
            .chain(discovery.candidates.iter().map(|candidate| &candidate.spec));
        let mut absences: Vec<_> = discovery.unusable.iter().map(Error::to_string).collect();
        absences.extend(strangers.map(|spec| format!("{spec} is not a drive of this store")));
        if let Some(last) =
            absences.last().filter(|_| absences.len() > present.missing() || members.is_empty())
        {
            return Err(Error::Invalid(format!(
                "{last}; leave it out, or add it with `windrow resize`"
            )));
        }
        absences.iter().for_each(|absence| tracing::warn!("{absence}"));
        check_may_start(config, &present, &members)?;
        Self::agree(members, &present, host, true)
    }

    /// Runs the first phase of agreeing the next membership, the promise. The second phase is the
    /// superblock that each drive writes when it starts.
    pub fn agree(
        mut drives: Vec<StoreDevice>,
        present: &PresentDrives<'_>,
        host: &dyn Host,
        go_home: bool,
    ) -> Result<Self> {
        let ceiling =
            drives.iter().map(|drive| drive.file.superblock.id_ceiling).max().unwrap_or(0);
        let number = |drive: &StoreDevice| {
            drive.file.superblock.membership.number_of(drive.file.superblock.salt)
        };
        let side = drives.iter().filter_map(number).min().filter(|_| present.missing() > 0);
        let ids = Ids::resume(ceiling, side);
        let membership = present.next(Generation(ids.take(0)), host.random()?, go_home);
        for StoreDevice { file: SuperblockFile { superblock, .. }, .. } in &mut drives {
            // Once a drive has promised the new epoch, only the stale state shows that it was away.
            // It may have missed a delayed clearing too.
            if present.is_stale(superblock) {
                (superblock.state, superblock.clear_at) = (State::Stale, present.newest.clear_at);
            } else if present.have_diverged() {
                superblock.clear_at = present.newest.clear_at;
            }
        }
        // The promise also tells other hosts that a drive is taken.
        if membership.members.len() > 1 || drives.len() > 1 || drives[0].device.info().shared {
            promise(&mut drives, &membership, host)?;
        }
        drives.iter_mut().for_each(|drive| drive.file.superblock.membership = membership.clone());
        Ok(Self { drives, missing: present.missing(), ids })
    }
}

/// Records on every drive that it is present for `next`, and changes nothing else.
pub(crate) fn promise(
    drives: &mut [StoreDevice],
    next: &Membership,
    host: &dyn Host,
) -> Result<()> {
    promise_once(drives, next, host)?;
    // A crashed owner's write that arrived after recovery would overwrite newer records. Each round
    // of the wait takes one lease, and shows other hosts that the drives are taken.
    let crashed = drives.iter().filter(|drive| drive.file.superblock.state != State::Stopped);
    let Some(window) = crashed.filter_map(|drive| drive.device.late_write_window()).max() else {
        return Ok(());
    };
    tracing::info!("waiting {} s for late writes from before the crash", window.as_secs());
    (0..window.as_micros() as u64 / LEASE_US).try_for_each(|_| promise_once(drives, next, host))
}

fn promise_once(drives: &mut [StoreDevice], next: &Membership, host: &dyn Host) -> Result<()> {
    let is_contested = |one: &StoreDevice| may_have_owner(&*one.device, &one.file.superblock, host);
    let contested: Vec<_> = (0..drives.len()).filter(|&at| is_contested(&drives[at])).collect();
    drives.iter_mut().try_for_each(|StoreDevice { device, file, .. }| {
        file.superblock.membership.promised = next.epoch;
        Provisioner::claim(&**device, host)?.write_superblock(file)
    })?;
    // A slow owner on another host may still write until its lease is over.
    if !contested.is_empty() {
        host.sleep(Duration::from_micros(LEASE_US));
    }
    (contested.into_iter().map(|at| &drives[at]))
        .try_for_each(|drive| Provisioner::new(&*drive.device, host)?.check_unchanged(&drive.file))
}

/// Refuses to start if that would lose keys that the settings do not allow losing. Otherwise logs
/// which keys are lost.
fn check_may_start(
    config: &Config,
    present: &PresentDrives<'_>,
    members: &[StoreDevice],
) -> Result<()> {
    let (missing, all) = (present.missing(), present.newest.membership.members.len());
    let is_stale = |drive: &&StoreDevice| present.is_stale(&drive.file.superblock);
    let stale = members.iter().find(is_stale).map(|drive| &drive.spec);
    let refusal = if !config.evict && missing > 0 {
        format!(
            "{missing} of the store's {all} drives are missing, and -M gives up no keys; name them \
             all, or give up the missing ones with `windrow resize --forget-missing`"
        )
    } else if !config.evict && present.have_diverged() {
        "these drives were used separately and have diverged; start once without -M, which \
         erases them"
            .to_owned()
    } else if let Some(spec) = stale.filter(|_| !config.evict) {
        format!(
            "the store has run without {spec}, so what that holds is stale; take it back with \
             `windrow resize`, which keeps the other drives' keys"
        )
    } else if !present.may_start() && !config.start_empty {
        format!(
            "{missing} of the store's {all} drives are missing, so the others may have been \
             superseded; name a majority of them, or empty the cache with --start-empty"
        )
    } else {
        report(present, stale.map(ToString::to_string));
        return Ok(());
    };
    Err(Error::Invalid(refusal))
}

fn report(present: &PresentDrives<'_>, stale: Option<String>) {
    let Superblock { membership, .. } = present.newest;
    if present.missing() > 0 {
        let (missing, all) = (present.missing(), membership.members.len());
        tracing::warn!(
            "{missing} of the store's {all} drives are missing; serving without their keys"
        );
    }
    if present.have_diverged() {
        tracing::warn!(
            "these drives were used separately and have diverged, so the cache starts empty"
        );
    } else if let Some(name) = stale {
        tracing::warn!("the store has run without {name}, so that drive comes back empty");
    }
}
