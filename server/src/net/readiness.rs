//! Asks the kernel whether a socket can give or take a whole window at once, and tells the core when
//! it can. Until then the connection needs no memory for the transfer.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::sockopt::{set_socket_send_buffer_size, socket_send_buffer_size};

const EVENTS_MAX: usize = 256;
/// TCP calls a socket writable when a third of its send buffer is free, and a third of this takes any
/// window. It is also the most that Linux allows by default.
const SEND_BUFFER_BYTES_MIN: usize = 416 << 10;
/// Since Linux 5.14 this option says which of a socket's buffers the kernel must not tune.
const SO_BUF_LOCK: libc::c_int = 72;

#[derive(Clone, Copy, Default)]
struct Watch {
    is_armed: bool,
    /// The socket counts as readable only once a number of bytes have come.
    has_low_water: bool,
    is_widened: bool,
}

pub struct Readiness {
    epoll: OwnedFd,
    /// By connection id.
    watches: Vec<Watch>,
    armed: usize,
    events: Vec<epoll::Event>,
}

impl Readiness {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            watches: Vec::new(),
            armed: 0,
            events: Vec::with_capacity(EVENTS_MAX),
        })
    }

    /// Starts a connection's id afresh.
    pub fn reset(&mut self, id: usize) {
        self.watches.resize(self.watches.len().max(id + 1), Watch::default());
        self.armed -= usize::from(std::mem::take(&mut self.watches[id]).is_armed);
    }

    /// Whether `bytes` have come, or as many as will until some are read. If not, [`Self::poll`]
    /// names the connection later. A Unix socket counts as ready with its first byte.
    pub fn has_input(&mut self, id: usize, socket: BorrowedFd<'_>, bytes: usize) -> bool {
        if ioctl_fionread(socket).is_ok_and(|arrived| arrived < bytes as u64) {
            // TCP also enlarges its receive buffer to fit.
            set_option(socket, libc::SO_RCVLOWAT, bytes);
            self.watches[id].has_low_water = true;
            if !self.is_ready(id, socket, PollFlags::IN, EventFlags::IN) {
                return false;
            }
        }
        self.accept_any_input(id, socket);
        true
    }

    /// Whether the socket's send buffer is well short of full. If not, [`Self::poll`] names the
    /// connection later.
    pub fn has_room(&mut self, id: usize, socket: BorrowedFd<'_>) -> bool {
        self.is_ready(id, socket, PollFlags::OUT, EventFlags::OUT)
    }

    /// Makes sure that a socket which [has room](Self::has_room) has it for a whole window. The
    /// kernel keeps the send buffer of a slow client small.
    pub fn widen(&mut self, id: usize, socket: BorrowedFd<'_>) {
        if !std::mem::replace(&mut self.watches[id].is_widened, true)
            && socket_send_buffer_size(socket).is_ok_and(|bytes| bytes < SEND_BUFFER_BYTES_MIN)
        {
            // The kernel doubles what it is given.
            let _ = set_socket_send_buffer_size(socket, SEND_BUFFER_BYTES_MIN / 2);
            set_option(socket, SO_BUF_LOCK, 0);
        }
    }

    /// Whether [`Self::accept_any_input`] must come before an ordinary receive.
    #[inline]
    pub fn has_low_water(&self, id: usize) -> bool {
        self.watches[id].has_low_water
    }

    pub fn accept_any_input(&mut self, id: usize, socket: BorrowedFd<'_>) {
        if std::mem::take(&mut self.watches[id].has_low_water) {
            set_option(socket, libc::SO_RCVLOWAT, 1);
        }
    }

    /// Names the connections that may have become ready. It does not wait.
    pub fn poll(&mut self, mut ready: impl FnMut(usize)) {
        while self.armed > 0 {
            let _ = epoll::wait(&self.epoll, spare_capacity(&mut self.events), Some(&NOW));
            let is_drained = self.events.len() < EVENTS_MAX;
            for id in self.events.drain(..).map(|event| event.data.u64() as usize) {
                self.armed -= usize::from(std::mem::take(&mut self.watches[id].is_armed));
                ready(id);
            }
            if is_drained {
                return;
            }
        }
    }

    /// A socket that cannot be watched counts as ready, so that its connection goes on.
    fn is_ready(
        &mut self,
        id: usize,
        socket: BorrowedFd<'_>,
        now: PollFlags,
        later: EventFlags,
    ) -> bool {
        if rustix::event::poll(&mut [PollFd::new(&socket, now)], Some(&NOW)) != Ok(0) {
            return true;
        }
        let (data, flags) = (EventData::new_u64(id as u64), later | EventFlags::ONESHOT);
        let watched = match epoll::modify(&self.epoll, socket, data, flags) {
            Err(Errno::NOENT) => epoll::add(&self.epoll, socket, data, flags),
            modified => modified,
        };
        if watched.is_ok() && !std::mem::replace(&mut self.watches[id].is_armed, true) {
            self.armed += 1;
        }
        watched.is_err()
    }
}

impl AsFd for Readiness {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

const NOW: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// How many bytes the kernel holds from the client, and for it.
pub fn queued_bytes(socket: BorrowedFd<'_>) -> [u64; 2] {
    let mut unsent: libc::c_int = 0;
    // SAFETY: on a socket this request writes one `int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut unsent) };
    [ioctl_fionread(socket).unwrap_or(0), unsent as u64]
}

/// Whether the client has closed its end, although its input may not all have been read.
pub fn has_hung_up(socket: BorrowedFd<'_>) -> bool {
    let mut sources = [PollFd::new(&socket, PollFlags::RDHUP)];
    rustix::event::poll(&mut sources, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

fn set_option(socket: BorrowedFd<'_>, name: libc::c_int, value: usize) {
    let value = value as libc::c_int;
    // SAFETY: the option's value is one `int`, which is only read.
    unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            name,
            (&raw const value).cast(),
            size_of_val(&value) as libc::socklen_t,
        )
    };
}
