//! Pauses the background jobs that leave a partition half changed while they run.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// Reclaim, sweeps and the resizing of indexes. A crash may cut them short anywhere, because
/// recovery does not use their state in RAM. A handover does, so it waits for them.
#[derive(Default)]
pub(crate) struct Upkeep {
    is_paused: AtomicBool,
    running: AtomicUsize,
}

/// A job counts as running until this is dropped.
pub(crate) struct Running<'a>(&'a Upkeep);

impl Upkeep {
    /// None while it is paused.
    pub fn begin(&self) -> Option<Running<'_>> {
        self.running.fetch_add(1, SeqCst);
        Some(Running(self)).filter(|_| !self.is_paused())
    }

    pub fn set_paused(&self, is_paused: bool) {
        self.is_paused.store(is_paused, SeqCst);
    }

    /// Whether a long job should end as soon as it can.
    pub fn is_paused(&self) -> bool {
        self.is_paused.load(SeqCst)
    }

    pub fn is_at_rest(&self) -> bool {
        self.is_paused() && self.running.load(SeqCst) == 0
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, SeqCst);
    }
}
