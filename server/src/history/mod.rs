//! A day of figures at a falling resolution, for the dashboard.
//!
//! The admin thread adds each second to all three tiers. Core 0 copies them to the store, and reads
//! them back at a start.

mod archivist;
mod period;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};

pub use archivist::Archivist;
pub use period::{BUSIEST, CONTENDERS, COUNTS, LEVELS, Period};

/// The seconds of each tier's periods, and how many it keeps.
const TIERS: [(u64, u64); 3] = [(1, 300), (10, 360), (300, 288)];

#[derive(Default)]
pub struct History {
    tiers: Mutex<[BTreeMap<u64, Period>; TIERS.len()]>,
    wants_saving: AtomicBool,
}

impl History {
    /// The longest range that is kept.
    pub const SECONDS_MAX: u64 = TIERS[2].0 * TIERS[2].1;

    pub fn add(&self, second: &Period) {
        for (periods, (step, most)) in self.lock().iter_mut().zip(TIERS) {
            let time = second.time - second.time % step;
            if !periods.contains_key(&time) {
                // Periods lie ahead if the clock has been set back.
                periods.retain(|&other, _| other < time && time - other <= step * most);
                periods.values_mut().next_back().map(Period::close);
            }
            periods
                .entry(time)
                .or_insert_with(|| Period { time, ..Period::default() })
                .absorb(second);
        }
    }

    /// Shows `read` the length of the periods, and those that reach into the `seconds` before `now`.
    pub fn read<T>(
        &self,
        (now, seconds): (u64, u64),
        read: impl FnOnce(u64, &mut dyn Iterator<Item = &Period>) -> T,
    ) -> T {
        let tier = TIERS.iter().position(|(step, most)| seconds <= step * most).unwrap_or(2);
        let step = TIERS[tier].0;
        read(
            step,
            &mut self.lock()[tier].range(now.saturating_sub(seconds + step - 1)..).map(|one| one.1),
        )
    }

    /// Has core 0 write what has changed, once it is awake.
    pub fn ask_to_save(&self) {
        self.wants_saving.store(true, Relaxed);
    }

    fn periods(&self, tier: usize, times: Range<u64>) -> Vec<Period> {
        self.lock()[tier].range(times).map(|(_, period)| period.clone()).collect()
    }

    /// The times of a tier's first and last periods.
    fn span(&self, tier: usize) -> Option<(u64, u64)> {
        let periods = &self.lock()[tier];
        Some((*periods.first_key_value()?.0, *periods.last_key_value()?.0))
    }

    /// Puts a period of an earlier run before what this run has added to it.
    fn restore(&self, tier: usize, mut earlier: Period) {
        let periods = &mut self.lock()[tier];
        periods.get(&earlier.time).inspect(|later| earlier.absorb(later));
        periods.insert(earlier.time, earlier);
    }

    fn lock(&self) -> MutexGuard<'_, [BTreeMap<u64, Period>; TIERS.len()]> {
        self.tiers.lock().expect("a panic aborts")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_day_is_kept_in_fewer_periods_the_longer_the_range() {
        let (history, now) = (History::default(), 90_000);
        for time in 0..now {
            let tenants = vec![(format!("{}", time % 20).into(), 1), ("steady".into(), 1)];
            history.add(&Period {
                time,
                measured_ms: 1000,
                counts: vec![2],
                tenants,
                ..Period::default()
            });
        }
        for (seconds, step) in [(60, 1), (300, 1), (3600, 10), (History::SECONDS_MAX, 300)] {
            let (found, periods) =
                history.read((now, seconds), |step, all| (step, Vec::from_iter(all.cloned())));
            assert_eq!((found, periods.len() as u64), (step, seconds / step));
            for period in &periods[..periods.len() - 1] {
                assert_eq!((period.count("requests"), period.measured_ms), (2 * step, 1000 * step));
                assert!(
                    period.tenants.len() <= BUSIEST
                        && period.tenants.contains(&("steady".into(), step))
                );
            }
        }
        assert_eq!(history.lock().iter().map(BTreeMap::len).sum::<usize>(), 951);
    }
}
