//! Verifies a store: its drives, their superblocks, the chain of each log, and then each segment.

use std::cell::RefCell;

use super::audit::Audit;
use super::findings::{Cost, Damage, Finding, Verdict};
use super::offline_store::{OfflineDrive, OfflineStore};
use crate::background::recovery::dry_run::RecoveredLog;
use crate::base::config::Config;
use crate::base::error::Result;
use crate::device::host::{Host, System};
use crate::format::superblock::{Found, SUPERBLOCK_BYTES, State, Superblock};
use crate::format::{Address, Sequence};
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
        for (partition, log) in (0..).zip(&member.logs) {
            check_gaps(member, partition, log, &mut verdict.borrow_mut());
        }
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
    for offset in [0, SUPERBLOCK_BYTES as u64] {
        let copy = member.cx.io().fetch(Address(offset), SUPERBLOCK_BYTES).await;
        // A crash between the two writes leaves one copy behind, but its counter is never off by
        // more than one.
        let is_sound = matches!(copy.map(|bytes| Superblock::find(&bytes)), Ok(Found::Superblock { superblock, .. })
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

/// Reports each run of segments that recovery needed and the survey did not find. Their offsets are
/// unknown.
fn check_gaps(member: &OfflineDrive, partition: u16, log: &RecoveredLog, verdict: &mut Verdict) {
    let sequences = log.links.iter().map(|link| link.codec.identity.sequence);
    let dropped = sequences.take_while(|&sequence| sequence < log.kept.tail);
    let mut expected: Sequence = log.found.tail;
    for sequence in dropped.chain([log.kept.tail]) {
        if sequence > expected {
            verdict.add(Finding {
                drive: member.name(),
                offset: None,
                partition: Some(partition),
                damage: Damage::Chain,
                cost: Cost::OlderItems,
            });
        }
        expected = sequence.next();
    }
}
