//! One device and the partitions on it, as all cores share them.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use super::fullness::Fullness;
use super::live_data::Totals;
use super::partition::Partition;
use super::service::Service;
use super::tenant::Tenants;

use crate::base::clock::{Clock, Expiry};
use crate::base::doorbell::Doorbell;
use crate::base::hash::KeyHash;
use crate::base::ids::{Ids, TenantId};
use crate::base::limits::TENANTS_MAX;
use crate::device::{Device, Pool};
use crate::format::block::Layout;
use crate::format::journal::JournalRoot;
use crate::format::superblock::Superblock;
use crate::format::{Geometry, Salt, SegmentId};
use crate::index::Index;
use crate::log::Logs;
use crate::log::allocator::SegmentAllocator;
use crate::log::group_commit::GroupCommit;
use crate::log::id_lease::IdLease;
use crate::log::keyring::Keyring;
use crate::log::write_budget::WriteBudget;
use crate::log::write_queue::WriteQueue;

pub(crate) struct Drive {
    partitions: Box<[Partition]>,
    allocator: Arc<SegmentAllocator>,
    writes: Arc<WriteQueue>,
    group_commit: Arc<GroupCommit>,
    ids: Arc<IdLease>,
    fullness: Fullness,
    service: CachePadded<Service>,
    /// Until when no other host can have taken the drive, if other hosts can reach it.
    lease_end_us: Option<AtomicU64>,
    /// When a delayed clearing is due. It changes only under `clearing`.
    clear_at: AtomicU32,
    clearing: Mutex<()>,
    /// Some partition's index is to get another size.
    is_resize_wanted: AtomicBool,
    /// The superblock's count of writes, once the drive has been stopped cleanly.
    stopped_at_counter: OnceLock<u64>,
    /// By tenant id: the floor that the journal has.
    durable_floors: Box<[AtomicU64]>,
    unit_bytes: usize,
    device: Arc<dyn Device>,
}

/// A drive's share of what the store may use.
pub(crate) struct Allowance {
    pub write_pool: Arc<Pool>,
    pub budget: WriteBudget,
    /// How many touches each partition may remember.
    pub touches_max: usize,
    /// The unit in which the logs and the journal are written.
    pub unit_bytes: usize,
}

/// What the drives of a store have in common.
pub(crate) struct StoreWide {
    pub ids: Arc<Ids>,
    pub clock: Arc<Clock>,
    pub tenants: Option<Arc<Tenants>>,
    pub keyring: Option<Arc<Keyring>>,
}

impl Drive {
    /// `writer` wakes the core that writes to it.
    pub fn new(
        device: Arc<dyn Device>,
        superblock: &Superblock,
        indexes: impl Iterator<Item = Index>,
        Allowance { write_pool, budget, touches_max, unit_bytes }: Allowance,
        writer: &Arc<Doorbell>,
        store_wide: &StoreWide,
    ) -> Self {
        let group_commit = Arc::new(GroupCommit::new(Arc::clone(writer)));
        let writes = Arc::new(WriteQueue::new(write_pool, budget, Arc::clone(writer)));
        let ids = Arc::new(IdLease::new(Arc::clone(&store_wide.ids), Arc::clone(&group_commit)));
        let allocator = Arc::new(SegmentAllocator::new(
            superblock.salt,
            superblock.geometry,
            Arc::clone(&ids),
            Arc::clone(&store_wide.clock),
        ));
        let layout = Layout::new(store_wide.tenants.is_some(), unit_bytes);
        let partition = |(number, index)| {
            let logs = Logs::new(number, layout, Arc::clone(&allocator), &writes);
            Partition::new(
                index,
                logs,
                Arc::clone(&allocator),
                store_wide.tenants.clone(),
                touches_max,
            )
        };
        let floors = if layout.has_serials { 1 + TENANTS_MAX } else { 0 };
        Self {
            partitions: indexes.enumerate().map(partition).collect(),
            allocator,
            writes,
            group_commit,
            ids,
            fullness: Fullness::default(),
            service: CachePadded::default(),
            lease_end_us: device.info().shared.then(AtomicU64::default),
            clear_at: AtomicU32::new(superblock.clear_at.0),
            clearing: Mutex::default(),
            is_resize_wanted: AtomicBool::new(false),
            stopped_at_counter: OnceLock::new(),
            durable_floors: (0..floors).map(|_| AtomicU64::new(0)).collect(),
            unit_bytes,
            device,
        }
    }

    pub fn device(&self) -> &dyn Device {
        &*self.device
    }

    pub fn name(&self) -> &str {
        &self.device.info().name
    }

    pub fn salt(&self) -> Salt {
        self.allocator.salt()
    }

    pub fn geometry(&self) -> &Geometry {
        self.allocator.geometry()
    }

    pub fn partitions(&self) -> &[Partition] {
        &self.partitions
    }

    /// The number, on this drive, of a key's partition.
    pub fn partition_of(&self, hash: KeyHash) -> usize {
        hash.partition(self.partitions.len())
    }

    pub fn partition(&self, hash: KeyHash) -> &Partition {
        &self.partitions[self.partition_of(hash)]
    }

    pub fn allocator(&self) -> &SegmentAllocator {
        &self.allocator
    }

    pub fn writes(&self) -> &WriteQueue {
        &self.writes
    }

    pub fn group_commit(&self) -> &GroupCommit {
        &self.group_commit
    }

    pub fn ids(&self) -> &IdLease {
        &self.ids
    }

    pub fn fullness(&self) -> &Fullness {
        &self.fullness
    }

    pub fn service(&self) -> &Service {
        &self.service
    }

    /// Whether clients can read and change the drive's keys. Once the lease has lapsed another host
    /// may have changed them, so not even RAM may answer.
    #[inline]
    pub fn is_serving(&self) -> bool {
        let is_leased = |end: &AtomicU64| self.device.now_us() < end.load(Ordering::Acquire);
        self.service.is_up() && self.lease_end_us.as_ref().is_none_or(is_leased)
    }

    pub fn extend_lease(&self, end_us: u64) {
        self.lease_end_us.iter().for_each(|end| end.store(end_us, Ordering::Release));
    }

    /// How much the logs can fill: everything but the superblocks, the journal, the free segments that
    /// reclaim keeps, and the unused part of the open ones.
    pub fn log_bytes(&self) -> u64 {
        let (allocator, geometry) = (&self.allocator, self.geometry());
        let free = allocator.free_target();
        let kept = 2 + JournalRoot::segments_for(geometry) + free + self.partitions.len();
        (geometry.segments() - kept) as u64 * u64::from(geometry.segment_bytes)
    }

    /// Nothing is evicted while live data is under this.
    pub fn evicting_bytes(&self) -> u64 {
        self.geometry().size_bytes / 1000 * 802
    }

    /// The space that the live data takes in segments, with the uploads in progress.
    pub fn packed_bytes(&self) -> u64 {
        let (mut live, mut uploading_bytes) = (Totals::default(), 0);
        for gauges in self.partitions.iter().map(Partition::gauges) {
            live += gauges.live();
            uploading_bytes += gauges.uploading_bytes();
        }
        live.packed_bytes(self.geometry().segment_bytes) + uploading_bytes
    }

    /// Whether a drive that may not evict has room for `growth_bytes` more of live data.
    pub fn has_room_for(&self, growth_bytes: u64) -> bool {
        let spare_segments = self.allocator.free().saturating_sub(self.geometry().segments() / 3);
        growth_bytes < spare_segments as u64 * u64::from(self.geometry().segment_bytes)
            || self.fullness.has_room(self.packed_bytes(), growth_bytes, self.log_bytes())
    }

    /// The unit in which the logs and the journal are written.
    pub fn unit_bytes(&self) -> usize {
        self.unit_bytes
    }

    /// Frees segments that recovery will no longer look for.
    pub fn release(&self, ids: &[SegmentId]) {
        self.allocator.release(ids, self.device.info().discards);
    }

    /// Whether the journal says that the tenant's item with this serial number is gone.
    pub fn has_buried(&self, tenant: TenantId, serial: u64) -> bool {
        let floor = self.durable_floors.get(usize::from(tenant.0));
        floor.is_some_and(|floor| serial < floor.load(Ordering::Acquire))
    }

    pub fn note_durable_floor(&self, tenant: TenantId, serial: u64) {
        self.durable_floors[usize::from(tenant.0)].store(serial, Ordering::Release);
    }

    pub fn clear_at(&self) -> Expiry {
        Expiry(self.clear_at.load(Ordering::Acquire))
    }

    /// Like [`Self::clear_at`], but waits for a clearing that another core is in the middle of.
    pub fn settled_clear_at(&self) -> Expiry {
        let _one_at_a_time = self.clearing.lock();
        self.clear_at()
    }

    /// Empties the drive at `at`, in place of any clearing that is pending. Returns the commit round
    /// that makes this durable.
    pub fn clear(&self, at: Expiry, clock: &Clock) -> u64 {
        let _one_at_a_time = self.clearing.lock();
        self.clear_locked(at, clock.seconds())
    }

    /// Carries out a delayed clearing if `now` is its time.
    pub fn clear_if_due(&self, now: u32) {
        let is_due = || self.clear_at().has_passed(now);
        if let Some(_one_at_a_time) = is_due().then(|| self.clearing.lock()).filter(|_| is_due()) {
            self.clear_locked(self.clear_at(), now);
        }
    }

    /// Forgets a delayed clearing that recovery has carried out.
    pub fn cancel_clearing(&self) {
        self.clear_at.store(Expiry::NEVER.0, Ordering::Release);
    }

    fn clear_locked(&self, mut at: Expiry, now: u32) -> u64 {
        if at.has_passed(now) {
            // Other cores change keys meanwhile. Their replies must wait for the superblock too, or
            // a recovery would carry out a delayed clearing again.
            self.group_commit.ask_for_superblock();
            self.partitions.iter().for_each(|partition| partition.lock().clear());
            at = Expiry::NEVER;
        }
        self.clear_at.store(at.0, Ordering::Release);
        self.group_commit.ask_for_superblock()
    }

    /// Sets the size that each partition's index should have, and returns the last one.
    pub fn want_index_buckets(&self, buckets: usize) -> usize {
        let mut before = 0;
        for partition in &self.partitions {
            let _guard = partition.lock();
            before = partition.index().want(buckets);
        }
        self.is_resize_wanted.store(true, Ordering::Release);
        self.allocator.want_reclaim();
        before
    }

    /// Whether another size has been wanted since the last call.
    pub fn take_resize_request(&self) -> bool {
        self.is_resize_wanted.load(Ordering::Relaxed)
            && self.is_resize_wanted.swap(false, Ordering::AcqRel)
    }

    pub fn note_stopped(&self, superblock_counter: u64) {
        self.stopped_at_counter.get_or_init(|| superblock_counter);
    }

    pub fn stopped_at_counter(&self) -> Option<u64> {
        self.stopped_at_counter.get().copied()
    }

    pub fn fail(&self, cause: &std::io::Error) {
        self.service.fail(self.name(), cause);
    }

    pub fn has_failed(&self) -> bool {
        self.service.has_failed()
    }
}
