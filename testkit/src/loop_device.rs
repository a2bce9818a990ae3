//! A real block device over a temporary file.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::NamedTempFile;

use crate::{skip, tool};

/// A loop device, detached when dropped.
pub struct LoopDevice {
    path: PathBuf,
    losetup: PathBuf,
    backing: NamedTempFile,
}

impl LoopDevice {
    /// Attaches a device full of zeros, or reports the test as skipped: this needs root.
    pub fn attach(size_bytes: u64, sector_bytes: u32) -> Option<Self> {
        Self::try_attach(size_bytes, sector_bytes)
            .inspect_err(|reason| skip(&format!("no loop device: {reason}")))
            .ok()
    }

    fn try_attach(size_bytes: u64, sector_bytes: u32) -> Result<Self, String> {
        let losetup = tool("losetup").ok_or("losetup is not installed")?;
        let backing = NamedTempFile::new().expect("a temporary file");
        backing.as_file().set_len(size_bytes).expect("a sparse file");
        let output = Command::new(&losetup)
            .args(["--find", "--show", "--sector-size", &sector_bytes.to_string()])
            .arg(backing.path())
            .output()
            .map_err(|cause| cause.to_string())?;
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).trim().to_owned());
        }
        let path = String::from_utf8_lossy(&output.stdout).trim().into();
        Ok(Self { path, losetup, backing })
    }

    /// The file that holds the device's contents.
    pub fn backing(&self) -> &Path {
        self.backing.path()
    }

    /// The device's node.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        let _ = Command::new(&self.losetup).arg("--detach").arg(&self.path).status();
    }
}
