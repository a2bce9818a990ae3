//! Sockets on edge-triggered epoll.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use slab::Slab;
use windrow_engine::nonblocking::Doorbell;

use super::{
    Detached, Event, Net, RECEIVE_BYTES, ReceiveLimit, append_input, send_final_bytes, unsent_of,
};

/// The id of the doorbell and the UDP sockets. No stream has it, so its events only end a wait.
const WAKE: u64 = u64::MAX;
const EVENTS_MAX: usize = 256;

struct Socket {
    fd: OwnedFd,
    receiving: bool,
    /// There may be unread input, for which epoll will report no further edge.
    readable: bool,
    /// The client has closed its end, so a short read is not the last.
    hung_up: bool,
    /// What is being sent, and how much of it has gone.
    sending: Option<(Vec<u8>, usize)>,
}

pub struct Epoll {
    epoll: OwnedFd,
    sockets: Slab<Socket>,
    to_read: Vec<usize>,
    to_write: Vec<usize>,
    events: Vec<epoll::Event>,
    scratch: Box<[u8]>,
    limit: ReceiveLimit,
}

impl Epoll {
    pub fn new(doorbell: &Doorbell, limit: ReceiveLimit) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, doorbell, EventData::new_u64(WAKE), EventFlags::IN)?;
        Ok(Self {
            epoll,
            sockets: Slab::new(),
            to_read: Vec::new(),
            to_write: Vec::new(),
            events: Vec::with_capacity(EVENTS_MAX),
            scratch: vec![0; RECEIVE_BYTES].into(),
            limit,
        })
    }

    /// Fills `events`. An error is ignored, since an interrupted wait merely returns early.
    fn wait(&mut self, timeout: Duration) {
        // Before Linux 5.11 epoll waits only whole milliseconds, and `ppoll` any time.
        let millis = Duration::from_millis(timeout.as_millis() as u64);
        if millis.is_zero() && !timeout.is_zero() {
            let mut epoll = [PollFd::new(&self.epoll, PollFlags::IN)];
            let _ = rustix::event::poll(&mut epoll, Timespec::try_from(timeout).ok().as_ref());
        }
        let timeout = Timespec::try_from(millis).ok();
        let _ = epoll::wait(&self.epoll, spare_capacity(&mut self.events), timeout.as_ref());
    }

    fn write_all(&mut self, report: &mut impl FnMut(usize, Event<'_>)) {
        for id in self.to_write.drain(..) {
            let Some(socket) = self.sockets.get_mut(id) else { continue };
            while let Some((bytes, sent)) = &mut socket.sending {
                match rustix::net::send(&socket.fd, &bytes[*sent..], SendFlags::NOSIGNAL) {
                    Ok(count) if *sent + count < bytes.len() => *sent += count,
                    Err(Errno::INTR) => {}
                    Err(Errno::AGAIN) => break,
                    outcome => {
                        let (bytes, _) = socket.sending.take().expect("matched above");
                        report(id, outcome.map_or(Event::Broken, |_| Event::Sent(bytes)));
                    }
                }
            }
        }
    }

    fn read_all(&mut self, report: &mut impl FnMut(usize, Event<'_>)) {
        for id in self.to_read.drain(..) {
            let Some(socket) = self.sockets.get_mut(id).filter(|socket| socket.receiving) else {
                continue;
            };
            let len = self.limit.get();
            let received = rustix::io::retry_on_intr(|| {
                rustix::net::recv(&socket.fd, &mut self.scratch[..len], RecvFlags::empty())
            });
            socket.readable = socket.hung_up || received.is_ok_and(|(count, _)| count == len);
            socket.receiving = received == Err(Errno::AGAIN);
            match received {
                Ok((0, _)) => report(id, Event::Ended),
                Ok((count, _)) => report(id, Event::Received(&self.scratch[..count])),
                Err(Errno::AGAIN) => {}
                Err(_) => report(id, Event::Broken),
            }
        }
    }
}

impl Net for Epoll {
    fn add(&mut self, fd: OwnedFd) -> io::Result<usize> {
        let entry = self.sockets.vacant_entry();
        let id = entry.key();
        let interest = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        epoll::add(&self.epoll, &fd, EventData::new_u64(id as u64), interest)?;
        entry.insert(Socket {
            fd,
            receiving: false,
            readable: false,
            hung_up: false,
            sending: None,
        });
        Ok(id)
    }

    fn wake_on(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        let interest = EventFlags::IN | EventFlags::ET;
        Ok(epoll::add(&self.epoll, socket, EventData::new_u64(WAKE), interest)?)
    }

    fn receive(&mut self, id: usize) {
        self.sockets[id].receiving = true;
        if self.sockets[id].readable {
            self.to_read.push(id);
        }
    }

    fn receive_now(&mut self, id: usize, into: &mut Vec<u8>, bytes_max: usize) {
        // Input that came under a low-water mark has caused no edge.
        self.sockets[id].readable = true;
        append_input(&self.sockets[id].fd, into, bytes_max);
    }

    fn socket(&self, id: usize) -> Option<BorrowedFd<'_>> {
        Some(self.sockets[id].fd.as_fd())
    }

    fn send(&mut self, id: usize, bytes: Vec<u8>) {
        self.sockets[id].sending = Some((bytes, 0));
        self.to_write.push(id);
    }

    fn close(&mut self, id: usize, final_bytes: &[u8]) {
        send_final_bytes(&self.sockets.remove(id).fd, final_bytes);
    }

    fn detach(&mut self, _: impl FnMut(usize, Event<'_>)) -> Vec<Detached> {
        let sockets = std::mem::take(&mut self.sockets).into_iter();
        sockets
            .map(|(id, one)| Detached { id, socket: one.fd, unsent: unsent_of(one.sending) })
            .collect()
    }

    fn poll(&mut self, timeout: Duration, mut report: impl FnMut(usize, Event<'_>)) {
        let idle = self.to_read.is_empty() && self.to_write.is_empty();
        self.write_all(&mut report);
        self.wait(if idle { timeout } else { Duration::ZERO });
        for epoll::Event { flags, data, .. } in self.events.drain(..) {
            let id = data.u64() as usize;
            let Some(socket) = self.sockets.get_mut(id) else { continue };
            socket.hung_up |=
                flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
            socket.readable |= socket.hung_up || flags.contains(EventFlags::IN);
            if socket.readable && socket.receiving {
                self.to_read.push(id);
            }
            if socket.sending.is_some() {
                self.to_write.push(id);
            }
        }
        self.write_all(&mut report);
        self.read_all(&mut report);
    }
}
