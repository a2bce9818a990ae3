//! Makes room in the log and the index, oldest segment first.
//!
//! In that order a key's older records always die before its newer ones, so a tombstone is never
//! copied. A retired segment is reused only after the records copied from it are durable, and then
//! a superblock whose tail is past it.

mod policy;
mod victim;

use parking_lot::Mutex;
pub(super) use policy::Policy;
use policy::{Job, JobKind};
use victim::Victim;

use crate::base::task::{unless, until};
use crate::format::Sequence;
use crate::state::context::DriveContext;

/// One core's reclaimer for one drive. Whichever core first sees the need does the work.
pub(super) async fn run(cx: &DriveContext, policy: &Mutex<Policy>) {
    // The reads of a failed drive end with errors that say nothing of its records.
    unless(|| cx.drive().has_failed(), work(cx, policy)).await;
}

async fn work(cx: &DriveContext, policy: &Mutex<Policy>) {
    let drive = cx.drive();
    until(|| cx.store().is_ready().then_some(())).await;
    loop {
        until(|| drive.allocator().take_reclaim_request().then_some(())).await;
        let Some(job) = policy.lock().claim(cx.store(), drive, cx.seconds()) else {
            continue;
        };
        match job.kind {
            JobKind::Sweep => sweep(cx, policy, job).await,
            JobKind::Compact | JobKind::Evict => retire_oldest(cx, policy, job).await,
        }
        policy.lock().finish(drive, job);
        drive.allocator().want_reclaim();
        cx.store().cores().wake_waiters();
        cx.pause().await;
    }
}

async fn retire_oldest(cx: &DriveContext, policy: &Mutex<Policy>, job: Job) {
    let drive = cx.drive();
    let partition = &drive.partitions()[job.partition];
    let sequence = partition.lock().log().tail();
    // Only a crowded index makes the open segment a victim.
    cx.wait_until(|| {
        let mut guard = partition.lock();
        let log = guard.log_mut();
        if log.is_open(sequence) {
            log.seal().ok()?;
        }
        (log.is_written(sequence) || log.member(sequence).is_none()).then_some(())
    })
    .await;
    if let Some(victim) = Victim::new(cx, policy, job, sequence) {
        if victim.evacuate().await.is_err() {
            tracing::error!(
                "{} has no free segment to reclaim with, so it takes no changes; enlarge it with `windrow resize`",
                drive.name()
            );
            return drive.fullness().exhaust(0);
        }
        let mut guard = partition.lock();
        let log = guard.log_mut();
        // A clearing may have retired it meanwhile.
        if log.tail() == sequence {
            log.retire_oldest();
            cx.counters().reclaimed_segments.add(1);
        }
    }
}

async fn sweep(cx: &DriveContext, policy: &Mutex<Policy>, job: Job) {
    let partition = &cx.drive().partitions()[job.partition];
    let mut sequence: Sequence = partition.lock().log().tail();
    while partition.lock().log().is_written(sequence) {
        let Some(victim) = Victim::new(cx, policy, job, sequence) else { break };
        victim.drop_expired().await;
        sequence = sequence.next();
    }
    partition.lock().pressure().note_sweep(cx.seconds());
}
