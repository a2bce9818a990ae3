//! What a store has done, and what it holds.

use std::sync::atomic::{AtomicU64, Ordering};

use super::evictions::EvictionAges;

/// A store's figures. Counts run from when it was opened.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// The first device's back end: `spdk`, `uring` or `aio`.
    pub backend: &'static str,
    /// Items that have not expired.
    pub items: u64,
    /// The log space that those items take, including keys and headers.
    pub live_bytes: u64,
    /// The size of the devices.
    pub device_bytes: u64,
    /// The space for records: `device_bytes` less reclaim's reserve and each log's open segment.
    pub log_bytes: u64,
    /// The live bytes from which a cache evicts.
    pub evicting_bytes: u64,
    /// The total size of the free segments.
    pub free_bytes: u64,
    /// Segments that are free.
    pub free_segments: u64,
    /// Segments that are not free.
    pub used_segments: u64,
    /// How long ago the oldest segment of any log was opened. No record is older.
    pub oldest_seconds: u64,
    /// How many items the index has room for.
    pub index_capacity: u64,
    /// The RAM that the index has taken so far.
    pub index_bytes: u64,
    /// The RAM that the hot cache has.
    pub hot_cache_bytes: u64,
    /// The RAM that is set aside for I/O buffers and tables of a fixed size.
    pub buffer_bytes: u64,
    /// Devices that are in use.
    pub devices: u64,
    /// Devices of the store that were not there when it was opened.
    pub missing_devices: u64,
    /// Devices that have failed and are no longer used.
    pub failed_devices: u64,
    /// Devices that are reconnecting.
    pub disconnected_devices: u64,
    /// Items stored.
    pub stores: u64,
    /// The bytes of their keys and values.
    pub stored_bytes: u64,
    /// Items dropped for room before they expired.
    pub evictions: u64,
    /// The evictions that made room in the index.
    pub index_evictions: u64,
    /// The evictions that made room in a tenant's quota.
    pub quota_evictions: u64,
    /// How old the evicted items were.
    pub eviction_ages: EvictionAges,
    /// Expired items dropped by reclaim.
    pub expirations: u64,
    /// Records that reclaim copied to the head of a log.
    pub copies: u64,
    /// Segments reclaimed.
    pub reclaimed_segments: u64,
    /// Records and summaries that failed their checksum, or were given up as unreadable.
    pub damaged: u64,
    /// Reads that ended with an error. Each try counts.
    pub read_errors: u64,
    /// Records that were found in the hot cache.
    pub hot_cache_hits: u64,
    /// Reads that shared another's transfer from the device.
    pub joined_reads: u64,
    /// Values that the write budget rejected.
    pub unadmitted: u64,
    /// Reads of the devices.
    pub reads: u64,
    /// Bytes read from the devices.
    pub read_bytes: u64,
    /// Writes to the devices.
    pub writes: u64,
    /// Bytes written to the devices.
    pub written_bytes: u64,
    /// Flushes of the devices.
    pub flushes: u64,
    /// Bytes discarded (TRIM) on the devices.
    pub discarded_bytes: u64,
}

/// A count that one core raises and any may read.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Adds to the count. Only one thread may call this, so it needs no locked instruction.
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Ordering::Relaxed);
    }

    /// The count so far.
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// A histogram of times that one core adds to, and any may read.
#[derive(Debug, Default)]
pub struct Latencies {
    counts: [Counter; Self::BUCKETS],
    total_us: Counter,
}

impl Latencies {
    /// The number of buckets. Each bucket's upper bound is twice the previous one's, and the last
    /// bucket has none.
    pub const BUCKETS: usize = 21;
    const FIRST_END_US: u64 = 8;

    /// Records one latency. Only one thread may call this.
    pub fn record(&self, latency_us: u64) {
        let bucket = latency_us.div_ceil(Self::FIRST_END_US).next_power_of_two().ilog2() as usize;
        self.counts[bucket.min(Self::BUCKETS - 1)].add(1);
        self.total_us.add(latency_us);
    }

    /// Merges histograms. Returns the total time, and each bucket's upper bound and count. The last
    /// bucket has no upper bound.
    pub fn sum<'a>(
        all: impl Iterator<Item = &'a Self> + Clone,
    ) -> (u64, [(Option<u64>, u64); Self::BUCKETS]) {
        let bucket = |number: usize| {
            let end_us = (number + 1 < Self::BUCKETS).then_some(Self::FIRST_END_US << number);
            (end_us, all.clone().map(|one| one.counts[number].get()).sum())
        };
        (all.clone().map(|one| one.total_us.get()).sum(), std::array::from_fn(bucket))
    }
}

/// One core's share of the counts in [`Stats`].
#[derive(Debug, Default)]
pub(crate) struct Counters {
    pub stores: Counter,
    pub stored_bytes: Counter,
    pub evictions: Counter,
    pub index_evictions: Counter,
    pub read_latency: Latencies,
    pub flush_latency: Latencies,
    pub expirations: Counter,
    pub copies: Counter,
    pub reclaimed_segments: Counter,
    pub damaged: Counter,
    pub read_errors: Counter,
    pub hot_cache_hits: Counter,
    pub joined_reads: Counter,
    pub unadmitted: Counter,
    pub reads: Counter,
    pub read_bytes: Counter,
    pub writes: Counter,
    pub written_bytes: Counter,
    pub flushes: Counter,
    pub discarded_bytes: Counter,
}

impl Counters {
    pub fn add_to(&self, stats: &mut Stats) {
        stats.stores += self.stores.get();
        stats.stored_bytes += self.stored_bytes.get();
        stats.evictions += self.evictions.get() + self.index_evictions.get();
        stats.index_evictions += self.index_evictions.get();
        stats.expirations += self.expirations.get();
        stats.copies += self.copies.get();
        stats.reclaimed_segments += self.reclaimed_segments.get();
        stats.damaged += self.damaged.get();
        stats.read_errors += self.read_errors.get();
        stats.hot_cache_hits += self.hot_cache_hits.get();
        stats.joined_reads += self.joined_reads.get();
        stats.unadmitted += self.unadmitted.get();
        stats.reads += self.reads.get();
        stats.read_bytes += self.read_bytes.get();
        stats.writes += self.writes.get();
        stats.written_bytes += self.written_bytes.get();
        stats.flushes += self.flushes.get();
        stats.discarded_bytes += self.discarded_bytes.get();
    }
}
