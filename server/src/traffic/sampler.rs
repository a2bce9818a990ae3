//! Picks the requests that go into the tables. While there are few, it picks them all.

use windrow_engine::nonblocking::KeySpace;

/// How often a sampler adjusts its interval.
const PERIOD_US: u64 = 100_000;
/// The samples a second of all cores together, and the least and the most that one core gets.
const RATE: u64 = 4000;
const CORE_RATES: (u64, u64) = (500, 2000);
/// Unused samples are saved for this long.
const SAVED_SECONDS: f64 = 5.0;
const INTERVAL_MAX: u32 = 1 << 20;

/// One core's sampler of one key space.
pub struct Sampler {
    /// The next sample is this many requests away, and stands for `interval` of them.
    countdown: u32,
    interval: u32,
    /// The samples that it may still take.
    credit: f64,
    /// The requests that its samples stand for, since it was last adjusted.
    requests: u64,
    adjusted_us: u64,
    random: fastrand::Rng,
}

impl Sampler {
    /// Counts a request. Returns whether it is a sample, which must then be [taken](Self::take).
    #[inline(always)]
    pub fn is_due(&mut self) -> bool {
        self.countdown -= 1;
        self.countdown == 0
    }

    /// The number of requests that the last one stands for, which is 0 unless it was due.
    pub fn take(&mut self) -> u32 {
        if self.countdown > 0 {
            return 0;
        }
        let weight = self.interval;
        self.requests += u64::from(weight);
        self.credit -= 1.0;
        if self.credit < 0.0 {
            self.interval = (2 * weight).min(INTERVAL_MAX);
            self.credit += 16.0;
        }
        self.draw();
        weight
    }

    /// Spreads its credit over the next period, if that is like the last.
    fn adjust(&mut self, now_us: u64, rate: f64) {
        let elapsed_us = (now_us - std::mem::replace(&mut self.adjusted_us, now_us)) as f64;
        self.credit = (self.credit + rate * elapsed_us / 1e6).min(rate * SAVED_SECONDS);
        let expected = std::mem::take(&mut self.requests) as f64 * PERIOD_US as f64 / elapsed_us;
        self.interval = ((expected / self.credit).ceil() as u32).clamp(1, INTERVAL_MAX);
        self.draw();
    }

    /// The gaps are geometric, so no rhythm of the requests can hide a key.
    fn draw(&mut self) {
        let miss = (-1.0 / f64::from(self.interval)).ln_1p();
        self.countdown = (((1.0 - self.random.f64()).ln() / miss) as u32).saturating_add(1);
    }
}

/// One core's samplers. The key spaces that are in use share its rate equally, so a busy tenant does
/// not thin out a quiet one's samples.
pub struct Samplers {
    by_space: Vec<Sampler>,
    rate: f64,
    /// The number of the current period, and how many spaces were in use in it and in the last.
    period: u64,
    in_use: [u32; 2],
}

impl Samplers {
    pub fn new(cores: usize) -> Self {
        let rate = (RATE / cores as u64).clamp(CORE_RATES.0, CORE_RATES.1) as f64;
        Self { by_space: Vec::new(), rate, period: 0, in_use: [0; 2] }
    }

    #[inline]
    pub fn of(&mut self, space: KeySpace, now_us: u64) -> &mut Sampler {
        let sampler = self.by_space.get(space.number());
        if sampler.is_none_or(|sampler| now_us >= sampler.adjusted_us + PERIOD_US) {
            self.adjust(space.number(), now_us);
        }
        &mut self.by_space[space.number()]
    }

    #[cold]
    fn adjust(&mut self, number: usize, now_us: u64) {
        if std::mem::replace(&mut self.period, now_us / PERIOD_US) != self.period {
            self.in_use = [0, self.in_use[0]];
        }
        self.in_use[0] += 1;
        let new = || Sampler {
            countdown: 1,
            interval: 1,
            credit: f64::MAX,
            requests: 0,
            adjusted_us: 0,
            random: fastrand::Rng::with_seed(now_us),
        };
        self.by_space.resize_with(self.by_space.len().max(number + 1), new);
        let in_use = self.in_use[0].max(self.in_use[1]);
        self.by_space[number].adjust(now_us, self.rate / f64::from(in_use));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends `count` requests, one every `gap_us`. Returns the samples, and the sum of their weights.
    fn run(samplers: &mut Samplers, now_us: &mut u64, count: u64, gap_us: u64) -> (u64, u64) {
        (0..count).fold((0, 0), |(samples, sum), _| {
            *now_us += gap_us;
            let sampler = samplers.of(KeySpace::DEFAULT, *now_us);
            let is_due = sampler.is_due();
            (samples + u64::from(is_due), sum + u64::from(sampler.take()))
        })
    }

    #[test]
    fn light_traffic_is_counted_exactly_and_heavy_traffic_within_the_budget() {
        let (samplers, now_us) = (&mut Samplers::new(2), &mut 1_000_000);
        assert_eq!(run(samplers, now_us, 4000, 1), (4000, 4000));
        let (samples, sum) = run(samplers, now_us, 10_000_000, 1);
        assert!((20_000..28_000).contains(&samples), "{samples}");
        assert!(sum.abs_diff(10_000_000) < 300_000, "{sum}");
        run(samplers, now_us, 1000, 1000);
        assert_eq!(run(samplers, now_us, 10_000, 1000), (10_000, 10_000));
    }
}
