//! The signals that stop the server or make it read its files again.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};

/// The signals that stop the server. As a descriptor, it is readable once one has arrived.
pub struct Stop(UnixStream);

impl Stop {
    pub fn catch() -> io::Result<Self> {
        let (stop, writer) = UnixStream::pair()?;
        for signal in [SIGTERM, SIGINT, SIGUSR1] {
            signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
        }
        Ok(Self(stop))
    }
}

impl AsFd for Stop {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// SIGHUP.
pub struct Hangup(Arc<AtomicBool>);

impl Hangup {
    pub fn catch() -> io::Result<Self> {
        let arrived = Arc::default();
        signal_hook::flag::register(SIGHUP, Arc::clone(&arrived))?;
        Ok(Self(arrived))
    }

    /// Whether it has arrived since the last call.
    pub fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}
