//! Notices a drive that has stopped answering. The kernel itself may wait for one for ever.

use std::io;

/// Linux resets an NVMe controller after 30 s and sends its commands again, which deserves a chance.
pub(crate) const DEADLINE_US: u64 = 45_000_000;
const CHECK_PERIOD_US: u64 = 1_000_000;
/// A longer gap between checks is the process's or the machine's pause, and not the drive's.
const GAP_US_MAX: u64 = 5_000_000;

#[derive(Default)]
pub(super) struct Deadline {
    checked_at_us: u64,
    /// The end of the last pause.
    watched_since_us: u64,
}

impl Deadline {
    /// `sent_at_us` are those of the requests in flight. Most calls do not look at them.
    pub fn check(&mut self, now_us: u64, sent_at_us: impl Iterator<Item = u64>) -> io::Result<()> {
        let gap_us = now_us.saturating_sub(self.checked_at_us);
        if gap_us < CHECK_PERIOD_US {
            return Ok(());
        }
        self.checked_at_us = now_us;
        if gap_us > GAP_US_MAX {
            self.watched_since_us = now_us;
        }
        match sent_at_us.min() {
            Some(oldest_us) if oldest_us.max(self.watched_since_us) + DEADLINE_US <= now_us => {
                let message =
                    format!("it has not answered a request in {} s", DEADLINE_US / 1_000_000);
                Err(io::Error::new(io::ErrorKind::TimedOut, message))
            }
            _ => Ok(()),
        }
    }
}
