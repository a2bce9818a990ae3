//! Numbers that are never given out twice: CAS values, generations and the ids of chunks.

use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;

use crate::clock::Now;
use crate::format::membership::DRIVES_MAX;

/// How far ahead of the counter a root's ceiling is set. A restart skips to the ceiling, so this
/// is no power of two: the low half of a chunk's id should not repeat soon.
const LEASE: u64 = 3_000_000_019;

pub(crate) struct Ids {
    next: CachePadded<AtomicU64>,
    /// The number of the first drive that is present. Two runs that share no drive share no
    /// ceiling either, and this keeps their CAS values apart.
    side: u64,
}

impl Ids {
    /// Starting from the time keeps the ids of a store that was formatted anew apart too, at a
    /// scale that leaves CAS values exact as floating-point numbers. A drive that is missing may
    /// have had a later ceiling than those that are present.
    pub fn resume(ceiling: u64, drive_missing: bool, side: usize, now: Now) -> Self {
        let ceiling = ceiling.saturating_add(if drive_missing { LEASE } else { 0 });
        let next = ceiling.max(now.wall_ms.saturating_mul(125)).clamp(1, 1 << 59);
        Self { next: AtomicU64::new(next).into(), side: side as u64 }
    }

    pub fn cas(&self, id: u64) -> u64 {
        id * DRIVES_MAX as u64 + self.side
    }

    pub fn take(&self, count: u64) -> u64 {
        self.next.fetch_add(count, Ordering::Relaxed)
    }

    /// The ceiling for a root that is written now.
    pub fn lease(&self) -> u64 {
        self.take(0) + LEASE
    }
}
