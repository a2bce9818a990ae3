//! What a partition shows of its state, so that `stats` and reclaim's policy need not lock it.
//!
//! The gauges are set whenever the lock is released. Each is right for some moment, but two may be
//! of different moments.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use super::PartitionState;
use crate::format::{SegmentId, Stream};
use crate::state::live_data::Totals;

#[derive(Default)]
pub(crate) struct Gauges {
    items: AtomicU64,
    bytes: AtomicU64,
    squares: AtomicU64,
    reserved_records: AtomicU64,
    reserved_bytes: AtomicU64,
    lasting_reserved_bytes: AtomicU64,
    expired_bytes: AtomicU64,
    due_bytes: AtomicU64,
    uploading_bytes: AtomicU64,
    is_claimed: AtomicBool,
    is_clearing: AtomicBool,
    is_urgent: AtomicBool,
    has_deferred_charges: AtomicBool,
    logs: [LogGauges; 2],
}

#[derive(Default)]
struct LogGauges {
    segments: AtomicU32,
    /// 0 if the log is empty, as segment 0 is in none.
    oldest: AtomicU32,
    oldest_opened_at: AtomicU32,
}

impl Gauges {
    #[inline]
    pub(super) fn set(&self, state: &mut PartitionState) {
        let PartitionState { logs, live_data, pins, pressure, is_claimed, charges, .. } = state;
        let live = live_data.live();
        self.items.store(live.items, Relaxed);
        self.bytes.store(live.bytes, Relaxed);
        self.squares.store(live.squares, Relaxed);
        self.reserved_records.store(live_data.reserved().items, Relaxed);
        self.reserved_bytes.store(live_data.reserved().bytes, Relaxed);
        self.lasting_reserved_bytes.store(live_data.lasting_reserved_bytes(), Relaxed);
        self.expired_bytes.store(live_data.expired().bytes, Relaxed);
        self.due_bytes.store(live_data.due().bytes, Relaxed);
        self.uploading_bytes.store(pins.growth_bytes(), Relaxed);
        self.is_claimed.store(*is_claimed, Relaxed);
        self.is_clearing.store(logs.is_clearing(), Relaxed);
        self.is_urgent.store(pressure.has_refused_key() || logs.overdue().is_some(), Relaxed);
        self.has_deferred_charges.store(!charges.is_empty(), Relaxed);
        for (gauges, stream) in self.logs.iter().zip(Stream::BOTH) {
            let log = logs.log_mut(stream);
            if log.take_change_of_members() {
                let (id, opened_at) = log.oldest().map_or((0, 0), |one| (one.id.0, one.opened_at));
                gauges.segments.store(log.len() as u32, Relaxed);
                gauges.oldest.store(id, Relaxed);
                gauges.oldest_opened_at.store(opened_at, Relaxed);
            }
        }
    }

    /// The live data, without its count of chunks.
    pub fn live(&self) -> Totals {
        let [items, bytes, squares] =
            [&self.items, &self.bytes, &self.squares].map(|gauge| gauge.load(Relaxed));
        Totals { items, bytes, chunks: 0, squares }
    }

    /// The part of the live data that is in the reserved key space.
    pub fn reserved(&self) -> Totals {
        let (items, bytes) =
            (self.reserved_records.load(Relaxed), self.reserved_bytes.load(Relaxed));
        Totals { items, bytes, ..Totals::default() }
    }

    /// The size of those reserved records that never expire.
    pub fn lasting_reserved_bytes(&self) -> u64 {
        self.lasting_reserved_bytes.load(Relaxed)
    }

    /// The items that have expired and are still in the index.
    pub fn expired_bytes(&self) -> u64 {
        self.expired_bytes.load(Relaxed)
    }

    /// The part of the live data that may have expired.
    pub fn due_bytes(&self) -> u64 {
        self.due_bytes.load(Relaxed)
    }

    /// What the uploads in progress will add to a store that does not evict.
    pub fn uploading_bytes(&self) -> u64 {
        self.uploading_bytes.load(Relaxed)
    }

    pub fn is_claimed(&self) -> bool {
        self.is_claimed.load(Relaxed)
    }

    /// Whether a clearing is not yet durable.
    pub fn is_clearing(&self) -> bool {
        self.is_clearing.load(Relaxed)
    }

    /// Whether a segment is overdue, or the index has refused a key.
    pub fn is_urgent(&self) -> bool {
        self.is_urgent.load(Relaxed)
    }

    pub fn has_deferred_charges(&self) -> bool {
        self.has_deferred_charges.load(Relaxed)
    }

    pub fn segments(&self, stream: Stream) -> usize {
        self.logs[stream as usize].segments.load(Relaxed) as usize
    }

    pub fn oldest(&self, stream: Stream) -> Option<SegmentId> {
        Some(SegmentId(self.logs[stream as usize].oldest.load(Relaxed))).filter(|id| id.0 != 0)
    }

    /// When the oldest segment of either log was opened.
    pub fn oldest_opened_at(&self) -> Option<u32> {
        self.logs.iter().map(|log| log.oldest_opened_at.load(Relaxed)).filter(|&at| at != 0).min()
    }
}
