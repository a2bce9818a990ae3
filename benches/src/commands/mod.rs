//! The command line: one module a subcommand.

mod cache;
mod catch_up;
mod churn;
mod compare;
mod engine;
mod fairness;
mod import;
mod index;
mod load;
mod options;
mod recovery;
mod replay;
mod rig;
mod wear;

use std::fmt::Display;
use std::io::Write;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::comparison::Findings;
use crate::interrupt;

/// Load for any memcached server, and windrow's benchmarks.
#[derive(Debug, clap::Parser)]
#[command(name = "windrow-bench", version)]
pub struct Command {
    #[command(subcommand)]
    action: Action,
    /// Print the results as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Send verified gets and sets to a running server
    Load(load::Options),
    /// Store many small records in windrow, restart it, and read them all back
    Import(import::Options),
    /// Write many times a device's size to windrow, and watch for wrong or older values
    Churn(churn::Options),
    /// Compare windrow with memcached, extstore, Redis and fio, and judge it by its targets
    Compare(Box<compare::Options>),
    /// Measure what windrow keeps and writes under ordinary traffic, and judge it by its targets
    Cache(cache::Options),
    /// Serve crowds, slow clients and stalled ones beside memcached, and judge it by its targets
    Fairness(fairness::Options),
    /// Measure what catching up costs a fleet, and how fast and how warm a node returns
    CatchUp(catch_up::Options),
    /// Measure the index: its bytes for each key, its growth, and gets among many keys
    Index(index::Options),
    /// Compare the embedded engine with the device's limit, and two cores with one
    Engine(engine::Options),
    /// Fill windrow, kill it, and time its recovery, for several counts of keys and of cores
    Recovery(recovery::Options),
    /// Replay a trace of keys against windrow and memcached, and compare their misses
    Replay(replay::Options),
    /// Measure how much of a device windrow can fill, and its write amplification
    Wear(wear::Options),
}

/// How long windrow is given to write what it has acknowledged, before its writes are counted.
const WRITE_DELAY: Duration = Duration::from_millis(300);

/// A subcommand's results, which are printed whether or not they pass.
trait Outcome: Display + Serialize {
    fn check(&self) -> Result<()>;
}

impl Outcome for Findings {
    fn check(&self) -> Result<()> {
        Findings::check(self)
    }
}

impl Command {
    /// Runs the subcommand and prints its results. Takes over SIGINT, SIGTERM and SIGHUP.
    pub fn run(self) -> Result<()> {
        interrupt::install()?;
        let result = match &self.action {
            Action::Load(options) => self.conclude(load::run(options)),
            Action::Import(options) => self.conclude(import::run(options)),
            Action::Churn(options) => self.conclude(churn::run(options)),
            Action::Compare(options) => self.conclude(compare::run(options)),
            Action::Cache(options) => self.conclude(cache::run(options)),
            Action::Fairness(options) => self.conclude(fairness::run(options)),
            Action::CatchUp(options) => self.conclude(catch_up::run(options)),
            Action::Index(options) => self.conclude(index::run(options)),
            Action::Engine(options) => self.conclude(engine::run(options)),
            Action::Recovery(options) => self.conclude(recovery::run(options)),
            Action::Replay(options) => self.conclude(replay::run(options)),
            Action::Wear(options) => self.conclude(wear::run(options)),
        };
        // Ctrl-C reaches the servers too, and their end is then not their fault.
        interrupt::check().and(result)
    }

    fn conclude(&self, outcome: Result<impl Outcome>) -> Result<()> {
        let outcome = outcome?;
        let text =
            if self.json { serde_json::to_string_pretty(&outcome)? } else { outcome.to_string() };
        writeln!(std::io::stdout(), "{}", text.trim_end())?;
        outcome.check()
    }
}

/// What a server that is started with `-m limit_mib` promises to stay within.
fn memory_allowed_bytes(limit_mib: u64) -> u64 {
    (limit_mib << 20) * 11 / 10
}

/// windrow's default `-m`, or more if the index needs it for a device full of such records.
fn memory_needed_mib(device_bytes: u64, record_bytes: u64) -> u64 {
    const DEFAULT_MIB: u64 = 64;
    const BYTES_PER_KEY: u64 = 32;
    ((device_bytes / record_bytes).saturating_mul(BYTES_PER_KEY) >> 20).max(DEFAULT_MIB)
}

fn check_memory(peak_bytes: u64, allowed_bytes: u64) -> Result<()> {
    ensure!(
        peak_bytes <= allowed_bytes,
        "peak memory was {:.1} MiB, and -m plus 10% is {:.1}",
        mib(peak_bytes),
        mib(allowed_bytes)
    );
    Ok(())
}

fn mib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
