//! How many of its clients' reads a core keeps in flight.
//!
//! A device serves what it has been given in its own order, so priorities hold only among reads
//! that are kept back. The depth therefore rises while the device keeps up, and falls once reads
//! mostly wait inside it.

pub(super) const DEPTH_MAX: usize = 224;
const DEPTH_MIN: usize = 16;
/// Reads may take this many times as long as on an idle device.
const STRETCH_MAX: u64 = 4;
/// Below this, giving up throughput for latency is not worth it.
const GOAL_US_MIN: u64 = 1000;

pub(super) struct Depth {
    limit: usize,
    /// The device's latency when nothing waits.
    base_us: u64,
    window: Window,
}

#[derive(Default)]
struct Window {
    reads: u64,
    total_us: u64,
    least_us: Option<u64>,
    /// The limit has kept a read back.
    was_reached: bool,
}

impl Default for Depth {
    fn default() -> Self {
        Self { limit: DEPTH_MAX / 2, base_us: u64::MAX / 8, window: Window::default() }
    }
}

impl Depth {
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Whether another read may start.
    pub fn admits(&mut self, in_flight: usize) -> bool {
        self.window.was_reached |= in_flight >= self.limit;
        in_flight < self.limit
    }

    pub fn note_read(&mut self, latency_us: u64) {
        let window = &mut self.window;
        (window.reads, window.total_us) = (window.reads + 1, window.total_us + latency_us);
        window.least_us = Some(window.least_us.map_or(latency_us, |least| least.min(latency_us)));
        if window.reads < 2 * self.limit as u64 {
            return;
        }
        let Window { reads, total_us, least_us, was_reached } = std::mem::take(window);
        // The base creeps up only where waiting cannot be the cause, so that it follows a device
        // which has become slower.
        let creep_us =
            if was_reached && self.limit > DEPTH_MIN { 0 } else { self.base_us / 16 + 1 };
        self.base_us = least_us.into_iter().fold(self.base_us + creep_us, u64::min);
        if was_reached {
            let is_slow = total_us / reads > (self.base_us * STRETCH_MAX).max(GOAL_US_MIN);
            let limit = if is_slow { self.limit * 15 / 16 } else { self.limit + 8 };
            self.limit = limit.clamp(DEPTH_MIN, DEPTH_MAX);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The depth after a long overload of a device that does `parallel` reads at once.
    fn settle(depth: &mut Depth, latency_us: u64, parallel: u64) -> usize {
        depth.note_read(latency_us);
        for _ in 0..100_000 {
            let in_flight = (0..).take_while(|&count| depth.admits(count)).count() as u64;
            depth.note_read(latency_us * in_flight.max(parallel) / parallel);
        }
        depth.limit
    }

    #[test]
    fn it_finds_the_depth_that_each_device_needs() {
        for (latency_us, parallel, expected) in [
            (80, 128, DEPTH_MAX..=DEPTH_MAX),
            (100, 8, 72..=90),
            (2000, 32, 118..=138),
            (5000, 1, DEPTH_MIN..=DEPTH_MIN + 48),
        ] {
            let limit = settle(&mut Depth::default(), latency_us, parallel);
            assert!(expected.contains(&limit), "{limit} for {parallel} of {latency_us} us");
        }
    }

    #[test]
    fn it_recovers_when_the_device_has_become_slower() {
        let mut depth = Depth::default();
        settle(&mut depth, 50, 128);
        assert_eq!(settle(&mut depth, 3000, 256), DEPTH_MAX);
    }
}
