//! One run of the engine: its cores and clients, interleaved at random on simulated time.
//!
//! A core that says it may sleep is not polled again until its doorbell rings or its time is up, so
//! a lost wake-up shows up as a missed deadline.

use super::client::{Client, Intent, Wait};
use super::oracle::Oracle;
use super::tenants::DELAYING;
use crate::api::store::Status;
use crate::api::worker::{Events, UnstartedWorker, Worker};
use crate::base::clock::Expiry;
use crate::log::contents::Want;
use crate::ops::item::Item;

/// A request that takes this long counts as hung. No injected stall lasts that long.
const PATIENCE_US: u64 = 120_000_000;

struct Thread {
    worker: Worker,
    asleep_until_us: u64,
}

pub(super) struct Process {
    // Declared first, so that lookups are dropped before their cores.
    pub clients: Vec<Option<Client>>,
    threads: Vec<Thread>,
    events: Events,
}

impl Process {
    pub fn new(cores: Vec<UnstartedWorker>, clients: usize) -> Self {
        Self {
            clients: (0..clients).map(|_| None).collect(),
            threads: cores
                .into_iter()
                .map(|core| Thread { worker: core.start(), asleep_until_us: 0 })
                .collect(),
            events: Events::default(),
        }
    }

    pub fn worker(&self) -> &Worker {
        &self.threads[0].worker
    }

    /// Gives a request to an idle client, on any core. Returns false if none is idle.
    pub fn begin(
        &mut self,
        oracle: &Oracle,
        request: impl FnOnce(&Worker) -> (usize, Intent),
    ) -> bool {
        let Some(token) = self.clients.iter().position(Option::is_none) else { return false };
        let core = oracle.machine.state().random.usize(..self.threads.len());
        let thread = &mut self.threads[core];
        let (key, intent) = request(&thread.worker);
        self.clients[token] =
            Some(Client::start(&thread.worker, oracle, token as u64, key, intent));
        thread.asleep_until_us = 0;
        true
    }

    pub fn is_idle(&self) -> bool {
        self.clients.iter().all(Option::is_none)
    }

    /// Lets one core or client do one thing. If none can, time moves on, but not past `limit_us`.
    pub fn step(&mut self, oracle: &mut Oracle, limit_us: u64) {
        let mut state = oracle.machine.state();
        state.now_us += state.random.u64(..20);
        let next_alarm_us = state.ring_alarms();
        for thread in &mut self.threads {
            if thread.worker.core().doorbell().take_ring() {
                thread.asleep_until_us = 0;
            }
        }
        let cores = self.threads.iter().map(|thread| thread.asleep_until_us <= state.now_us);
        let clients = self
            .clients
            .iter()
            .map(|client| client.as_ref().is_some_and(|one| one.wait == Wait::Nothing));
        let runnable: arrayvec::ArrayVec<_, 32> =
            cores.chain(clients).enumerate().filter_map(|(n, can)| can.then_some(n)).collect();
        let Some(&actor) = state.random.choice(&runnable) else {
            let wake_us = self
                .threads
                .iter()
                .map(|thread| thread.asleep_until_us)
                .fold(next_alarm_us, u64::min);
            state.now_us = wake_us.min(limit_us).max(state.now_us);
            oracle.now_us = state.now_us;
            return;
        };
        let now = state.now();
        drop(state);
        oracle.now_us = now.monotonic_us;
        match actor.checked_sub(self.threads.len()) {
            Some(token) => self.step_client(token, oracle),
            None => {
                let thread = &mut self.threads[actor];
                let worked = thread.worker.poll(now, &mut self.events);
                let sleep = (!worked).then(|| thread.worker.may_sleep()).flatten();
                thread.asleep_until_us =
                    sleep.map_or(0, |timeout| now.monotonic_us + timeout.as_micros() as u64);
                self.wake_clients(actor, oracle);
                self.follow_clock(oracle);
                oracle.note_wiped_disks();
            }
        }
    }

    /// Runs until `done`, or for `steps` at most. Returns whether it was done.
    pub fn run_until(
        &mut self,
        oracle: &mut Oracle,
        steps: usize,
        mut done: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        let deadline_us = oracle.machine.state().now_us + PATIENCE_US;
        for _ in 0..steps {
            if done(self) {
                return true;
            }
            self.step(oracle, u64::MAX);
            assert!(oracle.now_us < deadline_us, "the store hangs");
        }
        false
    }

    /// Lets time pass with no new requests.
    pub fn rest(&mut self, oracle: &mut Oracle, duration_us: u64) {
        let until_us = oracle.now_us + duration_us;
        while oracle.now_us < until_us {
            self.step(oracle, until_us);
        }
    }

    /// Returns whether the store became ready within `steps`.
    pub fn recover(&mut self, oracle: &mut Oracle, steps: usize) -> bool {
        self.run_until(oracle, steps, |process| match process.worker().store().status() {
            Status::Failed => panic!("recovery failed: {:?}", process.worker().outcome()),
            status => matches!(status, Status::Ready),
        })
    }

    /// Returns whether the store stopped within `steps`.
    pub fn stop(&mut self, oracle: &mut Oracle, steps: usize) -> bool {
        self.clients.fill_with(|| None);
        self.threads.iter_mut().for_each(|thread| thread.asleep_until_us = 0);
        self.run_until(oracle, steps, |process| {
            let stopped = process.threads.iter_mut().map(|thread| thread.worker.wind_down());
            stopped.filter(|&stopped| !stopped).count() == 0
        })
    }

    /// Passes each key's item to `look`. Meanwhile requests finish instantly, and the clock stands
    /// still.
    pub fn audit(
        &mut self,
        oracle: &mut Oracle,
        want: impl Fn(&Oracle, usize) -> Want,
        mut look: impl FnMut(&mut Oracle, usize, Option<&Item<'_>>, Want),
    ) {
        let (now, read_errors) = {
            let state = &mut *oracle.machine.state();
            state.instant = true;
            (state.now(), std::mem::take(&mut state.read_error_permille))
        };
        self.threads[0].worker.poll(now, &mut self.events);
        self.follow_clock(oracle);
        let Thread { worker, asleep_until_us } = &mut self.threads[0];
        for key in 0..oracle.model.len() {
            let (name, want) = (oracle.name_of(key), want(oracle, key));
            let Some(space) = oracle.space_of(key) else {
                look(oracle, key, None, want);
                continue;
            };
            let mut lookup = worker.lookup(space, &name, want, 0);
            while !worker.resolve(&mut lookup, &name) {
                // Only the queues are polled, so that reclaim changes nothing under the audit.
                for cx in worker.drives() {
                    cx.io().skip_pauses();
                    cx.io().poll(now.monotonic_us, cx.counters(), &mut self.events.tokens);
                }
            }
            look(oracle, key, lookup.item().as_ref(), want);
        }
        *asleep_until_us = 0;
        self.events.tokens.clear();
        let state = &mut *oracle.machine.state();
        (state.instant, state.read_error_permille) = (false, read_errors);
    }

    fn step_client(&mut self, token: usize, oracle: &mut Oracle) {
        let client = self.clients[token].as_mut().expect("it is runnable");
        let thread = &mut self.threads[client.core];
        client.step(&thread.worker, oracle);
        thread.asleep_until_us = 0;
        self.clients[token].take_if(|client| client.wait == Wait::Done);
    }

    fn wake_clients(&mut self, core: usize, oracle: &Oracle) {
        for (token, client) in (0..).zip(&mut self.clients) {
            let Some(client) = client.as_mut().filter(|client| client.core == core) else {
                continue;
            };
            assert!(oracle.now_us < client.started_at_us + PATIENCE_US, "a request hangs");
            if (client.wait == Wait::Retry && self.events.retry)
                || (client.wait == Wait::Read && self.events.tokens.contains(&token))
            {
                client.wait = Wait::Nothing;
            }
        }
        self.events.tokens.clear();
    }

    fn follow_clock(&self, oracle: &mut Oracle) {
        if !self.worker().is_ready() || self.worker().core().is_stopping() {
            return;
        }
        let keys = oracle.neighbours(DELAYING);
        let (model, seconds) = (&mut oracle.model, self.worker().state().clock().seconds());
        assert!(seconds >= model.seconds, "the store's clock went back");
        model.seconds = seconds;
        if model.clear_at.has_passed(seconds) {
            (model.clear_at, oracle.cleared_at_us) = (Expiry::NEVER, oracle.now_us);
            let number = model.clear(keys.clone(), oracle.now_us);
            model.make_all_durable(keys, number);
        }
    }
}
