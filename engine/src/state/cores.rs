//! What the cores of a store know of each other.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};

use crossbeam_utils::CachePadded;

use crate::base::doorbell::Doorbell;
use crate::base::stats::Counters;

pub(crate) struct Cores {
    each: Box<[PerCore]>,
    /// How many cores may still make changes.
    running: AtomicUsize,
}

struct PerCore {
    doorbell: Arc<Doorbell>,
    counters: Counters,
    /// The core is waiting for a write, a flush or reclaim to make progress.
    is_waiting: CachePadded<AtomicBool>,
}

impl Cores {
    pub fn new(count: usize) -> io::Result<Self> {
        let core = |_| {
            let doorbell = Arc::new(Doorbell::new()?);
            Ok(PerCore {
                doorbell,
                counters: Counters::default(),
                is_waiting: CachePadded::default(),
            })
        };
        Ok(Self { each: (0..count).map(core).collect::<io::Result<_>>()?, running: count.into() })
    }

    /// The core that runs a drive's writer.
    pub fn writer_of(&self, drive: usize) -> usize {
        drive % self.each.len()
    }

    pub fn doorbell(&self, core: usize) -> &Arc<Doorbell> {
        &self.each[core].doorbell
    }

    pub fn counters(&self, core: usize) -> &Counters {
        &self.each[core].counters
    }

    pub fn all_counters(&self) -> impl Iterator<Item = &Counters> + Clone {
        self.each.iter().map(|core| &core.counters)
    }

    /// Makes the next [`Self::wake_waiters`] wake this core. Returns false if the core was already
    /// waiting.
    pub(super) fn start_waiting(&self, core: usize) -> bool {
        !self.is_waiting(core) && !self.each[core].is_waiting.swap(true, SeqCst)
    }

    pub(super) fn is_waiting(&self, core: usize) -> bool {
        self.each[core].is_waiting.load(SeqCst)
    }

    /// Tells the cores that wait for room or for a flush to look again.
    pub fn wake_waiters(&self) {
        fence(SeqCst);
        for core in &self.each {
            if core.is_waiting.load(SeqCst) && core.is_waiting.swap(false, SeqCst) {
                core.doorbell.ring();
            }
        }
    }

    pub fn wake_all(&self) {
        self.each.iter().for_each(|core| core.doorbell.ring());
    }

    /// Notes that one core will make no more changes.
    pub fn note_stopped(&self) {
        self.running.fetch_sub(1, SeqCst);
        self.wake_all();
    }

    pub fn have_all_stopped(&self) -> bool {
        self.running.load(SeqCst) == 0
    }
}
