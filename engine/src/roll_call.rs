//! Decides whether the drives that are present may serve, and agrees their membership.

use crate::config::Config;
use crate::device::Access;
use crate::error::{Error, Result};
use crate::format::Generation;
use crate::format::membership::Membership;
use crate::format::root::{Root, State};
use crate::host::Host;
use crate::ids::Ids;
use crate::muster::{Mounted, Muster};
use crate::placement::Census;
use crate::provision::Provisioner;
use crate::root_file::RootFile;

/// The drives of a store that is about to start, with its membership in each root.
pub(crate) struct Roll {
    pub drives: Vec<Mounted>,
    pub missing: usize,
    pub ids: Ids,
}

impl Roll {
    /// Opens a store to serve, or makes one if all its devices are blank.
    pub fn call(config: &Config, host: &dyn Host) -> Result<Self> {
        let mut muster = Muster::new(config, host, Access::Write)?;
        if muster.mounted.is_empty() {
            muster.unusable.pop().map_or(Ok(()), Err)?;
            muster.check_sizes()?;
            if !config.auto_format {
                muster.check_blank()?;
            }
            muster.format_vacant(true)?;
        }
        muster.check_sizes()?;

        let roots: Vec<_> = muster.mounted.iter().map(|drive| &drive.file.root).collect();
        let census = Census::new(&roots);
        let (members, others): (Vec<_>, Vec<_>) =
            muster.mounted.iter().cloned().partition(|drive| census.is_member(&drive.file.root));
        let strangers = others
            .iter()
            .map(|drive| &drive.spec)
            .chain(muster.vacant.iter().map(|vacant| &vacant.spec));
        let mut absences: Vec<_> = muster.unusable.iter().map(Error::to_string).collect();
        absences.extend(strangers.map(|spec| format!("{spec} is not a drive of this store")));
        if let Some(last) =
            absences.last().filter(|_| absences.len() > census.missing() || members.is_empty())
        {
            return Err(Error::Invalid(format!(
                "{last}; leave it out, or add it with `windrow resize`"
            )));
        }
        absences.iter().for_each(|absence| tracing::warn!("{absence}"));
        judge(config, &census, &members)?;
        Self::agree(members, &census, host, true)
    }

    /// Takes the first step of agreeing the next membership. Starting the drives takes the second.
    pub fn agree(
        mut drives: Vec<Mounted>,
        census: &Census<'_>,
        host: &dyn Host,
        go_home: bool,
    ) -> Result<Self> {
        let ceiling = drives.iter().map(|drive| drive.file.root.id_ceiling).max().unwrap_or(0);
        let number = |drive: &Mounted| drive.file.root.membership.number_of(drive.file.root.salt);
        let side = drives.iter().filter_map(number).min().filter(|_| census.missing() > 0);
        let ids = Ids::resume(ceiling, side);
        let membership = census.next(Generation(ids.take(0)), host.random()?, go_home);
        for Mounted { file: RootFile { root, .. }, .. } in &mut drives {
            // Once it has promised, only this mark shows that it was away. It has missed any
            // delayed clearing too.
            if census.is_stale(root) {
                (root.state, root.clear_at) = (State::Stale, census.newest.clear_at);
            } else if census.is_forked() {
                root.clear_at = census.newest.clear_at;
            }
        }
        // The promise also tells other hosts that a drive is taken.
        if membership.members.len() > 1 || drives.len() > 1 || drives[0].device.info().shared {
            promise(&mut drives, &membership, host)?;
        }
        drives.iter_mut().for_each(|drive| drive.file.root.membership = membership.clone());
        Ok(Self { drives, missing: census.missing(), ids })
    }
}

/// Records on every drive that it is present for `next`, and changes nothing else.
pub(crate) fn promise(drives: &mut [Mounted], next: &Membership, host: &dyn Host) -> Result<()> {
    drives.iter_mut().try_for_each(|Mounted { device, file, .. }| {
        file.root.membership.promised = next.epoch;
        Provisioner::claim(&**device, host)?.write_root(file)
    })
}

/// Refuses to start where that would give up keys that may not be given up, and says which are.
fn judge(config: &Config, census: &Census<'_>, members: &[Mounted]) -> Result<()> {
    let (missing, all) = (census.missing(), census.newest.membership.members.len());
    let is_stale = |drive: &&Mounted| census.is_stale(&drive.file.root);
    let stale = members.iter().find(is_stale).map(|drive| &drive.spec);
    let refusal = if !config.evict && missing > 0 {
        format!(
            "{missing} of the store's {all} drives are missing, and -M gives up no keys; name them \
             all, or give up the missing ones with `windrow resize --forget-missing`"
        )
    } else if !config.evict && census.is_forked() {
        "these drives have been started apart, so their keys are in doubt; start without -M once, \
         which empties them"
            .to_owned()
    } else if let Some(spec) = stale.filter(|_| !config.evict) {
        format!(
            "the store has run without {spec}, so what that holds is stale; take it back with \
             `windrow resize`, which keeps the other drives' keys"
        )
    } else if !census.may_start() && !config.start_empty {
        format!(
            "{missing} of the store's {all} drives are missing, so the others may have been \
             superseded; name a majority of them, or empty the cache with --start-empty"
        )
    } else {
        report(census, stale.map(ToString::to_string));
        return Ok(());
    };
    Err(Error::Invalid(refusal))
}

fn report(census: &Census<'_>, stale: Option<String>) {
    let Root { membership, .. } = census.newest;
    if census.missing() > 0 {
        let (missing, all) = (census.missing(), membership.members.len());
        tracing::warn!(
            "{missing} of the store's {all} drives are missing; serving without their keys"
        );
    }
    if census.is_forked() {
        tracing::warn!("these drives have been started apart, so the cache starts empty");
    } else if let Some(name) = stale {
        tracing::warn!("the store has run without {name}, so that drive comes back empty");
    }
}
