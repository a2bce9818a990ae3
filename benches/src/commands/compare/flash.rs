//! Uniform gets from the device: windrow, extstore, Kvrocks and fio.

use anyhow::{Context, Result};

use super::bench::{Bench, Setup, dataset};
use crate::commands::rig::Slot;
use crate::comparison::{Loaded, Section, Series};
use crate::load::{Named, Protocol, Workload};
use crate::peers::kvrocks;
use crate::progress::Progress;

pub(super) fn run(
    bench: &Bench<'_>,
    named: Named,
    depth: usize,
    section: &mut Section,
) -> Result<()> {
    let (options, rig) = (bench.options, bench.rig);
    let setup = bench.on_flash(dataset(named, options.data_size)?);
    let gets = bench.adjust(Workload { depth, ..bench.workload(named, &setup) });
    section.work = format!("Uniform gets of {}, and `--hot-cache 0`.", setup.describe(&gets));

    let windrow = bench.windrow_on_flash(&setup)?;
    let extstore = bench.extstore(&setup, &gets, section)?;
    let place = rig.kernel_place(Slot::Second, setup.dataset.stored_bytes())?;
    let jobs = options.fio.jobs(&place, rig.folder(0)?, &rig.cores.server, &setup.dataset)?;
    let fio = rig.plan.fastest(jobs, |job| job.side(), section)?;
    let [own, extstore, fio] =
        rig.plan.compare([windrow.side(&gets), extstore.side(&gets), fio.side()])?;

    let (over_extstore, over_fio) =
        (own.rate_over(&extstore, "extstore"), own.rate_over(&fio, "fio"));
    if named == Named::Flash1k && depth > 1 {
        section.judge(
            "3.5× extstore, and 0.9× fio",
            over_extstore.value >= 3.5 && over_fio.value >= 0.9,
        );
    } else {
        section.judge("2.5× extstore", over_extstore.value >= 2.5);
    }
    section.figures = vec![over_extstore, over_fio];

    expect_reads(bench, &setup, [&own, &extstore], section);
    section.expect_reads(&fio, setup.dataset.value_bytes() as u64);
    section.show([own, extstore, fio]);
    Ok(())
}

/// Both servers have the same RAM, and cache what they can in it.
pub(super) fn kvrocks(bench: &Bench<'_>, section: &mut Section) -> Result<()> {
    let (options, rig) = (bench.options, bench.rig);
    let program = options.kvrocks.as_ref().context("give --kvrocks PATH")?;
    let setup = bench.on_flash(dataset(Named::Flash1k, options.data_size)?);
    let gets = bench.adjust(bench.workload(Named::Flash1k, &setup));
    section.work = format!("Uniform gets of {}, and then 1 deep.", setup.describe(&gets));
    let in_resp = |workload: &Workload| Workload { protocol: Protocol::Resp, ..workload.clone() };

    let windrow = bench.windrow(Slot::First, &setup, &[])?;
    windrow.prepare("loading", &bench.fill(&setup))?;
    let candidate = |&workers: &u32| {
        let folder = rig.folder(2 * setup.device_bytes)?.join(format!("kvrocks-{workers}"));
        let (server, tables) =
            kvrocks::start(program, &folder, &rig.cores.server, setup.memory_mib, workers)?;
        let name = format!("Kvrocks (workers={workers})");
        let peer = Loaded::new(name, server, bench.generator(&setup), Some(tables))?;
        peer.awake(|server, generator| {
            server.run(
                generator,
                &in_resp(&bench.fill(&setup)),
                &Progress::new("loading Kvrocks"),
            )?;
            kvrocks::compact(server)
        })?;
        Ok(peer)
    };
    let candidates = options.ext_threads.iter().map(candidate).collect::<Result<_>>()?;
    let peer = rig.plan.fastest(candidates, |peer| peer.side(&in_resp(&gets)), section)?;
    for (depth, name) in [(gets.depth, "Kvrocks"), (1, "Kvrocks, not pipelined")] {
        let (gets, label) = (Workload { depth, ..gets.clone() }, format!("{depth} deep"));
        let sides = [windrow.side(&gets), peer.side(&in_resp(&gets))];
        let [own, peer] = rig.plan.compare(sides.map(|side| side.labelled(&label)))?;
        section.figures.push(own.rate_over(&peer, name));
        section.expect_reads(&peer, setup.dataset.value_bytes() as u64);
        section.show([own, peer]);
    }
    section.judge("3× Kvrocks", section.figures.iter().all(|rate| rate.value >= 3.0));
    Ok(())
}

/// Voids the scenario unless windrow and extstore took their gets from the device.
pub(super) fn expect_reads(
    bench: &Bench<'_>,
    setup: &Setup,
    [own, extstore]: [&Series; 2],
    section: &mut Section,
) {
    let value_bytes = setup.dataset.value_bytes() as u64;
    if bench.rig.kernel_sees_reads() {
        section.expect_reads(own, value_bytes);
    }
    // The page cache reads whole pages.
    section.expect_reads(extstore, value_bytes.max(rustix::param::page_size() as u64));
}
