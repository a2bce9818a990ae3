//! memcached with extstore, tuned to serve gets from flash as fast as it can on one core.
//!
//! | setting | why |
//! |---|---|
//! | `-t 1` | On one core, more workers only add switches. |
//! | `ext_threads` | Each makes one blocking read at a time, so this is the queue depth. More threads overlap more reads but switch more often, and the best count depends on the device, so the caller tries several. A connection's pipeline goes to one thread whole, so more threads than connections gain nothing. |
//! | `ext_item_age=0`, `ext_item_size` | Every value goes to flash at once, not only when RAM runs short. |
//! | `lru mode flat` | Only the cold list is written out, and this puts every item there. It also spares the shuffling between lists that hits would cause. |
//! | `ext_recache_rate=0` | Values stay on flash, as windrow's do with `--hot-cache 0`. |
//! | `-R` | A whole pipeline is parsed in one turn. |
//! | `hashpower`, `no_lru_crawler`, `slab_automove=0` | No upkeep takes the core during a run. |
//! | `ext_max_sleep` | Short while loading, so that the writer keeps up; long afterwards, so that it leaves the core alone. |

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Server;
use crate::interrupt;
use crate::load::{Dataset, Generator, Workload};
use crate::progress::Progress;

/// Loading runs at most two such batches ahead of the writer.
const BATCH_BYTES: u64 = 16 << 20;
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Setup<'a> {
    pub program: &'a Path,
    pub file: &'a Path,
    pub device_bytes: u64,
    pub memory_mib: u64,
    pub core: usize,
    pub io_threads: u32,
    pub depth: usize,
}

/// Enough RAM for the header that each item leaves there, and for the batches being loaded.
pub(crate) fn memory_mib(dataset: &Dataset) -> u64 {
    let header_bytes = (dataset.key_bytes() as u64 + 72) * 5 / 4;
    128 + ((u64::from(dataset.keys()) * header_bytes) >> 20)
}

pub(crate) fn start(setup: &Setup<'_>, dataset: &Dataset) -> Result<Server> {
    let file = setup.file.to_str().filter(|path| !path.contains([',', ':']));
    let file = file.context("extstore cannot use a path with a comma or colon; change --folder")?;
    let options = [
        format!("ext_path={file}:{}M", setup.device_bytes >> 20),
        format!("ext_threads={}", setup.io_threads),
        format!("ext_item_size={}", dataset.value_bytes()),
        format!("hashpower={}", (dataset.keys().ilog2() + 1).max(16)),
        "ext_item_age=0,ext_recache_rate=0,ext_max_sleep=1000".to_owned(),
        "no_lru_crawler,slab_automove=0".to_owned(),
    ];
    let mut command = Command::new(setup.program);
    command.args(["-t", "1", "-m", &setup.memory_mib.to_string(), "-o", &options.join(",")]);
    command.args(["-R", &(2 * setup.depth).max(20).to_string()]);
    if rustix::process::geteuid().is_root() {
        command.args(["-u", "root"]);
    }
    let mut server = Server::start(command, &[setup.core])?;
    server.configure("lru mode flat")?;
    Ok(server)
}

/// Stores every key, and returns when all values have left RAM. Sets that outran the writer would
/// evict items while flash was still empty, so they are paced.
pub(crate) fn fill(
    server: &mut Server,
    generator: &mut Generator,
    progress: &Progress,
) -> Result<()> {
    let keys = generator.dataset().keys();
    let batch = (BATCH_BYTES / generator.dataset().record_bytes()).max(1) as u32;
    for first in (0..keys).step_by(batch as usize) {
        let workload = Workload::fill(first..first.saturating_add(batch).min(keys));
        server.run(generator, &workload, &Progress::hidden())?;
        await_written(server, first)?;
        progress.show(f64::from(first) / f64::from(keys));
    }
    await_written(server, keys)?;
    server.configure("extstore max_sleep 1000000")
}

fn await_written(server: &mut Server, items: u32) -> Result<()> {
    let written = interrupt::wait_for(WRITE_TIMEOUT, || {
        let stats = server.stats()?;
        let lost = stats.number("evictions")? + stats.number("extstore_objects_evicted")?;
        ensure!(lost == 0, "extstore evicted {lost} items while loading; raise --memory");
        Ok((stats.number("extstore_objects_written")? >= u64::from(items)).then_some(()))
    })?;
    written.with_context(|| format!("extstore did not write {items} items in {WRITE_TIMEOUT:?}"))
}
