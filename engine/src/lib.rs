//! A key-value log on flash, with a compact index in RAM.
//!
//! [`Db::open`] opens or makes a store, and each thread works on it through a [`Handle`].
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

mod allowance;
mod barrier;
mod budget;
mod clock;
mod commit;
mod config;
mod contents;
mod device;
mod doorbell;
mod drive;
mod embed;
mod error;
#[doc(hidden)]
pub mod examine;
mod format;
mod fullness;
mod hash;
mod host;
mod hot;
mod ids;
mod index;
mod io;
mod item;
mod lane;
mod large;
mod ledger;
mod log;
mod lookup;
mod memory;
mod muster;
mod ownership;
mod partition;
mod placement;
mod planted;
mod provision;
mod reclaim;
mod record_reader;
mod recovery;
mod refusal;
mod resize;
mod roll_call;
mod root_file;
mod rounds;
mod scan;
mod service;
mod shared;
#[cfg(test)]
mod sim;
mod sizes;
mod space;
mod spot;
mod stats;
mod store;
mod summary_reader;
mod task;
mod tenant;
mod trimmer;
mod walk;
mod worker;
mod writer;

pub use config::{Config, Durability};
pub use device::{DeviceSpec, KernelBackend};
pub use embed::{Db, Handle};
pub use error::{Error, Result};
#[cfg(fuzzing)]
pub use format::fuzzing;
pub use format::record::{KEY_BYTES_MAX, VALUE_BYTES_MAX};
pub use stats::Stats;

// The server's interface, which may change in any release. `Store::open` gives a `Core` for each
// thread, and each thread drives its `Worker` in a loop of its own that never blocks.
#[doc(hidden)]
pub use {
    barrier::Barrier,
    clock::{Expiry, Now},
    commit::{Attributes, Body, Change},
    device::{Health, limits, parse_size, sysfs},
    doorbell::Doorbell,
    format::record::INLINE_BYTES_MAX,
    item::{Item, Value, Want},
    large::{Large, LargeReader, Lost, Upload},
    lookup::Lookup,
    refusal::Refusal,
    resize::Resize,
    sizes::Sizes,
    stats::{Counter, Latencies},
    store::{Status, Store},
    tenant::{Listing, TENANTS_MAX, Tenant, TenantError, Usage},
    walk::{Listed, Walk, Walked},
    worker::{Core, Events, Worker},
};
