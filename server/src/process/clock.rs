//! The wall clock.

use std::time::{Duration, SystemTime};

pub fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
