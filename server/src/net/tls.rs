//! TLS, on top of either network path. Its core sees only plain text.
//!
//! A handshake costs as much as hundreds of gets. So handshakes are queued, one is processed in
//! each turn of the core's loop, and they get at most a quarter of the core while other clients are
//! active.
//!
//! Records are decrypted whole, and only when the plain text before them is used up. So a stream that
//! waits for its client or for memory holds about one record.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::ops::RangeInclusive;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustls::ServerConnection;

use super::{Event, Net, RECEIVE_BYTES, ReceiveLimit};
use crate::access::Digest;
use crate::net::tls_config::Tls;

/// A client that sends more before its handshake is over is dropped.
const HANDSHAKE_BYTES_MAX: usize = 20 << 10;
/// After a handshake, other clients have the core for this many times as long.
const PAUSE_FACTOR: u32 = 3;
/// A record's type, version and length.
const HEADER_BYTES: usize = 5;
const RECORD_TYPES: RangeInclusive<u8> = 20..=23;
/// A record's plain text, with the most that encryption may add.
const BODY_BYTES_MAX: usize = RECEIVE_BYTES + 2048;
/// The size of rustls's buffer for input while it is empty. Small records are passed on together, up
/// to this much.
const SESSION_BUFFER_BYTES: usize = 4 << 10;
/// How often one [`Net::receive_now`] reads or decrypts, since records may hold next to nothing.
const PASSES_MAX: usize = 64;

struct Stream {
    session: ServerConnection,
    /// Encrypted bytes that have been received and not yet passed to the session.
    inbound: Vec<u8>,
    /// Some of them have only just come, so no receive is outstanding.
    has_news: bool,
    /// How much the session has decrypted and not yet given out.
    decrypted_bytes: usize,
    handshake_bytes: usize,
    announced: bool,
    /// The core has asked for input.
    wanted: bool,
    receiving: bool,
    ended: bool,
    /// An error that the next receive must report.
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
    scratch: Vec<u8>,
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
            scratch: Vec::new(),
            limit,
        }
    }

    /// Like [`Net::add`], for a client that speaks TLS.
    pub fn add_secure(&mut self, socket: OwnedFd, tls: &Tls) -> io::Result<usize> {
        let mut session = ServerConnection::new(tls.for_clients()).map_err(io::Error::other)?;
        // The core bounds what it sends at once.
        session.set_buffer_limit(None);
        let id = self.plain.add(socket)?;
        self.scratch.resize(RECEIVE_BYTES, 0);
        self.streams.resize_with(self.streams.len().max(id + 1), || None);
        self.streams[id] = Some(Box::new(Stream {
            session,
            inbound: Vec::new(),
            has_news: false,
            decrypted_bytes: 0,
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
        let scratch = &mut self.scratch[..self.limit.get()];
        let taken = stream.take_input(scratch, |event| report(id, event));
        if let Err(cause) = taken {
            tracing::debug!("a TLS connection has failed: {cause}");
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
        if let Some(cause) = self.failure.take() {
            return Err(cause);
        }
        let has_news = std::mem::take(&mut self.has_news);
        while self.wanted {
            if !self.session.is_handshaking() && !std::mem::replace(&mut self.announced, true) {
                let own = self.session.peer_certificates().and_then(<[_]>::first);
                report(Event::Secured { certificate: own.map(|own| Digest::of(&[own])) });
            }
            match self.session.reader().read(scratch) {
                Ok(0) => report(Event::Ended),
                Ok(count) => {
                    self.decrypted_bytes -= count;
                    report(Event::Received(&scratch[..count]));
                }
                Err(cause) if cause.kind() != ErrorKind::WouldBlock => return Err(cause),
                Err(_) if self.decrypt()? => continue,
                // Few clients send a close alert. Truncation is harmless, as an incomplete request
                // is never carried out.
                Err(_) if self.ended => report(Event::Ended),
                Err(_) if has_news && self.announced && !self.inbound.is_empty() => {
                    report(Event::Incomplete);
                }
                Err(_) => break,
            }
            self.wanted = false;
        }
        Ok(())
    }

    /// Passes the next record to the session. Returns false if it has not all come.
    fn decrypt(&mut self) -> io::Result<bool> {
        let mut end = record_bytes(&self.inbound);
        let Some(mut rest) = self.inbound.get(end..) else { return Ok(false) };
        while let Some((next, after)) = rest.split_at_checked(record_bytes(rest))
            && end + next.len() <= SESSION_BUFFER_BYTES
        {
            (end, rest) = (end + next.len(), after);
        }
        let mut records = &self.inbound[..end];
        while !records.is_empty() && self.session.read_tls(&mut records)? > 0 {
            let state = self.session.process_new_packets().map_err(io::Error::other)?;
            self.decrypted_bytes = state.plaintext_bytes_to_read();
        }
        self.inbound = rest.to_vec();
        if end > SESSION_BUFFER_BYTES {
            // rustls shrinks its buffer only when it is asked to read again.
            let _ = self.session.read_tls(&mut NoInput);
        }
        Ok(true)
    }

    /// Appends plain text, until `into` is `end` bytes long or the socket is empty.
    fn read_now(
        &mut self,
        (id, plain): (usize, &mut impl Net),
        into: &mut Vec<u8>,
        end: usize,
    ) -> io::Result<()> {
        for _ in 0..PASSES_MAX {
            let start = into.len();
            let taken_bytes = self.decrypted_bytes.min(end - start);
            into.resize(start + taken_bytes, 0);
            self.session.reader().read_exact(&mut into[start..])?;
            self.decrypted_bytes -= taken_bytes;
            if into.len() == end {
                break;
            }
            if !self.decrypt()? {
                let held_bytes = self.inbound.len();
                let wanted_bytes = (end - into.len()).min(RECEIVE_BYTES);
                let more_bytes =
                    wanted_bytes.max(record_bytes(&self.inbound) + HEADER_BYTES) - held_bytes;
                self.inbound.reserve_exact(more_bytes);
                plain.receive_now(id, &mut self.inbound, more_bytes);
                if self.inbound.len() == held_bytes {
                    self.inbound.shrink_to_fit();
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

/// The length of the record that `bytes` start with, as far as they tell. What is no record ends at
/// once, so that the session can refuse it.
fn record_bytes(bytes: &[u8]) -> usize {
    match *bytes {
        [kind, ..] if !RECORD_TYPES.contains(&kind) => bytes.len(),
        [_, _, _, high, low, ..] => match usize::from(u16::from_be_bytes([high, low])) {
            body_bytes @ ..=BODY_BYTES_MAX => HEADER_BYTES + body_bytes,
            _ => HEADER_BYTES,
        },
        _ => HEADER_BYTES,
    }
}

struct NoInput;

impl Read for NoInput {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(ErrorKind::WouldBlock.into())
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
        let is_over = stream.ended || stream.failure.is_some();
        if stream.inbound.is_empty() && stream.session.wants_read() && !is_over {
            stream.receive(id, &mut self.plain);
        } else {
            self.due.push(id);
        }
    }

    fn receive_now(&mut self, id: usize, into: &mut Vec<u8>, bytes_max: usize) {
        let Some(Some(stream)) = self.streams.get_mut(id) else {
            return self.plain.receive_now(id, into, bytes_max);
        };
        if stream.failure.is_none() {
            let end = into.len() + bytes_max;
            stream.failure = stream.read_now((id, &mut self.plain), into, end).err();
        }
    }

    fn socket_bytes_for(&self, id: usize, bytes: usize) -> usize {
        let Some(Some(stream)) = self.streams.get(id) else { return bytes };
        match bytes.saturating_sub(stream.decrypted_bytes) {
            rest_bytes @ 1.. if stream.failure.is_none() => {
                rest_bytes.max(record_bytes(&stream.inbound)).saturating_sub(stream.inbound.len())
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
                    stream.inbound.reserve_exact(bytes.len());
                    stream.inbound.extend_from_slice(bytes);
                    (stream.receiving, stream.has_news) = (false, true);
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
