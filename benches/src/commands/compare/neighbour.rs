//! The tail of a quiet tenant's gets, beside one that asks for all it can get.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::Result;

use super::bench::{Bench, dataset};
use crate::commands::rig::Slot;
use crate::comparison::{Figure, Sample, Section, Side};
use crate::load::{Generator, Named, Until, Workload};
use crate::peers::{Admin, windrow};

const QUIET_PER_SECOND: f64 = 1000.0;
const LIMIT_PER_SECOND: &str = "5000";
const NEIGHBOUR_SET_SHARE: f64 = 0.1;

pub(super) fn run(bench: &Bench<'_>, section: &mut Section) -> Result<()> {
    let mut setup = bench.on_flash(dataset(Named::Flash1k, bench.options.data_size / 8)?);
    let quota = 2 * setup.dataset.stored_bytes();
    setup.device_bytes = setup.device_bytes.max((4 * quota).next_multiple_of(1 << 20));
    let program = &bench.options.windrow;
    let admin = Admin::new(program, bench.rig.folder(0)?)?;
    let server = RefCell::new(program.start_empty(&windrow::Setup {
        place: &bench.rig.place(Slot::First, setup.device_bytes)?,
        memory_mib: setup.memory_mib,
        cores: &bench.rig.cores.server,
        flags: &[&admin.server_flags(), windrow::NO_HOT_CACHE].concat(),
    })?);
    let port = server.borrow().address();
    let tenant = |name: &str| {
        let password = admin.create(name, quota)?;
        let mut generator = bench.generator(&setup).logging_in(name, &password);
        generator.run(port, &bench.fill(&setup))?.check()?;
        anyhow::Ok(RefCell::new(generator))
    };
    let (quiet, limited, unlimited) = (tenant("quiet")?, tenant("limited")?, tenant("unlimited")?);
    admin.manage(&["resize", "limited", "--max-ops-per-second", LIMIT_PER_SECOND])?;

    let for_time =
        |set_share, time| Workload::uniform(setup.all_keys(), set_share, Until::Elapsed(time));
    let rates = RefCell::new(Vec::new());
    let turn = |neighbour: Option<&mut Generator>, time: Duration| {
        let gets = Workload { rate: Some(QUIET_PER_SECOND), ..for_time(0.0, time) };
        let blast = for_time(NEIGHBOUR_SET_SHARE, time).pipelined(32, 16);
        std::thread::scope(|scope| {
            let noise = neighbour.map(|neighbour| scope.spawn(|| neighbour.run(port, &blast)));
            let sample = Sample::take(&mut server.borrow_mut(), &mut quiet.borrow_mut(), &gets)?;
            let report =
                noise.map(|noise| noise.join().expect("a generator does not panic")).transpose()?;
            report.iter().try_for_each(|report| report.check())?;
            // The server's costs are those of both tenants.
            let sample = Sample { cpu_us: None, read_bytes: None, ..sample };
            anyhow::Ok((sample, report.map(|report| report.operations() as f64 / report.seconds)))
        })
    };
    let [alone, beside, exposed] = bench.rig.plan.compare([
        Side::new("alone", |time| Ok(turn(None, time)?.0)),
        Side::new("beside a neighbour with a limit", |time| {
            let (sample, rate) = turn(Some(&mut limited.borrow_mut()), time)?;
            rates.borrow_mut().extend(rate);
            Ok(sample)
        }),
        Side::new("beside one with none", |time| {
            Ok(turn(Some(&mut unlimited.borrow_mut()), time)?.0)
        }),
    ])?;

    section.work = format!(
        "One tenant sends {QUIET_PER_SECOND} gets of 1 KiB a second, with `--hot-cache 0`. Its neighbour sends gets and 10% sets on 32 connections 16 deep, with a limit of {LIMIT_PER_SECOND} a second."
    );
    let ratio = beside.p99_over(&alone, "its p99 alone");
    section.judge("at most 2× its p99 alone", ratio.value <= 2.0);
    let most = rates.into_inner().into_iter().fold(0.0, f64::max);
    section.figures = vec![
        ratio,
        exposed.p99_over(&alone, "with no limit"),
        Figure::new(most, "/s at most for the neighbour"),
    ];
    section.show([alone, beside, exposed]);
    Ok(())
}
