//! The subcommands, which work on a stopped store.

mod progress;
mod resize;

use anyhow::Result;
use clap::{Args, Subcommand};
use windrow_engine::Store;

use crate::cli::StorageOptions;

#[derive(Debug, Subcommand)]
pub enum Tool {
    /// Make devices an empty store
    Format(Format),
    /// Enlarge a stopped store, or add, replace or remove drives, keeping the data
    Resize(resize::Options),
}

impl Tool {
    pub fn run(&self) -> Result<()> {
        match self {
            Self::Format(options) => options.run(),
            Self::Resize(options) => options.run(),
        }
    }
}

#[derive(Debug, Args)]
#[command(mut_arg("device", |device| device.required(true)))]
pub struct Format {
    #[command(flatten)]
    storage: StorageOptions,

    /// Erase whatever the devices hold
    #[arg(long)]
    force: bool,
}

impl Format {
    fn run(&self) -> Result<()> {
        Store::format(&self.storage.config(), self.force)?;
        tracing::info!("formatted an empty store");
        Ok(())
    }
}
