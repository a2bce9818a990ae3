//! What makes room, and what may be refused or evicted for lack of it.

use super::large::CHUNK;
use super::{HOUR, Machine, Running, TODAY};
use crate::base::clock::Expiry;
use crate::base::device_spec::DeviceSpec;
use crate::base::ids::KeySpace;
use crate::ops::barrier::Barrier;
use crate::ops::commit::{Attributes, Body, Change};
use crate::ops::refusal::Refusal;

/// A hundred such values take 1% of the device.
const VALUE: &[u8] = &[7; 1610];

impl Running<'_> {
    fn fill(&mut self, name: &str, count: u32, expiry: Expiry) {
        for number in 0..count {
            self.store(&format!("{name}{number}"), VALUE, expiry).unwrap();
        }
    }

    /// An expiry in a day, at the start of the step that it is counted in. One item expires at the
    /// end of that step.
    fn expiry_with_a_straggler(&mut self) -> Expiry {
        let step = self.worker.expiry_in(24 * HOUR as i64).0.next_multiple_of(2048);
        self.store("straggler", VALUE, Expiry(step + 2048)).unwrap();
        Expiry(step + 1)
    }

    fn wait_for(&mut self, expiry: Expiry) {
        self.wait(self.worker.seconds_left(expiry).unwrap().into());
    }
}

#[test]
fn items_that_expired_a_moment_ago_go_before_live_ones() {
    let machine = Machine::new();
    let mut store = machine.boot(TODAY);
    store.fill("lasting", 3000, Expiry::NEVER);
    let expiry = store.expiry_with_a_straggler();
    store.fill("brief", 4500, expiry);
    store.wait_for(expiry);
    store.fill("new", 4500, Expiry::NEVER);
    let stats = store.worker.store().stats();
    assert_eq!((stats.evictions, stats.items), (0, 7501));
    store.stop();
}

#[test]
fn items_that_expired_a_moment_ago_make_room_in_a_store_that_does_not_evict() {
    let machine = Machine::new();
    let mut store = machine.boot_with(TODAY, |config| config.evict = false);
    let expiry = store.expiry_with_a_straggler();
    let count = (0..).find(|number| store.store(&format!("k{number}"), VALUE, expiry).is_err());
    store.wait_for(expiry);
    // The open segment is not swept.
    store.until(|worker| worker.store().stats().items < 200);
    store.fill("new", count.unwrap() - 200, Expiry::NEVER);
    store.stop();
}

#[test]
fn a_large_value_that_a_clearing_overtakes_never_takes_a_later_value_away() {
    let machine = Machine::new();
    let mut store = machine.boot_with(TODAY, |config| config.evict = false);
    let [alone, rival] = ["alone", "rival"].map(|key| store.begin_large(key).unwrap());
    let now = store.worker.expiry_in(0);
    store.worker.clear(KeySpace::DEFAULT, now, &mut Barrier::default()).unwrap();
    store.set_for("rival", HOUR);
    assert!(store.finish_large("alone", alone).is_ok());
    assert_eq!(store.finish_large("rival", rival), Err(Refusal::Full));
    assert_eq!(["alone", "rival"].map(|key| store.seconds_left(key)), [None, Some(HOUR)]);
    assert_eq!(store.worker.store().stats().items, 1);
    store.stop();
}

#[test]
fn a_full_index_takes_overwrites_of_a_large_value_and_refuses_a_new_one_unwritten() {
    let machine = Machine::new();
    let mut store = machine.boot_with(TODAY, |config| {
        (config.evict, config.index_buckets_max) = (false, 200);
    });
    for round in 0..50 {
        let upload = store.begin_large("large").unwrap();
        store.finish_large("large", upload).unwrap();
        let is_refused = |number: &u32| {
            store.store(&format!("k{round}-{number}"), b"v", Expiry::NEVER) == Err(Refusal::Full)
        };
        (0..).find(is_refused);
        assert_eq!(store.begin_large("other").err(), Some(Refusal::Full));
    }
    store.stop();
}

#[test]
fn a_value_that_is_only_appended_to_outlasts_a_flood() {
    let machine = Machine::new();
    let mut store = machine.boot(TODAY);
    let upload = store.begin_large("list").unwrap();
    store.finish_large("list", upload).unwrap();
    for round in 1..=30 {
        store.fill(&format!("flood{round}-"), 1000, Expiry::NEVER);
        let lookup = store.find("list");
        let bytes = lookup.item().expect("it was kept").value.size_bytes() + 1;
        let mut upload = store.insist(|worker| worker.begin_append(&lookup, bytes)).unwrap();
        while let len @ 1.. = upload.wants_bytes() {
            store.insist(|worker| worker.upload(&mut upload, &CHUNK[..len])).unwrap();
        }
        let change = Change::Store(Attributes::new(0, Expiry::NEVER), Body::Upload(&upload));
        store.change("list", change).unwrap();
    }
    store.stop();
}

#[test]
fn a_crash_keeps_a_key_that_changed_many_times_before_a_flush() {
    let machine = Machine::new();
    let mut store = machine.boot(TODAY);
    for hours in 1..=4 {
        store.set_for("k", hours * HOUR);
        (hours == 1 || hours == 4).then(|| store.flush());
    }
    drop(store);
    let mut store = machine.boot(TODAY);
    assert!(store.seconds_left("k") > Some(3 * HOUR));
    store.stop();
}

#[test]
fn values_that_would_leave_much_of_a_write_unit_empty_still_fill_their_segments() {
    for value_bytes in [54_000, 65_536] {
        let (machine, value) = (Machine::new(), vec![7; value_bytes]);
        let boot = || {
            machine.boot_with(TODAY, |config| {
                let path = machine.folder.path().join("large");
                config.devices = vec![DeviceSpec::path(path, Some(4 << 30))];
                (config.partitions, config.unit_bytes) = (Some(1), Some(64 << 10));
            })
        };
        let (mut store, count) = (boot(), (36 << 20) / value_bytes);
        let free_segments = store.worker.store().stats().free_segments;
        for number in 0..count {
            store.store(&format!("k{number}"), &value, Expiry::NEVER).unwrap();
        }
        // Padded to whole units, these nine segments' worth would take eleven or more.
        assert_eq!(free_segments - store.worker.store().stats().free_segments, 10);
        store.flush();
        drop(store);
        let store = boot();
        assert_eq!(store.worker.store().stats().items, count as u64);
        store.stop();
    }
}
