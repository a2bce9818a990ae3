//! Work that RAM can serve: against memcached, and one network path against the other.

use anyhow::Result;

use super::bench::{Bench, Setup, dataset};
use crate::commands::rig::Slot;
use crate::comparison::{Loaded, Section, Series, Side};
use crate::load::{Dataset, Named, Protocol, Until, Workload};
use crate::peers::memcaslap;
use crate::peers::windrow::NO_HOT_CACHE;

/// Rates this close are a tie.
const TIE: f64 = 0.95;
/// A cache that resists scans keeps only what is read again.
const WARM_UP_PASSES: u64 = 3;

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub value_bytes: usize,
    pub connections: usize,
    pub depth: usize,
    pub multiget: usize,
}

pub(super) const PIPELINED: Shape =
    Shape { value_bytes: 100, connections: 32, depth: 16, multiget: 1 };
pub(super) const PLAIN: Shape = Shape { connections: 128, depth: 1, ..PIPELINED };

impl Shape {
    pub fn plan(self, bench: &Bench<'_>) -> Result<(Setup, Workload)> {
        let few = dataset(Named::Flash1k, bench.options.data_size / 8)?;
        let setup = bench.in_ram(Dataset::new(few.keys(), few.key_bytes(), self.value_bytes)?);
        let gets = bench.workload(Named::Flash1k, &setup).pipelined(self.connections, self.depth);
        Ok((setup, bench.adjust(Workload { multiget: self.multiget, ..gets })))
    }
}

/// Stores every key, and reads each until it is in RAM.
pub(super) fn warm(bench: &Bench<'_>, setup: &Setup, server: Loaded) -> Result<Loaded> {
    server.prepare("loading", &bench.fill(setup))?;
    let until = Until::Requests(WARM_UP_PASSES * u64::from(setup.dataset.keys()));
    server.prepare("warming", &Workload { until, ..Workload::read_back(setup.all_keys()) })?;
    Ok(server)
}

fn show(section: &mut Section, setup: &Setup, sides: Vec<Series>) {
    for Series { name, median, .. } in &sides {
        if median.read_bytes > Some(setup.dataset.value_bytes() as f64 / 20.0) {
            section.notes.push(format!("{name} read the device for some gets."));
        }
    }
    section.show(sides);
}

pub(super) fn gets(bench: &Bench<'_>, shape: Shape, section: &mut Section) -> Result<()> {
    let (setup, gets) = shape.plan(bench)?;
    section.work =
        format!("Uniform gets, {} to a request, of {}.", gets.multiget, setup.describe(&gets));
    let windrow = warm(bench, &setup, bench.windrow(Slot::First, &setup, &[])?)?;
    let memcached = warm(bench, &setup, bench.memcached(&setup)?)?;
    let valkey = if gets.multiget == 1 { bench.valkey(&setup, false)? } else { None };
    let mut sides = vec![windrow.side(&gets), memcached.side(&gets)];
    if let Some(valkey) = &valkey {
        valkey.prepare("loading", &Workload { protocol: Protocol::Resp, ..bench.fill(&setup) })?;
        sides.push(valkey.side(&Workload { protocol: Protocol::Resp, ..gets.clone() }));
    }
    let series = bench.rig.plan.interleave(sides)?;
    let (own, peer) = (&series[0], &series[1]);
    let rate = own.rate_over(peer, "memcached");
    match gets.multiget {
        1 => section.judge("2× memcached", rate.value >= 2.0),
        _ => section.judge("1.8× memcached", rate.value >= 1.8),
    }
    section.figures = vec![rate, own.cpu_over(peer, "its CPU")];
    section.figures.extend(series.get(2).map(|valkey| own.rate_over(valkey, "Valkey")));
    show(section, &setup, series);
    Ok(())
}

pub(super) fn net(bench: &Bench<'_>, shape: Shape, section: &mut Section) -> Result<()> {
    let (setup, gets) = shape.plan(bench)?;
    section.work = format!("Uniform gets of {}, on each network path.", setup.describe(&gets));
    let start = |slot, net| warm(bench, &setup, bench.windrow(slot, &setup, &["--net", net])?);
    let (uring, epoll) = (start(Slot::First, "uring")?, start(Slot::Second, "epoll")?);
    let [uring, epoll] = bench.rig.plan.compare([uring.side(&gets), epoll.side(&gets)])?;
    section.figures =
        vec![uring.rate_over(&epoll, "epoll with io_uring"), uring.cpu_over(&epoll, "its CPU")];
    show(section, &setup, vec![uring, epoll]);
    Ok(())
}

pub(super) fn memaslap(bench: &Bench<'_>, section: &mut Section) -> Result<()> {
    let setup = bench.in_ram(dataset(Named::Memaslap, bench.options.data_size)?);
    section.work = format!(
        "memcaslap's defaults (64-byte keys, 1 KiB values, 10% sets) on {} connections, with `-m {}`.",
        memcaslap::CLIENTS,
        setup.memory_mib
    );
    let servers = [
        bench.windrow(Slot::First, &setup, &[])?,
        bench.windrow(Slot::Second, &setup, NO_HOT_CACHE)?,
        bench.memcached(&setup)?,
    ];
    let (program, cores) = (&bench.options.memcaslap, &bench.rig.cores.client);
    let [cached, uncached, peer] = servers.each_ref().map(|loaded| {
        Side::new(&loaded.name, move |duration| {
            loaded.awake(|server, _| memcaslap::run(program, cores, server, duration))
        })
    });
    let [cached, uncached, peer] =
        bench.rig.plan.compare([cached, uncached.labelled("`--hot-cache 0`"), peer])?;

    let (rate, cpu) = (cached.rate_over(&peer, "memcached"), cached.cpu_over(&peer, "its CPU"));
    let uncached_rate = uncached.rate_over(&peer, "with `--hot-cache 0`");
    let tie = rate.value >= TIE && cpu.value <= 0.9;
    section.judge(
        "1.1× memcached, or a tie on 0.9× its CPU; 0.9× with `--hot-cache 0`",
        (rate.value >= 1.1 || tie) && uncached_rate.value >= 0.9,
    );
    section.figures = vec![rate, cpu, uncached_rate];
    section.show([cached, uncached, peer]);
    Ok(())
}
