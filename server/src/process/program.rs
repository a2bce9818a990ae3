//! The program that the server was started as, and becoming it again with some descriptors left open.

#![allow(unsafe_code)]

use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::fs::{Access, access};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::thread::set_name;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Program {
    /// As it was started, so that a symbolic link on the way is followed anew.
    path: OsString,
    /// The folder that relative paths in its flags start from. A daemon leaves it.
    folder: OsString,
}

impl Program {
    pub fn current() -> Self {
        let folder = std::env::current_dir().unwrap_or_default();
        let path = folder.join(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()));
        Self { path: path.into(), folder: folder.into() }
    }

    /// The binary that is running, even if its file has been replaced.
    pub fn running(&self) -> Self {
        Self { path: "/proc/self/exe".into(), ..self.clone() }
    }

    /// The binary that is open as `file`, even if its path now leads elsewhere.
    pub fn opened_as(&self, file: BorrowedFd<'_>) -> Self {
        Self { path: format!("/proc/self/fd/{}", file.as_raw_fd()).into(), ..self.clone() }
    }

    /// Gives the process the name that a start by this path would. An `exec` by one of the paths above
    /// leaves another, which `pidof` and `pkill` would not find. Call it on the main thread.
    pub fn name_process(&self) -> io::Result<()> {
        Ok(set_name(&CString::new(self.path().file_name().unwrap_or_default().as_bytes())?)?)
    }

    pub fn path(&self) -> &Path {
        self.path.as_ref()
    }

    pub fn folder(&self) -> &Path {
        self.folder.as_ref()
    }

    /// Runs the binary that is at the path now, with `first` before this process's own arguments.
    pub fn command(&self, first: &[&str]) -> Command {
        let (mut command, mut arguments) = (Command::new(&self.path), std::env::args_os());
        command.arg0(arguments.next().unwrap_or_default()).args(first).args(arguments);
        // The user of `-u` may be unable to enter the folder that root started the server in.
        if access(self.folder(), Access::EXEC_OK).is_ok() {
            command.current_dir(self.folder());
        }
        command
    }
}

/// Makes an `exec` close every descriptor but the standard ones. Libraries may not have asked for that.
pub fn close_all_on_exec() {
    // SAFETY: the call only sets a flag on descriptors. Kernels before 5.11 refuse it.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
}

pub fn keep_open_on_exec(file: BorrowedFd<'_>) -> io::Result<()> {
    Ok(fcntl_setfd(file, FdFlags::empty())?)
}

/// Takes a descriptor that the program before this one has kept open. Each can be taken only once.
pub fn inherit(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: these calls only read and set a flag, and fail if the descriptor is not open.
    let is_unowned = number > 2
        && unsafe {
            libc::fcntl(number, libc::F_GETFD) == 0
                && libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) == 0
        };
    if !is_unowned {
        return Err(io::Error::other(format!("descriptor {number} was not left open")));
    }
    // SAFETY: it is open. Whatever this program opens or has taken closes on `exec`, and this did not.
    Ok(unsafe { OwnedFd::from_raw_fd(number) })
}
