//! What a store tells of its evictions: the ages of the items and, to a listener, their keys.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// An item that reclaim has evicted.
#[derive(Clone, Copy, Debug)]
pub struct EvictedItem<'a> {
    /// Its key, in the default key space.
    pub key: &'a [u8],
    /// The length of its value.
    pub value_bytes: u64,
    /// None if it was never to expire.
    pub seconds_left: Option<u32>,
    /// The time since it was last written, by a client or by reclaim.
    pub age_seconds: u32,
    /// Whether it has been read since then.
    pub was_read: bool,
}

/// Is told of evictions, on the workers' threads, and so must not block. A tenant's evictions are
/// not among them: those raise its floor, and look at no item.
pub trait EvictionListener: Send + Sync {
    /// Whether it wants items now. The index holds no keys, so reclaim must read their records.
    fn is_listening(&self) -> bool;

    /// Takes an item that gets no longer find.
    fn evicted(&self, item: EvictedItem<'_>);
}

/// A histogram of the time from an item's last write, by a client or by reclaim, to its eviction.
#[derive(Clone, Debug, Default)]
pub struct EvictionAges {
    /// Bucket `n` counts the ages of up to 2ⁿ seconds that no earlier bucket does. The last one has
    /// no upper bound.
    pub counts: [u64; Self::BUCKETS],
    /// The sum of the ages.
    pub total_seconds: u64,
    /// The age of the item that was evicted last.
    pub latest_seconds: u32,
}

impl EvictionAges {
    /// The number of buckets.
    pub const BUCKETS: usize = 24;
}

/// [`EvictionAges`] that any thread may add to.
#[derive(Default)]
pub(crate) struct AgeCounters {
    counts: [AtomicU64; EvictionAges::BUCKETS],
    total_seconds: AtomicU64,
    latest_seconds: AtomicU64,
}

impl AgeCounters {
    pub fn add(&self, items: u64, age_seconds: u32) {
        if items > 0 {
            let age_seconds = u64::from(age_seconds);
            let bucket = age_seconds.next_power_of_two().ilog2() as usize;
            self.counts[bucket.min(EvictionAges::BUCKETS - 1)].fetch_add(items, Relaxed);
            self.total_seconds.fetch_add(items * age_seconds, Relaxed);
            self.latest_seconds.store(age_seconds, Relaxed);
        }
    }

    pub fn read(&self) -> EvictionAges {
        EvictionAges {
            counts: self.counts.each_ref().map(|count| count.load(Relaxed)),
            total_seconds: self.total_seconds.load(Relaxed),
            latest_seconds: self.latest_seconds.load(Relaxed) as u32,
        }
    }
}
