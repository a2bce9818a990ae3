//! Verifies a store: its drives, their superblocks, the chain of each log, and then each segment.

use std::cell::RefCell;

use super::audit::Audit;
use super::findings::{Cost, Damage, Finding, Verdict};
use super::offline_store::{OfflineDrive, OfflineStore};
use crate::base::config::Config;
use crate::base::error::Result;
use crate::device::host::{Host, System};
use crate::format::Address;
use crate::format::superblock::{SUPERBLOCK_BYTES, State, Superblock};
use crate::open::placement::PresentDrives;

/// Recovery reads only summaries, so it is about this share of the work.
const RECOVERY_SHARE: f64 = 0.1;

/// Reads all of a stopped store's logs. An error means that it could not be checked. `progress` is
/// told the share that is done, from 0 to 1.
pub fn check(config: &Config, progress: &mut dyn FnMut(f64)) -> Result<Verdict> {
    check_on(config, &System, progress)
}

pub(crate) fn check_on(
    config: &Config,
    host: &dyn Host,
    progress: &mut dyn FnMut(f64),
) -> Result<Verdict> {
    let mut store = OfflineStore::open(config, host, |done| progress(done * RECOVERY_SHARE))?;
    let crashed = store.superblocks().iter().any(|superblock| superblock.state != State::Stopped);
    let verdict = RefCell::new(Verdict { crashed, ..Verdict::default() });
    check_membership(&store, &mut verdict.borrow_mut());
    let report = |done| progress(RECOVERY_SHARE + done * (1.0 - RECOVERY_SHARE));
    store.for_each_drive(report, async |member, done| {
        check_superblock_copies(member, &verdict).await;
        check_chains(member, &mut verdict.borrow_mut());
        member
            .each_segment(done, async |segment| Audit::run(member, segment, &verdict).await)
            .await;
    })?;
    let mut verdict = verdict.into_inner();
    verdict.trim();
    Ok(verdict)
}

fn check_membership(store: &OfflineStore<'_>, verdict: &mut Verdict) {
    let superblocks = store.superblocks();
    let present = PresentDrives::new(&superblocks);
    let mut add = |drive, damage| {
        verdict.add(Finding { drive, offset: None, partition: None, damage, cost: Cost::Drive });
    };
    for salt in &present.newest.membership.members {
        if superblocks.iter().all(|superblock| superblock.salt != *salt) {
            add(format!("drive {:016x}", salt.0), Damage::MissingDrive);
        }
    }
    for member in &store.members {
        if present.have_diverged() {
            add(member.name(), Damage::ForkedDrive);
        } else if present.is_stale(&member.superblock) {
            add(member.name(), Damage::StaleDrive);
        }
    }
}

async fn check_superblock_copies(member: &OfflineDrive, verdict: &RefCell<Verdict>) {
    for Address(offset) in member.superblock.copies() {
        let copy = member.cx.io().fetch(Address(offset), SUPERBLOCK_BYTES).await;
        // A crash between the two writes leaves one copy behind, but its counter is never off by
        // more than one.
        let is_sound = matches!(copy.map(|bytes| Superblock::decode(&bytes)), Ok(Some(superblock))
            if superblock.salt == member.superblock.salt && member.superblock.counter.abs_diff(superblock.counter) <= 1);
        if !is_sound {
            verdict.borrow_mut().add(Finding {
                drive: member.name(),
                offset: Some(offset),
                partition: None,
                damage: Damage::SuperblockCopy,
                cost: Cost::Nothing,
            });
        }
    }
}

/// Reports a damaged journal, and each run of segments that recovery needed and the survey did not
/// find. Their offsets are unknown.
fn check_chains(member: &OfflineDrive, verdict: &mut Verdict) {
    let mut add = |partition, damage, cost| {
        verdict.add(Finding { drive: member.name(), offset: None, partition, damage, cost });
    };
    if member.recovered.has_damaged_journal {
        add(None, Damage::Journal, Cost::Drive);
    }
    for (partition, logs) in (0..).zip(&member.recovered.logs) {
        (0..logs.gaps).for_each(|_| add(Some(partition), Damage::Chain, Cost::OlderItems));
    }
}
