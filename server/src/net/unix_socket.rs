//! Listening on a Unix socket.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::Mode;
use rustix::process::umask;
use socket2::{Domain, SockAddr, Socket, Type};

/// Removes the socket's file when dropped.
pub struct SocketFile(PathBuf);

pub fn listen(path: &Path, permissions: u32, backlog: i32) -> Result<(Socket, SocketFile)> {
    let listen = || {
        // A daemon changes its working folder, so a relative path could not be removed later.
        let (address, whole_path) = (SockAddr::unix(path)?, std::path::absolute(path)?);
        remove_stale(path, &address)?;
        let socket = new_socket()?;
        // Changing the permissions afterwards would let anyone in until then.
        let usual = umask(Mode::from_raw_mode(!permissions & 0o777));
        let bound = socket.bind(&address);
        umask(usual);
        let file = bound.map(|()| SocketFile(whole_path))?;
        socket.listen(backlog).map(|()| (socket, file))
    };
    listen().with_context(|| format!("cannot listen at {} (change -s)", path.display()))
}

impl SocketFile {
    /// The file of a socket that the server had before an upgrade in place.
    pub fn of(socket: &Socket) -> Option<Self> {
        std::path::absolute(socket.local_addr().ok()?.as_pathname()?).ok().map(Self)
    }

    pub fn set_permissions(&self, permissions: u32) -> Result<()> {
        fs::set_permissions(&self.0, fs::Permissions::from_mode(permissions & 0o777))
            .with_context(|| format!("cannot give {} the permissions of -a", self.0.display()))
    }
}

/// Removes the socket of a server that was killed, and nothing else.
fn remove_stale(path: &Path, address: &SockAddr) -> io::Result<()> {
    let Ok(found) = fs::symlink_metadata(path) else { return Ok(()) };
    if !found.file_type().is_socket() {
        return Err(io::Error::other("something that is not a socket is there"));
    }
    match new_socket()?.connect(address) {
        Err(cause) if cause.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path),
        Err(cause) if cause.kind() != ErrorKind::WouldBlock => Err(cause),
        _ => Err(io::Error::other("another server listens there")),
    }
}

fn new_socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
