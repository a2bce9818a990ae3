//! What all threads of a running server share.

use std::net::{SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use windrow_engine::{Counter, Doorbell, Store};

use crate::access::{Access, Session};
use crate::cluster::Cluster;
use crate::command::Baseline;
use crate::counters::{Counters, Latency};
use crate::health::Vitals;
use crate::peers::Peers;
use crate::protocol::Protocol;
use crate::tls::Tls;

/// How many accepted connections may wait for one core.
const ARRIVALS_MAX: usize = 1024;

/// The limits that the command line sets.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub memory_bytes: u64,
    pub connections: usize,
    pub item_bytes: u64,
    pub evict: bool,
    /// Without it (`-C`), every CAS is reported as 0 and none matches.
    pub cas: bool,
    /// `-F` takes this away.
    pub may_flush: bool,
    /// `-A` gives this.
    pub may_shut_down: bool,
    /// `-X` takes this away.
    pub may_dump: bool,
    /// The only protocol that is spoken (`-B`), if it is not detected.
    pub protocol: Option<Protocol>,
    /// How many requests a connection has carried out before the others have their turn (`-R`).
    pub requests_per_turn: usize,
    /// A connection that asks nothing for this long is closed (`-o idle_timeout`).
    pub idle_timeout: Option<Duration>,
}

/// Where clients reach the server.
#[derive(Debug)]
pub struct Listening {
    pub tcp: Vec<SocketAddr>,
    pub udp: Vec<SocketAddr>,
    pub unix: Option<PathBuf>,
    pub unix_mask: u32,
    pub backlog: usize,
}

/// What other threads see of a core.
pub struct CoreHandle {
    /// Each with whether it speaks TLS.
    pub arrivals: ArrayQueue<(OwnedFd, bool)>,
    /// Its open connections, and those in `arrivals`.
    pub connections: AtomicUsize,
    pub doorbell: Arc<Doorbell>,
    pub counters: Counters,
    pub latency: Latency,
    /// What its connections hold.
    pub buffer_bytes: AtomicUsize,
    /// How often its loop has come round.
    pub turns: Counter,
    pub peers: Peers,
}

impl CoreHandle {
    pub fn new(doorbell: Arc<Doorbell>) -> Self {
        Self {
            arrivals: ArrayQueue::new(ARRIVALS_MAX),
            connections: AtomicUsize::new(0),
            doorbell,
            counters: Counters::default(),
            latency: Latency::default(),
            buffer_bytes: AtomicUsize::new(0),
            turns: Counter::default(),
            peers: Peers::default(),
        }
    }

    /// The counts that this core, whose number is `core`, keeps for a session.
    pub fn counters_for<'a>(&'a self, session: &'a Session, core: usize) -> &'a Counters {
        session.tenant().map_or(&self.counters, |tenant| &tenant.counters[core])
    }
}

pub struct Instance {
    pub store: Store,
    pub limits: Limits,
    pub access: Access,
    pub tls: Option<Tls>,
    pub cluster: Option<Cluster>,
    pub vitals: Vitals,
    /// There is an admin port, so the cores time their requests.
    pub is_watched: bool,
    pub listening: Listening,
    /// `uring` or `epoll`.
    pub net_backend: &'static str,
    pub cores: Vec<CoreHandle>,
    /// Every core takes requests from all of these.
    pub udp_sockets: Vec<UdpSocket>,
    pub started: Instant,
    pub total_connections: AtomicU64,
    pub rejected_connections: AtomicU64,
    pub baseline: Baseline,
    pub stopping: AtomicBool,
}

impl Instance {
    pub fn connections(&self) -> usize {
        self.cores.iter().map(|core| core.connections.load(Ordering::Relaxed)).sum()
    }

    pub fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.wake_cores();
    }

    pub fn wake_cores(&self) {
        self.cores.iter().for_each(|core| core.doorbell.ring());
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }
}
