//! Verifies a store: its drives, their roots, the chain of each log, and then each segment.

use std::cell::RefCell;

use super::audit::Audit;
use super::findings::{Cost, Damage, Finding, Verdict};
use super::subject::{Member, Subject};
use crate::config::Config;
use crate::error::Result;
use crate::format::root::{Found, ROOT_BYTES, Root, State};
use crate::format::{Address, Sequence};
use crate::host::{Host, System};
use crate::placement::Census;
use crate::recovery::rehearsal::Outline;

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
    let mut subject = Subject::open(config, host, |done| progress(done * RECOVERY_SHARE))?;
    let crashed = subject.roots().iter().any(|root| root.state != State::Stopped);
    let verdict = RefCell::new(Verdict { crashed, ..Verdict::default() });
    check_membership(&subject, &mut verdict.borrow_mut());
    let report = |done| progress(RECOVERY_SHARE + done * (1.0 - RECOVERY_SHARE));
    subject.walk(report, async |member, done| {
        check_root_copies(member, &verdict).await;
        for (partition, log) in (0..).zip(&member.logs) {
            check_gaps(member, partition, log, &mut verdict.borrow_mut());
        }
        member
            .each_stretch(done, async |stretch| Audit::run(member, stretch, &verdict).await)
            .await;
    })?;
    let mut verdict = verdict.into_inner();
    verdict.trim();
    Ok(verdict)
}

fn check_membership(subject: &Subject<'_>, verdict: &mut Verdict) {
    let roots = subject.roots();
    let census = Census::new(&roots);
    let mut add = |drive, damage| {
        verdict.add(Finding { drive, offset: None, partition: None, damage, cost: Cost::Drive });
    };
    for salt in &census.newest.membership.members {
        if roots.iter().all(|root| root.salt != *salt) {
            add(format!("drive {:016x}", salt.0), Damage::MissingDrive);
        }
    }
    for member in &subject.members {
        if census.is_forked() {
            add(member.name(), Damage::ForkedDrive);
        } else if census.is_stale(&member.root) {
            add(member.name(), Damage::StaleDrive);
        }
    }
}

async fn check_root_copies(member: &Member, verdict: &RefCell<Verdict>) {
    for offset in [0, ROOT_BYTES as u64] {
        let copy = member.lane.io().fetch(Address(offset), ROOT_BYTES).await;
        // A crash between the two writes leaves one copy behind, but never by more than one.
        let is_sound = matches!(copy.map(|bytes| Root::find(&bytes)), Ok(Found::Root { root, .. })
            if root.salt == member.root.salt && member.root.counter.abs_diff(root.counter) <= 1);
        if !is_sound {
            verdict.borrow_mut().add(Finding {
                drive: member.name(),
                offset: Some(offset),
                partition: None,
                damage: Damage::RootCopy,
                cost: Cost::Nothing,
            });
        }
    }
}

/// Reports each run of segments that recovery needed and the survey did not find. Nothing says
/// where they were.
fn check_gaps(member: &Member, partition: u16, log: &Outline, verdict: &mut Verdict) {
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
