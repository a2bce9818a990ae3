//! A load generator for any memcached text server, which checks every value that it is given.
//!
//! ```no_run
//! use windrow_bench::{Dataset, Generator, Until, Workload};
//!
//! # fn main() -> anyhow::Result<()> {
//! let server = "127.0.0.1:11211".parse()?;
//! let mut generator = Generator::new(Dataset::new(10_000, 16, 1024)?, 1);
//! generator.run(server, &Workload::fill(0..10_000))?;
//! generator.run(server, &Workload::uniform(0..10_000, 0.5, Until::Sets(50_000)))?.check()?;
//! generator.run(server, &Workload::read_back(0..10_000))?.check_all_hit()?;
//! # Ok(())
//! # }
//! ```

pub mod commands;
mod comparison;
mod control;
mod host;
mod interrupt;
mod load;
mod peers;
mod progress;

pub use control::{Control, Stats};
pub use host::peak_memory_bytes;
pub use load::{
    Crowd, Dataset, Gathered, Generator, Latency, Link, Mix, Order, Protocol, Report, Round,
    Served, Until, Workload,
};
