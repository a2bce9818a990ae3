//! The engine through SPDK, against SPDK's own benchmark on the same NVMe/TCP target.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use windrow_engine::Stats;
use windrow_testkit::NvmfTarget;

use super::config;
use super::embedded::Embedded;
use crate::commands::rig::Rig;
use crate::comparison::{Sample, Section, Side};
use crate::load::Dataset;
use crate::peers::Place;
use crate::peers::fio::spanned_bytes;
use crate::peers::spdk_perf::{Job, Target};

const SECTOR_BYTES: u32 = 512;
/// spdk_nvme_perf reads all over the namespace, and blocks that were never written are quick to
/// read. So the log is filled, to just short of where reclaim starts.
const FILL_PERCENT: u64 = 92;

#[derive(Debug, clap::Args)]
#[group(id = "spdk")]
pub(super) struct Options {
    /// An NVMe/TCP namespace, as spdk:tcp://HOST:PORT/NQN, which is filled whole [default: a
    /// target of --data-size on the client's cores]
    #[arg(long, value_name = "DEVICE")]
    target: Option<String>,
    /// The spdk_nvme_perf to run
    #[arg(long, value_name = "PATH", default_value = "spdk_nvme_perf")]
    spdk_perf: PathBuf,
}

/// Erases the namespace. Returns the figures of its store, and the size of its sectors, which is
/// what a get of one tiny item reads.
fn survey(place: &Place, cores: &[usize]) -> Result<(Stats, u64)> {
    let tiny = Dataset::new(1, 1, 12)?;
    let config = config(place, &tiny, cores.len(), 0)?;
    drop(Embedded::create(&config, tiny.clone(), cores)?);
    let engine = Embedded::open(&config, tiny, cores)?;
    let before = engine.stats()?;
    engine.read_back(NonZeroUsize::MIN)?;
    let sector_bytes = engine.stats()?.read_bytes - before.read_bytes;
    ensure!(sector_bytes.is_power_of_two(), "a get read {sector_bytes} bytes, which is no sector");
    Ok((before, sector_bytes))
}

pub(super) fn run(options: &super::Options, rig: &Rig<'_>, section: &mut Section) -> Result<()> {
    let (device, _own_target) = match &options.spdk.target {
        Some(device) => {
            ensure!(
                options.rig.overwrite,
                "this run would destroy all that is on {device}; allow it with --overwrite"
            );
            (device.clone(), None)
        }
        None => {
            let target = NvmfTarget::start(options.data_size, SECTOR_BYTES);
            let target =
                target.context("there is no nvmf_tgt; put it on PATH, or give --target")?;
            (target.device(), Some(target))
        }
    };
    let (target, place, cores) =
        (Target::parse(&device)?, Place::device(&device, 0), &rig.cores.server);

    let one_item = options.dataset(options.value_size)?;
    let (stats, sector_bytes) = survey(&place, cores)?;
    let keys = stats.log_bytes * FILL_PERCENT / 100 / one_item.stored_record_bytes();
    let dataset = options.dataset(keys * options.value_size)?;
    let config = config(&place, &dataset, cores.len(), 0)?;
    section.work = format!(
        "{}, with no hot cache. They fill {}% of {device}.",
        options.describe(&dataset),
        dataset.stored_bytes() * 100 / stats.device_bytes
    );
    drop(Embedded::create(&config, dataset.clone(), cores)?);

    // The store is open only for its turn, so that it takes nothing from the other side's.
    let gets = |duration| {
        let engine = Embedded::open(&config, dataset.clone(), cores)?;
        let before = engine.stats()?;
        let sample = engine.gets(cores, options.batch, duration)?;
        let after = engine.stats()?;
        let read_bytes =
            (after.read_bytes - before.read_bytes) as f64 / (after.reads - before.reads) as f64;
        Ok(Sample { read_bytes: Some(read_bytes), ..sample })
    };
    let perf = Job {
        program: &options.spdk.spdk_perf,
        folder: rig.folder(0)?,
        target: &target,
        cores,
        read_bytes: spanned_bytes(dataset.stored_record_bytes(), sector_bytes),
        depth: options.fio.fio_depth.get(),
    };
    let [own, perf] = rig.plan.compare([Side::new("engine (spdk)", gets), perf.side()])?;
    let rate = own.rate_over(&perf, "spdk_nvme_perf");
    section.judge("0.9× spdk_nvme_perf", rate.value >= 0.9);
    section.figures = vec![rate];
    section.show([own, perf]);
    Ok(())
}
