//! Follows every request for a sample of the keys, which their fingerprints choose (as in SHARDS).
//! A key's last change tells why a get of it misses, and miniature caches of four sizes tell what
//! another size would miss.

mod cache;
mod estimate;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};

use cache::{Cache, Queues, Slot};
pub use estimate::HitRatios;
use windrow_engine::nonblocking::KeySpace;

use super::{Action, Event};
use crate::metrics::Counters;

/// The flash of each miniature, over the real one's.
const SIZES: [f64; 4] = [0.5, 1.0, 2.0, 4.0];
/// There is one slot for this much of `-m`, within these bounds.
const MEMORY_BYTES_PER_SLOT: u64 = 8 << 10;
const SLOTS: (u64, u64) = (3584, 14_336);
/// The sample is thinned when it has more requests a second than this for each core, up to four cores.
/// Each takes about a microsecond, most of it in cache misses.
const RATE_PER_CORE: u32 = 6000;
const RATE_MAX: u32 = 4 * RATE_PER_CORE;
/// Unused requests are saved, up to this many.
const REQUESTS_SAVED: u32 = 200_000;
/// Each request looks at this many slots for items that have expired.
const SWEPT_SLOTS: usize = 16;
/// The sample is thinned in order to remember lost keys for this long, but not if a miniature of the
/// real size would then have room for fewer items than this.
const REMEMBERED_SECONDS: u32 = 3600;
const ITEMS_MIN: f64 = 512.0;
/// How often a sample that has become needlessly thin may be widened.
const REVIEW_SECONDS: u32 = 60;
const NEVER: u32 = u32::MAX;

/// How many items of its present mean size a key space has room for.
#[derive(Clone, Copy, Default)]
pub struct Capacity {
    pub on_flash: f64,
    pub in_index: f64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    /// The slot is free.
    Unknown,
    Stored,
    /// It is stored, and the real cache has missed it since.
    Missed,
    Deleted,
    Flushed,
}

#[derive(Clone, Copy)]
struct Key {
    fingerprint: u64,
    space: KeySpace,
    expires_at: u32,
    /// The second of the last request for it.
    used_at: u32,
    fate: Fate,
}

struct Space {
    queues: [Queues; SIZES.len()],
    capacity: Capacity,
    /// The second at which the capacity was taken.
    measured_at: Option<u32>,
    flush_at: u32,
}

pub(super) struct Model {
    /// One key in this many is sampled.
    interval: u64,
    keys: Vec<Key>,
    free: Vec<Slot>,
    slots: HashMap<u64, Slot>,
    caches: [Cache; SIZES.len()],
    spaces: BTreeMap<KeySpace, Space>,
    /// The requests since `reviewed_at`.
    requests: u32,
    reviewed_at: u32,
    rate: u32,
    credit: u32,
    now: u32,
    /// The sweep's place, and how many slots it has yet to look at in this second.
    swept: usize,
    unswept: usize,
}

impl Model {
    pub fn new(memory_bytes: u64, cores: usize) -> Self {
        let slots = (memory_bytes / MEMORY_BYTES_PER_SLOT).clamp(SLOTS.0, SLOTS.1) as usize;
        // A hash map is full at 7/8 of a power of two.
        let slots = 7 << (slots / 7).ilog2();
        let (space, fate) = (KeySpace::DEFAULT, Fate::Unknown);
        Self {
            interval: 1,
            keys: vec![Key { fingerprint: 0, space, expires_at: NEVER, used_at: 0, fate }; slots],
            free: (0..slots as Slot).rev().collect(),
            slots: HashMap::with_capacity(slots),
            caches: SIZES.map(|_| Cache::new(slots)),
            spaces: BTreeMap::new(),
            requests: 0,
            reviewed_at: 0,
            rate: (RATE_PER_CORE * cores as u32).min(RATE_MAX),
            credit: REQUESTS_SAVED,
            now: 0,
            swept: 0,
            unswept: 0,
        }
    }

    /// The highest fingerprint that is sampled.
    pub fn threshold(&self) -> u64 {
        u64::MAX / self.interval
    }

    pub fn apply(
        &mut self,
        event: &Event<'_>,
        counters: &Counters,
        capacity: impl FnOnce() -> Capacity,
    ) {
        self.keep_budgets(event.now);
        if event.fingerprint > self.threshold() {
            return;
        }
        let now = self.now;
        let space = self.space(event.space);
        // A new key space's mean size is not known at once.
        if space.measured_at.replace(now) != Some(now) || !space.capacity.on_flash.is_normal() {
            space.capacity = capacity();
        }
        if space.flush_at <= now {
            self.carry_out_flush(event.space);
        }
        self.sweep();
        let slot = self.find(event);
        let expires_at = event
            .value
            .map(|value| value.seconds_left.map_or(NEVER, |left| event.now.saturating_add(left)));
        match (event.action, expires_at) {
            (Action::Get, _) => self.get(event, slot, expires_at, counters),
            (Action::Touch, Some(expires_at)) => {
                slot.inspect(|&slot| self.keys[usize::from(slot)].expires_at = expires_at);
            }
            (Action::Store { .. }, Some(expires_at)) => {
                // A larger cache that has the item would not have been sent it after a miss.
                let is_refill = slot.is_some_and(|slot| self.key(slot).fate == Fate::Missed);
                let slot = self.note_stored(event, slot, expires_at);
                self.store(slot, is_refill);
            }
            (Action::Delete { .. } | Action::Store { drops_old: true, .. }, _) => {
                slot.inspect(|&slot| self.drop_item(slot, Fate::Deleted));
            }
            (Action::Touch | Action::Store { .. }, None) => {}
        }
    }

    /// `expires_at` is that of a hit.
    fn get(
        &mut self,
        event: &Event<'_>,
        slot: Option<Slot>,
        expires_at: Option<u32>,
        counters: &Counters,
    ) {
        let key = slot.map(|slot| *self.key(slot));
        let cause = match key.map(|key| (key.fate, key.expires_at <= event.now)) {
            None | Some((Fate::Unknown, _)) => Some(&counters.get_never_stored),
            Some((Fate::Deleted, _)) => Some(&counters.get_deleted),
            Some((Fate::Flushed, _)) => Some(&counters.get_flushed),
            Some((Fate::Stored | Fate::Missed, true)) => Some(&counters.get_expired),
            Some((Fate::Stored | Fate::Missed, false)) => None,
        };
        let misses = [
            &counters.model_misses_half,
            &counters.model_misses_same,
            &counters.model_misses_2x,
            &counters.model_misses_4x,
        ];
        let queues = &mut self.spaces.get_mut(&event.space).expect("it was opened").queues;
        for ((cache, queues), misses) in self.caches.iter_mut().zip(queues).zip(misses) {
            // A hit that the model cannot explain is of an item from before the start.
            let is_hit = match slot.filter(|_| cause.is_none()) {
                Some(slot) => cache.read(queues, slot),
                None => expires_at.is_some(),
            };
            misses.add(if is_hit { 0 } else { self.interval });
        }
        match (expires_at, slot) {
            // The client would have filled a smaller cache again.
            (Some(expires_at), _) => {
                let slot = self.note_stored(event, slot, expires_at);
                self.store(slot, true);
            }
            (None, Some(slot)) if cause.is_none() => self.key(slot).fate = Fate::Missed,
            (None, Some(slot)) => self.drop_item(slot, self.keys[usize::from(slot)].fate),
            (None, None) => {}
        }
        if expires_at.is_none() {
            counters.explain_miss(cause.unwrap_or(&counters.get_evicted), self.interval);
        }
    }

    fn key(&mut self, slot: Slot) -> &mut Key {
        &mut self.keys[usize::from(slot)]
    }

    fn space(&mut self, space: KeySpace) -> &mut Space {
        self.spaces.entry(space).or_insert_with(|| Space {
            queues: SIZES.map(|_| Queues::new(space != KeySpace::DEFAULT)),
            capacity: Capacity::default(),
            measured_at: None,
            flush_at: NEVER,
        })
    }

    fn find(&mut self, event: &Event<'_>) -> Option<Slot> {
        let slot = *self.slots.get(&event.fingerprint)?;
        // A deleted tenant's keys have the same fingerprints as those of the next one with its id.
        if self.key(slot).space != event.space {
            self.release(slot);
            return None;
        }
        self.key(slot).used_at = self.now;
        Some(slot)
    }

    fn note_stored(&mut self, event: &Event<'_>, slot: Option<Slot>, expires_at: u32) -> Slot {
        let Event { fingerprint, space, .. } = *event;
        let slot = slot.unwrap_or_else(|| {
            let slot = self.free.pop().expect("the budgets leave a slot");
            self.slots.insert(fingerprint, slot);
            slot
        });
        let (used_at, fate) = (self.now, Fate::Stored);
        *self.key(slot) = Key { fingerprint, space, expires_at, used_at, fate };
        slot
    }

    fn store(&mut self, slot: Slot, only_if_absent: bool) {
        let space = self.spaces.get_mut(&self.keys[usize::from(slot)].space);
        let Space { queues, capacity, .. } = space.expect("it was opened");
        for ((cache, queues), size) in self.caches.iter_mut().zip(queues).zip(SIZES) {
            let items = (capacity.on_flash * size).min(capacity.in_index) / self.interval as f64;
            if !(only_if_absent && cache.holds(slot)) {
                cache.store(queues, slot, items.round() as u32);
            }
        }
    }

    fn drop_item(&mut self, slot: Slot, fate: Fate) {
        let key = &mut self.keys[usize::from(slot)];
        key.fate = fate;
        let queues = &mut self.spaces.get_mut(&key.space).expect("it was opened").queues;
        self.caches.iter_mut().zip(queues).for_each(|(cache, queues)| cache.remove(queues, slot));
    }

    fn release(&mut self, slot: Slot) {
        self.drop_item(slot, Fate::Unknown);
        self.slots.remove(&self.keys[usize::from(slot)].fingerprint);
        self.free.push(slot);
    }

    fn release_all(&mut self, is_unwanted: impl Fn(&Self, Slot, &Key) -> bool) {
        for slot in 0..self.keys.len() as Slot {
            let key = &self.keys[usize::from(slot)];
            if key.fate != Fate::Unknown && is_unwanted(self, slot, key) {
                self.release(slot);
            }
        }
    }

    fn is_held(&self, slot: Slot) -> bool {
        self.caches.iter().any(|cache| cache.holds(slot))
    }

    /// Expired items go before live ones, as in the real cache.
    fn sweep(&mut self) {
        let Some(unswept) = self.unswept.checked_sub(SWEPT_SLOTS) else { return };
        self.unswept = unswept;
        self.swept = (self.swept + SWEPT_SLOTS) % self.keys.len();
        for slot in (self.swept..self.swept + SWEPT_SLOTS).map(|slot| slot as Slot) {
            let Key { expires_at, fate, .. } = *self.key(slot);
            if expires_at <= self.now && self.is_held(slot) {
                self.drop_item(slot, fate);
            }
        }
    }

    /// Leaves a free slot, and credit for a request.
    fn keep_budgets(&mut self, now: u32) {
        if now > self.now {
            self.unswept = self.keys.len();
        }
        let earned = now.saturating_sub(self.now).saturating_mul(self.rate);
        self.credit = self.credit.saturating_add(earned).min(REQUESTS_SAVED) - 1;
        (self.now, self.requests) = (self.now.max(now), self.requests.saturating_add(1));
        if self.credit == 0 {
            self.credit = self.rate / 2;
            self.thin();
        }
        if self.now - self.reviewed_at >= REVIEW_SECONDS {
            self.review();
        }
        while self.free.is_empty() {
            self.make_room();
        }
    }

    /// Thins the sample, or forgets some of the keys that even the largest cache has lost.
    fn make_room(&mut self) {
        let lost = (0..).zip(&self.keys).filter(|&(slot, _)| !self.is_held(slot));
        let mut times: Vec<_> = lost.map(|(_, key)| key.used_at).collect();
        if times.len() < self.keys.len() / 2 {
            return self.thin();
        }
        let until = *times.select_nth_unstable(self.keys.len() / 8).1;
        let room = |Space { capacity, .. }: &Space| capacity.on_flash.min(capacity.in_index);
        let items: f64 = self.spaces.values().map(room).filter(|items| items.is_finite()).sum();
        if self.now - until < REMEMBERED_SECONDS && items / self.interval as f64 > ITEMS_MIN {
            return self.thin();
        }
        self.release_all(|model, slot, key| !model.is_held(slot) && key.used_at <= until);
    }

    /// Doubles the sample if it is far within both budgets. Its new keys are unknown, as at a start.
    fn review(&mut self) {
        let seconds = self.now - std::mem::replace(&mut self.reviewed_at, self.now);
        let is_quiet = std::mem::take(&mut self.requests) / seconds < self.rate / 8;
        let is_wanted = |&(slot, key): &(Slot, &Key)| {
            key.fate != Fate::Unknown
                && (self.is_held(slot) || self.now - key.used_at < REMEMBERED_SECONDS)
        };
        let wanted = || (0..).zip(&self.keys).filter(is_wanted).count();
        if self.interval > 1 && is_quiet && wanted() < self.keys.len() / 8 {
            self.interval /= 2;
        }
    }

    fn thin(&mut self) {
        self.interval = self.interval.saturating_add(self.interval.div_ceil(3));
        self.release_all(|model, _, key| key.fingerprint > model.threshold());
    }

    pub fn flush(&mut self, space: KeySpace, due: u32) {
        if self.space(space).flush_at <= self.now {
            self.carry_out_flush(space);
        }
        self.space(space).flush_at = due;
    }

    fn carry_out_flush(&mut self, space: KeySpace) {
        self.space(space).flush_at = NEVER;
        while let Some(slot) = self.space(space).queues.iter().find_map(Queues::oldest) {
            self.drop_item(slot, Fate::Flushed);
        }
    }

    pub fn forget(&mut self, space: KeySpace) {
        self.release_all(|_, _, key| key.space == space);
        self.spaces.remove(&space);
    }
}
