//! Redis or Valkey. It takes no snapshots and never rewrites its log, so that no fork takes its core.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::Server;
use crate::load::Protocol;

/// If it `is_durable`, it flushes its log before each reply. Otherwise it keeps none.
pub(crate) fn start(
    program: &Path,
    folder: &Path,
    cores: &[usize],
    is_durable: bool,
) -> Result<Server> {
    let mut command = Command::new(program);
    command.args(["--appendonly", if is_durable { "yes" } else { "no" }]);
    command.args(["--appendfsync", "always", "--save", ""]);
    command.args(["--auto-aof-rewrite-percentage", "0", "--dir"]).arg(folder);
    command.args(["--io-threads", &cores.len().to_string(), "--io-threads-do-reads", "yes"]);
    Server::start(command, cores, Protocol::Resp)
}
