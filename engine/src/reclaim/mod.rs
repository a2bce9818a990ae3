//! Makes room in the log and the index, oldest segment first.
//!
//! In that order a key's older records always die before its newer ones, so a tombstone is never
//! copied. A retired segment is reused only after its copies, and then a root without it, are
//! durable.

mod policy;
#[cfg(test)]
mod tests;
mod victim;

pub(crate) use policy::Policy;
use policy::{Job, JobKind};
use victim::Victim;

use crate::format::Sequence;
use crate::lane::Lane;
use crate::task::{unless, until};

/// One core's reclaimer for one drive. Whichever core first sees the need does the work.
pub(crate) async fn run(lane: Lane) {
    // The reads of a failed drive end with errors that say nothing of its records.
    unless(|| lane.drive().has_failed(), work(&lane)).await;
}

async fn work(lane: &Lane) {
    let drive = lane.drive();
    until(|| lane.store().recovery.is_ready().then_some(())).await;
    loop {
        until(|| drive.take_reclaim_wish().then_some(())).await;
        let Some(job) = drive.policy.lock().claim(drive, lane.seconds(), lane.store().config.evict)
        else {
            continue;
        };
        match job.kind {
            JobKind::Sweep => sweep(lane, job).await,
            JobKind::Compact | JobKind::Evict => retire_oldest(lane, job).await,
        }
        drive.policy.lock().finish(drive, job);
        drive.want_reclaim();
        lane.store().wake_waiters();
        lane.pause().await;
    }
}

async fn retire_oldest(lane: &Lane, job: Job) {
    let drive = lane.drive();
    let partition = &drive.partitions[job.partition];
    let sequence = partition.lock().log.tail();
    // Only a crowded index makes the open segment a victim.
    lane.patiently(|| {
        let log = &mut partition.lock().log;
        if log.is_open(sequence) {
            log.seal(drive).ok()?;
        }
        (log.is_written(sequence) || log.member(sequence).is_none()).then_some(())
    })
    .await;
    if let Some(victim) = Victim::new(lane, job, sequence) {
        if victim.empty().await.is_err() {
            tracing::error!(
                "{} has no free segment to reclaim with, so it takes no changes; enlarge it with `windrow resize`",
                drive.name()
            );
            return drive.fullness.exhaust(0);
        }
        let log = &mut partition.lock().log;
        // A clearing may have retired it meanwhile.
        if log.tail() == sequence {
            log.retire_oldest();
            lane.counters().reclaimed_segments.add(1);
        }
    }
}

async fn sweep(lane: &Lane, job: Job) {
    let partition = &lane.drive().partitions[job.partition];
    let mut sequence: Sequence = partition.lock().log.tail();
    while partition.lock().log.is_written(sequence) {
        let Some(victim) = Victim::new(lane, job, sequence) else { break };
        victim.drop_expired().await;
        sequence = sequence.next();
    }
    partition.lock().swept_at = lane.seconds();
}
