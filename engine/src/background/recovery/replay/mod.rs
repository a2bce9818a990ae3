//! Replays one partition's log into its index, oldest record first.
//!
//! Up to where the log is known to have been flushed, a flaw is damage. If it cannot be tied to a
//! key, the lost record may have replaced any older record, so all older records are dropped. Past
//! that point a flaw is the torn tail, and the log ends there.

mod indexing;

use std::collections::VecDeque;
use std::sync::Arc;

use indexing::restore_accounts;

use super::REPLAY_STEPS;
use super::chain::Chain;
use super::survey::FoundSegment;
use crate::background::recovery::Recovery;
use crate::base::error::{Doing, Error, Result};
use crate::base::failpoint::{Failpoint, is_enabled};
use crate::device::Operation;
use crate::format::membership::SHARES;
use crate::format::summary::{self, Codec, ENTRIES_PER_BLOCK, Entry};
use crate::format::superblock::Bounds;
use crate::format::{Address, BLOCK_BYTES, Generation, Position, Sequence};
use crate::index::Rebuild;
use crate::log::LogSegment;
use crate::log::segment_scanner::{Flaw, SegmentScanner};
use crate::log::summary_reader::{SummaryReader, Unsound};
use crate::state::context::DriveContext;
use crate::state::drive::Drive;
use crate::state::live_data::LiveData;
use crate::state::partition::Partition;
use crate::state::tenant::Restoration;

/// For each share of the keys that the drive holds, the first generation whose records are valid.
pub(super) type HeldShares = [Option<Generation>; SHARES];

/// How a segment ended.
enum Outcome {
    /// Its records are in the index up to this offset.
    Ends(u32),
    Damaged,
}

pub(super) struct Replay<'a> {
    cx: &'a DriveContext,
    drive: &'a Drive,
    number: usize,
    partition: &'a Partition,
    rebuild: Rebuild<'a>,
    tenants: Option<Restoration<'a>>,
    /// Some live item was written when the store had no tenants.
    met_untenanted: bool,
    shares: &'a HeldShares,
    live_data: LiveData,
    /// The segments that are kept so far. They start at `tail`.
    members: VecDeque<LogSegment>,
    tail: Sequence,
    flushed: Position,
    now: u32,
    evictions: u64,
    damaged: bool,
    /// How far the superblock says that the log was flushed. The originals of records that reclaim
    /// copied after this position have not been freed.
    flushed_by_superblock: Position,
}

impl<'a> Replay<'a> {
    pub fn new(
        cx: &'a DriveContext,
        number: usize,
        chain: &Chain,
        shares: &'a HeldShares,
    ) -> Result<Self> {
        let drive = cx.drive();
        let partition = &drive.partitions()[number];
        Ok(Self {
            cx,
            drive,
            number,
            partition,
            rebuild: Rebuild::new(
                partition.index(),
                chain.links.iter().map(|link| link.records as usize).sum(),
                cx.store().tenants().is_some(),
            )
            .doing(|| "allocate memory for recovery".to_owned())?,
            tenants: cx.store().tenants().map(|all| Restoration::new(all, partition.number())),
            met_untenanted: false,
            live_data: LiveData::default(),
            members: VecDeque::new(),
            tail: chain.bounds.tail,
            flushed: chain.bounds.flushed,
            now: cx.seconds(),
            evictions: 0,
            damaged: false,
            flushed_by_superblock: chain.flushed_by_superblock,
            shares,
        })
    }

    /// Replays the log and leaves the partition ready to serve. Returns the bounds to record in the
    /// superblock.
    pub async fn run(
        mut self,
        Chain { links, bounds, .. }: &Chain,
        recovery: &Recovery,
    ) -> Result<Bounds> {
        let mut end = Position { sequence: Sequence(self.tail.0 - 1), offset: 0 };
        for (index, link) in links.iter().enumerate() {
            let (sequence, later) = (link.identity.sequence, &links[index + 1..]);
            let follows = sequence == end.sequence.next()
                && (sequence == self.tail || link.identity.previous_end == end.offset);
            if !follows {
                self.learn_flushed(0, &links[index..]).await;
                if self.flushed <= end.max(Position { sequence: self.tail, offset: 0 }) {
                    break;
                }
                self.drop_before(sequence);
                end = Position { sequence: Sequence(sequence.0 - 1), offset: 0 };
            }
            let known_end = if sequence == bounds.resumed.sequence {
                Some(bounds.resumed.offset)
            } else if sequence < self.flushed.sequence {
                let next = later.first().filter(|next| next.identity.sequence == sequence.next());
                next.map(|next| next.identity.previous_end).or(link.sealed_end)
            } else {
                None
            };
            self.drive.allocator().segment(link.id).begin(
                link.identity.generation,
                sequence,
                u32::MAX,
                self.now,
            );
            self.members.push_back(LogSegment {
                id: link.id,
                previous_end: link.identity.previous_end,
                opened_at: link.identity.opened_at,
                end: 0,
            });
            end = match self.segment(&links[index..], known_end).await? {
                Outcome::Ends(0) if sequence >= self.tail => {
                    self.members.pop_back();
                    break;
                }
                Outcome::Ends(offset) => {
                    self.members.back_mut().into_iter().for_each(|member| member.end = offset);
                    Position { sequence, offset }
                }
                Outcome::Damaged => {
                    self.drop_before(sequence.next());
                    Position { sequence, offset: 0 }
                }
            };
            recovery.advance(REPLAY_STEPS);
        }
        if self.flushed > end
            && self.flushed.sequence >= self.tail
            && !is_enabled(Failpoint::DamageTakenForTornTail)
        {
            end = self.flushed;
            self.drop_before(end.sequence.next());
        }
        self.drop_hidden();
        self.check_losses()?;
        Ok(self.install(end))
    }

    /// A store that may not evict does not start with fewer keys than it had, unless told to.
    fn check_losses(&self) -> Result<()> {
        let (config, name) = (self.cx.store().config(), self.drive.name());
        if self.met_untenanted {
            return Err(Error::Invalid(format!(
                "{name} holds items of no tenant; serve it without --tenants, or give them up with --start-empty"
            )));
        }
        if !config.evict && self.evictions > 0 {
            return Err(Error::Invalid(format!(
                "the index is too small for the keys on {name}; raise the memory limit"
            )));
        }
        if !config.evict && self.damaged && !config.accept_damage {
            return Err(Error::Invalid(format!(
                "damage on {name} would cost keys, and the store was left as it is; restore it, or \
                 accept the loss with --accept-damage"
            )));
        }
        Ok(())
    }

    fn install(self, end: Position) -> Bounds {
        if self.evictions > 0 {
            self.cx.counters().index_evictions.add(self.evictions);
            tracing::warn!(
                "the index is too small for the store, so {} old items were evicted from partition \
                 {} of {}; raise the memory limit to hold as many again",
                self.evictions,
                self.number,
                self.drive.name()
            );
        }
        match self.tenants {
            Some(tenants) => restore_accounts(self.rebuild, tenants, self.drive, self.tail),
            None => self.rebuild.finish(),
        }
        let bounds = Bounds { tail: self.tail, flushed: end, resumed: end };
        self.partition.lock().resume(self.members, bounds, self.live_data, self.now);
        bounds
    }

    /// Replays the first of `links`.
    async fn segment(&mut self, links: &[FoundSegment], known_end: Option<u32>) -> Result<Outcome> {
        let codec = self.drive.allocator().codec(links[0].id, links[0].identity);
        if let Some(end) = known_end {
            if self.summary(codec, end).await.is_ok() {
                return Ok(Outcome::Ends(end));
            }
            self.cx.counters().damaged.add(1);
            tracing::warn!(
                "a summary on {} is damaged; rebuilding it from its segment",
                self.drive.name()
            );
        }
        self.records(codec, links, known_end).await
    }

    async fn summary(&mut self, codec: Codec, end: u32) -> std::result::Result<(), Unsound> {
        let mut reader = SummaryReader::open(self.cx.io(), codec, end).await?;
        while let Some(entries) = reader.next().await? {
            self.apply(&codec, entries);
        }
        Ok(())
    }

    /// Replays a segment from its batches, and gives it a summary. The segment is never appended to
    /// again, because a stale batch that survived after a torn one could then become valid.
    async fn records(
        &mut self,
        codec: Codec,
        links: &[FoundSegment],
        known_end: Option<u32>,
    ) -> Result<Outcome> {
        let mut scanner = SegmentScanner::new(self.cx.io(), self.cx.store().hasher(), codec);
        let mut entries = Vec::new();
        let mut at = Position { sequence: codec.identity.sequence, offset: 0 };
        let mut looked_ahead = known_end.is_some();
        let mut only_copies = true;
        // The next segment says where this one ends, even if neither is known to be flushed.
        let next = links.get(1).filter(|next| next.identity.sequence == at.sequence.next());
        let stated_end = known_end.or(next.map(|next| next.identity.previous_end));
        while stated_end.is_none_or(|end| at.offset < end) {
            let batch = scanner.batch(at.offset).await;
            let sound = batch.as_ref().is_ok_and(|batch| batch.damaged_values == 0);
            if !sound && at >= self.flushed && !std::mem::replace(&mut looked_ahead, true) {
                self.flushed = self.flushed.max(scanner.flushed_after(at.offset).await);
                self.learn_flushed(1, links).await;
            }
            let was_flushed =
                at < self.flushed && (sound || !is_enabled(Failpoint::DamageTakenForTornTail));
            let batch = match batch {
                Ok(batch) if sound || was_flushed => batch,
                Err(Flaw::Unsound) | Ok(_) if !was_flushed => {
                    let torn = batch.map_or(0, |batch| batch.end - at.offset) as usize;
                    if scanner.flaw_in(at.offset as usize, torn) == Flaw::Unreadable {
                        return Ok(Outcome::Damaged);
                    }
                    break;
                }
                _ => return Ok(Outcome::Damaged),
            };
            self.cx.counters().damaged.add(batch.damaged_values);
            self.flushed = self.flushed.max(batch.flushed);
            only_copies &= batch.only_copies;
            entries.extend(batch.entries);
            at.offset = batch.end;
        }
        if at.offset as usize + summary::size_bytes(entries.len()) > codec.segment_bytes as usize {
            return Ok(Outcome::Damaged);
        }
        // The segment holds only reclaim's copies, and their originals still exist. Freeing it
        // keeps repeated crashes from using up reclaim's reserve.
        if only_copies && links.len() == 1 && at.sequence > self.flushed_by_superblock.sequence {
            let previous = Position {
                sequence: Sequence(at.sequence.0 - 1),
                offset: codec.identity.previous_end,
            };
            if self.flushed <= at {
                self.flushed = self.flushed.min(previous);
                return Ok(Outcome::Ends(0));
            }
        }
        if at.offset > 0 {
            self.apply(&codec, &entries);
            self.write_summary(codec, &entries, at.offset).await?;
        }
        Ok(Outcome::Ends(at.offset))
    }

    /// Advances `flushed` to the furthest position recorded in the unsealed segments of `links`,
    /// ignoring the first `skip` links.
    async fn learn_flushed(&mut self, skip: usize, links: &[FoundSegment]) {
        for link in links.iter().skip(skip).filter(|link| link.sealed_end.is_none()) {
            let codec = self.drive.allocator().codec(link.id, link.identity);
            let mut scanner = SegmentScanner::new(self.cx.io(), self.cx.store().hasher(), codec);
            self.flushed = self.flushed.max(scanner.flushed_after(0).await);
        }
    }

    async fn write_summary(&self, codec: Codec, entries: &[Entry], end: u32) -> Result<()> {
        let full = summary::full_blocks(entries.len());
        let (blocks, last) = entries.split_at(full * ENTRIES_PER_BLOCK);
        for (run, entries) in blocks.chunks(16 * ENTRIES_PER_BLOCK).enumerate() {
            let bytes = entries.len() / ENTRIES_PER_BLOCK * BLOCK_BYTES;
            self.write(bytes, |out| codec.encode_blocks(run * 16, entries, self.flushed, out))
                .await?;
        }
        self.write(BLOCK_BYTES, |out| {
            codec.encode_seal(last, entries.len(), end, self.flushed, out);
            codec.seal_address()
        })
        .await
    }

    async fn write(&self, bytes: usize, fill: impl FnOnce(&mut [u8]) -> Address) -> Result<()> {
        let mut buffer = self.cx.io().scratch(bytes).expect("the scan holds no buffer");
        let offset = fill(&mut buffer).0;
        let written =
            self.cx.io().perform(Operation::Write { offset, buffer: Arc::new(buffer) }).await;
        written.doing(|| format!("write to {}", self.drive.name()))
    }
}
