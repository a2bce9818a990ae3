//! `recovery`: the time, memory and reads of a start after a crash, as the count of keys grows.

use std::fmt;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;

use super::options::{Client, Host, seconds, size};
use super::{Outcome, check_memory, memory_allowed_bytes, mib};
use crate::host::{Pinned, Usage, peak_memory_bytes};
use crate::interrupt;
use crate::load::{Dataset, Generator, Report, Until, Workload};
use crate::peers::windrow::{Setup, Windrow};
use crate::progress::Progress;

/// What the format adds to a key and its value: see `docs/format.md`.
const RECORD_HEADER_BYTES: u64 = 30;
const RECORD_ALIGN_BYTES: u64 = 8;
const SUMMARY_ENTRY_BYTES: u64 = 24;
const DEVICE_PERCENT_OF_DATA: u64 = 115;
/// Below these, the server's fixed needs leave too little for the keys.
const DEVICE_BYTES_MIN: u64 = 64 << 20;
const MEMORY_MIB_MIN: u64 = 64;

#[derive(Debug, clap::Args)]
pub(super) struct Options {
    /// The counts of keys to try. This program takes 16 bytes of RAM for each key
    #[arg(long, value_name = "COUNTS", value_delimiter = ',')]
    #[arg(default_value = "10000000,100000000", value_parser = value_parser!(u32).range(1..))]
    keys: Vec<u32>,
    /// The counts of cores to recover on
    #[arg(long, value_name = "COUNTS", value_delimiter = ',', default_value = "1,2")]
    threads: Vec<NonZeroUsize>,
    /// The size of a key
    #[arg(long, value_name = "BYTES", default_value_t = 16)]
    key_size: usize,
    /// The size of a value
    #[arg(long, value_name = "SIZE", default_value = "16", value_parser = size)]
    value_size: u64,
    /// The server's -m for each million keys. It gets at least 64
    #[arg(long, value_name = "MIB", default_value_t = 13)]
    memory_per_million: u32,
    /// The time between the last set and SIGKILL, in which the server must flush
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = seconds)]
    pause: Duration,
    /// How many random keys to verify after each recovery
    #[arg(long, value_name = "COUNT", default_value_t = 100_000)]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    sample: u64,
    #[command(flatten)]
    client: Client,
    #[command(flatten)]
    host: Host,
    #[command(flatten)]
    windrow: Windrow,
}

#[derive(serde::Serialize)]
pub(super) struct Results {
    recoveries: Vec<Recovery>,
    growth: Vec<Growth>,
}

#[derive(serde::Serialize)]
struct Recovery {
    keys: u32,
    cores: usize,
    device_bytes: u64,
    memory_mib: u64,
    /// From starting the process to its answer to `version`.
    seconds: f64,
    /// Well under `seconds` × `cores`, this says that the device was the limit.
    cpu_seconds: f64,
    keys_per_second_per_core: f64,
    peak_memory_bytes: u64,
    read_bytes: u64,
    /// `read_bytes` over the size of all keys and values.
    read_share: f64,
    curr_items: u64,
    sample: Report,
}

/// The largest count of keys over the smallest, on one count of cores.
#[derive(serde::Serialize)]
struct Growth {
    cores: usize,
    keys: f64,
    time: f64,
    memory: f64,
}

pub(super) fn run(options: &Options) -> Result<Results> {
    let cores = options.host.cores()?;
    let core_lists = options.threads.iter().map(|count| cores.for_server(count.get()));
    let core_lists = core_lists.collect::<Result<Vec<_>>>()?;
    let _pinned = Pinned::among(&cores.client)?;
    let (mut recoveries, mut growth) = (Vec::new(), Vec::new());
    for recovery_cores in &core_lists {
        let series = options.keys.iter().map(|&keys| {
            measure(options, keys, &cores.server, recovery_cores)
                .with_context(|| format!("{keys} keys on cores {recovery_cores:?}"))
        });
        let series = series.collect::<Result<Vec<_>>>()?;
        growth.extend(Growth::over(&series));
        recoveries.extend(series);
    }
    Ok(Results { recoveries, growth })
}

/// Fills a new store each time: a recovery seals the open segments, which spares the next one work.
fn measure(
    options: &Options,
    keys: u32,
    fill_cores: &[usize],
    cores: &[usize],
) -> Result<Recovery> {
    let dataset = Dataset::new(keys, options.key_size, options.value_size as usize)?;
    let data_bytes = u64::from(keys) * dataset.record_bytes();
    let device_bytes = device_bytes(&dataset);
    let memory_mib = (u64::from(keys) * u64::from(options.memory_per_million)).div_ceil(1_000_000);
    let memory_mib = memory_mib.max(MEMORY_MIB_MIN);
    let (_scratch, place) = options.host.store(device_bytes)?;
    let setup = Setup { place: &place, memory_mib, cores, flags: &[] };
    let mut generator = Generator::new(dataset, options.client.seed);

    let mut server = options.windrow.start(&Setup { cores: fill_cores, ..setup })?;
    let fill = options.client.shape(Workload::fill(0..keys));
    server.run(&mut generator, &fill, &Progress::new(&format!("storing {keys} keys")))?;
    let evictions = server.stats()?.number("evictions")?;
    ensure!(evictions == 0, "{evictions} keys were evicted before the kill");
    interrupt::sleep(options.pause)?;
    server.kill()?;

    let mut server = options.windrow.start(&setup)?;
    let (stats, usage) = (server.stats()?, Usage::of(server.pid())?);
    let peak_memory_bytes = peak_memory_bytes(server.pid())?;
    let gets = Workload::uniform(0..keys, 0.0, Until::Requests(options.sample));
    let sample =
        server.run(&mut generator, &options.client.shape(gets), &Progress::new("sample"))?;
    let (seconds, read_bytes) =
        (server.startup.as_secs_f64(), stats.number("extstore_bytes_read")?);
    server.stop()?;
    Ok(Recovery {
        keys,
        cores: cores.len(),
        device_bytes,
        memory_mib,
        seconds,
        cpu_seconds: usage.cpu_seconds,
        keys_per_second_per_core: f64::from(keys) / seconds / cores.len() as f64,
        peak_memory_bytes,
        read_bytes,
        read_share: read_bytes as f64 / data_bytes as f64,
        curr_items: stats.number("curr_items")?,
        sample,
    })
}

fn device_bytes(dataset: &Dataset) -> u64 {
    let record_bytes =
        (RECORD_HEADER_BYTES + dataset.record_bytes()).next_multiple_of(RECORD_ALIGN_BYTES);
    let log_bytes = u64::from(dataset.keys()) * (record_bytes + SUMMARY_ENTRY_BYTES);
    (log_bytes / 100 * DEVICE_PERCENT_OF_DATA).next_multiple_of(1 << 20).max(DEVICE_BYTES_MIN)
}

impl Growth {
    fn over(series: &[Recovery]) -> Option<Self> {
        let least = series.iter().min_by_key(|recovery| recovery.keys)?;
        let most = series.iter().max_by_key(|recovery| recovery.keys)?;
        (most.keys > least.keys).then(|| Self {
            cores: most.cores,
            keys: f64::from(most.keys) / f64::from(least.keys),
            time: most.seconds / least.seconds,
            memory: most.peak_memory_bytes as f64 / least.peak_memory_bytes as f64,
        })
    }
}

impl Recovery {
    fn check(&self) -> Result<()> {
        self.sample.check_all_hit()?;
        ensure!(self.curr_items == u64::from(self.keys), "curr_items is {}", self.curr_items);
        check_memory(self.peak_memory_bytes, memory_allowed_bytes(self.memory_mib))
    }
}

impl Outcome for Results {
    fn check(&self) -> Result<()> {
        self.recoveries.iter().try_for_each(|recovery| {
            let Recovery { keys, cores, .. } = recovery;
            recovery
                .check()
                .with_context(|| format!("after recovering {keys} keys with -t {cores}"))
        })
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "| keys | cores | seconds | CPU seconds | M keys/s a core ")?;
        writeln!(f, "| peak MiB | -m | MiB read | of the data | verified |")?;
        writeln!(f, "{}|", "|--:".repeat(10))?;
        for recovery in &self.recoveries {
            let Recovery { keys, cores, seconds, cpu_seconds, memory_mib, sample, .. } = recovery;
            let rate = recovery.keys_per_second_per_core / 1e6;
            let (peak, read) = (mib(recovery.peak_memory_bytes), mib(recovery.read_bytes));
            let percent = recovery.read_share * 100.0;
            write!(f, "| {keys} | {cores} | {seconds:.2} | {cpu_seconds:.2} | {rate:.2} ")?;
            writeln!(
                f,
                "| {peak:.1} | {memory_mib} | {read:.1} | {percent:.1}% | {} |",
                sample.hits
            )?;
        }
        writeln!(f)?;
        for Growth { cores, keys, time, memory } in &self.growth {
            write!(f, "-t {cores}: {keys:.1} times the keys took ")?;
            writeln!(f, "{time:.1} times the time and {memory:.1} times the memory")?;
        }
        Ok(())
    }
}
