//! Runs the server in the background (`-d`).
//!
//! The command that was typed ends only once the server is ready, or has failed. So its status
//! tells which, and the cause of a failure reaches the terminal.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};

use anyhow::{Context, Result};
use rustix::process::{Pid, WaitOptions, setsid, waitpid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use super::log_file::LogFile;
use super::logging;

/// A server whose parent still waits for it.
pub struct Daemon {
    parent: PipeWriter,
    null: File,
    log: Option<LogFile>,
    /// Without a log file, whether standard error stays open.
    is_verbose: bool,
}

impl Daemon {
    /// Returns only in the child. It must be called before any thread is started.
    pub fn fork(log: Option<LogFile>, is_verbose: bool) -> Result<Self> {
        const ADVICE: &str = "cannot go into the background (leave -d out)";
        let null = File::options().read(true).write(true).open("/dev/null").context(ADVICE)?;
        let (mut child, parent) = io::pipe().context(ADVICE)?;
        // SAFETY: the process has one thread, so the child inherits no lock that another holds.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()).context(ADVICE),
            0 => setsid().map(|_| Self { parent, null, log, is_verbose }).context(ADVICE),
            pid => {
                drop(parent);
                if child.read_exact(&mut [0]).is_ok() {
                    std::process::exit(0);
                }
                // Wait for the child to print why it failed, so that the message comes before the
                // shell's prompt.
                let _ = waitpid(Pid::from_raw(pid), WaitOptions::empty());
                std::process::exit(1);
            }
        }
    }

    /// Detaches from the terminal and the working folder, and tells the parent to exit.
    pub fn detach(mut self) {
        logging::flush();
        let detached = dup2_stdin(&self.null)
            .and_then(|()| dup2_stdout(&self.null))
            .and_then(|()| match self.log {
                Some(file) => file.replace_stderr(),
                None if self.is_verbose => Ok(()),
                None => dup2_stderr(&self.null),
            })
            .and_then(|()| rustix::process::chdir("/"));
        if let Err(cause) = detached {
            tracing::warn!("cannot detach from the terminal: {cause}; serving anyway");
        }
        // The write fails only if the parent was killed, which does no harm.
        let _ = self.parent.write_all(&[0]);
    }
}
