//! A part of a drive's keys, with its own index and its own logs.
//!
//! Any core may search the index without a lock. Every change goes through a [`PartitionGuard`],
//! which keeps the index, the logs and the counts of live data in step.

mod changing;
mod commit;
mod entries;
mod gauges;
mod hiding;
mod pins;
mod touches;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use changing::ChangingKeys;
pub(crate) use commit::Captured;
use crossbeam_utils::CachePadded;
pub(crate) use entries::{OldEntry, Removal};
pub(crate) use gauges::Gauges;
use parking_lot::{Mutex, MutexGuard};
use pins::Pins;
pub(crate) use pins::{Pin, Use};
pub(crate) use touches::Touches;

use super::index_pressure::IndexPressure;
use super::live_data::LiveData;
use super::tenant::{AccountGuard, DeferredCharges, Tenants};
use crate::base::clock::Expiry;
use crate::base::hash::KeyHash;
use crate::base::ids::TenantId;
use crate::format::manifest::Chunks;
use crate::format::note::Note;
use crate::format::summary::{Codec, Entry};
use crate::format::{RecordId, SegmentId, Sequence, Stream};
use crate::index::Index;
use crate::log::allocator::SegmentAllocator;
use crate::log::id_lease::IdBlock;
use crate::log::{Log, LogSegment, Logs};

pub(crate) struct Partition {
    index: Index,
    allocator: Arc<SegmentAllocator>,
    tenants: Option<Arc<Tenants>>,
    /// The packed position in the new log before which items are hidden, or 0.
    hidden_before: AtomicU64,
    state: CachePadded<Mutex<PartitionState>>,
    gauges: CachePadded<Gauges>,
}

struct PartitionState {
    logs: Logs,
    live_data: LiveData,
    ids: IdBlock,
    charges: DeferredCharges,
    touches: Touches,
    touches_max: usize,
    changing: ChangingKeys,
    /// How many keys have been deleted or found expired, and of how many that is durable.
    removals: u64,
    durable_removals: u64,
    pressure: IndexPressure,
    pins: Pins,
    is_claimed: bool,
}

/// What recovery has made of a partition, besides filling its index.
pub(crate) struct Recovered {
    /// By log: its segments and its next sequence.
    pub logs: [(BTreeMap<Sequence, LogSegment>, Sequence); 2],
    pub floor: Sequence,
    pub overdue: VecDeque<SegmentId>,
    pub live_data: LiveData,
    pub touches: Touches,
    /// The tombstones of the keys that were dropped because they were changing.
    pub owed: Vec<Note>,
}

impl Partition {
    /// The RAM that it takes, apart from its index, its touches and its list of segments: the
    /// changing keys, two logs' pending summary entries, and the live-data accounting.
    pub const MEMORY_BYTES: usize = ChangingKeys::MEMORY_BYTES + (80 << 10);

    pub fn new(
        index: Index,
        logs: Logs,
        allocator: Arc<SegmentAllocator>,
        tenants: Option<Arc<Tenants>>,
        touches_max: usize,
    ) -> Self {
        let state = Mutex::new(PartitionState {
            logs,
            live_data: LiveData::default(),
            ids: IdBlock::default(),
            charges: DeferredCharges::default(),
            touches: Touches::default(),
            touches_max,
            changing: ChangingKeys::new(Vec::new()),
            removals: 0,
            durable_removals: 0,
            pressure: IndexPressure::default(),
            pins: Pins::default(),
            is_claimed: false,
        });
        let (hidden_before, gauges) = Default::default();
        Self { index, allocator, tenants, hidden_before, state: state.into(), gauges }
    }

    /// The index, for searches. Only recovery, which runs alone, changes it without the guard.
    pub fn index(&self) -> &Index {
        &self.index
    }

    pub fn allocator(&self) -> &SegmentAllocator {
        &self.allocator
    }

    pub fn gauges(&self) -> &Gauges {
        &self.gauges
    }

    /// Brings the tenants' accounts up to date, unless that would mean waiting.
    pub fn try_apply_charges(&self) {
        if let Some(state) =
            self.gauges.has_deferred_charges().then(|| self.state.try_lock()).flatten()
        {
            PartitionGuard { partition: self, state }.apply_charges();
        }
    }

    #[inline]
    pub fn lock(&self) -> PartitionGuard<'_> {
        PartitionGuard { partition: self, state: self.state.lock() }
    }

    /// Locks a tenant's account, if the store has tenants. The partition's lock, if it is needed,
    /// must be taken first.
    pub fn lock_account(&self, id: TenantId) -> Option<AccountGuard<'_>> {
        self.tenants.as_ref()?.lock_account(id)
    }

    /// Whether an item of this size, with any chunks, may have an expiry other than its record's.
    #[inline]
    pub fn may_be_touched(&self, record: RecordId, size_bytes: u32) -> bool {
        size_bytes as usize >= Touches::RECORD_BYTES_MIN
            && self.allocator.segment_at(record.address).may_be_touched(record)
    }

    /// The expiry of an item in a segment's summary, after any touch.
    pub fn expiry_of(&self, codec: &Codec, entry: &Entry) -> Expiry {
        let record = codec.record_id(entry);
        let touch = || self.lock().state.touches.get(record);
        self.may_be_touched(record, entry.size_bytes)
            .then(touch)
            .flatten()
            .unwrap_or(entry.expiry())
    }

    /// Whether a tenant has evicted or cleared its item with this serial number.
    #[inline]
    pub fn hides(&self, tenant: TenantId, serial: u64) -> bool {
        self.tenants.as_ref().is_some_and(|tenants| tenants.hides(tenant, serial))
    }

    /// Whether every chunk of a large value seems to be in the index.
    pub fn has_chunks(&self, hash: KeyHash, chunks: &Chunks) -> bool {
        chunks.ids().all(|id| self.index.search(hash.of_chunk(id), |_, _| Some(())).is_some())
    }
}

/// A locked partition.
pub(crate) struct PartitionGuard<'a> {
    partition: &'a Partition,
    state: MutexGuard<'a, PartitionState>,
}

impl Drop for PartitionGuard<'_> {
    fn drop(&mut self) {
        let Partition { gauges, allocator, .. } = self.partition;
        let was_urgent = gauges.is_urgent();
        gauges.set(&mut self.state);
        // Reclaim may have answered an earlier request before it could see why.
        if gauges.is_urgent() && !was_urgent {
            allocator.want_reclaim();
        }
    }
}

impl PartitionGuard<'_> {
    pub fn logs(&self) -> &Logs {
        &self.state.logs
    }

    pub fn log(&self, stream: Stream) -> &Log {
        self.state.logs.log(stream)
    }

    /// For what does not affect the index: closing batches, sealing, and retiring.
    pub fn logs_mut(&mut self) -> &mut Logs {
        &mut self.state.logs
    }

    pub fn live_data(&self) -> &LiveData {
        &self.state.live_data
    }

    pub fn resume(&mut self, recovered: Recovered, now: u32) {
        let Recovered { logs, floor, overdue, live_data, touches, owed } = recovered;
        let state = &mut *self.state;
        state.logs.resume(logs, floor, overdue);
        touches.addresses().for_each(|at| self.partition.allocator.segment_at(at).note_touch(at));
        (state.live_data, state.touches, state.changing.owed) = (live_data, touches, owed);
        self.begin_second(now);
    }

    /// Remembers no more touches than take `bytes` of a checkpoint.
    pub fn limit_touches(&mut self, bytes: usize) {
        self.state.touches_max = self.state.touches_max.min(bytes / Touches::JOURNAL_BYTES);
    }

    /// Stops counting items that have expired by `now` as live.
    pub fn begin_second(&mut self, now: u32) {
        self.state.live_data.advance(now);
        self.state.ids.begin_second();
        self.state.pressure.forget_request();
        self.apply_charges();
    }

    pub fn ids(&mut self) -> &mut IdBlock {
        &mut self.state.ids
    }

    /// Brings the tenants' accounts up to date with the partition.
    pub fn apply_charges(&mut self) {
        self.partition.tenants.iter().for_each(|tenants| self.state.charges.apply(tenants));
    }

    /// Gives back some of the RAM of an index that was cleared.
    pub fn release_some_index(&mut self) {
        self.partition.index.release_some();
    }

    /// Forgets every key. That is durable after the next round that commits the partition.
    pub fn clear(&mut self) {
        let state = &mut *self.state;
        self.partition.index.clear();
        state.live_data.clear();
        state.touches = Touches::default();
        state.logs.clear();
        self.partition.allocator.count_clearing();
    }

    pub fn pins(&self) -> &Pins {
        &self.state.pins
    }

    /// Returns the number by which to unpin it.
    pub fn pin(&mut self, pin: Pin) -> usize {
        self.state.pins.add(pin)
    }

    pub fn unpin(&mut self, number: usize) -> Use {
        self.state.pins.remove(number)
    }

    /// Claims the partition, so that only the caller moves its records. Returns false if it is
    /// already claimed.
    pub fn try_claim(&mut self) -> bool {
        !std::mem::replace(&mut self.state.is_claimed, true)
    }

    pub fn is_claimed(&self) -> bool {
        self.state.is_claimed
    }

    pub fn release_claim(&mut self) {
        self.state.is_claimed = false;
        self.state.pressure.set_refused_key(false);
        self.state.pressure.forget_request();
    }

    pub fn pressure(&mut self) -> &mut IndexPressure {
        &mut self.state.pressure
    }

    /// Whether the index takes so many more entries, and still has its reserve.
    pub fn index_can_grow_by(&self, entries: u64) -> bool {
        self.partition.index.unreserved_room() as u64 >= entries
    }

    /// Whether enough has expired that reading the summaries would make room in the index.
    pub fn is_worth_sweeping(&self, now: u32) -> bool {
        let expired_items = self.state.live_data.expired().items;
        self.state.pressure.is_worth_sweeping(expired_items, self.partition.index.capacity(), now)
    }

    /// Whether compacting would make room in the index. The chunks of a value that is gone keep
    /// their entries until reclaim reaches them, and recovery would index them again after a sweep.
    pub fn has_dead_chunks(&mut self) -> bool {
        let (index, state) = (&self.partition.index, &mut *self.state);
        let (live, expired) = (state.live_data.live(), state.live_data.expired());
        let needed = live.items + live.chunks + expired.items + state.pins.uploading_chunks();
        let excess = (index.len() as u64).saturating_sub(needed);
        let segments = Stream::BOTH.map(|stream| state.logs.log(stream).len());
        state.pressure.has_dead_chunks(excess, index.capacity(), segments.iter().sum())
    }
}
