//! Files that hold users' keys and values: private, and never left behind half written.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// A file with no name, in the temporary folder.
pub fn scratch() -> io::Result<File> {
    let (file, path) = create_beside(&std::env::temp_dir().join("windrow-keys"))?;
    fs::remove_file(path)?;
    Ok(file)
}

/// A file that gets its name once it is complete, and is removed if it is dropped before.
pub struct PartialFile {
    pub file: File,
    path: PathBuf,
    final_path: PathBuf,
}

impl PartialFile {
    pub fn create(final_path: &Path) -> Result<Self> {
        let name = final_path.display();
        ensure!(
            fs::symlink_metadata(final_path).ok().is_none_or(|old| old.is_file()),
            "{name} is not a regular file; name one, or redirect standard output"
        );
        let (file, path) =
            create_beside(final_path).with_context(|| format!("cannot create {name}"))?;
        Ok(Self { file, path, final_path: final_path.to_owned() })
    }

    pub fn publish(self) -> Result<()> {
        let publish = || {
            self.file.sync_all()?;
            fs::rename(&self.path, &self.final_path)?;
            File::open(self.final_path.with_file_name("."))?.sync_all()
        };
        publish().with_context(|| format!("cannot finish {}", self.final_path.display()))
    }
}

impl Drop for PartialFile {
    fn drop(&mut self) {
        // Once it is published, nothing has this name.
        let _ = fs::remove_file(&self.path);
    }
}

fn create_beside(path: &Path) -> io::Result<(File, PathBuf)> {
    let mut random = [0; 6];
    aws_lc_rs::rand::fill(&mut random).map_err(io::Error::other)?;
    let mut name = path.as_os_str().to_owned();
    name.push(format!(".{}.partial", hex::encode(random)));
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&name)?;
    Ok((file, name.into()))
}
