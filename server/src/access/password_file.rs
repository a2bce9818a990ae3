//! Reads a file of `name:password` lines. Messages never quote a line, as it may hold a password.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use crate::text_file::{read_bytes, trim};

pub struct PasswordFile {
    pub path: PathBuf,
    /// It is the file of `MEMCACHED_SASL_PWDB`, whose names may have a realm.
    pub is_for_sasl: bool,
}

/// Splits `name:password` at the first colon, so a password may hold more of them.
pub fn split_login(line: &[u8]) -> Option<(&[u8], &[u8])> {
    memchr::memchr(b':', line).map(|colon| (&line[..colon], &line[colon + 1..]))
}

impl PasswordFile {
    /// Passes each name and password that may log in to `admit`.
    pub(super) fn read(&self, mut admit: impl FnMut(&[u8], &[u8])) -> Result<()> {
        let file = self.path.display();
        let text =
            read_bytes(&self.path).with_context(|| format!("cannot read the users in {file}"))?;
        ensure!(
            !text.contains(&0),
            "{file} is not text, and windrow reads no sasldb; write name:password lines"
        );
        let mut users = 0;
        for (number, line) in (1..).zip(text.split(|&byte| byte == b'\n')) {
            let is_sound = |(name, password): &(&[u8], &[u8])| {
                !name.is_empty()
                    && !password.is_empty()
                    && (self.is_for_sasl || !name.contains(&b' '))
            };
            let Some((name, password)) = split_login(trim(line)).filter(is_sound) else {
                let mistake = format!("line {number} of {file} is malformed; write name:password");
                match trim(line) {
                    [] | [b'#', ..] => {}
                    // memcached passes over such a line in this file, and refuses it in the other.
                    _ if self.is_for_sasl => tracing::warn!("{mistake}"),
                    _ => bail!(mistake),
                }
                continue;
            };
            if self.is_for_sasl && password.contains(&b':') {
                tracing::info!("the password on line {number} of {file} includes its colons");
            }
            // memcached takes the spaces at the end of a line for part of the password.
            let (_, untrimmed) = split_login(line).expect("it has a colon");
            for name in
                [name].into_iter().chain(without_own_realm(name).filter(|_| self.is_for_sasl))
            {
                admit(name, password);
                admit(name, untrimmed);
            }
            users += 1;
        }
        if users == 0 {
            tracing::warn!("{file} names no user; add a line as in name:password");
        }
        Ok(())
    }
}

/// `app` for `app@HOST`, if that is this host's name, with or without a domain. Cyrus SASL adds it
/// to a login that has no realm, so files that were written for memcached have it.
fn without_own_realm(name: &[u8]) -> Option<&[u8]> {
    let at = memchr::memrchr(b'@', name)?;
    let system = rustix::system::uname();
    let [realm, host] = [&name[at + 1..], system.nodename().to_bytes()]
        .map(|host| &host[..memchr::memchr(b'.', host).unwrap_or(host.len())]);
    realm.eq_ignore_ascii_case(host).then_some(&name[..at])
}
