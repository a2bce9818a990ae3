//! `index`: what the index takes for each key, and whether its size or its growth slows requests.

mod upgrade;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, value_parser};

use super::options::Client;
use super::rig::{self, Rig, Slot};
use crate::comparison::{Figure, Findings, Loaded, Sample, Section, Side};
use crate::interrupt;
use crate::load::{Dataset, Generator, Until, Workload};
use crate::peers::Server;
use crate::peers::windrow::{NO_HOT_CACHE, Setup, Windrow};
use crate::progress::Progress;

const KEY_BYTES: usize = 16;
const VALUE_BYTES: usize = 16;
/// An item of those sizes takes 88 bytes of the log. The rest keeps reclaim from starting.
const DEVICE_BYTES_PER_KEY: u64 = 120;
const MEMORY_BYTES_PER_KEY: u64 = 14;
/// No index entry is smaller, so this bounds how many keys some memory can hold.
const ENTRY_BYTES: u64 = 8;
/// What windrow needs however few the keys.
const FIXED_MIB: u64 = 32;
const STATS: u32 = 1000;
/// Time for a cleared index to give its RAM back.
const RELEASE: Duration = Duration::from_secs(2);

#[derive(Debug, clap::Args)]
pub(super) struct Options {
    /// The scenarios to run [default: all]
    #[arg(long, value_enum, value_name = "NAMES", value_delimiter = ',')]
    only: Vec<Scenario>,
    /// The larger count of keys; the smaller is a tenth. This program takes 16 bytes of RAM for each
    #[arg(long, default_value_t = 100_000_000, value_parser = value_parser!(u32).range(10..))]
    keys: u32,
    /// The -m of the server whose index is filled to capacity
    #[arg(long, value_name = "MIB", default_value_t = 128)]
    memory: u32,
    /// Another build of windrow, for the scenario `other`
    #[arg(long, value_name = "PATH")]
    other: Option<PathBuf>,
    #[command(flatten)]
    rig: rig::Options,
    #[command(flatten)]
    client: Client,
    #[command(flatten)]
    windrow: Windrow,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Scenario {
    /// The index's bytes for each key when it is full
    Capacity,
    /// The longest turn of a core's loop, with the larger count of keys
    Growth,
    /// Gets and sets among the larger count of keys, against those among the smaller
    Scale,
    /// The longest wait of a request during an upgrade in place, with the larger count of keys
    Upgrade,
    /// Gets among the larger count of keys after an upgrade, against the build of --other
    Other,
}

pub(super) fn run(options: &Options) -> Result<Findings> {
    let mut all = Scenario::value_variants().to_vec();
    all.retain(|scenario| !matches!(scenario, Scenario::Other) || options.other.is_some());
    options.rig.run(
        if options.only.is_empty() { &all } else { &options.only },
        |scenario, rig, section| {
            let bench = Bench { options, rig };
            match scenario {
                Scenario::Capacity => bench.capacity(section),
                Scenario::Growth => bench.growth(section),
                Scenario::Scale => bench.scale(section),
                Scenario::Upgrade => bench.upgrade(section),
                Scenario::Other => bench.other(section),
            }
        },
    )
}

struct Bench<'a> {
    options: &'a Options,
    rig: &'a Rig<'a>,
}

fn memory_mib(keys: u32) -> u64 {
    FIXED_MIB + ((u64::from(keys) * MEMORY_BYTES_PER_KEY) >> 20)
}

impl Bench<'_> {
    /// On a device with room for `keys`.
    fn start(&self, slot: Slot, keys: u64, memory_mib: u64, flags: &[&str]) -> Result<Server> {
        self.start_build(&self.options.windrow, slot, (keys, memory_mib), flags)
    }

    fn start_build(
        &self,
        build: &Windrow,
        slot: Slot,
        (keys, memory_mib): (u64, u64),
        flags: &[&str],
    ) -> Result<Server> {
        let device_mib = FIXED_MIB + ((keys * DEVICE_BYTES_PER_KEY) >> 20);
        let place = &self.rig.place(slot, device_mib << 20)?;
        build.start_empty(&Setup { place, memory_mib, cores: &self.rig.cores.server, flags })
    }

    fn shape(&self, workload: Workload) -> Workload {
        self.options.client.shape(Workload { threads: self.rig.cores.client.len(), ..workload })
    }

    fn fill(&self, server: &mut Server, keys: u32) -> Result<Generator> {
        self.fill_some(server, keys, keys)
    }

    /// Stores the first `keys` of `all`.
    fn fill_some(&self, server: &mut Server, keys: u32, all: u32) -> Result<Generator> {
        let dataset = Dataset::new(all, KEY_BYTES, VALUE_BYTES)?;
        let mut generator = Generator::new(dataset, self.options.client.seed);
        let progress = Progress::new(&format!("storing {keys} keys"));
        server.run(&mut generator, &self.shape(Workload::fill(0..keys)), &progress)?;
        Ok(generator)
    }

    fn capacity(&self, section: &mut Section) -> Result<()> {
        let memory_mib = u64::from(self.options.memory);
        let mut server =
            self.start(Slot::First, (memory_mib << 20) / ENTRY_BYTES, memory_mib, &[])?;
        let capacity = u32::try_from(server.stats()?.number("index_capacity")?)?;
        section.work =
            format!("Storing {capacity} keys, the `index_capacity` of `-m {memory_mib}`.");
        self.fill(&mut server, capacity)?;
        let stats = server.stats()?;
        let items = stats.number("curr_items")?;
        let index_bytes = stats.number("index_bytes")? as f64 / items as f64;
        section.notes.push(format!("{items} of them were kept."));
        section.judge("10 bytes a key", index_bytes <= 10.0);
        section.figures = vec![
            Figure::new(index_bytes, " bytes a key"),
            Figure::new(server.stop()? as f64 / items as f64, " for the whole process at its peak"),
        ];
        Ok(())
    }

    fn growth(&self, section: &mut Section) -> Result<()> {
        let keys = self.options.keys;
        section.work = format!(
            "The longest turn of a core's loop, by its thread's CPU time: while {keys} keys are \
             stored, then under `stats`, and then after `flush_all`."
        );
        let mut server = self.start(Slot::First, keys.into(), memory_mib(keys), &[])?;
        let mut longest =
            |name, work: &mut dyn FnMut(&mut Server) -> Result<()>| -> Result<Figure> {
                server.expect("stats reset", "RESET")?;
                work(&mut server)?;
                Ok(Figure::new(server.stats()?.number("longest_turn_us")? as f64 / 1e3, name))
            };
        section.figures = vec![
            longest(" ms while storing", &mut |server| self.fill(server, keys).map(drop))?,
            longest(" ms under `stats`", &mut |server| {
                (0..STATS).try_for_each(|_| server.stats().map(drop))
            })?,
            longest(" ms after `flush_all`", &mut |server| {
                let full_bytes = server.stats()?.number("index_bytes")?;
                server.configure("flush_all")?;
                interrupt::sleep(RELEASE)?;
                ensure!(
                    server.stats()?.number("index_bytes")? < full_bytes,
                    "the index kept its RAM"
                );
                Ok(())
            })?,
        ];
        section.judge("2 ms", section.figures.iter().all(|turn| turn.value <= 2.0));
        Ok(())
    }

    fn scale(&self, section: &mut Section) -> Result<()> {
        let (many, few) = (self.options.keys, self.options.keys / 10);
        section.work = format!(
            "Uniform gets of {VALUE_BYTES}-byte values, and then sets of new keys, among {many} keys \
             and among {few}, with `--hot-cache 0`."
        );
        let (plan, turn_sets) = (self.rig.plan, few.div_ceil(10));
        let load = |slot, keys: u32| {
            let all = turn_sets.checked_mul(plan.rounds).and_then(|more| more.checked_add(keys));
            let all = all.context("--keys and --rounds make over 4 billion keys")?;
            let mut server = self.start(slot, all.into(), memory_mib(all), NO_HOT_CACHE)?;
            let generator = self.fill_some(&mut server, keys, all)?;
            let evictions = server.stats()?.number("evictions")?;
            ensure!(evictions == 0, "{evictions} of {keys} keys were evicted");
            Ok((Loaded::new(format!("{keys} keys"), server, generator, None)?, keys))
        };
        let servers = [load(Slot::First, many)?, load(Slot::Second, few)?];
        let gets = plan.compare(servers.each_ref().map(|(server, keys)| {
            let gets = self.shape(Workload::uniform(0..*keys, 0.0, Until::Elapsed(plan.turn)));
            server.side(&gets).labelled("gets")
        }))?;
        let sets = plan.compare(servers.each_ref().map(|&(ref server, mut first)| {
            Side::new(format!("{}, sets", server.name), move |_| {
                let sets = self.shape(Workload::fill(first..first + turn_sets));
                first += turn_sets;
                server.awake(|server, generator| Sample::take(server, generator, &sets))
            })
        }))?;
        section.figures = vec![
            gets[0].rate_over(&gets[1], "the gets with a tenth of the keys"),
            sets[0].rate_over(&sets[1], "the sets"),
        ];
        section.judge("0.85×", section.figures.iter().all(|rate| rate.value >= 0.85));
        section.show(gets.into_iter().chain(sets));
        Ok(())
    }
}
