//! Numbers that are never given out twice: CAS values, generations and the ids of chunks.

use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;

use crate::clock::Now;

/// How far ahead of the counter a root's ceiling is set. A restart skips to the ceiling, so this
/// is no power of two: the low half of a chunk's id should not repeat soon.
const LEASE: u64 = 3_000_000_019;

pub(crate) struct Ids(CachePadded<AtomicU64>);

impl Ids {
    /// Starting from the time keeps the ids of a store that was formatted anew apart too. A drive
    /// that is missing may have had a later ceiling than those that are present.
    pub fn resume(ceiling: u64, drive_missing: bool, now: Now) -> Self {
        let ceiling = ceiling.saturating_add(if drive_missing { LEASE } else { 0 });
        Self(AtomicU64::new(ceiling.max(now.wall_ms.saturating_mul(1000)).clamp(1, 1 << 62)).into())
    }

    pub fn take(&self, count: u64) -> u64 {
        self.0.fetch_add(count, Ordering::Relaxed)
    }

    /// The ceiling for a root that is written now.
    pub fn lease(&self) -> u64 {
        self.take(0) + LEASE
    }
}
