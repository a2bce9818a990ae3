//! Measures the turns of a core's loop in the thread's own CPU time, which leaves out its sleep and
//! the time that it was kept off its CPU.

use rustix::time::{ClockId, clock_gettime};

/// Reading that clock is a system call, so short turns share one. A turn may therefore be charged
/// with this much of those before it.
const SAMPLE_US: u64 = 200;

#[derive(Default)]
pub(super) struct TurnTimer {
    began_at_us: u64,
    sampled_at_us: u64,
    cpu_us: Option<u64>,
}

impl TurnTimer {
    /// Starts a turn. Returns the length of the last, unless that was short.
    pub fn begin_turn(&mut self, now_us: u64) -> Option<u64> {
        let elapsed_us = now_us - std::mem::replace(&mut self.began_at_us, now_us);
        if now_us < self.sampled_at_us + SAMPLE_US {
            return None;
        }
        let time = clock_gettime(ClockId::ThreadCPUTime);
        let cpu_us = time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000;
        self.sampled_at_us = now_us;
        self.cpu_us.replace(cpu_us).map(|before_us| elapsed_us.min(cpu_us - before_us))
    }
}
