//! A key-value log on flash, with a compact index in RAM.
//!
//! [`Db::open`] opens or makes a store, and each thread works on it through a [`Handle`], whose
//! calls block. A program with event loops of its own uses the [`nonblocking`] interface instead.
//!
//! ```
//! use windrow_engine::{Config, Db, DeviceSpec};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("store");
//! let db = Db::open(&Config::new(vec![DeviceSpec::path(path, Some(16 << 20))]))?;
//! let handle = db.handle();
//! handle.put(b"greeting", b"hello", None)?;
//! assert_eq!(handle.get(b"greeting")?, Some(b"hello".to_vec()));
//! assert!(handle.delete(b"greeting")?);
//! db.close()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// `tests/layers.rs` lists these from the lowest up, and checks that each imports only lower ones.
mod api;
mod background;
mod base;
mod cache;
mod device;
mod format;
mod index;
mod log;
mod open;
mod ops;
#[cfg(test)]
mod sim;
mod state;
pub mod tools;

pub use api::db::{Db, Handle, Keys, Swap};
pub use base::config::{Config, Durability};
pub use base::device_spec::{DeviceSpec, KernelBackend, parse_size};
pub use base::error::{Error, Result};
pub use base::key::EncryptionKey;
pub use base::limits::KEY_BYTES_MAX;
pub use base::stats::Stats;
#[cfg(feature = "fuzzing")]
pub use format::fuzzing;
pub use format::record::VALUE_BYTES_MAX;

/// The interface for programs that run their own event loops, as the windrow server does.
///
/// [`Store::open`](nonblocking::Store::open) gives a worker for each thread. That thread calls
/// [`Worker::poll`](nonblocking::Worker::poll) in a loop, which does the worker's I/O and background
/// work. Every operation returns at once, and one that has to wait is called again after a poll.
///
/// A change takes three steps. Look the key up. Decide from what was found, and commit; if the key
/// has changed meanwhile, the commit is refused and the lookup is resolved again. Then wait for the
/// barrier, which says when the change is durable enough to acknowledge.
///
/// ```
/// use windrow_engine::nonblocking::*;
/// use windrow_engine::{Config, DeviceSpec};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("store");
/// let (_store, mut workers) = Store::open(&Config::new(vec![DeviceSpec::path(path, Some(16 << 20))]))?;
/// let mut worker = workers.remove(0).start();
/// let turn = |worker: &mut Worker| worker.poll(Now::read(), &mut Events::default());
/// while !worker.is_ready() {
///     turn(&mut worker);
/// }
///
/// let mut lookup = worker.lookup(KeySpace::DEFAULT, b"key", Want::Value, 0);
/// let change = Change::Store(Attributes::new(0, Expiry::NEVER), Body::Bytes(b"value"));
/// let mut barrier = Barrier::default();
/// loop {
///     if worker.resolve(&mut lookup, b"key") {
///         match worker.commit(&lookup, b"key", change, &mut barrier) {
///             Ok(_cas) => break,
///             Err(Refusal::Conflict | Refusal::Busy) => {}
///             Err(refusal) => panic!("the store is full or has failed: {refusal:?}"),
///         }
///     }
///     turn(&mut worker);
/// }
/// while worker.reached(&mut barrier).is_pending() {
///     turn(&mut worker);
/// }
///
/// while !worker.resolve(&mut lookup, b"key") {
///     turn(&mut worker);
/// }
/// assert!(matches!(lookup.item().map(|item| item.value), Some(Value::Bytes(b"value"))));
/// drop(lookup);
/// worker.close()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub mod nonblocking {
    pub use crate::api::marks::Mark;
    pub use crate::api::store::{Status, Store};
    pub use crate::api::worker::{Events, UnstartedWorker, Worker};
    pub use crate::base::clock::{Expiry, Now};
    pub use crate::base::doorbell::Doorbell;
    pub use crate::base::evictions::{EvictedItem, EvictionListener};
    pub use crate::base::ids::KeySpace;
    pub use crate::format::record::INLINE_BYTES_MAX;
    pub use crate::log::contents::Want;
    pub use crate::open::inheritance::Handover;
    pub use crate::ops::barrier::Barrier;
    pub use crate::ops::commit::{Attributes, Body, Change};
    pub use crate::ops::item::{Item, Value};
    pub use crate::ops::key_scan::{KeyScan, ScanStep, ScannedItem, SuspendedScan};
    pub use crate::ops::large::{Large, LargeReader, Lost, SuspendedRead, SuspendedUpload, Upload};
    pub use crate::ops::lookup::Lookup;
    pub use crate::ops::refusal::Refusal;
}

/// Key spaces with quotas, for a store that is shared among tenants. They are managed through
/// [`Store::tenants`](nonblocking::Store::tenants).
pub mod tenants {
    pub use crate::base::limits::TENANTS_MAX;
    pub use crate::ops::tenants::{SavedTenant, TenantAdmin, TenantError};
    pub use crate::state::tenant::Usage;
}

/// Counters that one thread raises without a locked instruction, and any thread may read.
pub mod metrics {
    pub use crate::base::evictions::EvictionAges;
    pub use crate::base::stats::{Counter, Latencies};
}

/// What the engine finds out about its host and its drives, for programs that check a host before
/// they open a store.
pub mod host {
    pub use crate::device::Health;
    pub use crate::device::resources::{
        HugePagePool, is_under_dev, locked_bytes_max, use_direct_io,
    };
    pub use crate::device::sysfs::{Disk, PciDevice, numa_node_of, read as read_sysfs};
    pub use crate::open::memory_plan::pinned_bytes_per_drive;
}
