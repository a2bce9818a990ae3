//! Moving items between running servers and files, a batch at a time.
//!
//! ```text
//! import   listing ──► source ──► target ──► source, again ──► target takes back what changed
//! dump     listing ──► source ──► format::Writer
//! load          format::Reader ──► target
//! ```

mod address;
mod batch;
mod client;
mod dump;
mod files;
mod flags;
mod format;
mod import;
mod item;
mod listing;
mod load;
mod peek;
mod rate_limit;
mod source;
mod summary;
mod target;

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;
use summary::Summary;

#[derive(Debug, Subcommand)]
pub enum Tool {
    /// Copy a running memcached's or windrow's items to a running server, overwriting nothing
    Import(import::Options),
    /// Back a running server's items up, as a stream that load and memcached can both take
    Dump(dump::Options),
    /// Restore a dump of windrow's or memcached-tool's to a running server, overwriting nothing
    Load(load::Options),
}

impl Tool {
    pub fn run(&self) -> Result<ExitCode> {
        let mut summary = Summary::default();
        let outcome = match self {
            Self::Import(options) => options.run(&mut summary),
            Self::Dump(options) => options.run(&mut summary),
            Self::Load(options) => options.run(&mut summary),
        };
        summary.report(outcome)
    }
}
