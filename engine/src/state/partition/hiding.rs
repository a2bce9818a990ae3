//! Tells a partition's older records from its newer ones, and hides the older ones for a while.
//!
//! Only the new log keeps the order of clients' changes. So a record counts as newer than a position
//! only while it is in that log, and becomes older when reclaim copies it.

use std::sync::atomic::Ordering::SeqCst;

use super::Partition;
use crate::format::{Position, RecordId, Stream};

impl Partition {
    /// The position that every later change is at or past.
    pub fn head(&self) -> Position {
        self.lock().log(Stream::New).head()
    }

    /// Hides the items that may be older than `position`, or none.
    pub fn hide_before(&self, position: Option<Position>) {
        self.hidden_before.store(position.map_or(0, |at| at.pack().max(1)), SeqCst);
    }

    #[inline]
    pub fn is_hiding(&self) -> bool {
        self.hidden_before.load(SeqCst) != 0
    }

    /// Whether [`Self::hide_before`] has hidden the record.
    pub fn withholds(&self, record: RecordId) -> bool {
        let packed = self.hidden_before.load(SeqCst);
        packed != 0 && self.may_be_older(record, Position::unpack(packed))
    }

    pub fn may_be_older(&self, record: RecordId, position: Position) -> bool {
        let (id, offset) = self.allocator.geometry().locate(record.address);
        let segment = self.allocator.segment(id);
        let (_, stream, sequence) = segment.place();
        stream == Stream::Main
            || (Position { sequence, offset }) < position
            || segment.generation() != record.generation
    }
}
