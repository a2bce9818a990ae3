//! Options that several subcommands share.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::host::allowed_cores;
use crate::load::Workload;
use crate::peers::Place;

pub(super) fn size(text: &str) -> Result<u64> {
    Ok(windrow_engine::parse_size(text)?)
}

pub(super) fn seconds(text: &str) -> Result<Duration> {
    let duration = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(!duration.is_zero(), "the time must be above 0");
    Ok(duration)
}

fn core_range(text: &str) -> Result<RangeInclusive<usize>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first.parse().ok().zip(last.parse().ok()).map(|(first, last)| first..=last);
    range.filter(|range| !range.is_empty()).context("write cores as in 0,2-5")
}

#[derive(Debug, clap::Args)]
pub(super) struct Client {
    /// Connections to the server [default: the workload's]
    #[arg(long)]
    connections: Option<NonZeroUsize>,
    /// Requests in flight on each connection [default: the workload's]
    #[arg(long)]
    depth: Option<NonZeroUsize>,
    /// Fail if one request takes longer than this
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    timeout: Duration,
    /// Fixes the sequence of requests
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
}

impl Client {
    /// For a workload with no connections and depth of its own: 32 connections 16 deep.
    pub fn shape(&self, workload: Workload) -> Workload {
        self.adjust(workload.pipelined(32, 16))
    }

    pub fn adjust(&self, workload: Workload) -> Workload {
        Workload {
            connections: self.connections.map_or(workload.connections, NonZeroUsize::get),
            depth: self.depth.map_or(workload.depth, NonZeroUsize::get),
            timeout: self.timeout,
            ..workload
        }
    }
}

/// Where a benchmark that starts its own servers runs.
#[derive(Debug, clap::Args)]
pub(super) struct Host {
    /// Where to put temporary files: a folder on the device to measure
    #[arg(long, default_value = "/var/tmp")]
    folder: PathBuf,
    /// The server's cores, as in 0,2-5 [default: the last that is allowed]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = core_range)]
    server_cores: Vec<RangeInclusive<usize>>,
    /// The client's cores [default: the first other that is allowed]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = core_range)]
    client_cores: Vec<RangeInclusive<usize>>,
}

#[derive(Debug)]
pub(super) struct Cores {
    pub server: Vec<usize>,
    pub client: Vec<usize>,
    /// All that the process could use when it started.
    allowed: Vec<usize>,
}

impl Cores {
    /// `count` cores for a server: its own first, and the client's only if no other is left.
    pub fn for_server(&self, count: usize) -> Result<Vec<usize>> {
        let mut cores = self.allowed.clone();
        ensure!(count <= cores.len(), "{count} cores are needed, and only {cores:?} are allowed");
        cores.sort_by_key(|core| (!self.server.contains(core), self.client.contains(core)));
        cores.truncate(count);
        Ok(cores)
    }
}

impl Host {
    /// The two overlap only if so asked, or if there is no other core. Call this before pinning.
    pub fn cores(&self) -> Result<Cores> {
        let allowed = allowed_cores()?;
        let expand = |ranges: &[RangeInclusive<usize>]| {
            for core in ranges.iter().cloned().flatten() {
                ensure!(
                    allowed.contains(&core),
                    "core {core} is not among those allowed: {allowed:?}"
                );
            }
            let named = |core: &usize| ranges.iter().any(|range| range.contains(core));
            Ok(allowed.iter().copied().filter(named).collect::<Vec<_>>())
        };
        let (mut server, mut client) = (expand(&self.server_cores)?, expand(&self.client_cores)?);
        if server.is_empty() {
            server
                .push(*allowed.iter().rfind(|core| !client.contains(core)).unwrap_or(&allowed[0]));
        }
        if client.is_empty() {
            client.push(*allowed.iter().find(|core| !server.contains(core)).unwrap_or(&allowed[0]));
        }
        Ok(Cores { server, client, allowed })
    }

    /// A file for windrow's store, in a folder that is removed when dropped.
    pub fn store(&self, bytes: u64) -> Result<(TempDir, Place)> {
        let scratch = self.scratch()?;
        check_room(scratch.path(), bytes)?;
        let place = Place::file(scratch.path().join("windrow.store"), bytes);
        Ok((scratch, place))
    }

    /// A folder that is removed when dropped.
    pub fn scratch(&self) -> Result<TempDir> {
        let scratch = tempfile::Builder::new().prefix("windrow-bench-").tempdir_in(&self.folder);
        scratch
            .with_context(|| format!("cannot write in {}; change --folder", self.folder.display()))
    }
}

pub(super) fn check_room(folder: &Path, bytes: u64) -> Result<()> {
    let space = rustix::fs::statvfs(folder)?;
    let (needed_mib, free_mib) = (bytes >> 20, (space.f_bavail * space.f_frsize) >> 20);
    ensure!(
        needed_mib <= free_mib,
        "{} has {free_mib} MiB free, and this run needs {needed_mib}; change --folder",
        folder.display()
    );
    Ok(())
}
