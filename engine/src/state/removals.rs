//! Keeps a deleted key from coming back after a crash.
//!
//! Recovery rebuilds the index from the log, so a key that has left the index is gone for good only
//! once the cause of its removal is durable. A delete that finds no entry must therefore still wait
//! for pending removals to be durable, or write a tombstone of its own.

use crate::format::{Position, Sequence};
use crate::log::Log;

/// Why an entry leaves the index.
#[derive(Clone, Copy)]
pub(crate) enum Removal {
    /// A record in the log ends the key: a tombstone, a watermark, or its own expired record.
    Logged,
    /// The segment at this sequence is being reclaimed, and the record is not copied.
    Evicted(Sequence),
    /// Its record cannot be read, so nothing says which key has lost its entry.
    OfUnknownKey,
    /// It is a damaged chunk, which fails its checksum after a crash too.
    OfDamagedChunk,
}

/// What must reach the device for all removals so far to survive a crash.
#[derive(Default)]
pub(super) struct PendingRemovals {
    /// The log must be flushed up to here.
    position: Position,
    /// The superblock must have a tail of at least this.
    tail: Sequence,
}

impl PendingRemovals {
    pub fn note(&mut self, removal: Removal, log: &Log) {
        match removal {
            Removal::Logged => self.position = log.head(),
            Removal::Evicted(sequence) => self.tail = self.tail.max(sequence.next()),
            // The key's record could be anywhere, so the tail must pass all of the log.
            Removal::OfUnknownKey => self.tail = self.tail.max(log.head().sequence.next()),
            Removal::OfDamagedChunk => {}
        }
    }

    /// Notes that a clearing has retired every segment before the log's tail.
    pub fn note_clear(&mut self, log: &Log) {
        self.tail = self.tail.max(log.tail());
    }

    /// Whether a key that is not in the index may still have a record that recovery would find.
    pub fn need_tombstone(&self, log: &Log) -> bool {
        log.flushed_tail() < self.tail
    }

    /// Whether a record that removed a key may not be durable yet.
    pub fn need_flush(&self, log: &Log) -> bool {
        log.flushed() < self.position
    }
}
