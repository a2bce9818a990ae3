//! Redis, flushing its log before each reply. It takes no snapshots and never rewrites the log, so
//! that no fork takes its core.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::Server;
use crate::load::Protocol;

pub(crate) fn start(program: &Path, folder: &Path, cores: &[usize]) -> Result<Server> {
    let mut command = Command::new(program);
    command.args(["--appendonly", "yes", "--appendfsync", "always", "--save", ""]);
    command.args(["--auto-aof-rewrite-percentage", "0", "--dir"]).arg(folder);
    command.args(["--io-threads", &cores.len().to_string(), "--io-threads-do-reads", "yes"]);
    Server::start(command, cores, Protocol::Resp)
}
