//! Decides when a drive that may not evict is full.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

/// Live data may take this share of the log. The rest is the dead records that reclaim needs to
/// find if it is to make room at a bearable cost.
const LIVE_PERCENT_MAX: u64 = 90;
/// A large value is written before the one that it replaces is dead. Such uploads may take this
/// share of the log on top.
const REPLACING_PERCENT_MAX: u64 = 5;

/// All sizes here count the room that records waste at the ends of segments.
pub(crate) struct Fullness {
    /// The live data when the drive became cramped, or `u64::MAX`. It may not grow past this.
    limit_bytes: AtomicU64,
    /// The live data when reclaim last made no room even in a cramped drive, or `u64::MAX`.
    exhausted_at_bytes: AtomicU64,
    /// A change has had to wait for room since reclaim last checked.
    starved: AtomicBool,
    replacing_bytes: AtomicU64,
}

impl Default for Fullness {
    fn default() -> Self {
        let (starved, replacing_bytes) = Default::default();
        let [limit_bytes, exhausted_at_bytes] = [u64::MAX; 2].map(AtomicU64::new);
        Self { limit_bytes, exhausted_at_bytes, starved, replacing_bytes }
    }
}

impl Fullness {
    /// Whether a change may be made that adds `growth_bytes` to the live data.
    pub fn has_room(&self, live_bytes: u64, growth_bytes: u64, log_bytes: u64) -> bool {
        growth_bytes == 0 || live_bytes + growth_bytes <= self.live_bytes_max(log_bytes)
    }

    fn live_bytes_max(&self, log_bytes: u64) -> u64 {
        (log_bytes * LIVE_PERCENT_MAX / 100).min(self.limit_bytes.load(Relaxed))
    }

    pub fn set_limit(&self, live_bytes: Option<u64>) {
        self.limit_bytes.store(live_bytes.unwrap_or(u64::MAX), Relaxed);
    }

    /// Sets room aside for a value while the one that it replaces is still live. On failure,
    /// returns whether there would be room once other such uploads have ended.
    pub fn begin_replacing(&self, bytes: u64, live_bytes: u64, log_bytes: u64) -> Result<(), bool> {
        let unused_bytes = self.live_bytes_max(log_bytes).saturating_sub(live_bytes);
        let room_bytes = unused_bytes + log_bytes * REPLACING_PERCENT_MAX / 100;
        let add = |taken: u64| Some(taken + bytes).filter(|&all| all <= room_bytes);
        self.replacing_bytes
            .fetch_update(Relaxed, Relaxed, add)
            .map(drop)
            .map_err(|_| bytes <= room_bytes)
    }

    /// Sets room aside that was granted before a handover.
    pub fn resume_replacing(&self, bytes: u64) {
        self.replacing_bytes.fetch_add(bytes, Relaxed);
    }

    pub fn end_replacing(&self, bytes: u64) {
        self.replacing_bytes.fetch_sub(bytes, Relaxed);
    }

    /// Whether waiting for reclaim is in vain until something has been deleted or has expired.
    pub fn is_exhausted(&self, live_bytes: u64) -> bool {
        live_bytes >= self.exhausted_at_bytes.load(Relaxed)
    }

    pub fn set_exhausted(&self, live_bytes: Option<u64>) {
        self.exhausted_at_bytes.store(live_bytes.unwrap_or(u64::MAX), Relaxed);
    }

    pub fn starve(&self) {
        self.starved.store(true, Relaxed);
    }

    /// Whether a change has had to wait for room since the last call.
    pub fn take_starved(&self) -> bool {
        self.starved.swap(false, Relaxed)
    }
}
