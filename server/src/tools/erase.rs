//! `windrow erase`.

use anyhow::Result;
use clap::Args;
use indicatif::HumanBytes;
use windrow_engine::tools::{Erased, erase};

use super::progress::with_bar;
use crate::cli::StorageOptions;

#[derive(Debug, Args)]
#[command(mut_arg("device", |device| device.required(true)))]
#[command(mut_arg("key_file", |key| key.hide(true)), mut_arg("old_key_file", |key| key.hide(true)))]
pub struct Options {
    #[command(flatten)]
    storage: StorageOptions,

    /// Erase devices that hold no store too
    #[arg(long)]
    force: bool,
}

impl Options {
    pub fn run(&self) -> Result<()> {
        let config = self.storage.config_without_keys();
        let erased = with_bar("erasing", |progress| erase(&config, self.force, progress))?;
        for Erased { name, bytes, is_discarded } in erased {
            let last = if is_discarded { ", and then discarded" } else { "" };
            tracing::info!("{name}: {} were overwritten and read back{last}", HumanBytes(bytes));
        }
        tracing::info!(
            "flash may keep older copies that no read reaches; only the drive's own sanitize \
             command, or destroying an encrypted store's key, does away with those"
        );
        Ok(())
    }
}
