//! Starting windrow.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::process::Process;
use super::{Place, Server};
use crate::load::Protocol;

pub(crate) const NO_HOT_CACHE: &[&str] = &["--hot-cache", "0"];

/// Which windrow to run, and how.
#[derive(Debug, clap::Args)]
pub(crate) struct Windrow {
    /// The server to run [default: the windrow beside this program]
    #[arg(long, value_name = "PATH")]
    windrow: Option<PathBuf>,
    /// More arguments for windrow, as in: -- --backend aio --net uring
    #[arg(last = true, value_name = "WINDROW_ARGUMENTS")]
    arguments: Vec<OsString>,
}

pub(crate) struct Setup<'a> {
    pub place: &'a Place,
    pub memory_mib: u64,
    pub cores: &'a [usize],
    /// What the benchmark's method needs, such as `--hot-cache 0`. It overrides the arguments.
    pub flags: &'a [&'a str],
}

impl Windrow {
    /// Erases a device, and starts on it. A scratch file is new already.
    pub fn start_empty(&self, setup: &Setup<'_>) -> Result<Server> {
        if setup.place.is_device {
            let mut command = Command::new(self.program()?);
            command.args(["format", "--force", "--device"]).arg(setup.place.spec());
            Process::spawn(&mut command, setup.cores)?.finish(Duration::ZERO)?;
        }
        self.start(setup)
    }

    /// Starts on the store in the setup's place, which is made if absent.
    pub fn start(&self, setup: &Setup<'_>) -> Result<Server> {
        let [address] = Server::free_addresses()?;
        self.start_at(address, setup)
    }

    pub fn start_at(&self, address: SocketAddr, setup: &Setup<'_>) -> Result<Server> {
        let mut command = Command::new(self.program()?);
        command.args(["-m", &setup.memory_mib.to_string(), "--device"]).arg(setup.place.spec());
        let cores: Vec<_> = setup.cores.iter().map(usize::to_string).collect();
        command.args(["-t", &cores.len().to_string(), "--cores", &cores.join(",")]);
        command.args(&self.arguments).args(setup.flags);
        Server::start_at(address, command, setup.cores, Protocol::Memcached)
    }

    /// Runs `windrow tenant`, and returns the API's answer.
    pub(super) fn manage(&self, arguments: &[&str]) -> Result<serde_json::Value> {
        let output =
            Command::new(self.program()?).args(["tenant", "--json"]).args(arguments).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    fn program(&self) -> Result<PathBuf> {
        if let Some(path) = &self.windrow {
            return Ok(path.clone());
        }
        let own = std::env::current_exe().context("cannot find this program; give --windrow")?;
        let path = own.with_file_name("windrow");
        ensure!(
            path.is_file(),
            "there is no {}; run `cargo build --release`, or give --windrow",
            path.display()
        );
        Ok(path)
    }
}
