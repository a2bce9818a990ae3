//! Takes every index entry out of one segment, by dropping it or by copying its record.

use std::collections::VecDeque;

use super::policy::{Job, JobKind, Policy};
use crate::drive::Drive;
use crate::format::block::Identity;
use crate::format::record::{Chunks, Head, Kind};
use crate::format::summary::{Codec, Entry};
use crate::format::{Address, BATCH_BYTES_MAX, BLOCK_BYTES, Sequence};
use crate::hash::KeyHash;
use crate::index::{Pointer, Slot};
use crate::io::Class;
use crate::lane::Lane;
use crate::ledger::Charge;
use crate::log::Record;
use crate::lookup::{Lookup, Other, Target, Want};
use crate::partition::{Books, Partition};
use crate::scan::Scanner;
use crate::space::Claimant;
use crate::stats::Counter;
use crate::summary_reader::{SummaryReader, Unsound};
use crate::task::until;

/// How many entries are judged in one turn of the core.
const ENTRIES_PER_TURN: usize = 512;
/// Records this close together are fetched with one read.
const GAP_BYTES_MAX: usize = 16 << 10;
/// With alignment, two such reads fit one word of a pool.
const READ_BYTES_MAX: usize = BATCH_BYTES_MAX - 2 * BLOCK_BYTES;
const READS_IN_FLIGHT: usize = 3;

/// The large value, if any, that a key has or is about to have.
#[derive(Clone, Copy)]
struct Owner {
    hash: KeyHash,
    chunks: Chunks,
    reads: u8,
}

pub(super) struct Victim<'a> {
    lane: &'a Lane,
    drive: &'a Drive,
    partition: &'a Partition,
    kind: JobKind,
    codec: Codec,
    end: u32,
}

impl<'a> Victim<'a> {
    /// None if the segment is dead already.
    pub fn new(lane: &'a Lane, job: Job, sequence: Sequence) -> Option<Self> {
        let drive = lane.drive();
        let partition = &drive.partitions[job.partition];
        let books = partition.lock();
        let member = books.log.member(sequence)?;
        let identity = Identity {
            partition: job.partition as u16,
            sequence,
            generation: drive.space.segment(member.id).generation(),
            previous_end: member.previous_end,
        };
        let codec = drive.codec(member.id, identity);
        Some(Self { lane, drive, partition, kind: job.kind, codec, end: member.end })
    }

    pub async fn empty(&self) {
        if self.through_summary().await.is_ok() || !self.is_alive(&self.partition.lock()) {
            return;
        }
        self.lane.counters().damaged.add(1);
        tracing::warn!(
            "a summary on {} is damaged; reading its segment instead",
            self.drive.name()
        );
        self.through_records().await;
    }

    pub async fn drop_expired(&self) {
        // What a damaged summary hides stays until the segment is reclaimed.
        let _ = self.through_summary().await;
    }

    async fn through_summary(&self) -> Result<(), Unsound> {
        let mut reader = SummaryReader::open(self.lane.io(), self.codec, self.end).await?;
        while let Some(entries) = reader.next().await? {
            self.settle(entries).await;
        }
        Ok(())
    }

    async fn through_records(&self) {
        let mut scanner = Scanner::new(self.lane.io(), &self.lane.store().hasher, self.codec);
        let (mut offset, mut whole) = (0, true);
        while offset < self.end {
            match scanner.batch(offset).await {
                Ok(batch) => {
                    self.settle(&batch.entries).await;
                    offset = batch.end;
                }
                Err(_) => (offset, whole) = (offset + BLOCK_BYTES as u32, false),
            }
        }
        let books = &mut *self.partition.lock();
        if whole || !self.is_alive(books) {
            return;
        }
        // Nothing says which keys the rest were, but none of their entries may outlive the segment.
        let inside = self.codec.start..self.codec.start.plus(self.codec.segment_bytes as usize);
        self.partition.index.remove_if(|_, pointer| {
            let doomed = inside.contains(&pointer.address);
            if doomed {
                books.ledger.remove(Charge::guess(pointer), 0);
                self.lane.counters().damaged.add(1);
            }
            doomed
        });
        books.cover.tail = books.cover.tail.max(self.codec.identity.sequence.next());
    }

    /// Drops or copies whichever of the entries are in the index.
    async fn settle(&self, entries: &[Entry]) {
        let mut keep = Vec::new();
        let mut owner = None;
        for turn in entries.chunks(ENTRIES_PER_TURN) {
            turn.iter().for_each(|entry| self.partition.index.prefetch(entry.index_hash()));
            for entry in turn.iter().filter(|entry| entry.kind != Kind::Tombstone) {
                let Some((_, pointer)) = self.find(entry) else { continue };
                if entry.expiry().has_passed(self.lane.seconds()) {
                    self.drop_entry(entry, Some(&self.lane.counters().expirations));
                } else if self.kind == JobKind::Sweep {
                    continue;
                } else if entry.kind == Kind::Chunk {
                    owner = self.owner_of(entry, owner).await;
                    let size = |owner: Owner| owner.chunks.size_bytes();
                    if owner.is_some_and(|owner| self.keeps(owner.reads, size(owner), entry)) {
                        keep.push(*entry);
                    } else {
                        // The item counts as evicted when its head is reached.
                        self.drop_entry(entry, None);
                        owner = None;
                    }
                } else if self.keeps(pointer.reads, entry.read_bytes() as u64, entry) {
                    keep.push(*entry);
                } else {
                    self.drop_entry(entry, Some(&self.lane.counters().evictions));
                }
            }
            self.lane.pause().await;
        }
        self.copy_all(&keep).await;
    }

    fn keeps(&self, reads: u8, item_bytes: u64, entry: &Entry) -> bool {
        // A head costs next to nothing, and its chunks have been judged already.
        self.kind == JobKind::Compact
            || (reads > 0 && entry.kind == Kind::Large)
            || (reads > 0
                && self.drive.policy.lock().grants_lap(
                    self.drive,
                    reads,
                    item_bytes,
                    entry.read_bytes() as u64,
                ))
    }

    /// The live value that a chunk is part of. `last` is the answer for the chunk before.
    async fn owner_of(&self, chunk: &Entry, last: Option<Owner>) -> Option<Owner> {
        let owns = |owner: &Owner| owner.hash == chunk.hash && chunk.is_among(&owner.chunks);
        if last.as_ref().is_some_and(owns) {
            return last;
        }
        // Uploads are looked at first, because one ends only after its head is in the index.
        let uploading = |chunks| Owner { hash: chunk.hash, chunks, reads: u8::MAX };
        let upload =
            self.partition.lock().uploads.iter().map(|upload| uploading(upload.chunks)).find(owns);
        if upload.is_some() {
            return upload;
        }
        let mut lookup =
            Lookup::start(self.lane, chunk.hash, Target::Hash, Want::Head, Class::Chore);
        until(|| lookup.resolve(self.lane, &[]).then_some(())).await;
        let Some(found) = lookup.found() else {
            // A head that cannot be read just now may still be there.
            let unsure = lookup.others.iter().any(|&(_, other)| other == Other::Unreadable);
            return unsure.then(|| Owner { hash: chunk.hash, chunks: Chunks::new(0, 0), reads: 0 });
        };
        let reads = self
            .partition
            .index
            .find(chunk.hash, found.spot.address)
            .map_or(0, |(_, now)| now.reads);
        let chunks = found.chunks.filter(|_| lookup.item().is_some())?;
        Some(Owner { hash: chunk.hash, chunks, reads }).filter(owns)
    }

    /// Copies records, which are in the order of their offsets, to the head of the log.
    async fn copy_all(&self, mut entries: &[Entry]) {
        let io = self.lane.io();
        let mut reads = VecDeque::new();
        loop {
            while reads.len() < READS_IN_FLIGHT && !entries.is_empty() {
                let (run, bytes) = next_run(&mut entries);
                reads.push_back((run, io.read(self.address(&run[0]), bytes, Class::Chore)));
            }
            let Some((run, ticket)) = reads.pop_front() else { return };
            let fetched = io.fetch_started(ticket).await;
            for entry in run {
                match &fetched {
                    Ok(bytes) => {
                        self.copy(entry, &bytes[(entry.offset - run[0].offset) as usize..]).await
                    }
                    // One bad sector should cost only the records on it.
                    Err(_) => {
                        let alone = io.fetch(self.address(entry), entry.read_bytes()).await;
                        self.copy(entry, alone.as_deref().unwrap_or_default()).await;
                    }
                }
            }
        }
    }

    async fn copy(&self, entry: &Entry, bytes: &[u8]) {
        let counters = self.lane.counters();
        let Some(record) = self.decode(entry, bytes) else {
            return self.drop_entry(entry, Some(&counters.damaged));
        };
        if record.chunks.is_some_and(|chunks| !self.partition.has_chunks(entry.hash, &chunks)) {
            return self.drop_entry(entry, Some(&counters.evictions));
        }
        let attempt = || {
            let books = &mut *self.partition.lock();
            let Some((slot, pointer)) = self.find(entry).filter(|_| self.is_alive(books)) else {
                return true;
            };
            // Halving the count lets an item that is no longer read go after a lap or two.
            let reads =
                if self.kind == JobKind::Compact { pointer.reads } else { pointer.reads / 2 };
            let put = self.partition.put(
                books,
                self.drive,
                &record,
                Some((slot, reads)),
                Claimant::Reclaim,
            );
            if put.is_ok() {
                books
                    .ledger
                    .remove(Charge::of(entry), self.drive.segment_at(pointer.address).since());
                counters.copies.add(1);
            }
            put.is_ok()
        };
        let copied = || match attempt() {
            true => Some(true),
            false if Policy::expects_room(self.drive) => None,
            // With a segment open, it is only a write buffer that is lacking.
            false if self.partition.lock().log.has_open_segment() => None,
            false => Some(attempt()),
        };
        if !self.lane.patiently(copied).await {
            self.drop_entry(entry, Some(&counters.evictions).filter(|_| entry.kind != Kind::Chunk));
        }
    }

    fn decode<'b>(&self, entry: &Entry, bytes: &'b [u8]) -> Option<Record<'b>> {
        let head = Head::decode(
            bytes,
            self.drive.salt.at(self.codec.identity.generation, self.address(entry)),
        )?;
        let value = head.checked_value(bytes)?;
        let chunks = if head.kind == Kind::Large { Some(Chunks::decode(value)?) } else { None };
        Some(Record { hash: entry.hash, head, key: head.key(bytes), value, chunks })
    }

    fn drop_entry(&self, entry: &Entry, counter: Option<&Counter>) {
        let books = &mut *self.partition.lock();
        let Some((slot, pointer)) = self.find(entry).filter(|_| self.is_alive(books)) else {
            return;
        };
        self.partition.remove(books, self.drive, slot, pointer.address, Charge::of(entry));
        if self.kind == JobKind::Sweep {
            books.cover.position = books.log.head();
        } else {
            books.cover.tail = books.cover.tail.max(self.codec.identity.sequence.next());
        }
        counter.inspect(|counter| counter.add(1));
    }

    /// After a clearing the segment may be reused, and its addresses then mean other records.
    fn is_alive(&self, books: &Books) -> bool {
        books.log.tail() <= self.codec.identity.sequence
    }

    fn find(&self, entry: &Entry) -> Option<(Slot, Pointer)> {
        self.partition.index.find(entry.index_hash(), self.address(entry))
    }

    fn address(&self, entry: &Entry) -> Address {
        self.codec.start.plus(entry.offset as usize)
    }
}

/// Splits off the first entries, as many as one read should fetch, and gives that read's length.
fn next_run<'a>(entries: &mut &'a [Entry]) -> (&'a [Entry], usize) {
    let start = entries[0].offset as usize;
    let (mut count, mut end) = (0, start);
    for entry in *entries {
        let (from, to) = (entry.offset as usize, entry.offset as usize + entry.read_bytes());
        if count > 0 && (from < start || from > end + GAP_BYTES_MAX || to > start + READ_BYTES_MAX)
        {
            break;
        }
        (count, end) = (count + 1, end.max(to));
    }
    (entries.split_off(..count).expect("there are that many"), end - start)
}
