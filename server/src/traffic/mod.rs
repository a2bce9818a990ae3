//! What the clients do with their keys: the busiest keys, the largest values, the traffic by prefix,
//! why gets miss, what more flash would gain, and `watch`.
//!
//! ```text
//!            ┌─ one request in N ─────► tables     busiest keys, largest values, prefixes
//! request ───┼─ one key in M ─────────► model      causes of misses, other sizes of flash
//!            └─ all, while watched ───► watchers
//! ```
//!
//! N and M rise until the samples fit their budgets of time and memory. Any other request costs a
//! countdown and a comparison.

mod event;
mod model;
mod sampler;
mod tables;
mod top;
mod watchers;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

pub use event::{Action, Event, Value};
use model::Model;
pub use model::{Capacity, HitRatios};
pub use sampler::{Sampler, Samplers};
pub use tables::{Row, Tables, escape};
pub use watchers::Watch;
use watchers::Watchers;
use windrow_engine::nonblocking::{Doorbell, EvictedItem, EvictionListener, KeySpace};
use windrow_engine::tenants::Usage;

use crate::metrics::Counters;
use crate::protocol::text::Topics;

#[repr(align(128))]
pub struct Traffic {
    /// Every request for a key whose fingerprint is at most this must be [observed](Self::observe).
    threshold: AtomicU64,
    /// The model's own threshold. The other one is higher while there are watchers.
    model_threshold: AtomicU64,
    pub tables: Box<Tables>,
    model: Box<Mutex<Model>>,
    watchers: Box<Watchers>,
}

impl Traffic {
    /// What a tenant adds to the tables, on average.
    pub const TENANT_BYTES: u64 = 2 << 10;

    /// `memory_bytes` is `-m`.
    pub fn new(memory_bytes: u64, cores: usize, tables: Tables) -> Self {
        Self {
            threshold: AtomicU64::new(u64::MAX),
            model_threshold: AtomicU64::new(u64::MAX),
            tables: tables.into(),
            model: Mutex::new(Model::new(memory_bytes, cores)).into(),
            watchers: Box::default(),
        }
    }

    #[inline(always)]
    pub fn follows(&self, fingerprint: u64) -> bool {
        fingerprint <= self.threshold.load(Relaxed)
    }

    /// Takes a request that has been carried out and counted in `counters`. It stands for `weight`
    /// requests in the tables, which is 0 if it was not sampled.
    pub fn observe(
        &self,
        event: &Event<'_>,
        weight: u32,
        counters: &Counters,
        (capacity, descriptor): (impl FnOnce() -> Capacity, impl FnOnce() -> i32),
    ) {
        self.tables.add(event, weight);
        if event.fingerprint <= self.model_threshold.load(Relaxed) {
            let mut model = self.model();
            model.apply(event, counters, capacity);
            if model.threshold() != self.model_threshold.load(Relaxed) {
                self.set_thresholds(&model);
            }
        }
        self.watchers.tell_request(event, descriptor);
    }

    /// Notes a `flush_all` that is due `seconds` after `now`, on the store's clock.
    pub fn note_flush(&self, space: KeySpace, now: u32, seconds: u32) {
        self.model().flush(space, now.saturating_add(seconds));
        if seconds == 0 {
            self.tables.forget_values(space);
        }
    }

    /// Drops all that is known of a deleted tenant's keys.
    pub fn forget(&self, space: KeySpace) {
        self.tables.forget(space);
        self.model().forget(space);
    }

    /// None if there are too many watchers. `doorbell` is rung when there are lines to take.
    pub fn watch(
        self: &Arc<Self>,
        (space, evictions): (KeySpace, u64),
        topics: Topics,
        doorbell: &Arc<Doorbell>,
    ) -> Option<Watch> {
        let watch = Watch::begin(self, (space, evictions), topics, doorbell);
        self.set_thresholds(&self.model());
        watch
    }

    /// Tells a tenant's watchers of its evictions, after one of its stores.
    pub fn note_usage(&self, space: KeySpace, usage: impl FnOnce() -> Usage) {
        if self.watchers.want(Topics::EVICTIONS) {
            self.watchers.tell_usage(space, &usage());
        }
    }

    pub fn watchers(&self) -> usize {
        self.watchers.count()
    }

    /// The model's lock orders these changes.
    fn set_thresholds(&self, model: &MutexGuard<'_, Model>) {
        let is_watched = self.watchers.want_requests();
        self.model_threshold.store(model.threshold(), Relaxed);
        self.threshold.store(if is_watched { u64::MAX } else { model.threshold() }, Relaxed);
    }

    fn model(&self) -> MutexGuard<'_, Model> {
        self.model.lock().expect("a panic aborts")
    }
}

impl EvictionListener for Traffic {
    fn is_listening(&self) -> bool {
        self.watchers.want(Topics::EVICTIONS)
    }

    fn evicted(&self, item: EvictedItem<'_>) {
        self.watchers.tell_eviction(&item);
    }
}
