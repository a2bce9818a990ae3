//! The names and passwords of `-Y` and `-S`, from a file of `name:password` lines.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::Digest;
use crate::text_file::read_text;

/// Only digests are kept, under a salt that is drawn at each start.
pub struct Users {
    salt: String,
    digests: HashSet<Digest>,
}

impl Default for Users {
    fn default() -> Self {
        Self { salt: Digest::draw_secret(), digests: HashSet::new() }
    }
}

impl Users {
    /// No message quotes the file.
    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        let name = path.display();
        let text = read_text(path).with_context(|| format!("cannot read the users in {name}"))?;
        let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
        ensure!(lines.clone().count() > 0, "{name} names no user; add a line as in name:password");
        for (number, line) in lines {
            let parts = line.trim().split_once(':');
            let (user, password) = parts
                .filter(|(user, password)| {
                    !user.is_empty() && !user.contains(' ') && !password.is_empty()
                })
                .with_context(|| {
                    format!("line {number} of {name} is malformed; write name:password")
                })?;
            self.digests.insert(self.digest(user.as_bytes(), password.as_bytes()));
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
