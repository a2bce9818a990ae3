//! Numbers that are never given out twice: CAS values, generations and the ids of chunks.
//!
//! They start at 1 and are spent sparingly, because some clients hold a CAS in 32 bits.

use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;

use crate::format::membership::DRIVES_MAX;

/// How far ahead of the counter a root's ceiling is set, and so what a crash skips.
pub(crate) const LEASE: u64 = 1 << 22;
/// Ids are cut into regions of this many bits, which one run does not use up.
const REGION_BITS: u32 = 42;

pub(crate) struct Ids(CachePadded<AtomicU64>);

impl Ids {
    /// Goes on from the highest ceiling of the drives that are present. Those that are not may
    /// have given out more, or may yet. So then `side`, the number of the first present drive, picks
    /// a new region: two runs with the same side share a drive, and know of each other.
    pub fn resume(ceiling: u64, side: Option<usize>) -> Self {
        let ceiling = ceiling.clamp(1, 1 << 62);
        let next = side.map_or(ceiling, |side| {
            let region =
                ((ceiling >> REGION_BITS) + 1).next_multiple_of(DRIVES_MAX as u64) + side as u64;
            // The low bits go on counting, as the low half of a chunk's id should not repeat soon.
            (region << REGION_BITS) | (ceiling % (1 << 32))
        });
        Self(AtomicU64::new(next).into())
    }

    pub fn take(&self, count: u64) -> u64 {
        self.0.fetch_add(count, Ordering::Relaxed)
    }
}
