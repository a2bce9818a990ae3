//! The subcommands.

mod admin_client;
mod check;
mod doctor;
mod encrypt;
mod erase;
mod generate;
mod inspect;
mod progress;
mod report;
mod resize;
mod tenant;
mod transfer;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};

use crate::cli::StorageOptions;

#[derive(Debug, Subcommand)]
pub enum Tool {
    /// Check whether this host suits a server with these flags, and say what to change; exits with
    /// 3 if the server could not run
    Doctor(doctor::Options),
    /// Make devices an empty store
    Format(Format),
    /// Enlarge a stopped store, or add, replace or remove drives, keeping the data
    Resize(resize::Options),
    /// Encrypt a stopped store in place, keeping the data
    Encrypt(encrypt::Options),
    /// Overwrite all of a stopped store's drives, to retire them
    Erase(erase::Options),
    /// Verify a stopped store, read-only; exits with 0 if it is sound, 3 if it is damaged, and 1 if
    /// it could not be checked
    Check(report::Options),
    /// Show a stopped store's format, drives, fill, and items' sizes and ages, read-only
    Inspect(report::Options),
    /// Manage a running server's tenants and their credentials, through its admin port
    Tenant(tenant::Options),
    #[command(flatten)]
    Transfer(transfer::Tool),
    /// Write the man pages into a folder
    Manual { folder: PathBuf },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

impl Tool {
    pub fn run(&self) -> Result<ExitCode> {
        match self {
            Self::Format(options) => options.run()?,
            Self::Resize(options) => options.run()?,
            Self::Encrypt(options) => options.run()?,
            Self::Erase(options) => options.run()?,
            Self::Tenant(options) => options.run()?,
            Self::Transfer(tool) => return tool.run(),
            Self::Manual { folder } => generate::manual(folder)?,
            Self::Completions { shell } => generate::completions(*shell)?,
            Self::Doctor(options) => return doctor::run(options),
            Self::Check(options) => return check::run(options),
            Self::Inspect(options) => inspect::run(options)?,
        }
        Ok(ExitCode::SUCCESS)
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
        windrow_engine::tools::format(&self.storage.config()?, self.force)?;
        tracing::info!("formatted an empty store");
        Ok(())
    }
}
