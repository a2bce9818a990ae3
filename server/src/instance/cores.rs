//! The cores as other threads see them: handing them connections, waking them and stopping them.
//!
//! A core is a thread that serves its own connections. It may be pinned to one CPU.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};
use std::sync::{Arc, Barrier};

use crossbeam_queue::ArrayQueue;
use windrow_engine::metrics::Counter;
use windrow_engine::nonblocking::Doorbell;

use crate::access::Session;
use crate::metrics::{ConnectionTable, Counters, Latency};
use crate::net::listen::Service;

/// How many accepted connections may wait for one core.
const QUEUED_CONNECTIONS_MAX: usize = 1024;

const RUNNING: u8 = 0;
const STOPPING: u8 = 1;
const HANDING_OVER: u8 = 2;

/// What the cores bring to an end before an upgrade in place, because it cannot be handed over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Drain {
    #[default]
    Nothing,
    /// The TLS connections that are in the middle of a request, which may take long.
    Busy,
    /// Every TLS connection, and every request over UDP.
    Everything,
}

/// An accepted socket on its way to a core.
#[derive(Debug)]
pub struct NewConnection {
    pub socket: OwnedFd,
    pub service: Service,
    /// It is beyond `-c`, and was let in because it may be a peer's.
    pub is_surplus: bool,
}

/// The part of one core that other threads use.
pub struct CoreHandle {
    queue: ArrayQueue<NewConnection>,
    /// Includes the connections in `queue`, so that a burst is spread evenly and obeys `-c`.
    connections: AtomicUsize,
    buffer_bytes: AtomicUsize,
    turns: Counter,
    longest_turn_us: AtomicU64,
    /// The [`Drain`] that it has completed.
    drained: AtomicU8,
    pub doorbell: Arc<Doorbell>,
    pub counters: Counters,
    pub latency: Latency,
    pub connection_table: ConnectionTable,
}

impl CoreHandle {
    fn new(doorbell: Arc<Doorbell>) -> Self {
        Self {
            queue: ArrayQueue::new(QUEUED_CONNECTIONS_MAX),
            connections: AtomicUsize::new(0),
            buffer_bytes: AtomicUsize::new(0),
            turns: Counter::default(),
            longest_turn_us: AtomicU64::new(0),
            drained: AtomicU8::new(Drain::Nothing as u8),
            doorbell,
            counters: Counters::default(),
            latency: Latency::default(),
            connection_table: ConnectionTable::default(),
        }
    }

    /// The next connection that was assigned to this core. It stays counted until the core calls
    /// [`Self::connection_closed`].
    pub fn take_connection(&self) -> Option<NewConnection> {
        // The core asks on every turn, and `is_empty` avoids the memory fence of `pop`.
        if self.queue.is_empty() { None } else { self.queue.pop() }
    }

    /// Counts a connection that the core has from before an upgrade.
    pub fn connection_inherited(&self) {
        self.connections.fetch_add(1, Relaxed);
    }

    pub fn note_drained(&self, drain: Drain) {
        self.drained.store(drain as u8, Release);
    }

    pub fn connection_closed(&self) {
        self.connections.fetch_sub(1, Relaxed);
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Relaxed)
    }

    /// Shows the watchdogs that the core's loop is running, and publishes its use of memory.
    pub fn finish_turn(&self, buffer_bytes: usize) {
        self.buffer_bytes.store(buffer_bytes, Relaxed);
        self.turns.add(1);
    }

    pub fn note_turn_length(&self, turn_us: u64) {
        if turn_us > self.longest_turn_us.load(Relaxed) {
            self.longest_turn_us.store(turn_us, Relaxed);
        }
    }

    /// The memory of the core's connection buffers, as of its last turn.
    pub fn buffer_bytes(&self) -> usize {
        self.buffer_bytes.load(Relaxed)
    }

    /// The counters that this core, whose number is `core`, raises for a session's requests.
    pub fn counters_for<'a>(&'a self, session: &'a Session, core: usize) -> &'a Counters {
        session.tenant().map_or(&self.counters, |tenant| &tenant.counters[core])
    }
}

pub struct Cores {
    handles: Vec<CoreHandle>,
    accepted_connections: AtomicU64,
    rejected_connections: AtomicU64,
    state: AtomicU8,
    drain: AtomicU8,
    started: Barrier,
}

impl Cores {
    pub fn new(doorbells: impl Iterator<Item = Arc<Doorbell>>) -> Self {
        let handles: Vec<_> = doorbells.map(CoreHandle::new).collect();
        Self {
            started: Barrier::new(handles.len()),
            handles,
            accepted_connections: AtomicU64::new(0),
            rejected_connections: AtomicU64::new(0),
            state: AtomicU8::new(RUNNING),
            drain: AtomicU8::new(Drain::Nothing as u8),
        }
    }

    pub fn count(&self) -> usize {
        self.handles.len()
    }

    /// The most CPU time that one turn of any core's loop has taken.
    pub fn longest_turn_us(&self) -> u64 {
        self.handles.iter().map(|core| core.longest_turn_us.load(Relaxed)).max().unwrap_or(0)
    }

    pub fn forget_longest_turn(&self) {
        self.handles.iter().for_each(|core| core.longest_turn_us.store(0, Relaxed));
    }

    pub fn handle(&self, number: usize) -> &CoreHandle {
        &self.handles[number]
    }

    pub fn iter(&self) -> std::slice::Iter<'_, CoreHandle> {
        self.handles.iter()
    }

    /// How many turns each core's loop has made.
    pub fn turns(&self) -> impl ExactSizeIterator<Item = u64> + Clone {
        self.iter().map(|core| core.turns.get())
    }

    /// The core with the fewest connections, among those that have room in their queues.
    pub fn least_busy(&self) -> Option<&CoreHandle> {
        self.iter().filter(|core| !core.queue.is_full()).min_by_key(|core| core.connections())
    }

    /// Gives a connection to the core that [`Self::least_busy`] chose. Only one thread may do this,
    /// or the queue could have filled in between.
    pub fn assign(&self, core: &CoreHandle, connection: NewConnection) {
        self.accepted_connections.fetch_add(1, Relaxed);
        core.connections.fetch_add(1, Relaxed);
        core.queue.push(connection).expect("only one thread fills the queue");
        core.doorbell.ring();
    }

    pub fn count_rejection(&self) {
        self.rejected_connections.fetch_add(1, Relaxed);
    }

    /// How many connections are open now.
    pub fn connections(&self) -> usize {
        self.iter().map(CoreHandle::connections).sum()
    }

    pub fn accepted_connections(&self) -> u64 {
        self.accepted_connections.load(Relaxed)
    }

    pub fn rejected_connections(&self) -> u64 {
        self.rejected_connections.load(Relaxed)
    }

    pub fn wake(&self) {
        self.iter().for_each(|core| core.doorbell.ring());
    }

    /// Blocks until every core has called this.
    pub fn await_all(&self) {
        self.started.wait();
    }

    pub fn set_drain(&self, drain: Drain) {
        self.drain.store(drain as u8, Release);
        self.wake();
    }

    #[inline]
    pub fn drain(&self) -> Drain {
        [Drain::Nothing, Drain::Busy, Drain::Everything][usize::from(self.drain.load(Acquire))]
    }

    pub fn are_drained(&self) -> bool {
        self.iter().all(|core| core.drained.load(Acquire) == self.drain() as u8)
    }

    /// Tells every core, awake or asleep, to answer the requests that it has and then end.
    pub fn stop(&self) {
        self.end(STOPPING);
    }

    /// Tells every core to suspend its connections and end, unless they are stopping already.
    pub fn hand_over(&self) {
        self.end(HANDING_OVER);
    }

    fn end(&self, state: u8) {
        let _ = self.state.compare_exchange(RUNNING, state, Release, Relaxed);
        self.wake();
    }

    /// Whether the cores are ending, in either way.
    pub fn is_stopping(&self) -> bool {
        self.state.load(Acquire) != RUNNING
    }

    pub fn is_handing_over(&self) -> bool {
        self.state.load(Acquire) == HANDING_OVER
    }
}
