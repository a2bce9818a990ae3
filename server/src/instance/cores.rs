//! The cores as other threads see them: handing them connections, waking them and stopping them.
//!
//! A core is a thread that serves its own connections. It may be pinned to one CPU.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use crossbeam_queue::ArrayQueue;
use windrow_engine::metrics::Counter;
use windrow_engine::nonblocking::Doorbell;

use crate::access::Session;
use crate::metrics::{ConnectionTable, Counters, Latency};
use crate::net::listen::Service;

/// How many accepted connections may wait for one core.
const QUEUED_CONNECTIONS_MAX: usize = 1024;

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
    stopping: AtomicBool,
}

impl Cores {
    pub fn new(doorbells: impl Iterator<Item = Arc<Doorbell>>) -> Self {
        Self {
            handles: doorbells.map(CoreHandle::new).collect(),
            accepted_connections: AtomicU64::new(0),
            rejected_connections: AtomicU64::new(0),
            stopping: AtomicBool::new(false),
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

    /// Tells every core, awake or asleep, to answer the requests that it has and then end.
    pub fn stop(&self) {
        self.stopping.store(true, Release);
        self.wake();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Acquire)
    }
}
