//! Times to live on a host whose wall clock reads 1970 now and then.

use std::os::unix::fs::FileExt;

use super::{HOUR, Machine, Running, TODAY};

const IN_1970: u64 = 5;
use crate::base::clock::Expiry;
use crate::base::ids::KeySpace;
use crate::format::Stream;
use crate::format::journal::JournalRoot;
use crate::format::superblock::SUPERBLOCK_BYTES;
use crate::ops::barrier::Barrier;
use crate::ops::commit::Change;
use crate::ops::key_scan::{KeyScan, ScanStep};

#[test]
fn a_store_that_is_made_in_1970_keeps_its_items_when_the_clock_is_set() {
    for is_set_while_running in [true, false] {
        let machine = Machine::new();
        let mut store = machine.boot(IN_1970);
        store.set_for("k", 2 * HOUR);
        store.tick_to(if is_set_while_running { TODAY } else { IN_1970 + 1 });
        assert_eq!(store.seconds_left("k"), Some(2 * HOUR - 1));
        store.stop();

        let mut store = machine.boot(TODAY);
        assert_eq!(store.seconds_left("k"), Some(2 * HOUR - 1));
        store.set("dated", |worker| worker.expiry_at((TODAY + 3 * HOUR) as i64));
        store.stop();
        let mut store = machine.boot(TODAY + 2 * HOUR);
        assert_eq!(["k", "dated"].map(|key| store.seconds_left(key)), [None, Some(HOUR)]);
        store.stop();
    }
}

#[test]
fn an_outage_that_ends_in_1970_counts_once_the_clock_is_set() {
    for is_set_while_running in [true, false] {
        let machine = Machine::new();
        let mut store = machine.boot(TODAY);
        store.set_for("brief", HOUR);
        store.set_for("long", 3 * HOUR);
        store.stop();

        let mut store = machine.boot(IN_1970);
        store.tick_to(IN_1970 + 1);
        assert_eq!(store.seconds_left("brief"), Some(HOUR - 1));
        if is_set_while_running {
            store.tick_to(TODAY + 2 * HOUR);
        } else {
            store.stop();
            store = machine.boot(TODAY + 2 * HOUR);
        }
        assert_eq!(["brief", "long"].map(|key| store.seconds_left(key)), [None, Some(HOUR)]);
        store.stop();
    }
}

#[test]
fn a_clock_that_falls_back_to_1970_changes_no_time_to_live() {
    let machine = Machine::new();
    let mut store = machine.boot(TODAY);
    store.set_for("brief", 2);
    store.set_for("long", 2 * HOUR);
    (0..3).for_each(|second| store.tick_to(IN_1970 + second));
    store.set("dated", |worker| worker.expiry_at((TODAY + 2 * HOUR) as i64));
    let left = |store: &mut Running| ["brief", "long", "dated"].map(|key| store.seconds_left(key));
    assert_eq!(left(&mut store), [None, Some(2 * HOUR - 3), Some(2 * HOUR - 3)]);
    store.stop();

    let mut store = machine.boot(TODAY + HOUR);
    assert_eq!(left(&mut store), [None, Some(HOUR), Some(HOUR)]);
    store.stop();
}

#[test]
fn a_deleted_item_stays_gone_if_a_start_that_saw_it_expired_is_cut_short() {
    let machine = Machine::new();
    let mut store = machine.boot(TODAY);
    ["other", "k"].into_iter().for_each(|key| store.set_for(key, HOUR));
    store.flush();
    // A lone change is committed whole. The next waits only for its note.
    for key in ["other", "k"] {
        let (lookup, mut barrier) = (store.find(key), Barrier::default());
        store.worker.commit(&lookup, key.as_bytes(), Change::Delete, &mut barrier).unwrap();
        store.until(|worker| worker.reached(&mut barrier).is_ready());
    }
    drop(store);

    let path = machine.folder.path().join("store");
    let before = std::fs::read(&path).unwrap();
    drop(machine.boot(TODAY + 2 * HOUR));
    let file = std::fs::File::options().write(true).open(&path).unwrap();
    for copy in [0, JournalRoot::ANCHOR.0] {
        file.write_all_at(&before[copy as usize..][..SUPERBLOCK_BYTES], copy).unwrap();
    }
    let mut store = machine.boot(TODAY);
    assert_eq!(store.seconds_left("k"), None);
    store.stop();
}

#[test]
fn a_scan_lists_a_key_whose_old_value_expires_while_it_is_read() {
    let machine = Machine::new();
    let mut store = machine.boot(TODAY);
    store.set_for("k", 5);
    // Its batch is closed, so the scan reads the device.
    store.store("filler", b"v", Expiry::NEVER).unwrap();
    store.worker.state().drives()[0].partitions()[0]
        .lock()
        .logs_mut()
        .log_mut(Stream::New)
        .close_batch();
    store.flush();
    let (mut scan, mut keys) = (KeyScan::new(KeySpace::DEFAULT, 0), Vec::new());
    while store.worker.scan(&mut scan, |_| panic!("nothing is read yet")) != ScanStep::Reading {}
    store.set_for("k", HOUR);
    store.wait(10);
    store.until(|worker| {
        let step = worker.scan(&mut scan, |item| keys.push(item.key.to_vec()));
        worker.core().stay_awake();
        step == ScanStep::Ended { whole: true }
    });
    assert_eq!(keys, [&b"filler"[..], b"k"]);
    store.stop();
}
