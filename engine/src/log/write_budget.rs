//! The write budget: how much a drive may still write under a cap on bytes a day.
//!
//! Every byte that goes to the drive is charged, and time refills the balance up to an hour's
//! worth. What must be written, such as a tombstone, is written even in debt.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

const DAY_US: u128 = 24 * 60 * 60 * 1_000_000;

pub(crate) struct WriteBudget {
    day_bytes: Option<u64>,
    /// A shorter write wears the drive as much as one of this length.
    unit_bytes: usize,
    balance_bytes: AtomicI64,
}

impl WriteBudget {
    pub fn new(day_bytes: Option<u64>, unit_bytes: usize) -> Self {
        Self {
            day_bytes,
            unit_bytes,
            balance_bytes: AtomicI64::new(day_bytes.map_or(0, burst_bytes)),
        }
    }

    /// Charges one write.
    pub fn spend(&self, bytes: usize) {
        if self.day_bytes.is_some() {
            self.balance_bytes.fetch_sub(bytes.next_multiple_of(self.unit_bytes) as i64, Relaxed);
        }
    }

    pub fn earn(&self, elapsed_us: u64) {
        let Some(day_bytes) = self.day_bytes else { return };
        let earned = (u128::from(day_bytes) * u128::from(elapsed_us).min(DAY_US) / DAY_US) as u64;
        let refill =
            |old: i64| Some(old.saturating_add_unsigned(earned).min(burst_bytes(day_bytes)));
        let _ = self.balance_bytes.fetch_update(Relaxed, Relaxed, refill);
    }

    /// Whether a record may be written. The last quarter of the balance is kept for new values of
    /// keys that have been read, as those are likely to be read again.
    pub fn admits(&self, replaces_read_item: bool) -> bool {
        self.day_bytes.is_none_or(|day_bytes| {
            let floor = if replaces_read_item { 0 } else { burst_bytes(day_bytes) / 4 };
            self.balance_bytes.load(Relaxed) > floor
        })
    }
}

fn burst_bytes(day_bytes: u64) -> i64 {
    (day_bytes / 24) as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_write_costs_a_whole_unit() {
        let budget = WriteBudget::new(Some(24 << 20), 64 << 10);
        let admitted = (0..).take_while(|_| budget.admits(true)).inspect(|_| budget.spend(4096));
        assert_eq!(admitted.count(), 16);
    }

    #[test]
    fn a_day_of_overload_writes_the_cap_and_prefers_keys_that_are_read() {
        let day_bytes = 24 << 30;
        let (budget, mut written) = (WriteBudget::new(Some(day_bytes), 1), [0, 0]);
        for _ in 0..24 * 60 * 60 {
            budget.earn(1_000_000);
            for is_read in [false, false, false, false, true] {
                if budget.admits(is_read) {
                    budget.spend(100_000);
                    written[usize::from(is_read)] += 100_000;
                }
            }
        }
        assert!((day_bytes..day_bytes + (1 << 30)).contains(&(written[0] + written[1])));
        assert_eq!(written[1], 24 * 60 * 60 * 100_000);
    }
}
