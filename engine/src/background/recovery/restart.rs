//! Divides the segments that recovery has left over between the journal and the free list.

use super::{Stored, version_1};
use crate::base::error::{Error, Result};
use crate::format::journal::JournalRoot;
use crate::format::superblock::Root;
use crate::format::{Generation, SegmentId};
use crate::log::journal::Journal;
use crate::log::superblock::SuperblockFile;
use crate::state::drive::Drive;

/// What the flusher starts a recovered drive from.
pub(crate) struct Restart {
    pub file: SuperblockFile,
    pub journal: Journal,
}

impl Restart {
    pub(super) fn new(drive: &Drive, Stored { mut file, recorded, .. }: Stored) -> Result<Self> {
        let (geometry, allocator) = (drive.geometry(), drive.allocator());
        let unused = geometry
            .log_segments()
            .filter(|&id| allocator.segment(id).generation() == Generation(0));
        let mut free: Vec<_> = unused.collect();
        let mut journal = match recorded.journal {
            Some(journal) => journal,
            None => {
                tracing::info!("changing {} from format 1 to format 2", drive.name());
                file.superblock.root = Root::Version1(version_1::recovered_root(drive));
                Journal::new(
                    JournalRoot::new(choose_anchor(drive, &free)?),
                    drive.salt(),
                    *geometry,
                )
            }
        };
        // A drive that is new or has been enlarged gets a longer journal. The old one stays as it
        // is until the superblock names the new one.
        let others =
            free.iter().rev().copied().filter(|&id| journal.root.taken().all(|own| own != id));
        let count = JournalRoot::segments_for(geometry).min(free.len() / 4 * 2);
        let mut segments: Vec<_> = others.take(count).collect();
        if segments.len() == count && count > journal.root.segments.len() {
            segments.reverse();
            let root = JournalRoot { segments, ..JournalRoot::new(journal.root.anchor) };
            journal = journal.moved_to(root);
        }
        journal.root.migrated_at = recorded.migrated_at;
        free.retain(|&id| journal.root.taken().all(|own| own != id));
        allocator.release(&free, false);
        let touches_bytes = journal.half_bytes() / 4 / drive.partitions().len();
        drive.partitions().iter().for_each(|one| one.lock().limit_touches(touches_bytes));
        Ok(Self { file, journal })
    }
}

/// The usual place if it is free, and otherwise the one that is furthest from the first copy.
fn choose_anchor(drive: &Drive, free: &[SegmentId]) -> Result<SegmentId> {
    let (usual, _) = drive.geometry().locate(JournalRoot::ANCHOR);
    free.iter().copied().find(|&id| id == usual).or(free.last().copied()).ok_or_else(|| {
        Error::Invalid(format!(
            "{} has no free segment for the journal of format 2; enlarge it with `windrow resize`",
            drive.name()
        ))
    })
}
