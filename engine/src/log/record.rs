//! A record on its way into a log.

use crate::base::hash::KeyHash;
use crate::format::compression::Compressor;
use crate::format::manifest::Chunks;
use crate::format::note::Note;
use crate::format::record::{Kind, RecordHeader};

/// A record to append.
#[derive(Clone, Copy)]
pub(crate) struct Record<'a> {
    /// The hash of the item's key, even if the record is a chunk.
    pub hash: KeyHash,
    pub header: RecordHeader,
    /// The key and the value as stored, after any compression and encryption.
    pub key: &'a [u8],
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

impl From<Note> for Record<'_> {
    fn from(note: Note) -> Self {
        let (hash, header) = note.encode();
        Self { hash, header, key: &[], value: &[], chunks: None }
    }
}
