//! `engine`: the embedded engine, with no network in the way.

mod embedded;
mod sets;
#[cfg(feature = "spdk")]
mod spdk;

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use windrow_engine::Config;

use super::options::size;
use super::rig::{self, Rig, Slot};
use crate::comparison::{Findings, Section, Side};
use crate::load::Dataset;
use crate::peers::Place;
use crate::peers::fio::Fio;
use embedded::Embedded;

const KEY_BYTES: usize = 16;
const FIXED_BYTES: u64 = 64 << 20;
const INDEX_BYTES_PER_KEY: u64 = 16;
/// A cache that resists scans keeps only what is read again.
const WARM_UP_PASSES: u32 = 3;

#[derive(Debug, clap::Args)]
pub(super) struct Options {
    /// The scenarios to run [default: all]
    #[arg(long, value_enum, value_name = "NAMES", value_delimiter = ',')]
    only: Vec<Scenario>,
    /// The size of the values on the device. An eighth of it is used for gets that hit RAM
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = size)]
    data_size: u64,
    /// The size of a value
    #[arg(long, value_name = "SIZE", default_value = "1K", value_parser = size)]
    value_size: u64,
    /// How many keys each call asks for
    #[arg(long, value_name = "KEYS", default_value = "2048")]
    batch: NonZeroUsize,
    #[cfg(feature = "spdk")]
    #[command(flatten)]
    spdk: spdk::Options,
    #[command(flatten)]
    fio: Fio,
    #[command(flatten)]
    rig: rig::Options,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Scenario {
    /// Batched gets from the device, against fio
    Device,
    /// Gets that hit RAM on two cores, against one
    Threads,
    /// Sets on two cores, against one
    Sets,
    /// The same for one tenant
    TenantSets,
    /// Batched gets through SPDK, against spdk_nvme_perf on the same NVMe/TCP target
    #[cfg(feature = "spdk")]
    Spdk,
}

pub(super) fn run(options: &Options) -> Result<Findings> {
    options.rig.run(&options.only, |scenario, rig, section| match scenario {
        Scenario::Device => device(options, rig, section),
        Scenario::Threads => threads(options, rig, section),
        Scenario::Sets => sets::blocking(options, rig, section),
        Scenario::TenantSets => sets::of_tenant(options, rig, section),
        #[cfg(feature = "spdk")]
        Scenario::Spdk => spdk::run(options, rig, section),
    })
}

impl Options {
    fn dataset(&self, bytes: u64) -> Result<Dataset> {
        let keys = bytes.checked_div(self.value_size).and_then(|keys| u32::try_from(keys).ok());
        let keys = keys.context("--data-size over --value-size must be under 4 billion keys")?;
        Dataset::new(keys, KEY_BYTES, self.value_size as usize)
    }

    fn describe(&self, dataset: &Dataset) -> String {
        let (keys, bytes) = (dataset.keys(), dataset.value_bytes());
        format!("Uniform gets of {keys} values of {bytes} bytes, {} to a call", self.batch)
    }
}

/// For `cores` callers, with `hot_bytes` of cache.
fn config(place: &Place, dataset: &Dataset, cores: usize, hot_bytes: u64) -> Result<Config> {
    let spec = place.spec();
    let mut config = Config::new(vec![spec.to_str().context("the path is not UTF-8")?.parse()?]);
    let index_bytes = u64::from(dataset.keys()) * INDEX_BYTES_PER_KEY;
    config.memory_bytes = FIXED_BYTES * (1 + cores as u64) + index_bytes + hot_bytes;
    config.hot_cache_bytes = Some(hot_bytes);
    config.cores = cores;
    Ok(config)
}

/// A new store that holds all of a dataset, with room to spare.
fn load(rig: &Rig<'_>, dataset: &Dataset, cores: &[usize], hot_bytes: u64) -> Result<Embedded> {
    let place = rig.kernel_place(Slot::First, dataset.stored_bytes() * 4 / 3 + FIXED_BYTES)?;
    let config = config(&place, dataset, cores.len(), hot_bytes)?;
    Embedded::create(&config, dataset.clone(), cores)
}

fn device(options: &Options, rig: &Rig<'_>, section: &mut Section) -> Result<()> {
    let (dataset, cores) = (options.dataset(options.data_size)?, &rig.cores.server);
    section.work = format!("{}, with no hot cache.", options.describe(&dataset));
    let engine = load(rig, &dataset, cores, 0)?;
    let place = rig.kernel_place(Slot::Second, dataset.stored_bytes())?;
    let jobs = options.fio.jobs(&place, rig.folder(0)?, cores, &dataset)?;
    let fio = rig.plan.fastest(jobs, |job| job.side(), section)?;
    let name = format!("engine ({})", engine.stats()?.backend);
    let gets = Side::new(name, |duration| engine.gets(cores, options.batch, duration));
    let [own, fio] = rig.plan.compare([gets, fio.side()])?;
    let rate = own.rate_over(&fio, "fio");
    section.judge("0.9× fio", rate.value >= 0.9);
    section.figures = vec![rate];
    section.expect_reads(&own, options.value_size);
    section.expect_reads(&fio, options.value_size);
    section.show([own, fio]);
    Ok(())
}

fn threads(options: &Options, rig: &Rig<'_>, section: &mut Section) -> Result<()> {
    let (dataset, cores) = (options.dataset(options.data_size / 8)?, rig.cores.for_server(2)?);
    section.work =
        format!("{}, all in the hot cache, on cores {cores:?}.", options.describe(&dataset));
    let engine = load(rig, &dataset, &cores, 4 * dataset.stored_bytes() + FIXED_BYTES)?;
    (0..WARM_UP_PASSES).try_for_each(|_| engine.read_back(options.batch))?;
    let [two, one] = rig.plan.compare([
        Side::new("two cores", |duration| engine.gets(&cores, options.batch, duration)),
        Side::new("one core", |duration| engine.gets(&cores[..1], options.batch, duration)),
    ])?;
    let from_ram = two.median.read_bytes < Some(options.value_size as f64 / 20.0);
    let rate = two.rate_over(&one, "one core");
    section.judge("1.8× one core", rate.value >= 1.8);
    section.figures = vec![rate];
    section.show([two, one]);
    ensure!(from_ram, "the gets read the device, so the comparison is void");
    Ok(())
}
