//! `windrow encrypt`.

use anyhow::Result;
use clap::Args;
use windrow_engine::tools::encrypt;

use super::progress::with_bar;
use crate::cli::{StorageOptions, mebibytes};

#[derive(Debug, Args)]
#[command(mut_arg("device", |device| device.required(true)))]
#[command(mut_arg("key_file", |key| key.required(true)))]
pub struct Options {
    #[command(flatten)]
    storage: StorageOptions,

    /// Let a cache lose items if it has no room for them to grow
    #[arg(long)]
    evict: bool,

    /// Go on although damage costs keys
    #[arg(long)]
    accept_damage: bool,

    /// RAM to use, in MiB or with a unit; twice the server's is enough
    #[arg(short, long, value_name = "MIB", default_value = "1024", value_parser = mebibytes)]
    memory_limit: u64,
}

impl Options {
    pub fn run(&self) -> Result<()> {
        let mut config = self.storage.config()?;
        config.evict = self.evict;
        config.accept_damage = self.accept_damage;
        config.memory_bytes = self.memory_limit;
        with_bar("encrypting", |progress| encrypt(&config, progress))?;
        tracing::info!("the store is encrypted; serve it with the same --key-file");
        Ok(())
    }
}
