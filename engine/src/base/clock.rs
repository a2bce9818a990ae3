//! Time. A worker is given the time by its caller, and never reads a clock itself.
//!
//! Expiry runs on the store's own clock. It starts as Unix time, runs at the monotonic clock's
//! rate, and across a restart moves on by the wall clock's difference, but never back.

use std::sync::atomic::{AtomicU32, Ordering};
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
    /// The store's time at `now`. It is at least `at_least_ms` after this reading.
    pub fn resumed_ms(self, at_least_ms: u64, now: Now) -> u64 {
        self.store_ms.saturating_add(now.wall_ms.saturating_sub(self.wall_ms).max(at_least_ms))
    }

    /// What the store's clock, as it now runs, would have read at an earlier wall time.
    pub fn backdated(self, wall_ms: u64) -> Self {
        Self {
            store_ms: self.store_ms.saturating_sub(self.wall_ms.saturating_sub(wall_ms)),
            wall_ms,
        }
    }

    /// How long before `now` this reading was taken, or none if the wall clock has gone back since.
    pub fn age(self, now: Now) -> Option<Duration> {
        now.wall_ms.checked_sub(self.wall_ms).map(Duration::from_millis)
    }
}

pub(crate) struct Clock {
    start_store_ms: u64,
    start_monotonic_us: u64,
    /// Shared, so that an item that one core has seen expire has expired for all.
    seconds: AtomicU32,
}

impl Clock {
    pub fn new(start_store_ms: u64, now: Now) -> Self {
        let seconds = AtomicU32::new(whole_seconds(start_store_ms));
        Self { start_store_ms, start_monotonic_us: now.monotonic_us, seconds }
    }

    pub fn reading(&self, now: Now) -> Reading {
        let elapsed_ms = now.monotonic_us.saturating_sub(self.start_monotonic_us) / 1000;
        Reading { store_ms: self.start_store_ms.saturating_add(elapsed_ms), wall_ms: now.wall_ms }
    }

    /// The second that expiry is judged by.
    pub fn seconds(&self) -> u32 {
        self.seconds.load(Ordering::Acquire)
    }

    /// Moves the clock on to `now`. `before` runs first if that starts a new second.
    pub fn advance(&self, now: Now, before: impl FnOnce(u32)) {
        let seconds = whole_seconds(self.reading(now).store_ms);
        if seconds > self.seconds() {
            before(seconds);
            self.seconds.fetch_max(seconds, Ordering::AcqRel);
        }
    }
}

fn whole_seconds(ms: u64) -> u32 {
    u32::try_from(ms / 1000).unwrap_or(u32::MAX).max(1)
}
