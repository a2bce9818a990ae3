//! Drops root's privileges (`-u`).

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::unistd::{Uid, User, setgid, setgroups, setuid};

/// The user that `-u` names, by name or number. As in memcached, the flag is ignored unless the
/// server starts as root.
pub fn find(name: Option<&str>) -> Result<Option<User>> {
    let Some(name) = name.map(str::trim).filter(|_| Uid::effective().is_root()) else {
        return Ok(None);
    };
    let by_number = || User::from_uid(Uid::from_raw(name.parse().ok()?)).ok()?;
    let user = User::from_name(name).ok().flatten().or_else(by_number);
    user.with_context(|| format!("there is no user {name:?}; give -u one that exists")).map(Some)
}

pub fn become_user(user: &User) -> Result<()> {
    // A container may deny this call, and memcached starts there all the same.
    let left_groups = setgroups(&[]).or_else(|cause| {
        tracing::warn!("cannot leave root's other groups: {cause}");
        if cause == Errno::EPERM { Ok(()) } else { Err(cause) }
    });
    left_groups.and_then(|()| setgid(user.gid)).and_then(|()| setuid(user.uid)).with_context(|| {
        format!("cannot become the user {}; start as that user instead", user.name)
    })
}
