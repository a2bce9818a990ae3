//! `windrow resize`.

use anyhow::Result;
use clap::Args;
use windrow_engine::DeviceSpec;
use windrow_engine::tools::Resize;

use super::progress::with_bar;
use crate::cli::{StorageOptions, mebibytes};

/// Name every drive that the store should have with --device, and give a size to those that are
/// new or should grow
#[derive(Debug, Args)]
#[command(mut_arg("device", |device| device.required(true)))]
pub struct Options {
    #[command(flatten)]
    storage: StorageOptions,

    /// A drive to move the keys off
    #[arg(long, value_name = "DEVICE")]
    remove: Vec<DeviceSpec>,

    /// Give up the drives that are missing, and their keys
    #[arg(long)]
    forget_missing: bool,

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
        config.memory_bytes = self.memory_limit;
        config.accept_damage = self.accept_damage;
        let mut resize = Resize::default();
        resize.remove.clone_from(&self.remove);
        resize.forget_missing = self.forget_missing;
        with_bar("moving keys", |progress| resize.run(&config, progress))?;
        tracing::info!("resized; the store's drives are now those given with --device");
        Ok(())
    }
}
