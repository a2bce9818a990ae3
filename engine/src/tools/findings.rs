//! What a check can find.

use std::cmp::Reverse;

/// The most findings that a verdict lists.
pub const FINDINGS_MAX: usize = 1000;

/// What is damaged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Damage {
    /// A member of the store was not named.
    MissingDrive,
    /// The store has run without this drive.
    StaleDrive,
    /// This drive and another were used separately and have diverged.
    ForkedDrive,
    /// One of the two copies of a superblock.
    SuperblockCopy,
    /// A log lacks a segment, or one does not lead to the next.
    Chain,
    /// The header of a batch of records.
    BatchHeader,
    /// A record's header or key.
    RecordHeader,
    /// A record's value.
    Value,
    /// A full block of a summary.
    SummaryBlock,
    /// The last block of a summary.
    Seal,
    /// A summary passes its checksums, but disagrees with the records.
    SummaryMismatch,
    /// A round of the journal that was durable.
    Journal,
}

/// What the store loses to a piece of damage, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cost {
    /// What was damaged is dead, or can be made again.
    Nothing,
    /// One item misses.
    OneItem,
    /// All of a partition's items are lost, up to the end of the damaged segment.
    OlderItems,
    /// All of a drive's items are lost.
    Drive,
}

/// One piece of damage.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// The device's name. A missing drive has only its id.
    pub drive: String,
    /// Where on the device the damaged structure starts, if that is known. For a value it is where
    /// its record does.
    pub offset: Option<u64>,
    /// The partition whose log is damaged.
    pub partition: Option<u16>,
    /// What is damaged.
    pub damage: Damage,
    /// What that costs.
    pub cost: Cost,
}

/// The outcome of a check.
#[derive(Clone, Debug, Default)]
pub struct Verdict {
    /// The costliest [`FINDINGS_MAX`] findings, costliest first.
    pub findings: Vec<Finding>,
    /// How many findings there are in all. The store is sound if there are none.
    pub found: u64,
    /// Whether any drive was not stopped cleanly.
    pub crashed: bool,
    /// How many segments were read.
    pub segments: u64,
    /// How many records were read, live or dead.
    pub records: u64,
}

impl Verdict {
    pub(super) fn add(&mut self, finding: Finding) {
        self.found += 1;
        self.findings.push(finding);
        if self.findings.len() == 2 * FINDINGS_MAX {
            self.trim();
        }
    }

    pub(super) fn trim(&mut self) {
        self.findings.sort_by_cached_key(|one| {
            (Reverse(one.cost), one.drive.clone(), one.offset, one.damage)
        });
        self.findings.truncate(FINDINGS_MAX);
    }
}
