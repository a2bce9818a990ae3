//! The state of a store that all its cores share.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crossbeam_utils::CachePadded;

use crate::clock::Clock;
use crate::config::{Config, Durability};
use crate::doorbell::Doorbell;
use crate::drive::Drive;
use crate::format::membership::SHARES;
use crate::format::root::State;
use crate::hash::{Hasher, KeyHash};
use crate::hot::HotCache;
use crate::ids::Ids;
use crate::index::Footprint;
use crate::recovery::Recovery;
use crate::stats::Counters;
use crate::tenant::{CatalogFile, Tenants};

/// What other cores see of one.
pub(crate) struct CoreState {
    pub doorbell: Arc<Doorbell>,
    pub counters: Counters,
    waiting: CachePadded<AtomicBool>,
}

impl CoreState {
    pub fn new(doorbell: Arc<Doorbell>) -> Self {
        Self { doorbell, counters: Counters::default(), waiting: CachePadded::default() }
    }

    /// Returns whether the core was not waiting before.
    pub fn start_waiting(&self) -> bool {
        !self.is_waiting() && !self.waiting.swap(true, SeqCst)
    }

    pub fn is_waiting(&self) -> bool {
        self.waiting.load(SeqCst)
    }
}

pub(crate) struct Shared {
    pub config: Config,
    pub hasher: Hasher,
    /// The number of the drive that holds each share of the keys.
    pub holders: [u8; SHARES],
    pub ids: Arc<Ids>,
    pub clock: Arc<Clock>,
    pub drives: Box<[Drive]>,
    pub drives_missing: usize,
    pub footprint: Footprint,
    pub hot: HotCache,
    pub tenants: Option<Arc<Tenants>>,
    /// How each drive's copies of their list stood at the start.
    pub catalog_files: Vec<CatalogFile>,
    pub cores: Box<[CoreState]>,
    pub recovery: Recovery,
    pub spare_bytes: usize,
    pub fixed_bytes: usize,
    pub cores_running: AtomicUsize,
}

impl Shared {
    /// The number of the drive that holds a key.
    pub fn drive_of(&self, hash: KeyHash) -> usize {
        self.holders[hash.share()].into()
    }

    /// The number of the core that runs a drive's writer.
    pub fn writer_of(drive: usize, cores: usize) -> usize {
        drive % cores
    }

    /// Tells the cores that wait for room or for a flush to look again.
    pub fn wake_waiters(&self) {
        std::sync::atomic::fence(SeqCst);
        for core in &self.cores {
            if core.is_waiting() && core.waiting.swap(false, SeqCst) {
                core.doorbell.ring();
            }
        }
    }

    pub fn wake_all(&self) {
        self.cores.iter().for_each(|core| core.doorbell.ring());
    }

    pub fn all_cores_stopped(&self) -> bool {
        self.cores_running.load(SeqCst) == 0
    }

    pub fn running_state(&self) -> State {
        match self.config.durability {
            Durability::Shutdown => State::RunningVolatile,
            Durability::Always | Durability::Periodic => State::Running,
        }
    }
}
