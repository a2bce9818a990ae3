//! Takes every index entry out of one segment, by dropping it or by copying its record.

use parking_lot::Mutex;

use super::policy::{Job, JobKind, Policy};
use crate::base::hash::KeyHash;
use crate::base::stats::Counter;
use crate::base::task::until;
use crate::device::io::Class;
use crate::format::record::{Chunks, Kind};
use crate::format::summary::{Codec, Entry};
use crate::format::{BLOCK_BYTES, Position, Sequence};
use crate::index::{Pointer, Slot};
use crate::log::Record;
use crate::log::allocator::Purpose;
use crate::log::contents::Want;
use crate::log::record_reader::read_records;
use crate::log::segment_scanner::SegmentScanner;
use crate::log::summary_reader::{SummaryReader, Unsound};
use crate::ops::lookup::{Lookup, Target, Verdict};
use crate::state::context::DriveContext;
use crate::state::drive::Drive;
use crate::state::live_data::Charge;
use crate::state::partition::{OldEntry, Partition, PartitionGuard};
use crate::state::removals::Removal;

/// How many entries are examined in one turn of the core's loop.
const ENTRIES_PER_TURN: usize = 128;
/// A record that must be kept has no segment to go to.
pub(super) struct NoRoom;

enum Stop {
    Unsound,
    NoRoom,
}

impl From<Unsound> for Stop {
    fn from(_: Unsound) -> Self {
        Self::Unsound
    }
}

impl From<NoRoom> for Stop {
    fn from(_: NoRoom) -> Self {
        Self::NoRoom
    }
}

/// The large value that a chunk belongs to, whether committed or still being uploaded.
#[derive(Clone, Copy)]
struct Owner {
    hash: KeyHash,
    chunks: Chunks,
    reads: u8,
}

pub(super) struct Victim<'a> {
    cx: &'a DriveContext,
    drive: &'a Drive,
    partition: &'a Partition,
    policy: &'a Mutex<Policy>,
    kind: JobKind,
    /// The counter for this job's evictions: for the index or for the log.
    evictions: &'a Counter,
    codec: Codec,
    end: u32,
}

impl<'a> Victim<'a> {
    /// None if the segment is dead already.
    pub fn new(
        cx: &'a DriveContext,
        policy: &'a Mutex<Policy>,
        job: Job,
        sequence: Sequence,
    ) -> Option<Self> {
        let drive = cx.drive();
        let partition = &drive.partitions()[job.partition];
        let (codec, end) = partition.lock().log().codec(sequence)?;
        let counters = cx.counters();
        let evictions = if job.for_index { &counters.index_evictions } else { &counters.evictions };
        Some(Self { cx, drive, partition, policy, kind: job.kind, evictions, codec, end })
    }

    pub async fn evacuate(&self) -> Result<(), NoRoom> {
        match self.through_summary().await {
            Err(Stop::NoRoom) => return Err(NoRoom),
            Err(Stop::Unsound) if self.is_alive(&self.partition.lock()) => {}
            _ => return Ok(()),
        }
        self.cx.counters().damaged.add(1);
        tracing::warn!(
            "a summary on {} is damaged; reading its segment instead",
            self.drive.name()
        );
        self.through_records().await
    }

    pub async fn drop_expired(&self) {
        // Entries behind a damaged summary stay in the index until the segment is reclaimed.
        let _ = self.through_summary().await;
    }

    async fn through_summary(&self) -> Result<(), Stop> {
        let mut reader = SummaryReader::open(self.cx.io(), self.codec, self.end).await?;
        while let Some(entries) = reader.next().await? {
            self.reinsert_or_drop(entries).await?;
        }
        Ok(())
    }

    async fn through_records(&self) -> Result<(), NoRoom> {
        let mut scanner = SegmentScanner::new(self.cx.io(), self.cx.store().hasher(), self.codec);
        let (mut offset, mut whole) = (0, true);
        while offset < self.end {
            match scanner.batch(offset).await {
                Ok(batch) => {
                    self.reinsert_or_drop(&batch.entries).await?;
                    offset = batch.end;
                }
                Err(_) => (offset, whole) = (offset + BLOCK_BYTES as u32, false),
            }
        }
        let mut guard = self.partition.lock();
        // The keys in the damaged batches are unknown, but no index entry may outlive its segment.
        if !whole && self.is_alive(&guard) {
            self.cx.counters().damaged.add(guard.evict_segment(&self.codec));
        }
        Ok(())
    }

    /// Drops or copies whichever of the entries are in the index.
    async fn reinsert_or_drop(&self, entries: &[Entry]) -> Result<(), NoRoom> {
        let mut keep = Vec::new();
        let mut owner = None;
        for turn in entries.chunks(ENTRIES_PER_TURN) {
            self.partition.index().prefetch(turn.iter().map(Entry::index_hash));
            for entry in turn.iter().filter(|entry| entry.kind != Kind::Tombstone) {
                let Some((_, pointer)) = self.find(entry) else { continue };
                if entry.expiry().has_passed(self.cx.seconds()) {
                    self.drop_entry(entry, Some(&self.cx.counters().expirations));
                } else if self.is_below_floor(entry) {
                    self.drop_entry(entry, None);
                } else if self.kind == JobKind::Sweep {
                    continue;
                } else if entry.kind == Kind::Chunk {
                    owner = self.owner_of(entry, owner).await;
                    let size = |owner: Owner| owner.chunks.size_bytes();
                    if owner.is_some_and(|owner| self.keeps(owner.reads, size(owner), entry)) {
                        keep.push(*entry);
                    } else {
                        // The item counts as evicted when its manifest is reached.
                        self.drop_entry(entry, None);
                        owner = None;
                    }
                } else if self.keeps(pointer.reads, entry.read_bytes() as u64, entry) {
                    keep.push(*entry);
                } else {
                    self.drop_entry(entry, Some(self.evictions));
                }
            }
            self.cx.pause().await;
        }
        read_records(self.cx.io(), &self.codec, &keep, async |entry, record| {
            self.copy(entry, record).await
        })
        .await
    }

    /// Whether the record's tenant has evicted or cleared it. A sweep leaves the record in the log,
    /// so it may drop the entry only once the log has a watermark for it.
    fn is_below_floor(&self, entry: &Entry) -> bool {
        let at = Position { sequence: self.codec.identity.sequence, offset: entry.offset };
        let account = || self.partition.lock_account(entry.tenant);
        entry.kind != Kind::Chunk
            && self.partition.hides(entry.tenant, self.codec.address_of(entry))
            && (self.kind != JobKind::Sweep
                || account().is_some_and(|account| account.has_marked(self.partition.number(), at)))
    }

    fn keeps(&self, reads: u8, item_bytes: u64, entry: &Entry) -> bool {
        // A large value's manifest is cheap to copy, and its chunks have already been kept or dropped.
        self.kind == JobKind::Compact
            || (reads > 0 && entry.kind == Kind::Large)
            || (reads > 0
                && self.policy.lock().grants_reinsertion(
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
        // Uploads are checked before the index, because an upload ends only after its manifest is
        // indexed.
        let uploading = |chunks| Owner { hash: chunk.hash, chunks, reads: u8::MAX };
        let upload = self.partition.lock().uploads().map(uploading).find(owns);
        if upload.is_some() {
            return upload;
        }
        let mut lookup = Lookup::new(chunk.hash, Target::Hash, Want::Header, Class::Background);
        until(|| lookup.resolve(self.cx, &[]).then_some(())).await;
        let Some(found) = lookup.found() else {
            // A manifest that cannot be read just now may still be there.
            let unsure = lookup.ruled_out.iter().any(|&(_, other)| other != Verdict::AnotherKey);
            return unsure.then(|| Owner { hash: chunk.hash, chunks: Chunks::new(0, 0), reads: 0 });
        };
        let reads = self
            .partition
            .index()
            .find(chunk.hash, found.record_id.address)
            .map_or(0, |(_, now)| now.reads);
        let chunks = found.chunks.filter(|_| lookup.item().is_some())?;
        Some(Owner { hash: chunk.hash, chunks, reads }).filter(owns)
    }

    /// Copies a record to the head of the log.
    async fn copy(&self, entry: &Entry, record: Option<Record<'_>>) -> Result<(), NoRoom> {
        let counters = self.cx.counters();
        let whole = |record: &Record<'_>| {
            record.chunks.is_none_or(|chunks| self.partition.has_chunks(entry.hash, &chunks))
        };
        let evicts = self.cx.store().config().evict;
        let Some(record) = record.filter(whole) else {
            let cause =
                if record.is_some() && evicts { &counters.evictions } else { &counters.damaged };
            self.drop_entry(entry, Some(cause));
            return Ok(());
        };
        let attempt = || {
            let guard = &mut self.partition.lock();
            let Some((slot, pointer)) = self.find(entry).filter(|_| self.is_alive(guard)) else {
                return true;
            };
            // Halving the count lets an item that is no longer read be evicted after one or two
            // more passes.
            let reads =
                if self.kind == JobKind::Compact { pointer.reads } else { pointer.reads / 2 };
            let old = OldEntry { slot, address: pointer.address, charge: Charge::of(entry) };
            // The tenant may have evicted or cleared the record since it was chosen for copying.
            // Holding the account's lock prevents that from here on.
            let account = self.partition.lock_account(entry.tenant);
            if self.is_below_floor(entry) {
                drop(account);
                self.drop_locked(guard, entry, None);
                return true;
            }
            let put = guard.put(&mut { record }, Some(old), reads, Purpose::Reclaim, account);
            counters.copies.add(put.is_ok().into());
            put.is_ok()
        };
        let copied = || match attempt() {
            true => Some(true),
            false if Policy::expects_room(self.drive) => None,
            // The log has an open segment, so only a write buffer is lacking.
            false if self.partition.lock().log().has_open_segment() => None,
            false => Some(attempt()),
        };
        match self.cx.wait_until(copied).await {
            true => {}
            false if evicts => self
                .drop_entry(entry, Some(&counters.evictions).filter(|_| entry.kind != Kind::Chunk)),
            false => return Err(NoRoom),
        }
        Ok(())
    }

    fn drop_entry(&self, entry: &Entry, counter: Option<&Counter>) {
        self.drop_locked(&mut self.partition.lock(), entry, counter);
    }

    fn drop_locked(
        &self,
        guard: &mut PartitionGuard<'_>,
        entry: &Entry,
        counter: Option<&Counter>,
    ) {
        let Some((slot, pointer)) = self.find(entry).filter(|_| self.is_alive(guard)) else {
            return;
        };
        let removal = match self.kind {
            JobKind::Sweep => Removal::Logged,
            JobKind::Compact | JobKind::Evict => Removal::Evicted(self.codec.identity.sequence),
        };
        guard.remove(
            OldEntry { slot, address: pointer.address, charge: Charge::of(entry) },
            removal,
        );
        if entry.kind == Kind::Chunk {
            guard.pressure().note_dead_chunk();
        }
        counter.inspect(|counter| counter.add(1));
    }

    /// After a clearing the segment may be reused, and its addresses then mean other records.
    fn is_alive(&self, guard: &PartitionGuard<'_>) -> bool {
        guard.log().tail() <= self.codec.identity.sequence
    }

    fn find(&self, entry: &Entry) -> Option<(Slot, Pointer)> {
        self.partition.index().find(entry.index_hash(), self.codec.address_of(entry))
    }
}
