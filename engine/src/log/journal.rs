//! Writes a drive's journal, and reads it back after a stop or a crash.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::segment_scanner::read_around_errors;
use crate::device::io::Io;
use crate::device::{Buffer, Operation};
use crate::format::journal::{Item, JournalPosition, JournalRoot, RoundBuffer, RoundHeader};
use crate::format::{BLOCK_BYTES, Generation, Geometry, Salt};

const PIECE_BYTES: usize = 128 << 10;

pub(crate) struct Journal {
    pub root: JournalRoot,
    salt: Salt,
    geometry: Geometry,
    /// The half that is in use, and where its rounds end.
    half: usize,
    head: JournalPosition,
}

impl Journal {
    pub fn new(root: JournalRoot, salt: Salt, geometry: Geometry) -> Self {
        Self { head: root.flushed, root, salt, geometry, half: 0 }
    }

    /// A new journal elsewhere, whose generations go on from this one's.
    pub fn moved_to(self, root: JournalRoot) -> Self {
        Self { root, ..self }
    }

    /// Whether no checkpoint has been written where it is now.
    pub fn is_new(&self) -> bool {
        self.root.flushed.generation == Generation(0)
    }

    pub fn head(&self) -> JournalPosition {
        self.head
    }

    pub fn half_bytes(&self) -> usize {
        self.root.half_bytes(&self.geometry)
    }

    /// Whether a round can be appended. A quarter of the half stays unused, so that the next
    /// checkpoint has room for all that this half holds and more.
    pub fn has_room_for(&self, round: &RoundBuffer, unit_bytes: usize) -> bool {
        self.head.offset as usize + round.padded_bytes(unit_bytes) <= self.half_bytes() / 4 * 3
    }

    /// Goes over to the other half, whose first round must be a checkpoint. Its generation is at
    /// least `least`.
    pub fn switch(&mut self, least: Generation) {
        let generation = Generation(self.head.generation.0 + 1).max(least);
        (self.half, self.head) = (1 - self.half, JournalPosition { generation, offset: 0 });
    }

    /// Writes a round, which the caller must flush before the next. Returns its length.
    pub async fn append(
        &mut self,
        io: &Io,
        round: RoundBuffer,
        unit_bytes: usize,
        mut take_buffer: impl AsyncFnMut(usize) -> io::Result<Buffer>,
    ) -> io::Result<usize> {
        let start = self.head.offset as usize;
        if start + round.padded_bytes(unit_bytes) > self.half_bytes() {
            return Err(io::Error::other("its journal is too small for a checkpoint"));
        }
        let place = |offset: usize| self.root.locate(&self.geometry, self.half, start + offset);
        let bytes = round.finish(self.salt, self.head.generation, place(0).0, unit_bytes);
        let mut done = 0;
        while done < bytes.len() {
            let (address, room) = place(done);
            let piece = &bytes[done..bytes.len().min(done + room.min(PIECE_BYTES))];
            let mut buffer = take_buffer(piece.len()).await?;
            buffer.copy_from_slice(piece);
            io.perform(Operation::Write { offset: address.0, buffer: Arc::new(buffer) }).await?;
            done += piece.len();
        }
        self.head.offset += done as u32;
        Ok(done)
    }

    /// What the two checkpoints take, which after a clean stop is all that counts. None if one of
    /// them cannot be read.
    pub async fn checkpoints(&self, io: &Io) -> Option<Vec<Range<u64>>> {
        let mut ranges = Vec::new();
        for half in [0, 1] {
            let (header, mut offset) = (HalfReader::new(self, io, half).header(0).await?, 0);
            while offset < header.round_bytes.min(self.half_bytes()) {
                let (address, room) = self.root.locate(&self.geometry, half, offset);
                let bytes = room.min(header.round_bytes - offset);
                ranges.push(address.0..address.plus(bytes).0);
                offset += bytes;
            }
        }
        Some(ranges)
    }

    /// Passes the items of the last checkpoint and of the rounds after it to `each`. Returns false
    /// if some that were durable are lost. After a crash, anything that cannot be read may be.
    pub async fn read(&mut self, io: &Io, crashed: bool, mut each: impl FnMut(Item<'_>)) -> bool {
        if self.is_new() {
            return true;
        }
        let mut halves = [0, 1].map(|half| HalfReader::new(self, io, half));
        let mut firsts = [halves[0].header(0).await, halves[1].header(0).await];
        let generation_of = |first: Option<RoundHeader>| first.map(|header| header.generation);
        let newer = usize::from(generation_of(firsts[1]) > generation_of(firsts[0]));
        // A checkpoint that a crash has torn leaves the other half in force.
        let (mut half, mut reached) = (newer, JournalPosition::default());
        for candidate in [newer, 1 - newer] {
            let Some(generation) = generation_of(firsts[candidate].take()) else { continue };
            let offset = halves[candidate].rounds(generation, &mut each).await;
            if offset > 0 {
                (half, reached) = (candidate, JournalPosition { generation, offset });
                break;
            }
        }

        // Each round is flushed before the next is written, so a later one shows that it was.
        let (mut is_whole, mut last) = (reached >= self.root.flushed, reached.generation);
        for (number, reader) in halves.iter_mut().enumerate() {
            let (from, mut offset) = (if number == half { reached.offset as usize } else { 0 }, 0);
            while offset < self.half_bytes() && (crashed || offset == 0) {
                if let Some(RoundHeader { generation, .. }) = reader.header(offset).await {
                    is_whole &= offset <= from || generation < reached.generation;
                    last = last.max(generation);
                }
                is_whole &= !(crashed && offset == from && reader.is_unreadable(from));
                offset = (offset + BLOCK_BYTES).max(from);
            }
        }
        (self.half, self.head.generation) = (half, last.max(self.head.generation));
        is_whole
    }
}

/// One half, read ahead in pieces.
struct HalfReader<'a> {
    io: &'a Io,
    root: JournalRoot,
    salt: Salt,
    geometry: Geometry,
    half: usize,
    /// A copy of the half from `window_start` on. Unreadable blocks are zeros in it.
    window: Vec<u8>,
    window_start: usize,
    unreadable: Vec<usize>,
    /// How far the last round that was looked at claimed to reach.
    claimed_end: usize,
}

impl<'a> HalfReader<'a> {
    fn new(journal: &Journal, io: &'a Io, half: usize) -> Self {
        let Journal { salt, geometry, .. } = *journal;
        let (root, window, unreadable) = (journal.root.clone(), Vec::new(), Vec::new());
        Self { io, root, salt, geometry, half, window, window_start: 0, unreadable, claimed_end: 0 }
    }

    /// Reads the sound rounds of a generation from the start, and returns where they end.
    async fn rounds(&mut self, generation: Generation, each: &mut impl FnMut(Item<'_>)) -> u32 {
        let mut offset = 0;
        while let Some(header) =
            self.header(offset).await.filter(|one| one.generation == generation)
        {
            self.claimed_end = offset + header.round_bytes;
            let bytes = self.load(offset, header.round_bytes).await;
            let Some(items) = bytes.and_then(|bytes| header.items(bytes)) else { break };
            items.into_iter().for_each(&mut *each);
            offset += header.round_bytes;
        }
        offset as u32
    }

    /// Whether part of a round at `offset` could not be read.
    fn is_unreadable(&self, offset: usize) -> bool {
        let round = offset..self.claimed_end.max(offset + BLOCK_BYTES);
        self.unreadable.iter().any(|block| round.contains(block))
    }

    async fn header(&mut self, offset: usize) -> Option<RoundHeader> {
        self.load(offset, BLOCK_BYTES).await?;
        let (address, _) = self.root.locate(&self.geometry, self.half, offset);
        RoundHeader::decode(&self.window[offset - self.window_start..], self.salt, address)
    }

    /// The half from `start` on, with at least `bytes` in it, unless the half ends before that.
    async fn load(&mut self, start: usize, bytes: usize) -> Option<&[u8]> {
        (start + bytes <= self.root.half_bytes(&self.geometry)).then_some(())?;
        if start < self.window_start || start + bytes > self.window_start + self.window.len() {
            let passed = start.checked_sub(self.window_start).unwrap_or(usize::MAX);
            self.window.drain(..passed.min(self.window.len()));
            self.window_start = start;
        }
        while self.window_start + self.window.len() < start + bytes {
            let from = self.window_start + self.window.len();
            let (address, room) = self.root.locate(&self.geometry, self.half, from);
            let piece =
                read_around_errors(self.io, address, room.min(PIECE_BYTES), &mut self.window);
            self.unreadable.extend(piece.await.into_iter().map(|offset| from + offset));
        }
        Some(&self.window[start - self.window_start..])
    }
}
