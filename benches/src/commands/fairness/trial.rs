//! Servers whose memory is in use already, their turns, and the targets that all scenarios share.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result};

use super::Bench;
use crate::commands::rig::Slot;
use crate::commands::{memory_allowed_bytes, mib};
use crate::comparison::{Figure, Loaded, Sample, Section, Side, median};
use crate::host::peak_memory_bytes;
use crate::load::{Dataset, Generator, Latency, Served, Workload};
use crate::peers::{Server, memcached, windrow};
use crate::progress::Progress;

/// Both servers' default.
const CONNECTIONS_MIN: u32 = 1024;
/// For a fast client, for `stats`, and for memcached's own descriptors.
const SPARE_CONNECTIONS: u32 = 24;
/// memcached has no device, and must evict nothing either.
const MEMCACHED_MIB: u64 = 1024;
/// A crowd's keys are shorter, so they differ from these.
const FILLER_KEY_BYTES: usize = 16;

pub(super) struct Trial<'a> {
    bench: Bench<'a>,
    memory_mib: u64,
    /// windrow, and then any peer.
    servers: Vec<Loaded>,
}

/// What windrow did in all its turns.
pub(super) struct Outcome {
    turns: Vec<Served>,
    /// Nobody was dropped, and the memory stayed within `-m` plus 10%.
    pub is_sound: bool,
}

impl<'a> Trial<'a> {
    /// windrow with `memory_factor` times `--memory`, and memcached.
    pub fn beside_memcached(bench: Bench<'a>, clients: u32, memory_factor: u64) -> Result<Self> {
        let connections = (clients + SPARE_CONNECTIONS).max(CONNECTIONS_MIN);
        let memory_mib = u64::from(bench.options.memory) * memory_factor;
        let mut server = start_windrow(bench, memory_mib, &["-c", &connections.to_string()])?;
        let index_keys = server.stats()?.number("index_capacity")?;
        fill(bench, &mut server, (memory_mib, index_keys), None)?;
        let mut trial = Self::alone(bench, memory_mib, server)?;

        let setup = memcached::Setup {
            program: &bench.options.memcached,
            cores: &bench.rig.cores.server,
            memory_mib: MEMCACHED_MIB,
            items: clients,
        };
        let mut peer = memcached::start_for_crowd(&setup, connections)?;
        let name = format!("memcached {}", peer.stats()?.text("version").unwrap_or("?"));
        trial.servers.push(Loaded::bare(name, peer)?);
        Ok(trial)
    }

    pub fn alone(bench: Bench<'a>, memory_mib: u64, windrow: Server) -> Result<Self> {
        Ok(Self { bench, memory_mib, servers: vec![Loaded::bare("windrow".to_owned(), windrow)?] })
    }

    /// Gives each server its turns, and adds the figures that every scenario has.
    pub fn run(
        self,
        section: &mut Section,
        turn: impl Fn(&mut Server, Duration) -> Result<Served>,
    ) -> Result<Outcome> {
        let turns: Vec<_> = self.servers.iter().map(|_| RefCell::new(Vec::new())).collect();
        let turn = &turn;
        let sides = self.servers.iter().zip(&turns).map(|(loaded, turns)| {
            Side::new(&loaded.name, move |time| {
                let served = loaded
                    .awake(|server, _| turn(server, time).map_err(|error| server.explain(error)))?;
                turns.borrow_mut().push(served);
                Ok(Sample {
                    per_second: served.rounds as f64 / served.seconds,
                    p50_us: served.latency.map(|latency| latency.p50_us),
                    p99_us: served.latency.map(|latency| latency.p99_us),
                    ..Sample::default()
                })
            })
        });
        section.show(self.bench.rig.plan.interleave(sides.collect())?);

        let mut turns: Vec<_> = turns.into_iter().map(RefCell::into_inner).collect();
        let dropped = |turns: &[Served]| turns.iter().map(|turn| turn.dropped).sum::<u64>();
        for (loaded, turns) in self.servers.iter().zip(&turns) {
            let longest_us = turns.iter().filter_map(|turn| turn.latency).map(|all| all.max_us);
            section.notes.push(format!(
                "{} dropped {} clients and missed {} gets. Its longest operation took {:.1} ms.",
                loaded.name,
                dropped(turns),
                turns.iter().map(|turn| turn.misses).sum::<u64>(),
                longest_us.fold(0.0, f64::max) / 1e3
            ));
        }
        let peak_bytes = self.servers[0].awake(|server, _| peak_memory_bytes(server.pid()))?;
        let dropped = dropped(&turns[0]);
        section.figures = vec![
            Figure::new(dropped as f64, " dropped"),
            Figure::new(mib(peak_bytes), &format!(" MiB at `-m {}`", self.memory_mib)),
        ];
        let is_sound = dropped == 0 && peak_bytes <= memory_allowed_bytes(self.memory_mib);
        Ok(Outcome { turns: turns.swap_remove(0), is_sound })
    }
}

impl Outcome {
    /// The median of the turns. With none that has the figure, it is NaN and meets no target.
    pub fn figure(&self, unit: &str, of: impl Fn(&Served, Latency) -> f64) -> Figure {
        let values = self.turns.iter().filter_map(|turn| Some(of(turn, turn.latency?)));
        let range = values.clone().reduce(f64::min).zip(values.clone().reduce(f64::max));
        Figure { range, ..Figure::new(median(values).unwrap_or(f64::NAN), unit) }
    }
}

pub(super) fn start_windrow(bench: Bench<'_>, memory_mib: u64, flags: &[&str]) -> Result<Server> {
    let Bench { options, rig } = bench;
    let place = &rig.place(Slot::First, options.device_size)?;
    options.windrow.start_empty(&windrow::Setup {
        place,
        memory_mib,
        cores: &rig.cores.server,
        flags,
    })
}

/// Fills the hot cache or the index, so that no unused memory hides what connections take.
pub(super) fn fill(
    bench: Bench<'_>,
    server: &mut Server,
    (memory_mib, index_keys): (u64, u64),
    login: Option<(&str, &str)>,
) -> Result<()> {
    let (keys, value_bytes) =
        if bench.options.full_index { (index_keys, 12) } else { (memory_mib * 384, 4096) };
    let keys = u32::try_from(keys).context("that takes over 4 billion keys; lower --memory")?;
    let mut generator = Generator::new(Dataset::new(keys, FILLER_KEY_BYTES, value_bytes)?, 1);
    if let Some((name, password)) = login {
        generator = generator.logging_in(name, password);
    }
    let progress = Progress::new("filling");
    server.run(&mut generator, &Workload::fill(0..keys), &progress)?.check()?;
    if !bench.options.full_index {
        server.run(&mut generator, &Workload::read_back(0..keys), &progress)?.check()?;
    }
    Ok(())
}
