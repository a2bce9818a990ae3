//! Wakes a sleeping core.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU8, Ordering, fence};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const RUNG: u8 = 2;

/// A file descriptor that becomes readable when its core has work: another thread rang, or the
/// device finished an operation. Ringing a core that is awake costs no system call.
#[derive(Debug)]
pub struct Doorbell {
    event: OwnedFd,
    state: CachePadded<AtomicU8>,
}

impl Doorbell {
    pub(crate) fn new() -> io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { event, state: AtomicU8::new(AWAKE).into() })
    }

    /// Wakes the core, or makes it skip its next sleep.
    pub fn ring(&self) {
        // A busy core's bell stays rung, and is then only read. This fence pairs with the one after
        // a sleep, so that the core sees the work if it has reset the bell meanwhile.
        fence(Ordering::SeqCst);
        if self.state.load(Ordering::Relaxed) != RUNG
            && self.state.swap(RUNG, Ordering::AcqRel) == ASLEEP
        {
            // The only failure is a full counter, which is readable already.
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }

    /// Runs `sleep`, which must return once the descriptor is readable, unless the bell has rung
    /// since the last call.
    pub(crate) fn sleep_unless_rung(&self, sleep: impl FnOnce()) {
        if self.state.swap(ASLEEP, Ordering::AcqRel) != RUNG {
            sleep();
            let _ = rustix::io::read(&self.event, &mut [0; 8]);
        }
        self.state.swap(AWAKE, Ordering::AcqRel);
        fence(Ordering::SeqCst);
    }

    /// Whether the bell has rung since the last call.
    #[cfg(test)]
    pub(crate) fn take_ring(&self) -> bool {
        self.state.swap(AWAKE, Ordering::AcqRel) == RUNG
    }

    /// Blocks until the descriptor is readable, for a core that has nothing else to wait on.
    pub(crate) fn wait(&self, timeout: Duration) {
        let timeout = Timespec::try_from(timeout).ok();
        // An interrupted wait just returns early, which is harmless.
        let _ = poll(&mut [PollFd::new(&self.event, PollFlags::IN)], timeout.as_ref());
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
