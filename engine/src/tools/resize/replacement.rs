//! Gives a drive that is a file another size, by moving its keys to a new file that takes its name.
//!
//! The new file joins the store and the old one leaves it, in an ordinary resize. The old one is
//! the first to record that. So after a crash it tells whether the new file is to be finished or
//! thrown away.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, access, statvfs, statx};

use super::Resize;
use crate::base::config::Config;
use crate::base::device_spec::DeviceSpec;
use crate::base::error::{Doing, Result};
use crate::device::Access;
use crate::device::host::{Host, System};
use crate::open::memory_plan::open_options;

const SUFFIX: &str = ".windrow-resize";
/// How much of the file system's free space the new file may take while the old one is there.
const FREE_PERCENT_MAX: u64 = 90;

pub(super) struct Replacement {
    /// The old file's path, without symbolic links.
    old: PathBuf,
    new: PathBuf,
}

/// The new file of a replacement of this drive that was cut short.
pub(in crate::tools) fn leftover_of(spec: &DeviceSpec) -> Option<DeviceSpec> {
    let is_file = |file: &Replacement| file.new.symlink_metadata().is_ok_and(|it| it.is_file());
    Replacement::of(spec).filter(is_file).map(|file| DeviceSpec::path(file.new, None))
}

impl Replacement {
    /// None unless the drive is a regular file.
    pub fn of(spec: &DeviceSpec) -> Option<Self> {
        let old = fs::canonicalize(spec.as_path()?).ok().filter(|path| path.is_file())?;
        let mut new = old.clone().into_os_string();
        new.push(SUFFIX);
        Some(Self { old, new: new.into() })
    }

    pub fn has_begun(&self) -> bool {
        self.new.symlink_metadata().is_ok()
    }

    pub fn abandon(&self) -> Result<()> {
        fs::remove_file(&self.new).doing(|| format!("remove {}", self.new.display()))
    }

    /// How large the new file can be. An error says why there can be none.
    pub fn room_bytes(&self) -> io::Result<u64> {
        let found = statx(CWD, &self.old, AtFlags::empty(), StatxFlags::empty());
        if found.is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)) {
            return Err(io::Error::other("it is a mount point"));
        }
        access(self.folder(), rustix::fs::Access::WRITE_OK)
            .map_err(|_| io::Error::other("its folder may not be written to"))?;
        let system = statvfs(self.folder())?;
        Ok(system.f_bavail * system.f_frsize / 100 * FREE_PERCENT_MAX)
    }

    /// Replaces the drive `config.devices[number]` with a new file of `size_bytes`. Without a size,
    /// it finishes a replacement that has begun.
    pub fn run(
        &self,
        mut config: Config,
        number: usize,
        size_bytes: Option<u64>,
        progress: &mut dyn FnMut(f64),
    ) -> Result<()> {
        let final_bytes = config.devices[number].final_bytes;
        let new = DeviceSpec { final_bytes, ..DeviceSpec::path(&self.new, size_bytes) };
        let old = std::mem::replace(&mut config.devices[number], new);
        Resize { remove: vec![old.clone()], forget_missing: false }
            .apply(&config, &System, progress)?;
        // This waits until the kernel has let go of the old file, whose space is needed next.
        let _locked = System.open(&old, open_options(&config, Access::Write))?;
        self.rename().doing(|| format!("rename {} to {}", self.new.display(), self.old.display()))
    }

    fn rename(&self) -> io::Result<()> {
        let old = fs::metadata(&self.old)?;
        let new = File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(&self.new)?;
        // Only root may give a file away, and some file systems have no permissions.
        let _ = new.set_permissions(old.permissions());
        let _ = fchown(&new, Some(old.uid()), Some(old.gid()));
        fs::rename(&self.new, &self.old)?;
        File::open(self.folder())?.sync_all()
    }

    fn folder(&self) -> &Path {
        self.old.parent().expect("a file is in a folder")
    }
}
