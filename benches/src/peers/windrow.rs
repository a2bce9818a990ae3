//! Starting windrow.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Server;

/// Which windrow to run, and how.
#[derive(Debug, clap::Args)]
pub(crate) struct Windrow {
    /// The server to run [default: the windrow beside this program]
    #[arg(long, value_name = "PATH")]
    windrow: Option<PathBuf>,
    /// More arguments for windrow, as in: -- --backend aio --net epoll
    #[arg(last = true, value_name = "WINDROW_ARGUMENTS")]
    arguments: Vec<OsString>,
}

pub(crate) struct Setup<'a> {
    pub folder: &'a Path,
    pub device_bytes: u64,
    pub memory_mib: u64,
    pub cores: &'a [usize],
    /// What the benchmark's method needs, such as `--hot-cache 0`.
    pub flags: &'a [&'a str],
}

impl Windrow {
    /// Starts on the store in the setup's folder, which is made if absent.
    pub fn start(&self, setup: &Setup<'_>) -> Result<Server> {
        let mut device = setup.folder.join("windrow.store").into_os_string();
        device.push(format!(":{}", setup.device_bytes));
        let mut command = Command::new(self.program()?);
        command.args(["-m", &setup.memory_mib.to_string(), "--device"]).arg(device);
        let cores: Vec<_> = setup.cores.iter().map(usize::to_string).collect();
        command.args(["-t", &cores.len().to_string(), "--cores", &cores.join(",")]);
        command.args(setup.flags).args(&self.arguments);
        Server::start(command, setup.cores)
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
