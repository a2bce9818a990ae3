//! Recovers one partition: finds its logs, replays them, and gives up what damage or a smaller index
//! has made it lose.

use super::chain::{Chain, Cut, Link};
use super::dry_run::RecoveredLogs;
use super::indexing::Indexer;
use super::replay::{Halt, Replay};
use super::tail::{self, End};
use super::version_1::Watermarks;
use super::{Job, Recovery, refuse_damage};
use crate::base::error::{Error, Result};
use crate::base::hash::KeyHash;
use crate::format::{Position, Stream};
use crate::log::LogSegment;
use crate::state::context::DriveContext;
use crate::state::partition::Recovered;

/// Leaves the partition ready to serve.
pub(super) async fn recover(
    cx: &DriveContext,
    recovery: &Recovery,
    job: Job,
) -> Result<RecoveredLogs> {
    let Job { partition: number, found, mut recorded, run, shares, migrated_at, .. } = job;
    let (drive, allocator) = (cx.drive(), cx.drive().allocator());
    let partition = &drive.partitions()[number];
    let mut chain = Chain::new(&recorded, found, run);
    let mut losses = Losses { cx, number, damaged: Vec::new(), evicted_records: None };
    let end = match tail::follow(cx, &recorded, &mut chain).await? {
        End::At(end) => end,
        End::Damaged(link) => {
            chain.dropped.extend(link);
            // A listed segment that is missing has been counted already.
            chain
                .missing
                .extend((link.is_none() && !chain.missing.contains(&Cut::ALL)).then_some(Cut::ALL));
            link.map(|link| losses.cut_for_damage(&mut chain, Cut::ALL, Some(link))).transpose()?;
            Position::default()
        }
    };
    if let Some(&cut) = chain.missing.iter().max() {
        losses.cut_for_damage(&mut chain, cut, None)?;
    }

    let unsettled = recorded.unsettled(end).map(KeyHash::to_bytes).collect();
    let mut indexer = loop {
        let mut records = 0;
        for Link { found, .. } in chain.links.iter().flatten() {
            allocator.forget(found.id);
            allocator.segment(found.id).begin(&found.identity, u32::MAX, cx.seconds());
            records += found.records as usize;
        }
        chain.dropped.iter().for_each(|link| allocator.forget(link.found.id));
        let (journaled, watermarks) =
            ((&recorded.touches, &unsettled), Watermarks::new(migrated_at));
        let mut indexer = Indexer::new(cx, partition, &shares, journaled, watermarks, records)?;
        match (Replay { cx, recovery, chain: &chain, indexer: &mut indexer }).run().await {
            Ok(()) => break indexer,
            Err(Halt::Failure(error)) => return Err(error),
            Err(Halt::IndexIsFull) => losses.cut_for_small_index(&mut chain)?,
            Err(Halt::Damage(stream, at)) => {
                let (cut, link) = (chain.cut_after(stream, at), chain.links[stream as usize][at]);
                losses.cut_for_damage(&mut chain, cut, Some(link))?;
            }
        }
    };
    indexer.follow_watermarks();
    if recovery.is_version_1(cx.number()) {
        indexer.watermarks.resume_clearings(partition);
    }
    let owed = recorded.unsettled(end).filter_map(|hash| indexer.drop_key(hash)).collect();
    let overdue = std::mem::take(&mut indexer.overdue);
    let (live_data, has_untenanted) = indexer.finish();
    if has_untenanted {
        return Err(Error::Invalid(format!(
            "{} holds items of no tenant; serve it without --tenants, or give them up with --start-empty",
            drive.name()
        )));
    }
    losses.report_evictions();

    recorded.touches.retain(|record| allocator.segment_of(record.into()).is_some());
    let member = |&Link { found, end, .. }: &Link| {
        let identity = found.identity;
        let (previous_end, opened_at, layout) =
            (identity.previous_end, identity.opened_at, identity.layout);
        (identity.sequence, LogSegment { id: found.id, previous_end, opened_at, layout, end })
    };
    let log = |stream: Stream| {
        (chain.links[stream as usize].iter().map(member).collect(), chain.next[stream as usize])
    };
    let (logs, floor, touches) = (Stream::BOTH.map(log), chain.floor, recorded.touches);
    partition
        .lock()
        .resume(Recovered { logs, floor, overdue, live_data, touches, owed }, cx.seconds());
    Ok(RecoveredLogs::new(cx, &chain, &losses.damaged))
}

/// A store that may not evict does not start with fewer keys than it had, unless told to.
struct Losses<'a> {
    cx: &'a DriveContext,
    number: usize,
    damaged: Vec<Link>,
    evicted_records: Option<u64>,
}

impl Losses<'_> {
    fn cut_for_damage(&mut self, chain: &mut Chain, cut: Cut, link: Option<Link>) -> Result<()> {
        refuse_damage(self.cx)?;
        chain.cut(cut);
        self.damaged.extend(link);
        self.cx.counters().damaged.add(1);
        tracing::error!(
            "damage in partition {} of {} cannot be tied to a key, so the items before it are lost",
            self.number,
            self.cx.drive().name()
        );
        Ok(())
    }

    fn cut_for_small_index(&mut self, chain: &mut Chain) -> Result<()> {
        if !self.cx.store().config().evict {
            return Err(Error::Invalid(format!(
                "the index is too small for the keys on {}; raise the memory limit",
                self.cx.drive().name()
            )));
        }
        let before = chain.dropped.len();
        chain.cut(chain.oldest_eighth());
        let records = chain.dropped[before..].iter().map(|link| u64::from(link.found.records));
        *self.evicted_records.get_or_insert(0) += records.sum::<u64>();
        Ok(())
    }

    fn report_evictions(&self) {
        let Some(records) = self.evicted_records else { return };
        self.cx.counters().index_evictions.add(records);
        tracing::warn!(
            "the index is too small for the store, so up to {records} old items were evicted from \
             partition {} of {}; raise the memory limit to hold as many again",
            self.number,
            self.cx.drive().name()
        );
    }
}
