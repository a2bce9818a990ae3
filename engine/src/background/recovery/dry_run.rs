//! Recovers a drive without starting it, and tells what recovery found and what it kept.

use std::future::poll_fn;
use std::pin::pin;

use super::chain::Chain;
use super::{Recovery, recover_drive, replay_partitions};
use crate::base::task::step;
use crate::format::summary::Codec;
use crate::format::superblock::Bounds;
use crate::format::{Position, Sequence};
use crate::state::context::DriveContext;

/// A segment that the survey found in a log.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub codec: Codec,
    /// Where its seal says that its batches end.
    pub sealed_end: Option<u32>,
}

/// One partition's log.
pub(crate) struct RecoveredLog {
    /// In order, from `found.tail` on. There can be gaps.
    pub links: Vec<Link>,
    /// The log's bounds according to the superblock and the survey.
    pub found: Bounds,
    /// The log's bounds after the replay. Records before this tail were dropped because of damage,
    /// and records past this end are a torn tail.
    pub kept: Bounds,
}

impl RecoveredLog {
    fn new(cx: &DriveContext, chain: &Chain) -> Self {
        let links = chain.links.iter().map(|seen| Link {
            codec: cx.drive().allocator().codec(seen.id, seen.identity),
            sealed_end: seen.sealed_end,
        });
        Self { links: links.collect(), found: chain.bounds, kept: chain.bounds }
    }

    /// Whether the segment's summary is known to have been flushed, so that a flaw in it is damage
    /// rather than a torn write.
    pub fn is_summarised(&self, sequence: Sequence) -> bool {
        sequence == self.found.resumed.sequence || sequence < self.found.flushed.sequence
    }

    /// Where the log ends.
    pub fn end(&self) -> Position {
        self.kept.resumed
    }
}

/// Fills the index of one of the drives, and describes each partition's log. The store must have
/// one core, with no tasks of its own. It never becomes ready. Returns none if recovery fails.
pub(crate) async fn dry_run(
    recovery: &Recovery,
    contexts: &[DriveContext],
    cx: &DriveContext,
) -> Option<Vec<RecoveredLog>> {
    let (mut leader, mut helper) = (
        pin!(recover_drive(recovery, cx, recovery.take_file(cx.number()))),
        Some(Box::pin(replay_partitions(recovery, contexts))),
    );
    let mut logs = Vec::new();
    let file = poll_fn(|_| {
        let led = step(leader.as_mut());
        // The leader queues all of a drive's jobs in one step, and only the helper takes them.
        if logs.is_empty() {
            let work = recovery.work.lock();
            logs.extend(work.jobs.iter().map(|job| RecoveredLog::new(cx, &job.chain)));
        }
        helper.take_if(|helper| step(helper.as_mut()).is_ready());
        led
    })
    .await?;
    for (log, kept) in logs.iter_mut().zip(file.superblock.logs) {
        log.kept = kept;
    }
    Some(logs)
}
