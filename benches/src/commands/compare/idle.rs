//! The CPU that a server takes once its load has stopped.

use std::time::Instant;

use anyhow::Result;

use super::bench::Bench;
use super::ram::{PIPELINED, warm};
use crate::commands::rig::Slot;
use crate::comparison::{Figure, Section};
use crate::host::Usage;
use crate::interrupt;
use crate::load::{Until, Workload};

pub(super) fn run(bench: &Bench<'_>, section: &mut Section) -> Result<()> {
    let (setup, gets) = PIPELINED.plan(bench)?;
    let gets = Workload { until: Until::Requests(10_000), ..gets };
    // CPU time comes in ticks of 10 ms, so one long window tells more than several short ones.
    let window = bench.rig.plan.turn * 2;
    section.work =
        format!("CPU time over {window:?} with no requests, just after a burst of gets.");
    for flags in [&[][..], &["--net", "uring", "--backend", "aio"]] {
        let windrow = warm(bench, &setup, bench.windrow(Slot::First, &setup, flags)?)?;
        let share = windrow.awake(|server, generator| {
            generator.run(server.address(), &gets)?.check()?;
            let (before, start) = (Usage::of(server.pid())?, Instant::now());
            interrupt::sleep(window)?;
            Ok(Usage::of(server.pid())?.since(before).cpu_seconds / start.elapsed().as_secs_f64())
        })?;
        let percent = share * 100.0 / bench.rig.cores.server.len() as f64;
        section.figures.push(Figure::new(percent, &format!("% for {}", windrow.name)));
    }
    let met = section.figures.iter().all(|figure| figure.value < 2.0);
    section.judge("under 2% of a core", met);
    Ok(())
}
