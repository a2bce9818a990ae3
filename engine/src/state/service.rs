//! Whether a drive is in service.

use std::io;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

/// How often a device is asked for failures that its requests would not show.
const CHECK_PERIOD_US: u64 = 250_000;

const DISCONNECTED: u8 = 1;
const FAILED: u8 = 2;

#[derive(Default)]
pub(crate) struct Service {
    flags: AtomicU8,
    checked_at_us: AtomicU64,
}

impl Service {
    /// Whether the drive is connected and has not failed.
    pub fn is_up(&self) -> bool {
        self.flags.load(Ordering::SeqCst) == 0
    }

    pub fn has_failed(&self) -> bool {
        self.flags.load(Ordering::SeqCst) & FAILED != 0
    }

    /// Whether it is out of service, and may yet come back.
    pub fn is_disconnected(&self) -> bool {
        self.flags.load(Ordering::SeqCst) == DISCONNECTED
    }

    /// Returns whether the state changed.
    pub fn set_disconnected(&self, is_disconnected: bool) -> bool {
        let has_changed =
            (self.flags.load(Ordering::SeqCst) & DISCONNECTED != 0) != is_disconnected;
        match is_disconnected {
            _ if !has_changed => 0,
            true => self.flags.fetch_or(DISCONNECTED, Ordering::SeqCst),
            false => self.flags.fetch_and(!DISCONNECTED, Ordering::SeqCst),
        };
        has_changed
    }

    /// Marks the drive as failed. This is final, as its contents are unknown after a failure.
    pub fn fail(&self, name: &str, cause: &io::Error) {
        if self.flags.fetch_or(FAILED, Ordering::SeqCst) & FAILED == 0 {
            tracing::error!(
                "{name} has failed: {cause}; its keys will miss and take no changes until a restart"
            );
        }
    }

    /// Whether the caller is the one that should check the device now.
    pub fn is_check_due(&self, now_us: u64) -> bool {
        let is_due = self.checked_at_us.load(Ordering::Relaxed) + CHECK_PERIOD_US <= now_us;
        if is_due {
            self.checked_at_us.store(now_us, Ordering::Relaxed);
        }
        is_due
    }
}
