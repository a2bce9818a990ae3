//! A core's loop: poll the sockets, serve, poll the device, serve. Nothing in it blocks but the
//! sleep of a core that has nothing to do.

mod catching_up;
mod connection_set;
mod handover;
mod history;
mod loan;
mod stalls;
mod timeouts;
mod turn_timer;

use std::cell::Cell;
use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use catching_up::Watch;
use connection_set::ConnectionSet;
use core_affinity::CoreId;
use handover::Draining;
pub use handover::Handed;
use loan::Loan;
use stalls::Stalls;
use turn_timer::TurnTimer;
use windrow_engine::nonblocking::{Events, Now, UnstartedWorker, Worker};

use crate::access::Session;
use crate::access::tenants::Registry;
use crate::command::Context;
use crate::connection::{Connection, SparePipelines, Suspended};
use crate::history::Archivist;
use crate::instance::{CoreHandle, Drain, Instance, NewConnection};
use crate::metrics::{Activity, ConnectionInfo};
use crate::net::buffers::BufferPool;
use crate::net::listen::Service;
use crate::net::{
    Epoll, Net, NetKind, RECEIVE_BYTES, Readiness, ReceiveLimit, Uring, WithTls, WithUdp,
};
use crate::process::heap;
use crate::storage::reserved::TOKEN;
use crate::traffic::Samplers;

/// A core keeps polling this long after its last work, because sleeping and waking cost about as
/// much.
const SPIN_US: u64 = 50;
/// This many connections are parsed before any of them is served.
const GROUP_CONNECTIONS: usize = 8;
/// After serving for this long, the core looks at its sockets and devices again.
const SERVE_US: u64 = 150;
/// How often stalled connections are looked for, while memory is short.
const STALL_PERIOD_US: u64 = 1_000_000;
/// How often idle connections are looked for, if they have a timeout.
const IDLE_PERIOD_US: u64 = 250_000;
/// How often throttled connections are tried again.
const THROTTLE_PERIOD_US: u64 = 500;
/// How long clients have to take their last replies when the server stops.
const DRAIN_US: u64 = 1_000_000;

/// What a core starts with.
pub struct Start {
    pub number: usize,
    pub cpu: Option<CoreId>,
    pub engine: UnstartedWorker,
    pub net: NetKind,
    /// Its share of the connections from before an upgrade.
    pub inherited: Vec<(NewConnection, Suspended)>,
}

/// The body of a core's thread. Returns its connections if it ends for an upgrade.
pub fn run(instance: &Instance, start: Start) -> Result<Vec<Handed>> {
    let Start { number, cpu, engine, net, inherited } = start;
    if let Some(cpu) = cpu.filter(|&cpu| !core_affinity::set_for_current(cpu)) {
        tracing::warn!("cannot pin core {number} to CPU {}; it runs unpinned", cpu.id);
    }
    let handle = instance.cores.handle(number);
    let mut worker = engine.start();
    let limit = Rc::new(Cell::new(RECEIVE_BYTES));
    let served = match net {
        NetKind::Uring => {
            let count = 1 << (share_bytes(instance) / 8 / RECEIVE_BYTES).clamp(4, 128).ilog2();
            let net = Uring::new(Arc::clone(&handle.doorbell), count, Rc::clone(&limit));
            let ring_bytes = usize::from(count) * RECEIVE_BYTES;
            let core = net.and_then(|net| Core::new(instance, number, (net, limit), ring_bytes));
            serve(instance, core, inherited, &mut worker)
        }
        NetKind::Epoll => {
            let net = Epoll::new(&handle.doorbell, Rc::clone(&limit));
            let core = net.and_then(|net| Core::new(instance, number, (net, limit), 0));
            serve(instance, core, inherited, &mut worker)
        }
    };
    instance.cores.stop();
    instance.access.tenants.iter().for_each(Registry::note_core_stopped);
    worker.close()?;
    served.context("cannot set a core's sockets up (raise `ulimit -l`, or use `--net epoll`)")
}

fn serve<N: Net>(
    instance: &Instance,
    mut core: io::Result<Core<'_, N>>,
    inherited: Vec<(NewConnection, Suspended)>,
    worker: &mut Worker,
) -> io::Result<Vec<Handed>> {
    if let Ok(core) = &mut core {
        core.resume_connections(inherited, worker);
    }
    // Reclaim must not run before every large value that is under way is pinned again.
    instance.cores.await_all();
    core.map(|core| core.run(worker))
}

/// One core's share of the memory for connections.
fn share_bytes(instance: &Instance) -> usize {
    instance.store.spare_bytes() / instance.cores.count()
}

struct Core<'a, N> {
    instance: &'a Instance,
    handle: &'a CoreHandle,
    number: usize,
    net: WithTls<WithUdp<'a, N>>,
    /// Indexed by socket id. A [`ConnectionSet`] may hold an id that has since been closed or
    /// reused, which is harmless: the connection merely gets a turn that it did not need.
    connections: Vec<Option<Box<Connection>>>,
    /// When each connection last had a turn.
    served_at_us: Vec<u64>,
    opened_at_us: Vec<u64>,
    buffers: BufferPool,
    spare_pipelines: SparePipelines,
    /// The store's spare memory when those two were last sized, and what the network keeps of the
    /// core's share.
    spare_bytes: usize,
    net_bytes: usize,
    draining: Draining,
    readiness: Readiness,
    receive_limit: ReceiveLimit,
    loan: Loan,
    stalls: Stalls,
    watch: Watch,
    runnable: ConnectionSet,
    await_engine: ConnectionSet,
    await_time: ConnectionSet,
    /// The connections that have sent `watch`.
    watchers: Vec<usize>,
    samplers: Samplers,
    archivist: Option<Box<Archivist>>,
    throttle_check_at_us: u64,
    /// The registry's count of revocations when the core last looked for revoked logins.
    revocations: u64,
    now_us: u64,
    stall_check_at_us: u64,
    idle_check_at_us: u64,
    /// Roughly when recovery ended. Login timeouts start no earlier, since no client was served
    /// before.
    ready_at_us: u64,
}

impl<'a, N: Net> Core<'a, N> {
    fn new(
        instance: &'a Instance,
        number: usize,
        (mut net, receive_limit): (N, ReceiveLimit),
        ring_bytes: usize,
    ) -> io::Result<Self> {
        let handle = instance.cores.handle(number);
        let readiness = Readiness::new()?;
        net.wake_on(readiness.as_fd())?;
        let net = WithUdp::new(
            net,
            &instance.udp_sockets,
            share_bytes(instance).saturating_sub(ring_bytes),
        )?;
        let mut core = Self {
            spare_bytes: 0,
            net_bytes: ring_bytes + net.limit_bytes(),
            draining: Draining::default(),
            instance,
            handle,
            number,
            net: WithTls::new(net, Rc::clone(&receive_limit)),
            await_time: ConnectionSet::default(),
            watchers: Vec::new(),
            samplers: Samplers::new(instance.cores.count()),
            archivist: (number == 0 && instance.history.is_some()).then(Box::default),
            throttle_check_at_us: 0,
            revocations: 0,
            opened_at_us: Vec::new(),
            connections: Vec::new(),
            served_at_us: Vec::new(),
            buffers: BufferPool::new(0),
            spare_pipelines: SparePipelines::new(0),
            readiness,
            receive_limit,
            loan: Loan::default(),
            stalls: Stalls::default(),
            watch: Watch::default(),
            runnable: ConnectionSet::default(),
            await_engine: ConnectionSet::default(),
            now_us: Now::read().monotonic_us(),
            stall_check_at_us: 0,
            idle_check_at_us: 0,
            ready_at_us: u64::MAX,
        };
        core.size_buffers();
        Ok(core)
    }

    /// Follows the memory limit. The network's buffers stay as the start has made them.
    #[cold]
    fn size_buffers(&mut self) {
        self.spare_bytes = self.instance.store.spare_bytes();
        let share_bytes = self.spare_bytes / self.instance.cores.count();
        let bytes = share_bytes.saturating_sub(self.net_bytes).max(share_bytes / 4);
        self.buffers.set_limit(bytes - bytes / 8);
        self.spare_pipelines = SparePipelines::new(bytes / 8);
        heap::trim();
    }

    fn run(mut self, worker: &mut Worker) -> Vec<Handed> {
        let mut events = Events::default();
        let mut worked_at_us = 0;
        let (mut drain_until_us, mut timer) = (None, TurnTimer::default());
        loop {
            let now = Now::read();
            self.now_us = now.monotonic_us();
            if let Some(turn_us) =
                worker.is_ready().then(|| timer.begin_turn(self.now_us)).flatten()
            {
                self.handle.note_turn_length(turn_us);
            }
            let mut worked = worker.poll(now, &mut events);
            let tokens = events.tokens.drain(..).filter(|&token| token != TOKEN);
            tokens.for_each(|id| self.runnable.add(id as usize));
            if events.retry {
                self.await_engine.drain().for_each(|id| self.runnable.add(id));
            }
            worked |= self.catch_up(worker);
            self.check_tenants();
            self.keep_history(worker);
            if self.spare_bytes != self.instance.store.spare_bytes() {
                self.size_buffers();
            }
            worked |= self.take_new_connections();
            worked |= self.serve(worker);
            self.poll_sockets(Duration::ZERO);
            self.loan.adjust(&mut self.buffers.budget, &self.instance.store, self.now_us);
            self.close_stalled();
            self.close_idle(worker);
            let drain = self.instance.cores.drain();
            if drain != Drain::Nothing || drain != self.draining.drain {
                self.drain(drain);
            }
            self.wake_watchers();
            // Only serving frees memory after this, so the core never sleeps on a queue that could move.
            self.buffers.budget.admit(|id| self.runnable.add(id));
            worked |= self.serve(worker);
            // The entries of this turn's changes then share their flush.
            worked |= self.catch_up(worker);
            self.handle.finish_turn(self.buffers.bytes());

            if self.instance.cores.is_stopping() {
                if self.instance.cores.is_handing_over() {
                    self.close_history(worker);
                    self.close_record(worker);
                    return self.suspend_connections();
                }
                let until_us = *drain_until_us.get_or_insert_with(|| self.stop_receiving());
                let drained = self.handle.connections() == 0 && self.net.plain.is_quiet();
                if drained || !worker.is_ready() || self.now_us >= until_us {
                    self.close_history(worker);
                    self.close_record(worker);
                    return Vec::new();
                }
            } else if worked {
                worked_at_us = self.now_us;
            } else if self.now_us - worked_at_us >= SPIN_US {
                let is_pressed = self.buffers.budget.is_short() || self.loan.is_open();
                let most = match self.instance.limits.idle_timeout {
                    _ if !self.await_time.is_empty() => Duration::from_micros(THROTTLE_PERIOD_US),
                    Some(_) => Duration::from_micros(IDLE_PERIOD_US),
                    None if is_pressed => Duration::from_micros(STALL_PERIOD_US),
                    None => Duration::MAX,
                };
                let most = most.min(self.sleep_max());
                worker.sleep(|timeout| self.poll_sockets(timeout.min(most)));
            }
        }
    }

    /// Takes on new connections and UDP requests. Returns whether there were any.
    fn take_new_connections(&mut self) -> bool {
        let mut any = false;
        while let Some(connection) = self.handle.take_connection() {
            any = true;
            self.add_socket(connection);
        }
        while let Some(id) = self.net.plain.next_exchange() {
            self.open(id, Service { tls: None, protocol: self.instance.limits.protocol }, false);
            any = true;
        }
        any
    }

    /// Returns the connection's id, unless it cannot be served.
    fn add_socket(&mut self, connection: NewConnection) -> Option<usize> {
        let NewConnection { socket, service, is_surplus } = connection;
        let peer = ConnectionInfo::new(&socket, self.now_us);
        let added = match self.instance.tls.as_ref().zip(service.tls) {
            Some((tls, verify)) => self.net.add_secure(socket, tls.config(verify)),
            None => self.net.add(socket),
        };
        let added = added.inspect_err(|cause| {
            tracing::warn!("cannot serve a new connection: {cause}");
            self.handle.connection_closed();
        });
        let id = added.ok()?;
        self.handle.connection_table.add(id, peer);
        self.open(id, service, is_surplus);
        Some(id)
    }

    fn open(&mut self, id: usize, service: Service, is_surplus: bool) {
        let len = self.connections.len().max(id + 1);
        self.connections.resize_with(len, || None);
        self.served_at_us.resize(len, 0);
        self.opened_at_us.resize(len, 0);
        self.opened_at_us[id] = self.now_us;
        self.buffers.budget.open(id);
        self.readiness.reset(id);
        let session =
            if is_surplus { Session::Surplus } else { self.instance.access.first_session() };
        self.connections[id] = Some(Box::new(Connection::new(session, service)));
        self.runnable.add(id);
    }

    fn poll_sockets(&mut self, timeout: Duration) {
        self.receive_limit.set(self.buffers.budget.receive_bytes());
        self.net.poll(timeout, |id, event| {
            if let Some(connection) = &mut self.connections[id] {
                let session = connection.session().clone();
                let counters = self.handle.counters_for(&session, self.number);
                let buffers = &mut self.buffers;
                connection.handle(id, event, self.instance, counters, buffers, self.now_us);
                self.receive_limit.set(buffers.budget.receive_bytes());
                self.runnable.add(id);
            }
        });
        self.readiness.poll(|id| self.runnable.add(id));
    }

    /// Gives the runnable connections a turn each, in order, for a limited time. Returns whether there
    /// were any. Until recovery is over none is served, so its requests wait in its socket.
    fn serve(&mut self, worker: &Worker) -> bool {
        if self.runnable.is_empty() || !worker.is_ready() {
            return false;
        }
        let now_us = Now::read().monotonic_us();
        if !self.may_serve(now_us) {
            return false;
        }
        let until_us = now_us + SERVE_US;
        for served in 0..self.runnable.len() {
            if served % GROUP_CONNECTIONS == 0 {
                for id in self.runnable.iter().take(GROUP_CONNECTIONS) {
                    if let Some(connection) = &mut self.connections[id] {
                        connection.borrow_pipeline(&mut self.spare_pipelines);
                        connection.parse_ahead(
                            id,
                            self.instance,
                            worker,
                            &self.buffers,
                            self.now_us,
                        );
                    }
                }
            }
            let id = self.runnable.pop().expect("serving takes none away");
            self.serve_one(id, worker);
            if Now::read().monotonic_us() >= until_us {
                break;
            }
        }
        true
    }

    fn serve_one(&mut self, id: usize, worker: &Worker) {
        let Some(connection) = &mut self.connections[id] else { return };
        self.served_at_us[id] = self.now_us;
        let session = &connection.session().clone();
        let mut cx = Context {
            worker,
            instance: self.instance,
            core: self.number,
            session,
            counters: self.handle.counters_for(session, self.number),
            latency: self.instance.history.is_some().then_some(&self.handle.latency),
            sampler: self.samplers.of(session.key_space(), self.now_us),
            buffers: &mut self.buffers,
            now_us: self.now_us,
        };
        let sockets = (&mut self.net, &mut self.readiness);
        let needs = connection.serve(id, &mut cx, sockets, &mut self.spare_pipelines);
        if needs.close {
            return self.close(id);
        }
        if connection.is_watching() && !self.watchers.contains(&id) {
            self.watchers.push(id);
        }
        self.handle.connection_table.update(id, connection.activity(), self.now_us);
        let sets = [&mut self.runnable, &mut self.await_engine, &mut self.await_time];
        for (set, needed) in sets.into_iter().zip([needs.turn, needs.engine, needs.time]) {
            if needed {
                set.add(id);
            }
        }
    }

    /// Gives a turn to the connections that a tenant's rate has held back, and to those whose
    /// credential has been revoked, which then close.
    fn check_tenants(&mut self) {
        let Some(tenants) = &self.instance.access.tenants else { return };
        if self.now_us >= self.throttle_check_at_us + THROTTLE_PERIOD_US {
            self.throttle_check_at_us = self.now_us;
            // The first connection served uses up what the rate allows, so they take turns at being
            // first.
            self.await_time.rotate();
            self.await_time.drain().for_each(|id| self.runnable.add(id));
        }
        let revocations = tenants.revocations();
        if std::mem::replace(&mut self.revocations, revocations) != revocations {
            for (id, connection) in self.connections.iter().enumerate() {
                if connection.as_ref().is_some_and(|connection| connection.session().is_revoked()) {
                    self.runnable.add(id);
                }
            }
        }
    }

    fn wake_watchers(&mut self) {
        for &id in &self.watchers {
            // One that waits for memory or for its tenant's rate gets its turn from those.
            let is_due = |one: &Connection| one.has_events() && one.activity() == Activity::Idle;
            if self.connections[id].as_deref().is_some_and(is_due) {
                self.runnable.add(id);
            }
        }
    }

    /// Stops taking requests. Returns the deadline for sending the replies to those already taken.
    fn stop_receiving(&mut self) -> u64 {
        self.net.plain.stop_receiving();
        for (id, connection) in self.connections.iter_mut().enumerate() {
            if let Some(connection) = connection {
                connection.stop_receiving();
                self.runnable.add(id);
            }
        }
        self.now_us + DRAIN_US
    }

    fn close(&mut self, id: usize) {
        if let Some(connection) = self.connections[id].take() {
            if let Some((certificate, fault)) = connection.refused_certificate() {
                self.handle.counters.auth_errors.add(1);
                let from = self.handle.connection_table.remote(id);
                self.instance.access.audit_refused_certificate(certificate, fault, &from);
            }
            self.handle.connection_table.remove(id);
            self.buffers.budget.close(id);
            self.readiness.reset(id);
            self.stalls.forget(id);
            self.watchers.retain(|&other| other != id);
            self.draining.connections.remove(&id);
            self.net.close(id, &[]);
            if self.net.plain.is_stream(id) {
                self.handle.connection_closed();
            }
        }
    }
}
