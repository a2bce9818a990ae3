//! Makes room in the logs and the index.
//!
//! ```text
//! copy what stays ─► flush ─► retire the victim ─► flush ─► drop the other entries ─► free it
//! ```
//!
//! Evicted items leave the index only when a crash can no longer bring them back. So a key that has
//! no entry has no record either, and a set of a new key need not wait for anything.

mod announce;
mod liveness;
mod policy;
mod survey;
mod sweep;
mod victim;

use std::cell::Cell;

use parking_lot::Mutex;
pub(super) use policy::Policy;
use policy::{Job, Plan};
use victim::Victim;

use crate::base::task::{next_turn, unless, until};
use crate::state::context::DriveContext;

/// One task reads a victim while the others wait for their flushes.
pub(super) const TASKS_PER_CORE: usize = 4;

/// One of a core's reclaimers for one drive. Whichever core first sees the need does the work.
/// `is_reading` says that one of this core's holds the buffers for background reads.
pub(super) async fn run(cx: &DriveContext, policy: &Mutex<Policy>, is_reading: &Cell<bool>) {
    // The reads of a failed drive end with errors that say nothing of its records.
    unless(|| cx.drive().has_failed(), work(cx, policy, is_reading)).await;
}

async fn work(cx: &DriveContext, policy: &Mutex<Policy>, is_reading: &Cell<bool>) {
    let drive = cx.drive();
    until(|| cx.store().is_ready().then_some(())).await;
    loop {
        until(|| (!is_reading.get() && drive.allocator().take_reclaim_request()).then_some(()))
            .await;
        let Some(_running) = cx.store().upkeep().begin() else {
            drive.allocator().want_reclaim();
            until(|| (!cx.store().upkeep().is_paused()).then_some(())).await;
            continue;
        };
        // The core does not wait for another that is deciding or counting, and never loops here
        // without serving its clients.
        let decision = (policy.try_lock().filter(|_| cx.store().is_counted()))
            .map(|mut policy| policy.claim(cx.store(), drive, cx.seconds()));
        let Some(job) = decision else {
            drive.allocator().want_reclaim();
            cx.pause().await;
            continue;
        };
        let Some(job) = job else {
            next_turn().await;
            continue;
        };
        is_reading.set(true);
        let end_reading = || {
            is_reading.set(false);
            drive.allocator().want_reclaim();
            cx.core().stay_awake();
        };
        match job {
            Job::SweepIndex(partition) => {
                sweep::partition(cx, partition).await;
                drive.partitions()[partition].lock().release_claim();
                end_reading();
            }
            Job::SweepFrom(first) => {
                let next = sweep::some_segments(cx, first).await;
                policy.lock().sweep.note_step(drive, next, cx.seconds());
                end_reading();
            }
            Job::Reclaim(plan) => reclaim(cx, policy, plan, end_reading).await,
        }
        drive.allocator().want_reclaim();
        cx.store().cores().wake_waiters();
        cx.pause().await;
    }
}

async fn reclaim(
    cx: &DriveContext,
    policy: &Mutex<Policy>,
    plan: Plan,
    end_reading: impl FnOnce(),
) {
    let mut victim = Victim::begin(cx, policy, plan).await;
    let evacuated = match &mut victim {
        Some(victim) => victim.evacuate().await,
        None => None,
    };
    policy.lock().end_copying(cx.drive(), plan, evacuated);
    end_reading();
    if let Some(victim) = victim.filter(|_| evacuated.is_some()) {
        victim.retire().await;
    }
    policy.lock().finish(cx.drive(), plan);
}
