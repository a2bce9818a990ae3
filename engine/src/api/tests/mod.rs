//! A real store on clocks that move only when a test says so.

mod clock;
mod cores;
mod large;
mod marks;
mod reserved;
mod room;

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;

use super::store::Store;
use super::worker::{Events, Worker};
use crate::base::clock::{Expiry, Now};
use crate::base::config::Config;
use crate::base::device_spec::DeviceSpec;
use crate::base::error::Error;
use crate::base::ids::KeySpace;
use crate::device::host::{Host, System};
use crate::device::{Device, OpenOptions};
use crate::log::contents::Want;
use crate::ops::barrier::Barrier;
use crate::ops::commit::{Attributes, Body, Change};
use crate::ops::lookup::Lookup;
use crate::ops::refusal::Refusal;

const HOUR: u64 = 3600;
const TODAY: u64 = 1_800_000_000;

/// A real file, and clocks that move only when the test says so.
struct Machine {
    folder: TempDir,
    now: Cell<Now>,
}

impl Host for Machine {
    fn open(&self, spec: &DeviceSpec, options: OpenOptions) -> Result<Arc<dyn Device>, Error> {
        System.open(spec, options)
    }

    fn random(&self) -> Result<u64, Error> {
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
        self.boot_with(wall_seconds, |_| {})
    }

    fn boot_with(&self, wall_seconds: u64, configure: impl FnOnce(&mut Config)) -> Running<'_> {
        self.now.set(Now { wall_ms: wall_seconds * 1000, ..self.now() });
        let device = DeviceSpec::path(self.folder.path().join("store"), Some(16 << 20));
        let mut config = Config::new(vec![device]);
        configure(&mut config);
        let (_, mut workers) = Store::open_on(&config, self).unwrap();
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
        self.store(key, b"v", expiry(&self.worker)).unwrap();
    }

    fn store(&mut self, key: &str, value: &[u8], expiry: Expiry) -> Result<u64, Refusal> {
        self.change(key, Change::Store(Attributes::new(0, expiry), Body::Bytes(value)))
    }

    fn change(&mut self, key: &str, change: Change<'_>) -> Result<u64, Refusal> {
        let mut lookup = self.find(key);
        self.insist(|worker| match worker.resolve(&mut lookup, key.as_bytes()) {
            true => worker.commit(&lookup, key.as_bytes(), change, &mut Barrier::default()),
            false => Err(Refusal::Busy),
        })
    }

    fn insist<T>(
        &mut self,
        mut attempt: impl FnMut(&Worker) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let mut outcome = Err(Refusal::Busy);
        self.until(|worker| {
            outcome = attempt(worker);
            !matches!(outcome, Err(Refusal::Busy | Refusal::Conflict))
        });
        outcome
    }

    fn flush(&mut self) {
        let mut barrier = Barrier::default();
        self.worker.flush(&mut barrier);
        self.until(|worker| worker.reached(&mut barrier).is_ready());
    }

    fn wait(&mut self, seconds: u64) {
        let Now { monotonic_us, wall_ms } = self.machine.now();
        let (monotonic_us, wall_ms) =
            (monotonic_us + seconds * 1_000_000, wall_ms + seconds * 1000);
        self.machine.now.set(Now { monotonic_us, wall_ms });
        self.flush();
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
