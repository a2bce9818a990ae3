//! Finds where a partition's new log ends, and writes back the batch that only the journal has.
//!
//! Up to where the log is known to have been flushed, a flaw is damage. Past that point it is a
//! write that the crash tore, and the log ends there. Nothing is appended to such a segment again,
//! because a stale batch that survived after a torn one could then become valid.

use std::sync::Arc;

use super::chain::{Chain, Link};
use super::recorded::RecordedPartition;
use super::survey::FoundSegment;
use crate::base::error::{Doing, Result};
use crate::base::failpoint::{Failpoint, is_enabled};
use crate::device::Operation;
use crate::format::block::{BlockHeader, Origin, Role};
use crate::format::summary::Codec;
use crate::format::{Address, BATCH_BYTES_MAX, BLOCK_BYTES, Position, Sequence, Stream};
use crate::log::segment_scanner::{Flaw, SegmentScanner};
use crate::state::context::DriveContext;

/// How the new log ends.
pub(super) enum End {
    /// Every record that was appended before this position is there.
    At(Position),
    /// Something that was flushed is lost, in this segment if that was found.
    Damaged(Option<Link>),
}

/// How far a segment's batches are sound.
enum Reach {
    /// The next segment may continue from this offset.
    Open(u32),
    /// The log ends at this offset. If its last batch is from the journal, there may have been more
    /// records where that now has `padding_bytes`.
    Final {
        offset: u32,
        padding_bytes: u32,
    },
    Damaged,
}

struct Tail<'a> {
    cx: &'a DriveContext,
    recorded: &'a RecordedPartition,
    flushed: Position,
}

/// Moves the segments that continue the new log from the chain's tail to its links.
pub(super) async fn follow(
    cx: &DriveContext,
    recorded: &RecordedPartition,
    chain: &mut Chain,
) -> Result<End> {
    let (log, segments) = (&recorded.logs[Stream::New as usize], std::mem::take(&mut chain.tail));
    let listed = Position { sequence: Sequence(log.next.0.saturating_sub(1)), offset: u32::MAX };
    let open = log.ends.get(&listed.sequence).filter(|_| log.last_is_open);
    let (mut end, flushed) = match open {
        Some(&offset) => (
            Position { sequence: Sequence(listed.sequence.0 - 1), ..listed },
            Position { offset, ..listed },
        ),
        None => (listed, Position::default()),
    };
    let flushed = segments.iter().map(|one| one.flushed).fold(flushed, Position::max);
    let (mut tail, mut rest) = (Tail { cx, recorded, flushed }, &segments[..]);
    let mut lost_bytes = 0;
    while let [found, later @ ..] = rest
        && found.identity.sequence == end.sequence.next()
        && [u32::MAX, found.identity.previous_end].contains(&end.offset)
    {
        let (found, sequence) = (*found, found.identity.sequence);
        // The next segment says where this one ends, even if neither is known to be flushed.
        let next = later.first().filter(|next| next.identity.sequence == sequence.next());
        let stated_end = next.map(|next| next.identity.previous_end);
        let sealed_end =
            stated_end.or(found.sealed_end).filter(|_| sequence < tail.flushed.sequence);
        let reach = match sealed_end {
            Some(end) => Reach::Open(end),
            None => tail.scan(found, later, stated_end).await?,
        };
        let (Reach::Open(offset) | Reach::Final { offset, .. }) = reach else {
            let flushed_end = (tail.flushed.sequence == sequence).then_some(tail.flushed.offset);
            let end = flushed_end.or(stated_end).or(found.sealed_end).unwrap_or(0);
            return Ok(End::Damaged(Some(Link { found, end, has_summary: false })));
        };
        rest = later;
        if offset > 0 {
            chain.links[Stream::New as usize].push(Link {
                found,
                end: offset,
                has_summary: sealed_end.is_some(),
            });
            end = Position { sequence, offset };
        }
        if let Reach::Final { padding_bytes, .. } = reach {
            lost_bytes =
                if is_enabled(Failpoint::PaddingTakenForRecords) { 0 } else { padding_bytes };
            break;
        } else if offset == 0 {
            break;
        }
    }
    tail.learn_flushed(rest).await;
    let is_whole = tail.flushed <= end || is_enabled(Failpoint::DamageTakenForTornTail);
    end.offset -= lost_bytes;
    Ok(if is_whole { End::At(end) } else { End::Damaged(None) })
}

impl Tail<'_> {
    async fn scan(
        &mut self,
        found: FoundSegment,
        later: &[FoundSegment],
        stated_end: Option<u32>,
    ) -> Result<Reach> {
        let codec = self.cx.drive().allocator().codec(found.id, found.identity);
        let mut scanner = SegmentScanner::new(self.cx.io(), self.cx.store().hasher(), codec);
        let (mut at, mut has_looked_ahead) =
            (Position { sequence: found.identity.sequence, offset: 0 }, false);
        let mut is_redundant = self.recorded.logs[0].next <= at.sequence && later.is_empty();
        while stated_end.is_none_or(|end| at.offset < end) {
            let batch = scanner.batch(at.offset).await;
            let is_sound = batch.as_ref().is_ok_and(|batch| batch.damaged_values == 0);
            if !is_sound && at >= self.flushed && !std::mem::replace(&mut has_looked_ahead, true) {
                self.flushed = self.flushed.max(scanner.flushed_after(at.offset).await);
                self.learn_flushed(later).await;
            }
            let was_flushed =
                at < self.flushed && (is_sound || !is_enabled(Failpoint::DamageTakenForTornTail));
            let batch = match batch {
                Ok(batch) if is_sound || was_flushed => batch,
                Err(Flaw::Unsound) | Ok(_) if !was_flushed => {
                    let torn_bytes = batch.map_or(0, |batch| batch.end - at.offset) as usize;
                    if scanner.flaw_in(at.offset as usize, torn_bytes) == Flaw::Unreadable {
                        return Ok(Reach::Damaged);
                    }
                    // Format 1's reclaim freed no original of a copy that its superblock did not
                    // cover. Dropping such a segment leaves room for the journal.
                    if is_redundant && at.offset > 0 {
                        self.flushed = Position::default();
                        return Ok(Reach::Final { offset: 0, padding_bytes: 0 });
                    }
                    let bytes = self.redo(&codec, at.offset).await?;
                    let padded_bytes = codec.identity.layout.padded(bytes);
                    let (offset, padding_bytes) =
                        (at.offset + padded_bytes as u32, (padded_bytes - bytes) as u32);
                    return Ok(Reach::Final { offset, padding_bytes });
                }
                _ => return Ok(Reach::Damaged),
            };
            is_redundant &= batch.origin == Origin::Version1Reclaim;
            (self.flushed, at.offset) = (self.flushed.max(batch.flushed), batch.end);
            if batch.origin == Origin::Journal {
                let padding_bytes = batch.end - batch.records_end;
                return Ok(Reach::Final { offset: at.offset, padding_bytes });
            }
        }
        Ok(Reach::Open(at.offset))
    }

    /// Writes the batch that belongs at `offset` if the journal has it. Returns its length.
    async fn redo(&self, codec: &Codec, offset: u32) -> Result<usize> {
        let address = codec.start.plus(offset as usize);
        let is_own = |(at, bytes): &&(Address, Vec<u8>)| {
            *at == address && codec.role(bytes, address).is_some()
        };
        let Some((_, bytes)) = self.recorded.batches.iter().find(is_own) else { return Ok(0) };
        let padded_bytes = codec.identity.layout.padded(bytes.len());
        if padded_bytes > BATCH_BYTES_MAX
            || offset as usize + padded_bytes + BLOCK_BYTES > codec.segment_bytes as usize
        {
            return Ok(0);
        }
        let mut buffer = self.cx.io().scratch(padded_bytes).expect("the scan holds no buffer");
        buffer[..bytes.len()].copy_from_slice(bytes);
        buffer[bytes.len()..].fill(0);
        let role = Role::Batch { bytes: bytes.len() as u32, origin: Origin::Journal };
        BlockHeader { identity: codec.identity, flushed: self.flushed, role }.encode(
            codec.salt,
            address,
            &mut buffer,
        );
        let write = Operation::Write { offset: address.0, buffer: Arc::new(buffer) };
        self.cx
            .io()
            .perform(write)
            .await
            .doing(|| format!("write to {}", self.cx.drive().name()))?;
        Ok(bytes.len())
    }

    /// Advances `flushed` to the furthest position that the unsealed of these segments record.
    async fn learn_flushed(&mut self, segments: &[FoundSegment]) {
        for found in segments.iter().filter(|found| found.sealed_end.is_none()) {
            let codec = self.cx.drive().allocator().codec(found.id, found.identity);
            let mut scanner = SegmentScanner::new(self.cx.io(), self.cx.store().hasher(), codec);
            self.flushed = self.flushed.max(scanner.flushed_after(0).await);
        }
    }
}
