//! Group commit. A drive's writer works in numbered rounds, each of which makes some partitions
//! durable with one flush. Whoever needs that asks for the next round, and waits for its number.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

/// Sets of partitions are bits of a word.
#[derive(Default)]
pub(crate) struct Rounds {
    started: AtomicU64,
    wanted: AtomicU64,
    finished: AtomicU64,
    /// Partitions that someone is waiting for.
    urgent: AtomicU64,
    /// Partitions with changes that the timer must flush.
    dirty: AtomicU64,
    root_wanted: AtomicBool,
    root_awaited: AtomicBool,
}

/// What one round must do.
pub(crate) struct Round {
    number: u64,
    pub partitions: u64,
    pub root: bool,
    /// The round does not count as finished until the root is durable.
    pub root_awaited: bool,
}

impl Rounds {
    /// Returns whether nothing was dirty before, so that the timer has to start.
    pub fn mark_dirty(&self, partition: usize) -> bool {
        self.dirty.load(SeqCst) & 1 << partition == 0
            && self.dirty.fetch_or(1 << partition, SeqCst) == 0
    }

    pub fn is_dirty(&self) -> bool {
        self.dirty.load(SeqCst) != 0
    }

    /// Returns the round after which all that is now in these partitions is durable.
    pub fn ask_for_flush(&self, partitions: u64) -> u64 {
        self.urgent.fetch_or(partitions, SeqCst);
        self.ask()
    }

    /// Returns the round after which the root as it is now is durable.
    pub fn ask_for_root(&self) -> u64 {
        self.root_awaited.store(true, SeqCst);
        self.ask()
    }

    /// Asks for the root to be written, with nobody waiting for the round.
    pub fn suggest_root(&self) {
        self.root_wanted.store(true, SeqCst);
        self.ask();
    }

    /// A round raises `started` before it looks at what is asked. So either the round that is
    /// running saw the request, or the next one will; and the next one finishes after both.
    fn ask(&self) -> u64 {
        let number = self.started.load(SeqCst) + 1;
        self.wanted.fetch_max(number, SeqCst);
        number
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted.load(SeqCst) > self.started.load(SeqCst)
    }

    /// Starts a round that does what was asked, and whatever else its arguments add.
    pub fn start(&self, all_dirty: bool, root: bool) -> Round {
        let number = self.started.fetch_add(1, SeqCst) + 1;
        let root_awaited = self.root_awaited.swap(false, SeqCst);
        let root = self.root_wanted.swap(false, SeqCst) || root_awaited || root;
        let mut partitions = self.urgent.swap(0, SeqCst);
        if root {
            partitions = u64::MAX;
        } else if all_dirty {
            partitions |= self.dirty.load(SeqCst);
        }
        self.dirty.fetch_and(!partitions, SeqCst);
        Round { number, partitions, root, root_awaited }
    }

    pub fn finish(&self, round: &Round) {
        self.finished.store(round.number, SeqCst);
    }

    pub fn has_finished(&self, number: u64) -> bool {
        self.finished.load(SeqCst) >= number
    }
}
