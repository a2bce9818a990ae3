//! Tenants, through the non-blocking interface.

use windrow_engine::nonblocking::{Barrier, Events, KeySpace, Now, Refusal, Store, Worker};
use windrow_engine::{Config, DeviceSpec};

fn turn(worker: &mut Worker) {
    worker.poll(Now::read(), &mut Events::default());
}

fn reach(worker: &mut Worker, mut barrier: Barrier) {
    while worker.reached(&mut barrier).is_pending() {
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
    let mut config =
        Config::new(vec![DeviceSpec::path(folder.path().join("store"), Some(32 << 20))]);
    (config.tenants, config.cores) = (true, 1);
    let (store, mut workers) = Store::open(&config).unwrap();
    let mut worker = workers.remove(0).start();
    while !worker.is_ready() {
        turn(&mut worker);
    }
    let (deleted, mut barrier) = (create(&store, &mut worker), Barrier::default());
    store.tenants().unwrap().remove(deleted, &mut barrier).unwrap();
    reach(&mut worker, barrier);
    let successor = create(&store, &mut worker);

    assert_eq!(worker.begin_upload(deleted, b"k", 1 << 20).err(), Some(Refusal::Full));
    assert!(worker.begin_upload(successor, b"k", 1 << 20).is_ok());
    worker.close().unwrap();
}
