//! Time. A worker is given the time by its caller, and never reads a clock itself.
//!
//! Expiry runs on the store's own clock. It starts as Unix time, runs at the monotonic clock's
//! rate, and across a restart moves on by the wall clock's difference, but never back. A wall
//! clock that is not set, as when a host boots into 1970, is ignored until it is.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// A reading of the machine's clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    pub(crate) monotonic_us: u64,
    pub(crate) wall_ms: u64,
}

impl Now {
    /// Reads the clocks.
    pub fn read() -> Self {
        let micros = |clock| {
            let time = clock_gettime(clock);
            time.tv_sec.max(0) as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
        };
        // Unlike the plain monotonic clock, this one counts the time spent suspended.
        Self { monotonic_us: micros(ClockId::Boottime), wall_ms: micros(ClockId::Realtime) / 1000 }
    }

    /// Microseconds since some fixed point.
    pub fn monotonic_us(self) -> u64 {
        self.monotonic_us
    }
}

/// The second, on the store's clock, from which an item is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expiry(pub(crate) u32);

impl Expiry {
    /// The expiry of an item that never expires.
    pub const NEVER: Self = Self(0);
    /// An expiry that has passed whatever the clock reads.
    pub(crate) const PAST: Self = Self(1);

    /// The expiry `seconds` after `now`, or [`Self::PAST`] if `seconds` is not positive.
    pub(crate) fn after(now: u32, seconds: i64) -> Self {
        if seconds <= 0 {
            Self::PAST
        } else {
            Self(now.saturating_add(seconds.try_into().unwrap_or(u32::MAX)))
        }
    }

    pub(crate) fn earlier(self, other: Self) -> Self {
        Self(self.0.wrapping_sub(1).min(other.0.wrapping_sub(1)).wrapping_add(1))
    }

    pub(crate) fn has_passed(self, now: u32) -> bool {
        self != Self::NEVER && self.0 <= now
    }
}

/// The store's clock and the wall clock at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reading {
    pub store_ms: u64,
    pub wall_ms: u64,
}

impl Reading {
    /// The reading at `now`, which is at least `at_least_ms` after this one. If the wall clock is
    /// not set, its time is an estimate.
    pub fn resumed(self, at_least_ms: u64, now: Now) -> Self {
        let known_ms =
            if is_set(self.wall_ms) { now.wall_ms.saturating_sub(self.wall_ms) } else { 0 };
        let later = |ms: u64| ms.saturating_add(known_ms.max(at_least_ms));
        let wall_ms = if is_set(now.wall_ms) { now.wall_ms } else { later(self.wall_ms) };
        Self { store_ms: later(self.store_ms), wall_ms }
    }

    /// How long before `now` this reading was taken, or none if the wall clock has gone back since.
    pub fn age(self, now: Now) -> Option<Duration> {
        now.wall_ms.checked_sub(self.wall_ms).map(Duration::from_millis)
    }
}

pub(crate) struct Clock {
    start_monotonic_us: u64,
    /// The latest time that the run before this one may have reached.
    pub reached_ms: u64,
    /// What the store's clock and the wall clock read at the start, as far as is known by now.
    start_store_ms: AtomicU64,
    start_wall_ms: AtomicU64,
    /// Until the wall clock is set, its last known time, from which the outage has yet to be
    /// counted. Otherwise 0.
    uncounted_since_ms: AtomicU64,
    /// Shared, so that an item that one core has seen expire has expired for all.
    seconds: AtomicU32,
}

impl Clock {
    pub fn new(start: Reading, now: Now) -> Self {
        let awaits_wall_clock = is_set(start.wall_ms) && !is_set(now.wall_ms);
        Self {
            start_monotonic_us: now.monotonic_us,
            reached_ms: 0,
            start_store_ms: start.store_ms.into(),
            start_wall_ms: start.wall_ms.into(),
            uncounted_since_ms: if awaits_wall_clock { start.wall_ms } else { 0 }.into(),
            seconds: whole_seconds(start.store_ms).into(),
        }
    }

    /// While the wall clock is not set, the reading has an estimate in its place.
    pub fn reading(&self, now: Now) -> Reading {
        let since = |start_ms: &AtomicU64| {
            start_ms.load(Ordering::Relaxed).saturating_add(self.elapsed_ms(now))
        };
        let is_trusted =
            is_set(now.wall_ms) && self.uncounted_since_ms.load(Ordering::Relaxed) == 0;
        let wall_ms = if is_trusted { now.wall_ms } else { since(&self.start_wall_ms) };
        Reading { store_ms: since(&self.start_store_ms), wall_ms }
    }

    /// What the clock, as it now runs, would have read at an earlier wall time. That is never before
    /// what the last run reached, as the wall clock may yet be set back.
    pub fn backdated(&self, now: Now, wall_ms: u64) -> Reading {
        let reading = self.reading(now);
        let store_ms = reading.store_ms.saturating_sub(reading.wall_ms.saturating_sub(wall_ms));
        Reading { store_ms: store_ms.max(self.reached_ms), wall_ms }
    }

    fn elapsed_ms(&self, now: Now) -> u64 {
        now.monotonic_us.saturating_sub(self.start_monotonic_us) / 1000
    }

    fn follow_wall_clock(&self, now: Now) {
        let start_wall_ms = now.wall_ms.saturating_sub(self.elapsed_ms(now));
        if let since_ms @ 1.. = self.uncounted_since_ms.swap(0, Ordering::Relaxed) {
            let outage_ms = start_wall_ms.saturating_sub(since_ms);
            self.start_store_ms.fetch_add(outage_ms, Ordering::Relaxed);
        }
        self.start_wall_ms.store(start_wall_ms, Ordering::Relaxed);
    }

    /// The second that expiry is judged by.
    pub fn seconds(&self) -> u32 {
        self.seconds.load(Ordering::Acquire)
    }

    /// Moves the clock on to `now`. `before` runs first if that starts a new second.
    pub fn advance(&self, now: Now, before: impl FnOnce(u32)) {
        let seconds = whole_seconds(self.reading(now).store_ms);
        if seconds > self.seconds() {
            if is_set(now.wall_ms) {
                self.follow_wall_clock(now);
            }
            before(seconds);
            self.seconds.fetch_max(seconds, Ordering::AcqRel);
        }
    }
}

/// A wall clock that is before 2025, when no store existed, has not been set.
fn is_set(wall_ms: u64) -> bool {
    wall_ms >= 1_735_689_600_000
}

fn whole_seconds(ms: u64) -> u32 {
    u32::try_from(ms / 1000).unwrap_or(u32::MAX).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TODAY_MS: u64 = 1_800_000_000_000;

    fn at(seconds: u64, wall_ms: u64) -> Now {
        Now { monotonic_us: seconds * 1_000_000, wall_ms }
    }

    #[test]
    fn a_tool_leaves_the_clock_no_earlier_than_a_crashed_run_may_have_reached() {
        let (crashed, now) =
            (Reading { store_ms: TODAY_MS, wall_ms: TODAY_MS }, at(0, TODAY_MS + 9000));
        let mut clock = Clock::new(crashed.resumed(1000, now), now);
        clock.reached_ms = TODAY_MS + 1000;
        let left = clock.backdated(at(5, TODAY_MS + 14_000), TODAY_MS);
        assert_eq!(left.resumed(0, at(0, TODAY_MS - 60_000)).store_ms, TODAY_MS + 1000);
    }

    #[test]
    fn a_run_in_1970_costs_only_the_time_that_has_passed() {
        let stopped = Reading { store_ms: TODAY_MS, wall_ms: TODAY_MS };
        let clock = Clock::new(stopped.resumed(0, at(0, 5000)), at(0, 5000));
        let stopped = clock.reading(at(10, 15_000));
        assert_eq!(stopped.store_ms, TODAY_MS + 10_000);
        assert_eq!(stopped.resumed(0, at(0, TODAY_MS + 60_000)).store_ms, TODAY_MS + 60_000);

        // Once the wall clock is set, the outage of 50 s counts too.
        clock.advance(at(11, TODAY_MS + 61_000), |_| {});
        clock.advance(at(12, 17_000), |_| {});
        let expected_ms = TODAY_MS + 62_000;
        assert_eq!(
            clock.reading(at(12, 17_000)),
            Reading { store_ms: expected_ms, wall_ms: expected_ms }
        );
    }

    #[test]
    fn a_store_that_was_made_in_1970_does_not_age_by_decades() {
        let stopped = Reading { store_ms: 9000, wall_ms: 9000 };
        assert_eq!(stopped.resumed(0, at(0, TODAY_MS)).store_ms, 9000);
    }
}
