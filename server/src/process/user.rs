//! Drops root's privileges (`-u`).
//!
//! Devices and secrets are opened as root, who may be the only one allowed to. But memcached's
//! systemd unit leaves root no power over other users' files, so what root is denied is opened as
//! the user.

use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::unistd::{Gid, Uid, User, setegid, seteuid, setgid, setgroups, setuid};
use rustix::fs::{Access, access};

/// The user that the server has yet to become, if any.
pub struct RunAs(Option<User>);

impl RunAs {
    /// The user that `-u` names, by name or number. As in memcached, the flag is ignored unless the
    /// server starts as root.
    pub fn find(name: Option<&str>) -> Result<Self> {
        let Some(name) = name.map(str::trim).filter(|_| Uid::effective().is_root()) else {
            return Ok(Self(None));
        };
        let by_number = || User::from_uid(Uid::from_raw(name.parse().ok()?)).ok()?;
        let user = User::from_name(name).ok().flatten().or_else(by_number);
        let user =
            user.with_context(|| format!("there is no user {name:?}; give -u one that exists"))?;
        Ok(Self(Some(user)))
    }

    /// Runs `open` as root, and once more as the user if root is denied a file.
    pub fn with_access<T>(&self, open: impl Fn() -> Result<T>) -> Result<T> {
        let is_denial = |error: &anyhow::Error| {
            let cause = error.root_cause().downcast_ref::<io::Error>();
            cause.is_some_and(|cause| cause.kind() == ErrorKind::PermissionDenied)
        };
        let (outcome, group) = (open(), Gid::effective());
        let Some(user) = self.0.as_ref().filter(|_| outcome.as_ref().is_err_and(is_denial)) else {
            return outcome;
        };
        setegid(user.gid).and_then(|()| seteuid(user.uid)).with_context(|| advice(user))?;
        let outcome = open();
        seteuid(Uid::from_raw(0)).and_then(|()| setegid(group)).with_context(|| advice(user))?;
        outcome
    }

    /// Becomes the user now if root can neither write nor make the file at `path`.
    pub fn switch_if_denied(&mut self, path: &Path) -> Result<()> {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        let allowed = match access(path, Access::READ_OK | Access::WRITE_OK) {
            Err(rustix::io::Errno::NOENT) => {
                access(folder.unwrap_or(".".as_ref()), Access::WRITE_OK)
            }
            allowed => allowed,
        };
        if allowed == Err(rustix::io::Errno::ACCESS) { self.switch() } else { Ok(()) }
    }

    /// Becomes the user for good.
    pub fn switch(&mut self) -> Result<()> {
        let Some(user) = self.0.take() else { return Ok(()) };
        // A container may deny this call, and memcached starts there all the same.
        let left_groups = setgroups(&[]).or_else(|cause| {
            tracing::warn!("cannot leave root's other groups: {cause}");
            if cause == Errno::EPERM { Ok(()) } else { Err(cause) }
        });
        let switched = left_groups.and_then(|()| setgid(user.gid)).and_then(|()| setuid(user.uid));
        switched.with_context(|| advice(&user))
    }
}

fn advice(user: &User) -> String {
    format!("cannot become the user {}; start as that user instead", user.name)
}
