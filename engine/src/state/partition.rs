//! A part of a drive's keys, with its own index and its own log.
//!
//! Any core may search the index without a lock. Every change goes through a [`PartitionGuard`],
//! which keeps the index, the log and the counts of live data in step.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};

use super::index_pressure::IndexPressure;
use super::live_data::{Charge, LiveData};
use super::removals::{PendingRemovals, Removal};
use super::tenant::{AccountGuard, Tenants};

use crate::base::failpoint::{Failpoint, is_enabled};
use crate::base::hash::KeyHash;
use crate::base::ids::TenantId;
use crate::format::Address;
use crate::format::record::{Chunks, Kind};
use crate::format::summary::Codec;
use crate::format::superblock::Bounds;
use crate::index::{Index, Pointer, Slot};
use crate::log::allocator::{Purpose, SegmentAllocator};
use crate::log::{Busy, Log, LogSegment, Record};

pub(crate) struct Partition {
    number: usize,
    index: Index,
    allocator: Arc<SegmentAllocator>,
    tenants: Option<Arc<Tenants>>,
    state: CachePadded<Mutex<PartitionState>>,
    /// A copy of the live byte count, which can be read without the lock.
    live_bytes: CachePadded<AtomicU64>,
}

struct PartitionState {
    log: Log,
    live_data: LiveData,
    removals: PendingRemovals,
    pressure: IndexPressure,
    /// Large values that have chunks and no manifest yet, each with the bytes uploaded so far.
    uploads: Vec<(Chunks, u64)>,
    clearings: u64,
    is_claimed: bool,
}

/// An entry of the index that is about to be replaced or removed.
#[derive(Clone, Copy)]
pub(crate) struct OldEntry {
    pub slot: Slot,
    pub address: Address,
    pub charge: Charge,
}

impl Partition {
    /// `number` counts the partitions of all drives.
    pub fn new(
        number: usize,
        index: Index,
        log: Log,
        allocator: Arc<SegmentAllocator>,
        tenants: Option<Arc<Tenants>>,
    ) -> Self {
        let state = Mutex::new(PartitionState {
            log,
            live_data: LiveData::default(),
            removals: PendingRemovals::default(),
            pressure: IndexPressure::default(),
            uploads: Vec::new(),
            clearings: 0,
            is_claimed: false,
        });
        Self {
            number,
            index,
            allocator,
            tenants,
            state: state.into(),
            live_bytes: CachePadded::default(),
        }
    }

    /// Its number among the partitions of all drives.
    pub fn number(&self) -> usize {
        self.number
    }

    /// The index, for searches. Only recovery, which runs alone, changes it without the guard.
    pub fn index(&self) -> &Index {
        &self.index
    }

    pub fn lock(&self) -> PartitionGuard<'_> {
        PartitionGuard { partition: self, state: self.state.lock() }
    }

    /// Locks a tenant's account, if the store has tenants. The partition's lock, if it is needed,
    /// must be taken first.
    pub fn lock_account(&self, id: TenantId) -> Option<AccountGuard<'_>> {
        self.tenants.as_ref()?.lock_account(id)
    }

    /// The live bytes as of the last change, and a few that have expired since.
    pub fn live_bytes(&self) -> u64 {
        self.live_bytes.load(Ordering::Relaxed)
    }

    /// Whether an indexed record has been evicted or cleared by its tenant.
    #[inline]
    pub fn hides(&self, tenant: TenantId, address: Address) -> bool {
        let at = || self.allocator.position_of(address);
        self.tenants.as_ref().is_some_and(|tenants| tenants.hides(tenant, self.number, at()))
    }

    /// Whether every chunk of a large value seems to be in the index.
    pub fn has_chunks(&self, hash: KeyHash, chunks: &Chunks) -> bool {
        chunks.ids().all(|id| !self.index.candidates(hash.of_chunk(id)).is_empty())
    }
}

/// A locked partition.
pub(crate) struct PartitionGuard<'a> {
    partition: &'a Partition,
    state: MutexGuard<'a, PartitionState>,
}

impl PartitionGuard<'_> {
    pub fn log(&self) -> &Log {
        &self.state.log
    }

    /// For log operations that do not affect the index: closing, flushing, retiring, and appending
    /// watermarks.
    pub fn log_mut(&mut self) -> &mut Log {
        &mut self.state.log
    }

    pub fn live_data(&self) -> &LiveData {
        &self.state.live_data
    }

    /// Installs the log and the accounting that recovery rebuilt. Recovery has already filled the
    /// index.
    pub fn resume(
        &mut self,
        segments: VecDeque<LogSegment>,
        bounds: Bounds,
        live_data: LiveData,
        now: u32,
    ) {
        self.state.log.resume(segments, bounds);
        self.state.live_data = live_data;
        self.expire(now);
    }

    /// Stops counting items that have expired by `now` as live.
    pub fn expire(&mut self, now: u32) {
        self.state.live_data.advance(now);
        self.publish();
    }

    /// Appends a record that is not a tombstone, and points the index at it in place of `old`, with
    /// `reads` as its count of reads. `account` is that of the record's tenant, which may give the
    /// record an earlier expiry.
    pub fn put(
        &mut self,
        record: &mut Record<'_>,
        old: Option<OldEntry>,
        reads: u8,
        purpose: Purpose,
        account: Option<AccountGuard<'_>>,
    ) -> Result<Address, Busy> {
        let (Partition { number, index, allocator, .. }, state) =
            (self.partition, &mut *self.state);
        let (hash, account) = match record.header.kind {
            Kind::Chunk => (record.hash.of_chunk(record.header.cas), None),
            _ => (record.hash, account),
        };
        let Some(slot) = old.map(|old| old.slot).or_else(|| index.vacancy(hash)) else {
            state.pressure.set_refused_key(true);
            return Err(Busy);
        };
        if let Some(account) = &account {
            record.header.expiry = account.cap(record.header.expiry);
        }
        let (address, entry) = state.log.append(record, purpose)?;
        let charge = Charge::of(&entry);
        state.live_data.add(charge, allocator.segment_at(address).opened_at());
        if let Some(old) = old {
            state.live_data.remove(old.charge, allocator.segment_at(old.address).opened_at());
        }
        // The index entry is set before any quota eviction, so that no reader sees the key without
        // a value.
        index.set(slot, hash, Pointer::new(address, entry.read_bytes(), reads));
        if let Some(mut account) = account {
            old.inspect(|old| {
                account.remove(*number, allocator.position_of(old.address), old.charge)
            });
            if purpose != Purpose::Reclaim {
                account
                    .make_room_for(charge, record.chunks.map_or(0, |chunks| chunks.value_bytes()));
            }
            account.add(*number, allocator.position_of(address), charge);
        }
        if old.is_none() && index.is_crowded() {
            allocator.want_reclaim();
        }
        self.publish();
        Ok(address)
    }

    /// Makes sure that a key has no value, whether or not it has an entry. Returns whether the
    /// partition must be flushed for the key to stay gone after a crash.
    pub fn delete(&mut self, tombstone: &Record<'_>, old: Option<OldEntry>) -> Result<bool, Busy> {
        let PartitionState { log, removals, .. } = &mut *self.state;
        if old.is_some()
            || (removals.need_tombstone(log) && !is_enabled(Failpoint::MissWritesNoTombstone))
        {
            log.append(tombstone, Purpose::Delete)?;
            removals.note(Removal::Logged, log);
        }
        if let Some(old) = old {
            self.remove(old, Removal::Logged);
        }
        Ok(self.state.removals.need_flush(&self.state.log))
    }

    /// Removes an entry and its accounting, and records what must be durable before its key is sure
    /// not to reappear.
    pub fn remove(&mut self, OldEntry { slot, address, charge }: OldEntry, removal: Removal) {
        let (partition, state) = (self.partition, &mut *self.state);
        partition.index.remove(slot);
        state.live_data.remove(charge, partition.allocator.segment_at(address).opened_at());
        if let Some(mut account) = partition.lock_account(charge.tenant) {
            account.remove(partition.number, partition.allocator.position_of(address), charge);
        }
        state.removals.note(removal, &state.log);
        self.publish();
    }

    /// Evicts every entry that points into a segment whose records cannot be listed. Returns how
    /// many there were.
    pub fn evict_segment(&mut self, codec: &Codec) -> u64 {
        let (state, mut count) = (&mut *self.state, 0);
        let inside = codec.start..codec.start.plus(codec.segment_bytes as usize);
        self.partition.index.remove_if(|_, pointer| {
            let is_inside = inside.contains(&pointer.address);
            if is_inside {
                state.live_data.remove(Charge::guess(pointer), 0);
                count += 1;
            }
            is_inside
        });
        state.removals.note(Removal::Evicted(codec.identity.sequence), &state.log);
        self.publish();
        count
    }

    /// Forgets every key. That is durable once the superblock is.
    pub fn clear(&mut self) {
        let state = &mut *self.state;
        self.partition.index.clear();
        state.live_data = LiveData::default();
        state.log.retire_all();
        state.removals.note_clear(&state.log);
        state.clearings += 1;
        self.publish();
    }

    /// How often the partition has been cleared.
    pub fn clearings(&self) -> u64 {
        self.state.clearings
    }

    /// Keeps reclaim from dropping these chunks, although no manifest names them yet.
    pub fn begin_upload(&mut self, chunks: Chunks) {
        self.state.uploads.push((chunks, 0));
    }

    pub fn note_uploaded(&mut self, chunks: &Chunks, bytes: usize) {
        let own = self.state.uploads.iter_mut().find(|(other, _)| other.ids() == chunks.ids());
        own.into_iter().for_each(|(_, uploaded_bytes)| *uploaded_bytes += bytes as u64);
        self.publish();
    }

    pub fn end_upload(&mut self, chunks: &Chunks) {
        self.state.uploads.retain(|(other, _)| other.ids() != chunks.ids());
        self.publish();
    }

    pub fn uploads(&self) -> impl Iterator<Item = Chunks> {
        self.state.uploads.iter().map(|&(chunks, _)| chunks)
    }

    pub fn uploaded_bytes(&self) -> u64 {
        self.state.uploads.iter().map(|(_, bytes)| bytes).sum()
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
    }

    pub fn pressure(&mut self) -> &mut IndexPressure {
        &mut self.state.pressure
    }

    /// Whether enough has expired that reading the summaries would make room in the index.
    pub fn is_worth_sweeping(&self, now: u32) -> bool {
        let expired_items = self.state.live_data.expired(now).items;
        self.state.pressure.is_worth_sweeping(expired_items, self.partition.index.capacity(), now)
    }

    /// Whether compacting would make room in the index. The chunks of a value that is gone keep
    /// their entries until reclaim reaches them, and recovery would index them again after a sweep.
    pub fn has_dead_chunks(&mut self, now: u32) -> bool {
        let uploading: u64 = self.uploads().map(|one| Chunks::count_for(one.value_bytes())).sum();
        let (index, state) = (&self.partition.index, &mut *self.state);
        let (live, expired) = (state.live_data.live(now), state.live_data.expired(now));
        let needed = live.items + live.chunks + expired.items + uploading;
        let excess = (index.len() as u64).saturating_sub(needed);
        state.pressure.has_dead_chunks(excess, index.capacity(), state.log.segments().len())
    }

    fn publish(&self) {
        let live_bytes = self.state.live_data.live_bytes_upper_bound() + self.uploaded_bytes();
        self.partition.live_bytes.store(live_bytes, Ordering::Relaxed);
    }
}
