//! The figures of `wear`, beside their targets. Missing a target is not a failure.

use std::fmt;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::commands::Outcome;
use crate::load::Report;

/// The targets are for the default options.
const CAPACITY_PERCENT_MIN: f64 = 85.0;
const STORE_AMPLIFICATION_MAX: f64 = 3.2;
const CACHE_AMPLIFICATION_MAX: f64 = 1.35;

#[derive(Serialize)]
pub(in crate::commands) struct Results {
    pub(super) capacity: Capacity,
    pub(super) store: Amplification,
    pub(super) cache_sets: Amplification,
    pub(super) cache_mixed: Amplification,
}

/// A store under `-M`, at its first refusal.
#[derive(Serialize)]
pub(super) struct Capacity {
    pub items: u32,
    /// Keys and values over the size of the device.
    pub share: f64,
    pub read_back: Report,
}

/// Bytes written for each byte of keys and values stored, after the warm-up.
#[derive(Serialize)]
pub(super) struct Amplification {
    /// From `extstore_bytes_written`.
    pub by_server: f64,
    /// From `write_bytes` in `/proc/PID/io`.
    pub by_kernel: f64,
    /// `bytes` over `log_bytes`, at the end.
    pub live_share: f64,
    pub copies: u64,
    pub evictions: u64,
    pub warm_up: Report,
    pub load: Report,
    /// A get of every key, at the end.
    pub sweep: Report,
}

impl Results {
    /// Each with its name and its target.
    fn amplifications(&self) -> [(&str, &Amplification, f64); 3] {
        [
            ("-M, overwrites", &self.store, STORE_AMPLIFICATION_MAX),
            ("cache, sets alone", &self.cache_sets, CACHE_AMPLIFICATION_MAX),
            ("cache, sets and gets", &self.cache_mixed, CACHE_AMPLIFICATION_MAX),
        ]
    }
}

impl Outcome for Results {
    fn check(&self) -> Result<()> {
        self.capacity.read_back.check_all_hit().context("-M, full")?;
        for (name, Amplification { warm_up, load, sweep, .. }, _) in self.amplifications() {
            let checked = [warm_up, load, sweep].into_iter().try_for_each(Report::check);
            checked.with_context(|| name.to_owned())?;
        }
        self.store.sweep.check_all_hit().context("-M, after the overwrites")
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = |met| if met { "met" } else { "missed" };
        let (items, percent) = (self.capacity.items, self.capacity.share * 100.0);
        let met = verdict(percent >= CAPACITY_PERCENT_MIN);
        write!(f, "-M, full: {items} items are {percent:.1}% of the device ")?;
        writeln!(f, "(target: at least {CAPACITY_PERCENT_MIN}%, {met})\n")?;
        write!(f, "| workload | write amplification | by the kernel | target ")?;
        writeln!(f, "| log live | sets | hits | copies | evictions |")?;
        writeln!(f, "|---{}|", "|--:".repeat(8))?;
        for (name, amplification, target) in self.amplifications() {
            let Amplification { by_server, by_kernel, copies, evictions, load, .. } = amplification;
            let (met, live) = (verdict(*by_server <= target), amplification.live_share * 100.0);
            write!(f, "| {name} | {by_server:.3} | {by_kernel:.3} | at most {target}, {met} ")?;
            writeln!(f, "| {live:.1}% | {} | {} | {copies} | {evictions} |", load.sets, load.hits)?;
        }
        Ok(())
    }
}
