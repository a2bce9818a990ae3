//! One seed's simulation: a store that is repeatedly started, used, and then stopped or crashed.

use std::rc::Rc;

use fastrand::Rng;

use super::client::{Client, Intent};
use super::disk::Disk;
use super::encryption::{Keys, key};
use super::machine::Machine;
use super::model::Content;
use super::oracle::Oracle;
use super::process::Process;
use super::scenario::{Encryption, Load, Scenario, Trouble};
use super::tenants::{Stamps, TENANTS};
use crate::api::store::Store;
use crate::api::worker::Worker;
use crate::base::clock::Expiry;
use crate::base::config::{Config, Durability};
use crate::base::error::Error;
use crate::format::journal::JournalRoot;
use crate::format::superblock::{SUPERBLOCK_BYTES, Superblock};
use crate::log::contents::Want;
use crate::open::inheritance::Handover;

/// `periodic` durability makes a write durable within 100 ms plus a flush, which is quick here.
const PERIODIC_PROMISE_US: u64 = 115_000;
/// Under `consistent` durability, only a key that has changed this lately may be a miss.
const CONSISTENT_PROMISE_US: u64 = 250_000;
/// After this long at rest, the journal and the superblock cover all that has been written.
pub(super) const SETTLE_US: u64 = 2_200_000;

/// How a run ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    PowerCut,
    Kill,
    Stop,
    /// A stop after which the next run takes the index over.
    Handover,
}

/// Counts of the events in one simulation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct EventCounts {
    pub power_cuts: u64,
    pub cuts_in_format: u64,
    pub cuts_in_recovery: u64,
    pub cuts_in_reclaim: u64,
    pub cuts_in_resize: u64,
    pub cuts_in_migration: u64,
    pub migrations: u64,
    pub cuts_in_conversion: u64,
    pub conversions: u64,
    pub rotations: u64,
    pub inherited_indexes: u64,
    pub index_resizes: u64,
    pub requests: u64,
    pub scans: u64,
    pub appends: u64,
    pub evictions: u64,
    pub copies: u64,
    pub damaged: u64,
    pub hot_cache_hits: u64,
    pub joined_reads: u64,
    pub unadmitted: u64,
    pub quota_evictions: u64,
    pub deleted_tenants: u64,
    pub failed_drives: u64,
    pub missing_drives: u64,
    pub read_errors: u64,
}

pub(super) struct World {
    pub oracle: Oracle,
    pub random: Rng,
    pub counts: EventCounts,
    /// The disks that are named to the store.
    pub members: Vec<usize>,
    /// Keys that the next start may have lost.
    pub forfeit: Vec<bool>,
    /// The next start is told to be empty.
    pub start_empty: bool,
    /// Drives were used separately and have diverged. They will be emptied when they next start
    /// together.
    pub diverged: bool,
    /// No start has finished since the store was last put in format 1.
    pub is_migrating: bool,
    /// The store cannot be opened again, so the simulation is over.
    is_lost: bool,
    pub stamps: [Stamps; TENANTS],
    pub keys: Keys,
    /// A delayed clearing has been asked for in this run, or was pending at its start.
    pub has_delayed: bool,
    /// What the last run has handed to the next.
    handover: Option<Handover>,
    noise: Rc<[u8]>,
}

impl World {
    pub fn new(mut random: Rng, scenario: Scenario) -> Self {
        let machine = Machine::new(random.fork(), scenario.disks, scenario.disk_bytes);
        let mut noise = vec![0; 400_000];
        random.fill(&mut noise);
        // Values from here compress, but not so well that the log never fills.
        noise[200_000..].chunks_mut(64).for_each(|run| run[40..].fill(0));
        let members = if scenario.trouble == Trouble::Resizes { 1 } else { scenario.disks };
        Self {
            forfeit: vec![false; scenario.keys],
            keys: Keys {
                current: (scenario.encryption == Encryption::Always).then_some(0),
                old: None,
            },
            oracle: Oracle::new(scenario, machine),
            random,
            counts: EventCounts::default(),
            members: (0..members).collect(),
            start_empty: false,
            diverged: false,
            is_migrating: false,
            is_lost: false,
            stamps: std::array::from_fn(|_| vec![None]),
            has_delayed: false,
            handover: None,
            noise: noise.into(),
        }
    }

    /// Runs until the power has been cut `cuts` times.
    pub fn run(&mut self, cuts: u64) {
        let mut fill = if self.oracle.scenario.load == Load::Light {
            0
        } else {
            3 * self.oracle.scenario.keys
        };
        while self.counts.power_cuts < cuts && !self.is_lost {
            self.change_keys();
            if self.handover.is_none() {
                self.trouble_between_runs();
            }
            let is_first = self.counts.power_cuts == 0 || self.is_migrating;
            let cut_short = self.random.u8(..8) == 0 || (is_first && self.random.u8(..4) != 0);
            let Some(mut process) = self.start(cut_short) else { continue };
            let requests =
                std::mem::take(&mut fill) + (1 << self.random.u32(..7)) + self.random.usize(..8);
            if self.make_tenants(&mut process) {
                if self.oracle.scenario.trouble == Trouble::Migrations
                    && !self.has_delayed
                    && self.keys.current.is_none()
                    && self.random.u8(..8) == 0
                {
                    self.go_back_to_format_1(process);
                    continue;
                }
                self.serve(&mut process, requests);
                self.disturb_tenants(&mut process);
            }
            let end = [End::Kill, End::Stop, End::Handover, End::Handover]
                .get(self.random.usize(..16))
                .copied()
                .unwrap_or(End::PowerCut);
            self.end(process, end);
        }
    }

    pub fn has_handover(&self) -> bool {
        self.handover.is_some()
    }

    pub fn config(&mut self) -> Config {
        self.random.shuffle(&mut self.members);
        let scenario = &self.oracle.scenario;
        Config {
            cores: self.random.usize(1..=3),
            memory_bytes: 40 << 20,
            hot_cache_bytes: Some([0, 0, 16 << 10, 1 << 20][self.random.usize(..4)]),
            compress: scenario.compresses && self.random.bool(),
            write_budget_bytes: scenario.budgeted.then(|| self.random.u64(1..40) << 20),
            durability: scenario.durability,
            evict: scenario.evict,
            tenants: scenario.tenants,
            accept_damage: scenario.trouble == Trouble::Media,
            start_empty: self.start_empty,
            key: self.keys.current.map(key),
            old_key: self.keys.old.map(key),
            hands_over: true,
            tag_mask: scenario.tag_mask,
            shuffles_victims: self.random.bool(),
            partitions: Some(scenario.partitions),
            unit_bytes: Some(scenario.unit_bytes),
            index_buckets_max: scenario.index_buckets(),
            ..Config::new(self.members.iter().copied().map(Machine::spec).collect())
        }
    }

    /// Starts the store and checks every key, unless the power is cut first.
    pub fn start(&mut self, cut_short: bool) -> Option<Process> {
        let (config, machine) = (self.config(), self.oracle.machine.clone());
        let first = self.counts.requests == 0;
        // A handover has the drives of the last run, with their clock and their delayed clearing.
        let may_differ = self.diverged && self.handover.is_none();
        machine.state().instant = true;
        machine.state().fuse = (cut_short && self.random.bool())
            .then(|| self.random.u32(1..12 * config.devices.len() as u32));
        let opened = match self.handover.take() {
            Some(handover) => Store::take_over_on(&config, handover, &machine),
            None => Store::open_on(&config, &machine),
        };
        let had_power = machine.state().has_power();
        machine.state().instant = false;
        machine.state().fuse = None;
        let (store, cores) = match opened {
            Ok(opened) if had_power => opened,
            Err(_) if had_power && self.has_lost_a_superblock_to_damage() => {
                self.is_lost = true;
                return None;
            }
            Err(error) if had_power => {
                self.wipe_torn_format(&error, |_, disk| first && disk.garbled_superblock);
                return None;
            }
            opened => {
                drop(opened);
                self.counts.cuts_in_format += u64::from(first);
                self.halt(true);
                return None;
            }
        };
        self.counts.inherited_indexes += u64::from(store.has_inherited_index());
        self.oracle.store = Some(store);
        // Diverged drives may have an older clock, which is harmless as none of their items is
        // served.
        if may_differ {
            self.oracle.model.seconds = 0;
        }
        let mut process = Process::new(cores, self.random.usize(1..=6));
        if self.oracle.scenario.trouble == Trouble::Outages && self.random.u8(..8) == 0 {
            self.start_outage(false);
        }
        let steps_max = (150 * config.devices.len()) << self.random.u32(..3);
        let steps = if cut_short { self.random.usize(..steps_max) } else { usize::MAX };
        if !process.recover(&mut self.oracle, steps) {
            self.counts.cuts_in_recovery += 1;
            self.counts.cuts_in_migration += u64::from(self.is_migrating);
            drop(process);
            self.halt(true);
            return None;
        }
        // Diverged drives may not know of each other's delayed clearing either, but must now agree
        // on it.
        if may_differ {
            let drives = &process.worker().state().drives();
            let at = drives[0].clear_at();
            assert!(drives.iter().all(|drive| drive.clear_at() == at), "only some will be cleared");
            (self.oracle.model.clear_at, self.has_delayed) = (at, at != Expiry::NEVER);
        }
        self.is_migrating = false;
        // A drive that is away keeps the old key, and may be the only one at a later start.
        if !matches!(self.oracle.scenario.trouble, Trouble::Absences | Trouble::Media) {
            self.keys.old = None;
        }
        self.audit_tenants(&mut process);
        self.audit(&mut process);
        Some(process)
    }

    /// Media damage can hit one copy while the other is damaged too, or is being written.
    fn has_lost_a_superblock_to_damage(&self) -> bool {
        let is_lost = |disk: &Disk| {
            [0, JournalRoot::ANCHOR.0 as usize].into_iter().all(|offset| {
                let mut copy = [0; SUPERBLOCK_BYTES];
                disk.read(offset, &mut copy).is_err() || Superblock::decode(&copy).is_none()
            })
        };
        self.oracle.harmed && self.oracle.machine.state().disks.iter().any(is_lost)
    }

    /// Blanks a disk whose first superblock was torn by a power cut, which can look like foreign
    /// data.
    pub fn wipe_torn_format(&mut self, error: &Error, may_be_torn: impl Fn(usize, &Disk) -> bool) {
        // A resize adds its own advice to this error.
        let is_damaged = |number: &usize| {
            error.to_string().starts_with(&Error::DamagedRoot(number.to_string()).to_string())
        };
        let number = match error {
            Error::Foreign { device, .. } => device.parse().expect("a disk"),
            _ => (0..self.oracle.scenario.disks)
                .find(is_damaged)
                .unwrap_or_else(|| panic!("{error}")),
        };
        let disk = &mut self.oracle.machine.state().disks[number];
        assert!(may_be_torn(number, disk), "{error}");
        disk.bytes[..2 * SUPERBLOCK_BYTES].fill(0);
        disk.bytes[JournalRoot::ANCHOR.0 as usize..][..SUPERBLOCK_BYTES].fill(0);
    }

    fn audit(&mut self, process: &mut Process) {
        let store = &process.worker().state();
        let hash = |key| store.hasher().hash(self.oracle.id_of(key), &self.oracle.name_of(key));
        let disk = |key| store.drives()[store.drive_of(hash(key))].name().parse().expect("a disk");
        let disks: Vec<usize> = (0..self.oracle.model.len()).map(disk).collect();
        self.counts.missing_drives += store.missing_drives() as u64;
        // A damaged value is a miss even though its header is found, so only headers are read once
        // there is damage.
        let want = |oracle: &Oracle, key| {
            if oracle.model.is_in_doubt(key) && !oracle.harmed { Want::Value } else { Want::Header }
        };
        let is_inherited = process.worker().store().has_inherited_index();
        process.audit(&mut self.oracle, want, |oracle, key, item, want| {
            // An entry that was dropped as unreadable stays dropped, until a recovery reads it.
            if is_inherited && oracle.harmed && item.is_none() {
                return;
            }
            if !oracle.model.settle(key, item, oracle.now_us) && !self.forfeit[key] {
                oracle.check_miss(key);
            }
            if let Some(item) = item {
                assert!(!self.start_empty, "key {key} is in a store that was to start empty");
                oracle.model.check_hit(key, item, want == Want::Value);
            }
        });
        let whole = self.oracle.machine.state().disks.iter().all(|disk| disk.present);
        if whole {
            self.oracle.home_of.clone_from(&disks);
        }
        self.oracle.disk_of = disks;
        self.forfeit.fill(false);
        self.start_empty = false;
        self.diverged &= !whole;
    }

    /// Starts `requests` requests, and leaves the last few unfinished.
    pub fn serve(&mut self, process: &mut Process, requests: usize) {
        let (mut settle, mut last_steps) = (false, self.random.usize(..80));
        for _ in 0..requests {
            process.run_until(&mut self.oracle, usize::MAX, |process| {
                process.clients.iter().any(Option::is_none)
            });
            // A crash just after a change to a copy that it undoes is too rare to leave to chance.
            if let Some(key) = self.key_of_tentative_copy(process.worker()) {
                process.begin(&self.oracle, |_| (key, Intent::Delete));
                process.run_until(&mut self.oracle, usize::MAX, |process| process.is_idle());
                last_steps = 0;
                break;
            }
            let (key, intent) = self.request(process.worker());
            process.begin(&self.oracle, |_| (key, intent));
            self.counts.requests += 1;
            settle |= self.trouble_while_running();
            self.resize_index(process.worker());
            let lull_us = match self.random.u8(..200) {
                0 => self.random.u64(..2_500_000),
                1..6 => self.random.u64(..200_000),
                _ => self.random.u64(..100),
            };
            process.rest(&mut self.oracle, lull_us);
        }
        process.run_until(&mut self.oracle, last_steps, |_| false);
        if settle {
            // Silent damage to the last second's writes cannot be told from a torn tail.
            process.run_until(&mut self.oracle, usize::MAX, |process| process.is_idle());
            self.oracle.machine.state().disks.iter_mut().for_each(|disk| disk.mishap = None);
            process.rest(&mut self.oracle, SETTLE_US);
        }
    }

    /// Now and then, gives the index a size that holds at least as many keys as the first.
    fn resize_index(&mut self, worker: &Worker) {
        if self.random.u8(..100) == 0 {
            let buckets = self.oracle.scenario.index_buckets() * self.random.usize(1..=3);
            worker.state().drives().iter().for_each(|drive| _ = drive.want_index_buckets(buckets));
            worker.state().cores().wake_all();
            self.counts.index_resizes += 1;
        }
    }

    /// Now and then, a key that reclaim has copied from a segment that is not yet retired.
    fn key_of_tentative_copy(&mut self, worker: &Worker) -> Option<usize> {
        let (store, oracle) = (worker.state(), &self.oracle);
        let is_tentative = |&key: &usize| {
            let hash = store.hasher().hash(oracle.id_of(key), &oracle.name_of(key));
            let partition = store.drives()[store.drive_of(hash)].partition(hash);
            let copies = partition.index().candidates(hash);
            copies.iter().any(|(_, copy)| partition.lock().logs().is_tentative(copy.address))
        };
        let first = self.random.usize(..oracle.model.len());
        (self.counts.power_cuts > 4 && self.random.u8(..4) == 0)
            .then(|| (first..oracle.model.len()).take(100).find(is_tentative))?
    }

    fn request(&mut self, worker: &Worker) -> (usize, Intent) {
        let (random, scenario) = (&mut self.random, &self.oracle.scenario);
        let light = scenario.load == Load::Light;
        // Some keys are seldom changed, so that reclaim has to copy them.
        let keys = if light { random.usize(1..=scenario.keys) } else { scenario.keys };
        let key = random.usize(..keys);
        let expiry = match random.u8(..20) {
            0 => worker.expiry_in(-1),
            1..4 => worker.expiry_in(random.i64(1..6)),
            _ => Expiry::NEVER,
        };
        // A delayed clearing that may or may not hold is more than the model can follow.
        let may_be_refused = match scenario.trouble {
            Trouble::Failures | Trouble::Outages => true,
            Trouble::Stalls | Trouble::Media => {
                self.oracle.machine.state().disks.iter().any(|disk| disk.shared)
            }
            Trouble::Absences => scenario.tenants,
            _ => false,
        };
        let delays = scenario.durability != Durability::Shutdown
            && !may_be_refused
            && self.oracle.delays_clearing(key);
        let intent = match random.u16(..1000) {
            roll @ 0..12 if scenario.tenants || (light && roll < 2) => {
                let delay = if delays { random.i64(0..3) } else { 0 };
                self.has_delayed |= delay > 0;
                Intent::Clear(worker.expiry_in(delay))
            }
            0..250 => Intent::Get,
            250..300 => Intent::Touch(expiry),
            450..460 if light => Intent::Scan,
            460..461 => Intent::Scan,
            470..520 if light => Intent::Append(1 << random.u32(..17)),
            300..350 => Intent::Delete,
            350..450 if light => Intent::Delete,
            _ => Intent::Store { flags: random.u32(..), expiry, content: self.random_content() },
        };
        (key, intent)
    }

    pub fn random_content(&mut self) -> Content {
        let (random, scenario) = (&mut self.random, &self.oracle.scenario);
        let (len, state) = (scenario.value_bytes(random), self.oracle.machine.state());
        let disk = &state.disks[0].bytes;
        if random.u8(..30) == 0 && !disk.is_empty() {
            // A value that looks like log data: real batches and records, with their checksums.
            let start = random.usize(1..(disk.len() >> 18) - 1) << 18;
            return Content(disk[start..start + len].into(), 0..len);
        }
        let start = random.usize(..self.noise.len() - len);
        Content(Rc::clone(&self.noise), start..start + len)
    }

    pub fn end(&mut self, mut process: Process, end: End) {
        let (oracle, store) =
            (&mut self.oracle, std::sync::Arc::clone(process.worker().store().state()));
        // The model tracks one delayed clearing, so any request for one must finish before the run
        // ends.
        if self.has_delayed {
            process.run_until(oracle, usize::MAX, |process| {
                !process.clients.iter().flatten().any(Client::is_clearing)
            });
        }
        self.has_delayed = oracle.model.clear_at != Expiry::NEVER;
        let reclaiming = |drive: &crate::state::drive::Drive| {
            drive
                .partitions()
                .iter()
                .map(|partition| partition.lock())
                .any(|guard| guard.is_claimed())
        };
        self.counts.cuts_in_reclaim +=
            u64::from(end == End::PowerCut && store.drives().iter().any(reclaiming));
        let steps = if self.random.bool() { usize::MAX } else { self.random.usize(..60) };
        let hands_over = end == End::Handover;
        let end = if hands_over { End::Stop } else { end };
        if hands_over {
            process.worker().store().pause_upkeep();
            process.run_until(oracle, steps, |process| process.worker().store().is_at_rest());
        }
        let stopped = end == End::Stop && process.stop(oracle, steps);
        if hands_over && stopped {
            self.handover = process.worker().store().hand_over().ok();
        }

        let mut state = oracle.machine.state();
        // A clean stop treats a disconnected drive as failed.
        if let Some(outage) = state.outage.filter(|one| one.is_disconnected && end == End::Stop) {
            state.disks[outage.disk].failed |=
                store.drives().iter().any(|drive| drive.has_failed());
        }
        let durability = oracle.scenario.durability;
        let before = |promise_us| {
            Some(oracle.now_us.saturating_sub(promise_us))
                .filter(|&at_us| state.stalled_until_us < at_us)
        };
        let flushed_before_us = match durability {
            _ if stopped => Some(u64::MAX),
            Durability::Periodic => before(PERIODIC_PROMISE_US),
            Durability::Consistent => before(CONSISTENT_PROMISE_US),
            _ => None,
        };
        for key in 0..oracle.model.len() {
            let at_us =
                flushed_before_us.filter(|_| !state.disks[oracle.disk_of[key]].failed).unwrap_or(0);
            oracle.model.make_durable_before(key, at_us);
            if durability == Durability::Consistent {
                oracle.model.allow_miss_after(key, at_us);
            }
        }
        if oracle.scenario.durability == Durability::Shutdown && end != End::Stop {
            let number = oracle.model.clear(0..oracle.model.len(), oracle.now_us);
            oracle.model.make_all_durable(0..oracle.model.len(), number);
        }
        let clean = stopped && state.disks.iter().all(|disk| !disk.failed);
        drop(state);
        drop((process, store));
        self.halt(end != End::Kill);
        if clean && !self.oracle.scenario.tenants {
            self.forfeit.fill(false);
        }
    }

    /// Ends the process. With `power_cut`, the drives also lose what they have not flushed.
    pub fn halt(&mut self, power_cut: bool) {
        if let Some(stats) = self.oracle.store.take().map(|store| store.stats()) {
            self.oracle.damage_counted += stats.damaged;
            self.counts.damaged += stats.damaged;
            self.counts.evictions += stats.evictions;
            self.counts.copies += stats.copies;
            self.counts.quota_evictions += stats.quota_evictions;
            self.counts.hot_cache_hits += stats.hot_cache_hits;
            self.counts.joined_reads += stats.joined_reads;
            self.counts.unadmitted += stats.unadmitted;
            self.counts.read_errors += stats.read_errors;
            self.counts.failed_drives += stats.failed_devices;
        }
        (self.counts.scans, self.counts.appends) = (self.oracle.scans, self.oracle.appends);
        self.counts.power_cuts += u64::from(power_cut);
        if self.oracle.scenario.durability == Durability::Shutdown {
            self.forfeit.fill(true);
        }
        let state = &mut *self.oracle.machine.state();
        state.halt(power_cut);
        state.now_us += self.random.u64(..2_000_000);
        self.oracle.now_us = state.now_us;
    }
}
