//! The users of `-Y` and `-S`, whose files can be read again while the server runs.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::sync::{Mutex, RwLock};

use anyhow::{Context, Result};

use super::{Digest, PasswordFile};

/// A file's inode, length and time of change, or none if it cannot be seen.
type Version = Option<(u64, u64, i64, i64)>;

/// The users who may log in. Only digests are kept, with a salt that is new at each start.
pub struct Users {
    files: Vec<PasswordFile>,
    salt: String,
    digests: RwLock<HashSet<Digest>>,
    version_read: Mutex<Version>,
}

impl Users {
    pub fn load(mut files: Vec<PasswordFile>) -> Result<Self> {
        // A daemon changes its working folder, so a relative path would break at a reload.
        for PasswordFile { path, .. } in &mut files {
            *path = std::path::absolute(&path).context("name a file of users")?;
        }
        let (digests, version_read) = Default::default();
        let users = Self { files, salt: Digest::generate_secret(), digests, version_read };
        users.read().map(|()| users)
    }

    /// Reads the files again, for later logins. If that fails it logs why, and changes nothing.
    pub fn reload(&self) {
        match self.read() {
            Ok(()) if self.files.is_empty() => {}
            Ok(()) => tracing::info!("read the users again"),
            Err(error) => tracing::error!("keeping the old users: {error:#}"),
        }
    }

    /// Whether the file of `-S` has changed since it was last read.
    pub fn is_outdated(&self) -> bool {
        self.sasl_file_version() != *self.version_read.lock().expect("a panic aborts")
    }

    fn sasl_file_version(&self) -> Version {
        let found = self.files.iter().find(|file| file.is_for_sasl)?.path.metadata().ok()?;
        Some((found.ino(), found.len(), found.ctime(), found.ctime_nsec()))
    }

    pub(super) fn admits(&self, name: &[u8], password: &[u8]) -> bool {
        let digest = self.digest(name, password);
        self.digests.read().expect("a panic aborts").contains(&digest)
    }

    fn read(&self) -> Result<()> {
        *self.version_read.lock().expect("a panic aborts") = self.sasl_file_version();
        let mut digests = HashSet::new();
        for file in &self.files {
            file.read(|name, password| _ = digests.insert(self.digest(name, password)))?;
        }
        // The cores wait for this lock, so the old set is freed after its release.
        std::mem::swap(&mut digests, &mut self.digests.write().expect("a panic aborts"));
        Ok(())
    }

    fn digest(&self, name: &[u8], password: &[u8]) -> Digest {
        Digest::of(&[self.salt.as_bytes(), &name.len().to_le_bytes(), name, password])
    }
}
