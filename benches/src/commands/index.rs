//! `index`: what the index takes for each key, and whether its size or its growth slows requests.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::value_parser;

use super::options::Client;
use super::rig::{self, Rig, Slot};
use crate::comparison::{Figure, Findings, Loaded, Section};
use crate::control::Control;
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
const PROBE_INTERVAL: Duration = Duration::from_micros(500);
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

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
    /// The longest that a request waits while the index grows to the larger count of keys
    Growth,
    /// Gets among the larger count of keys, against gets among the smaller
    Scale,
}

pub(super) fn run(options: &Options) -> Result<Findings> {
    options.rig.run(&options.only, |scenario, rig, section| {
        let bench = Bench { options, rig };
        match scenario {
            Scenario::Capacity => bench.capacity(section),
            Scenario::Growth => bench.growth(section),
            Scenario::Scale => bench.scale(section),
        }
    })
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
        let device_mib = FIXED_MIB + ((keys * DEVICE_BYTES_PER_KEY) >> 20);
        let place = &self.rig.place(slot, device_mib << 20)?;
        self.options.windrow.start_empty(&Setup {
            place,
            memory_mib,
            cores: &self.rig.cores.server,
            flags,
        })
    }

    fn shape(&self, workload: Workload) -> Workload {
        self.options.client.shape(Workload { threads: self.rig.cores.client.len(), ..workload })
    }

    fn fill(&self, server: &mut Server, keys: u32) -> Result<Generator> {
        let dataset = Dataset::new(keys, KEY_BYTES, VALUE_BYTES)?;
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
            "The longest wait of a get of an absent key, which needs no read, on a connection of \
             its own while {keys} keys are stored. The control is the same probe while a tenth \
             of them are overwritten, which needs no growth."
        );
        let mut server = self.start(Slot::First, keys.into(), memory_mib(keys), &[])?;
        let (address, bytes_before) = (server.address(), server.stats()?.number("index_bytes")?);
        let mut probed_fill =
            |keys| longest_wait_ms(address, || self.fill(&mut server, keys).map(drop));
        let (growing_ms, control_ms) = (probed_fill(keys)?, probed_fill(keys / 10)?);
        let bytes_after = server.stats()?.number("index_bytes")?;
        ensure!(bytes_after > bytes_before, "the index did not grow; raise --keys");
        section.notes.push(format!("The index grew from {bytes_before} to {bytes_after} bytes."));
        section.judge("10 ms", growing_ms <= 10.0);
        section.figures =
            vec![Figure::new(growing_ms, " ms"), Figure::new(control_ms, " ms in the control")];
        Ok(())
    }

    fn scale(&self, section: &mut Section) -> Result<()> {
        let (many, few) = (self.options.keys, self.options.keys / 10);
        section.work = format!(
            "Uniform gets of {VALUE_BYTES}-byte values among {many} keys and among {few}, with \
             `--hot-cache 0`."
        );
        let load = |slot, keys: u32| {
            let mut server = self.start(slot, keys.into(), memory_mib(keys), NO_HOT_CACHE)?;
            let generator = self.fill(&mut server, keys)?;
            let evictions = server.stats()?.number("evictions")?;
            ensure!(evictions == 0, "{evictions} of {keys} keys were evicted");
            let gets =
                self.shape(Workload::uniform(0..keys, 0.0, Until::Elapsed(self.rig.plan.turn)));
            Ok((Loaded::new(format!("{keys} keys"), server, generator, None)?, gets))
        };
        let servers = [load(Slot::First, many)?, load(Slot::Second, few)?];
        let [large, small] =
            self.rig.plan.compare(servers.each_ref().map(|(server, gets)| server.side(gets)))?;
        let rate = large.rate_over(&small, "the rate with a tenth of the keys");
        section.judge("0.85×", rate.value >= 0.85);
        section.figures = vec![rate, large.cpu_over(&small, "its CPU")];
        section.show([large, small]);
        Ok(())
    }
}

/// Probes a server from another thread for as long as `work` takes.
fn longest_wait_ms(server: SocketAddr, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let mut control = Control::connect(server, PROBE_TIMEOUT)?;
    let done = AtomicBool::new(false);
    let probe = || {
        let mut longest = Duration::ZERO;
        // The keys differ, so that every partition is asked.
        for number in 0u64.. {
            let (command, start) = (format!("get absent-{number}"), Instant::now());
            let reply = control.command(&command)?;
            longest = longest.max(start.elapsed());
            ensure!(reply == "END", "the server answered `{command}` with {reply:?}");
            if done.load(Ordering::Relaxed) {
                break;
            }
            std::thread::sleep(PROBE_INTERVAL);
        }
        Ok(longest.as_secs_f64() * 1e3)
    };
    std::thread::scope(|scope| {
        let probe = scope.spawn(probe);
        let outcome = work();
        done.store(true, Ordering::Relaxed);
        outcome.and(probe.join().expect("the probe does not panic"))
    })
}
