//! The flags that the server and the tools need to open a store.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use hex::FromHex;
use windrow_engine::{Config, DeviceSpec, EncryptionKey, KernelBackend};

use super::values::named;
use crate::text_file::read_text;

#[derive(Debug, Args)]
pub struct StorageOptions {
    /// A file or block device as PATH[:SIZE], or spdk:0000:5e:00.0, or spdk:tcp://HOST:PORT/NQN;
    /// repeat it for several drives
    #[arg(long)]
    pub device: Vec<DeviceSpec>,

    /// Kernel storage path; auto tries io_uring, then AIO
    #[arg(long, default_value = "auto", value_parser = named(&[
        ("auto", KernelBackend::Auto),
        ("uring", KernelBackend::Uring),
        ("aio", KernelBackend::Aio),
    ]))]
    pub backend: KernelBackend,

    /// Encrypt the store with the master key in this file, as made by `openssl rand -hex 32`
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,

    /// The master key that --key-file replaces
    #[arg(long, value_name = "FILE")]
    old_key_file: Option<PathBuf>,
}

impl StorageOptions {
    /// The engine's configuration, with the keys that the files hold.
    pub fn config(&self) -> Result<Config> {
        let mut config = self.config_without_keys();
        config.key = self.key_file.as_deref().map(read_key).transpose()?;
        config.old_key = self.old_key_file.as_deref().map(read_key).transpose()?;
        Ok(config)
    }

    pub fn config_without_keys(&self) -> Config {
        let mut config = Config::new(self.device.clone());
        config.backend = self.backend;
        config
    }
}

fn read_key(path: &Path) -> Result<EncryptionKey> {
    let name = path.display();
    let text = read_text(path).with_context(|| format!("cannot read the key in {name}"))?;
    // The library's error would quote part of the key.
    let bytes = <[u8; EncryptionKey::BYTES]>::from_hex(text.trim()).ok();
    bytes.map(EncryptionKey::from).with_context(|| {
        format!("{name} must hold 64 hex digits and nothing else, as `openssl rand -hex 32` prints")
    })
}
