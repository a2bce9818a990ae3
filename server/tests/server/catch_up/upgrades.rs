//! Catching up across an upgrade in place.

use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Signal;
use windrow_bench::{Dataset, Generator, Until, Workload};

use super::{await_only, delete_on, hits, pair, store};
use crate::support::eventually;

#[test]
fn hidden_items_stay_hidden_and_a_stand_in_keeps_its_record() {
    let mut fleet = pair("");
    store(&mut fleet.node(1).client(), "deleted untouched");
    fleet.kill(1);
    delete_on(&mut fleet, 2, "deleted");
    fleet.node(2).upgrade();
    fleet.node(2).signal(Signal::STOP);
    fleet.start(1, "");
    let mut own = fleet.node(1).client();
    assert_eq!(hits(&mut own, "deleted untouched"), "");
    fleet.node(1).upgrade();
    assert_eq!((hits(&mut own, "deleted untouched"), own.stat("catch_up_hiding")), ("".into(), 1));
    fleet.node(2).signal(Signal::CONT);
    await_only(&mut own, "deleted untouched", "untouched");
}

#[test]
fn a_full_cache_under_writes_closes_its_record_and_keeps_its_index() {
    let mut fleet = pair("--durability consistent");
    store(&mut fleet.node(2).client(), "deleted untouched");
    fleet.stop(2);
    let (address, is_over) = (fleet.address(1), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut load = Generator::new(Dataset::new(100_000, 16, 30_000).unwrap(), 1);
            let sets = Workload::uniform(0..100_000, 1.0, Until::Sets(200)).pipelined(4, 16);
            while !is_over.load(Ordering::Relaxed) {
                load.run(address, &sets).unwrap().check().unwrap();
            }
        });
        let upgrader = scope.spawn(|| {
            for _ in 0..4 {
                let mut client = fleet.node(1).client();
                eventually("the cache evicts", || client.stat("evictions") > 200);
                fleet.node(1).upgrade();
            }
        });
        let upgraded = upgrader.join();
        is_over.store(true, Ordering::Relaxed);
        upgraded.unwrap();
    });
    delete_on(&mut fleet, 1, "deleted");
    fleet.start(2, "");
    await_only(&mut fleet.node(2).client(), "deleted untouched", "untouched");
}
