//! What the tools that only read have in common: their flags, and how they print.

use std::io::{ErrorKind, Write};

use anyhow::{Context, Result};
use clap::Args;
use serde_json::Value;
use windrow_engine::Config;

use crate::cli::{StorageOptions, mebibytes};

#[derive(Debug, Args)]
#[command(mut_arg("device", |device| device.required(true)))]
pub struct Options {
    #[command(flatten)]
    storage: StorageOptions,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// Most RAM to use, in MiB or with a unit; twice the server's is enough
    #[arg(short, long, value_name = "MIB", default_value = "1024", value_parser = mebibytes)]
    memory_limit: u64,
}

impl Options {
    pub fn config(&self) -> Result<Config> {
        let mut config = self.storage.config()?;
        config.memory_bytes = self.memory_limit;
        Ok(config)
    }

    /// Prints whichever form was asked for.
    pub fn print(&self, json: &Value, lines: &[String]) -> Result<()> {
        print(&if self.json { format!("{json:#}") } else { lines.join("\n") })
    }
}

pub(super) fn print(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        // A reader such as `head` has all that it wants.
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the report to standard output"),
    }
}
