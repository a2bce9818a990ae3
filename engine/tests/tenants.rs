//! Tenants, through the non-blocking interface.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use tempfile::TempDir;
use windrow_engine::nonblocking::{
    Attributes, Barrier, Body, Change, Events, Expiry, KeySpace, Now, Refusal, Store,
    UnstartedWorker, Value, Want, Worker,
};
use windrow_engine::{Config, DeviceSpec};

fn turn(worker: &mut Worker) {
    worker.poll(Now::read(), &mut Events::default());
}

fn reach(worker: &mut Worker, mut barrier: Barrier) {
    while worker.reached(&mut barrier).is_pending() {
        turn(worker);
    }
}

fn open(folder: &TempDir, size_bytes: u64, cores: usize) -> (Store, Vec<UnstartedWorker>) {
    let mut config =
        Config::new(vec![DeviceSpec::path(folder.path().join("store"), Some(size_bytes))]);
    (config.tenants, config.cores) = (true, cores);
    Store::open(&config).unwrap()
}

fn start(worker: UnstartedWorker) -> Worker {
    let mut worker = worker.start();
    while !worker.is_ready() {
        turn(&mut worker);
    }
    worker
}

/// Stores what `next` makes of a key's number, and returns the number that it had.
fn update(
    worker: &mut Worker,
    space: KeySpace,
    key: u64,
    next: impl Fn(Option<u64>) -> Option<u64>,
) -> Option<u64> {
    let key = &key.to_le_bytes();
    let mut lookup = worker.lookup(space, key, Want::Value, 0);
    loop {
        if worker.resolve(&mut lookup, key) {
            let old = lookup.item().map(|item| match item.value {
                Value::Bytes(bytes) => u64::from_le_bytes(bytes.try_into().unwrap()),
                Value::Large(_) => unreachable!(),
            });
            let Some(new) = next(old).map(u64::to_le_bytes) else { return old };
            let change = Change::Store(Attributes::new(0, Expiry::NEVER), Body::Bytes(&new));
            match worker.commit(&lookup, key, change, &mut Barrier::default()) {
                Ok(_) => return old,
                Err(refusal) => assert!(matches!(refusal, Refusal::Busy | Refusal::Conflict)),
            }
        }
        turn(worker);
    }
}

fn create(store: &Store, worker: &mut Worker) -> KeySpace {
    let (admin, mut barrier) = (store.tenants().unwrap(), Barrier::default());
    let space = admin.unused_key_space().unwrap();
    admin.clear(space, &mut barrier).unwrap();
    reach(worker, std::mem::take(&mut barrier));
    admin.save(space, 4 << 20, b"", &mut barrier).unwrap();
    reach(worker, barrier);
    space
}

#[test]
fn a_deleted_tenant_cannot_upload_on_its_successors_quota() {
    let folder = tempfile::tempdir().unwrap();
    let (store, mut workers) = open(&folder, 32 << 20, 1);
    let mut worker = start(workers.remove(0));
    let (deleted, mut barrier) = (create(&store, &mut worker), Barrier::default());
    store.tenants().unwrap().remove(deleted, &mut barrier).unwrap();
    reach(&mut worker, barrier);
    let successor = create(&store, &mut worker);

    assert_eq!(worker.begin_upload(deleted, b"k", 1 << 20).err(), Some(Refusal::Full));
    assert!(worker.begin_upload(successor, b"k", 1 << 20).is_ok());
    worker.close().unwrap();
}

#[test]
fn small_items_are_charged_exactly_and_evicted_oldest_first() {
    let folder = tempfile::tempdir().unwrap();
    let (store, mut workers) = open(&folder, 128 << 20, 1);
    let mut worker = start(workers.remove(0));
    let (space, keys) = (create(&store, &mut worker), 150_000);
    (0..keys).for_each(|key| _ = update(&mut worker, space, key, |_| Some(key)));
    let usage = store.tenants().unwrap().usage(space);
    let kept: Vec<_> =
        (0..keys).filter_map(|key| update(&mut worker, space, key, |_| None)).collect();
    assert_eq!((usage.items, usage.items + usage.evictions), (kept.len() as u64, keys));
    assert!((usage.quota_bytes / 10 * 9..=usage.quota_bytes).contains(&usage.charged_bytes));
    assert!(kept[0] > keys - usage.items - 1000, "{} of {keys}, from {}", kept.len(), kept[0]);
    worker.close().unwrap();
}

#[test]
fn no_change_carries_a_value_over_a_clearing_by_another_core() {
    const CLEARINGS: u64 = 20_000;
    let folder = tempfile::tempdir().unwrap();
    let (store, mut workers) = open(&folder, 128 << 20, 2);
    let (begun, ended) = (&AtomicU64::new(1), &AtomicU64::new(1));
    let (other, (sender, spaces)) = (workers.remove(1), std::sync::mpsc::channel());
    let (carried, hits) = std::thread::scope(|scope| {
        // A value is 0 when new. Then it is the last clearing that had begun when it was first seen.
        let changer = scope.spawn(move || {
            let (mut worker, space) = (start(other), spaces.recv().unwrap());
            let (mut carried, mut hits) = (0, 0);
            while let cleared @ ..CLEARINGS = ended.load(SeqCst) {
                let stamp = |old| if old == 0 { begun.load(SeqCst) } else { old };
                let old = update(&mut worker, space, 0, |old| Some(old.map_or(0, stamp)));
                carried += u64::from(old.is_some_and(|old| (1..cleared).contains(&old)));
                hits += u64::from(old > Some(0));
            }
            worker.close().unwrap();
            (carried, hits)
        });
        let mut worker = start(workers.remove(0));
        let space = create(&store, &mut worker);
        sender.send(space).unwrap();
        for clearing in 2..=CLEARINGS {
            while clearing % 1000 == 0 && update(&mut worker, space, 0, |_| None) <= Some(0) {
                turn(&mut worker);
            }
            begun.store(clearing, SeqCst);
            worker.clear(space, worker.expiry_in(0), &mut Barrier::default()).unwrap();
            ended.store(clearing, SeqCst);
            turn(&mut worker);
        }
        worker.close().unwrap();
        changer.join().unwrap()
    });
    assert!(carried == 0 && hits > 0, "{carried} of {hits}");
}

#[test]
fn an_item_that_another_core_saw_evicted_stays_gone() {
    const FLOOD: u64 = 100_000;
    let folder = tempfile::tempdir().unwrap();
    let (store, mut workers) = open(&folder, 128 << 20, 2);
    let (other, (sender, spaces)) = (workers.remove(1), std::sync::mpsc::channel());
    // The odd values mean that key 0 is being made anew.
    let (births, flooded) = (&AtomicU64::new(0), &AtomicU64::new(0));
    let (returns, misses) = std::thread::scope(|scope| {
        scope.spawn(move || {
            let (mut worker, space) = (start(other), spaces.recv().unwrap());
            while flooded.load(SeqCst) < FLOOD {
                if update(&mut worker, space, 0, |old| old).is_none() {
                    births.fetch_add(1, SeqCst);
                    update(&mut worker, space, 0, |_| Some(0));
                    births.fetch_add(1, SeqCst);
                }
            }
            worker.close().unwrap();
        });
        let mut worker = start(workers.remove(0));
        let space = create(&store, &mut worker);
        // The quota holds one item, so each evicts the other core's.
        store.tenants().unwrap().save(space, 150, b"", &mut Barrier::default()).unwrap();
        sender.send(space).unwrap();
        let (mut returns, mut misses) = (0, 0);
        for key in 1..=FLOOD {
            update(&mut worker, space, key, |_| Some(0));
            let born = births.load(SeqCst);
            let [first, second] = [(); 2].map(|()| update(&mut worker, space, 0, |_| None));
            let is_same_life = born % 2 == 0 && births.load(SeqCst) == born;
            returns += u64::from(is_same_life && first.is_none() && second.is_some());
            misses += u64::from(first.is_none());
            flooded.store(key, SeqCst);
        }
        worker.close().unwrap();
        (returns, misses)
    });
    assert!(returns == 0 && misses > 0, "{returns} of {misses}");
}

#[test]
fn a_clearing_that_reached_only_a_drive_that_then_left_stays_undone() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let boot = |names: &[&str]| {
        let mut config = Config::new(
            names.iter().map(|name| DeviceSpec::path(path(name), Some(16 << 20))).collect(),
        );
        (config.tenants, config.cores) = (true, 1);
        let (store, mut workers) = Store::open(&config).unwrap();
        (store, start(workers.remove(0)))
    };
    let (store, mut worker) = boot(&["a", "b", "c"]);
    let (space, mut barrier) = (create(&store, &mut worker), Barrier::default());
    (0..100).for_each(|key| _ = update(&mut worker, space, key, |_| Some(key)));
    worker.flush(&mut barrier);
    reach(&mut worker, std::mem::take(&mut barrier));
    let before = ["b", "c"].map(|name| (name, std::fs::read(path(name)).unwrap()));
    worker.clear(space, worker.expiry_in(0), &mut barrier).unwrap();
    reach(&mut worker, barrier);
    drop((worker, store));
    before.into_iter().for_each(|(name, bytes)| std::fs::write(path(name), bytes).unwrap());

    let kept = [&["b", "c"][..], &["a", "b", "c"]].map(|names| {
        let (store, mut worker) = boot(names);
        let space = store.tenants().unwrap().list()[0].space;
        let kept = (0..100).filter_map(|key| update(&mut worker, space, key, |_| None)).count();
        worker.close().unwrap();
        kept
    });
    assert!(kept[0] > 30 && kept[1] == kept[0], "{kept:?}");
}
