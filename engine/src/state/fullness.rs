//! Decides when a drive that may not evict is full.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

/// Live data may take this share of the log. Padding takes a few percent more, and the rest is
/// the dead records that reclaim needs to find if it is to make room at a bearable cost.
const LIVE_PERCENT_MAX: u64 = 90;

pub(crate) struct Fullness {
    /// Set when a full pass of reclaim has made no room, as happens when values fit segments badly.
    /// Nothing is stored until live data falls to this size. It is zero if reclaim cannot run at
    /// all, and `u64::MAX` when not set.
    resume_at_bytes: AtomicU64,
    /// A change has had to wait for room since reclaim last checked.
    starved: AtomicBool,
}

impl Default for Fullness {
    fn default() -> Self {
        Self { resume_at_bytes: AtomicU64::new(u64::MAX), starved: AtomicBool::new(false) }
    }
}

impl Fullness {
    /// Whether a change may be made that adds `growth_bytes` to the live data.
    pub fn has_room(&self, live_bytes: u64, growth_bytes: u64, log_bytes: u64) -> bool {
        live_bytes <= self.resume_at_bytes.load(Relaxed)
            && (growth_bytes == 0
                || (live_bytes + growth_bytes) * 100 <= log_bytes * LIVE_PERCENT_MAX)
    }

    pub fn is_exhausted(&self) -> bool {
        self.resume_at_bytes.load(Relaxed) != u64::MAX
    }

    /// Whether not even a delete can expect room.
    pub fn is_wedged(&self) -> bool {
        self.resume_at_bytes.load(Relaxed) == 0
    }

    pub fn exhaust(&self, resume_at_bytes: u64) {
        self.resume_at_bytes.store(resume_at_bytes, Relaxed);
    }

    pub fn starve(&self) {
        self.starved.store(true, Relaxed);
    }

    /// Whether reclaim has nothing to gain, and nobody is waiting for it to try.
    pub fn should_rest(&self, live_bytes: u64) -> bool {
        if live_bytes <= self.resume_at_bytes.load(Relaxed) {
            self.resume_at_bytes.store(u64::MAX, Relaxed);
        }
        self.is_exhausted() && !self.starved.swap(false, Relaxed)
    }
}
