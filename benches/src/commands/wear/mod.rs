//! `wear`: how much of a device holds users' data, and what each of their bytes costs in writes.

mod results;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use tempfile::TempDir;

use super::options::{Client, Cores, Host, size};
use crate::control::Stats;
use crate::host::{Pinned, written_bytes};
use crate::load::{Dataset, Generator, Report, Until, Workload};
use crate::peers::Server;
use crate::peers::windrow::{Setup, Windrow};
use crate::progress::Progress;
use results::{Amplification, Capacity, Results};

const KEY_BYTES: usize = 16;
const NO_EVICTION: &[&str] = &["-M"];
/// With as many gets as sets, many of the items that come up for eviction have been read.
const MIXED_SET_SHARE: f64 = 0.5;

#[derive(Debug, clap::Args)]
pub(super) struct Options {
    /// The size of the server's file
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = size)]
    device_size: u64,
    /// The size of a value under -M
    #[arg(long, value_name = "SIZE", default_value = "20K", value_parser = size)]
    store_value_size: u64,
    /// How much of the usable log is live during the overwrites under -M
    #[arg(long, default_value_t = 80, value_parser = value_parser!(u8).range(1..100))]
    live_percent: u8,
    /// The size of a value in the cache
    #[arg(long, value_name = "SIZE", default_value = "1K", value_parser = size)]
    cache_value_size: u64,
    /// How many times to write the device's size, in keys and values, before measuring
    #[arg(long, value_name = "LAPS", default_value_t = 3)]
    warm_up: u32,
    /// How many times to write it while measuring
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    laps: u32,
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

pub(super) fn run(options: &Options) -> Result<Results> {
    let cores = options.host.cores()?;
    let _pinned = Pinned::among(&cores.client)?;
    let store = || Trial::start(options, &cores, options.store_value_size, NO_EVICTION);
    let cache = || Trial::start(options, &cores, options.cache_value_size, &[]);
    Ok(Results {
        capacity: store()?.fill_up().context("filling a store")?,
        store: store()?.overwrite().context("overwriting a store")?,
        cache_sets: cache()?.churn(1.0).context("a cache with sets alone")?,
        cache_mixed: cache()?.churn(MIXED_SET_SHARE).context("a cache with sets and gets")?,
    })
}

/// A server on a new store, and keys enough to fill that twice.
struct Trial<'a> {
    options: &'a Options,
    server: Server,
    generator: Generator,
    /// How many sets write the device's size.
    lap_sets: u64,
    _scratch: TempDir,
}

impl<'a> Trial<'a> {
    fn start(
        options: &'a Options,
        cores: &Cores,
        value_bytes: u64,
        flags: &[&str],
    ) -> Result<Self> {
        let lap_sets = options.device_size.div_ceil(value_bytes.saturating_add(KEY_BYTES as u64));
        let keys =
            u32::try_from(2 * lap_sets).context("that is too many keys; lower --device-size")?;
        let dataset = Dataset::new(keys, KEY_BYTES, value_bytes as usize)?;
        let (scratch, place) = options.host.store(options.device_size)?;
        let server = options.windrow.start(&Setup {
            place: &place,
            memory_mib: options.memory.into(),
            cores: &cores.server,
            flags,
        })?;
        let generator = Generator::new(dataset, options.client.seed);
        Ok(Self { options, server, generator, lap_sets, _scratch: scratch })
    }

    fn run(&mut self, label: &str, workload: Workload) -> Result<Report> {
        let workload = self.options.client.shape(workload);
        self.server.run(&mut self.generator, &workload, &Progress::new(label))
    }

    /// Stores new keys until one is refused.
    fn fill_up(mut self) -> Result<Capacity> {
        let dataset = self.generator.dataset().clone();
        // With one set at a time, the keys that were stored are exactly those before the refusal.
        let fill = self.options.client.shape(Workload::fill(0..dataset.keys())).pipelined(1, 1);
        self.server.run_until_full(&mut self.generator, &fill, &Progress::new("filling up"))?;
        let items = u32::try_from(self.server.stats()?.number("total_items")?)?;
        ensure!(items > 0, "the first set was refused");
        let read_back = self.run("reading back", Workload::read_back(0..items))?;
        self.server.stop()?;
        let data_bytes = u64::from(items) * dataset.record_bytes();
        let share = data_bytes as f64 / self.options.device_size as f64;
        Ok(Capacity { items, share, read_back })
    }

    /// Overwrites as many keys as make the wanted share of the log live.
    fn overwrite(mut self) -> Result<Amplification> {
        // What one item takes of the log is the server's to say.
        self.run("sizing", Workload::fill(0..1))?;
        let stats = self.server.stats()?;
        let live_bytes = stats.number("log_bytes")? * u64::from(self.options.live_percent) / 100;
        let keys = live_bytes.checked_div(stats.number("bytes")?).context("`bytes` stays at 0")?;
        let keys = u32::try_from(keys)?;
        self.run("filling", Workload::fill(0..keys))?;
        self.measure(keys, 1.0)
    }

    fn churn(self, set_share: f64) -> Result<Amplification> {
        let keys = self.generator.dataset().keys();
        self.measure(keys, set_share)
    }

    fn measure(mut self, keys: u32, set_share: f64) -> Result<Amplification> {
        let lap_sets = self.lap_sets;
        let laps =
            |laps| Workload::uniform(0..keys, set_share, Until::Sets(u64::from(laps) * lap_sets));
        let warm_up = self.run("warming up", laps(self.options.warm_up))?;
        let (before, kernel_before) = self.counters()?;
        let load = self.run("measuring", laps(self.options.laps))?;
        let (after, kernel_after) = self.counters()?;
        let sweep = self.run("reading back", Workload::read_back(0..keys))?;
        self.server.stop()?;

        let growth = |name| anyhow::Ok(after.number(name)? - before.number(name)?);
        let stored_bytes = growth("stored_bytes")? as f64;
        Ok(Amplification {
            by_server: growth("extstore_bytes_written")? as f64 / stored_bytes,
            by_kernel: (kernel_after - kernel_before) as f64 / stored_bytes,
            live_share: after.number("bytes")? as f64 / after.number("log_bytes")? as f64,
            copies: growth("extstore_compact_rescues")?,
            evictions: growth("evictions")?,
            warm_up,
            load,
            sweep,
        })
    }

    /// The server's statistics, and the bytes that the kernel has seen it write.
    fn counters(&mut self) -> Result<(Stats, u64)> {
        Ok((self.server.stats()?, written_bytes(self.server.pid())?))
    }
}
