//! The mixes that are shaped after Twitter's clusters, against memcached in RAM.

use anyhow::Result;

use super::bench::{Bench, dataset};
use crate::commands::rig::Slot;
use crate::comparison::{Figure, Loaded, Section};
use crate::load::{Named, Workload};
use crate::peers::fio::WRITE_BYTES;

pub(super) fn run(bench: &Bench<'_>, named: Named, section: &mut Section) -> Result<()> {
    let (options, rig) = (bench.options, bench.rig);
    let setup = bench.in_ram(dataset(named, options.data_size / 2)?);
    let mix = bench.adjust(bench.workload(named, &setup));
    section.work = format!("A synthetic mix on {}.", setup.describe(&mix));
    let warm = |server: Loaded| -> Result<Loaded> {
        server
            .prepare("loading", &Workload { ttl_seconds: mix.ttl_seconds, ..bench.fill(&setup) })?;
        server.prepare("warming", &mix)?;
        Ok(server)
    };
    let windrow = warm(bench.windrow(Slot::First, &setup, &[])?)?;
    let memcached = warm(bench.memcached(&setup)?)?;
    let place = rig.kernel_place(Slot::Second, setup.dataset.stored_bytes())?;
    let fio = match named {
        Named::Twitter12 | Named::Twitter37 => {
            let jobs = options.fio.write_jobs(&place, rig.folder(0)?, &rig.cores.server)?;
            Some(rig.plan.fastest(jobs, |job| job.side(), section)?)
        }
        _ => None,
    };
    let mut sides = vec![windrow.side(&mix), memcached.side(&mix)];
    sides.extend(fio.iter().map(|fio| fio.side()));
    let mut series = rig.plan.interleave(sides)?;

    let (own, peer) = (&series[0], &series[1]);
    let rate = own.rate_over(peer, "memcached");
    let scale = mix.mix.set * setup.dataset.record_bytes() as f64 / WRITE_BYTES as f64;
    let of_fio = series.get(2).map(|fio| {
        let Figure { value, unit, range } = own.rate_over(fio, "the bytes that fio writes");
        Figure {
            value: value * scale,
            unit,
            range: range.map(|(low, high)| (low * scale, high * scale)),
        }
    });
    match (named, &of_fio) {
        (_, Some(of_fio)) => {
            section.judge("0.7× memcached, or 0.8× fio", rate.value >= 0.7 || of_fio.value >= 0.8);
        }
        (Named::Twitter14, _) => section.judge("0.8× memcached", rate.value >= 0.8),
        _ => section.judge("1.3× memcached", rate.value >= 1.3),
    }
    section.figures = [rate, own.cpu_over(peer, "its CPU")].into_iter().chain(of_fio).collect();
    // Deleted keys are meant to miss.
    if mix.mix.delete > 0.0 {
        series.iter_mut().for_each(|one| one.median.miss_share = None);
    }
    section.show(series);
    Ok(())
}
