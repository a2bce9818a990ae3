//! Group commit. A drive's writer runs numbered group commits, called rounds, each of which makes
//! some partitions durable with one flush. A caller that needs durability asks for the next round,
//! and waits until that round has finished.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::base::doorbell::Doorbell;

/// The requests for one drive's group commits, and their progress. A set of partitions is a bit
/// mask.
#[repr(align(128))]
pub(crate) struct GroupCommit {
    started: AtomicU64,
    wanted: AtomicU64,
    finished: AtomicU64,
    /// Partitions that someone is waiting for.
    urgent: AtomicU64,
    /// Partitions whose notes someone is waiting for.
    noted: AtomicU64,
    /// Partitions with changes that the timer must flush.
    dirty: AtomicU64,
    superblock_wanted: AtomicBool,
    superblock_awaited: AtomicBool,
    /// Wakes the core that runs the drive's writer.
    writer: Arc<Doorbell>,
}

/// What one group commit must do.
pub(crate) struct Round {
    number: u64,
    /// The partitions whose changes it commits, and those of which it commits at least the notes.
    pub partitions: u64,
    pub noted: u64,
    pub superblock: bool,
    /// The round does not count as finished until the superblock is durable.
    pub superblock_awaited: bool,
}

impl GroupCommit {
    pub fn new(writer: Arc<Doorbell>) -> Self {
        Self {
            started: AtomicU64::new(0),
            wanted: AtomicU64::new(0),
            finished: AtomicU64::new(0),
            urgent: AtomicU64::new(0),
            noted: AtomicU64::new(0),
            dirty: AtomicU64::new(0),
            superblock_wanted: AtomicBool::new(false),
            superblock_awaited: AtomicBool::new(false),
            writer,
        }
    }

    pub fn wake_writer(&self) {
        self.writer.ring();
    }

    /// Marks a partition to be flushed within the flusher's period.
    pub fn mark_dirty(&self, partition: usize) {
        // The first change starts the writer's timer.
        if self.dirty.load(SeqCst) & 1 << partition == 0
            && self.dirty.fetch_or(1 << partition, SeqCst) == 0
        {
            self.wake_writer();
        }
    }

    pub fn is_dirty(&self) -> bool {
        self.dirty.load(SeqCst) != 0
    }

    /// Returns the round after which everything now in these partitions is durable.
    pub fn ask_for_flush(&self, partitions: u64) -> u64 {
        include(&self.urgent, partitions);
        self.ask()
    }

    /// Like [`Self::ask_for_flush`], but leaves it to the timer or to others to start that round.
    pub fn join_next_round(&self, partition: usize) -> u64 {
        include(&self.urgent, 1 << partition);
        self.mark_dirty(partition);
        self.started.load(SeqCst) + 1
    }

    /// Asks for a round that [`Self::join_next_round`] has returned, unless it has started.
    pub fn hasten(&self, number: u64) {
        if number > self.started.load(SeqCst) {
            self.ask();
        }
    }

    /// Returns the round after which the notes now in this partition are durable.
    pub fn ask_for_notes(&self, partition: usize) -> u64 {
        include(&self.noted, 1 << partition);
        self.ask()
    }

    /// Returns the round after which the superblock as it is now is durable.
    pub fn ask_for_superblock(&self) -> u64 {
        self.superblock_awaited.store(true, SeqCst);
        self.ask()
    }

    /// Asks for the superblock to be written, with nobody waiting for the round.
    pub fn suggest_superblock(&self) {
        self.superblock_wanted.store(true, SeqCst);
        self.ask();
    }

    /// A round raises `started` before it looks at what is asked. So either the round that is
    /// running saw the request, or the next one will; and the next one finishes after both.
    fn ask(&self) -> u64 {
        let number = self.started.load(SeqCst) + 1;
        if self.wanted.load(SeqCst) < number {
            self.wanted.fetch_max(number, SeqCst);
            self.wake_writer();
        }
        number
    }

    pub fn has_notes(&self) -> bool {
        self.noted.load(SeqCst) != 0
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted.load(SeqCst) > self.started.load(SeqCst)
    }

    /// Starts a round that serves all requests so far. `all_dirty` adds every dirty partition, and
    /// `superblock` adds a superblock write.
    pub fn start(&self, all_dirty: bool, superblock: bool) -> Round {
        let number = self.started.fetch_add(1, SeqCst) + 1;
        let superblock_awaited = self.superblock_awaited.swap(false, SeqCst);
        let superblock =
            self.superblock_wanted.swap(false, SeqCst) || superblock_awaited || superblock;
        let (mut partitions, noted) = (self.urgent.swap(0, SeqCst), self.noted.swap(0, SeqCst));
        if superblock {
            partitions = u64::MAX;
        } else if all_dirty {
            partitions |= self.dirty.load(SeqCst) | noted;
        }
        self.dirty.fetch_and(!partitions, SeqCst);
        Round { number, partitions, noted, superblock, superblock_awaited }
    }

    pub fn finish(&self, round: &Round) {
        self.finished.store(round.number, SeqCst);
    }

    /// The number of the last round that has finished.
    pub fn finished(&self) -> u64 {
        self.finished.load(SeqCst)
    }

    pub fn has_finished(&self, number: u64) -> bool {
        self.finished() >= number
    }
}

/// Most requests repeat an earlier one, and need not take the cache line from other cores.
fn include(set: &AtomicU64, partitions: u64) {
    if set.load(SeqCst) & partitions != partitions {
        set.fetch_or(partitions, SeqCst);
    }
}
