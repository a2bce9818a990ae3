//! TLS, on top of either network path. Its core sees only plain text.
//!
//! A handshake costs as much as hundreds of gets. So handshakes are queued, one is processed in
//! each turn of the core's loop, and they get at most a quarter of the core while other clients are
//! active.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::ServerConfig;

use super::tls_session::{HEADER_BYTES, Session};
use super::{Detached, Event, Net, RECEIVE_BYTES, ReceiveLimit};
use crate::access::Digest;
use crate::net::tls_config::failure;

/// A client that sends more before its handshake is over is dropped.
const HANDSHAKE_BYTES_MAX: usize = 20 << 10;
/// After a handshake, other clients have the core for this many times as long.
const PAUSE_FACTOR: u32 = 3;
/// How often one [`Net::receive_now`] reads or decrypts, since records may hold next to nothing.
const PASSES_MAX: usize = 64;

struct Stream {
    session: Session,
    /// Input has only just come, so no receive is outstanding.
    has_news: bool,
    handshake_bytes: usize,
    announced: bool,
    /// The core has asked for input.
    wanted: bool,
    receiving: bool,
    ended: bool,
    /// An error that the next poll must report.
    failure: Option<io::Error>,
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
    limit: ReceiveLimit,
}

impl<N: Net> WithTls<N> {
    pub fn new(plain: N, limit: ReceiveLimit) -> Self {
        Self {
            plain,
            streams: Vec::new(),
            due: Vec::new(),
            handshakes: VecDeque::new(),
            paused_until: Instant::now(),
            is_busy: false,
            limit,
        }
    }

    /// Like [`Net::add`], for a client that speaks TLS.
    pub fn add_secure(&mut self, socket: OwnedFd, config: Arc<ServerConfig>) -> io::Result<usize> {
        let session = Session::new(config)?;
        let id = self.plain.add(socket)?;
        self.streams.resize_with(self.streams.len().max(id + 1), || None);
        self.streams[id] = Some(Box::new(Stream {
            session,
            has_news: false,
            handshake_bytes: 0,
            announced: false,
            wanted: false,
            receiving: false,
            ended: false,
            failure: None,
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
        let taken = stream.take_input(self.limit.get(), |event| report(id, event));
        if let Err(cause) = taken.and_then(|()| stream.send(id, &mut self.plain)) {
            failure::report(&cause);
            return report(id, Event::Broken);
        }
        stream.receive(id, &mut self.plain);
    }
}

impl Stream {
    /// Decrypts until the core has what it asked for, or nothing is left.
    fn take_input(
        &mut self,
        bytes_max: usize,
        mut report: impl FnMut(Event<'_>),
    ) -> io::Result<()> {
        if let Some(cause) = self.failure.take() {
            return Err(cause);
        }
        let has_news = std::mem::take(&mut self.has_news);
        while self.wanted {
            let state = self.session.state();
            if !state.is_handshaking() && !std::mem::replace(&mut self.announced, true) {
                let own = state.peer_certificates().and_then(<[_]>::first);
                report(Event::Secured { certificate: own.map(|own| Digest::of(&[own])) });
            }
            if let Some(bytes) = self.session.plain_text().chunks(bytes_max).next() {
                report(Event::Received(bytes));
                self.session.consume(bytes.len());
            } else if self.session.decrypt()? {
                continue;
            } else if self.is_over() {
                report(Event::Ended);
            } else if has_news && self.announced && !self.session.encrypted().is_empty() {
                report(Event::Incomplete);
            } else {
                break;
            }
            self.wanted = false;
        }
        Ok(())
    }

    /// Few clients send a close alert. Truncation is harmless, as an incomplete request is never
    /// carried out.
    fn is_over(&self) -> bool {
        self.ended || self.session.has_ended()
    }

    /// Appends plain text, until `into` is `end` bytes long or the socket is empty.
    fn read_now(
        &mut self,
        (id, plain): (usize, &mut impl Net),
        into: &mut Vec<u8>,
        end: usize,
    ) -> io::Result<()> {
        let session = &mut self.session;
        for _ in 0..PASSES_MAX {
            let taken_bytes = session.plain_text().len().min(end - into.len());
            into.extend_from_slice(&session.plain_text()[..taken_bytes]);
            session.consume(taken_bytes);
            if into.len() == end || session.has_ended() {
                break;
            } else if !session.decrypt()? {
                // A record is read to its end, and the next one's header with it.
                let wanted_bytes = (end - into.len()).min(RECEIVE_BYTES);
                let bytes = wanted_bytes.max(session.record_bytes() + HEADER_BYTES)
                    - session.encrypted().len();
                if session.receive(bytes, |inbound| plain.receive_now(id, inbound, bytes)) == 0 {
                    break;
                }
            }
        }
        Ok(())
    }

    fn receive(&mut self, id: usize, plain: &mut impl Net) {
        if self.wanted && !self.ended && !std::mem::replace(&mut self.receiving, true) {
            plain.receive(id);
        }
    }

    fn send(&mut self, id: usize, plain: &mut impl Net) -> io::Result<()> {
        if self.sending {
            return Ok(());
        }
        self.in_flight = self.queued.take();
        self.in_flight.iter().try_for_each(|bytes| self.session.encrypt(bytes))?;
        let outbound = self.session.take_output();
        if !outbound.is_empty() {
            self.sending = true;
            plain.send(id, outbound);
        }
        Ok(())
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
        let session = &stream.session;
        if session.encrypted().is_empty() && session.plain_text().is_empty() && !stream.is_over() {
            stream.receive(id, &mut self.plain);
        } else {
            self.due.push(id);
        }
    }

    fn receive_now(&mut self, id: usize, into: &mut Vec<u8>, bytes_max: usize) {
        let Some(Some(stream)) = self.streams.get_mut(id) else {
            return self.plain.receive_now(id, into, bytes_max);
        };
        let end = into.len() + bytes_max;
        if let Err(cause) = stream.read_now((id, &mut self.plain), into, end) {
            stream.failure.get_or_insert(cause);
            self.due.push(id);
        }
    }

    fn socket_bytes_for(&self, id: usize, bytes: usize) -> usize {
        let Some(Some(stream)) = self.streams.get(id) else { return bytes };
        let session = &stream.session;
        match bytes.saturating_sub(session.plain_text().len()) {
            rest_bytes @ 1.. if !stream.is_over() => {
                rest_bytes.max(session.record_bytes()).saturating_sub(session.encrypted().len())
            }
            _ => 0,
        }
    }

    fn socket(&self, id: usize) -> Option<BorrowedFd<'_>> {
        self.plain.socket(id)
    }

    fn send(&mut self, id: usize, bytes: Vec<u8>) {
        self.is_busy = true;
        let Some(Some(stream)) = self.streams.get_mut(id) else {
            return self.plain.send(id, bytes);
        };
        stream.queued = Some(bytes);
        if let Err(cause) = stream.send(id, &mut self.plain) {
            stream.failure.get_or_insert(cause);
            self.due.push(id);
        }
    }

    fn close(&mut self, id: usize, final_bytes: &[u8]) {
        let Some(mut stream) = self.streams.get_mut(id).and_then(Option::take) else {
            return self.plain.close(id, final_bytes);
        };
        self.handshakes.retain(|&other| other != id);
        self.due.retain(|&other| other != id);
        stream.session.close();
        self.plain
            .close(id, &if stream.sending { Vec::new() } else { stream.session.take_output() });
    }

    fn detach(&mut self, report: impl FnMut(usize, Event<'_>)) -> Vec<Detached> {
        self.plain.detach(report)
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
                    stream.session.receive(bytes.len(), |inbound| inbound.extend_from_slice(bytes));
                    (stream.receiving, stream.has_news) = (false, true);
                    if stream.session.state().is_handshaking() {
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
                    if stream.session.state().is_handshaking() && stream.has_news {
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
