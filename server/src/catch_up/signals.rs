//! What the cores need to know of the peers, which they read without a lock.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};

use tokio::sync::watch;
use windrow_engine::nonblocking::Doorbell;

use super::{PAUSE, now_us};

/// A peer that follows the record asks again well within this time, or else is out of contact.
const FOLLOWED_US: u64 = 2_000_000;

/// Whether a new connection's requests wait until the peers have been asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Gate {
    Open,
    /// It is open while the items are hidden, but may close at any moment.
    Hiding,
    /// The client may have sent its changes to a peer until just now.
    Returned,
    /// No peer is in contact, so the client may be the first sign that the network is back.
    Alone,
}

/// What follows from the state of all peers.
pub(super) struct Summary {
    pub gate: Gate,
    pub is_apart: bool,
    pub returned_us: u64,
    pub had_queue: bool,
    pub asked_us: u64,
    pub held_until_us: u64,
    pub nodes: usize,
}

pub(super) struct Signals {
    is_open: AtomicBool,
    is_closed: AtomicBool,
    gate: AtomicU8,
    /// A peer is out of contact.
    is_apart: AtomicBool,
    /// Until then a peer may be reading the record's end, and so have no use for earlier entries.
    followed_until_us: AtomicU64,
    /// When the node last returned from an outage, or 0.
    returned_us: AtomicU64,
    /// Requests may have waited in the node's sockets through that outage.
    had_queue: AtomicBool,
    /// The peers that the gate waits for have all been asked since this time.
    asked_us: AtomicU64,
    /// Until then replies to changes wait for a witness. It is 0 once there is no need.
    held_until_us: AtomicU64,
    /// About when a request last passed the gate, while the node was alone.
    served_us: AtomicU64,
    progress: AtomicU64,
    /// The state that the node keeps must be saved without delay.
    has_news: AtomicBool,
    nodes: AtomicUsize,
    /// The links ask again at once if they have not asked since this time.
    demand: watch::Sender<u64>,
    /// For each core, a time up to which it is known to have answered its clients promptly.
    prompt_us: Box<[AtomicU64]>,
    doorbells: Vec<Arc<Doorbell>>,
}

impl Signals {
    pub fn new(doorbells: Vec<Arc<Doorbell>>) -> Self {
        Self {
            is_open: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            gate: AtomicU8::new(Gate::Open as u8),
            is_apart: AtomicBool::new(true),
            followed_until_us: AtomicU64::new(0),
            returned_us: AtomicU64::new(0),
            had_queue: AtomicBool::new(false),
            asked_us: AtomicU64::new(0),
            held_until_us: AtomicU64::new(0),
            served_us: AtomicU64::new(0),
            progress: AtomicU64::new(0),
            has_news: AtomicBool::new(false),
            nodes: AtomicUsize::new(0),
            demand: watch::Sender::new(0),
            prompt_us: doorbells.iter().map(|_| AtomicU64::new(0)).collect(),
            doorbells,
        }
    }

    pub fn open(&self) {
        self.is_open.store(true, SeqCst);
        self.wake_cores();
    }

    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.wake_cores();
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    pub fn publish(&self, summary: Summary) {
        let Summary { gate, is_apart, returned_us, had_queue, asked_us, held_until_us, nodes } =
            summary;
        self.had_queue.store(had_queue, SeqCst);
        self.nodes.store(nodes, Relaxed);
        if self.is_apart() {
            self.note_followed(now_us());
        }
        self.is_apart.store(is_apart, SeqCst);
        self.returned_us.store(returned_us, SeqCst);
        let was_asked_us = self.asked_us.swap(asked_us, SeqCst);
        let held_until_us = if now_us() < held_until_us { held_until_us } else { 0 };
        let has_changed = (self.held_until_us.swap(held_until_us, SeqCst) != held_until_us)
            | (self.gate.swap(gate as u8, SeqCst) != gate as u8);
        if has_changed || (asked_us > was_asked_us && self.is_demanded(was_asked_us)) {
            self.wake_cores();
        }
    }

    fn wake_cores(&self) {
        self.progress.fetch_add(1, SeqCst);
        self.doorbells.iter().for_each(|doorbell| doorbell.ring());
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(SeqCst)
    }

    #[inline]
    pub fn gate(&self) -> Gate {
        [Gate::Open, Gate::Hiding, Gate::Returned, Gate::Alone][usize::from(self.gate.load(SeqCst))]
    }

    #[inline]
    pub fn is_apart(&self) -> bool {
        self.is_apart.load(SeqCst)
    }

    #[inline]
    pub fn holds_replies(&self) -> bool {
        let until_us = self.held_until_us.load(SeqCst);
        until_us != 0 && now_us() < until_us
    }

    pub fn note_followed(&self, now_us: u64) {
        self.followed_until_us.fetch_max(now_us + FOLLOWED_US, SeqCst);
    }

    #[inline]
    pub fn is_followed(&self, now_us: u64) -> bool {
        now_us < self.followed_until_us.load(SeqCst)
    }

    #[inline]
    pub fn returned_us(&self) -> u64 {
        self.returned_us.load(SeqCst)
    }

    pub fn had_queue(&self) -> bool {
        self.had_queue.load(SeqCst)
    }

    pub fn asked_us(&self) -> u64 {
        self.asked_us.load(SeqCst)
    }

    pub fn served_us(&self) -> u64 {
        self.served_us.load(Relaxed)
    }

    pub fn note_served(&self, now_us: u64) {
        self.served_us.store(now_us, Relaxed);
    }

    pub fn note_prompt(&self, core: usize, until_us: u64) {
        self.prompt_us[core].store(until_us, SeqCst);
    }

    /// Whether a core or its drive may be keeping clients waiting. That is noted as an outage only
    /// once it is over.
    pub fn may_be_in_outage(&self, now_us: u64) -> bool {
        let since_us = now_us.saturating_sub(PAUSE.as_micros() as u64);
        self.prompt_us.iter().any(|until_us| until_us.load(SeqCst) < since_us)
    }

    pub fn progress(&self) -> u64 {
        self.progress.load(SeqCst)
    }

    pub fn nodes(&self) -> usize {
        self.nodes.load(Relaxed)
    }

    pub fn note_news(&self) {
        self.has_news.store(true, SeqCst);
        self.doorbells[0].ring();
    }

    pub fn has_news(&self) -> bool {
        self.has_news.load(Relaxed)
    }

    pub fn take_news(&self) -> bool {
        self.has_news.swap(false, SeqCst)
    }

    pub fn demand(&self, since_us: u64) {
        self.demand.send_if_modified(|demanded_us| {
            let is_later = since_us > *demanded_us;
            *demanded_us = since_us.max(*demanded_us);
            is_later
        });
    }

    /// Whether a client waits for a later question than one at this time.
    pub fn is_demanded(&self, asked_us: u64) -> bool {
        *self.demand.borrow() > asked_us
    }

    pub fn demands(&self) -> watch::Receiver<u64> {
        self.demand.subscribe()
    }
}
