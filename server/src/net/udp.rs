//! UDP, on top of either network path.
//!
//! To its core each request is a short connection, here called an exchange: the request is
//! received, and the input ends. What is sent is gathered and goes out at the close, as each
//! datagram must say how many there are. Exchanges have the lowest numbers, and streams the rest.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use slab::Slab;
use socket2::SockRef;

use super::{Detached, Event, Net, RECEIVE_BYTES, udp_frame};
use crate::protocol::Protocol;

/// A core's requests in flight. The rest wait in the socket, which drops what it cannot hold.
const EXCHANGES_MAX: usize = 64;
/// Room for an item of the default largest size.
const REPLY_BYTES_MAX: usize = 2 << 20;
/// The most that a core holds for all its exchanges.
const HELD_BYTES_MAX: usize = 4 * REPLY_BYTES_MAX;
const DATAGRAM_BYTES_MAX: usize = 64 << 10;
/// How many datagrams are sent before the core's other work has its turn.
const SENDS_PER_TURN: usize = 128;
/// How soon a socket whose queue was full is tried again.
const RETRY: Duration = Duration::from_millis(1);

const NO_ROOM: &[u8] = b"SERVER_ERROR no room for the reply over UDP; use TCP\r\n";

struct Exchange<'a> {
    socket: &'a UdpSocket,
    peer: SocketAddr,
    request_id: u16,
    request: Vec<u8>,
    /// How much of the request the core has had.
    received_bytes: usize,
    reply: Vec<u8>,
    sent_datagrams: u16,
}

/// The event that the next poll must report for an exchange.
enum Due {
    Input,
    Sent(Vec<u8>),
    Broken,
}

pub struct WithUdp<'a, N> {
    streams: N,
    first_stream: usize,
    /// The sockets that requests are read from. The list is emptied when the server stops.
    sockets: &'a [UdpSocket],
    /// The socket to read next. They take turns, so that a busy one cannot starve the others.
    next_socket: usize,
    /// A socket may still hold requests, for which no further wake-up will come.
    unread: bool,
    /// The last send found its socket's queue full.
    blocked: bool,
    exchanges: Slab<Exchange<'a>>,
    /// Exchanges that the core has yet to learn of.
    arrived: VecDeque<usize>,
    due: Vec<(usize, Due)>,
    /// Exchanges whose replies are on their way out.
    closed: VecDeque<usize>,
    held_bytes: usize,
    limit_bytes: usize,
    scratch: Vec<u8>,
}

impl<'a, N: Net> WithUdp<'a, N> {
    /// Takes up to half of `memory_bytes`, or nothing if there are no sockets.
    pub fn new(mut streams: N, sockets: &'a [UdpSocket], memory_bytes: usize) -> io::Result<Self> {
        sockets.iter().try_for_each(|socket| streams.wake_on(socket.as_fd()))?;
        let if_used = |amount| if sockets.is_empty() { 0 } else { amount };
        Ok(Self {
            streams,
            first_stream: if_used(EXCHANGES_MAX),
            sockets,
            next_socket: 0,
            unread: false,
            blocked: false,
            exchanges: Slab::new(),
            arrived: VecDeque::new(),
            due: Vec::new(),
            closed: VecDeque::new(),
            held_bytes: 0,
            limit_bytes: if_used(HELD_BYTES_MAX.min(memory_bytes / 2)),
            scratch: vec![0; if_used(DATAGRAM_BYTES_MAX)],
        })
    }

    /// The memory that is set aside for UDP.
    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    /// The number of a new request, to be served as a connection.
    pub fn next_exchange(&mut self) -> Option<usize> {
        self.arrived.pop_front()
    }

    pub fn is_stream(&self, id: usize) -> bool {
        id >= self.first_stream
    }

    /// Takes no more requests.
    pub fn stop_receiving(&mut self) {
        (self.sockets, self.unread) = (&[], false);
    }

    /// Whether every request that was taken has been answered.
    pub fn is_quiet(&self) -> bool {
        self.exchanges.is_empty()
    }

    /// Most of the memory is kept for the replies to the requests already taken.
    fn has_room(&self) -> bool {
        self.exchanges.len() < EXCHANGES_MAX && self.held_bytes <= self.limit_bytes / 4
    }

    fn take_requests(&mut self) {
        let mut drained = 0;
        // Invalid datagrams count towards the limit too, so that a flood of them cannot hold the
        // core.
        for _ in 0..EXCHANGES_MAX + self.sockets.len() {
            if drained == self.sockets.len() || !self.has_room() {
                break;
            }
            let socket = &self.sockets[self.next_socket];
            self.next_socket = (self.next_socket + 1) % self.sockets.len();
            let Ok((len, peer)) = socket.recv_from(&mut self.scratch) else {
                drained += 1;
                continue;
            };
            drained = 0;
            let Some((request_id, request)) = udp_frame::request(&self.scratch[..len]) else {
                continue;
            };
            self.held_bytes += request.len();
            self.arrived.push_back(self.exchanges.insert(Exchange {
                socket,
                peer,
                request_id,
                request: request.to_vec(),
                received_bytes: 0,
                reply: Vec::new(),
                sent_datagrams: 0,
            }));
        }
        self.unread = drained < self.sockets.len();
    }

    fn gather(&mut self, id: usize, bytes: Vec<u8>) -> Due {
        let Exchange { request, reply, .. } = &mut self.exchanges[id];
        self.held_bytes -= reply.capacity();
        let room_bytes = REPLY_BYTES_MAX.min(self.limit_bytes.saturating_sub(self.held_bytes));
        let due = if reply.len() + bytes.len() <= room_bytes {
            reply.reserve_exact(bytes.len());
            reply.extend_from_slice(&bytes);
            Due::Sent(bytes)
        } else {
            // A binary client could not read the error, and must be ready for silence anyway.
            *reply = if Protocol::detect(request[0]) == Protocol::Binary {
                Vec::new()
            } else {
                NO_ROOM.to_vec()
            };
            Due::Broken
        };
        self.held_bytes += reply.capacity();
        due
    }

    fn report_due(&mut self, report: &mut impl FnMut(usize, Event<'_>)) {
        for (id, due) in self.due.drain(..) {
            let event = match due {
                Due::Input => self.exchanges[id]
                    .take_input(RECEIVE_BYTES)
                    .map_or(Event::Ended, Event::Received),
                Due::Sent(bytes) => Event::Sent(bytes),
                Due::Broken => Event::Broken,
            };
            report(id, event);
        }
    }

    fn send_replies(&mut self) {
        self.blocked = false;
        for _ in 0..SENDS_PER_TURN {
            let Some(&id) = self.closed.front() else { return };
            match self.exchanges[id].send_datagram() {
                Some(Ok(())) => {}
                Some(Err(cause)) if cause.kind() == io::ErrorKind::WouldBlock => {
                    self.blocked = true;
                    return;
                }
                // After any other failure the rest of the reply is of no use.
                Some(Err(_)) | None => {
                    let Exchange { request, reply, .. } = self.exchanges.remove(id);
                    self.held_bytes -= request.len() + reply.capacity();
                    self.closed.pop_front();
                }
            }
        }
    }
}

impl Exchange<'_> {
    /// The request's next piece, if there is one.
    fn take_input(&mut self, bytes_max: usize) -> Option<&[u8]> {
        let piece = self.request[self.received_bytes..].chunks(bytes_max).next()?;
        self.received_bytes += piece.len();
        Some(piece)
    }

    /// Sends the reply's next datagram, if there is one.
    fn send_datagram(&mut self) -> Option<io::Result<()>> {
        let (header, payload) =
            udp_frame::reply(self.request_id, &self.reply, self.sent_datagrams)?;
        let parts = [IoSlice::new(&header), IoSlice::new(payload)];
        let sent = SockRef::from(self.socket).send_to_vectored(&parts, &self.peer.into());
        Some(sent.map(|_| self.sent_datagrams += 1))
    }
}

impl<N: Net> Net for WithUdp<'_, N> {
    fn add(&mut self, socket: OwnedFd) -> io::Result<usize> {
        Ok(self.first_stream + self.streams.add(socket)?)
    }

    fn wake_on(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.streams.wake_on(socket)
    }

    fn receive(&mut self, id: usize) {
        match id.checked_sub(self.first_stream) {
            Some(stream) => self.streams.receive(stream),
            None => self.due.push((id, Due::Input)),
        }
    }

    fn receive_now(&mut self, id: usize, into: &mut Vec<u8>, bytes_max: usize) {
        match id.checked_sub(self.first_stream) {
            Some(stream) => self.streams.receive_now(stream, into, bytes_max),
            None => into.extend(self.exchanges[id].take_input(bytes_max).unwrap_or_default()),
        }
    }

    fn socket(&self, id: usize) -> Option<BorrowedFd<'_>> {
        self.streams.socket(id.checked_sub(self.first_stream)?)
    }

    fn send(&mut self, id: usize, bytes: Vec<u8>) {
        match id.checked_sub(self.first_stream) {
            Some(stream) => self.streams.send(stream, bytes),
            None => {
                let due = self.gather(id, bytes);
                self.due.push((id, due));
            }
        }
    }

    fn close(&mut self, id: usize, final_bytes: &[u8]) {
        match id.checked_sub(self.first_stream) {
            Some(stream) => self.streams.close(stream, final_bytes),
            None => {
                self.due.retain(|&(other, _)| other != id);
                self.closed.push_back(id);
            }
        }
    }

    fn detach(&mut self, mut report: impl FnMut(usize, Event<'_>)) -> Vec<Detached> {
        let first_stream = self.first_stream;
        let mut detached =
            self.streams.detach(|stream, event| report(first_stream + stream, event));
        detached.iter_mut().for_each(|one| one.id += first_stream);
        detached
    }

    fn poll(&mut self, timeout: Duration, mut report: impl FnMut(usize, Event<'_>)) {
        self.send_replies();
        let busy = !self.due.is_empty()
            || !self.arrived.is_empty()
            || (self.unread && self.has_room())
            || (!self.closed.is_empty() && !self.blocked);
        let timeout = match (busy, self.blocked) {
            (true, _) => Duration::ZERO,
            (false, true) => timeout.min(RETRY),
            (false, false) => timeout,
        };
        let first_stream = self.first_stream;
        self.streams.poll(timeout, |stream, event| report(first_stream + stream, event));
        self.report_due(&mut report);
        // Read after the wait, because the wait may have consumed these sockets' wake-up.
        self.take_requests();
    }
}
