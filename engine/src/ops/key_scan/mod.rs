//! Lists a store's items while it serves: each partition's logs in turn, from their oldest segments
//! to their heads.
//!
//! ```text
//! a block of a summary ──► the entries that the index names ──► their headers and keys, in groups
//! ```
//!
//! A record only ever moves to the head of one of the two logs. So a scan that has reached both
//! heads has seen every item that was there throughout, and those that moved meanwhile perhaps
//! twice. A scan never blocks reclaim: if reclaim or a clearing takes its segment, it continues
//! with the next.

mod keys;
mod summary;

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::base::ids::KeySpace;
use crate::device::io::{Class, Ticket};
use crate::format::record::RecordHeader;
use crate::format::summary::{Codec, Entry};
use crate::format::{Position, Sequence, Stream};
use crate::index::Reads;
use crate::state::context::DriveContext;
use crate::state::partition::{Partition, PartitionGuard};

/// A pass ends where the new log's head was when the pass began. Clients that write faster than the
/// scan reads would keep it from ever reaching the head, so after this many passes it stops, and
/// items written during the scan may be left out.
const PASSES_MAX: u32 = 8;

/// An item, as it was at some moment of the scan.
#[derive(Clone, Copy, Debug)]
pub struct ScannedItem<'a> {
    /// Its key.
    pub key: &'a [u8],
    /// The client's opaque flags.
    pub flags: u32,
    /// Differs for each value that the key has had.
    pub cas: u64,
    /// The value's length.
    pub value_bytes: u64,
    /// The Unix time at which it expires, if it does.
    pub expires_at: Option<u64>,
    /// A Unix time that its record is no older than.
    pub written_at: u64,
    /// Whether the index remembers a read of it.
    pub was_read: bool,
}

/// The state of a key scan after one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScanStep {
    /// The scan can continue at any time, and holds no read buffer until then.
    Paused,
    /// The scan can continue when its token is reported.
    Reading,
    /// The scan can continue when [`Events::retry`](crate::nonblocking::Events::retry) is set.
    Busy,
    /// The scan is over.
    Ended {
        /// False if a damaged summary, or a device that gave no answer, may have hidden items.
        whole: bool,
    },
}

/// A scan of all items in a key space. Dropping it cancels its reads.
pub struct KeyScan {
    client: Client,
    drive: usize,
    partition: usize,
    cursor: PartitionCursor,
    whole: bool,
}

/// A [`KeyScan`] during a handover.
#[derive(Debug, Serialize, Deserialize)]
pub struct SuspendedScan {
    drive: usize,
    partition: usize,
    whole: bool,
}

#[derive(Clone, Copy)]
struct Client {
    space: KeySpace,
    class: Class,
}

/// The scan's progress through one partition.
#[derive(Default)]
struct PartitionCursor {
    /// By log.
    cursors: [SegmentCursor; 2],
    /// By log: where its head was when the scan last reached that.
    seen: [Position; 2],
    is_in_main: bool,
    passes: u32,
    pass_end: Sequence,
    met_damage: bool,
}

/// The scan's progress through one segment.
#[derive(Default)]
struct SegmentCursor {
    sequence: Sequence,
    /// The next full block of the summary.
    block: usize,
    /// How many full blocks there are, once the seal has been read.
    blocks: Option<usize>,
    /// The read of the seal, or of the full block with that number.
    summary: Option<(Option<usize>, Ticket)>,
    /// The live entries of one piece of the summary, with their read counts.
    live: Vec<(Entry, Reads)>,
    /// How many entries of `live` have had their read started.
    started: usize,
    /// The heads of both logs, if the entries in `live` are the last before the head of this one.
    heads: Option<[Position; 2]>,
    /// An item was gone by the time that it was read, so its key may have a record past `heads`.
    is_outdated: bool,
    /// The records before this offset have been listed.
    listed_bytes: u32,
    /// A record could not be read.
    met_error: bool,
    reads: Vec<(Range<usize>, Ticket)>,
    /// The items that the current group of reads has found. `keys` holds their keys end to end.
    found: Vec<Found>,
    keys: Vec<u8>,
}

struct Found {
    entry: Entry,
    header: RecordHeader,
    value_bytes: u64,
    reads: Reads,
}

/// What a [`SegmentCursor`] needs to read its segment.
struct SegmentContext<'a> {
    cx: &'a DriveContext,
    partition: &'a Partition,
    client: Client,
    codec: Codec,
    end: u32,
}

impl KeyScan {
    /// [`Worker::poll`](crate::nonblocking::Worker::poll) reports `token` each time that a read of
    /// this scan finishes.
    pub fn new(space: KeySpace, token: u64) -> Self {
        let client = Client { space, class: Class::Bulk { token } };
        Self { client, drive: 0, partition: 0, cursor: PartitionCursor::default(), whole: true }
    }

    /// Its place, from which a program that takes the store over can go on. That lists the items of
    /// the current partition again.
    pub fn suspend(self) -> SuspendedScan {
        SuspendedScan { drive: self.drive, partition: self.partition, whole: self.whole }
    }

    /// Like [`Self::new`], for a scan that was [suspended](Self::suspend).
    pub fn resume(space: KeySpace, token: u64, scan: &SuspendedScan) -> Self {
        let SuspendedScan { drive, partition, whole } = *scan;
        Self { drive, partition, whole, ..Self::new(space, token) }
    }

    /// The memory that the scan holds. It is bounded by one piece of a summary and one group of
    /// reads.
    pub fn memory_bytes(&self) -> usize {
        let bytes = |SegmentCursor { live, reads, found, keys, .. }: &SegmentCursor| {
            live.capacity() * size_of::<(Entry, Reads)>()
                + reads.capacity() * size_of::<(Range<usize>, Ticket)>()
                + found.capacity() * size_of::<Found>()
                + keys.capacity()
        };
        self.cursor.cursors.iter().map(bytes).sum()
    }
}

impl KeyScan {
    /// Advances the scan by one short step, and passes the items that it finds to `each`.
    pub(crate) fn step(
        &mut self,
        drives: &[DriveContext],
        mut each: impl FnMut(ScannedItem<'_>),
    ) -> ScanStep {
        let Some(cx) = drives.get(self.drive) else {
            return ScanStep::Ended { whole: self.whole };
        };
        let partitions = cx.drive().partitions();
        // The keys of a drive that is out of service miss, so they are not listed.
        let is_serving = cx.drive().is_serving();
        self.whole &= is_serving || cx.drive().has_failed();
        if is_serving {
            let partition = &partitions[self.partition];
            let step = self.cursor.step(cx, partition, self.client, &mut each);
            let ScanStep::Ended { whole } = step else { return step };
            self.whole &= whole;
        }
        self.cursor = PartitionCursor::default();
        self.partition = (self.partition + 1) % partitions.len();
        self.drive += usize::from(self.partition == 0);
        ScanStep::Paused
    }
}

impl PartitionCursor {
    fn step(
        &mut self,
        cx: &DriveContext,
        partition: &Partition,
        client: Client,
        each: &mut impl FnMut(ScannedItem<'_>),
    ) -> ScanStep {
        let stream = if self.is_in_main { Stream::Main } else { Stream::New };
        let (guard, cursor) = (partition.lock(), &mut self.cursors[stream as usize]);
        let next =
            guard.log(stream).members(cursor.sequence..).next().map(|(sequence, _)| sequence);
        if next != Some(cursor.sequence) {
            *cursor = SegmentCursor::at(next.unwrap_or(cursor.sequence));
        }
        let Some((codec, end)) = guard.log(stream).codec(cursor.sequence) else {
            return self.change_logs(guard.log(stream).head(), heads(&guard));
        };
        drop(guard);
        // Reads finish only during a poll, so any finished read was made while the segment was
        // still live.
        let at = SegmentContext { cx, partition, client, codec, end };

        if let Some((block, ticket)) = &cursor.summary {
            let (block, Some(fetched)) = (*block, ticket.fetched()) else {
                return ScanStep::Reading;
            };
            cursor.summary = None;
            self.met_damage |= !cursor.take_summary(&at, block, fetched.as_deref().ok());
            ScanStep::Paused
        } else if cursor.started < cursor.live.len() || !cursor.reads.is_empty() {
            let step = cursor.list(&at, each);
            self.met_damage |= cursor.met_error;
            step
        } else if let Some(then) = cursor.heads.take() {
            let reached = then[stream as usize];
            cursor.listed_bytes = reached.offset;
            let now = std::mem::take(&mut cursor.is_outdated).then(|| heads(&partition.lock()));
            self.change_logs(reached, now.unwrap_or(then))
        } else if cursor.blocks.is_none_or(|blocks| cursor.block < blocks) {
            cursor.ask_for_summary(&at)
        } else {
            *cursor = SegmentCursor::at(cursor.sequence.next());
            if !self.is_in_main && cursor.sequence > self.pass_end {
                self.passes += 1;
                self.pass_end = partition.lock().log(Stream::New).head().sequence;
                self.is_in_main = self.passes > PASSES_MAX;
            }
            ScanStep::Paused
        }
    }

    /// Goes on from the head of one log to what the other has gained, if anything.
    fn change_logs(&mut self, reached: Position, heads: [Position; 2]) -> ScanStep {
        self.seen[usize::from(self.is_in_main)] = reached;
        self.passes += u32::from(self.is_in_main);
        if self.seen == heads || (self.is_in_main && self.passes > PASSES_MAX) {
            return ScanStep::Ended { whole: !self.met_damage };
        }
        self.is_in_main = !self.is_in_main;
        ScanStep::Paused
    }
}

impl SegmentCursor {
    fn at(sequence: Sequence) -> Self {
        Self { sequence, ..Self::default() }
    }
}

fn heads(guard: &PartitionGuard<'_>) -> [Position; 2] {
    Stream::BOTH.map(|stream| guard.log(stream).head())
}
