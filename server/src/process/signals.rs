//! The signals that stop the server, make it read its files again, or upgrade it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::{SigSet, Signal};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};

/// Keeps these signals from the calling thread, or lets them through again. They stay pending
/// across an `exec`, until the new program can catch them.
pub fn set_blocked(is_blocked: bool) {
    let signals =
        [SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2].into_iter().flat_map(Signal::try_from);
    let signals: SigSet = signals.collect();
    let changed = if is_blocked { signals.thread_block() } else { signals.thread_unblock() };
    changed.expect("the signals are valid");
}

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

    pub fn has_arrived(&self) -> bool {
        poll(&mut [PollFd::new(self, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }
}

impl AsFd for Stop {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A signal that asks for something to be done soon.
pub struct Request(Arc<AtomicBool>, i32);

impl Request {
    /// SIGHUP.
    pub fn reload() -> io::Result<Self> {
        Self::catch(SIGHUP)
    }

    /// SIGUSR2.
    pub fn upgrade() -> io::Result<Self> {
        Self::catch(SIGUSR2)
    }

    fn catch(signal: i32) -> io::Result<Self> {
        let arrived = Arc::default();
        signal_hook::flag::register(signal, Arc::clone(&arrived))?;
        Ok(Self(arrived, signal))
    }

    /// Whether it has arrived since the last call.
    pub fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }

    /// Leaves one that has arrived to the next program. The signals must be [blocked](set_blocked).
    pub fn pass_on(&self) {
        if self.take() {
            let _ = signal_hook::low_level::raise(self.1);
        }
    }
}
