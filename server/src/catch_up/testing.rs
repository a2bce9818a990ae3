//! A node without links or clients, for unit tests.

use std::time::Instant;

use tempfile::TempDir;
use windrow_engine::nonblocking::{Events, Now, Store, Worker};
use windrow_engine::{Config, DeviceSpec, Durability};

use super::{CatchUp, Node, Secret, Settings};

/// Its store is ready, and its record has not been opened.
pub fn lone_node(nodes: Vec<Node>) -> (TempDir, CatchUp, Worker) {
    let folder = tempfile::tempdir().unwrap();
    let device = DeviceSpec::path(folder.path().join("store"), Some(16 << 20));
    let (store, mut workers) = Store::open(&Config::new(vec![device])).unwrap();
    let doorbells = vec![workers[0].doorbell()];
    let mut worker = workers.remove(0).start();
    while !worker.is_ready() {
        worker.poll(Now::read(), &mut Events::default());
    }
    let (secret, started) = (Secret::load(None).unwrap(), Instant::now());
    let settings = Settings { secret, drops: true, durability: Durability::Always, started };
    (folder, CatchUp::new(settings, &store, nodes, doorbells, None), worker)
}
