//! Reads a large value, a few chunks ahead of its caller.

use std::collections::VecDeque;
use std::ops::Range;
use std::task::Poll;

use serde::{Deserialize, Serialize};

use super::{Encoded, Large, Pinned};
use crate::base::hash::KeyHash;
use crate::device::io::Class;
use crate::format::manifest::CHUNK_BYTES;
use crate::log::contents::Want;
use crate::ops::barrier::Barrier;
use crate::ops::commit::{Change, commit};
use crate::ops::item::Value;
use crate::ops::lookup::{Lookup, Target};
use crate::state::context::DriveContext;
use crate::state::partition::{Pin, Use};

/// How many chunks a reader asks for ahead of its caller.
const READ_AHEAD: usize = 4;
/// A reader that fails halfway cannot take back the chunks that it has returned, so it retries a
/// chunk this many times.
const RETRIES_MAX: u8 = 2;

/// A large value that is being read. From its first read on, the value stays whole even if its key is
/// overwritten or deleted.
#[derive(Debug)]
pub struct LargeReader {
    large: Large,
    token: u64,
    unstarted: Range<u64>,
    started: VecDeque<Lookup>,
    /// How many chunks may be started at a time.
    depth: usize,
    retries: u8,
    pinned: Option<Pinned>,
    /// The lookup of its manifest, once a chunk is known to be lost.
    manifest: Option<Box<Lookup>>,
}

impl LargeReader {
    /// What a reader allocates. The chunks themselves are in the worker's read buffers.
    pub const MEMORY_BYTES: usize = READ_AHEAD * size_of::<Lookup>();

    /// [`Worker::poll`](crate::nonblocking::Worker::poll) reports `token` each time that one of the
    /// reader's reads finishes.
    pub fn new(large: Large, token: u64) -> Self {
        let (unstarted, started) = (0..large.chunks.count(), VecDeque::new());
        Self {
            large,
            token,
            unstarted,
            started,
            depth: READ_AHEAD,
            retries: 0,
            pinned: None,
            manifest: None,
        }
    }

    /// Leaves out the [`Upload::kept_bytes`](super::Upload::kept_bytes) of an append.
    pub fn after(mut self, kept_bytes: u64) -> Self {
        self.unstarted.start = kept_bytes / CHUNK_BYTES as u64;
        self
    }

    /// Turns reading ahead on or off. A caller that may pause for long should turn it off, because
    /// chunks that are left waiting lose their buffers to other reads, and are read again.
    pub fn set_read_ahead(&mut self, is_on: bool) {
        self.depth = if is_on { READ_AHEAD } else { 1 };
    }

    /// Moves on from the chunk that [`Worker::read_large`](crate::nonblocking::Worker::read_large)
    /// last gave.
    pub fn advance(&mut self) {
        self.started.pop_front();
        self.retries = 0;
    }

    /// The value that it reads.
    pub fn large(&self) -> Large {
        self.large
    }

    /// Its place, from which a program that takes the store over can go on.
    pub fn suspend(self) -> SuspendedRead {
        let next_chunk = self.unstarted.start - self.started.len() as u64;
        SuspendedRead { large: self.large.encode(), next_chunk }
    }
}

/// A [`LargeReader`] during a handover.
#[derive(Debug, Serialize, Deserialize)]
pub struct SuspendedRead {
    large: Encoded,
    next_chunk: u64,
}

/// Why a value cannot be read to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lost {
    /// A chunk has been evicted or is damaged.
    ForGood,
    /// The device gives no answer.
    ForNow,
}

impl LargeReader {
    pub(crate) fn hash(&self) -> KeyHash {
        self.large.hash
    }

    pub(crate) fn resume(
        drives: &[DriveContext],
        read: &SuspendedRead,
        token: u64,
    ) -> Option<Self> {
        let (large, cx) = read.large.decode(drives)?;
        let mut reader = Self::new(large, token);
        reader.unstarted.start = read.next_chunk;
        reader.pin(cx);
        Some(reader)
    }

    fn pin(&mut self, cx: &DriveContext) {
        let Large { hash, chunks } = self.large;
        self.pinned.get_or_insert_with(|| {
            let pin = Pin { hash, chunks, usage: Use::Read, growth_bytes: 0 };
            Pinned::new(cx, &mut cx.drive().partition(hash).lock(), pin)
        });
    }

    /// The current chunk, which is empty at the end of the value.
    pub(crate) fn chunk(&mut self, cx: &DriveContext) -> Poll<Result<&[u8], Lost>> {
        let (hash, class) = (self.large.hash, Class::Client { token: self.token });
        let chunks = self.large.chunks;
        if self.manifest.is_some() {
            return self.give_up(cx).map(Err);
        }
        self.pin(cx);
        let numbers = self.unstarted.by_ref().take(self.depth.saturating_sub(self.started.len()));
        for id in numbers.map(|number| chunks.id(number)) {
            let mut lookup = Lookup::new(hash, Target::Chunk { id }, Want::Value, class);
            lookup.start(cx);
            self.started.push_back(lookup);
        }
        loop {
            let Some(lookup) = self.started.front_mut() else { return Poll::Ready(Ok(&[])) };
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
                return self.give_up(cx).map(Err);
            }
            self.retries += 1;
            lookup.restart();
        }
        let Some(Value::Bytes(bytes)) = self.started[0].item().map(|item| item.value) else {
            unreachable!("a chunk is one record");
        };
        Poll::Ready(Ok(bytes))
    }

    /// Deletes the item if it still seems whole, as it does when another entry of the index has the
    /// lost chunk's tag.
    fn give_up(&mut self, cx: &DriveContext) -> Poll<Lost> {
        let Large { hash, chunks } = self.large;
        // The other chunks give their read buffers up.
        self.unstarted.start -= self.started.drain(..).count() as u64;
        if cx.drive().partition(hash).has_chunks(hash, &chunks) {
            let class = Class::Client { token: self.token };
            let new = || Box::new(Lookup::new(hash, Target::Hash, Want::Header, class));
            let lookup = self.manifest.get_or_insert_with(new);
            if !lookup.resolve(cx, &[]) {
                return Poll::Pending;
            }
            if lookup.found().is_some_and(|found| found.chunks == Some(chunks)) {
                // If the log is busy, the next reader tries again.
                let _ = commit(cx, lookup, &[], Change::Delete, &mut Barrier::default());
            }
        }
        Poll::Ready(Lost::ForGood)
    }
}
