//! Recovers a drive without starting it, and tells what recovery found and what it kept.

use std::future::poll_fn;
use std::pin::pin;

use super::chain::Chain;
use super::{help, lead};
use crate::format::root::Bounds;
use crate::format::summary::Codec;
use crate::format::{Position, Sequence};
use crate::lane::Lane;
use crate::task::step;

/// A segment that the survey found in a log.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub codec: Codec,
    /// Where its seal says that its batches end.
    pub sealed_end: Option<u32>,
}

/// One partition's log.
pub(crate) struct Outline {
    /// In order, from `found.tail` on. There can be gaps.
    pub links: Vec<Link>,
    /// As the root and the survey have it.
    pub found: Bounds,
    /// After the replay. What lies before its tail was dropped for damage, and what lies past its
    /// end is a torn tail.
    pub kept: Bounds,
}

impl Outline {
    fn new(lane: &Lane, chain: &Chain) -> Self {
        let links = chain.links.iter().map(|seen| Link {
            codec: lane.drive().codec(seen.id, seen.identity),
            sealed_end: seen.sealed_end,
        });
        Self { links: links.collect(), found: chain.bounds, kept: chain.bounds }
    }

    /// Whether the segment's summary is known to have been flushed, so that no crash explains a
    /// flaw in it.
    pub fn is_summarised(&self, sequence: Sequence) -> bool {
        sequence == self.found.resumed.sequence || sequence < self.found.flushed.sequence
    }

    /// Where the log ends.
    pub fn end(&self) -> Position {
        self.kept.resumed
    }
}

/// Fills the index of one of the drives, and outlines its partitions. The store must have one core,
/// with no tasks of its own. It never becomes ready. Returns none if recovery fails.
pub(crate) async fn rehearse(lanes: &[Lane], lane: &Lane) -> Option<Vec<Outline>> {
    let (mut leader, mut helper) = (
        pin!(lead(lane, lane.store().recovery.take_file(lane.number()))),
        Some(Box::pin(help(lanes.to_vec()))),
    );
    let mut outlines = Vec::new();
    let file = poll_fn(|_| {
        let led = step(leader.as_mut());
        // The leader queues all of a drive's jobs in one step, and only the helper takes them.
        if outlines.is_empty() {
            let work = lane.store().recovery.work.lock();
            outlines.extend(work.jobs.iter().map(|job| Outline::new(lane, &job.chain)));
        }
        helper.take_if(|helper| step(helper.as_mut()).is_ready());
        led
    })
    .await?;
    for (outline, kept) in outlines.iter_mut().zip(file.root.logs) {
        outline.kept = kept;
    }
    Some(outlines)
}
