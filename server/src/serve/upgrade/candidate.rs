//! The binary and the config file that an upgrade checks, which may be replaced at any moment.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use crate::process::program::Program;

pub struct Candidate {
    program: Program,
    binary: Watched,
    opened: OwnedFd,
    config: Option<Watched>,
}

struct Watched {
    path: PathBuf,
    version: Option<(u64, u64, i64, i64)>,
}

impl Watched {
    /// The inode's change time would not do, as a new hard link or owner moves it too.
    fn new(path: &Path) -> Self {
        let found = path.metadata().ok();
        let version = found.map(|it| (it.ino(), it.len(), it.mtime(), it.mtime_nsec()));
        Self { path: path.to_owned(), version }
    }

    fn has_changed(&self) -> bool {
        Self::new(&self.path).version != self.version
    }
}

impl Candidate {
    pub fn open(program: &Program, config: Option<&Path>) -> io::Result<Self> {
        Ok(Self {
            program: program.clone(),
            binary: Watched::new(program.path()),
            opened: rustix::fs::open(
                program.path(),
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
            )?,
            config: config.map(|path| Watched::new(&program.folder().join(path))),
        })
    }

    pub fn has_changed(&self) -> bool {
        self.config.iter().chain([&self.binary]).any(Watched::has_changed)
    }

    /// The program that has been checked, also once it is too late to cancel the upgrade.
    pub fn program(&self) -> Program {
        match self.binary.has_changed() {
            true => self.program.opened_as(self.opened.as_fd()),
            false => self.program.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use serde_json::{from_value, json, to_value};

    use super::*;

    #[test]
    fn the_binary_that_was_opened_is_run_although_it_has_been_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("windrow");
        let text = |path: &Path| to_value(path.as_os_str()).unwrap();
        let program = from_value(json!({ "path": text(&path), "folder": text(folder.path()) }));
        symlink("/bin/true", &path).unwrap();
        let candidate = Candidate::open(&program.unwrap(), None).unwrap();
        assert!(!candidate.has_changed() && candidate.program().path() == path);

        std::fs::remove_file(&path).unwrap();
        symlink("/bin/false", &path).unwrap();
        assert!(candidate.has_changed());
        assert!(candidate.program().command(&[]).output().unwrap().status.success());
    }
}
