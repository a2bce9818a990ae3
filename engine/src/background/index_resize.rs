//! Gives a drive's indexes the size that a new memory limit allows, one partition at a time, while
//! they serve. It reads the summaries, as recovery does.

use std::io;

use crate::base::task::{unless, until};
use crate::format::record::Kind;
use crate::format::summary::{Codec, Entry};
use crate::format::{Sequence, Stream};
use crate::log::summary_reader::{SummaryReader, Unsound};
use crate::state::context::DriveContext;
use crate::state::partition::Partition;

const ENTRIES_PER_TURN: usize = 128;
/// If reclaim has not made the keys fit a smaller index in this time, new keys wait for it.
const EVICTION_US: u64 = 10_000_000;
const ATTEMPTS_MAX: usize = 16;

pub(super) async fn run(cx: DriveContext) {
    until(|| cx.store().is_ready().then_some(())).await;
    // The reads of a failed drive end with errors that say nothing of its records.
    unless(|| cx.drive().has_failed(), work(&cx)).await;
}

async fn work(cx: &DriveContext) {
    loop {
        until(|| cx.drive().take_resize_request().then_some(())).await;
        for partition in cx.drive().partitions() {
            if let Err(cause) = resize(cx, partition).await {
                let _guard = partition.lock();
                partition.index().give_up_resize();
                let name = cx.drive().name();
                tracing::error!(
                    "part of the index of {name} keeps its size until a restart: {cause}"
                );
            }
        }
    }
}

async fn resize(cx: &DriveContext, partition: &Partition) -> io::Result<()> {
    let (index, upkeep) = (partition.index(), cx.store().upkeep());
    let mut failures = 0;
    while index.needs_resize() {
        let due_us = cx.now().monotonic_us + EVICTION_US;
        cx.wait_until(|| (index.fits_wanted() || cx.has_come(due_us)).then_some(())).await;
        let _running = until(|| upkeep.begin()).await;
        let mut spare = locked(partition, || index.open_draft())?;
        let is_moot = || upkeep.is_paused() || !index.is_drafting();
        let drafted = unless(is_moot, async {
            while index.prefault_spare(&spare) {
                cx.pause().await;
            }
            cx.wait_until(|| index.fits_wanted().then_some(())).await;
            fill_draft(cx, partition).await;
            // The entries of a segment that is being reclaimed are still to be moved or dropped.
            cx.wait_until(|| {
                let guard = partition.lock();
                let is_finished = index.finish_draft(&mut spare);
                let may_change = guard.is_claimed() || guard.logs().overdue().is_some();
                (is_finished || !may_change).then_some(is_finished)
            })
            .await
        });
        failures += usize::from(drafted.await == Some(false));
        while let Some(rest) = locked(partition, || index.release_spare(spare)) {
            spare = rest;
            cx.pause().await;
        }
        if failures == ATTEMPTS_MAX {
            return Err(io::Error::other("its summaries do not account for all of its entries"));
        }
    }
    Ok(())
}

fn locked<T>(partition: &Partition, action: impl FnOnce() -> T) -> T {
    let _guard = partition.lock();
    action()
}

/// Copies the entries of all the records that were written before the draft was opened.
async fn fill_draft(cx: &DriveContext, partition: &Partition) {
    for stream in Stream::BOTH {
        let sealed = cx.wait_until(|| {
            let mut guard = partition.lock();
            guard.logs_mut().log_mut(stream).seal().ok().map(|()| guard.log(stream).current())
        });
        let (mut from, end) = (Sequence(0), sealed.await);
        cx.core().stay_awake();
        while let Some((codec, data_end)) = next_segment(cx, partition, stream, from..end).await {
            if copy_segment(cx, partition, codec, data_end).await.is_err() {
                // Reclaim can do without the summary, and its copies go to the draft too.
                cx.wait_until(|| {
                    let mut guard = partition.lock();
                    let is_there = guard.log(stream).codec(codec.identity.sequence).is_some();
                    (!is_there || guard.logs_mut().condemn(codec.start).is_ok()).then_some(())
                })
                .await;
            }
            from = codec.identity.sequence.next();
        }
    }
}

/// The first segment in a range, once its summary is on the device.
async fn next_segment(
    cx: &DriveContext,
    partition: &Partition,
    stream: Stream,
    range: std::ops::Range<Sequence>,
) -> Option<(Codec, u32)> {
    cx.wait_until(|| {
        let guard = partition.lock();
        let log = guard.log(stream);
        let Some((sequence, member)) = log.members(range.clone()).next() else { return Some(None) };
        cx.drive().allocator().segment(member.id).is_reclaimable().then(|| log.codec(sequence))
    })
    .await
}

async fn copy_segment(
    cx: &DriveContext,
    partition: &Partition,
    codec: Codec,
    data_end: u32,
) -> Result<(), Unsound> {
    let mut reader = SummaryReader::open(cx.io(), codec, data_end).await?;
    let is_indexed = |entry: &&Entry| entry.kind.is_item() || entry.kind == Kind::Chunk;
    while let Some(entries) = reader.next().await? {
        for turn in entries.chunks(ENTRIES_PER_TURN) {
            let records = turn.iter().filter(is_indexed);
            let records = records.map(|entry| (entry.index_hash(), codec.address_of(entry)));
            locked(partition, || {
                // In a segment that has been reused, these addresses mean other records.
                let generation = partition.allocator().segment_at(codec.start).generation();
                if generation == codec.identity.generation {
                    partition.index().copy_to_draft(records);
                }
            });
            cx.pause().await;
        }
    }
    Ok(())
}
