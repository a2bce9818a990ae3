//! The logs, and what their writing shares: the journal, the segments and the superblock.

pub mod allocator;
mod appender;
pub mod contents;
pub mod entry_reader;
pub mod group_commit;
pub mod id_lease;
pub mod journal;
pub mod keyring;
pub mod ownership;
mod pair;
mod record;
pub mod record_reader;
pub mod segment;
pub mod segment_scanner;
pub mod summary_reader;
pub mod superblock;
pub mod write_budget;
pub mod write_queue;

pub(crate) use appender::{Busy, Log, LogSegment, Progress};
pub(crate) use pair::{Capture, Logs, Scope};
pub(crate) use record::Record;
