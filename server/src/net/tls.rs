//! TLS, on top of either network path. Its core sees only plain text.
//!
//! A handshake costs as much as hundreds of gets. So handshakes are queued, one is processed in
//! each turn of the core's loop, and they get at most a quarter of the core while other clients are
//! active.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::{ServerConfig, ServerConnection};

use super::{Event, Net, RECEIVE_BYTES};
use crate::access::Digest;
use crate::net::tls_config::failure;

/// A client that sends more before its handshake is over is dropped.
const HANDSHAKE_BYTES_MAX: usize = 20 << 10;
/// After a handshake, other clients have the core for this many times as long.
const PAUSE_FACTOR: u32 = 3;

struct Stream {
    session: ServerConnection,
    /// Encrypted bytes that have been received and not yet passed to the session.
    inbound: Vec<u8>,
    handshake_bytes: usize,
    announced: bool,
    /// The core has asked for input.
    wanted: bool,
    receiving: bool,
    ended: bool,
    sending: bool,
    /// The core's plain-text buffer that is being sent, and the one that waits behind it.
    in_flight: Option<Vec<u8>>,
    queued: Option<Vec<u8>>,
}

pub struct WithTls<N> {
    pub plain: N,
    /// Indexed by socket id.
    streams: Vec<Option<Box<Stream>>>,
    /// Streams that may have something to report.
    due: Vec<usize>,
    handshakes: VecDeque<usize>,
    paused_until: Instant,
    /// A client that is past its handshake has been served since the last one.
    is_busy: bool,
    scratch: Vec<u8>,
}

impl<N: Net> WithTls<N> {
    pub fn new(plain: N) -> Self {
        Self {
            plain,
            streams: Vec::new(),
            due: Vec::new(),
            handshakes: VecDeque::new(),
            paused_until: Instant::now(),
            is_busy: false,
            scratch: Vec::new(),
        }
    }

    /// Like [`Net::add`], for a client that speaks TLS.
    pub fn add_secure(&mut self, socket: OwnedFd, config: Arc<ServerConfig>) -> io::Result<usize> {
        let mut session = ServerConnection::new(config).map_err(io::Error::other)?;
        // The core bounds what it sends at once.
        session.set_buffer_limit(None);
        let id = self.plain.add(socket)?;
        self.scratch.resize(RECEIVE_BYTES, 0);
        self.streams.resize_with(self.streams.len().max(id + 1), || None);
        self.streams[id] = Some(Box::new(Stream {
            session,
            inbound: Vec::new(),
            handshake_bytes: 0,
            announced: false,
            wanted: false,
            receiving: false,
            ended: false,
            sending: false,
            in_flight: None,
            queued: None,
        }));
        Ok(id)
    }

    /// How long until a handshake may be taken, if one waits.
    fn next_handshake_in(&self) -> Option<Duration> {
        let rest = || self.paused_until.saturating_duration_since(Instant::now());
        self.handshakes.front().map(|_| if self.is_busy { rest() } else { Duration::ZERO })
    }

    fn drive(&mut self, id: usize, report: &mut impl FnMut(usize, Event<'_>)) {
        let Some(stream) = &mut self.streams[id] else { return };
        if let Err(cause) = stream.take_input(&mut self.scratch, |event| report(id, event)) {
            failure::report(&cause);
            return report(id, Event::Broken);
        }
        stream.send(id, &mut self.plain);
        stream.receive(id, &mut self.plain);
    }
}

impl Stream {
    /// Decrypts until the core has what it asked for, or nothing is left.
    fn take_input(
        &mut self,
        scratch: &mut [u8],
        mut report: impl FnMut(Event<'_>),
    ) -> io::Result<()> {
        while self.wanted {
            if !self.session.is_handshaking() && !std::mem::replace(&mut self.announced, true) {
                let own = self.session.peer_certificates().and_then(<[_]>::first);
                report(Event::Secured { certificate: own.map(|own| Digest::of(&[own])) });
            }
            match self.session.reader().read(scratch) {
                Ok(0) => report(Event::Ended),
                Ok(count) => report(Event::Received(&scratch[..count])),
                Err(cause) if cause.kind() != ErrorKind::WouldBlock => return Err(cause),
                Err(_) if !self.inbound.is_empty() => {
                    let taken = self.session.read_tls(&mut &self.inbound[..])?;
                    self.inbound = self.inbound[taken..].to_vec();
                    self.session.process_new_packets().map_err(io::Error::other)?;
                    continue;
                }
                // Few clients send a close alert. Truncation is harmless, as an incomplete request
                // is never carried out.
                Err(_) if self.ended => report(Event::Ended),
                Err(_) => break,
            }
            self.wanted = false;
        }
        Ok(())
    }

    fn receive(&mut self, id: usize, plain: &mut impl Net) {
        if self.wanted && !self.ended && !std::mem::replace(&mut self.receiving, true) {
            plain.receive(id);
        }
    }

    fn send(&mut self, id: usize, plain: &mut impl Net) {
        if self.sending {
            return;
        }
        self.in_flight = self.queued.take();
        if let Some(bytes) = &self.in_flight {
            self.session.writer().write_all(bytes).expect("its buffer has no limit");
        }
        let outbound = self.outbound();
        if !outbound.is_empty() {
            self.sending = true;
            plain.send(id, outbound);
        }
    }

    fn outbound(&mut self) -> Vec<u8> {
        // A record of 16 KiB grows by under 32 bytes.
        let plain_bytes = self.in_flight.as_ref().map_or(0, Vec::len);
        let mut outbound = Vec::with_capacity(plain_bytes + plain_bytes.div_ceil(16 << 10) * 32);
        while self.session.wants_write() {
            self.session.write_tls(&mut outbound).expect("a vector takes every write");
        }
        outbound
    }
}

impl<N: Net> Net for WithTls<N> {
    fn add(&mut self, socket: OwnedFd) -> io::Result<usize> {
        self.plain.add(socket)
    }

    fn wake_on(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.plain.wake_on(socket)
    }

    fn receive(&mut self, id: usize) {
        let Some(Some(stream)) = self.streams.get_mut(id) else { return self.plain.receive(id) };
        stream.wanted = true;
        if stream.inbound.is_empty() && stream.session.wants_read() && !stream.ended {
            stream.receive(id, &mut self.plain);
        } else {
            self.due.push(id);
        }
    }

    fn send(&mut self, id: usize, bytes: Vec<u8>) {
        self.is_busy = true;
        let Some(Some(stream)) = self.streams.get_mut(id) else {
            return self.plain.send(id, bytes);
        };
        stream.queued = Some(bytes);
        stream.send(id, &mut self.plain);
    }

    fn close(&mut self, id: usize, final_bytes: &[u8]) {
        let Some(mut stream) = self.streams.get_mut(id).and_then(Option::take) else {
            return self.plain.close(id, final_bytes);
        };
        self.handshakes.retain(|&other| other != id);
        self.due.retain(|&other| other != id);
        stream.session.send_close_notify();
        self.plain.close(id, &if stream.sending { Vec::new() } else { stream.outbound() });
    }

    fn poll(&mut self, timeout: Duration, mut report: impl FnMut(usize, Event<'_>)) {
        if self.streams.is_empty() {
            return self.plain.poll(timeout, report);
        }
        let soonest =
            if self.due.is_empty() { self.next_handshake_in() } else { Some(Duration::ZERO) };
        self.plain.poll(soonest.map_or(timeout, |soonest| soonest.min(timeout)), |id, event| {
            let Some(Some(stream)) = self.streams.get_mut(id) else { return report(id, event) };
            match event {
                Event::Received(bytes) => {
                    stream.inbound.extend_from_slice(bytes);
                    stream.receiving = false;
                    if stream.session.is_handshaking() {
                        stream.handshake_bytes += bytes.len();
                        // The limit is checked before these bytes, because the last packet of a
                        // handshake may carry the first requests.
                        return match stream.handshake_bytes - bytes.len() > HANDSHAKE_BYTES_MAX {
                            true => report(id, Event::Broken),
                            false => self.handshakes.push_back(id),
                        };
                    }
                }
                Event::Sent(_) => {
                    stream.sending = false;
                    stream
                        .in_flight
                        .take()
                        .into_iter()
                        .for_each(|bytes| report(id, Event::Sent(bytes)));
                    // The input must wait in the queue of handshakes.
                    if stream.session.is_handshaking() && !stream.inbound.is_empty() {
                        return;
                    }
                }
                Event::Ended => (stream.ended, stream.receiving) = (true, false),
                other => return report(id, other),
            }
            self.due.push(id);
        });
        while let Some(id) = self.due.pop() {
            self.drive(id, &mut report);
        }
        if self.next_handshake_in() == Some(Duration::ZERO) {
            let (id, start) = (self.handshakes.pop_front().expect("one waits"), Instant::now());
            self.drive(id, &mut report);
            (self.paused_until, self.is_busy) =
                (Instant::now() + start.elapsed() * PAUSE_FACTOR, false);
        }
    }
}
