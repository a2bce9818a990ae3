//! `churn`: writes go on at a steady rate as the log wraps, and no replaced value comes back.

use std::fmt;

use anyhow::{Context, Result, ensure};
use clap::value_parser;

use super::options::{Client, Host, size};
use super::{Outcome, mib};
use crate::host::Pinned;
use crate::load::{Dataset, Generator, Report, Until, Workload};
use crate::peers::windrow::{Setup, Windrow};
use crate::progress::Progress;

const KEY_BYTES: usize = 16;

#[derive(Debug, clap::Args)]
pub(super) struct Options {
    /// The size of the server's file
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = size)]
    device_size: u64,
    /// How many times to write that size, counting keys and values only
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u32).range(1..))]
    laps: u32,
    /// The size of a value
    #[arg(long, value_name = "SIZE", default_value = "1K", value_parser = size)]
    value_size: u64,
    /// How many keys to use [default: enough to fill the device twice]
    #[arg(long)]
    keys: Option<u32>,
    /// The share of requests that are sets
    #[arg(long, default_value_t = 80, value_parser = value_parser!(u8).range(1..=100))]
    set_percent: u8,
    /// The server's -m
    #[arg(long, value_name = "MIB", default_value_t = 128)]
    memory: u32,
    #[command(flatten)]
    client: Client,
    #[command(flatten)]
    host: Host,
    #[command(flatten)]
    windrow: Windrow,
}

#[derive(serde::Serialize)]
pub(super) struct Results {
    laps: Vec<Lap>,
    /// The lowest rate of a lap over the highest.
    slowest_over_fastest: Option<f64>,
    /// The same without the first lap, most of which needs no reclaim.
    slowest_over_fastest_when_full: Option<f64>,
    /// A get of every key, after the last lap.
    sweep: Report,
    peak_memory_bytes: u64,
}

#[derive(serde::Serialize)]
struct Lap {
    written_mib_per_second: f64,
    load: Report,
}

pub(super) fn run(options: &Options) -> Result<Results> {
    let record_bytes = options.value_size.saturating_add(KEY_BYTES as u64);
    let lap_sets = options.device_size.div_ceil(record_bytes);
    let keys = options.keys.or(u32::try_from(2 * lap_sets).ok());
    let keys = keys.context("twice the device is too many keys; give --keys")?;
    let dataset = Dataset::new(keys, KEY_BYTES, options.value_size as usize)?;
    let mut generator = Generator::new(dataset, options.client.seed);
    let cores = options.host.cores()?;
    let _pinned = Pinned::among(&cores.client)?;
    let (_scratch, place) = options.host.store(options.device_size)?;
    let mut server = options.windrow.start(&Setup {
        place: &place,
        memory_mib: options.memory.into(),
        cores: &cores.server,
        flags: &[],
    })?;

    let mut run = |label: &str, workload| {
        server.run(&mut generator, &options.client.shape(workload), &Progress::new(label))
    };
    let set_share = f64::from(options.set_percent) / 100.0;
    let mut laps = Vec::new();
    for lap in 1..=options.laps {
        let workload = Workload::uniform(0..keys, set_share, Until::Sets(lap_sets));
        let load = run(&format!("lap {lap} of {}", options.laps), workload)?;
        let written_mib_per_second = mib(load.sets * record_bytes) / load.seconds;
        laps.push(Lap { written_mib_per_second, load });
    }
    Ok(Results {
        slowest_over_fastest: slowest_over_fastest(&laps),
        slowest_over_fastest_when_full: slowest_over_fastest(&laps[1..]),
        laps,
        sweep: run("sweep", Workload::read_back(0..keys))?,
        peak_memory_bytes: server.stop()?,
    })
}

fn slowest_over_fastest(laps: &[Lap]) -> Option<f64> {
    let rates = || laps.iter().map(|lap| lap.written_mib_per_second);
    Some(rates().reduce(f64::min)? / rates().reduce(f64::max)?)
}

impl Outcome for Results {
    fn check(&self) -> Result<()> {
        for (number, lap) in (1..).zip(&self.laps) {
            lap.load.check().with_context(|| format!("lap {number}"))?;
        }
        self.sweep.check().context("the sweep")?;
        ensure!(self.sweep.hits > 0, "every key is missing, so the server keeps nothing");
        Ok(())
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| lap | MiB/s | sets/s | set p99 µs | hits | misses | wrong | older |")?;
        writeln!(f, "|--:|--:|--:|--:|--:|--:|--:|--:|")?;
        for (number, Lap { written_mib_per_second, load }) in (1..).zip(&self.laps) {
            let Report { hits, misses, wrong, older, .. } = load;
            let rate = load.sets as f64 / load.seconds;
            let p99_us = load.write_latency.map_or(0.0, |latency| latency.p99_us);
            write!(f, "| {number} | {written_mib_per_second:.1} | {rate:.0} | {p99_us:.0} ")?;
            writeln!(f, "| {hits} | {misses} | {wrong} | {older} |")?;
        }
        writeln!(f)?;
        if let Some((all, full)) =
            self.slowest_over_fastest.zip(self.slowest_over_fastest_when_full)
        {
            writeln!(f, "slowest lap over fastest: {all:.2} ({full:.2} without the first)")?;
        }
        writeln!(f, "peak memory: {:.1} MiB", mib(self.peak_memory_bytes))?;
        writeln!(f, "sweep: {}", self.sweep)
    }
}
