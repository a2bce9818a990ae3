//! One partition's log: appending at its head, and retiring from its tail.
//!
//! ```text
//!   flushed_tail      tail                            flushed      open batch
//!        │  retired    │         sealed            │     │  open      │
//!        [ segment ]   [ segment ]   [ segment ]   [ batch batch batch ░░ ]
//! ```
//!
//! Any core appends, under the partition's lock, to a batch in RAM. Closed batches go to the
//! drive's writer.

pub mod allocator;
pub mod contents;
pub mod group_commit;
pub mod id_lease;
pub mod ownership;
pub mod record_reader;
pub mod segment_scanner;
pub mod summary_reader;
pub mod superblock;
pub mod write_budget;
pub mod write_queue;

use std::collections::VecDeque;
use std::sync::Arc;

use crate::base::hash::KeyHash;
use crate::device::Buffer;
use crate::format::block::{BlockHeader, HEADER_BYTES, Identity, Role};
use crate::format::compression::Compressor;
use crate::format::record::{Chunks, Kind, RecordHeader};
use crate::format::summary::{self, Codec, ENTRIES_PER_BLOCK, Entry};
use crate::format::superblock::Bounds;
use crate::format::{Address, BATCH_BYTES_MAX, BLOCK_BYTES, Position, SegmentId, Sequence};
use crate::log::allocator::{Purpose, SegmentAllocator};
use crate::log::write_queue::{Write, WriteQueue};

/// Summary blocks are written this many at a time.
const SUMMARY_RUN_BLOCKS: usize = 4;

/// A batch that starts with a record up to this size gets a half-size buffer, as small records
/// waste little of it on padding.
const SMALL_RECORD_BYTES_MAX: usize = 8 << 10;

/// The log has no room until the writer or reclaim has made some.
#[derive(Debug)]
pub(crate) struct Busy;

/// A record to append.
#[derive(Clone, Copy)]
pub(crate) struct Record<'a> {
    /// The hash of the item's key, even if the record is a chunk.
    pub hash: KeyHash,
    pub header: RecordHeader,
    pub key: &'a [u8],
    /// The value as stored, after any compression.
    pub value: &'a [u8],
    /// The chunks, if this is the manifest of a large value.
    pub chunks: Option<Chunks>,
}

impl<'a> Record<'a> {
    /// A record with no CAS, flags, expiry or chunks yet.
    pub fn new(
        hash: KeyHash,
        kind: Kind,
        key: &'a [u8],
        value: &'a [u8],
        compressor: Option<&'a mut Compressor>,
    ) -> Self {
        let shorter = compressor.and_then(|compressor| compressor.compress(value));
        let value = shorter.unwrap_or(value);
        let header =
            RecordHeader { compressed: shorter.is_some(), ..RecordHeader::new(kind, key, value) };
        Self { hash, header, key, value, chunks: None }
    }
}

/// A segment of the log.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LogSegment {
    pub id: SegmentId,
    pub previous_end: u32,
    pub opened_at: u32,
    /// Where its closed batches end.
    pub end: u32,
}

/// The last segment, while it takes records.
struct Open {
    codec: Codec,
    records: usize,
    /// The summary entries that are not yet in a block handed to the writer.
    entries: Vec<Entry>,
    /// The batch being filled, which starts at the segment's `end`.
    batch: Option<Batch>,
}

struct Batch {
    buffer: Buffer,
    used_bytes: usize,
    only_copies: bool,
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
    /// Oldest first, with consecutive sequences that end just before `next`.
    members: VecDeque<LogSegment>,
    next: Sequence,
    open: Option<Open>,
    unwritten: VecDeque<Unwritten>,
    /// The end of the last closed batch.
    closed: Position,
    /// Segments before this one are sealed, and wholly written.
    written: Sequence,
    /// Segments before this one are dead.
    tail: Sequence,
    /// The tail as the superblock on the device has it.
    flushed_tail: Sequence,
    flushed: Position,
    client_bytes: u64,
}

impl Log {
    /// A log that takes nothing until it has been [resumed](Self::resume).
    pub fn new(
        partition: usize,
        allocator: Arc<SegmentAllocator>,
        writes: Arc<WriteQueue>,
    ) -> Self {
        Self {
            allocator,
            writes,
            partition: partition as u16,
            members: VecDeque::new(),
            next: Sequence::default(),
            open: None,
            unwritten: VecDeque::new(),
            closed: Position::default(),
            written: Sequence::default(),
            tail: Sequence::default(),
            flushed_tail: Sequence::default(),
            flushed: Position::default(),
            client_bytes: 0,
        }
    }

    /// Continues the log from the sealed segments that recovery kept, which end at
    /// `bounds.resumed`.
    pub fn resume(&mut self, members: VecDeque<LogSegment>, Bounds { tail, resumed, .. }: Bounds) {
        self.members = members;
        (self.next, self.written) = (resumed.sequence.next(), resumed.sequence.next());
        (self.closed, self.flushed) = (resumed, resumed);
        (self.tail, self.flushed_tail) = (tail, tail);
    }

    /// The total size of the closed batches that hold a client's record, not just reclaim's copies.
    pub fn client_bytes(&self) -> u64 {
        self.client_bytes
    }

    /// Appends a record. On [`Busy`] no record was added, though a batch or segment may have been
    /// closed.
    pub fn append(
        &mut self,
        record: &Record<'_>,
        purpose: Purpose,
    ) -> Result<(Address, Entry), Busy> {
        let size_bytes = record.header.size_bytes();
        self.make_room(size_bytes, purpose)?;
        let end = self.open_end();
        let open = self.open.as_mut().expect("room was made");
        let batch = open.batch.as_mut().expect("room was made");
        let offset = end + batch.used_bytes;
        let address = open.codec.start.plus(offset);
        let out = &mut batch.buffer[batch.used_bytes..][..size_bytes];
        let binding = self.allocator.salt().at(open.codec.identity.generation, address);
        record.header.encode(record.key, record.value, binding, out);
        batch.used_bytes += size_bytes;
        batch.only_copies &= purpose == Purpose::Reclaim;
        let entry = Entry::new(record.hash, &record.header, record.chunks, offset as u32);
        open.entries.push(entry);
        open.records += 1;
        Ok((address, entry))
    }

    fn make_room(&mut self, size_bytes: usize, purpose: Purpose) -> Result<(), Busy> {
        if !self.allocator.may_append(purpose) {
            return Err(Busy);
        }
        if let Some(open) = &self.open {
            let (used, capacity) =
                open.batch.as_ref().map_or((0, 0), |batch| (batch.used_bytes, batch.buffer.len()));
            let joins = used + size_bytes <= capacity;
            let before =
                if joins { used } else { used.next_multiple_of(BLOCK_BYTES) + HEADER_BYTES };
            let end = (self.open_end() + before + size_bytes).next_multiple_of(BLOCK_BYTES);
            let fits =
                end + summary::size_bytes(open.records + 1) <= open.codec.segment_bytes as usize;
            if !fits || open.codec.identity.sequence < self.tail {
                self.seal()?;
            } else {
                // One entry must stay for the seal, which may come before any other record.
                if open.entries.len() > SUMMARY_RUN_BLOCKS * ENTRIES_PER_BLOCK {
                    self.write_summary(SUMMARY_RUN_BLOCKS)?;
                }
                if joins {
                    return Ok(());
                }
                self.close_batch();
            }
        }
        // The buffer is taken first, so that no segment is ever opened and left empty.
        let whole =
            (size_bytes > SMALL_RECORD_BYTES_MAX).then(|| self.writes.pool().take(BATCH_BYTES_MAX));
        let buffer =
            whole.flatten().or_else(|| self.writes.pool().take(BATCH_BYTES_MAX / 2)).ok_or(Busy)?;
        if self.open.is_none() {
            self.open_segment(purpose)?;
        }
        self.open.as_mut().expect("just opened").batch =
            Some(Batch { buffer, used_bytes: HEADER_BYTES, only_copies: true });
        Ok(())
    }

    fn open_segment(&mut self, purpose: Purpose) -> Result<(), Busy> {
        let (id, generation) = self.allocator.allocate(purpose, self.next).ok_or(Busy)?;
        let (partition, sequence) = (self.partition, self.next);
        let (previous_end, opened_at) =
            (self.closed.offset, self.allocator.segment(id).opened_at());
        let identity = Identity { partition, sequence, generation, previous_end, opened_at };
        self.members.push_back(LogSegment { id, previous_end, opened_at, end: 0 });
        self.next = self.next.next();
        let entries = Vec::with_capacity(SUMMARY_RUN_BLOCKS * ENTRIES_PER_BLOCK + 1);
        self.open = Some(Open {
            codec: self.allocator.codec(id, identity),
            records: 0,
            entries,
            batch: None,
        });
        Ok(())
    }

    /// Hands the open batch, if there is one, to the writer.
    pub fn close_batch(&mut self) {
        let Some(open) = &mut self.open else { return };
        let Some(Batch { mut buffer, used_bytes, only_copies }) = open.batch.take() else { return };
        let member = self.members.back_mut().expect("the open segment is a member");
        let address = open.codec.start.plus(member.end as usize);
        buffer.truncate(used_bytes.next_multiple_of(BLOCK_BYTES));
        buffer[used_bytes..].fill(0);
        let role = Role::Batch { bytes: used_bytes as u32, only_copies };
        let header = BlockHeader { identity: open.codec.identity, flushed: self.flushed, role };
        header.encode(self.allocator.salt(), address, &mut buffer);
        member.end += buffer.len() as u32;
        self.client_bytes += if only_copies { 0 } else { buffer.len() as u64 };
        self.closed = Position { sequence: open.codec.identity.sequence, offset: member.end };
        let buffer = Arc::new(buffer);
        self.unwritten.push_back(Unwritten::Batch { address, buffer: Arc::clone(&buffer) });
        self.writes.push(Write { partition: self.partition, address, buffer });
    }

    fn write_summary(&mut self, blocks: usize) -> Result<(), Busy> {
        let open = self.open.as_mut().expect("only an open segment has entries");
        let mut buffer = self.writes.pool().take(blocks * BLOCK_BYTES).ok_or(Busy)?;
        let first = (open.records - open.entries.len()) / ENTRIES_PER_BLOCK;
        let entries = open.entries.drain(..blocks * ENTRIES_PER_BLOCK);
        let address =
            open.codec.encode_blocks(first, entries.as_slice(), self.flushed, &mut buffer);
        self.unwritten.push_back(Unwritten::Summary);
        self.writes.push(Write { partition: self.partition, address, buffer: Arc::new(buffer) });
        Ok(())
    }

    /// Ends the open segment, if there is one.
    pub fn seal(&mut self) -> Result<(), Busy> {
        self.close_batch();
        let Some(open) = &self.open else { return Ok(()) };
        let mut buffer = self.writes.pool().take(BLOCK_BYTES).ok_or(Busy)?;
        if let blocks @ 1.. = summary::full_blocks(open.entries.len()) {
            self.write_summary(blocks)?;
        }
        let Open { codec, records, entries, .. } = self.open.take().expect("checked above");
        codec.encode_seal(&entries, records, self.closed.offset, self.flushed, &mut buffer);
        self.unwritten.push_back(Unwritten::Seal(codec.identity.sequence));
        self.writes.push(Write {
            partition: self.partition,
            address: codec.seal_address(),
            buffer: Arc::new(buffer),
        });
        Ok(())
    }

    /// Notes that the oldest write that was handed to the writer has finished.
    pub fn note_written(&mut self) {
        match self.unwritten.pop_front().expect("each write finishes once") {
            Unwritten::Batch { address, buffer } => {
                let (id, offset) = self.allocator.geometry().locate(address);
                self.allocator.segment(id).set_written(offset + buffer.len() as u32);
            }
            Unwritten::Summary => {}
            Unwritten::Seal(sequence) => self.written = sequence.next(),
        }
    }

    /// The log from `address` to the end of its batch, if that is still in RAM.
    pub fn unwritten_from(&self, address: Address) -> Option<&[u8]> {
        let open = self.open.as_ref().and_then(|open| {
            let batch = open.batch.as_ref()?;
            Some((open.codec.start.plus(self.open_end()), &batch.buffer[..batch.used_bytes]))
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
        let Some(Open { codec, batch: Some(batch), .. }) = &self.open else { return self.closed };
        Position {
            sequence: codec.identity.sequence,
            offset: (self.open_end() + batch.used_bytes) as u32,
        }
    }

    pub fn tail(&self) -> Sequence {
        self.tail
    }

    pub fn flushed(&self) -> Position {
        self.flushed
    }

    pub fn flushed_tail(&self) -> Sequence {
        self.flushed_tail
    }

    pub fn note_flushed(&mut self, position: Position) {
        self.flushed = position;
    }

    /// The segment at `sequence`, unless it is dead or yet to come.
    pub fn member(&self, sequence: Sequence) -> Option<LogSegment> {
        let from_back = self.next.0.checked_sub(sequence.0).filter(|_| sequence >= self.tail)?;
        self.members.get(self.members.len().checked_sub(from_back as usize)?).copied()
    }

    /// How to read the segment at `sequence`, and where its batches end.
    pub fn codec(&self, sequence: Sequence) -> Option<(Codec, u32)> {
        let LogSegment { id, previous_end, opened_at, end } = self.member(sequence)?;
        let generation = self.allocator.segment(id).generation();
        let identity =
            Identity { partition: self.partition, sequence, generation, previous_end, opened_at };
        Some((self.allocator.codec(id, identity), end))
    }

    pub fn segments(&self) -> impl ExactSizeIterator<Item = SegmentId> {
        self.members.iter().map(|member| member.id)
    }

    pub fn has_open_segment(&self) -> bool {
        self.open.is_some()
    }

    pub fn is_open(&self, sequence: Sequence) -> bool {
        self.open.as_ref().is_some_and(|open| open.codec.identity.sequence == sequence)
    }

    /// If the segment is open: how many blocks of its summary the writer has been given, and the
    /// entries that follow those.
    pub fn open_summary(&self, sequence: Sequence) -> Option<(usize, &[Entry])> {
        let open = self.open.as_ref().filter(|_| self.is_open(sequence))?;
        Some(((open.records - open.entries.len()) / ENTRIES_PER_BLOCK, &open.entries))
    }

    pub fn is_writing_summary(&self) -> bool {
        self.unwritten.iter().any(|write| matches!(write, Unwritten::Summary))
    }

    /// Whether the segment is sealed, and all of it can be read from the device.
    pub fn is_written(&self, sequence: Sequence) -> bool {
        sequence < self.written
    }

    /// Declares the oldest segment dead. It becomes free once a superblock with the new tail is
    /// durable.
    pub fn retire_oldest(&mut self) {
        self.tail = self.tail.next();
    }

    pub fn retire_all(&mut self) {
        self.tail = self.next;
    }

    /// How many sealed segments are dead and not yet free.
    pub fn retired(&self) -> usize {
        let sealed_end = self.next.0 - u64::from(self.open.is_some());
        self.tail.0.min(sealed_end).saturating_sub(self.first().0) as usize
    }

    /// Notes that the superblock on the device has `tail`, and returns the segments before it,
    /// which can now be freed.
    pub fn release(&mut self, tail: Sequence) -> impl Iterator<Item = SegmentId> {
        self.flushed_tail = tail;
        let count = tail.min(self.written).0.saturating_sub(self.first().0);
        self.members.drain(..count as usize).map(|member| member.id)
    }

    fn first(&self) -> Sequence {
        Sequence(self.next.0 - self.members.len() as u64)
    }

    fn open_end(&self) -> usize {
        self.members.back().map_or(0, |member| member.end as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::group_commit::GroupCommit;
    use super::id_lease::IdLease;
    use super::write_budget::WriteBudget;
    use super::*;
    use crate::base::clock::{Clock, Now};
    use crate::base::doorbell::Doorbell;
    use crate::base::ids::Ids;
    use crate::device::{Pool, Region};
    use crate::format::{Geometry, Salt};

    fn empty_log() -> Log {
        let (bell, geometry) =
            (Arc::new(Doorbell::new().unwrap()), Geometry::for_size(16 << 20).unwrap());
        let group_commit = Arc::new(GroupCommit::new(Arc::clone(&bell)));
        let ids = Arc::new(IdLease::new(Arc::new(Ids::resume(0, None)), group_commit));
        ids.note_durable(ids.next_ceiling(false));
        let allocator =
            SegmentAllocator::new(Salt(1), geometry, ids, Arc::new(Clock::new(0, Now::default())));
        allocator.release(geometry.log_segments());
        let pool = Pool::new(Region::anonymous(5 * BATCH_BYTES_MAX).unwrap());
        let writes = WriteQueue::new(pool, WriteBudget::new(None), bell);
        let mut log = Log::new(0, Arc::new(allocator), Arc::new(writes));
        log.resume(VecDeque::new(), Bounds { tail: Sequence(1), ..Bounds::default() });
        log
    }

    #[test]
    fn a_segment_can_be_sealed_after_an_append_that_found_no_buffer() {
        let mut log = empty_log();
        let record = Record::new(KeyHash { place: 1, tag: 1 }, Kind::Tombstone, b"k", b"", None);
        for _ in 0..SUMMARY_RUN_BLOCKS * ENTRIES_PER_BLOCK {
            log.append(&record, Purpose::Store).unwrap();
        }
        log.close_batch();
        // This leaves room for a summary, and none for a batch.
        let mut taken: Vec<_> = std::iter::from_fn(|| log.writes.pool().take(32 << 10)).collect();
        taken.pop();
        assert!(log.append(&record, Purpose::Store).is_err());
        log.seal().unwrap();
    }
}
