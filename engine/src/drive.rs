//! One device and the partitions on it, as all cores share them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

use crossbeam_queue::SegQueue;
use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use crate::allowance::Allowance;
use crate::budget::write_pool_bytes;
use crate::clock::{Clock, Expiry};
use crate::config::Config;
use crate::device::{Buffer, Device, Pool};
use crate::doorbell::Doorbell;
use crate::error::{Doing, Result};
use crate::format::block::Identity;
use crate::format::summary::Codec;
use crate::format::{Address, Generation, Geometry, Position, Salt, SegmentId, Sequence};
use crate::fullness::Fullness;
use crate::hash::KeyHash;
use crate::ids::{Ids, LEASE};
use crate::index::{Footprint, Index};
use crate::muster::Mounted;
use crate::partition::Partition;
use crate::reclaim::Policy;
use crate::rounds::Rounds;
use crate::service::Service;
use crate::space::{Claimant, Segment, Space};
use crate::tenant::{Tab, TenantId, Tenants};

/// A write that a log has handed to the drive's writer.
pub(crate) struct Write {
    pub partition: u16,
    pub address: Address,
    pub buffer: Arc<Buffer>,
}

pub(crate) struct Drive {
    pub salt: Salt,
    pub geometry: Geometry,
    pub partitions: Box<[Partition]>,
    pub space: Space,
    pub write_pool: Arc<Pool>,
    /// In each partition's order. The write pool bounds it.
    pub writes: SegQueue<Write>,
    /// How many writes have ever been queued.
    pub writes_queued: CachePadded<AtomicU64>,
    pub rounds: CachePadded<Rounds>,
    /// Of the core that runs the writer.
    pub writer_bell: Arc<Doorbell>,
    pub policy: Mutex<Policy>,
    pub fullness: Fullness,
    pub allowance: Allowance,
    pub tenants: Option<Arc<Tenants>>,
    reclaim_wanted: AtomicBool,
    /// When a delayed clearing is due. It changes only under `clearing`.
    clear_at: AtomicU32,
    clearing: Mutex<()>,
    /// As the root on the device has it.
    pub id_ceiling: AtomicU64,
    pub service: CachePadded<Service>,
    ids: Arc<Ids>,
    clock: Arc<Clock>,
    pub device: Arc<dyn Device>,
}

impl Drive {
    pub fn new(
        Mounted { device, file, .. }: &Mounted,
        config: &Config,
        (first_partition, index_buckets, footprint): (usize, usize, &Footprint),
        allowance: Allowance,
        writer_bell: Arc<Doorbell>,
        ids: Arc<Ids>,
        clock: Arc<Clock>,
    ) -> Result<Self> {
        let geometry = file.root.geometry;
        let partitions = (first_partition..first_partition + geometry.partitions as usize)
            .map(|number| {
                Ok(Partition::new(
                    number,
                    Index::new(index_buckets, geometry.size_bytes, footprint)?,
                ))
            })
            .collect::<std::io::Result<Box<[_]>>>()
            .doing(|| "allocate the index (lower the memory limit)".to_owned())?;
        Ok(Self {
            salt: file.root.salt,
            geometry,
            space: Space::new(&geometry),
            write_pool: Pool::new(device.allocate(write_pool_bytes(config, partitions.len()))?),
            partitions,
            writes: SegQueue::new(),
            writes_queued: CachePadded::default(),
            rounds: CachePadded::default(),
            writer_bell,
            policy: Mutex::default(),
            fullness: Fullness::default(),
            allowance,
            tenants: None,
            reclaim_wanted: AtomicBool::new(true),
            clear_at: AtomicU32::new(file.root.clear_at.0),
            clearing: Mutex::default(),
            id_ceiling: AtomicU64::new(0),
            service: CachePadded::default(),
            ids,
            clock,
            device: Arc::clone(device),
        })
    }

    pub fn name(&self) -> &str {
        &self.device.info().name
    }

    /// What the logs can fill: all but the free segments that reclaim keeps, and the unused part
    /// of the open ones.
    pub fn log_bytes(&self) -> u64 {
        let kept =
            1 + self.space.floor(Claimant::Store) + self.space.margin + self.partitions.len() / 2;
        (self.geometry.segments() - kept) as u64 * u64::from(self.geometry.segment_bytes)
    }

    /// As each partition last published it.
    pub fn live_bytes(&self) -> u64 {
        self.partitions.iter().map(Partition::live_bytes).sum()
    }

    pub fn partition_of(&self, hash: KeyHash) -> usize {
        hash.partition(self.partitions.len())
    }

    pub fn partition(&self, hash: KeyHash) -> &Partition {
        &self.partitions[self.partition_of(hash)]
    }

    pub fn segment_at(&self, address: Address) -> &Segment {
        self.space.segment(self.geometry.locate(address).0)
    }

    /// Where in its log an indexed record is.
    pub fn position_of(&self, address: Address) -> Position {
        let (id, offset) = self.geometry.locate(address);
        Position { sequence: self.space.segment(id).sequence(), offset }
    }

    pub fn tab(&self, id: TenantId) -> Option<Tab<'_>> {
        self.tenants.as_ref()?.tab(id)
    }

    pub fn codec(&self, id: SegmentId, identity: Identity) -> Codec {
        let (start, segment_bytes) = (self.geometry.start(id), self.geometry.segment_bytes);
        Codec { salt: self.salt, identity, start, segment_bytes }
    }

    /// Takes a free segment for a log.
    pub fn begin_segment(
        &self,
        claimant: Claimant,
        sequence: Sequence,
    ) -> Option<(SegmentId, Generation)> {
        self.want_reclaim();
        let generation = Generation(self.take_ids(1)?);
        let id = self.space.take(claimant)?;
        self.space.segment(id).begin(generation, sequence, 0, self.clock.seconds());
        Some((id, generation))
    }

    /// The first of `count` consecutive ids, unless the root has yet to allow for them.
    pub fn take_ids(&self, count: u64) -> Option<u64> {
        let first = self.ids.take(count);
        let ceiling = self.id_ceiling.load(Ordering::Acquire);
        if first + count + LEASE / 2 > ceiling {
            self.suggest_root();
        }
        (first + count <= ceiling).then_some(first)
    }

    pub fn queue_write(&self, partition: u16, address: Address, buffer: Arc<Buffer>) {
        self.allowance.spend(buffer.len());
        // Counted first, so that a round which counts its own writes counts all before them too.
        self.writes_queued.fetch_add(1, Ordering::SeqCst);
        self.writes.push(Write { partition, address, buffer });
        self.writer_bell.ring();
    }

    /// Has the next core that polls look at whether anything must be reclaimed.
    pub fn want_reclaim(&self) {
        if !self.reclaim_wanted.load(Ordering::Relaxed) {
            self.reclaim_wanted.store(true, Ordering::Release);
        }
    }

    pub fn take_reclaim_wish(&self) -> bool {
        self.reclaim_wanted.load(Ordering::Relaxed)
            && self.reclaim_wanted.swap(false, Ordering::Acquire)
    }

    pub fn suggest_root(&self) {
        self.rounds.suggest_root();
        self.writer_bell.ring();
    }

    pub fn clear_at(&self) -> Expiry {
        Expiry(self.clear_at.load(Ordering::Acquire))
    }

    /// Empties the drive at `at`, in place of any clearing that is pending. Returns the round that
    /// makes this durable.
    pub fn clear(&self, at: Expiry) -> u64 {
        let _one_at_a_time = self.clearing.lock();
        self.clear_locked(at, self.clock.seconds())
    }

    /// Carries out a delayed clearing if `now` is its time.
    pub fn clear_if_due(&self, now: u32) {
        let _one_at_a_time = self.clearing.lock();
        if self.clear_at().has_passed(now) {
            self.clear_locked(self.clear_at(), now);
        }
    }

    /// Forgets a delayed clearing that recovery has carried out.
    pub fn cancel_clearing(&self) {
        self.clear_at.store(Expiry::NEVER.0, Ordering::Release);
    }

    fn clear_locked(&self, mut at: Expiry, now: u32) -> u64 {
        if at.has_passed(now) {
            self.partitions.iter().for_each(Partition::clear);
            at = Expiry::NEVER;
        }
        self.clear_at.store(at.0, Ordering::Release);
        let round = self.rounds.ask_for_root();
        self.writer_bell.ring();
        round
    }

    pub fn fail(&self, cause: &std::io::Error) {
        self.service.fail(self.name(), cause);
    }

    pub fn has_failed(&self) -> bool {
        self.service.has_failed()
    }
}
