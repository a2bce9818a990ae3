//! What every other layer uses: ids, time, hashes, memory, errors, settings and counters.

pub mod clock;
pub mod config;
pub mod device_spec;
pub mod doorbell;
pub mod error;
pub(crate) mod evictions;
pub mod failpoint;
pub mod hash;
pub mod ids;
pub mod key;
pub mod limits;
pub mod memory;
pub mod memory_file;
pub(crate) mod prefetch;
pub(crate) mod shared;
pub(crate) mod stats;
pub mod task;
