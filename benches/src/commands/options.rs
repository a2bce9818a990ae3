//! Options that several subcommands share.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::host::allowed_cores;
use crate::load::Workload;

pub(super) fn size(text: &str) -> Result<u64> {
    Ok(windrow_engine::parse_size(text)?)
}

pub(super) fn seconds(text: &str) -> Result<Duration> {
    let duration = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(!duration.is_zero(), "the time must be above 0");
    Ok(duration)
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
    /// The server's core [default: the last that is allowed]
    #[arg(long, value_name = "CORE")]
    server_core: Option<usize>,
    /// The client's core [default: the first other that is allowed]
    #[arg(long, value_name = "CORE")]
    client_core: Option<usize>,
}

#[derive(Clone, Copy, Debug, serde::Serialize)]
pub(super) struct Cores {
    pub server: usize,
    pub client: usize,
}

impl Cores {
    /// `count` cores for a server: its own first, and the client's only if no other is left.
    /// Call this before the thread is pinned.
    pub fn for_server(self, count: usize) -> Result<Vec<usize>> {
        let mut cores = allowed_cores()?;
        ensure!(count <= cores.len(), "{count} cores are needed, and only {cores:?} are allowed");
        cores.sort_by_key(|&core| (core != self.server, core == self.client));
        cores.truncate(count);
        Ok(cores)
    }
}

impl Host {
    /// The two are the same only if so asked, or if there is no other.
    pub fn cores(&self) -> Result<Cores> {
        let allowed = allowed_cores()?;
        for core in [self.server_core, self.client_core].into_iter().flatten() {
            ensure!(allowed.contains(&core), "core {core} is not among those allowed: {allowed:?}");
        }
        let last = allowed.iter().copied().rfind(|&core| Some(core) != self.client_core);
        let server = self.server_core.or(last).unwrap_or(allowed[0]);
        let first = allowed.iter().copied().find(|&core| core != server);
        Ok(Cores { server, client: self.client_core.or(first).unwrap_or(server) })
    }

    /// A folder that is removed when dropped, with room for `bytes`.
    pub fn scratch(&self, bytes: u64) -> Result<TempDir> {
        let name = self.folder.display();
        let scratch = tempfile::Builder::new().prefix("windrow-bench-").tempdir_in(&self.folder);
        let scratch =
            scratch.with_context(|| format!("cannot write in {name}; change --folder"))?;
        let space = rustix::fs::statvfs(scratch.path())?;
        let (needed_mib, free_mib) = (bytes >> 20, (space.f_bavail * space.f_frsize) >> 20);
        ensure!(
            needed_mib <= free_mib,
            "{name} has {free_mib} MiB free, and this run needs {needed_mib}; change --folder"
        );
        Ok(scratch)
    }
}
