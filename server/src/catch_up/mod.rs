//! Catching up: a node that returns asks its peers which keys were changed there meanwhile, and
//! drops its own older copies.
//!
//! ```text
//! a client's change ─► record ─► recorder ─► the store's reserved key space
//!                        └─► answer ─────────────────┐
//!                                                    ▼ over the network, to a peer's
//!          signals ◄─ peers ◄─► contact ◄─────────  link
//!             │                    └─► dropper
//!             └─► arrival: holds a new connection back until the peers have been asked
//! ```
//!
//! The recorder and the dropper run on core 0, and the links on a thread of their own.

mod answer;
mod arrival;
mod contact;
mod dropper;
mod entry;
mod eraser;
mod link;
mod messages;
mod peer;
mod peers;
mod recent;
mod record;
mod recorder;
mod reopening;
mod secret;
mod signals;
mod stored;
#[cfg(test)]
mod testing;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crate::process::clock::since_epoch;
pub use answer::{Answering, Wait};
pub use arrival::Arrival;
pub use contact::Links;
pub use dropper::Dropper;
use dropper::Jobs;
pub use entry::{Entry, Kind};
pub use eraser::Eraser;
pub use messages::{Reply, Request};
pub use peer::Node;
pub use peers::Outage;
use peers::Peers;
use record::Record;
pub use recorder::Recorder;
pub use secret::{Handshake, Role, Secret};
use signals::Signals;
use windrow_engine::Durability;
use windrow_engine::nonblocking::{Doorbell, Now, Store};
use windrow_engine::tenants::TENANTS_MAX;

/// A node that has not run for this long may have been given up by its clients.
pub const PAUSE: Duration = Duration::from_millis(400);
/// How many connections beyond `-c` may be waiting to show that they are peers.
const SPARE_CONNECTIONS: usize = 16;

/// What the flags say.
pub struct Settings {
    pub secret: Secret,
    /// False for a store that evicts nothing. It only keeps a record for the others.
    pub drops: bool,
    pub durability: Durability,
    /// When the server began to start. Requests may have queued on its ports since.
    pub started: Instant,
}

/// What decides, besides its entry, whether a change's reply waits for the record.
pub struct Change {
    /// That of the key's lookup. A `flush_all` has none.
    pub fingerprint: Option<u64>,
    pub is_invalidation: bool,
    pub now_us: u64,
}

pub struct CatchUp {
    pub secret: Secret,
    /// Tells this process from every other, so that a node finds itself in the list.
    pub process: u64,
    store: Store,
    drops: bool,
    durability: Durability,
    started: Instant,
    /// Since when no request has been served, if this program has taken over from another.
    paused_at_us: Option<u64>,
    record: Record,
    peers: Mutex<Peers>,
    signals: Arc<Signals>,
    /// While replies wait for a witness: the last round from before the outage.
    unheld_round: AtomicU64,
    jobs: Jobs,
    /// As in the saved state.
    is_tainted: AtomicBool,
    /// By tenant's name: when a client last cleared that key space here.
    flushed_at_us: Mutex<BTreeMap<Box<[u8]>, u64>>,
    counts: Counts,
}

#[derive(Default)]
struct Counts {
    changes: AtomicU64,
    drops: AtomicU64,
    clearings: AtomicU64,
}

/// The state of catching up, for `stats` and the metrics.
#[derive(Default)]
pub struct Report {
    pub is_hiding: bool,
    pub is_dropping: bool,
    pub outages: u64,
    pub in_contact: u64,
    pub out_of_contact: u64,
    pub awaited: u64,
    pub followed: u64,
    pub changes: u64,
    pub drops: u64,
    pub clearings: u64,
    pub record_bytes: u64,
}

impl CatchUp {
    /// The most sockets that the links take, in both directions.
    pub const DESCRIPTORS_MAX: usize = 2 * peers::NODES_MAX + SPARE_CONNECTIONS;

    /// The links' thread and their buffers, the engine's suspects, and each core's changes on their way
    /// into the record.
    pub fn memory_bytes(limit_bytes: u64, cores: usize) -> u64 {
        let core_bytes = 2 * record::PAGE_BYTES_MAX + recent::Recent::MEMORY_BYTES;
        (3 << 20) + limit_bytes / 100 + (cores * core_bytes) as u64
    }

    /// `paused_at_us` is when the program before this one stopped serving, in an upgrade. Any other
    /// start is a return from an outage.
    pub fn new(
        Settings { secret, drops, durability, started }: Settings,
        store: &Store,
        nodes: Vec<Node>,
        doorbells: Vec<Arc<Doorbell>>,
        paused_at_us: Option<u64>,
    ) -> Self {
        let signals = Arc::new(Signals::new(doorbells.clone()));
        let mut peers = Peers::new(store.clone(), Arc::clone(&signals), drops);
        peers.set_nodes(nodes);
        Self {
            secret,
            process: random(),
            store: store.clone(),
            drops,
            durability,
            started,
            paused_at_us,
            jobs: Jobs::new(Arc::clone(&doorbells[0])),
            record: Record::new(doorbells),
            peers: Mutex::new(peers),
            signals,
            unheld_round: AtomicU64::new(0),
            is_tainted: AtomicBool::new(false),
            flushed_at_us: Mutex::default(),
            counts: Counts::default(),
        }
    }

    /// Whether the node knows which of its items it may serve. No request is served before.
    pub fn is_open(&self) -> bool {
        self.signals.is_open()
    }

    /// A number that changes when a connection that waits for the record or the peers may go on.
    pub fn progress(&self) -> u64 {
        self.signals.progress() + self.record.finished()
    }

    /// Hides the items, and has the peers asked.
    pub fn note_outage(&self, outage: Outage) {
        self.unheld_round.store(self.finished_round(), SeqCst);
        self.peers().begin_outage(outage);
    }

    /// Notes that a core has kept no client waiting up to this time. Call it more often than [`PAUSE`].
    pub fn note_prompt(&self, core: usize, until_us: u64) {
        self.signals.note_prompt(core, until_us);
    }

    /// Notes that a peer has opened a link to this node.
    pub fn note_link(&self) {
        self.peers().note_link();
    }

    pub fn set_nodes(&self, nodes: Vec<Node>) {
        self.peers().set_nodes(nodes);
    }

    /// How many connections beyond `-c` are kept for peers.
    pub fn spare_connections(&self) -> usize {
        self.signals.nodes() + SPARE_CONNECTIONS
    }

    /// Whether `core` may record another change. If not, [`Self::progress`] changes when it may.
    #[inline]
    pub fn has_room(&self, core: usize) -> bool {
        self.record.has_room(core)
    }

    /// Records a client's change. Returns the round of the record that its reply must wait for, or 0.
    ///
    /// A peer may have failed a moment ago, unnoticed, so any change may be one that it will need.
    #[inline]
    pub fn record(&self, core: usize, mut entry: Entry<'_>, change: Change) -> u64 {
        let is_apart = self.signals.is_apart();
        // While all peers are in contact, an absent key is no sign that this node is a stand-in.
        entry.was_absent &= is_apart;
        self.record.add(core, &entry);
        if entry.kind == Kind::FLUSH_NOW {
            self.note_flush(entry.tenant);
        }
        match (self.durability, change.fingerprint) {
            _ if self.signals.holds_replies() => self.record.ask(core),
            (Durability::Shutdown, _) => 0,
            (Durability::Always, _) | (_, None) => self.record.ask(core),
            _ if is_apart || self.signals.is_followed(change.now_us) => self.record.ask(core),
            (Durability::Periodic, _) if !change.is_invalidation => 0,
            (_, Some(key)) => self.record.ask_unless_recent(core, (key, entry.kind), change.now_us),
        }
    }

    /// The oldest name makes way, as deleted tenants leave theirs. At worst a flush is then repeated.
    fn note_flush(&self, tenant: &[u8]) {
        let flushed = &mut *lock(&self.flushed_at_us);
        flushed.insert(tenant.into(), now_us());
        let oldest_us = flushed.values().copied().min().filter(|_| flushed.len() > TENANTS_MAX);
        flushed.retain(|_, at_us| Some(*at_us) != oldest_us);
    }

    /// Records that an operator has flushed a tenant. It blocks until that is durable, so a core must
    /// never call it.
    pub fn record_flush(&self, tenant: &str) {
        let await_that = |holds: &dyn Fn() -> bool| {
            while !holds() && !self.is_closed() {
                std::thread::sleep(Duration::from_millis(1));
            }
        };
        await_that(&|| self.has_room(0));
        let (kind, tenant) = (Kind::FLUSH_NOW, tenant.as_bytes());
        let change = Change { fingerprint: None, is_invalidation: true, now_us: now_us() };
        let round = self.record(0, Entry { kind, tenant, key: &[], was_absent: false }, change);
        await_that(&|| self.finished_round() >= round);
    }

    /// The last round of the record whose replies may go.
    pub fn finished_round(&self) -> u64 {
        let durable = self.record.finished();
        if self.signals.holds_replies() { self.unheld_round.load(SeqCst) } else { durable }
    }

    /// Notes that a core will record nothing more.
    pub fn note_stopped(&self) {
        self.record.note_stopped();
    }

    /// Notes that the record needs nothing more of the store.
    pub fn note_closed(&self) {
        self.signals.close();
    }

    pub fn is_closed(&self) -> bool {
        self.signals.is_closed()
    }

    pub fn report(&self) -> Report {
        Report {
            changes: self.counts.changes.load(Relaxed),
            drops: self.counts.drops.load(Relaxed),
            clearings: self.counts.clearings.load(Relaxed),
            record_bytes: self.store.reserved_bytes(),
            ..self.peers().report()
        }
    }

    fn peers(&self) -> MutexGuard<'_, Peers> {
        lock(&self.peers)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic aborts")
}

fn now_us() -> u64 {
    Now::read().monotonic_us()
}

/// The time in entries. A reader only compares it with the same node's clock.
pub fn unix_seconds() -> u32 {
    since_epoch().as_secs().try_into().unwrap_or(u32::MAX)
}

/// A number that is hard to guess, and not 0.
pub fn random() -> u64 {
    let mut bytes = [0; 8];
    aws_lc_rs::rand::fill(&mut bytes).expect("the kernel gives random bytes");
    u64::from_le_bytes(bytes).max(1)
}
