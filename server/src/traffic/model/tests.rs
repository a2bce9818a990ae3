use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::*;
use crate::metrics::Counts;
use crate::traffic::Value;

const SET: Action = Action::Store { command: "set", status: "stored", drops_old: false };

/// A model beside a cache of `ITEMS`.
struct Rig {
    model: Model,
    counters: Counters,
    now: u32,
}

const ITEMS: u64 = 20_000;

impl Rig {
    fn new() -> Self {
        Self { model: Model::new(64 << 20, 4), counters: Counters::default(), now: 1 }
    }

    /// `value` is the seconds left of what is stored or found.
    fn apply(&mut self, action: Action, key: u64, value: Option<u32>) {
        if action == Action::Get {
            if value.is_some() { &self.counters.get_hits } else { &self.counters.get_misses }
                .add(1);
        }
        let fingerprint = BuildHasherDefault::<DefaultHasher>::new().hash_one(key);
        let value = value.map(|left| Value { size_bytes: 1, seconds_left: Some(left) });
        let event =
            Event { space: KeySpace::DEFAULT, key: b"", fingerprint, now: self.now, action, value };
        if fingerprint <= self.model.threshold() {
            let capacity = Capacity { on_flash: ITEMS as f64, in_index: 3.0 * ITEMS as f64 };
            self.model.apply(&event, &self.counters, || capacity);
        }
    }

    fn counts(&self) -> Counts {
        Counters::totals([&self.counters].into_iter()).collect()
    }
}

#[test]
fn uniform_gets_hit_in_proportion_to_the_flash_until_the_index_is_full() {
    let (mut rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(1));
    // The order of eviction makes no difference to such gets.
    let (mut held, mut order) =
        (vec![false; 5 * ITEMS as usize], std::collections::VecDeque::new());
    for request in 0..1_500_000 {
        if request == 500_000 {
            rig.counters = Counters::default();
        }
        rig.now = request / 10_000;
        let key = random.usize(..held.len());
        rig.apply(Action::Get, key as u64, held[key].then_some(1000));
        if !std::mem::replace(&mut held[key], true) {
            rig.apply(SET, key as u64, Some(1000));
            order.push_back(key);
            if order.len() > ITEMS as usize {
                held[order.pop_front().unwrap()] = false;
            }
        }
    }
    let HitRatios(ratios) = HitRatios::of(&rig.counts()).unwrap();
    for (found, wanted) in ratios.into_iter().zip([0.1, 0.4, 0.6]) {
        assert!((found - wanted).abs() < 0.02, "{ratios:?}");
    }
}

#[test]
fn endless_new_keys_neither_thin_the_sample_to_nothing_nor_hide_the_causes_of_misses() {
    let mut rig = Rig::new();
    for key in 0..2_000_000 {
        rig.now = key as u32 / 10_000;
        rig.apply(SET, key, Some(if key % 2 == 0 { 1 } else { 1000 }));
        if key > 50_000 {
            rig.apply(Action::Get, if key % 5 == 0 { !key } else { key - 50_000 }, None);
        }
    }
    assert!(rig.model.interval < 64, "{}", rig.model.interval);
    let counts = rig.counts();
    for (cause, share) in [("get_never_stored", 0.2), ("get_expired", 0.4), ("get_evicted", 0.4)] {
        let found = counts.get(cause) as f64 / counts.misses() as f64;
        assert!((found - share).abs() < 0.03, "{cause}: {found}");
    }
}

#[test]
fn a_flood_of_requests_thins_the_sample_only_for_a_while() {
    let mut rig = Rig::new();
    for request in 0..4_000_000 {
        rig.now = request / 400_000;
        rig.apply(Action::Get, u64::from(request % 1000), Some(1000));
    }
    assert!((15..50).contains(&rig.model.interval), "{}", rig.model.interval);
    assert_eq!(HitRatios::of(&rig.counts()).unwrap().0, [1.0; 3]);
    for request in 0..60_000 {
        rig.now = 10 + request / 100;
        rig.apply(Action::Get, u64::from(request % 1000), Some(1000));
    }
    assert_eq!(rig.model.interval, 1);
}

#[test]
fn keys_that_live_briefly_are_remembered_as_expired() {
    let mut rig = Rig::new();
    for key in 0..100_000 {
        rig.now = key as u32 / 100;
        rig.apply(SET, key, Some(1));
    }
    rig.now += 10;
    (0..100_000).for_each(|key| rig.apply(Action::Get, key, None));
    assert!(rig.counts().get("get_expired") > 93_000);
}

#[test]
fn a_busy_key_outside_the_sample_lends_its_misses_to_no_cause() {
    let mut rig = Rig::new();
    (0..40_000).for_each(|key| rig.apply(SET, key, Some(1000)));
    (0..2000).for_each(|key| rig.apply(Action::Delete { command: "delete" }, key, Some(0)));
    rig.counters.get_misses.add(50_000);
    assert!(HitRatios::of(&rig.counts()).is_none());
    (0..2000).for_each(|key| rig.apply(Action::Get, key, None));
    assert!((1600..2400).contains(&rig.counts().get("get_deleted")));
}
