//! `replay`: the misses of windrow and of a memcached with as many bytes, on a trace of keys.

mod trace;

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::value_parser;
use serde::Serialize;

use super::options::{Host, size};
use super::{Outcome, WRITE_DELAY, memory_needed_mib};
use crate::comparison::{Figure, Plan, Sample, Series, Side, median};
use crate::host::Pinned;
use crate::interrupt;
use crate::load::{Dataset, Generator, Workload};
use crate::peers::windrow::{self, Windrow};
use crate::peers::{Server, memcached};
use trace::{Format, Trace};

const KEY_BYTES: usize = 16;
/// The stats of windrow's estimates, and their devices in halves of the real one.
const ESTIMATES: [(&str, u64); 3] =
    [("hit_ratio_half", 1), ("hit_ratio_2x", 4), ("hit_ratio_4x", 8)];

#[derive(Debug, clap::Args)]
pub(super) struct Options {
    /// A file of up to 1 GiB, or - for standard input
    trace: PathBuf,
    /// How the trace is written
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// Replay only this many requests from the trace's start
    #[arg(long, value_name = "COUNT")]
    requests: Option<NonZeroUsize>,
    /// The size of windrow's file, and of memcached's -m
    #[arg(long, value_name = "SIZE", default_value = "64M", value_parser = size)]
    device_size: u64,
    /// The size of every value
    #[arg(long, value_name = "SIZE", default_value = "16000", value_parser = size)]
    value_size: u64,
    /// windrow's -m [default: 64, or more if the index needs it]
    #[arg(long, value_name = "MIB")]
    memory: Option<u32>,
    /// Requests in flight
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u16).range(1..=1024))]
    depth: u16,
    /// How many times each server replays the trace, starting empty
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..=100))]
    rounds: u32,
    /// Also replay with half, twice and four times the device, to check windrow's estimates
    #[arg(long)]
    estimates: bool,
    /// The memcached to run
    #[arg(long, value_name = "PATH", default_value = "memcached")]
    memcached: PathBuf,
    #[command(flatten)]
    host: Host,
    #[command(flatten)]
    windrow: Windrow,
}

#[derive(Serialize)]
pub(super) struct Results {
    requests: usize,
    distinct_keys: u32,
    value_bytes: u64,
    cache_mib: u64,
    windrow: Series,
    memcached: Series,
    /// windrow's misses over memcached's.
    misses: Figure,
    write_amplification: f64,
    /// Sets that memcached had no room for, in its worst round. Each may have cost it a miss.
    memcached_refusals: u64,
    estimates: Vec<Estimate>,
}

/// The hit ratio with another size of device.
#[derive(Serialize)]
struct Estimate {
    device_bytes: u64,
    /// By the server that had `--device-size`, in each round.
    estimated: Vec<f64>,
    measured: f64,
}

pub(super) fn run(options: &Options) -> Result<Results> {
    let cache_mib = options.device_size >> 20;
    ensure!(
        cache_mib << 20 == options.device_size,
        "--device-size must be a whole number of MiB, as memcached's -m is"
    );
    let requests_max = options.requests.map_or(usize::MAX, NonZeroUsize::get);
    let Trace { requests, distinct_keys } =
        Trace::read(&options.trace, options.format, requests_max)?;
    let dataset = Dataset::new(distinct_keys, KEY_BYTES, options.value_size as usize)?;
    let workload =
        Workload::replay(0..distinct_keys, requests.clone()).pipelined(1, options.depth.into());
    let replay = |server: &mut Server| {
        Sample::take(server, &mut Generator::new(dataset.clone(), 0), &workload)
    };

    let cores = options.host.cores()?;
    let _pinned = Pinned::among(&cores.client)?;
    let start = |device_bytes| -> Result<_> {
        let needed_mib = memory_needed_mib(device_bytes, dataset.record_bytes());
        let (scratch, place) = options.host.store(device_bytes)?;
        let server = options.windrow.start(&windrow::Setup {
            place: &place,
            memory_mib: options.memory.map_or(needed_mib, u64::from),
            cores: &cores.server,
            flags: &[],
        })?;
        Ok((scratch, server))
    };
    let mut estimates = Vec::new();
    for (_, halves) in ESTIMATES.into_iter().filter(|_| options.estimates) {
        let device_bytes = options.device_size / 2 * halves;
        let (_scratch, mut server) = start(device_bytes)?;
        replay(&mut server)?;
        let measured = server.stats()?.number("get_hits")? as f64 / requests.len() as f64;
        estimates.push(Estimate { device_bytes, estimated: Vec::new(), measured });
    }
    let mut amplifications = Vec::new();
    let own = Side::new("windrow", |_| {
        let (_scratch, mut server) = start(options.device_size)?;
        let sample = replay(&mut server)?;
        interrupt::sleep(WRITE_DELAY)?;
        let stats = server.stats()?;
        let written_bytes = stats.number("extstore_bytes_written")?;
        amplifications.push(written_bytes as f64 / stats.number("stored_bytes")? as f64);
        for (estimate, (name, _)) in estimates.iter_mut().zip(ESTIMATES) {
            estimate.estimated.push(stats.fraction(name)?);
        }
        Ok(sample)
    });
    let mut memcached_refusals = 0;
    let peer = Side::new("memcached", |_| {
        let mut server = memcached::start_untuned(&memcached::Setup {
            program: &options.memcached,
            cores: &cores.server,
            memory_mib: cache_mib,
            items: distinct_keys,
        })?;
        let sample = replay(&mut server)?;
        memcached_refusals = memcached_refusals.max(server.stats()?.number("store_no_memory")?);
        Ok(sample)
    });
    let plan = Plan { rounds: options.rounds, turn: Duration::ZERO };
    let [windrow, memcached] = plan.compare([own, peer])?;
    Ok(Results {
        requests: requests.len(),
        distinct_keys,
        value_bytes: options.value_size,
        cache_mib,
        misses: windrow.misses_over(&memcached, "memcached's misses"),
        write_amplification: median(amplifications.into_iter()).unwrap_or(f64::NAN),
        memcached_refusals,
        estimates,
        windrow,
        memcached,
    })
}

impl Outcome for Results {
    /// A wrong value has ended the run already, and a missed target is no failure.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { requests, distinct_keys, value_bytes, cache_mib, misses, .. } = self;
        write!(f, "{requests} gets of {distinct_keys} keys, with values of {value_bytes} bytes ")?;
        writeln!(
            f,
            "and {cache_mib} MiB of cache. Medians of {} rounds.\n",
            self.windrow.rounds.len()
        )?;
        let percent = |side: &Series| side.median.miss_share.unwrap_or(f64::NAN) * 100.0;
        writeln!(f, "| server | misses | write amplification |\n|---|--:|--:|")?;
        writeln!(
            f,
            "| windrow | {:.2}% | {:.2} |",
            percent(&self.windrow),
            self.write_amplification
        )?;
        writeln!(f, "| memcached | {:.2}% | |\n", percent(&self.memcached))?;
        if let refusals @ 1.. = self.memcached_refusals {
            writeln!(f, "memcached refused up to {refusals} sets in a round, for lack of room.")?;
        }
        for Estimate { device_bytes, estimated, measured } in &self.estimates {
            let errors = || estimated.iter().map(|ratio| 100.0 * (ratio - measured));
            let worst = errors().map(f64::abs).fold(0.0, f64::max);
            writeln!(
                f,
                "With {} MiB {:.2}% hit. The estimate is off by {:+.2} points, and at worst by \
                 {worst:.2} (target: 2, {}).",
                device_bytes >> 20,
                100.0 * measured,
                median(errors()).unwrap_or(f64::NAN),
                if worst <= 2.0 { "met" } else { "missed" }
            )?;
        }
        let verdict = if misses.value <= 1.0 { "met" } else { "missed" };
        writeln!(f, "windrow has {misses} (target: at most 1×, {verdict})")
    }
}
