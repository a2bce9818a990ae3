//! What a run counted and timed.

use std::fmt;

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use serde::Serialize;

/// The outcome of a run. Each key of a get counts as one of `hits`, `misses`, `wrong` and `older`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    /// From the first request to the last reply.
    pub seconds: f64,
    /// Requests that were answered. A multiget is one.
    pub requests: u64,
    /// Those over `seconds`.
    pub requests_per_second: f64,
    /// Requests of an open loop that fell due, and had found no room when time ran out.
    pub unsent: u64,
    /// The generator's own CPU time. It is higher in an open loop, which wakes for each request.
    pub client_cpu_seconds: f64,
    /// Values that `set`, `add` and `cas` stored.
    pub sets: u64,
    /// Each `add` and `cas` whose condition did not hold, and each set of a trace that had no room.
    pub declined: u64,
    /// Deletes, whether or not they found their key.
    pub deletes: u64,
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
    /// The latency of the gets that hit. Misses are quick, and would flatter it.
    pub hit_latency: Option<Latency>,
    /// The latency of the gets in which no key hit.
    pub miss_latency: Option<Latency>,
    /// The latency of all other commands.
    pub write_latency: Option<Latency>,
}

/// Times from when a request was sent, or in an open loop was due, to having all of its reply.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Latency {
    /// The mean.
    pub mean_us: f64,
    /// The median.
    pub p50_us: f64,
    /// The 90th percentile.
    pub p90_us: f64,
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

    /// The share of those that returned the right value.
    pub fn hit_ratio(&self) -> f64 {
        self.hits as f64 / self.gets().max(1) as f64
    }

    /// Keys that were asked for, and changes.
    pub fn operations(&self) -> u64 {
        self.gets() + self.sets + self.declined + self.deletes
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
        let rare =
            [("deletes", self.deletes), ("declined", self.declined), ("unsent", self.unsent)];
        for (name, count) in rare.into_iter().filter(|&(_, count)| count > 0) {
            write!(f, ", {count} {name}")?;
        }
        let latencies = [
            ("hits", self.hit_latency),
            ("misses", self.miss_latency),
            ("writes", self.write_latency),
        ];
        for (name, latency) in latencies {
            if let Some(Latency { p50_us, p99_us, p999_us, max_us, .. }) = latency {
                write!(f, "\n  {name}: p50 {p50_us:.0} µs, p99 {p99_us:.0} µs, ")?;
                write!(f, "p99.9 {p999_us:.0} µs, max {max_us:.0} µs")?;
            }
        }
        let cpu_us = self.client_cpu_seconds * 1e6 / self.operations().max(1) as f64;
        write!(f, "\n  client CPU: {cpu_us:.2} µs an operation")
    }
}

/// A report in the making.
pub(super) struct Tally {
    pub report: Report,
    pub hits: Timings,
    pub misses: Timings,
    pub writes: Timings,
}

impl Tally {
    pub fn new() -> Self {
        let [hits, misses, writes] = std::array::from_fn(|_| Timings::new());
        Self { report: Report::default(), hits, misses, writes }
    }

    /// Takes in the tally of a thread that ran at the same time.
    pub fn add(&mut self, other: Self) {
        self.hits.0 += other.hits.0;
        self.misses.0 += other.misses.0;
        self.writes.0 += other.writes.0;
        let (own, other) = (&mut self.report, other.report);
        own.seconds = own.seconds.max(other.seconds);
        own.client_cpu_seconds += other.client_cpu_seconds;
        own.requests += other.requests;
        own.unsent += other.unsent;
        own.sets += other.sets;
        own.declined += other.declined;
        own.deletes += other.deletes;
        own.hits += other.hits;
        own.misses += other.misses;
        own.wrong += other.wrong;
        own.older += other.older;
        own.first_fault = own.first_fault.take().or(other.first_fault);
    }

    pub fn finish(self) -> Report {
        Report {
            requests_per_second: self.report.requests as f64 / self.report.seconds,
            hit_latency: self.hits.summary(),
            miss_latency: self.misses.summary(),
            write_latency: self.writes.summary(),
            ..self.report
        }
    }
}

/// Latencies to three digits, sized at the start so that recording never allocates.
pub(super) struct Timings(Histogram<u64>);

impl Timings {
    pub fn new() -> Self {
        const HOUR_NS: u64 = 3_600_000_000_000;
        Self(Histogram::new_with_max(HOUR_NS, 3).expect("valid bounds"))
    }

    pub fn record(&mut self, latency_ns: u64) {
        self.0.saturating_record(latency_ns);
    }

    pub fn summary(&self) -> Option<Latency> {
        let at = |quantile| self.0.value_at_quantile(quantile) as f64 / 1e3;
        (!self.0.is_empty()).then(|| Latency {
            mean_us: self.0.mean() / 1e3,
            p50_us: at(0.5),
            p90_us: at(0.9),
            p99_us: at(0.99),
            p999_us: at(0.999),
            max_us: at(1.0),
        })
    }
}
