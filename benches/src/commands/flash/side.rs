//! One turn of one side of the comparison.

use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::Signal;
use tempfile::NamedTempFile;

use super::results::Sample;
use crate::host::Usage;
use crate::interrupt;
use crate::load::{Generator, Until, Workload};
use crate::peers::{Evictor, Server, fio};
use crate::progress::Progress;

/// Time for a server that was just loaded to write out what it still holds.
const SETTLE: Duration = Duration::from_millis(300);

/// Something that reads the device from the server's core, and leaves both alone between turns.
pub(super) trait Side {
    fn name(&self) -> String;

    fn measure(&mut self, duration: Duration) -> Result<Sample>;
}

/// A loaded server. It is held by SIGSTOP between its turns, so that its polling and its upkeep
/// cost the other sides nothing.
pub(super) struct ServerSide {
    name: String,
    server: Server,
    generator: Generator,
    workload: Workload,
    /// The server's file, if it reads that through the page cache.
    buffered: Option<NamedTempFile>,
}

impl ServerSide {
    pub fn new(
        name: String,
        mut server: Server,
        generator: Generator,
        workload: Workload,
        buffered: Option<NamedTempFile>,
    ) -> Result<Self> {
        interrupt::sleep(SETTLE)?;
        server.signal(Signal::STOP)?;
        // The kernel would otherwise write the file back during another side's turn.
        buffered.iter().try_for_each(|file| file.as_file().sync_data())?;
        Ok(Self { name, server, generator, workload, buffered })
    }
}

impl Side for ServerSide {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn measure(&mut self, duration: Duration) -> Result<Sample> {
        let workload = Workload { until: Until::Elapsed(duration), ..self.workload.clone() };
        let _evictor =
            self.buffered.as_ref().map(|file| Evictor::start(file.path())).transpose()?;
        self.server.signal(Signal::CONT)?;
        let (server_pid, client_pid) = (self.server.pid(), std::process::id());
        let (server_before, client_before) = (Usage::of(server_pid)?, Usage::of(client_pid)?);
        let report = self.server.run(&mut self.generator, &workload, &Progress::hidden())?;
        let server = Usage::of(server_pid)?.since(server_before);
        let client = Usage::of(client_pid)?.since(client_before);
        self.server.signal(Signal::STOP)?;

        report.check()?;
        let latency = report.hit_latency.context("every get missed")?;
        let hits = report.hits as f64;
        Ok(Sample {
            hits_per_second: hits / report.seconds,
            p50_us: latency.p50_us,
            p99_us: latency.p99_us,
            cpu_us_per_hit: server.cpu_seconds * 1e6 / hits,
            device_bytes_per_hit: server.read_bytes as f64 / hits,
            miss_share: report.misses as f64 / report.gets() as f64,
            client_cpu_share: client.cpu_seconds / report.seconds,
        })
    }
}

impl Side for fio::Job<'_> {
    fn name(&self) -> String {
        format!("fio ({}, {} bytes, {} deep)", self.engine, self.read_bytes, self.depth)
    }

    fn measure(&mut self, duration: Duration) -> Result<Sample> {
        let fio::Outcome { reads, seconds, p50_us, p99_us, usage } = self.run(duration)?;
        Ok(Sample {
            hits_per_second: reads / seconds,
            p50_us,
            p99_us,
            cpu_us_per_hit: usage.cpu_seconds * 1e6 / reads,
            device_bytes_per_hit: usage.read_bytes as f64 / reads,
            miss_share: 0.0,
            client_cpu_share: 0.0,
        })
    }
}
