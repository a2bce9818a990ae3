//! Uniform gets from the device: windrow, extstore and fio.

use anyhow::Result;

use super::bench::{Bench, Setup, dataset};
use crate::commands::rig::Slot;
use crate::comparison::{Section, Series};
use crate::load::{Named, Workload};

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
            "2.5× extstore, and 0.8× fio",
            over_extstore.value >= 2.5 && over_fio.value >= 0.8,
        );
    } else {
        section
            .judge("2× extstore, or 0.9× fio", over_extstore.value >= 2.0 || over_fio.value >= 0.9);
    }
    section.figures = vec![over_extstore, over_fio];

    expect_reads(bench, &setup, [&own, &extstore], section);
    section.expect_reads(&fio, setup.dataset.value_bytes() as u64);
    section.show([own, extstore, fio]);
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
