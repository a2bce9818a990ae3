//! memcached's `watch`: a line for each event, to the connections that have asked for them.

use std::fmt;
use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard};

use windrow_engine::nonblocking::{Doorbell, EvictedItem, KeySpace};
use windrow_engine::tenants::Usage;

use super::{Action, Event, Traffic};
use crate::process::clock::since_epoch;
use crate::protocol::CLASS;
use crate::protocol::text::{Topics, encode_key};

/// The most watchers of a server without tenants, of one tenant, and of all tenants.
const WATCHERS_MAX: usize = 20;
const TENANT_WATCHERS_MAX: usize = 4;
const ALL_WATCHERS_MAX: usize = 32;
/// A watcher that has this much unsent misses events, and is told how many.
const BACKLOG_BYTES_MAX: usize = 60 << 10;

struct Watcher {
    space: KeySpace,
    topics: Topics,
    doorbell: Arc<Doorbell>,
    /// Its tenant's count of evictions, as last told.
    evictions: AtomicU64,
    has_lines: AtomicBool,
    backlog: Mutex<Backlog>,
}

#[derive(Default)]
struct Backlog {
    lines: Vec<u8>,
    events: u64,
    skipped: u64,
}

impl Watcher {
    fn follows(&self, space: KeySpace, topic: Topics) -> bool {
        self.space == space && self.topics.overlap(topic)
    }

    fn tell(&self, fields: fmt::Arguments<'_>) {
        let backlog = &mut *self.backlog.lock().expect("a panic aborts");
        backlog.events += 1;
        if backlog.lines.len() >= BACKLOG_BYTES_MAX {
            return backlog.skipped += 1;
        }
        let time = since_epoch();
        let (seconds, micros, number) = (time.as_secs(), time.subsec_micros(), backlog.events);
        writeln!(backlog.lines, "ts={seconds}.{micros:06} gid={number} {fields}")
            .expect("a vector takes every write");
        if !self.has_lines.swap(true, Relaxed) {
            self.doorbell.ring();
        }
    }
}

#[derive(Default)]
pub(super) struct Watchers {
    list: RwLock<Vec<Arc<Watcher>>>,
    /// The topics of them all.
    topics: AtomicU8,
}

impl Watchers {
    pub fn want(&self, topics: Topics) -> bool {
        Topics(self.topics.load(Relaxed)).overlap(topics)
    }

    /// A tenant's evictions are noticed by its stores.
    pub fn want_requests(&self) -> bool {
        self.read()
            .iter()
            .any(|one| one.topics != Topics::EVICTIONS || one.space != KeySpace::DEFAULT)
    }

    pub fn count(&self) -> usize {
        self.read().len()
    }

    fn read(&self) -> RwLockReadGuard<'_, Vec<Arc<Watcher>>> {
        self.list.read().expect("a panic aborts")
    }

    fn change<T>(&self, change: impl FnOnce(&mut Vec<Arc<Watcher>>) -> T) -> T {
        let mut list = self.list.write().expect("a panic aborts");
        let outcome = change(&mut list);
        self.topics.store(list.iter().fold(0, |all, one| all | one.topics.0), Relaxed);
        outcome
    }

    fn tell(&self, space: KeySpace, topic: Topics, fields: fmt::Arguments<'_>) {
        self.read().iter().filter(|one| one.follows(space, topic)).for_each(|one| one.tell(fields));
    }

    pub fn tell_request(&self, event: &Event<'_>, descriptor: impl FnOnce() -> i32) {
        let topic = match event.action {
            Action::Get | Action::Touch => Topics::FETCHERS,
            Action::Store { .. } => Topics::MUTATIONS,
            Action::Delete { .. } if event.value.is_some() => Topics::DELETIONS,
            Action::Delete { .. } => return,
        };
        if !self.want(topic) {
            return;
        }
        let (key, cfd) = (encode_key(event.key), descriptor());
        let (class, size) = event.value.map_or((0, 0), |value| (CLASS, value.size_bytes));
        let tell = |fields: fmt::Arguments<'_>| self.tell(event.space, topic, fields);
        match event.action {
            Action::Get | Action::Touch => {
                let status = if event.value.is_some() { "found" } else { "not_found" };
                tell(format_args!(
                    "type=item_get key={key} status={status} clsid={class} cfd={cfd} size={size}"
                ));
            }
            Action::Store { command, status, .. } => {
                let ttl = event.value.and_then(|value| value.seconds_left).unwrap_or(0);
                tell(format_args!(
                    "type=item_store key={key} status={status} cmd={command} ttl={ttl} \
                     clsid={class} cfd={cfd} size={size}"
                ));
            }
            Action::Delete { command } => {
                tell(format_args!("type=deleted key={key} cmd={command} clsid={class} size={size}"))
            }
        }
    }

    /// A tenant loses many items at once, and nobody looks at their keys.
    pub fn tell_usage(&self, space: KeySpace, usage: &Usage) {
        for watcher in self.read().iter().filter(|one| one.follows(space, Topics::EVICTIONS)) {
            let told = watcher.evictions.fetch_max(usage.evictions, Relaxed);
            if let count @ 1.. = usage.evictions.saturating_sub(told) {
                watcher.tell(format_args!(
                    "type=evictions count={count} la={}",
                    usage.evicted_age_seconds
                ));
            }
        }
    }

    pub fn tell_eviction(&self, item: &EvictedItem<'_>) {
        let (key, fetch) = (encode_key(item.key), if item.was_read { "yes" } else { "no" });
        let (ttl, age, size) =
            (item.seconds_left.map_or(-1, i64::from), item.age_seconds, item.value_bytes);
        self.tell(
            KeySpace::DEFAULT,
            Topics::EVICTIONS,
            format_args!(
                "type=eviction key={key} fetch={fetch} ttl={ttl} la={age} clsid={CLASS} size={size}"
            ),
        );
    }
}

/// A connection's place among the watchers, until it is dropped.
pub struct Watch {
    traffic: Arc<Traffic>,
    watcher: Arc<Watcher>,
}

impl Watch {
    /// The most that its backlog takes.
    pub const MEMORY_BYTES: usize = 64 << 10;

    pub(super) fn begin(
        traffic: &Arc<Traffic>,
        (space, evictions): (KeySpace, u64),
        topics: Topics,
        doorbell: &Arc<Doorbell>,
    ) -> Option<Self> {
        let most = if space == KeySpace::DEFAULT { WATCHERS_MAX } else { TENANT_WATCHERS_MAX };
        traffic.watchers.change(|list| {
            let own = list.iter().filter(|watcher| watcher.space == space).count();
            (own < most && list.len() < ALL_WATCHERS_MAX).then(|| {
                let backlog =
                    Backlog { lines: Vec::with_capacity(Self::MEMORY_BYTES), ..Backlog::default() };
                let (doorbell, has_lines, backlog) =
                    (Arc::clone(doorbell), false.into(), backlog.into());
                let watcher = Arc::new(Watcher {
                    space,
                    topics,
                    doorbell,
                    evictions: evictions.into(),
                    has_lines,
                    backlog,
                });
                list.push(Arc::clone(&watcher));
                Self { traffic: Arc::clone(traffic), watcher }
            })
        })
    }

    pub fn topics(&self) -> Topics {
        self.watcher.topics
    }

    pub fn has_lines(&self) -> bool {
        self.watcher.has_lines.load(Relaxed)
    }

    /// Passes the lines so far to `send`.
    pub fn take_lines(&self, send: impl FnOnce(&[u8])) {
        let Backlog { lines, skipped, .. } =
            &mut *self.watcher.backlog.lock().expect("a panic aborts");
        if *skipped > 0 {
            writeln!(lines, "skipped={}", std::mem::take(skipped))
                .expect("a vector takes every write");
        }
        send(lines);
        lines.clear();
        self.watcher.has_lines.store(false, Relaxed);
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.traffic.watchers.change(|list| list.retain(|one| !Arc::ptr_eq(one, &self.watcher)));
        self.traffic.set_thresholds(&self.traffic.model());
    }
}
