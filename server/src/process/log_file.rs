//! A daemon's log file (`--logfile`), which takes the place of standard error.

use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use rustix::stdio::{dup2_stderr, stderr};

/// The path of the file that standard error has become.
static IN_USE: OnceLock<PathBuf> = OnceLock::new();

pub struct LogFile {
    file: File,
    path: PathBuf,
}

impl LogFile {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let file = File::options().append(true).create(true).mode(0o640).open(path)?;
            // A daemon changes its working folder, so a relative path could not be reopened.
            io::Result::Ok(Self { file, path: std::path::absolute(path)? })
        };
        open().with_context(|| format!("cannot open {} (name another logfile)", path.display()))
    }

    pub fn replace_stderr(self) -> rustix::io::Result<()> {
        dup2_stderr(&self.file)?;
        IN_USE.get_or_init(|| self.path);
        Ok(())
    }
}

/// Makes `path` the log file of a daemon that has been upgraded in place. It usually is already.
pub fn resume(path: &Path) {
    if let Ok(path) = std::path::absolute(path) {
        IN_USE.get_or_init(|| path);
        reopen();
    }
}

/// Goes on in a new file if the log has been rotated. If that fails, the old one stays in use.
pub fn reopen() {
    let Some(path) = IN_USE.get() else { return };
    // The user of `-u` may be unable to open the file that root made.
    let both = path.metadata().ok().zip(rustix::fs::fstat(stderr()).ok());
    if both.is_some_and(|(named, open)| (named.dev(), named.ino()) == (open.st_dev, open.st_ino)) {
        return;
    }
    match LogFile::open(path).and_then(|file| Ok(file.replace_stderr()?)) {
        Ok(()) => tracing::info!("reopened the log file"),
        Err(error) => tracing::error!("keeping the old log file: {error:#}"),
    }
}
