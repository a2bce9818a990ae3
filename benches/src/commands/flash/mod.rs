//! `flash`: uniform gets from the device, with one core for each side.
//!
//! Every side is loaded once. Short trials choose each peer's best configuration, and are then
//! thrown away. In each round the sides take turns, and ratios are taken within a round, since a
//! machine's speed drifts more between rounds than within one.

mod results;
mod side;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::value_parser;

use super::options::{Client, Cores, Host, seconds, size};
use crate::host::Pinned;
use crate::load::{Dataset, Generator, Until, Workload};
use crate::peers::{extstore, fio, windrow};
use crate::progress::Progress;
use results::{Results, Sample, Series, Settings, Trial, median};
use side::{ServerSide, Side};

const KEY_BYTES: usize = 16;
/// About what a store keeps beside a key and its value.
const HEADER_BYTES: u64 = 40;
const TRIAL_ROUNDS: u32 = 3;

#[derive(Debug, clap::Args)]
pub(super) struct Options {
    /// How many items each server holds
    #[arg(long, default_value_t = 1_000_000)]
    items: u32,
    /// The size of a value
    #[arg(long, value_name = "SIZE", default_value = "1K", value_parser = size)]
    value_size: u64,
    /// How long each side runs in a round
    #[arg(long, default_value = "4", value_parser = seconds)]
    seconds: Duration,
    /// How many rounds to run
    #[arg(long, default_value_t = 7, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// What to measure. Ratios are of the first to each other
    #[arg(long, value_enum, value_delimiter = ',', default_value = "windrow,extstore,fio")]
    sides: Vec<Kind>,
    /// Each server's -m [default: what extstore needs for the items' headers]
    #[arg(long, value_name = "MIB")]
    memory: Option<u64>,
    /// Counts of extstore's I/O threads to try. The fastest is compared
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "2,4,8,32")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    ext_threads: Vec<u32>,
    /// fio's reads in flight
    #[arg(long, value_name = "DEPTH", default_value_t = 128)]
    fio_depth: usize,
    /// The size of fio's reads [default: the sectors that a packed record spans, on average]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    fio_read_size: Option<u64>,
    /// The memcached to run
    #[arg(long, value_name = "PATH", default_value = "memcached")]
    memcached: PathBuf,
    /// The fio to run
    #[arg(long, value_name = "PATH", default_value = "fio")]
    fio: PathBuf,
    #[command(flatten)]
    client: Client,
    #[command(flatten)]
    host: Host,
    #[command(flatten)]
    windrow: windrow::Windrow,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Windrow,
    Extstore,
    Fio,
}

type Sides<'a> = Vec<Box<dyn Side + 'a>>;

/// What every side is set up from.
struct Bench<'a> {
    options: &'a Options,
    dataset: Dataset,
    folder: &'a Path,
    cores: Cores,
    device_bytes: u64,
    memory_mib: u64,
}

pub(super) fn run(options: &Options) -> Result<Results> {
    let dataset = Dataset::new(options.items, KEY_BYTES, options.value_size as usize)?;
    // extstore starts to compact when under a quarter of its file is free.
    let data_bytes = u64::from(options.items) * (dataset.record_bytes() + 2 * HEADER_BYTES);
    let device_bytes = (data_bytes * 4 / 3).next_multiple_of(64 << 20) + (256 << 20);
    let memory_mib = options.memory.unwrap_or(extstore::memory_mib(&dataset));
    let cores = options.host.cores()?;
    let _pinned = Pinned::to(cores.client)?;
    let files = |&kind: &Kind| if kind == Kind::Extstore { options.ext_threads.len() } else { 1 };
    let files: usize = options.sides.iter().map(files).sum();
    let scratch = options.host.scratch(device_bytes * files as u64)?;
    let bench = Bench { options, dataset, folder: scratch.path(), cores, device_bytes, memory_mib };

    let mut sides = Sides::new();
    let mut trials = Vec::new();
    for &kind in &options.sides {
        let candidates = match kind {
            Kind::Windrow => vec![bench.windrow()?],
            Kind::Extstore => bench.extstores()?,
            Kind::Fio => bench.fios()?,
        };
        sides.push(fastest(candidates, options.seconds / 4, &mut trials)?);
    }
    let samples = interleave(&mut sides, options.rounds, options.seconds, "rounds")?;
    let series = options.sides.iter().zip(&sides).zip(samples);
    let series = series.map(|((&kind, side), rounds)| Series::new(kind, side.name(), rounds));
    let settings = Settings {
        items: options.items,
        value_bytes: options.value_size,
        connections: bench.gets().connections,
        depth: bench.gets().depth,
        rounds: options.rounds,
        seconds: options.seconds.as_secs_f64(),
        device_bytes,
        memory_mib,
        cores,
    };
    Ok(Results::new(settings, series.collect(), trials))
}

impl<'a> Bench<'a> {
    fn generator(&self) -> Generator {
        Generator::new(self.dataset.clone(), self.options.client.seed)
    }

    fn gets(&self) -> Workload {
        let until = Until::Elapsed(self.options.seconds);
        self.options.client.shape(Workload::uniform(0..self.dataset.keys(), 0.0, until))
    }

    fn windrow(&self) -> Result<Box<dyn Side>> {
        let mut server = self.options.windrow.start(&windrow::Setup {
            folder: self.folder,
            device_bytes: self.device_bytes,
            memory_mib: self.memory_mib,
            cores: &[self.cores.server],
            flags: &["--hot-cache", "0"],
        })?;
        let mut generator = self.generator();
        let fill = self.options.client.shape(Workload::fill(0..self.dataset.keys()));
        server.run(&mut generator, &fill, &Progress::new("loading windrow"))?;
        let name = format!("windrow ({})", server.stats()?.text("io_backend").unwrap_or("unknown"));
        Ok(Box::new(ServerSide::new(name, server, generator, self.gets(), None)?))
    }

    /// The count of I/O threads is fixed at the start, so each needs a server of its own.
    fn extstores(&self) -> Result<Sides<'a>> {
        let mut candidates = Sides::new();
        for &io_threads in &self.options.ext_threads {
            let file = tempfile::NamedTempFile::with_prefix_in("extstore-", self.folder)?;
            let setup = extstore::Setup {
                program: &self.options.memcached,
                file: file.path(),
                device_bytes: self.device_bytes,
                memory_mib: self.memory_mib,
                core: self.cores.server,
                io_threads,
                depth: self.gets().depth,
            };
            let mut server = extstore::start(&setup, &self.dataset)?;
            let stats = server.stats()?;
            let version = stats.text("version").unwrap_or("unknown");
            let name = format!("extstore ({version}, ext_threads={io_threads})");
            let mut generator = self.generator();
            let progress = Progress::new(&format!("loading {name}"));
            extstore::fill(&mut server, &mut generator, &progress)?;
            let side = ServerSide::new(name, server, generator, self.gets(), Some(file))?;
            candidates.push(Box::new(side));
        }
        Ok(candidates)
    }

    fn fios(&self) -> Result<Sides<'a>> {
        fio::write_file(self.folder, self.device_bytes, &Progress::new("writing fio's file"))
            .context("cannot write fio's file")?;
        let sector_bytes = fio::sector_bytes(self.folder);
        let spanned = spanned_bytes(self.dataset.record_bytes() + HEADER_BYTES, sector_bytes);
        let mut candidates = Sides::new();
        let mut failure = None;
        for engine in fio::ENGINES {
            let job = fio::Job {
                program: &self.options.fio,
                folder: self.folder,
                engine,
                core: self.cores.server,
                read_bytes: self.options.fio_read_size.unwrap_or(spanned),
                sector_bytes,
                depth: self.options.fio_depth,
            };
            // Containers often deny io_uring, and one engine is enough.
            match job.run(Duration::from_millis(50)) {
                Ok(_) => candidates.push(Box::new(job)),
                Err(error) => failure = Some(error),
            }
        }
        failure.filter(|_| candidates.is_empty()).map_or(Ok(candidates), Err)
    }
}

/// A record at a random offset spans a sector more than its length, on average. To the nearest
/// whole sector.
fn spanned_bytes(record_bytes: u64, sector_bytes: u64) -> u64 {
    (record_bytes + sector_bytes + sector_bytes / 2) / sector_bytes * sector_bytes
}

/// Keeps the candidate with the best median rate, and ends the others. For a lone candidate the
/// trials are only a warm-up.
fn fastest<'a>(
    mut candidates: Sides<'a>,
    duration: Duration,
    trials: &mut Vec<Trial>,
) -> Result<Box<dyn Side + 'a>> {
    let samples = interleave(&mut candidates, TRIAL_ROUNDS, duration, "trials")?;
    let rates: Vec<f64> =
        samples.iter().map(|rounds| median(rounds.iter().map(|s| s.hits_per_second))).collect();
    if candidates.len() > 1 {
        let tried = candidates.iter().zip(&rates);
        trials
            .extend(tried.map(|(side, &rate)| Trial { name: side.name(), hits_per_second: rate }));
    }
    let best = (0..rates.len()).max_by(|&a, &b| rates[a].total_cmp(&rates[b]));
    Ok(candidates.swap_remove(best.context("there is nothing to measure")?))
}

/// Each side's samples, one a round. The order rotates, so that no side always goes first.
fn interleave(
    sides: &mut Sides<'_>,
    rounds: u32,
    duration: Duration,
    label: &str,
) -> Result<Vec<Vec<Sample>>> {
    let progress = Progress::new(label);
    let turns = rounds as usize * sides.len();
    let mut samples = vec![Vec::new(); sides.len()];
    for turn in 0..turns {
        progress.show(turn as f64 / turns as f64);
        let index = (turn + turn / sides.len()) % sides.len();
        let side = &mut sides[index];
        samples[index].push(side.measure(duration).with_context(|| side.name())?);
    }
    Ok(samples)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fio_reads_what_a_packed_record_spans() {
        assert_eq!(spanned_bytes(1080, 512), 1536);
        assert_eq!(spanned_bytes(1080, 4096), 4096);
        assert_eq!(spanned_bytes(8248, 512), 8704);
    }
}
