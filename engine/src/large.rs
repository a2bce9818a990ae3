//! Values too long for one record. They are written and read a chunk at a time, so no such value
//! is ever whole in RAM.
//!
//! Each chunk is a record with an index entry of its own, in the key's partition. The head comes
//! last and names them, so an upload that is given up or cut short changes nothing.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;

use crate::format::record::{CHUNK_BYTES, Chunks, Kind, VALUE_BYTES_MAX};
use crate::hash::KeyHash;
use crate::io::Class;
use crate::item::{Value, Want};
use crate::log::{Busy, Record};
use crate::lookup::{Lookup, Target};
use crate::partition::{Books, Partition, Uploading};
use crate::refusal::{Refusal, admit, busy, no_room};
use crate::shared::Shared;
use crate::space::Claimant;
use crate::tenant::Tenant;
use crate::worker::Worker;

/// How many chunks a reader asks for ahead of its caller.
const READ_AHEAD: usize = 4;
/// A reader that fails halfway cannot take back what it gave, so it tries a chunk again.
const RETRIES_MAX: u8 = 2;

/// A value that is stored in chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Large {
    pub(crate) hash: KeyHash,
    pub(crate) chunks: Chunks,
}

/// A large value on its way in. Once it is finished, commit it as a [`Body`](crate::Body).
pub struct Upload {
    store: Arc<Shared>,
    tenant: Tenant,
    large: Large,
    next_id: u64,
    /// The partition's count when the upload began.
    clearings: u64,
    /// If the write budget has kept it out, its chunks are not written.
    pub(crate) admitted: bool,
}

impl Upload {
    /// The exact length of what [`Worker::upload`] takes next, which is 0 once it has all.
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
            && self.partition().lock().clearings != self.clearings
    }

    fn partition(&self) -> &Partition {
        let drive = &self.store.drives[self.store.drive_of(self.large.hash)];
        drive.partition(self.large.hash)
    }

    /// Chunks that a clearing took are no failure: the value was stored, and then cleared.
    pub(crate) fn was_evicted(&self, partition: &Partition, books: &Books) -> bool {
        books.clearings == self.clearings
            && !partition.has_chunks(self.large.hash, &self.large.chunks)
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut tab) = self.store.drives[0].tab(self.tenant.id) {
            tab.end_upload(self.large.chunks.value_bytes());
        }
        let partition = self.partition();
        let books = &mut *partition.lock();
        books.uploads.retain(|other| other.chunks.ids() != self.large.chunks.ids());
        partition.publish(books);
    }
}

impl fmt::Debug for Upload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upload").field("large", &self.large).finish_non_exhaustive()
    }
}

/// A large value on its way out.
#[derive(Debug)]
pub struct LargeReader {
    large: Large,
    token: u64,
    unstarted: Range<u64>,
    started: VecDeque<Lookup>,
    retries: u8,
}

impl LargeReader {
    /// [`Worker::poll`] reports `token` each time that one of the reader's reads finishes.
    pub fn new(large: Large, token: u64) -> Self {
        Self { large, token, unstarted: large.chunks.ids(), started: VecDeque::new(), retries: 0 }
    }

    /// Moves on from the chunk that [`Worker::read_large`] last gave.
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

impl Worker {
    /// Starts a value for `key` of at most [`Store::value_bytes_max`](crate::Store::value_bytes_max).
    pub fn begin_upload(
        &self,
        tenant: Tenant,
        key: &[u8],
        value_bytes: u64,
    ) -> Result<Upload, Refusal> {
        let hash = self.turn.store.hasher.hash(tenant.id, key);
        let lane = self.lane_of(hash);
        let drive = lane.drive();
        if !drive.service.is_up() {
            return Err(Refusal::Failed);
        }
        if value_bytes > VALUE_BYTES_MAX.min(drive.geometry.size_bytes / 4) {
            return Err(Refusal::Full);
        }
        let first_id = drive.take_ids(Chunks::count_for(value_bytes)).ok_or_else(|| busy(lane))?;
        if drive.tab(tenant.id).is_some_and(|mut tab| !tab.begin_upload(value_bytes)) {
            return Err(Refusal::Full);
        }
        let large = Large { hash, chunks: Chunks::new(first_id, value_bytes) };
        let mut books = drive.partition(hash).lock();
        books.uploads.push(Uploading { chunks: large.chunks, bytes: 0 });
        let store = Arc::clone(&self.turn.store);
        Ok(Upload {
            store,
            tenant,
            large,
            next_id: first_id,
            clearings: books.clearings,
            admitted: drive.allowance.admits(false),
        })
    }

    /// Adds the next [`Upload::wants_bytes`] of the value.
    pub fn upload(&self, upload: &mut Upload, value: &[u8]) -> Result<(), Refusal> {
        assert!((1..=CHUNK_BYTES).contains(&value.len()) && value.len() == upload.wants_bytes());
        let hash = upload.large.hash;
        let lane = self.lane_of(hash);
        let drive = lane.drive();
        if !drive.service.is_up() {
            return Err(Refusal::Failed);
        }
        if !upload.admitted {
            upload.next_id += 1;
            return Ok(());
        }
        let (key, compressor) = (&hash.to_bytes(), &mut *self.turn.compressor.borrow_mut());
        let compressor = lane.store().config.compress.then_some(compressor);
        let mut record = Record::new(hash, Kind::Chunk, key, value, compressor);
        (record.head.tenant, record.head.cas) = (upload.tenant.id, upload.next_id);
        let partition = drive.partition(hash);
        let books = &mut *partition.lock();
        admit(lane, record.head.size_bytes() as u64)?;
        partition
            .put(books, drive, &mut record, None, Claimant::Store, None)
            .map_err(|Busy| no_room(lane, partition, books))?;
        if let Some(own) =
            books.uploads.iter_mut().find(|other| other.chunks.ids() == upload.large.chunks.ids())
        {
            own.bytes += record.value.len() as u64;
        }
        // A tenant is charged for its chunks' index entries, which only the whole size tells.
        if drive.tenants.is_none() {
            upload.large.chunks.note_saving(value.len() - record.value.len());
        }
        partition.publish(books);
        if partition.index.is_crowded() {
            drive.want_reclaim();
        }
        upload.next_id += 1;
        self.turn.again.set(true);
        Ok(())
    }

    /// The next chunk of a value, which is empty at the end. It stays the same until
    /// [`LargeReader::advance`].
    pub fn read_large<'a>(&self, reader: &'a mut LargeReader) -> Poll<Result<&'a [u8], Lost>> {
        let (hash, class) = (reader.large.hash, Class::Client { token: reader.token });
        let lane = self.lane_of(hash);
        let ids = reader.unstarted.by_ref().take(READ_AHEAD - reader.started.len());
        for id in ids {
            let mut lookup = Lookup::new(hash, Target::Chunk { id }, Want::Value, class);
            lookup.start(lane);
            reader.started.push_back(lookup);
        }
        let Some(lookup) = reader.started.front_mut() else { return Poll::Ready(Ok(&[])) };
        loop {
            if !lookup.resolve(lane, &[]) {
                return Poll::Pending;
            } else if lookup.item().is_some() {
                break;
            } else if lookup.is_inconclusive() {
                return Poll::Ready(Err(Lost::ForNow));
            } else if reader.retries == RETRIES_MAX {
                // Without this chunk the item misses, instead of failing each reader halfway.
                lookup.drop_damaged_chunk(lane);
                return Poll::Ready(Err(Lost::ForGood));
            }
            reader.retries += 1;
            lookup.restart();
        }
        let Some(Value::Bytes(bytes)) = lookup.item().map(|item| item.value) else {
            unreachable!("a chunk is one record");
        };
        Poll::Ready(Ok(bytes))
    }
}
