//! `import`: many small records must fit, survive a restart, and stay within `-m`.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::options::{Client, Host, seconds, size};
use super::{Outcome, check_memory, memory_allowed_bytes, mib};
use crate::host::Pinned;
use crate::interrupt;
use crate::load::{Dataset, Generator, Report, Workload};
use crate::peers::Server;
use crate::peers::windrow::{Setup, Windrow};
use crate::progress::Progress;

#[derive(Debug, clap::Args)]
pub(super) struct Options {
    /// How many records to store
    #[arg(long, default_value_t = 10_226_086)]
    records: u32,
    /// The size of a key and its value together
    #[arg(long, value_name = "SIZE", default_value = "137", value_parser = size)]
    record_size: u64,
    /// How much of a record is its key
    #[arg(long, value_name = "BYTES", default_value_t = 16)]
    key_size: usize,
    /// The server's -m
    #[arg(long, value_name = "MIB", default_value_t = 128)]
    memory: u32,
    /// The size of the server's file
    #[arg(long, value_name = "SIZE", default_value = "2200M", value_parser = size)]
    device_size: u64,
    /// End the first server with SIGKILL instead of SIGTERM
    #[arg(long)]
    kill: bool,
    /// The time between the last set and SIGKILL, in which the server must flush
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = seconds)]
    #[arg(requires = "kill")]
    pause: Duration,
    #[command(flatten)]
    client: Client,
    #[command(flatten)]
    host: Host,
    #[command(flatten)]
    windrow: Windrow,
}

#[derive(serde::Serialize)]
pub(super) struct Results {
    records: u64,
    killed: bool,
    memory_limit_bytes: u64,
    store: Phase,
    read_back: Phase,
}

/// The life of one server process.
#[derive(serde::Serialize)]
struct Phase {
    /// After the restart, this is the time that recovery took.
    startup_seconds: f64,
    load: Report,
    curr_items: u64,
    evictions: u64,
    peak_memory_bytes: u64,
}

pub(super) fn run(options: &Options) -> Result<Results> {
    let value_bytes = (options.record_size as usize).checked_sub(options.key_size);
    let value_bytes = value_bytes.context("--key-size is more than --record-size")?;
    let dataset = Dataset::new(options.records, options.key_size, value_bytes)?;
    let mut generator = Generator::new(dataset, options.client.seed);
    let cores = options.host.cores()?;
    let _pinned = Pinned::among(&cores.client)?;
    let (_scratch, place) = options.host.store(options.device_size)?;
    let setup = Setup {
        place: &place,
        memory_mib: options.memory.into(),
        cores: &cores.server,
        flags: &[],
    };

    let mut phase = |label, workload, end: &dyn Fn(Server) -> Result<u64>| -> Result<Phase> {
        let mut server = options.windrow.start(&setup)?;
        let workload = options.client.shape(workload);
        let load = server.run(&mut generator, &workload, &Progress::new(label))?;
        let stats = server.stats()?;
        Ok(Phase {
            startup_seconds: server.startup.as_secs_f64(),
            load,
            curr_items: stats.number("curr_items")?,
            evictions: stats.number("evictions")?,
            peak_memory_bytes: end(server)?,
        })
    };
    let kill = |server: Server| interrupt::sleep(options.pause).and_then(|()| server.kill());
    let first_end: &dyn Fn(_) -> _ = if options.kill { &kill } else { &Server::stop };
    Ok(Results {
        records: options.records.into(),
        killed: options.kill,
        memory_limit_bytes: memory_allowed_bytes(options.memory.into()),
        store: phase("store", Workload::fill(0..options.records), first_end)?,
        read_back: phase("read back", Workload::read_back(0..options.records), &Server::stop)?,
    })
}

impl Results {
    fn check_phase(&self, phase: &Phase) -> Result<()> {
        let Phase { curr_items, evictions, peak_memory_bytes, .. } = *phase;
        phase.load.check_all_hit()?;
        ensure!(evictions == 0, "{evictions} records were evicted");
        ensure!(curr_items == self.records, "curr_items is {curr_items}, not {}", self.records);
        check_memory(peak_memory_bytes, self.memory_limit_bytes)
    }
}

impl Outcome for Results {
    fn check(&self) -> Result<()> {
        self.check_phase(&self.store).context("before the restart")?;
        self.check_phase(&self.read_back).context("after the restart")
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let write_phase = |f: &mut fmt::Formatter<'_>, name: &str, phase: &Phase| {
            writeln!(f, "{name}: {}", phase.load)?;
            writeln!(f, "  curr_items {}, evictions {}", phase.curr_items, phase.evictions)?;
            let (peak, limit) = (mib(phase.peak_memory_bytes), mib(self.memory_limit_bytes));
            writeln!(f, "  peak memory {peak:.1} MiB of {limit:.1} allowed")
        };
        write_phase(f, "store", &self.store)?;
        let end = if self.killed { "SIGKILL" } else { "a clean stop" };
        writeln!(f, "recovery after {end}: {:.2} s", self.read_back.startup_seconds)?;
        write_phase(f, "read back", &self.read_back)
    }
}
