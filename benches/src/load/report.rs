//! What a run counted and timed.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use serde::Serialize;

/// The outcome of a run. Each get counts as one of `hits`, `misses`, `wrong` and `older`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    /// From the first request to the last reply.
    pub seconds: f64,
    /// Gets and sets together.
    pub requests_per_second: f64,
    /// Sets that were acknowledged.
    pub sets: u64,
    /// Gets that returned the right value.
    pub hits: u64,
    /// Gets that returned nothing.
    pub misses: u64,
    /// Gets that returned something never stored for their key.
    pub wrong: u64,
    /// Gets that returned a value which had been replaced before they were sent.
    pub older: u64,
    /// The first wrong or older value, described.
    pub first_fault: Option<String>,
    /// The latency of the hits, if there were any. Misses are quick, and would flatter it.
    pub hit_latency: Option<Latency>,
    /// The latency of the sets, if there were any.
    pub set_latency: Option<Latency>,
}

/// Times from sending a request to having all of its reply.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Latency {
    /// The median.
    pub p50_us: f64,
    /// The 99th percentile.
    pub p99_us: f64,
    /// The 99.9th percentile.
    pub p999_us: f64,
    /// The longest.
    pub max_us: f64,
}

impl Report {
    /// Gets that were answered, rightly or not.
    pub fn gets(&self) -> u64 {
        self.hits + self.misses + self.wrong + self.older
    }

    /// Fails if any value was wrong or older. Misses pass.
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.wrong == 0 && self.older == 0,
            "{} wrong and {} older values in {} gets; the first: {}",
            self.wrong,
            self.older,
            self.gets(),
            self.first_fault.as_deref().unwrap_or("not recorded")
        );
        Ok(())
    }

    /// Fails unless every get returned the right value.
    pub fn check_all_hit(&self) -> Result<()> {
        self.check()?;
        ensure!(self.misses == 0, "{} of {} values are missing", self.misses, self.gets());
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seconds, requests_per_second: rate, sets, hits, misses, wrong, older, .. } =
            self;
        write!(f, "{rate:.0} requests/s for {seconds:.2} s: ")?;
        write!(f, "{sets} sets, {hits} hits, {misses} misses, {wrong} wrong, {older} older")?;
        for (name, latency) in [("hits", self.hit_latency), ("sets", self.set_latency)] {
            if let Some(Latency { p50_us, p99_us, p999_us, max_us }) = latency {
                write!(f, "\n  {name}: p50 {p50_us:.0} µs, p99 {p99_us:.0} µs, ")?;
                write!(f, "p99.9 {p999_us:.0} µs, max {max_us:.0} µs")?;
            }
        }
        Ok(())
    }
}

/// Latencies to three digits, sized at the start so that recording never allocates.
pub(super) struct Timings(Histogram<u64>);

impl Timings {
    pub fn new() -> Self {
        const HOUR_NS: u64 = 3_600_000_000_000;
        Self(Histogram::new_with_max(HOUR_NS, 3).expect("valid bounds"))
    }

    pub fn record(&mut self, latency: Duration) {
        self.0.saturating_record(latency.as_nanos() as u64);
    }

    pub fn summary(&self) -> Option<Latency> {
        let at = |quantile| self.0.value_at_quantile(quantile) as f64 / 1e3;
        (!self.0.is_empty()).then(|| Latency {
            p50_us: at(0.5),
            p99_us: at(0.99),
            p999_us: at(0.999),
            max_us: at(1.0),
        })
    }
}
