//! The memory plan: divides the memory limit. Every part gets its maximum here, before it is used.

use crate::base::config::{Config, ShareCounts};
use crate::base::error::{Error, Result};
use crate::device::io::PoolSizes;
use crate::device::{Access, BUFFER_BYTES_MAX, OpenOptions};
use crate::format::Geometry;
use crate::format::membership::SHARES;
use crate::index::{BUCKET_BYTES, Ghosts, Index, Rebuild};
use crate::state::partition::{Partition, Touches};

const MIB: usize = 1 << 20;
/// A segment's entry in the free list or a log, and its state in the segment allocator.
const BYTES_PER_SEGMENT: usize = 120;
/// A partition's part of a round of the journal, while that is put together.
const ROUND_BYTES_PER_PARTITION: usize = 32 << 10;
/// Touches may take this fraction of the memory.
const MEMORY_PER_TOUCH_BYTE: usize = 256;
/// Each core's queue, its compressor, and its lists of entries while it reclaims or recovers.
const BYTES_PER_QUEUE: usize = 320 << 10;
/// No device holds enough records to fill a larger index.
const DEVICE_BYTES_PER_INDEX_BYTE: u64 = 6;
const INDEX_BYTES_MIN: usize = MIB;
const SPARE_BYTES_MIN: usize = 2 * MIB;
/// The caller has no use for more spare memory than this, so the rest goes to the hot cache.
const SPARE_BYTES_PER_CORE_MAX: usize = 32 * MIB;
/// A larger hot cache could not be filled with live values, unless they compress very well.
const HOT_BYTES_PER_DEVICE_BYTE: f64 = 4.0;

/// The sizes of each core's read pools. All cores share a sixteenth of the memory, so more cores do
/// not shrink the index.
fn pool_sizes(config: &Config) -> PoolSizes {
    let each = config.memory_bytes as usize / 16 / config.cores / config.devices.len();
    let each = each.clamp(MIB, 9 * MIB) / BUFFER_BYTES_MAX * BUFFER_BYTES_MAX;
    let background_bytes = if each >= 3 * MIB { MIB } else { MIB / 2 };
    PoolSizes { reads_bytes: each - background_bytes, background_bytes }
}

/// The size of a drive's write pool. Every partition can hold a batch open, however fragmented the
/// pool is, with room left for reclaim and for writes in flight. With plenty of memory the pool is larger, so that
/// writers can continue during a slow flush.
pub(crate) fn write_pool_bytes(config: &Config, partitions: usize) -> usize {
    let plenty = (config.memory_bytes as usize).saturating_sub(128 * MIB) / 16;
    let more = (plenty / config.devices.len()).min(16 * MIB);
    (partitions + 5 + more / BUFFER_BYTES_MAX) * BUFFER_BYTES_MAX
}

/// Options for opening a device, sized for the largest geometry, as the drive's own is not known
/// yet.
pub(crate) fn open_options(config: &Config, access: Access) -> OpenOptions {
    let dma_bytes = write_pool_bytes(config, Geometry::PARTITIONS_MAX)
        + (config.cores + 1) * pool_sizes(config).total_bytes();
    OpenOptions { access, backend: config.backend, dma_bytes, queues: config.cores }
}

/// The most bytes of huge pages that each PCIe drive takes, or none in a build without SPDK.
pub fn pinned_bytes_per_drive(config: &Config) -> Option<usize> {
    crate::device::pinned_bytes(open_options(config, Access::Write))
}

#[derive(Debug)]
pub(crate) struct MemoryPlan {
    pub core_pools: PoolSizes,
    /// The part of `fixed_bytes` that the back ends and the tenants use for themselves.
    pub overhead_bytes: usize,
    /// Buffers and tables whose size never changes.
    pub fixed_bytes: usize,
    /// By drive: the number of buckets in each partition's index.
    pub index_buckets: Vec<usize>,
    /// By drive: how many touches each partition may remember.
    pub touches_max: Vec<usize>,
    /// What recovery may use besides the index. Nothing else needs this memory until recovery ends.
    pub recovery_bytes: usize,
    /// The RAM that the index and the hot cache share. The cache may take at most `hot_bytes_max`
    /// of it.
    pub shared_bytes: usize,
    pub hot_bytes_max: usize,
    /// The RAM left for the caller.
    pub spare_bytes: usize,
}

impl MemoryPlan {
    pub fn new(
        config: &Config,
        drives: &[Geometry],
        overhead_bytes: usize,
        has_tenants: bool,
    ) -> Result<Self> {
        Self::beside(0, config, drives, overhead_bytes, has_tenants)
    }

    /// The plan for another limit, in a store without tenants that keeps this plan's buffers. Its
    /// index is no larger than a start with that limit would make it.
    pub fn revised(&self, config: &Config, drives: &[Geometry]) -> Result<Self> {
        Self::beside(self.fixed_bytes, config, drives, self.overhead_bytes, false)
    }

    fn beside(
        fixed_bytes_min: usize,
        config: &Config,
        drives: &[Geometry],
        overhead_bytes: usize,
        has_tenants: bool,
    ) -> Result<Self> {
        let core_pools = pool_sizes(config);
        let fixed_of = |drive: &Geometry| {
            write_pool_bytes(config, drive.partitions as usize)
                + drive.partitions as usize * (Partition::MEMORY_BYTES + ROUND_BYTES_PER_PARTITION)
                + drive.segments() * BYTES_PER_SEGMENT
                + config.cores * (core_pools.total_bytes() + BYTES_PER_QUEUE)
        };
        let memory = config.memory_bytes as usize;
        let touches_bytes = memory / MEMORY_PER_TOUCH_BYTE;
        let fixed = overhead_bytes + touches_bytes + drives.iter().map(fixed_of).sum::<usize>();
        let fixed = fixed.max(fixed_bytes_min);
        let touches_of = |drive: &Geometry| {
            touches_bytes / drives.len() / Touches::MEMORY_BYTES / drive.partitions as usize
        };
        let least = fixed + drives.len() * INDEX_BYTES_MIN + SPARE_BYTES_MIN;
        if memory < least {
            return Err(Error::Invalid(format!(
                "the memory limit is too low for these devices and {} cores; raise it by {} MiB or \
                 more, or use fewer cores",
                config.cores,
                (least - memory).div_ceil(MIB) * 9 / 8 + 1
            )));
        }

        // A drive's share of the index is its share of the flash. In a resize the shares add up to
        // more than the whole, because one index is freed as the other fills.
        let flash: f64 = drives.iter().map(|drive| drive.size_bytes as f64).sum();
        let counts = |number: usize| config.resizing.as_ref().map(|all| all[number]);
        let share = |(number, drive): (usize, &Geometry)| {
            let most = |counts: ShareCounts| counts.before.max(counts.after) as f64 / SHARES as f64;
            counts(number).map_or(drive.size_bytes as f64 / flash, most)
                / f64::from(drive.partitions)
        };
        // The memory left over must hold the side notes for rebuilding the largest partition.
        let has_keys = |&(number, _): &_| counts(number).is_none_or(|counts| counts.before > 0);
        let notes = drives.iter().enumerate().filter(has_keys).map(share).fold(0.0, f64::max)
            * Rebuild::size_factor(has_tenants);
        let rest = memory - fixed;
        // Only a cache has ghosts, and it has none until recovery is over. A tool keeps them in the
        // memory that a server needs for connections.
        let has_ghosts = config.evict && !has_tenants && !config.is_tool;
        let ghosts = if has_ghosts { 1.0 / Ghosts::INDEX_BYTES_EACH as f64 } else { 0.0 };
        let serving = (rest - (rest / 9).max(SPARE_BYTES_MIN)) as f64 / (1.0 + ghosts);
        let index = (rest as f64 / (1.0 + notes)).min(serving);
        let buckets_of = |(number, drive): (usize, &Geometry)| {
            let useful =
                drive.size_bytes / DEVICE_BYTES_PER_INDEX_BYTE / u64::from(drive.partitions);
            let bytes = ((index * share((number, drive))) as usize).min(useful as usize);
            (bytes / BUCKET_BYTES).clamp(2, config.index_buckets_max)
        };
        let index_buckets: Vec<_> = drives.iter().enumerate().map(buckets_of).collect();
        let used =
            drives.iter().zip(&index_buckets).map(|(drive, n)| drive.partitions as usize * n);
        let recovery_bytes = rest.saturating_sub(used.sum::<usize>() * BUCKET_BYTES);

        let useful = (flash * HOT_BYTES_PER_DEVICE_BYTE) as u64;
        let hot_bytes_max = config.hot_cache_bytes.unwrap_or(u64::MAX).min(useful) as usize;
        let spare_bytes = (rest / 9)
            .clamp(SPARE_BYTES_MIN, config.cores * SPARE_BYTES_PER_CORE_MAX)
            .max(recovery_bytes.saturating_sub(hot_bytes_max));
        let shared_bytes = rest - spare_bytes;
        let hot_bytes_max = hot_bytes_max.min(shared_bytes);
        Ok(Self {
            core_pools,
            overhead_bytes,
            fixed_bytes: fixed,
            index_buckets,
            touches_max: drives.iter().map(touches_of).collect(),
            recovery_bytes,
            shared_bytes,
            hot_bytes_max,
            spare_bytes,
        })
    }

    /// How many entries the indexes of these drives can hold between them.
    pub fn index_entries_max(&self, drives: &[Geometry]) -> usize {
        let entries = |(drive, &buckets): (&Geometry, _)| {
            drive.partitions as usize * Index::entries_max(buckets)
        };
        drives.iter().zip(&self.index_buckets).map(entries).sum()
    }
}
