//! memcached, with a worker for each of the server's cores.
//!
//! | setting | why |
//! |---|---|
//! | `-t` | More workers than cores only add switches. |
//! | `-R` | A whole pipeline is parsed in one turn. |
//! | `hashpower`, `no_lru_crawler`, `slab_automove=0` | No upkeep takes the core during a run. |
//! | `lru mode flat` | Hits cause no shuffling between lists. |

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::Server;
use crate::load::Protocol;

pub(crate) struct Setup<'a> {
    pub program: &'a Path,
    pub cores: &'a [usize],
    pub memory_mib: u64,
    /// How many items it is to hold.
    pub items: u32,
}

/// `options` are more for `-o`.
pub(crate) fn start(setup: &Setup<'_>, options: &[String]) -> Result<Server> {
    let hash_power = (setup.items.max(1).ilog2() + 1).max(16);
    let mut command = command(setup);
    command.args(["-R", "1000", "-o", &format!("hashpower={hash_power}")]);
    command.args(["-o", "no_lru_crawler,slab_automove=0"]);
    command.args(options.iter().flat_map(|option| ["-o", option]));
    let mut server = Server::start(command, setup.cores, Protocol::Memcached)?;
    server.configure("lru mode flat")?;
    Ok(server)
}

/// Without the settings above, for a comparison of what is kept. They favour speed over hits.
pub(crate) fn start_untuned(setup: &Setup<'_>) -> Result<Server> {
    Server::start(command(setup), setup.cores, Protocol::Memcached)
}

/// Likewise untuned, with room for `connections`.
pub(crate) fn start_for_crowd(setup: &Setup<'_>, connections: u32) -> Result<Server> {
    let mut command = command(setup);
    command.args(["-c", &connections.to_string()]);
    Server::start(command, setup.cores, Protocol::Memcached)
}

fn command(setup: &Setup<'_>) -> Command {
    let mut command = Command::new(setup.program);
    command.args(["-t", &setup.cores.len().to_string(), "-m", &setup.memory_mib.to_string()]);
    if rustix::process::geteuid().is_root() {
        command.args(["-u", "root"]);
    }
    command
}
