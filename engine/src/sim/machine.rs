//! The simulated host: its clocks, its drives and their queues.

#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};

use super::disk::Disk;
use crate::base::clock::Now;
use crate::base::device_spec::DeviceSpec;
use crate::base::doorbell::Doorbell;
use crate::base::error::{Error, Result};
use crate::base::memory::{Array, Pages};
use crate::device::host::Host;
use crate::device::{
    Completion, Device, DeviceInfo, OpenOptions, Operation, Queue, QueueSetup, Region, Request,
};
use crate::format::journal::JournalRoot;

const LATENCY_US: std::ops::Range<u64> = 10..600;

/// A request that stalls for this long has hung its drive.
pub(super) const HANG_US: u64 = 200_000_000;

/// A time in which a disk loses nothing, but cannot be read.
#[derive(Clone, Copy)]
pub(super) struct Outage {
    pub disk: usize,
    pub until_us: u64,
    /// If set, the disk reports that it is disconnected, and its writes wait. Otherwise its reads
    /// just end with errors.
    pub is_disconnected: bool,
}

pub(super) struct State {
    pub random: Rng,
    pub now_us: u64,
    /// The wall clock when `now_us` was 0.
    pub wall_start_ms: u64,
    pub disks: Vec<Disk>,
    /// Requests finish without time passing, for the work that blocks before cores start.
    pub instant: bool,
    /// How many more requests finish before the power fails.
    pub fuse: Option<u32>,
    /// The chance in 1,000 that a read gives a transient error.
    pub read_error_permille: u32,
    pub outage: Option<Outage>,
    /// The next request takes this long.
    pub stall_us: Option<u64>,
    pub stalled_until_us: u64,
    queue_depth: usize,
    /// When each request in flight is due, and the doorbell to ring then.
    alarms: Vec<(u64, Arc<Doorbell>)>,
    /// Buffers are reused, because faulting in fresh pages would dominate the run time.
    spare_memory: Vec<(usize, Array<AtomicU8>)>,
}

impl State {
    pub fn now(&self) -> Now {
        Now { monotonic_us: self.now_us, wall_ms: self.wall_start_ms + self.now_us / 1000 }
    }

    pub fn has_power(&self) -> bool {
        self.fuse != Some(0)
    }

    /// Rings for the requests that are due, and returns when the next one is.
    pub fn ring_alarms(&mut self) -> u64 {
        self.alarms
            .extract_if(.., |(due_us, _)| *due_us <= self.now_us)
            .for_each(|(_, bell)| bell.ring());
        self.alarms.iter().map(|&(due_us, _)| due_us).min().unwrap_or(u64::MAX)
    }

    /// Ends a run of the process, whose queues must be gone.
    pub fn halt(&mut self, power_cut: bool) {
        self.alarms.clear();
        (self.fuse, self.stall_us, self.outage, self.stalled_until_us) = (None, None, None, 0);
        for disk in &mut self.disks {
            (disk.mishap, disk.failed) = (None, false);
            if power_cut { disk.lose_cache(&mut self.random) } else { disk.outlive_process() }
        }
    }

    fn outage_of(&self, disk: usize) -> Option<Outage> {
        self.outage.filter(|one| one.disk == disk && self.now_us < one.until_us && !self.instant)
    }

    fn perform(&mut self, disk: usize, flight: &mut Flight) -> io::Result<()> {
        let finished = self.fuse != Some(1);
        if !self.has_power() {
            return self.fail_for_power();
        }
        self.fuse = self.fuse.map(|left| left - 1);
        let outage = self.outage_of(disk);
        let (disk, random) = (&mut self.disks[disk], &mut self.random);
        let result = match &mut flight.request.operation {
            Operation::Read { .. } if outage.is_some_and(|outage| outage.is_disconnected) => {
                Err(io::ErrorKind::NotConnected.into())
            }
            Operation::Read { .. } if outage.is_some() => Err(io::Error::other("an outage")),
            Operation::Read { .. }
                if self.read_error_permille > 0
                    && random.u32(..1000) < self.read_error_permille =>
            {
                Err(io::Error::other("a passing error"))
            }
            Operation::Read { offset, buffer } => disk.read(*offset as usize, buffer),
            Operation::Write { offset, buffer } => {
                disk.write(*offset as usize, buffer, finished, random)
            }
            Operation::Flush if finished => disk.flush(flight.writes_before, random),
            // A blank drive is all zeros already.
            Operation::Discard { offset, bytes } if *bytes < 8 << 20 && disk.mishap.is_none() => {
                disk.write(*offset as usize, &vec![0; *bytes as usize], finished, random)
            }
            Operation::Flush | Operation::Discard { .. } => Ok(()),
        };
        if finished { result } else { self.fail_for_power() }
    }

    /// A real process would be gone. Here time jumps ahead, so that the engine's retries time out.
    fn fail_for_power(&mut self) -> io::Result<()> {
        self.now_us += 1_000_000;
        Err(io::Error::other("the power is off"))
    }
}

#[derive(Clone)]
pub(super) struct Machine(Arc<Mutex<State>>);

impl Machine {
    pub fn new(mut random: Rng, disks: usize, disk_bytes: usize) -> Self {
        Self(Arc::new(Mutex::new(State {
            disks: (0..disks).map(|_| Disk::new(disk_bytes, &mut random)).collect(),
            queue_depth: [2, 16, 256][random.usize(..3)],
            random,
            now_us: 1,
            wall_start_ms: 1_800_000_000_000,
            instant: true,
            fuse: None,
            read_error_permille: 0,
            outage: None,
            stall_us: None,
            stalled_until_us: 0,
            alarms: Vec::new(),
            spare_memory: Vec::new(),
        })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    /// A disk's name is its number.
    pub fn spec(disk: usize) -> DeviceSpec {
        DeviceSpec::path(disk.to_string(), None)
    }
}

impl Host for Machine {
    fn open(&self, spec: &DeviceSpec, _: OpenOptions) -> Result<Arc<dyn Device>> {
        let (name, state) = (spec.to_string(), self.state());
        let number: usize = name.parse().expect("a disk's number");
        let disk = &state.disks[number];
        if !disk.present {
            return Err(Error::Unavailable(format!("{name} has gone")));
        }
        let info = DeviceInfo {
            name,
            backend: "simulated",
            size_bytes: disk.bytes.len() as u64,
            sector_bytes: disk.sector_bytes as u32,
            volatile_cache: disk.volatile_cache,
            shared: disk.shared,
            times_out: false,
            discards: disk.discards,
            overhead_bytes: 0,
        };
        Ok(Arc::new(Drive { machine: self.clone(), number, info }))
    }

    fn random(&self) -> Result<u64> {
        Ok(self.state().random.u64(1..))
    }

    fn now(&self) -> Now {
        self.state().now()
    }

    fn sleep(&self, duration: Duration) {
        self.state().now_us += duration.as_micros() as u64;
    }
}

struct Drive {
    machine: Machine,
    number: usize,
    info: DeviceInfo,
}

/// Gives a region's memory back to the machine.
struct Loan(Machine, Option<(usize, Array<AtomicU8>)>);

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.state().spare_memory.extend(self.1.take());
    }
}

impl Device for Drive {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<Region> {
        let spare =
            self.machine.state().spare_memory.extract_if(.., |(size, _)| *size == bytes).next();
        let (_, mapping) =
            spare.unwrap_or_else(|| (bytes, Array::zeroed(bytes, Pages::Small).expect("memory")));
        let start = mapping.start();
        // SAFETY: the mapping is aligned and initialised, and the loan keeps it from all others.
        Ok(unsafe {
            Region::new(start, bytes, Box::new(Loan(self.machine.clone(), Some((bytes, mapping)))))
        })
    }

    fn queue(&self, setup: QueueSetup<'_>) -> Result<Box<dyn Queue>> {
        let (machine, disk) = (self.machine.clone(), self.number);
        Ok(Box::new(SimulatedQueue {
            machine,
            disk,
            doorbell: setup.doorbell,
            flights: Vec::new(),
        }))
    }

    fn is_disconnected(&self) -> bool {
        self.info.shared
            && self.machine.state().outage_of(self.number).is_some_and(|one| one.is_disconnected)
    }

    fn now_us(&self) -> u64 {
        self.machine.state().now_us
    }

    fn next_data(&self, offset: u64) -> Option<u64> {
        let is_blank = self.machine.state().disks[self.number].blank;
        // Before a format has finished, only the superblocks can have been written.
        [0, JournalRoot::ANCHOR.0].into_iter().find(|&start| !is_blank && start >= offset)
    }
}

struct Flight {
    due_us: u64,
    /// How many writes had finished when this was submitted.
    writes_before: u64,
    request: Request,
}

/// A queue. A request takes effect when it finishes, as late as a device could make it.
struct SimulatedQueue {
    machine: Machine,
    disk: usize,
    doorbell: Arc<Doorbell>,
    flights: Vec<Flight>,
}

impl Queue for SimulatedQueue {
    fn submit(&mut self, request: Request) -> std::result::Result<(), Request> {
        let state = &mut *self.machine.state();
        if self.flights.len() >= state.queue_depth {
            return Err(request);
        }
        let waits = |outage: &Outage| {
            outage.is_disconnected && !matches!(request.operation, Operation::Read { .. })
        };
        let start_us =
            state.outage_of(self.disk).filter(waits).map_or(state.now_us, |one| one.until_us);
        let mut due_us = start_us + state.random.u64(LATENCY_US);
        if let Some(stall_us) = state.stall_us.take() {
            state.disks[self.disk].failed |= stall_us == HANG_US;
            due_us += stall_us;
            state.stalled_until_us = state.stalled_until_us.max(due_us);
        }
        if !state.instant {
            state.alarms.push((due_us, Arc::clone(&self.doorbell)));
        }
        let flight = Flight { due_us, writes_before: state.disks[self.disk].writes, request };
        self.flights.insert(self.flights.partition_point(|other| other.due_us <= due_us), flight);
        Ok(())
    }

    fn poll(&mut self, done: &mut Vec<Completion>) {
        if self.flights.is_empty() {
            return;
        }
        let state = &mut *self.machine.state();
        let due =
            self.flights.partition_point(|flight| state.instant || flight.due_us <= state.now_us);
        for mut flight in self.flights.drain(..due) {
            let result = state.perform(self.disk, &mut flight);
            done.push(Completion { request: flight.request, result });
        }
    }

    fn arm(&mut self) -> bool {
        !self.machine.state().instant
    }
}

impl Drop for SimulatedQueue {
    /// The process has died. The writes that it had submitted may yet land.
    fn drop(&mut self) {
        let state = &mut *self.machine.state();
        for flight in &self.flights {
            if let Operation::Write { offset, buffer } = &flight.request.operation
                && state.has_power()
                && state.random.bool()
            {
                let _ = state.disks[self.disk].write(
                    *offset as usize,
                    buffer,
                    false,
                    &mut state.random,
                );
            }
        }
    }
}
