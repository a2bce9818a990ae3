//! One log: its segments, and appending at its head.
//!
//! ```text
//!        sealed, with gaps where reclaim has been      flushed      open batch
//!     [ segment ]   [ segment ]   ·   [ segment ]   [ batch │ batch batch ░░ ]
//! ```
//!
//! Any core appends, under the partition's lock, to a batch in RAM. Closed batches go to the
//! drive's writer.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeBounds;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Record;
use super::allocator::{Purpose, SegmentAllocator};
use super::write_queue::{Write, WriteQueue};
use crate::base::prefetch::{LINE_BYTES, prefetch};
use crate::device::Buffer;
use crate::format::block::{BlockHeader, HEADER_BYTES, Identity, Layout, Origin, Role};
use crate::format::journal::{Item, RoundBuffer};
use crate::format::summary::{Codec, Entry};
use crate::format::{Address, BATCH_BYTES_MAX, BLOCK_BYTES, Position, SegmentId, Sequence, Stream};

/// Summary blocks are written this much at a time, or a unit of writing if that is more.
const SUMMARY_RUN_BYTES: usize = 16 << 10;
/// A batch that starts with a record up to this size gets a half-size buffer, as small records
/// waste little of it on padding.
const SMALL_RECORD_BYTES_MAX: usize = 8 << 10;
/// A commit copies less than the first of these to the journal, and closes the batch for more than
/// the second, so that bulk traffic is written once. In between, the padding decides.
const JOURNALED_BYTES: [usize; 2] = [8 << 10, 64 << 10];
/// If padding full batches to the drive's unit would waste more than this fraction of a segment, the
/// next segment's are padded to blocks. Such batches are long, so the drive loses little by that.
const SEGMENT_BYTES_PER_PADDING_BYTE: usize = 16;
const PREFETCH_BYTES_MAX: usize = 1280;

/// The log has no room until the writer or reclaim has made some.
#[derive(Debug)]
pub(crate) struct Busy;

/// A segment of the log.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct LogSegment {
    pub id: SegmentId,
    pub previous_end: u32,
    pub opened_at: u32,
    pub layout: Layout,
    /// Where its closed batches end.
    pub end: u32,
}

/// How much of a log the writer has been given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Progress {
    pub position: Position,
    /// Whether that includes the seal of the segment at `position`.
    pub is_sealed: bool,
}

/// The last segment, while it takes records.
struct Open {
    codec: Codec,
    /// Where its closed batches end, and the open one starts.
    end: usize,
    records: usize,
    /// The summary entries that are not yet in a block handed to the writer.
    entries: Vec<Entry>,
    batch: Option<Batch>,
}

impl Open {
    fn layout(&self) -> Layout {
        self.codec.identity.layout
    }

    fn summary_blocks(&self) -> usize {
        (self.records - self.entries.len()) / self.layout().entries_per_block()
    }
}

struct Batch {
    buffer: Buffer,
    used_bytes: usize,
    /// How much of it the journal has been given.
    journaled_bytes: usize,
    /// No record from here on can be recovered without the rest of the batch, and none has
    /// replaced a record unnoticed.
    volatile_from: usize,
}

/// A write that has been handed to the writer and has not finished.
enum Unwritten {
    Batch { address: Address, buffer: Arc<Buffer> },
    Summary,
    Seal(Sequence),
}

pub(crate) struct Log {
    allocator: Arc<SegmentAllocator>,
    writes: Arc<WriteQueue>,
    partition: u16,
    stream: Stream,
    /// The layout that the drive prefers.
    layout: Layout,
    /// What that layout wastes on the full batches of the newest segment.
    padding_bytes: usize,
    members: BTreeMap<Sequence, LogSegment>,
    have_members_changed: bool,
    next: Sequence,
    open: Option<Open>,
    unwritten: VecDeque<Unwritten>,
    /// The end of the last closed batch.
    closed: Position,
    flushed: Position,
}

impl Log {
    /// A log that takes nothing until it has been [resumed](Self::resume).
    pub(super) fn new(
        (partition, stream): (u16, Stream),
        layout: Layout,
        allocator: Arc<SegmentAllocator>,
        writes: Arc<WriteQueue>,
    ) -> Self {
        Self {
            allocator,
            writes,
            partition,
            stream,
            layout,
            padding_bytes: 0,
            members: BTreeMap::new(),
            have_members_changed: false,
            next: Sequence::default(),
            open: None,
            unwritten: VecDeque::new(),
            closed: Position::default(),
            flushed: Position::default(),
        }
    }

    /// Continues the log from the sealed segments that recovery kept.
    pub(super) fn resume(&mut self, members: BTreeMap<Sequence, LogSegment>, next: Sequence) {
        members.values().for_each(|member| self.allocator.segment(member.id).set_reclaimable(true));
        self.have_members_changed = true;
        let last = Sequence(next.0 - 1);
        let offset = members.get(&last).map_or(0, |member| member.end);
        (self.members, self.next, self.closed) =
            (members, next, Position { sequence: last, offset });
    }

    /// Makes sure that `count` records of `bytes` in all can be [pushed](Self::push) into one batch,
    /// so that a crash keeps all or none of them. Even on [`Busy`] a batch or a segment may have
    /// been closed.
    pub(super) fn reserve(
        &mut self,
        bytes: usize,
        count: usize,
        purpose: Purpose,
    ) -> Result<(), Busy> {
        if !self.allocator.may_append(purpose) {
            return Err(Busy);
        }
        if let Some(open) = &self.open {
            let layout = open.layout();
            let (used, capacity) =
                open.batch.as_ref().map_or((0, 0), |batch| (batch.used_bytes, batch.buffer.len()));
            let joins = used + bytes <= capacity;
            let before = if joins { used } else { layout.padded(used) + HEADER_BYTES };
            let end = layout.padded(open.end + before + bytes);
            if end + layout.summary_bytes(open.records + count) > open.codec.segment_bytes as usize
            {
                self.seal()?;
            } else {
                self.write_summary_run()?;
                if joins {
                    return Ok(());
                }
                self.padding_bytes += self.layout.padded(used) - used;
                self.close_batch();
            }
        }
        // The buffer is taken first, so that no segment is ever opened and left empty.
        let whole =
            (bytes > SMALL_RECORD_BYTES_MAX).then(|| self.writes.pool().take(BATCH_BYTES_MAX));
        let buffer =
            whole.flatten().or_else(|| self.writes.pool().take(BATCH_BYTES_MAX / 2)).ok_or(Busy)?;
        if self.open.is_none() {
            self.open_segment(purpose)?;
        }
        self.open.as_mut().expect("just opened").batch =
            Some(Batch { buffer, used_bytes: HEADER_BYTES, journaled_bytes: 0, volatile_from: 0 });
        Ok(())
    }

    /// Appends a record that room has been reserved for.
    pub(super) fn push(&mut self, record: &Record<'_>) -> (Address, Entry) {
        let open = self.open.as_mut().expect("room was reserved");
        let batch = open.batch.as_mut().expect("room was reserved");
        let (offset, size_bytes) = (open.end + batch.used_bytes, record.header.size_bytes());
        let address = open.codec.start.plus(offset);
        let out = &mut batch.buffer[batch.used_bytes..][..size_bytes];
        let binding = self.allocator.salt().at(open.codec.identity.generation, address);
        record.header.encode(record.key, record.value, binding, out);
        batch.used_bytes += size_bytes;
        // A buffer was last read by the device, so the next record would wait for its cache lines.
        let ahead = batch.buffer[batch.used_bytes..]
            .iter()
            .take(size_bytes.min(PREFETCH_BYTES_MAX) + LINE_BYTES);
        ahead.step_by(LINE_BYTES).for_each(|byte| prefetch(byte));
        let entry = Entry::new(record.hash, &record.header, record.chunks, offset as u32);
        open.entries.push(entry);
        open.records += 1;
        (address, entry)
    }

    fn open_segment(&mut self, purpose: Purpose) -> Result<(), Busy> {
        let Self { partition, stream, mut layout, next: sequence, .. } = *self;
        let segment_bytes = self.allocator.geometry().segment_bytes as usize;
        if self.padding_bytes > segment_bytes / SEGMENT_BYTES_PER_PADDING_BYTE {
            layout = Layout::new(layout.has_serials, BLOCK_BYTES);
        }
        let previous_end = self.closed.offset;
        let identity = |generation, opened_at| Identity {
            partition,
            stream,
            sequence,
            generation,
            previous_end,
            opened_at,
            layout,
        };
        let (id, identity) = self.allocator.allocate(purpose, identity).ok_or(Busy)?;
        let opened_at = identity.opened_at;
        self.members.insert(sequence, LogSegment { id, previous_end, opened_at, layout, end: 0 });
        (self.next, self.padding_bytes, self.have_members_changed) = (sequence.next(), 0, true);
        let codec = self.allocator.codec(id, identity);
        self.open = Some(Open { codec, end: 0, records: 0, entries: Vec::new(), batch: None });
        Ok(())
    }

    /// Hands the open batch, if there is one, to the writer.
    pub fn close_batch(&mut self) {
        let Some(open) = &mut self.open else { return };
        let Some(Batch { mut buffer, used_bytes, .. }) = open.batch.take() else { return };
        let (address, identity) = (open.codec.start.plus(open.end), open.codec.identity);
        buffer.truncate(identity.layout.padded(used_bytes));
        buffer[used_bytes..].fill(0);
        let role = Role::Batch { bytes: used_bytes as u32, origin: Origin::Log };
        BlockHeader { identity, flushed: self.flushed, role }.encode(
            open.codec.salt,
            address,
            &mut buffer,
        );
        open.end += buffer.len();
        self.closed = Position { sequence: identity.sequence, offset: open.end as u32 };
        self.members.get_mut(&identity.sequence).expect("it is open").end = self.closed.offset;
        let buffer = Arc::new(buffer);
        self.hand_over(Unwritten::Batch { address, buffer: Arc::clone(&buffer) }, address, buffer);
    }

    /// Sends what is new in the open batch on its way to the device: in a round of the journal, or
    /// by closing the batch.
    pub(super) fn commit_batch(&mut self, round: &mut RoundBuffer) {
        let Some(Open { codec, end, batch: Some(batch), .. }) = &mut self.open else { return };
        let (from, used) = (batch.journaled_bytes, batch.used_bytes);
        let (fresh, padding) = (used - from, codec.identity.layout.padded(used) - used);
        if fresh > JOURNALED_BYTES[1] || (fresh >= JOURNALED_BYTES[0] && padding <= fresh / 8) {
            return self.close_batch();
        }
        let address = codec.start.plus(*end);
        if from == 0 {
            let role = Role::Batch { bytes: 0, origin: Origin::Journal };
            let header = BlockHeader { identity: codec.identity, flushed: self.flushed, role };
            header.encode(codec.salt, address, &mut batch.buffer);
        }
        if fresh > 0 {
            round.push(&Item::Batch {
                address,
                from: from as u32,
                bytes: &batch.buffer[from..used],
            });
        }
        (batch.journaled_bytes, batch.volatile_from) = (used, used);
    }

    /// Whether a crash keeps the record at `address` only together with the last one appended.
    pub fn is_volatile(&self, address: Address) -> bool {
        let Some(Open { codec, end, batch: Some(batch), .. }) = &self.open else { return false };
        let start = codec.start.plus(*end);
        (start.plus(batch.volatile_from)..start.plus(batch.used_bytes)).contains(&address)
    }

    /// Keeps the records so far from counting as volatile, because one of them stands in for a
    /// record that is not.
    pub fn end_volatility(&mut self) {
        if let Some(Open { batch: Some(batch), .. }) = &mut self.open {
            batch.volatile_from = batch.used_bytes;
        }
    }

    /// Writes the next run of summary blocks if it is full. Runs end on multiples of their length,
    /// counted from the end of the segment. One entry must stay for the seal.
    fn write_summary_run(&mut self) -> Result<(), Busy> {
        let open = self.open.as_ref().expect("only an open segment has entries");
        let run_blocks = SUMMARY_RUN_BYTES.max(open.layout().unit_bytes()) / BLOCK_BYTES;
        let is_full =
            |blocks: usize| open.entries.len() > blocks * open.layout().entries_per_block();
        let blocks = run_blocks - usize::from(open.records == open.entries.len());
        if is_full(blocks) { self.write_summary(blocks) } else { Ok(()) }
    }

    fn write_summary(&mut self, blocks: usize) -> Result<(), Busy> {
        let open = self.open.as_mut().expect("only an open segment has entries");
        let mut buffer = self.writes.pool().take(blocks * BLOCK_BYTES).ok_or(Busy)?;
        let (first, count) = (open.summary_blocks(), blocks * open.layout().entries_per_block());
        let address =
            open.codec.encode_blocks(first, &open.entries[..count], self.flushed, &mut buffer);
        open.entries.drain(..count);
        self.hand_over(Unwritten::Summary, address, Arc::new(buffer));
        Ok(())
    }

    /// Ends the open segment, if there is one.
    pub fn seal(&mut self) -> Result<(), Busy> {
        self.close_batch();
        let Some(open) = &self.open else { return Ok(()) };
        let mut buffer = self.writes.pool().take(BLOCK_BYTES).ok_or(Busy)?;
        if let blocks @ 1.. = open.layout().full_blocks(open.entries.len()) {
            self.write_summary(blocks)?;
        }
        let Open { codec, records, entries, .. } = self.open.take().expect("checked above");
        codec.encode_seal(&entries, records, self.closed.offset, self.flushed, &mut buffer);
        let seal = Unwritten::Seal(codec.identity.sequence);
        self.hand_over(seal, codec.seal_address(), Arc::new(buffer));
        Ok(())
    }

    fn hand_over(&mut self, what: Unwritten, address: Address, buffer: Arc<Buffer>) {
        self.unwritten.push_back(what);
        self.writes.push(Write { partition: self.partition, stream: self.stream, address, buffer });
    }

    /// Notes that the oldest write that was handed to the writer has finished.
    pub fn note_written(&mut self) {
        match self.unwritten.pop_front().expect("each write finishes once") {
            Unwritten::Batch { address, buffer } => {
                let (id, offset) = self.allocator.geometry().locate(address);
                self.allocator.segment(id).set_written(offset + buffer.len() as u32);
            }
            Unwritten::Summary => {}
            Unwritten::Seal(sequence) => {
                let member = self.members.get(&sequence);
                member.inspect(|member| self.allocator.segment(member.id).set_reclaimable(true));
                self.allocator.want_reclaim();
            }
        }
    }

    /// The log from `address` to the end of its batch, if that is still in RAM.
    pub fn unwritten_from(&self, address: Address) -> Option<&[u8]> {
        let open = self.open.as_ref().and_then(|open| {
            let batch = open.batch.as_ref()?;
            Some((open.codec.start.plus(open.end), &batch.buffer[..batch.used_bytes]))
        });
        let closed = self.unwritten.iter().filter_map(|write| match write {
            Unwritten::Batch { address, buffer } => Some((*address, &buffer[..])),
            _ => None,
        });
        open.into_iter().chain(closed).find_map(|(start, bytes)| {
            bytes.get(address.0.checked_sub(start.0)? as usize..).filter(|rest| !rest.is_empty())
        })
    }

    /// Just past the last record.
    pub fn head(&self) -> Position {
        let Some(Open { codec, end, batch: Some(batch), .. }) = &self.open else {
            return self.closed;
        };
        Position { sequence: codec.identity.sequence, offset: (end + batch.used_bytes) as u32 }
    }

    /// The sequence of the open segment, or else of the next one.
    pub fn current(&self) -> Sequence {
        self.open.as_ref().map_or(self.next, |open| open.codec.identity.sequence)
    }

    pub fn progress(&self) -> Progress {
        Progress { position: self.closed, is_sealed: self.current() > self.closed.sequence }
    }

    pub(super) fn note_flushed(&mut self, position: Position) {
        self.flushed = position;
    }

    pub fn members(
        &self,
        range: impl RangeBounds<Sequence>,
    ) -> impl DoubleEndedIterator<Item = (Sequence, LogSegment)> {
        self.members.range(range).map(|(&sequence, &member)| (sequence, member))
    }

    pub fn oldest(&self) -> Option<LogSegment> {
        self.members.values().next().copied()
    }

    /// Whether a segment has joined or left since the last call.
    pub fn take_change_of_members(&mut self) -> bool {
        std::mem::take(&mut self.have_members_changed)
    }

    /// How many segments it has.
    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// How to read the segment at `sequence`, and where its batches end.
    pub fn codec(&self, sequence: Sequence) -> Option<(Codec, u32)> {
        let LogSegment { id, previous_end, opened_at, layout, end } =
            *self.members.get(&sequence)?;
        let (Self { partition, stream, .. }, generation) =
            (self, self.allocator.segment(id).generation());
        let (partition, stream) = (*partition, *stream);
        let identity =
            Identity { partition, stream, sequence, generation, previous_end, opened_at, layout };
        Some((self.allocator.codec(id, identity), end))
    }

    /// Whether `address` is in the open segment.
    pub fn is_open_at(&self, address: Address) -> bool {
        let within = |codec: &Codec| codec.start..codec.start.plus(codec.segment_bytes as usize);
        self.open.as_ref().is_some_and(|open| within(&open.codec).contains(&address))
    }

    /// How many records the open segment has, if there is one.
    pub fn open_records(&self) -> Option<usize> {
        self.open.as_ref().map(|open| open.records)
    }

    /// If the segment is open: how many blocks of its summary the writer has been given, and the
    /// entries that follow those.
    pub fn open_summary(&self, sequence: Sequence) -> Option<(usize, &[Entry])> {
        let open = self.open.as_ref().filter(|open| open.codec.identity.sequence == sequence)?;
        Some((open.summary_blocks(), &open.entries))
    }

    pub fn is_writing_summary(&self) -> bool {
        self.unwritten.iter().any(|write| matches!(write, Unwritten::Summary))
    }

    /// Takes a sealed segment out of the log.
    pub(super) fn remove(&mut self, sequence: Sequence) {
        let member = self.members.remove(&sequence).expect("it is in the log");
        self.have_members_changed = true;
        self.allocator.segment(member.id).set_reclaimable(false);
    }

    /// Takes every segment out of the log, and returns them. The open batch is dropped, so a
    /// sequence is skipped, or recovery could take the next segment for the log's continuation.
    pub(super) fn remove_all(&mut self) -> Vec<SegmentId> {
        let ids: Vec<_> = self.members.values().map(|member| member.id).collect();
        ids.iter().for_each(|&id| self.allocator.segment(id).set_reclaimable(false));
        self.open = None;
        self.resume(BTreeMap::new(), self.next.next());
        ids
    }
}
