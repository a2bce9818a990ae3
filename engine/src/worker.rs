//! One core's share of a store, and the turn of its loop.
//!
//! The operations on keys are in `lookup.rs`, `commit.rs` and `large.rs`.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crate::clock::{Expiry, Now};
use crate::doorbell::Doorbell;
use crate::error::{Error, Result};
use crate::hash::KeyHash;
use crate::host::{Host, System};
use crate::io::{Io, Scheduler};
use crate::lane::{Lane, Turn};
use crate::memory::Prefetches;
use crate::shared::Shared;
use crate::store::Status;
use crate::task::{Task, step};
use crate::writer;
use crate::{reclaim, recovery, trimmer};

/// Devices are checked at least this often, and a delayed clearing is due on the second.
const SLEEP_US_MAX: u64 = 500_000;

/// A core that has not started yet. Send it to its thread, and start it there.
pub struct Core {
    // Declared first, so that the queues are dropped before the devices.
    queues: Vec<Scheduler>,
    store: Arc<Shared>,
    number: usize,
}

impl Core {
    pub(crate) fn new(store: Arc<Shared>, number: usize, queues: Vec<Scheduler>) -> Self {
        Self { queues, store, number }
    }

    /// What wakes this core from [`Worker::sleep`].
    pub fn doorbell(&self) -> Arc<Doorbell> {
        Arc::clone(&self.store.cores[self.number].doorbell)
    }

    /// Binds the core to the calling thread.
    pub fn start(self) -> Worker {
        let Worker { lanes, turn, .. } = self.start_bare();
        let mut chores: Vec<Task> = vec![Box::pin(recovery::help(lanes.clone()))];
        let mut writers: Vec<Task> = Vec::new();
        for lane in &lanes {
            chores.push(Box::pin(reclaim::run(lane.clone())));
            if Shared::writer_of(lane.number(), turn.store.cores.len()) == turn.core {
                writers.push(Box::pin(writer::run(lane.clone())));
                chores.push(Box::pin(trimmer::run(lane.clone())));
            }
        }
        Worker { chores, writers, lanes, turn }
    }

    /// Like [`Self::start`], but the core does no background work, not even a writer's.
    pub(crate) fn start_bare(self) -> Worker {
        let turn = Rc::new(Turn {
            core: self.number,
            now: Cell::default(),
            wake_at_us: Cell::new(0),
            again: Cell::new(true),
            waiting: Cell::new(false),
            recheck: Cell::new(false),
            stopping: Cell::new(false),
            ready: Cell::new(false),

            compressor: RefCell::default(),
            buckets_ahead: Prefetches::default(),
            copies_ahead: Prefetches::default(),
            store: self.store,
        });
        let lane = |(drive, queue)| Lane::new(Rc::clone(&turn), drive, Io::new(queue));
        let lanes: Vec<_> = self.queues.into_iter().enumerate().map(lane).collect();
        Worker { chores: Vec::new(), writers: Vec::new(), lanes, turn }
    }
}

/// What a turn brought.
#[derive(Debug, Default)]
pub struct Events {
    /// The tokens of lookups that are worth resolving again. The caller empties it.
    pub tokens: Vec<u64>,
    /// Whatever was [`Refusal::Busy`](crate::Refusal::Busy) or waited for a barrier is worth
    /// trying again.
    pub retry: bool,
}

/// A running core. No call blocks but [`Self::sleep`] and [`Self::close`].
pub struct Worker {
    chores: Vec<Task>,
    writers: Vec<Task>,
    pub(crate) lanes: Vec<Lane>,
    pub(crate) turn: Rc<Turn>,
}

impl Worker {
    /// Does the core's I/O and background work. Returns whether there was any.
    pub fn poll(&mut self, now: Now, events: &mut Events) -> bool {
        let (turn, store) = (&self.turn, &self.turn.store);
        turn.now.set(now);
        turn.wake_at_us.set(now.monotonic_us + SLEEP_US_MAX);
        turn.ready.set(store.recovery.is_ready());
        if self.is_ready() {
            store.clock.advance(now, |second| {
                store.drives.iter().for_each(|drive| drive.clear_if_due(second));
                store.tenants.iter().for_each(|tenants| tenants.clear_due(second));
            });
            store.hot.fit(store.footprint.bytes());
        }
        let woken = turn.waiting.get() && !store.cores[turn.core].is_waiting();
        if woken {
            turn.waiting.set(false);
        }
        events.retry = turn.recheck.take() || woken;
        let mut worked = turn.again.take() || events.retry;
        for lane in &self.lanes {
            worked |= lane.poll(&mut events.tokens);
        }
        for tasks in [&mut self.chores, &mut self.writers] {
            tasks.retain_mut(|task| step(task.as_mut()).is_pending());
        }
        worked
    }

    /// Whether recovery is over. Keys may not be looked up or changed before.
    pub fn is_ready(&self) -> bool {
        self.turn.ready.get()
    }

    /// Calls `wait` unless the core has work. It must return when the timeout is over or the
    /// [`Doorbell`] is readable, and may return sooner.
    pub fn sleep(&mut self, wait: impl FnOnce(Duration)) {
        if let Some(timeout) = self.may_sleep() {
            self.turn.store.cores[self.turn.core].doorbell.sleep_unless_rung(|| wait(timeout));
        }
    }

    /// For how long the core has nothing to do, unless its doorbell rings.
    pub(crate) fn may_sleep(&self) -> Option<Duration> {
        let turn = &self.turn;
        let idle = !turn.again.get()
            && !turn.recheck.get()
            && self.lanes.iter().all(|lane| lane.io().arm());
        idle.then(|| {
            let retries = self.lanes.iter().map(|lane| lane.io().wake_at_us());
            let wake_at_us = retries.fold(turn.wake_at_us.get(), u64::min);
            Duration::from_micros(wake_at_us.saturating_sub(turn.now.get().monotonic_us))
        })
    }

    /// The expiry that is `seconds` from now, which is at once if that is not above zero.
    pub fn expiry_in(&self, seconds: i64) -> Expiry {
        Expiry::after(self.turn.store.clock.seconds(), seconds)
    }

    /// How long is left until `expiry`, or none if that is never.
    pub fn seconds_left(&self, expiry: Expiry) -> Option<u32> {
        (expiry != Expiry::NEVER).then(|| expiry.0.saturating_sub(self.turn.store.clock.seconds()))
    }

    /// The expiry at a Unix time.
    pub fn expiry_at(&self, unix_seconds: i64) -> Expiry {
        self.expiry_in(unix_seconds.saturating_sub((self.turn.now.get().wall_ms / 1000) as i64))
    }

    /// Stops this core. The store is stopped cleanly, with everything durable, once all its cores
    /// have returned from this; some do not return until all have called it.
    pub fn close(self) -> Result<()> {
        self.close_on(&System)
    }

    pub(crate) fn close_on(mut self, host: &dyn Host) -> Result<()> {
        while !self.wind_down() {
            if !self.poll(host.now(), &mut Events::default()) && !self.wind_down() {
                self.idle();
            }
        }
        self.verdict()
    }

    /// Runs the core until `task` ends, and calls `each_turn` meanwhile. Returns none if recovery
    /// or a drive fails first.
    pub(crate) fn block_on<T>(
        &mut self,
        host: &dyn Host,
        task: impl Future<Output = T>,
        mut each_turn: impl FnMut(),
    ) -> Option<T> {
        let (mut task, store) = (std::pin::pin!(task), Arc::clone(&self.turn.store));
        loop {
            let worked = self.poll(host.now(), &mut Events::default());
            if matches!(store.recovery.status(), Status::Failed)
                || store.drives.iter().any(|drive| drive.has_failed())
            {
                return None;
            }
            if let std::task::Poll::Ready(output) = step(task.as_mut()) {
                return Some(output);
            }
            each_turn();
            if !worked {
                self.idle();
            }
        }
    }

    /// Sleeps on the doorbell alone.
    pub(crate) fn idle(&mut self) {
        let doorbell = Arc::clone(&self.turn.store.cores[self.turn.core].doorbell);
        self.sleep(|timeout| doorbell.wait(timeout));
    }

    /// Gives up background work. Returns whether the core has nothing left to poll for.
    pub(crate) fn wind_down(&mut self) -> bool {
        if !self.turn.stopping.replace(true) {
            self.chores.clear();
            self.turn.store.cores_running.fetch_sub(1, Ordering::SeqCst);
            self.turn.store.wake_all();
        }
        self.writers.is_empty() && !self.lanes.iter().any(|lane| lane.io().awaits_device())
    }

    pub(crate) fn verdict(&self) -> Result<()> {
        let store = &self.turn.store;
        let writes =
            |lane: &&Lane| Shared::writer_of(lane.number(), store.cores.len()) == self.turn.core;
        let failed = self.lanes.iter().filter(writes).find(|lane| lane.drive().has_failed());
        let failure = || failed.map(|lane| Error::Failed(lane.drive().name().to_owned()));
        store.recovery.take_error().or_else(failure).map_or(Ok(()), Err)
    }

    pub(crate) fn lane_of(&self, hash: KeyHash) -> &Lane {
        &self.lanes[self.turn.store.drive_of(hash)]
    }
}
