//! Latency against throughput: open loops at rising shares of each server's own top rate.

use anyhow::Result;

use super::bench::{Bench, Setup, dataset};
use super::flash::expect_reads;
use super::ram::{PIPELINED, Shape, warm};
use crate::commands::rig::Slot;
use crate::comparison::{Curve, Figure, Loaded, Section, Series};
use crate::load::{Named, Workload};

const SHARES: [f64; 6] = [0.1, 0.25, 0.5, 0.7, 0.85, 0.95];

pub(super) fn flash(bench: &Bench<'_>, section: &mut Section) -> Result<()> {
    let setup = bench.on_flash(dataset(Named::Flash1k, bench.options.data_size)?);
    let gets = bench.adjust(bench.workload(Named::Flash1k, &setup));
    let servers = [bench.windrow_on_flash(&setup)?, bench.extstore(&setup, &gets, section)?];
    let tops = sweep(bench, &setup, &gets, &servers, section)?;
    expect_reads(bench, &setup, tops.each_ref(), section);
    Ok(())
}

pub(super) fn ram(bench: &Bench<'_>, section: &mut Section) -> Result<()> {
    let (setup, gets) = Shape { value_bytes: 1024, ..PIPELINED }.plan(bench)?;
    let windrow = warm(bench, &setup, bench.windrow(Slot::First, &setup, &[])?)?;
    let memcached = warm(bench, &setup, bench.memcached(&setup)?)?;
    sweep(bench, &setup, &gets, &[windrow, memcached], section).map(drop)
}

/// Returns the servers' runs at their top rates.
fn sweep(
    bench: &Bench<'_>,
    setup: &Setup,
    gets: &Workload,
    servers: &[Loaded; 2],
    section: &mut Section,
) -> Result<[Series; 2]> {
    let plan = bench.rig.plan.brief();
    section.work = format!(
        "Uniform gets of {}, in open loops. Each point is the median of {} turns of {:?}.",
        setup.describe(gets),
        plan.rounds,
        plan.turn
    );
    let tops = plan.compare(servers.each_ref().map(|server| server.side(gets)))?;
    let mut curves =
        tops.each_ref().map(|top| Curve { name: top.name.clone(), points: Vec::new() });
    for share in SHARES {
        let sides = [0, 1].map(|index| {
            let rate = Some(share * tops[index].median.per_second);
            servers[index].side(&Workload { rate, ..gets.clone() })
        });
        for (curve, series) in curves.iter_mut().zip(plan.compare(sides)?) {
            curve.points.push(series.median);
        }
    }
    let top =
        |top: &Series| Figure::new(top.median.per_second, &format!("/s at most for {}", top.name));
    section.figures = tops.iter().map(top).collect();
    section.curves = curves.into();
    Ok(tops)
}
