//! Kvrocks, which keeps Redis's data types in RocksDB.
//!
//! | setting | why |
//! |---|---|
//! | `workers` | A worker waits for each read, so their number is the depth of the device's queue. |
//! | `block_cache_size` | It gets all of windrow's `-m`, and its write buffers come on top. |
//! | `block_size 4096`, `compression no` | A get reads the least that it can, and unpacks nothing. |
//! | `cache_index_and_filter_blocks no` | The indexes stay in RAM, so a get needs one read. |
//! | `disable_wal` | Loading is quicker, and is not measured. |
//!
//! Version 2.14 has no setting for direct reads, so its files are kept out of the page cache.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use super::Server;
use crate::host::Usage;
use crate::interrupt;
use crate::load::Protocol;

const QUIET: Duration = Duration::from_millis(500);
const COMPACTION_TIMEOUT: Duration = Duration::from_secs(600);

/// Returns the server, and the folder that its tables will be in.
pub(crate) fn start(
    program: &Path,
    folder: &Path,
    cores: &[usize],
    memory_mib: u64,
    workers: u32,
) -> Result<(Server, PathBuf)> {
    let mut command = Command::new(program);
    command.arg("--dir").arg(folder).args([
        "--log-dir",
        "stdout",
        "--workers",
        &workers.to_string(),
    ]);
    command.args(["--rocksdb.block_cache_size", &memory_mib.to_string()]);
    command.args(["--rocksdb.block_size", "4096", "--rocksdb.compression", "no"]);
    command.args(["--rocksdb.cache_index_and_filter_blocks", "no"]);
    command.args(["--rocksdb.write_options.disable_wal", "yes"]);
    Ok((Server::start(command, cores, Protocol::Resp)?, folder.join("db")))
}

/// Puts all that was loaded in one level, which is the best case for gets.
pub(crate) fn compact(server: &mut Server) -> Result<()> {
    server.expect("COMPACT", "+OK")?;
    let quiet = interrupt::wait_for(COMPACTION_TIMEOUT, || {
        let before = Usage::of(server.pid())?;
        interrupt::sleep(QUIET)?;
        let busy_seconds = Usage::of(server.pid())?.since(before).cpu_seconds;
        Ok((busy_seconds < QUIET.as_secs_f64() / 20.0).then_some(()))
    })?;
    quiet.with_context(|| format!("Kvrocks did not finish compacting in {COMPACTION_TIMEOUT:?}"))
}
