//! The reserved key space.

use super::{Machine, Running, TODAY};
use crate::base::clock::Expiry;
use crate::base::ids::KeySpace;
use crate::log::contents::Want;
use crate::ops::barrier::Barrier;
use crate::ops::commit::{Attributes, Body, Change};
use crate::ops::item::Value;
use crate::ops::refusal::Refusal;

fn write(store: &mut Running<'_>, key: &[u8], value: &[u8]) {
    write_until(store, key, value, Expiry::NEVER);
}

fn write_until(store: &mut Running<'_>, key: &[u8], value: &[u8], expiry: Expiry) {
    let mut lookup = store.worker.lookup(KeySpace::RESERVED, key, Want::Header, 0);
    let change = Change::Store(Attributes::new(0, expiry), Body::Bytes(value));
    let mut barrier = Barrier::default();
    let written = store.insist(|worker| match worker.resolve(&mut lookup, key) {
        true => worker.commit(&lookup, key, change, &mut barrier),
        false => Err(Refusal::Busy),
    });
    written.unwrap();
    // The clock stands still, so no timer starts the round.
    store.worker.hasten(&barrier);
    store.until(|worker| worker.reached(&mut barrier).is_ready());
}

fn read(store: &mut Running<'_>, key: &[u8]) -> Option<Vec<u8>> {
    let mut lookup = store.worker.lookup(KeySpace::RESERVED, key, Want::Value, 0);
    store.until(|worker| worker.resolve(&mut lookup, key));
    let Value::Bytes(value) = lookup.item()?.value else { panic!("the value is small") };
    Some(value.to_vec())
}

#[test]
fn reserved_records_are_no_items_and_outlast_restarts_with_or_without_tenants() {
    for has_tenants in [false, true] {
        let machine = Machine::new();
        let mut store = machine.boot_with(TODAY, |config| config.tenants = has_tenants);
        write(&mut store, b"key", b"old");
        write(&mut store, b"key", b"new");
        let bytes = store.worker.store().reserved_bytes();
        assert!(bytes > 0);
        let expiry = store.worker.expiry_in(1000);
        write_until(&mut store, b"passing", b"old", expiry);
        write_until(&mut store, b"passing", b"new", expiry);
        assert_eq!(store.worker.store().reserved_bytes(), bytes);
        store.stop();

        let mut store = machine.boot_with(TODAY, |config| config.tenants = has_tenants);
        let (whole, stats) = (store.worker.store().clone(), store.worker.store().stats());
        assert_eq!((stats.items, stats.live_bytes, whole.reserved_bytes()), (0, 0, bytes));
        assert_eq!(whole.item_sizes(), []);
        assert!(store.find("key").item().is_none());
        whole.hide_before(Some(&whole.mark()));
        assert_eq!(read(&mut store, b"key").unwrap(), b"new");
        assert_eq!(read(&mut store, b"passing").unwrap(), b"new");
        store.stop();
    }
}

#[test]
fn reserved_records_are_never_evicted() {
    let machine = Machine::new();
    let mut store = machine.boot(TODAY);
    write(&mut store, b"key", &[7; 5000]);
    for number in 0..1500 {
        store.store(&number.to_string(), &[0; 30_000], Expiry::NEVER).unwrap();
    }
    assert!(store.worker.store().stats().evictions > 500);
    assert_eq!(read(&mut store, b"key").unwrap(), [7; 5000]);
    store.stop();
}

#[test]
fn a_reserved_record_that_has_expired_goes_in_reclaim_or_at_a_start() {
    let machine = Machine::new();
    for has_restart in [false, true] {
        let mut store = machine.boot(TODAY);
        for (key, seconds) in [(b"old", 10), (b"new", 100_000)] {
            let expiry = store.worker.expiry_in(seconds);
            write_until(&mut store, key, &[7; 5000], expiry);
        }
        store.wait(20);
        if has_restart {
            store.stop();
            store = machine.boot(TODAY + 100);
        }
        for number in 0..1500 {
            store.store(&number.to_string(), &[0; 30_000], Expiry::NEVER).unwrap();
        }
        assert_eq!([b"old", b"new"].map(|key| read(&mut store, key).is_some()), [false, true]);
        assert_eq!(store.worker.store().reserved_bytes(), 0);
        store.stop();
    }
}
