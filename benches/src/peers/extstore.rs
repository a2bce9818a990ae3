//! memcached with extstore, tuned to serve gets from flash as fast as it can. These settings are
//! on top of those in `memcached.rs`.
//!
//! | setting | why |
//! |---|---|
//! | `ext_threads` | Each makes one blocking read at a time, so this is the queue depth. More threads overlap more reads but switch more often, and the best count depends on the device, so the caller tries several. A connection's pipeline goes to one thread whole, so more threads than connections gain nothing. |
//! | `ext_item_age=0`, `ext_item_size` | Every value goes to flash at once, not only when RAM runs short. |
//! | `lru mode flat` | Only the cold list is written out, and this puts every item there. |
//! | `ext_recache_rate=0` | Values stay on flash, as windrow's do with `--hot-cache 0`. |
//! | `ext_page_size` | Smaller in a small file. With only a few pages, compaction finds none free, and whole pages are evicted. |
//! | `ext_drop_under=1` | Compaction copies live items while it has any room, as windrow's reclaim does, and does not drop them for being cold. |
//! | `ext_max_sleep` | Short while loading, so that the writer keeps up; long afterwards, so that it leaves the core alone. |

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Server, memcached};
use crate::interrupt;
use crate::load::{Dataset, Generator, Until, Workload};
use crate::progress::Progress;

/// Loading runs at most two such batches ahead of the writer.
const BATCH_BYTES: u64 = 16 << 20;
/// Compaction that has done nothing for this long has nothing to do.
const QUIET: Duration = Duration::from_millis(40);
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);

/// The default, and the largest that is used.
pub(crate) const PAGE_BYTES: u64 = 64 << 20;
const PAGES_WANTED: u64 = 256;

pub(crate) struct Flash<'a> {
    pub file: &'a Path,
    pub bytes: u64,
    pub io_threads: u32,
}

/// Room for `data_bytes` with no compaction, which starts when under a quarter of the file is free.
pub(crate) fn file_bytes(data_bytes: u64) -> u64 {
    (data_bytes * 4 / 3).next_multiple_of(PAGE_BYTES) + 4 * PAGE_BYTES
}

/// Enough RAM for the header that each item leaves there, and for the batches being loaded.
pub(crate) fn memory_mib(dataset: &Dataset) -> u64 {
    let header_bytes = (dataset.key_bytes() as u64 + 72) * 5 / 4;
    128 + ((u64::from(dataset.keys()) * header_bytes) >> 20)
}

pub(crate) fn start(
    setup: &memcached::Setup<'_>,
    flash: &Flash<'_>,
    dataset: &Dataset,
) -> Result<Server> {
    let file = flash.file.to_str().filter(|path| !path.contains([',', ':']));
    let file = file.context("extstore cannot use a path with a comma or colon; change --folder")?;
    let page_mib =
        ((flash.bytes >> 20) / PAGES_WANTED).next_power_of_two().clamp(8, PAGE_BYTES >> 20);
    let options = [
        format!("ext_page_size={page_mib}"),
        format!("ext_path={file}:{}M", flash.bytes >> 20),
        format!("ext_threads={}", flash.io_threads),
        format!("ext_item_size={}", dataset.value_bytes()),
        "ext_item_age=0,ext_recache_rate=0,ext_drop_under=1,ext_max_sleep=1000".to_owned(),
    ];
    let mut server = memcached::start(setup, &[options.join(",")])?;
    // Compaction in 1.6.18 can rescue the older of two copies: memcached's pull request 1047.
    server.may_return_older = true;
    Ok(server)
}

fn batch_sets(generator: &Generator) -> u32 {
    (BATCH_BYTES / generator.dataset().record_bytes()).max(1) as u32
}

/// Stores every key, and returns when all values have left RAM. Sets that outran the writer would
/// evict items while flash was still empty, so they are paced.
pub(crate) fn fill(server: &mut Server, generator: &mut Generator) -> Result<()> {
    let progress = Progress::new("loading extstore");
    let (keys, batch) = (generator.dataset().keys(), batch_sets(generator));
    for first in (0..keys).step_by(batch as usize) {
        let workload = Workload::fill(first..first.saturating_add(batch).min(keys));
        server.run(generator, &workload, &Progress::hidden())?;
        await_written(server, first)?;
        progress.show(f64::from(first) / f64::from(keys));
    }
    await_written(server, keys)?;
    server.configure("extstore max_sleep 1000000")
}

/// Overwrites `sets` random keys of a server that was filled, no faster than its writer and its
/// compaction, so that it evicts nothing for haste and has no backlog afterwards.
pub(crate) fn age(server: &mut Server, generator: &mut Generator, sets: u64) -> Result<()> {
    let progress = Progress::new("ageing extstore");
    server.configure("extstore max_sleep 1000")?;
    let (keys, batch) = (generator.dataset().keys(), batch_sets(generator));
    let allowed_bytes = server.stats()?.number("bytes")? + BATCH_BYTES;
    for done in (0..sets).step_by(batch as usize) {
        let workload = Workload::uniform(0..keys, 1.0, Until::Sets(batch.into()));
        server.run(generator, &workload, &Progress::hidden())?;
        let written = interrupt::wait_for(WRITE_TIMEOUT, || {
            Ok((server.stats()?.number("bytes")? <= allowed_bytes).then_some(()))
        })?;
        written.with_context(|| format!("extstore's writer stalled for {WRITE_TIMEOUT:?}"))?;
        await_compacted(server)?;
        progress.show(done as f64 / sets as f64);
    }
    // Longer sleeps would gather later overwrites into bursts, which lengthen the tail of gets.
    server.configure("extstore max_sleep 10000")
}

/// With no gets, only compaction reads the file.
fn await_compacted(server: &mut Server) -> Result<()> {
    let mut last = None;
    let quiet = interrupt::wait_for(WRITE_TIMEOUT, || {
        interrupt::sleep(QUIET)?;
        let stats = server.stats()?;
        let work =
            Some([stats.number("extstore_bytes_read")?, stats.number("extstore_compact_rescues")?]);
        Ok((std::mem::replace(&mut last, work) == work).then_some(()))
    })?;
    quiet.with_context(|| format!("extstore's compaction did not rest in {WRITE_TIMEOUT:?}"))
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
