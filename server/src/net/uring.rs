//! Sockets on io_uring: one system call a turn sends every reply and receives every request.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use io_uring::types::{CancelBuilder, Fd, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};
use rustix::net::Shutdown;
use slab::Slab;
use windrow_engine::nonblocking::Doorbell;

use super::receive_ring::{GROUP, ReceiveRing};
use super::{
    Detached, Event, Net, RECEIVE_BYTES, ReceiveLimit, append_input, send_final_bytes, unsent_of,
};

const SUBMISSIONS: u32 = 512;
const COMPLETIONS: u32 = 4096;
const DOORBELL: u64 = u64::MAX;
/// The high bit of the user data of a poll for [`Net::wake_on`], over its descriptor.
const WAKE_BIT: u64 = 1 << 63;
/// The low bit of a request's user data, under its socket's number.
const SEND_BIT: u64 = 1;
/// `IORING_RECVSEND_POLL_FIRST`: a socket that has just been drained is seldom worth trying.
const POLL_FIRST: u16 = 1;

struct Socket {
    fd: OwnedFd,
    receiving: bool,
    /// What is being sent, and how much of it has gone.
    sending: Option<(Vec<u8>, usize)>,
    /// The socket was closed, and is kept only until the kernel has completed its requests.
    closed: bool,
    /// The rest of a send that was cancelled.
    unsent: Vec<u8>,
}

pub struct Uring {
    ring: IoUring,
    buffers: ReceiveRing,
    sockets: Slab<Socket>,
    doorbell: Arc<Doorbell>,
    doorbell_armed: bool,
    /// Requests are being cancelled, so none is made again.
    is_detaching: bool,
    limit: ReceiveLimit,
}

impl Uring {
    /// Whether this process may use io_uring, on a kernel with rings of buffers (5.19).
    pub fn probe() -> io::Result<()> {
        ReceiveRing::register(&IoUring::new(2)?, 1).map(drop)
    }

    /// Must be called on the thread that will use it. `buffers` is a power of two up to 1024.
    pub fn new(doorbell: Arc<Doorbell>, buffers: u16, limit: ReceiveLimit) -> io::Result<Self> {
        let mut builder = IoUring::builder();
        builder
            .setup_cqsize(COMPLETIONS)
            .setup_submit_all()
            .setup_coop_taskrun()
            .setup_taskrun_flag();
        // From 6.1 the kernel can leave all its work on a ring until the core asks for it.
        let deferred =
            builder.clone().setup_single_issuer().setup_defer_taskrun().build(SUBMISSIONS);
        let ring = deferred.or_else(|_| builder.build(SUBMISSIONS))?;
        let buffers = ReceiveRing::register(&ring, buffers)?;
        Ok(Self {
            ring,
            buffers,
            sockets: Slab::new(),
            doorbell,
            doorbell_armed: false,
            is_detaching: false,
            limit,
        })
    }

    fn push(&mut self, entry: &squeue::Entry) {
        // SAFETY: a socket, with its descriptor and the bytes that it sends, stays in `sockets`
        // until its requests have completed, and `drop` waits for that.
        while unsafe { self.ring.submission().push(entry) }.is_err() {
            let _ = self.ring.submit();
        }
    }

    fn push_receive(&mut self, id: usize, ioprio: u16) {
        let fd = Fd(self.sockets[id].fd.as_raw_fd());
        // A length of 0 means the whole buffer only from Linux 6.0.
        let receive = opcode::Recv::new(fd, std::ptr::null_mut(), RECEIVE_BYTES as u32);
        let entry = receive.ioprio(ioprio).buf_group(GROUP).build();
        self.push(&entry.flags(squeue::Flags::BUFFER_SELECT).user_data((id as u64) << 1));
    }

    fn push_send(&mut self, id: usize) {
        let Socket { fd, sending: Some((bytes, sent)), .. } = &self.sockets[id] else { return };
        let rest = &bytes[*sent..];
        let entry = opcode::Send::new(Fd(fd.as_raw_fd()), rest.as_ptr(), rest.len() as u32);
        self.push(&entry.flags(libc::MSG_NOSIGNAL).build().user_data((id as u64) << 1 | SEND_BIT));
    }

    fn push_wake(&mut self, fd: RawFd) {
        let entry = opcode::PollAdd::new(Fd(fd), libc::POLLIN as u32).multi(true).build();
        self.push(&entry.user_data(WAKE_BIT | fd as u64));
    }

    fn complete(&mut self, entry: &cqueue::Entry, report: &mut impl FnMut(usize, Event<'_>)) {
        if entry.user_data() == DOORBELL {
            self.doorbell_armed = false;
            return;
        }
        if entry.user_data() & WAKE_BIT != 0 {
            // The kernel ends a repeating poll when completions overflow.
            if !cqueue::more(entry.flags()) && !self.is_detaching {
                self.push_wake(entry.user_data() as RawFd);
            }
            return;
        }
        let id = (entry.user_data() >> 1) as usize;
        let socket = &mut self.sockets[id];
        let open = !socket.closed;
        let mut report = |event: Event<'_>| {
            if open {
                report(id, event)
            }
        };
        let count = usize::try_from(entry.result()).ok();
        let again = open
            && matches!(
                -entry.result(),
                libc::ENOBUFS | libc::EAGAIN | libc::EINTR | libc::ECANCELED
            );
        if entry.user_data() & SEND_BIT != 0 {
            let (bytes, sent) = socket.sending.as_mut().expect("a send was in flight");
            *sent += count.unwrap_or(0);
            if again || (open && count.is_some() && *sent < bytes.len()) {
                if self.is_detaching {
                    socket.unsent = unsent_of(socket.sending.take());
                }
                return self.push_send(id);
            }
            let (bytes, _) = socket.sending.take().expect("matched above");
            report(count.map_or(Event::Broken, |_| Event::Sent(bytes)));
        } else {
            if let Some(buffer) = cqueue::buffer_select(entry.flags()) {
                self.buffers.show(buffer, count.unwrap_or(0), |bytes| {
                    if !bytes.is_empty() {
                        report(Event::Received(bytes));
                    }
                });
                self.buffers.provide(buffer, self.limit.get());
            }
            match count {
                None if again && self.is_detaching => {}
                None if again => return self.push_receive(id, 0),
                None => report(Event::Broken),
                Some(0) => report(Event::Ended),
                Some(_) => {}
            }
            socket.receiving = false;
        }
        self.release_if_done(id);
    }

    fn release_if_done(&mut self, id: usize) {
        if matches!(self.sockets[id], Socket { closed: true, receiving: false, sending: None, .. })
        {
            self.sockets.remove(id);
        }
    }
}

impl Net for Uring {
    fn add(&mut self, fd: OwnedFd) -> io::Result<usize> {
        let unsent = Vec::new();
        Ok(self.sockets.insert(Socket {
            fd,
            receiving: false,
            sending: None,
            closed: false,
            unsent,
        }))
    }

    fn wake_on(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.push_wake(socket.as_raw_fd());
        Ok(())
    }

    fn receive(&mut self, id: usize) {
        self.sockets[id].receiving = true;
        self.push_receive(id, POLL_FIRST);
    }

    fn receive_now(&mut self, id: usize, into: &mut Vec<u8>, bytes_max: usize) {
        append_input(&self.sockets[id].fd, into, bytes_max);
    }

    fn socket(&self, id: usize) -> Option<BorrowedFd<'_>> {
        Some(self.sockets[id].fd.as_fd())
    }

    fn send(&mut self, id: usize, bytes: Vec<u8>) {
        self.sockets[id].sending = Some((bytes, 0));
        self.push_send(id);
    }

    fn close(&mut self, id: usize, final_bytes: &[u8]) {
        let socket = &mut self.sockets[id];
        send_final_bytes(&socket.fd, final_bytes);
        socket.closed = true;
        if socket.receiving || socket.sending.is_some() {
            // This ends the requests that are in flight.
            let _ = rustix::net::shutdown(&socket.fd, Shutdown::Both);
        }
        self.release_if_done(id);
    }

    fn detach(&mut self, mut report: impl FnMut(usize, Event<'_>)) -> Vec<Detached> {
        self.is_detaching = true;
        while self.sockets.iter().any(|(_, socket)| socket.receiving || socket.sending.is_some()) {
            // Its completion means as little as that of a poll.
            self.push(&opcode::AsyncCancel2::new(CancelBuilder::any()).build().user_data(WAKE_BIT));
            self.poll(Duration::from_millis(1), &mut report);
        }
        let sockets = std::mem::take(&mut self.sockets).into_iter();
        sockets.map(|(id, one)| Detached { id, socket: one.fd, unsent: one.unsent }).collect()
    }

    fn poll(&mut self, timeout: Duration, mut report: impl FnMut(usize, Event<'_>)) {
        // Errors are ignored: an interrupted wait merely returns early, and entries that the kernel
        // refused stay queued for the next turn.
        if timeout.is_zero() {
            let submission = self.ring.submission();
            let enter = !submission.is_empty() || submission.taskrun() || submission.cq_overflow();
            drop(submission);
            let _ = enter.then(|| self.ring.submit());
        } else {
            if !std::mem::replace(&mut self.doorbell_armed, true) {
                let entry = opcode::PollAdd::new(
                    Fd(self.doorbell.as_fd().as_raw_fd()),
                    libc::POLLIN as u32,
                );
                self.push(&entry.build().user_data(DOORBELL));
            }
            let timeout = Timespec::from(timeout);
            // Without this flag an idle core would be counted as waiting for I/O.
            let mut flags = EnterFlags::empty();
            flags.set(EnterFlags::NO_IOWAIT, self.ring.params().is_feature_no_iowait());
            let arguments = SubmitArgs::new().timespec(&timeout);
            let _ = self.ring.submitter().submit_with_args_and_flags(1, &arguments, flags);
        }
        // Retries are left for the next turn, so that this one ends.
        let count = self.ring.completion().len();
        for _ in 0..count {
            let Some(entry) = self.ring.completion().next() else { break };
            self.complete(&entry, &mut report);
        }
    }
}

impl Drop for Uring {
    fn drop(&mut self) {
        let open: Vec<_> =
            self.sockets.iter().filter(|(_, socket)| !socket.closed).map(|(id, _)| id).collect();
        open.into_iter().for_each(|id| self.close(id, &[]));
        while !self.sockets.is_empty() {
            self.poll(Duration::from_millis(100), |_, _| {});
        }
    }
}
