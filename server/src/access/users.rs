//! The names and passwords of `-Y` and `-S`, from a file of `name:password` lines.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::Digest;
use crate::text_file::{read_bytes, trim};

/// The users who may log in. Only digests are kept, with a salt that is new at each start.
pub struct Users {
    salt: String,
    digests: HashSet<Digest>,
}

/// Splits `name:password` at the first colon, so a password may hold more of them.
pub fn split_login(line: &[u8]) -> Option<(&[u8], &[u8])> {
    memchr::memchr(b':', line).map(|colon| (&line[..colon], &line[colon + 1..]))
}

impl Default for Users {
    fn default() -> Self {
        Self { salt: Digest::generate_secret(), digests: HashSet::new() }
    }
}

impl Users {
    /// Adds the users in a file. Errors never quote a line, since it may hold a password.
    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        let name = path.display();
        let text = read_bytes(path).with_context(|| format!("cannot read the users in {name}"))?;
        let lines = (1..).zip(text.split(|&byte| byte == b'\n').map(trim));
        let lines = lines.filter(|(_, line)| !line.is_empty());
        ensure!(lines.clone().count() > 0, "{name} names no user; add a line as in name:password");
        for (number, line) in lines {
            let (user, password) = split_login(line)
                .filter(|(user, password)| {
                    !user.is_empty() && !user.contains(&b' ') && !password.is_empty()
                })
                .with_context(|| {
                    format!("line {number} of {name} is malformed; write name:password")
                })?;
            self.digests.insert(self.digest(user, password));
        }
        Ok(())
    }

    pub(super) fn admits(&self, name: &[u8], password: &[u8]) -> bool {
        self.digests.contains(&self.digest(name, password))
    }

    fn digest(&self, name: &[u8], password: &[u8]) -> Digest {
        Digest::of(&[self.salt.as_bytes(), &name.len().to_le_bytes(), name, password])
    }
}
