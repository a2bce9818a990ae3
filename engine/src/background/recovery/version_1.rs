//! Takes a drive from format 1 to format 2.
//!
//! No record is rewritten. Format 1's one log becomes the new log, and its superblock's bounds
//! become the journal's first checkpoint. Its segments have no tombstones for replaced records, so
//! reclaim takes them oldest first, and until then each replay follows their watermarks.

use std::collections::BTreeMap;

use super::recorded::{Recorded, RecordedLog};
use super::survey::FoundSegment;
use crate::base::clock::Expiry;
use crate::base::ids::TenantId;
use crate::format::summary::Entry;
use crate::format::version_1::{Bounds, Root, Watermark};
use crate::format::{Address, Generation, Position, Sequence, Stream};
use crate::log::allocator::SegmentAllocator;
use crate::state::drive::Drive;
use crate::state::partition::Partition;

/// Fills in what a journal would say of the logs. `found` are each partition's segments.
pub(super) fn record(
    root: &Root,
    found: &[Vec<FoundSegment>],
    segments: usize,
    recorded: &mut Recorded,
) {
    recorded.run = root.resumed_generation;
    for ((bounds, found), partition) in root.logs.iter().zip(found).zip(&mut recorded.partitions) {
        let Bounds { flushed, resumed, .. } = *bounds;
        let (tail, mut newest) =
            (bounds.tail.max(Sequence(1)), BTreeMap::<_, &FoundSegment>::new());
        for one in found {
            let known = newest.entry(one.identity.sequence).or_insert(one);
            *known = std::cmp::max_by_key(*known, one, |segment| segment.identity.generation);
        }
        // A segment whose end nothing tells is followed by a missing one, and so is dropped anyway.
        let end_of = |sequence: Sequence| match newest.get(&sequence.next()) {
            _ if sequence == resumed.sequence => resumed.offset,
            _ if sequence == flushed.sequence => flushed.offset,
            Some(next) => next.identity.previous_end,
            None => newest.get(&sequence).and_then(|own| own.sealed_end).unwrap_or(0),
        };
        let sequences = (tail.0..=flushed.sequence.0).take(segments).map(Sequence);
        partition.logs[Stream::New as usize] = RecordedLog {
            ends: sequences.map(|sequence| (sequence, end_of(sequence))).collect(),
            last_is_open: flushed.sequence != resumed.sequence,
            next: flushed.sequence.next().max(tail),
        };
    }
}

/// What format 1's superblock says of a drive that has been recovered.
pub(super) fn recovered_root(drive: &Drive) -> Root {
    let bounds = |partition: &Partition| {
        let guard = partition.lock();
        let log = guard.log(Stream::New);
        let last = log.members(..).next_back();
        let end =
            last.map_or(log.head(), |(sequence, last)| Position { sequence, offset: last.end });
        let tail = log.members(..).next().map_or(log.current(), |(sequence, _)| sequence);
        Bounds { tail, flushed: end, resumed: end }
    };
    let logs = drive.partitions().iter().map(bounds).collect();
    Root { resumed_generation: Generation(drive.ids().peek()), logs }
}

/// The watermarks that the replay of one partition has met.
pub(super) struct Watermarks {
    /// A clearing that was not due at this time is the tenant's account's to carry out or replace.
    migrated_at: u32,
    floors: BTreeMap<TenantId, Position>,
    /// The clearings that are still to come.
    pending: BTreeMap<TenantId, Expiry>,
    has_news: bool,
}

impl Watermarks {
    pub fn new(migrated_at: u32) -> Self {
        Self { migrated_at, floors: BTreeMap::new(), pending: BTreeMap::new(), has_news: false }
    }

    /// Returns whether the entry is a watermark.
    #[inline]
    pub fn note(&mut self, entry: &Entry) -> bool {
        let Some(Watermark { floor, from, is_clearing }) = Watermark::of(entry) else {
            return false;
        };
        if is_clearing {
            self.pending.remove(&entry.tenant);
        }
        if from.has_passed(self.migrated_at) {
            let known = self.floors.entry(entry.tenant).or_default();
            (*known, self.has_news) = (floor.max(*known), true);
        } else {
            self.pending.insert(entry.tenant, from);
        }
        true
    }

    /// Whether a floor has risen since the last call.
    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    /// Whether they end the tenant's record at `address`.
    pub fn end(&self, tenant: TenantId, allocator: &SegmentAllocator, address: Address) -> bool {
        let (id, offset) = allocator.geometry().locate(address);
        let (_, stream, sequence) = allocator.segment(id).place();
        let is_before = |&floor: &Position| Position { sequence, offset } < floor;
        stream == Stream::New && self.floors.get(&tenant).is_some_and(is_before)
    }

    /// Hands the clearings that are still to come to the accounts, which the journal keeps them for.
    pub fn resume_clearings(&self, partition: &Partition) {
        for (&id, &at) in &self.pending {
            partition.lock_account(id).into_iter().for_each(|mut account| account.set_clear_at(at));
        }
    }
}
