//! Where the store lives when no device is named.

use std::env;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use etcetera::base_strategy::{BaseStrategy, Xdg};
use rustix::fs::StatVfsMountFlags;

/// Where the temporary folder is in a container whose root file system is read-only.
const SHARED_MEMORY: &str = "/dev/shm";

/// The store's path for a server on a port. Its folder is created if needed.
pub fn for_port(port: u16) -> Result<PathBuf> {
    named(&port.to_string())
}

/// The store's path for a server on a Unix socket. The name holds the socket's whole path, as
/// sockets in two folders may share a name.
pub fn for_socket(socket: &Path) -> Result<PathBuf> {
    let socket = std::path::absolute(socket)
        .context("cannot resolve the path of -s; give an absolute one")?;
    // A URL encoder would also escape letters outside ASCII, and so lose an existing store.
    let name = socket.to_string_lossy().trim_start_matches('/').replace('%', "%25");
    named(&name.replace('/', "%2F"))
}

/// The store's path for `-e`. It is beside memcached's memory file, which is left untouched.
pub fn beside(memory_file: &Path) -> PathBuf {
    let mut path = memory_file.as_os_str().to_owned();
    path.push(".windrow");
    path.into()
}

fn named(name: &str) -> Result<PathBuf> {
    let name = format!("{name}.windrow");
    // A store that is there must not be passed over, or its old values could return later.
    let is_usable = |path: &PathBuf| path.exists() || !is_read_only(super::folder_of(path));
    match state_folder().map(|folder| folder.join(&name)).filter(is_usable) {
        Some(path) => Ok(path),
        None => Ok(temporary_folder()?.join(name)),
    }
}

fn is_read_only(folder: &Path) -> bool {
    rustix::fs::statvfs(folder)
        .is_ok_and(|system| system.f_flag.contains(StatVfsMountFlags::RDONLY))
}

fn state_folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    // systemd joins several state directories with colons.
    if let Some(first) = variable("STATE_DIRECTORY").and_then(|all| env::split_paths(&all).next()) {
        return Some(first);
    }
    // A store must stay where it is, so two cases differ from the XDG rules: a relative
    // XDG_STATE_HOME counts, and without HOME the password database is not consulted.
    let in_home = || variable("HOME").and(Xdg::new().ok()?.state_dir());
    let folder = variable("XDG_STATE_HOME").map(PathBuf::from).or_else(in_home)?.join("windrow");
    DirBuilder::new().recursive(true).mode(0o700).create(&folder).ok()?;
    rustix::fs::access(&folder, rustix::fs::Access::WRITE_OK).ok().map(|()| folder)
}

fn temporary_folder() -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let parent = Some(env::temp_dir()).filter(|parent| !is_read_only(parent));
    let folder = parent.unwrap_or(SHARED_MEMORY.into()).join(format!("windrow-{user}"));
    let advice =
        || format!("cannot keep the store in {}; name one with --device", folder.display());
    DirBuilder::new().recursive(true).mode(0o700).create(&folder).with_context(advice)?;
    // Another user could have created this folder first, in order to read the store.
    let found = fs::symlink_metadata(&folder).with_context(advice)?;
    let private = found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0;
    ensure!(private, "{}: other users own it or have access to it", advice());
    Ok(folder)
}
