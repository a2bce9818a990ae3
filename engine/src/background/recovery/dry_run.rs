//! Recovers a drive without starting it, and tells what recovery found and what it kept.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::Ordering;

use super::chain::{Chain, Link};
use super::{Recovery, recover_partitions, replay_partitions};
use crate::base::task::step;
use crate::format::summary::Codec;
use crate::state::context::DriveContext;

/// A segment that is not part of a torn tail.
#[derive(Clone, Copy)]
pub(crate) struct RecoveredSegment {
    pub codec: Codec,
    /// Where its batches end, as far as is known.
    pub end: u32,
    /// Whether its summary is known to have been flushed, so that a flaw in it is damage.
    pub has_summary: bool,
    /// Recovery keeps its records.
    pub is_kept: bool,
    /// Recovery could not list its records, and so dropped all that is older.
    pub is_damaged: bool,
}

/// One partition's logs.
pub(crate) struct RecoveredLogs {
    pub segments: Vec<RecoveredSegment>,
    /// How many runs of segments recovery needed and did not find.
    pub gaps: usize,
}

impl RecoveredLogs {
    pub(super) fn new(cx: &DriveContext, chain: &Chain, damaged: &[Link]) -> Self {
        let segment = |&Link { found, end, has_summary }: &Link, is_kept| RecoveredSegment {
            codec: cx.drive().allocator().codec(found.id, found.identity),
            end,
            has_summary,
            is_kept,
            is_damaged: damaged.iter().any(|link| link.found.id == found.id),
        };
        let dropped = chain.dropped.iter().map(|link| segment(link, false));
        let kept = chain.links.iter().flatten().map(|link| segment(link, true));
        Self { segments: dropped.chain(kept).collect(), gaps: chain.missing.len() }
    }
}

pub(crate) struct RecoveredDrive {
    /// By partition.
    pub logs: Vec<RecoveredLogs>,
    /// Its journal has lost rounds, and with them all its items.
    pub has_damaged_journal: bool,
}

/// Fills the index of one of the drives, and describes what it holds. The store must have one core,
/// with no tasks of its own. It never becomes ready. Returns none if recovery fails.
pub(crate) async fn dry_run(
    recovery: &Recovery,
    contexts: &[DriveContext],
    cx: &DriveContext,
) -> Option<RecoveredDrive> {
    recovery.is_dry_run.store(true, Ordering::Relaxed);
    let mut stored = recovery.take_stored(cx.number());
    let has_damaged_journal = stored.recorded.is_damaged;
    let (mut leader, mut helper) = (
        pin!(recover_partitions(recovery, cx, &mut stored)),
        Some(Box::pin(replay_partitions(recovery, contexts))),
    );
    let logs = poll_fn(|_| {
        let led = step(leader.as_mut());
        helper.take_if(|helper| step(helper.as_mut()).is_ready());
        led
    });
    Some(RecoveredDrive { logs: logs.await?, has_damaged_journal })
}
