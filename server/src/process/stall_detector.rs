//! Ends a process whose cores are stuck in the kernel.
//!
//! The engine gives up a drive that does not answer, but only while its core's loop turns. A call
//! that should not block sometimes does: AIO's on a frozen file system, or any on a dead NFS server.

use std::time::{Duration, Instant};

/// Longer than the engine waits for a drive.
const LIMIT: Duration = Duration::from_secs(60);
/// A longer gap between checks means that the whole process was paused, which is not a core's
/// fault.
const GAP_MAX: Duration = Duration::from_secs(1);

pub struct StallDetector {
    /// For each core, its last count of turns and how long that count has stayed the same.
    cores: Vec<(u64, Duration)>,
    looked_at: Instant,
}

impl StallDetector {
    pub fn new(cores: usize) -> Self {
        Self { cores: vec![(0, Duration::ZERO); cores], looked_at: Instant::now() }
    }

    /// Exits if a core's count of `turns` has not risen for too long. A stopping core makes no
    /// turns, so this also bounds a shutdown.
    pub fn check(&mut self, turns: impl Iterator<Item = u64>) {
        let gap = std::mem::replace(&mut self.looked_at, Instant::now()).elapsed().min(GAP_MAX);
        for (turns, (seen, still)) in turns.zip(&mut self.cores) {
            *still =
                if std::mem::replace(seen, turns) == turns { *still + gap } else { Duration::ZERO };
            if *still > LIMIT {
                tracing::error!(
                    "a core has been stuck for {} s, so windrow exits; check the devices",
                    LIMIT.as_secs()
                );
                super::logging::flush();
                std::process::exit(1);
            }
        }
    }
}
