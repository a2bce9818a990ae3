//! `spdk_nvme_perf`: what SPDK's driver gets from an NVMe/TCP target with nothing above it.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use super::process::Process;
use crate::comparison::{Sample, Side};

/// An NVMe/TCP subsystem, as SPDK's tools name it.
pub(crate) struct Target(String);

/// Random reads, by a thread on each core.
pub(crate) struct Job<'a> {
    pub program: &'a Path,
    /// For what DPDK leaves behind.
    pub folder: &'a Path,
    pub target: &'a Target,
    pub cores: &'a [usize],
    pub read_bytes: u64,
    pub depth: usize,
}

impl Target {
    pub fn parse(device: &str) -> Result<Self> {
        let parse = || {
            let (authority, nqn) = device.strip_prefix("spdk:tcp://")?.split_once('/')?;
            let (host, port) = authority.rsplit_once(':')?;
            let family = if host.contains(':') { "IPv6" } else { "IPv4" };
            let host = host.trim_matches(['[', ']']);
            Some(format!("trtype:TCP adrfam:{family} traddr:{host} trsvcid:{port} subnqn:{nqn}"))
        };
        parse().map(Self).with_context(|| format!("{device:?} is not spdk:tcp://HOST:PORT/NQN"))
    }
}

impl Job<'_> {
    pub fn side(&self) -> Side<'_> {
        let name = format!("spdk_nvme_perf ({} bytes, {} deep)", self.read_bytes, self.depth);
        Side::new(name, |duration| self.run(duration))
    }

    /// It runs for whole seconds.
    fn run(&self, duration: Duration) -> Result<Sample> {
        let seconds = duration.as_secs_f64().round().max(1.0) as u64;
        let cores: Vec<_> = self.cores.iter().map(usize::to_string).collect();
        let mut command = Command::new(self.program);
        command.env("RUNTIME_DIRECTORY", self.folder);
        command.args(["-r", &self.target.0, "-w", "randread", "--no-huge", "-s", "256"]);
        command.args(["-q", &self.depth.to_string(), "-o", &self.read_bytes.to_string()]);
        command.args(["-t", &seconds.to_string(), "-c", &format!("[{}]", cores.join(","))]);
        let output =
            Process::spawn(&mut command, self.cores)?.finish(Duration::from_secs(seconds))?;
        let per_second = total_rate(&output);
        let per_second = per_second.with_context(|| format!("it gave no total:\n{output}"))?;
        Ok(Sample { per_second, read_bytes: Some(self.read_bytes as f64), ..Sample::default() })
    }
}

fn total_rate(output: &str) -> Option<f64> {
    let total = output.lines().find_map(|line| line.strip_prefix("Total")?.split_once(':'))?;
    total.1.split_whitespace().next()?.parse().ok()
}
