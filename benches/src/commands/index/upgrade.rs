//! What an upgrade in place costs: its pause, and keeping the index where it can be handed over.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};

use super::{Bench, memory_mib};
use crate::commands::rig::Slot;
use crate::comparison::{Cost, Figure, Loaded, Sample, Section, Side};
use crate::host::Usage;
use crate::interrupt;
use crate::load::{Generator, Until, Workload};
use crate::peers::Server;
use crate::peers::windrow::NO_HOT_CACHE;

/// Time for the load's clients to connect and reach their rate.
const LEAD: Duration = Duration::from_millis(200);

impl Bench<'_> {
    pub(super) fn upgrade(&self, section: &mut Section) -> Result<()> {
        let (keys, plan) = (self.options.keys, self.rig.plan);
        section.work = format!(
            "The longest wait of any request, with 10% sets among {keys} keys, in a run with an \
             upgrade in place and in one without."
        );
        let mut server = self.start(Slot::First, keys.into(), memory_mib(keys), &[])?;
        let mut generator = self.fill(&mut server, keys)?;
        let load = self.shape(Workload::uniform(0..keys, 0.1, Until::Elapsed(LEAD + plan.turn)));
        let mut waits_ms = [Vec::new(), Vec::new()];
        for _ in 0..plan.rounds {
            for (waits_ms, upgrades) in waits_ms.iter_mut().zip([true, false]) {
                waits_ms.push(longest_wait_ms(&mut server, &mut generator, &load, upgrades)?);
            }
        }
        let [with, without] = waits_ms;
        section.judge("250 ms", with.iter().all(|&wait_ms| wait_ms <= 250.0));
        section.figures = vec![
            Figure::of_rounds(with.into_iter(), " ms with an upgrade"),
            Figure::of_rounds(without.into_iter(), " ms without"),
            Figure::new(huge_percent(&server)?, "% of the index is on huge pages"),
        ];
        Ok(())
    }

    pub(super) fn other(&self, section: &mut Section) -> Result<()> {
        let path = self.options.other.as_deref().context("name another build with --other")?;
        let (keys, plan) = (self.options.keys, self.rig.plan);
        section.work = format!(
            "Uniform gets among {keys} keys with `--hot-cache 0`, after an upgrade in place. Misses \
             use only the index."
        );
        let absent = keys..keys.checked_add(keys / 10).context("--keys is too high")?;
        let load = |name: &str, build, slot| {
            let mut server =
                self.start_build(build, slot, (keys.into(), memory_mib(keys)), NO_HOT_CACHE)?;
            let generator = self.fill_some(&mut server, keys, absent.end)?;
            if matches!(slot, Slot::First) {
                server.upgrade()?;
            }
            Loaded::new(name.to_owned(), server, generator, None)
        };
        let other = self.options.windrow.other(path);
        let servers = [
            load("windrow", &self.options.windrow, Slot::First)?,
            load("the other build", &other, Slot::Second)?,
        ];
        for (keys, name) in [(0..keys, "its hits"), (absent.clone(), "its misses")] {
            let gets = self.shape(Workload::uniform(keys, 0.0, Until::Elapsed(plan.turn)));
            let [own, other] = plan.compare(servers.each_ref().map(|server| {
                let sample = |server: &mut Server, generator: &mut Generator| {
                    let before = Usage::of(server.pid())?;
                    let report = generator.run(server.address(), &gets)?;
                    let usage = Usage::of(server.pid())?.since(before);
                    report.check()?;
                    Ok(Sample::new(report.gets(), Cost { seconds: report.seconds, usage }))
                };
                Side::new(&server.name, move |_| server.awake(sample)).labelled(name)
            }))?;
            section.figures.push(own.rate_over(&other, name));
            section.show([own, other]);
        }
        section.judge("0.95×", section.figures.iter().all(|rate| rate.value >= 0.95));
        Ok(())
    }
}

/// Every request must succeed, with the right value.
fn longest_wait_ms(
    server: &mut Server,
    generator: &mut Generator,
    load: &Workload,
    upgrades: bool,
) -> Result<f64> {
    let (address, is_over) = (server.address(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let clients = scope.spawn(|| {
            let mut longest_us: f64 = 0.0;
            while !is_over.load(Ordering::Relaxed) {
                let report = generator.run(address, load)?;
                report.check_all_hit()?;
                let latencies = report.hit_latency.into_iter().chain(report.write_latency);
                longest_us = latencies.map(|one| one.max_us).fold(longest_us, f64::max);
            }
            Ok(longest_us / 1e3)
        });
        let upgraded =
            interrupt::sleep(LEAD).and_then(|()| if upgrades { server.upgrade() } else { Ok(()) });
        is_over.store(true, Ordering::Relaxed);
        upgraded.and(clients.join().expect("no panic"))
    })
}

fn huge_percent(server: &Server) -> Result<f64> {
    let rollup = std::fs::read_to_string(format!("/proc/{}/smaps_rollup", server.pid()))?;
    let kib = |name| {
        let field = rollup.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB"));
        field
            .and_then(|field| field.trim().parse::<f64>().ok())
            .context("this kernel does not count shared memory")
    };
    Ok(100.0 * kib("ShmemPmdMapped:")? / kib("Pss_Shmem:")?.max(1.0))
}
