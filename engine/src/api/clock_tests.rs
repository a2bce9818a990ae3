//! Times to live on a host whose wall clock reads 1970 now and then.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;

use crate::base::clock::Now;
use crate::base::config::Config;
use crate::base::device_spec::DeviceSpec;
use crate::base::error::Result;
use crate::device::host::{Host, System};
use crate::device::{Device, OpenOptions};
use crate::nonblocking::{
    Attributes, Barrier, Body, Change, Events, Expiry, KeySpace, Lookup, Store, Want, Worker,
};

const HOUR: u64 = 3600;
const TODAY: u64 = 1_800_000_000;
const IN_1970: u64 = 5;

/// A real file, and clocks that move only when the test says so.
struct Machine {
    folder: TempDir,
    now: Cell<Now>,
}

impl Host for Machine {
    fn open(&self, spec: &DeviceSpec, options: OpenOptions) -> Result<Arc<dyn Device>> {
        System.open(spec, options)
    }

    fn random(&self) -> Result<u64> {
        System.random()
    }

    fn now(&self) -> Now {
        self.now.get()
    }

    fn sleep(&self, duration: Duration) {
        System.sleep(duration);
    }
}

impl Machine {
    fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), now: Cell::new(Now::read()) }
    }

    fn boot(&self, wall_seconds: u64) -> Running<'_> {
        self.now.set(Now { wall_ms: wall_seconds * 1000, ..self.now() });
        let device = DeviceSpec::path(self.folder.path().join("store"), Some(16 << 20));
        let (_, mut workers) = Store::open_on(&Config::new(vec![device]), self).unwrap();
        let mut running = Running { machine: self, worker: workers.remove(0).start() };
        running.until(|worker| worker.is_ready());
        running
    }
}

struct Running<'a> {
    machine: &'a Machine,
    worker: Worker,
}

impl Running<'_> {
    fn until(&mut self, mut is_done: impl FnMut(&Worker) -> bool) {
        loop {
            let worked = self.worker.poll(self.machine.now(), &mut Events::default());
            if is_done(&self.worker) {
                return;
            } else if !worked {
                self.worker.idle();
            }
        }
    }

    /// One second passes, at the end of which the wall clock reads this.
    fn tick_to(&mut self, wall_seconds: u64) {
        let monotonic_us = self.machine.now().monotonic_us + 1_000_000;
        self.machine.now.set(Now { monotonic_us, wall_ms: wall_seconds * 1000 });
        self.until(|_| true);
    }

    fn find(&mut self, key: &str) -> Lookup {
        let mut lookup = self.worker.lookup(KeySpace::DEFAULT, key.as_bytes(), Want::Value, 0);
        self.until(|worker| worker.resolve(&mut lookup, key.as_bytes()));
        lookup
    }

    fn set(&mut self, key: &str, expiry: impl FnOnce(&Worker) -> Expiry) {
        let change = Change::Store(Attributes::new(0, expiry(&self.worker)), Body::Bytes(b"v"));
        let lookup = self.find(key);
        self.worker.commit(&lookup, key.as_bytes(), change, &mut Barrier::default()).unwrap();
    }

    fn set_for(&mut self, key: &str, seconds: u64) {
        self.set(key, |worker| worker.expiry_in(seconds as i64));
    }

    /// None for a miss.
    fn seconds_left(&mut self, key: &str) -> Option<u64> {
        let expiry = self.find(key).item()?.expiry;
        Some(self.worker.seconds_left(expiry).unwrap().into())
    }

    fn stop(self) {
        self.worker.close_on(self.machine).unwrap();
    }
}

#[test]
fn a_store_that_is_made_in_1970_keeps_its_items_when_the_clock_is_set() {
    for is_set_while_running in [true, false] {
        let machine = Machine::new();
        let mut store = machine.boot(IN_1970);
        store.set_for("k", 2 * HOUR);
        store.tick_to(if is_set_while_running { TODAY } else { IN_1970 + 1 });
        assert_eq!(store.seconds_left("k"), Some(2 * HOUR - 1));
        store.stop();

        let mut store = machine.boot(TODAY);
        assert_eq!(store.seconds_left("k"), Some(2 * HOUR - 1));
        store.set("dated", |worker| worker.expiry_at((TODAY + 3 * HOUR) as i64));
        store.stop();
        let mut store = machine.boot(TODAY + 2 * HOUR);
        assert_eq!(["k", "dated"].map(|key| store.seconds_left(key)), [None, Some(HOUR)]);
        store.stop();
    }
}

#[test]
fn an_outage_that_ends_in_1970_counts_once_the_clock_is_set() {
    for is_set_while_running in [true, false] {
        let machine = Machine::new();
        let mut store = machine.boot(TODAY);
        store.set_for("brief", HOUR);
        store.set_for("long", 3 * HOUR);
        store.stop();

        let mut store = machine.boot(IN_1970);
        store.tick_to(IN_1970 + 1);
        assert_eq!(store.seconds_left("brief"), Some(HOUR - 1));
        if is_set_while_running {
            store.tick_to(TODAY + 2 * HOUR);
        } else {
            store.stop();
            store = machine.boot(TODAY + 2 * HOUR);
        }
        assert_eq!(["brief", "long"].map(|key| store.seconds_left(key)), [None, Some(HOUR)]);
        store.stop();
    }
}

#[test]
fn a_clock_that_falls_back_to_1970_changes_no_time_to_live() {
    let machine = Machine::new();
    let mut store = machine.boot(TODAY);
    store.set_for("brief", 2);
    store.set_for("long", 2 * HOUR);
    (0..3).for_each(|second| store.tick_to(IN_1970 + second));
    store.set("dated", |worker| worker.expiry_at((TODAY + 2 * HOUR) as i64));
    let left = |store: &mut Running| ["brief", "long", "dated"].map(|key| store.seconds_left(key));
    assert_eq!(left(&mut store), [None, Some(2 * HOUR - 3), Some(2 * HOUR - 3)]);
    store.stop();

    let mut store = machine.boot(TODAY + HOUR);
    assert_eq!(left(&mut store), [None, Some(HOUR), Some(HOUR)]);
    store.stop();
}
