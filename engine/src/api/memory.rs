//! A store's memory: what it leaves or lends to its caller, and changing its limit.

use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::store::{Status, Store};
use crate::base::config::Config;
use crate::base::error::{Doing, Error, Result};
use crate::index::{BUCKET_BYTES, Index};
use crate::open::memory_plan::MemoryPlan;
use crate::state::drive::Drive;

pub(super) struct Memory {
    /// The plan of the start, whose buffers stay.
    pub first_plan: MemoryPlan,
    spare_bytes: AtomicUsize,
    /// The hot cache's own limit, and the one that it shares with the index. The lock lets only one
    /// change be made at a time.
    pub hot_cache_bytes: Mutex<(usize, usize)>,
}

impl Memory {
    pub fn new(plan: MemoryPlan) -> Self {
        Self {
            spare_bytes: plan.spare_bytes.into(),
            hot_cache_bytes: Mutex::new((plan.hot_bytes_max, plan.shared_bytes)),
            first_plan: plan,
        }
    }
}

impl Store {
    /// How much of the memory limit is left for the caller once the store is ready. It changes with
    /// the limit.
    pub fn spare_bytes(&self) -> usize {
        self.memory.spare_bytes.load(Ordering::Relaxed)
    }

    /// Borrows memory from the hot cache, beyond [`Self::spare_bytes`]. It changes a loan of
    /// `held_bytes` to as much of `wanted_bytes` as there is, and returns that. There is less as the
    /// index grows, so a borrower should ask again every second or so.
    pub fn resize_loan(&self, held_bytes: usize, wanted_bytes: usize) -> usize {
        self.state().resize_loan(held_bytes, wanted_bytes)
    }

    /// Takes the huge pages that the index is about to grow into, so that no worker has to wait for
    /// one. It blocks. Call it about ten times a second from another thread. That is optional, but
    /// with [`Config::hands_over`] a growing index gets no huge pages otherwise.
    pub fn prefault_index(&self) {
        for index in self.indexes().filter(|_| self.state().is_ready()) {
            while index.prefault() {}
        }
    }

    /// Changes [`Config::memory_bytes`] while the store serves. This blocks until the hot cache fits,
    /// and the index [follows](Self::is_resizing_index). A cache evicts what a smaller index cannot
    /// hold, and a store that does not evict refuses such a limit.
    pub fn set_memory_limit(&self, memory_bytes: u64) -> Result<()> {
        let (state, mut hot_cache_bytes) = (self.state(), self.memory.hot_cache_bytes.lock());
        // What an item counts against a quota follows from the size of the index.
        if state.tenants().is_some() || !matches!(self.status(), Status::Ready) {
            return Err(Error::Invalid(
                "the memory limit can change only in a store that is serving and has no tenants"
                    .to_owned(),
            ));
        }
        let geometries: Vec<_> = state.drives().iter().map(|drive| *drive.geometry()).collect();
        let config = Config { memory_bytes, ..state.config().clone() };
        let plan = self.memory.first_plan.revised(&config, &geometries)?;
        self.check_room(&plan.index_buckets)?;
        (state.hot_cache().reserve(plan.hot_bytes_max))
            .doing(|| "enlarge the hot cache (give a lower limit)".to_owned())?;
        let want = |all: &[usize]| -> Vec<_> {
            state.drives().iter().zip(all).map(|(drive, &n)| drive.want_index_buckets(n)).collect()
        };
        let before = want(&plan.index_buckets);
        // Keys were taken up to the old size until just now.
        self.check_room(&plan.index_buckets).inspect_err(|_| drop(want(&before)))?;
        state.cores().wake_all();
        self.memory.spare_bytes.store(plan.spare_bytes, Ordering::Relaxed);
        *hot_cache_bytes = (plan.hot_bytes_max, plan.shared_bytes);
        state.resize_hot_cache(plan.hot_bytes_max, plan.shared_bytes);
        Ok(())
    }

    /// Whether part of the index is yet to get the size that the memory limit gives it.
    pub fn is_resizing_index(&self) -> bool {
        self.indexes().any(Index::needs_resize)
    }

    fn indexes(&self) -> impl Iterator<Item = &Index> {
        let drives = self.state().drives().iter().filter(|drive| !drive.has_failed());
        drives.flat_map(Drive::partitions).map(|partition| partition.index())
    }

    /// Refuses index sizes, by drive, that would cost keys which may not be evicted.
    fn check_room(&self, buckets: &[usize]) -> Result<()> {
        let is_short = |(drive, &buckets): (&Drive, _)| {
            let capacity = Index::capacity_of(buckets);
            let mut indexes = drive.partitions().iter().map(|partition| partition.index());
            indexes
                .any(|index| index.len() > capacity && index.bytes_max() > buckets * BUCKET_BYTES)
        };
        if self.state().config().evict || !self.state().drives().iter().zip(buckets).any(is_short) {
            return Ok(());
        }
        Err(Error::Invalid(
            "the index would be too small for the keys, and -M gives up none; delete some, or give \
             a higher limit"
                .to_owned(),
        ))
    }
}
