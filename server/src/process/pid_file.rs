//! The file that tells init scripts the process's id.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// Removes its file when dropped.
pub struct PidFile(PathBuf);

impl PidFile {
    /// As in memcached a failure is only logged: Debian's flags name a folder that exists only
    /// under its own service.
    pub fn write(path: &Path) -> Option<Self> {
        let warn = |cause: &io::Error| {
            let path = path.display();
            tracing::warn!("cannot write {path}: {cause}; give -P a file that this user may write");
        };
        // A daemon changes its working folder, so a relative path could not be removed later.
        std::path::absolute(path).and_then(Self::replace).inspect_err(warn).ok()
    }

    /// Writes a temporary file and renames it, so that a reader never sees half an id and a
    /// symbolic link at the path is not followed.
    fn replace(path: PathBuf) -> io::Result<Self> {
        if fs::metadata(&path).is_ok_and(|found| !found.is_file()) {
            return Err(io::Error::other("it is not a regular file"));
        }
        let (id, mut draft) = (std::process::id(), path.clone().into_os_string());
        draft.push(format!(".{id}"));
        let written = writeln!(File::create_new(&draft)?, "{id}");
        written.and_then(|()| fs::rename(&draft, &path)).map(|()| Self(path)).inspect_err(|_| {
            let _ = fs::remove_file(&draft);
        })
    }
}

impl Drop for PidFile {
    fn drop(&mut self) {
        // A newer server may have written its own id there.
        let id = std::process::id().to_string();
        if fs::read_to_string(&self.0).is_ok_and(|text| text.trim() == id) {
            let _ = fs::remove_file(&self.0);
        }
    }
}
