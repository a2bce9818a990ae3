//! What keeps the cores out of each other's way.

use std::collections::BTreeSet;

use super::{Machine, TODAY};
use crate::base::clock::Expiry;
use crate::base::device_spec::DeviceSpec;
use crate::base::ids::KeySpace;
use crate::log::contents::Want;
use crate::ops::barrier::Barrier;
use crate::ops::commit::{Attributes, Body, Change};
use crate::state::partition::Partition;

#[test]
fn stats_and_gets_of_untouched_items_pass_locked_partitions() {
    let machine = Machine::new();
    let mut store = machine.boot(TODAY);
    let keys: Vec<_> = (0..20).map(|number| format!("k{number}")).collect();
    keys.iter().for_each(|key| _ = store.store(key, &[7; 3000], Expiry::NEVER).unwrap());
    let expiry = store.worker.expiry_in(100);
    let old = store.find("k0").item().unwrap().attributes();
    store.change("k0", Change::Amend(Attributes { expiry, ..old })).unwrap();

    let state = store.worker.state();
    let may_lock = |key: &&String| {
        let lookup = store.worker.lookup(KeySpace::DEFAULT, key.as_bytes(), Want::Hit, 0);
        let partition = state.drives()[0].partition(lookup.hash);
        let (_, pointer) = partition.index().candidates(lookup.hash)[0];
        partition.may_be_touched(partition.allocator().record_at(pointer.address), 3000)
    };
    let (locking, free): (Vec<_>, Vec<_>) = keys.iter().partition(may_lock);
    assert!(locking[0] == "k0" && free.len() > 15);
    let guards: Vec<_> = state.drives()[0].partitions().iter().map(Partition::lock).collect();
    assert_eq!(store.worker.store().stats().items, 20);
    for key in free.iter().map(|key| key.as_bytes()) {
        let mut lookup = store.worker.lookup(KeySpace::DEFAULT, key, Want::Hit, 0);
        assert!(store.worker.resolve(&mut lookup, key) && lookup.item().is_some());
    }
    drop(guards);
    store.stop();
}

#[test]
fn a_clearing_gives_the_index_back_over_later_turns() {
    let machine = Machine::new();
    let mut store = machine.boot(TODAY);
    let empty_bytes = store.worker.store().stats().index_bytes;
    (0..5000).for_each(|number| store.set(&format!("k{number}"), |_| Expiry::NEVER));
    let full_bytes = store.worker.store().stats().index_bytes;
    store.worker.clear(KeySpace::DEFAULT, Expiry::PAST, &mut Barrier::default()).unwrap();
    let stats = store.worker.store().stats();
    assert!(full_bytes > empty_bytes && (stats.items, stats.index_bytes) == (0, full_bytes));
    assert!((0..5000).all(|number| store.find(&format!("k{number}")).item().is_none()));
    store.until(|worker| worker.store().stats().index_bytes == empty_bytes);
    store.stop();
}

#[test]
fn cas_values_come_in_blocks_that_waste_few() {
    let machine = Machine::new();
    let mut store = machine.boot_with(TODAY, |config| {
        config.devices =
            vec![DeviceSpec::path(machine.folder.path().join("large"), Some(512 << 20))];
    });
    let (mut seen, mut last, mut falls) = (BTreeSet::new(), [0; 100], 0);
    for key in (0..20_000).map(|number| number % 100) {
        let cas = store.store(&format!("k{key}"), b"v", Expiry::NEVER).unwrap();
        falls += usize::from(seen.last() > Some(&cas));
        assert!(seen.insert(cas) && cas > std::mem::replace(&mut last[key], cas));
    }
    assert!(falls > 10_000 && seen.last() < Some(&21_000));
    store.stop();
}

#[test]
fn a_crowded_index_asks_for_reclaim_once() {
    let machine = Machine::new();
    let mut store = machine.boot_with(TODAY, |config| {
        (config.evict, config.index_buckets_max) = (false, 2000);
    });
    let capacity = store.worker.store().stats().index_capacity;
    (0..capacity).for_each(|number| store.set(&format!("k{number}"), |_| Expiry::NEVER));
    store.flush();
    let (worker, allocator) = (&store.worker, store.worker.state().drives()[0].allocator());
    let asks = |number: &u32| {
        let key = number.to_le_bytes();
        let mut lookup = worker.lookup(KeySpace::DEFAULT, &key, Want::Header, 0);
        let new = Attributes::new(0, Expiry::NEVER);
        let change = Change::Store(new, Body::Bytes(b""));
        assert!(worker.resolve(&mut lookup, &key));
        worker.commit(&lookup, &key, change, &mut Barrier::default()).unwrap();
        allocator.take_reclaim_request()
    };
    // A new segment asks too.
    assert!((1..=2).contains(&(0..100).filter(asks).count()));
    store.stop();
}
