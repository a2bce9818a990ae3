//! A key-value log on flash, with a compact index in RAM.
//!
//! [`Store::open`] gives a [`Core`] for each thread, and each thread drives its [`Worker`] in a
//! loop of its own. The engine knows nothing of protocols or sockets.

mod budget;
mod clock;
mod commit;
mod config;
mod device;
mod doorbell;
mod drive;
mod error;
mod format;
mod fullness;
mod hash;
mod host;
mod ids;
mod index;
mod io;
mod lane;
mod large;
mod ledger;
mod log;
mod lookup;
mod memory;
mod muster;
mod partition;
mod placement;
mod planted;
mod provision;
mod reclaim;
mod record_reader;
mod recovery;
mod resize;
mod roll_call;
mod root_file;
mod rounds;
mod scan;
mod shared;
#[cfg(test)]
mod sim;
mod space;
mod stats;
mod store;
mod summary_reader;
mod task;
mod trimmer;
mod worker;
mod writer;

pub use clock::{Expiry, Now};
pub use commit::{Barrier, Body, Change, Refusal};
pub use config::{Config, Durability};
pub use device::{DeviceSpec, KernelBackend, parse_size};
pub use doorbell::Doorbell;
pub use error::{Error, Result};
pub use format::record::{INLINE_BYTES_MAX, KEY_BYTES_MAX, VALUE_BYTES_MAX};
pub use large::{Large, LargeReader, Lost, Upload};
pub use lookup::{Item, Lookup, Value, Want};
pub use resize::Resize;
pub use stats::{Counter, Stats};
pub use store::{Status, Store};
pub use worker::{Core, Events, Worker};
