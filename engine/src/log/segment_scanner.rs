//! Reads a segment's batches, for when it has no summary that can be trusted.
//!
//! Only the first batch's place is known; each header gives the next. Nothing is searched for, so
//! no bytes inside a value are ever taken for a record.

use crate::base::clock::Expiry;
use crate::base::hash::{Hasher, KeyHash};
use crate::device::io::Io;
use crate::format::block::{BlockHeader, HEADER_BYTES, Origin, Role};
use crate::format::manifest::Chunks;
use crate::format::note::Note;
use crate::format::record::{Kind, RecordHeader};
use crate::format::summary::{Codec, Entry};
use crate::format::{Address, BATCH_BYTES_MAX, BLOCK_BYTES, Position};

/// A batch whose headers and keys are all sound.
pub(crate) struct Batch {
    pub entries: Vec<Entry>,
    /// How many of its values fail their checksum.
    pub damaged_values: u64,
    /// Where its records end, and where the next batch starts.
    pub records_end: u32,
    pub end: u32,
    pub flushed: Position,
    pub origin: Origin,
}

/// A record whose header and key are sound.
pub(crate) struct Scanned {
    pub entry: Entry,
    size_bytes: usize,
    pub value_is_sound: bool,
}

/// Why there is no batch at an offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    /// What is there fails a checksum. It may never have been written.
    Unsound,
    /// The read failed.
    Unreadable,
}

/// A segment's data, read ahead in pieces.
pub(crate) struct SegmentScanner<'a> {
    io: &'a Io,
    hasher: &'a Hasher,
    codec: Codec,
    /// A copy of the segment from `window_start` on. Unreadable blocks are zeros in it.
    window: Vec<u8>,
    window_start: usize,
    unreadable: Vec<usize>,
    reached: u32,
}

impl<'a> SegmentScanner<'a> {
    pub fn new(io: &'a Io, hasher: &'a Hasher, codec: Codec) -> Self {
        Self {
            io,
            hasher,
            codec,
            window: Vec::new(),
            window_start: 0,
            unreadable: Vec::new(),
            reached: 0,
        }
    }

    pub async fn batch(&mut self, offset: u32) -> Result<Batch, Flaw> {
        self.reached = offset;
        let start = offset as usize;
        let header = self.header(start).await?;
        let Role::Batch { bytes, origin } = header.role else { return Err(Flaw::Unsound) };
        let bytes = bytes as usize;
        if !(HEADER_BYTES..=BATCH_BYTES_MAX).contains(&bytes) {
            return Err(Flaw::Unsound);
        }
        self.load(start, bytes).await?;
        let flaw = self.flaw_in(start, bytes);
        let data = &self.window[start - self.window_start..][..bytes];
        let end = (start + self.codec.identity.layout.padded(bytes)) as u32;
        let (records_end, flushed) = ((start + bytes) as u32, header.flushed);
        let mut batch =
            Batch { entries: Vec::new(), damaged_values: 0, records_end, end, flushed, origin };
        let mut at = HEADER_BYTES;
        while at < bytes {
            self.reached = (start + at) as u32;
            let record = self.decode(&data[at..], self.reached).ok_or(flaw)?;
            batch.damaged_values += u64::from(!record.value_is_sound);
            batch.entries.push(record.entry);
            at += record.size_bytes;
        }
        Ok(batch)
    }

    /// The offset of the last header, a batch's or a record's, that [`Self::batch`] looked at.
    pub fn reached(&self) -> u32 {
        self.reached
    }

    /// The record that `entry` names, whatever the state of its batch.
    pub async fn record(&mut self, entry: &Entry) -> Option<Scanned> {
        let offset = entry.offset as usize;
        let start = offset - offset % BLOCK_BYTES;
        let end = (offset + entry.read_bytes()).min(self.data_bytes_max());
        self.load(start, end.checked_sub(start)?).await.ok()?;
        self.decode(self.window.get(offset - self.window_start..)?, entry.offset)
    }

    /// The record that starts `record`, if its header and key are sound.
    fn decode(&self, record: &[u8], offset: u32) -> Option<Scanned> {
        let address = self.codec.start.plus(offset as usize);
        let binding = self.codec.salt.at(self.codec.identity.generation, address);
        let header = RecordHeader::decode(record, binding)
            .filter(|header| header.size_bytes() <= record.len())?;
        let hash = match header.kind {
            _ if header.is_encrypted => header.stated_hash(record)?,
            Kind::Value | Kind::Large => self.hasher.hash(header.tenant, header.key(record)),
            Kind::Note => Note::hash_in(&header),
            Kind::Version1Tombstone if header.expiry == Expiry::NEVER => {
                self.hasher.hash(header.tenant, header.key(record))
            }
            Kind::Chunk | Kind::Version1Tombstone => {
                KeyHash::from_bytes(header.key(record).try_into().ok()?)
            }
        };
        let value = header.checked_value(record);
        let chunks = value.filter(|_| header.kind == Kind::Large).and_then(Chunks::decode);
        Some(Scanned {
            entry: Entry::new(hash, &header, chunks, offset),
            size_bytes: header.size_bytes(),
            value_is_sound: value.is_some(),
        })
    }

    /// The furthest flushed position that any block header from `offset` on records.
    pub async fn flushed_after(&mut self, offset: u32) -> Position {
        let mut flushed = Position::default();
        for start in (offset as usize..self.data_bytes_max()).step_by(BLOCK_BYTES) {
            if let Ok(header) = self.header(start).await {
                flushed = flushed.max(header.flushed);
            }
        }
        flushed
    }

    /// [`Flaw::Unreadable`] if any block in the range could not be read, and otherwise
    /// [`Flaw::Unsound`].
    pub fn flaw_in(&self, start: usize, bytes: usize) -> Flaw {
        let any = self.unreadable.iter().any(|block| (start..start + bytes).contains(block));
        if any { Flaw::Unreadable } else { Flaw::Unsound }
    }

    async fn header(&mut self, start: usize) -> Result<BlockHeader, Flaw> {
        self.load(start, BLOCK_BYTES).await?;
        let block = &self.window[start - self.window_start..];
        let header = BlockHeader::decode(block, self.codec.salt, self.codec.start.plus(start));
        header.filter(|header| header.identity == self.codec.identity).ok_or(self.flaw_in(start, 1))
    }

    fn data_bytes_max(&self) -> usize {
        self.codec.segment_bytes as usize - BLOCK_BYTES
    }

    /// Makes the window hold `bytes` from `start`.
    async fn load(&mut self, start: usize, bytes: usize) -> Result<(), Flaw> {
        if start + bytes > self.data_bytes_max() {
            return Err(Flaw::Unsound);
        }
        if start >= self.window_start && start + bytes <= self.window_start + self.window.len() {
            return Ok(());
        }
        let kept = start.checked_sub(self.window_start).unwrap_or(usize::MAX);
        self.window.drain(..kept.min(self.window.len()));
        self.window_start = start;
        let from = start + self.window.len();
        let length = BATCH_BYTES_MAX.min(self.data_bytes_max() - from);
        let piece =
            read_around_errors(self.io, self.codec.start.plus(from), length, &mut self.window);
        self.unreadable.extend(piece.await.into_iter().map(|offset| from + offset));
        Ok(())
    }
}

/// Adds whole blocks to `out`, with zeros for those that cannot be read. Returns their offsets.
pub(super) async fn read_around_errors(
    io: &Io,
    start: Address,
    bytes: usize,
    out: &mut Vec<u8>,
) -> Vec<usize> {
    let mut unreadable = Vec::new();
    if let Ok(fetched) = io.fetch(start, bytes).await {
        out.extend_from_slice(&fetched);
        return unreadable;
    }
    for offset in (0..bytes).step_by(BLOCK_BYTES) {
        match io.fetch(start.plus(offset), BLOCK_BYTES).await {
            Ok(fetched) => out.extend_from_slice(&fetched),
            Err(_) => {
                out.resize(out.len() + BLOCK_BYTES, 0);
                unreadable.push(offset);
            }
        }
    }
    unreadable
}
