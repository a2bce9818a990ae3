//! A limit on a rate, which all cores share.
//!
//! This is the generic cell rate algorithm: each use reserves the next interval of time, and its
//! connection waits until then. So connections take turns, nothing is refused, and no timer is
//! needed.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// How far ahead of its rate a tenant may run. It is short, because bursts delay other tenants.
const BURST_NS: u64 = 5_000_000;

#[derive(Default)]
pub struct Throttle {
    /// 0 for no limit.
    per_second: AtomicU64,
    reserved_until_ns: AtomicU64,
}

impl Throttle {
    pub fn set_rate(&self, per_second: Option<u64>) {
        if self.per_second.swap(per_second.unwrap_or(0), Relaxed) != per_second.unwrap_or(0) {
            self.reserved_until_ns.store(0, Relaxed);
        }
    }

    /// 0 for no limit.
    pub fn rate(&self) -> u64 {
        self.per_second.load(Relaxed)
    }

    /// Reserves time for `amount` units, and returns when the caller may continue, in microseconds.
    pub fn reserve(&self, amount: u64, now_us: u64) -> u64 {
        let Some(cost_ns) = (amount * 1_000_000_000).checked_div(self.rate()) else {
            return 0;
        };
        let end = |reserved_ns: u64| reserved_ns.max(now_us * 1000) + cost_ns;
        let before =
            self.reserved_until_ns.fetch_update(Relaxed, Relaxed, |reserved| Some(end(reserved)));
        end(before.unwrap_or_default()).saturating_sub(BURST_NS) / 1000
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn greedy_users_get_the_rate_and_none_starves() {
        let (throttle, mut users) = (Throttle::default(), [(0, 0u64); 4]);
        throttle.set_rate(Some(20_000));
        for now_us in (1_000_000..3_000_000).step_by(1000) {
            for (resume_at_us, count) in &mut users {
                while *resume_at_us <= now_us {
                    (*resume_at_us, *count) = (throttle.reserve(1, now_us), *count + 1);
                }
            }
        }
        let total: u64 = users.iter().map(|(_, count)| count).sum();
        assert!((39_900..40_200).contains(&total), "{total}");
        assert!(users.iter().all(|&(_, count)| count >= 1900), "{users:?}");
    }
}
