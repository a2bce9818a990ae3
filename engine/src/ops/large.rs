//! Values too long for one record. They are written and read a chunk at a time, so no such value
//! is ever whole in RAM.
//!
//! Each chunk is a record with an index entry of its own, in the key's partition. The manifest comes
//! last and names them, so an upload that is given up or cut short changes nothing.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;

use crate::base::hash::KeyHash;
use crate::base::ids::KeySpace;
use crate::device::io::Class;
use crate::format::record::{CHUNK_BYTES, Chunks, Kind, VALUE_BYTES_MAX};
use crate::log::allocator::Purpose;
use crate::log::contents::Want;
use crate::log::{Busy, Record};
use crate::ops::item::Value;
use crate::ops::lookup::{Lookup, Target};
use crate::ops::refusal::{Refusal, check_room, no_room, request_room};
use crate::state::context::DriveContext;
use crate::state::partition::{Partition, PartitionGuard};
use crate::state::store::StoreState;

/// How many chunks a reader asks for ahead of its caller.
const READ_AHEAD: usize = 4;
/// A reader that fails halfway cannot take back the chunks that it has returned, so it retries a
/// chunk this many times.
const RETRIES_MAX: u8 = 2;

/// A value that is stored in chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Large {
    pub(crate) hash: KeyHash,
    pub(crate) chunks: Chunks,
}

/// A large value that is being written. Once it is finished, commit it as a
/// [`Body`](crate::nonblocking::Body).
pub struct Upload {
    store: Arc<StoreState>,
    space: KeySpace,
    large: Large,
    next_id: u64,
    /// How often the partition had been cleared when the upload began.
    clearings: u64,
    /// False if the write budget rejected the value. Its chunks are then not written.
    pub(crate) admitted: bool,
}

impl Upload {
    /// The exact length of what [`Worker::upload`](crate::nonblocking::Worker::upload) takes next,
    /// or 0 once the value is complete.
    pub fn wants_bytes(&self) -> usize {
        self.large.chunks.bytes_in(self.next_id)
    }

    /// The value, which can be read back while the upload lasts.
    pub fn large(&self) -> Large {
        self.large
    }

    pub(crate) fn finished_for(&self, hash: KeyHash) -> &Chunks {
        assert!(self.wants_bytes() == 0 && self.large.hash == hash, "unfinished, or another key's");
        &self.large.chunks
    }

    #[cfg(test)]
    pub(crate) fn was_cleared(&self) -> bool {
        !self.partition().has_chunks(self.large.hash, &self.large.chunks)
            && self.partition().lock().clearings() != self.clearings
    }

    fn partition(&self) -> &Partition {
        let drive = &self.store.drives()[self.store.drive_of(self.large.hash)];
        drive.partition(self.large.hash)
    }

    /// Whether a chunk has been evicted. Losing chunks to a clearing is not a failure: the value
    /// counts as stored and then cleared.
    pub(crate) fn was_evicted(&self, guard: &PartitionGuard<'_>) -> bool {
        guard.clearings() == self.clearings
            && !self.partition().has_chunks(self.large.hash, &self.large.chunks)
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut account) = self.partition().lock_account(self.space.id) {
            account.end_upload(self.large.chunks.value_bytes());
        }
        self.partition().lock().end_upload(&self.large.chunks);
    }
}

impl fmt::Debug for Upload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upload").field("large", &self.large).finish_non_exhaustive()
    }
}

/// A large value that is being read.
#[derive(Debug)]
pub struct LargeReader {
    large: Large,
    token: u64,
    unstarted: Range<u64>,
    started: VecDeque<Lookup>,
    retries: u8,
}

impl LargeReader {
    /// [`Worker::poll`](crate::nonblocking::Worker::poll) reports `token` each time that one of the
    /// reader's reads finishes.
    pub fn new(large: Large, token: u64) -> Self {
        Self { large, token, unstarted: large.chunks.ids(), started: VecDeque::new(), retries: 0 }
    }

    /// Moves on from the chunk that [`Worker::read_large`](crate::nonblocking::Worker::read_large)
    /// last gave.
    pub fn advance(&mut self) {
        self.started.pop_front();
        self.retries = 0;
    }
}

/// Why a value cannot be read to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lost {
    /// A chunk has been evicted or is damaged.
    ForGood,
    /// The device gives no answer.
    ForNow,
}

impl Upload {
    /// `hash` is that of the key, and `cx` is for the key's drive.
    pub(crate) fn begin(
        cx: &DriveContext,
        space: KeySpace,
        hash: KeyHash,
        value_bytes: u64,
    ) -> Result<Self, Refusal> {
        let (drive, partition) = (cx.drive(), cx.drive().partition(hash));
        if !drive.is_serving() {
            return Err(Refusal::Failed);
        }
        // A deleted tenant's id may be another's by now, whose quota the upload would take.
        let is_deleted = cx.store().tenants().is_some_and(|tenants| !tenants.is_current(space));
        if is_deleted || value_bytes > VALUE_BYTES_MAX.min(drive.geometry().size_bytes / 4) {
            return Err(Refusal::Full);
        }
        let first_id =
            drive.ids().take(Chunks::count_for(value_bytes)).ok_or_else(|| request_room(cx))?;
        if partition
            .lock_account(space.id)
            .is_some_and(|mut account| !account.begin_upload(value_bytes))
        {
            return Err(Refusal::Full);
        }
        let large = Large { hash, chunks: Chunks::new(first_id, value_bytes) };
        let mut guard = partition.lock();
        guard.begin_upload(large.chunks);
        Ok(Self {
            store: Arc::clone(cx.core().store()),
            space,
            large,
            next_id: first_id,
            clearings: guard.clearings(),
            admitted: drive.writes().budget().admits(false),
        })
    }

    /// Appends the next chunk.
    pub(crate) fn append(&mut self, cx: &DriveContext, value: &[u8]) -> Result<(), Refusal> {
        assert!((1..=CHUNK_BYTES).contains(&value.len()) && value.len() == self.wants_bytes());
        let (hash, drive) = (self.large.hash, cx.drive());
        if !drive.is_serving() {
            return Err(Refusal::Failed);
        }
        if !self.admitted {
            self.next_id += 1;
            return Ok(());
        }
        let (key, mut compressor) = (&hash.to_bytes(), cx.core().compressor());
        let mut record = Record::new(hash, Kind::Chunk, key, value, compressor.as_deref_mut());
        (record.header.tenant, record.header.cas) = (self.space.id, self.next_id);
        let mut guard = drive.partition(hash).lock();
        check_room(cx, record.header.size_bytes() as u64)?;
        guard
            .put(&mut record, None, 0, Purpose::Store, None)
            .map_err(|Busy| no_room(cx, &mut guard))?;
        guard.note_uploaded(&self.large.chunks, record.value.len());
        // A tenant is charged for its chunks' index entries, and their number is derived from the
        // size. So with tenants the size must stay uncompressed.
        if cx.store().tenants().is_none() {
            self.large.chunks.note_saving(value.len() - record.value.len());
        }
        self.next_id += 1;
        cx.core().stay_awake();
        Ok(())
    }
}

impl LargeReader {
    pub(crate) fn hash(&self) -> KeyHash {
        self.large.hash
    }

    /// The current chunk, which is empty at the end of the value.
    pub(crate) fn chunk(&mut self, cx: &DriveContext) -> Poll<Result<&[u8], Lost>> {
        let (hash, class) = (self.large.hash, Class::Client { token: self.token });
        let ids = self.unstarted.by_ref().take(READ_AHEAD - self.started.len());
        for id in ids {
            let mut lookup = Lookup::new(hash, Target::Chunk { id }, Want::Value, class);
            lookup.start(cx);
            self.started.push_back(lookup);
        }
        let Some(lookup) = self.started.front_mut() else { return Poll::Ready(Ok(&[])) };
        loop {
            if !lookup.resolve(cx, &[]) {
                return Poll::Pending;
            } else if lookup.item().is_some() {
                break;
            } else if lookup.is_inconclusive() {
                return Poll::Ready(Err(Lost::ForNow));
            } else if self.retries == RETRIES_MAX {
                // Dropping the chunk makes the item a miss, instead of failing every reader
                // halfway.
                lookup.drop_damaged_chunk(cx);
                return Poll::Ready(Err(Lost::ForGood));
            }
            self.retries += 1;
            lookup.restart();
        }
        let Some(Value::Bytes(bytes)) = lookup.item().map(|item| item.value) else {
            unreachable!("a chunk is one record");
        };
        Poll::Ready(Ok(bytes))
    }
}
