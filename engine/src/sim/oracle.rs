//! Decides which misses and refusals the store's guarantees allow. A wrong or outdated value is
//! never allowed.

use super::machine::Machine;
use super::model::{Model, Version};
use super::scenario::{Load, Scenario};
use crate::api::store::Store;
use crate::format::superblock::{SUPERBLOCK_BYTES, Superblock};
use crate::ops::refusal::Refusal;

pub(super) struct Oracle {
    pub scenario: Scenario,
    pub machine: Machine,
    pub model: Model,
    pub now_us: u64,
    /// The running store.
    pub store: Option<Store>,
    /// The disk of each key, as of the last start.
    pub disk_of: Vec<usize>,
    /// The disk of each key, as of the last start with no drive missing.
    pub home_of: Vec<usize>,
    /// Live data has reached the share of a drive from which the store may be full.
    pub filled: bool,
    /// When a key space was last cleared.
    pub cleared_at_us: u64,
    /// Media damage has been injected.
    pub harmed: bool,
    /// What earlier runs counted as damaged.
    pub damage_counted: u64,
    /// How many key scans have been checked, and how many appends have kept chunks.
    pub scans: u64,
    pub appends: u64,
}

impl Oracle {
    pub fn new(scenario: Scenario, machine: Machine) -> Self {
        Self {
            model: Model::new(scenario.keys),
            disk_of: vec![0; scenario.keys],
            home_of: vec![0; scenario.keys],
            scenario,
            machine,
            now_us: 0,
            store: None,
            filled: false,
            cleared_at_us: 0,
            harmed: false,
            damage_counted: 0,
            scans: 0,
            appends: 0,
        }
    }

    pub fn note_change(&mut self, key: usize, version: Option<Version>) -> u64 {
        let number = self.model.change(key, version, self.now_us);
        // Large values waste up to a quarter of such small segments. A store that does not evict is
        // full at 90% of what so small a drive has left for its logs.
        let percent =
            if self.scenario.load == Load::Dense && self.scenario.evict { 80 } else { 50 };
        self.filled |= self.model.live_bytes * 100 >= self.scenario.disk_bytes as u64 * percent;
        number
    }

    /// Checks the miss of a key that has a value.
    pub fn check_miss(&mut self, key: usize) {
        if self.may_evict(key) || self.machine.state().disks[self.disk_of[key]].failed {
            return;
        }
        assert!(self.harmed, "key {key} was lost from a sound drive");
        let counted = self.store.as_ref().map_or(0, |store| store.stats().damaged);
        assert!(
            self.damage_counted + counted > 0,
            "key {key} was lost to damage that was never counted"
        );
    }

    /// Damage to a superblock can look as if another program had overwritten it, and the engine then
    /// gives the drive up.
    pub fn note_wiped_disks(&self) {
        let stores = self.store.iter().filter(|_| self.harmed);
        for drive in stores.flat_map(|store| store.state().drives()).filter(|one| one.has_failed())
        {
            let disk =
                &mut self.machine.state().disks[drive.name().parse::<usize>().expect("a disk")];
            let mut copy = [0; SUPERBLOCK_BYTES];
            disk.failed |= disk.read(0, &mut copy).is_err() || Superblock::decode(&copy).is_none();
        }
    }

    /// Checks a request that the device gave no answer to.
    pub fn check_unanswered(&self) {
        assert!(self.harmed || self.may_be_out_of_service(), "a sound drive gave no answer");
    }

    fn may_be_out_of_service(&self) -> bool {
        let state = self.machine.state();
        // A stall or read errors can let the lease on a shared disk lapse.
        let may_lapse = state.stalled_until_us > 0 || self.harmed;
        state.outage.is_some()
            || state.disks.iter().any(|disk| disk.failed || (disk.shared && may_lapse))
    }

    pub fn check_refusal(&self, key: usize, refusal: Refusal, is_delete: bool) {
        let allowed = match refusal {
            Refusal::Failed => self.may_be_out_of_service(),
            _ => !is_delete && (self.filled || self.may_evict(key) || self.harmed),
        };
        assert!(allowed, "a change was refused as {refusal:?}");
    }

    fn may_evict(&self, key: usize) -> bool {
        if let Some(number) = self.tenant_of(key) {
            return number == 0 || self.scenario.budgeted;
        }
        self.scenario.evict
            && (self.filled || self.scenario.index_buckets.is_some() || self.scenario.budgeted)
    }
}
