//! Where a program under test keeps its data.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::fs::OFlags;

#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub path: PathBuf,
    /// How much of it to use. An SPDK namespace is used whole.
    pub bytes: u64,
    /// Whether it is the user's, and may hold something. If not, it is a scratch file.
    pub is_device: bool,
}

impl Place {
    pub fn file(path: PathBuf, bytes: u64) -> Self {
        Self { path, bytes, is_device: false }
    }

    pub fn device(name: &str, bytes: u64) -> Self {
        Self { path: name.into(), bytes, is_device: true }
    }

    pub fn is_spdk(&self) -> bool {
        self.is_device && self.path.as_os_str().as_encoded_bytes().starts_with(b"spdk:")
    }

    /// As windrow's `--device` takes it.
    pub fn spec(&self) -> OsString {
        let mut spec = self.path.clone().into_os_string();
        if !self.is_spdk() {
            spec.push(format!(":{}", self.bytes));
        }
        spec
    }

    /// The same for every name of a device, which must exist.
    pub fn identity(&self) -> Result<PathBuf> {
        if self.is_spdk() {
            return Ok(self.path.clone());
        }
        self.path.canonicalize().with_context(|| format!("cannot find {}", self.path.display()))
    }

    /// Fails on a block device that is mounted or otherwise in use.
    pub fn open_to_write(&self) -> Result<File> {
        let is_block = self.path.metadata().is_ok_and(|data| data.file_type().is_block_device());
        let flags = if is_block { OFlags::EXCL } else { OFlags::CREATE };
        let file = File::options().write(true).custom_flags(flags.bits() as i32).open(&self.path);
        file.with_context(|| format!("cannot write to {}", self.path.display()))
    }
}
