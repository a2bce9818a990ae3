//! One connection's TLS records, on rustls's unbuffered interface.
//!
//! Records are decrypted whole, and only when the plain text before them is used up. So a session that
//! waits holds about one record, and an idle one holds no buffer. rustls's own buffer would keep the
//! size of the largest record for good.

use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;

use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, EncryptError, UnbufferedStatus};
use rustls::{CommonState, ServerConfig};

/// A record's type, version and length.
pub const HEADER_BYTES: usize = 5;
const RECORD_TYPES: RangeInclusive<u8> = 20..=23;
const PLAIN_BYTES_MAX: usize = 16 << 10;
/// A record's plain text, with the most that a client's encryption may add.
const BODY_BYTES_MAX: usize = PLAIN_BYTES_MAX + 2048;
/// The most that the server's encryption adds to a record.
const OVERHEAD_BYTES: usize = 32;
/// Small records are decrypted together, up to this much.
const BATCH_BYTES_MAX: usize = 4 << 10;
/// The most that the records of one unfinished handshake message may take.
const UNFINISHED_BYTES_MAX: usize = 40 << 10;

/// What to do once the session has nothing else to do.
#[derive(Clone, Copy)]
enum Then<'a> {
    Nothing,
    Encrypt(&'a [u8]),
    Close,
}

pub struct Session {
    connection: UnbufferedServerConnection,
    /// Encrypted input.
    inbound: Vec<u8>,
    /// How much of it rustls has seen, and must see again: the start of a handshake message.
    shown_bytes: usize,
    decrypted: Vec<u8>,
    /// How much of that has been given out.
    given_bytes: usize,
    /// Encrypted output.
    outbound: Vec<u8>,
    has_ended: bool,
    has_failed: bool,
}

impl Session {
    pub fn new(config: Arc<ServerConfig>) -> io::Result<Self> {
        Ok(Self {
            connection: UnbufferedServerConnection::new(config).map_err(io::Error::other)?,
            inbound: Vec::new(),
            shown_bytes: 0,
            decrypted: Vec::new(),
            given_bytes: 0,
            outbound: Vec::new(),
            has_ended: false,
            has_failed: false,
        })
    }

    pub fn state(&self) -> &CommonState {
        &self.connection
    }

    /// Whether the client has sent a close alert.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Lets `read` append up to `bytes_max` of encrypted input, and returns how many it has.
    pub fn receive(&mut self, bytes_max: usize, read: impl FnOnce(&mut Vec<u8>)) -> usize {
        let before = self.inbound.len();
        self.inbound.reserve_exact(bytes_max);
        read(&mut self.inbound);
        self.inbound.shrink_to_fit();
        self.inbound.len() - before
    }

    /// The input that has yet to be decrypted.
    pub fn encrypted(&self) -> &[u8] {
        &self.inbound[self.shown_bytes..]
    }

    /// The length of its first record, as far as that is known.
    pub fn record_bytes(&self) -> usize {
        record_bytes(self.encrypted())
    }

    /// Decrypts the next record. Returns false if it has not all come, or there will be no more.
    pub fn decrypt(&mut self) -> io::Result<bool> {
        let mut end = self.record_bytes();
        let Some(mut rest) = self.encrypted().get(end..).filter(|_| !self.has_ended) else {
            return Ok(false);
        };
        while let Some((next, after)) = rest.split_at_checked(record_bytes(rest))
            && end + next.len() <= BATCH_BYTES_MAX
        {
            (end, rest) = (end + next.len(), after);
        }
        self.shown_bytes += end;
        self.run(Then::Nothing)?;
        if self.shown_bytes > UNFINISHED_BYTES_MAX {
            return Err(io::Error::other("a handshake message is too long"));
        }
        Ok(true)
    }

    pub fn plain_text(&self) -> &[u8] {
        &self.decrypted[self.given_bytes..]
    }

    /// Drops the start of the plain text.
    pub fn consume(&mut self, bytes: usize) {
        self.given_bytes += bytes;
        if self.plain_text().is_empty() {
            (self.decrypted, self.given_bytes) = (Vec::new(), 0);
        }
    }

    pub fn encrypt(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.run(Then::Encrypt(bytes))
    }

    /// Adds a close alert to the output, unless the session has failed or is not yet set up.
    pub fn close(&mut self) {
        let _ = self.run(Then::Close);
    }

    pub fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.outbound)
    }

    fn run(&mut self, then: Then<'_>) -> io::Result<()> {
        if self.has_failed {
            return Err(io::Error::other("the session has failed"));
        }
        let mut start = 0;
        let outcome = loop {
            match self.step(&mut start, then) {
                Ok(true) => {}
                outcome => break outcome.map(drop),
            }
        };
        self.has_failed = outcome.is_err();
        // The alert that tells the client why is still to be sent.
        while self.has_failed
            && self.state().wants_write()
            && self.step(&mut start, Then::Nothing).is_ok_and(|goes_on| goes_on)
        {}
        if start > 0 {
            self.inbound = self.inbound[start..].to_vec();
            self.shown_bytes -= start;
        }
        outcome
    }

    /// Does what rustls asks for next, and moves `start` past the input that it is done with. Returns
    /// whether it may ask for more.
    fn step(&mut self, start: &mut usize, then: Then<'_>) -> io::Result<bool> {
        let UnbufferedStatus { discard, state } =
            self.connection.process_tls_records(&mut self.inbound[*start..self.shown_bytes]);
        *start += discard;
        let out = &mut self.outbound;
        match (state.map_err(io::Error::other)?, then) {
            (ConnectionState::ReadTraffic(mut traffic), _) => {
                while let Some(record) = traffic.next_record() {
                    let record = record.map_err(io::Error::other)?;
                    *start += record.discard;
                    self.decrypted.extend_from_slice(record.payload);
                }
            }
            (ConnectionState::EncodeTlsData(mut data), _) => {
                append(out, 0, |room| match data.encode(room) {
                    Err(EncodeError::InsufficientSize(size)) => Ok(Err(size.required_size)),
                    outcome => outcome.map(Ok).map_err(io::Error::other),
                })?;
            }
            (ConnectionState::TransmitTlsData(data), _) => data.done(),
            (ConnectionState::PeerClosed, _) => self.has_ended = true,
            (ConnectionState::WriteTraffic(mut traffic), Then::Encrypt(bytes)) => {
                let overhead_bytes = bytes.len().div_ceil(PLAIN_BYTES_MAX) * OVERHEAD_BYTES;
                append(out, bytes.len() + overhead_bytes, |room| {
                    sized(traffic.encrypt(bytes, room))
                })?;
                return Ok(false);
            }
            (ConnectionState::WriteTraffic(mut traffic), Then::Close) => {
                append(out, OVERHEAD_BYTES, |room| sized(traffic.queue_close_notify(room)))?;
                return Ok(false);
            }
            (_, Then::Encrypt(_)) => return Err(io::Error::other("the session takes no output")),
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// How many bytes were written, or else how much room that takes.
type Written = Result<usize, usize>;

fn sized(outcome: Result<usize, EncryptError>) -> io::Result<Written> {
    match outcome {
        Err(EncryptError::InsufficientSize(size)) => Ok(Err(size.required_size)),
        outcome => outcome.map(Ok).map_err(io::Error::other),
    }
}

/// Lets `write` append to `out`, with `room_bytes` at first and more if it asks for that.
fn append(
    out: &mut Vec<u8>,
    mut room_bytes: usize,
    mut write: impl FnMut(&mut [u8]) -> io::Result<Written>,
) -> io::Result<()> {
    let start = out.len();
    loop {
        out.resize(start + room_bytes, 0);
        let written = write(&mut out[start..]);
        out.truncate(start + if let Ok(Ok(count)) = written { count } else { 0 });
        match written? {
            Ok(_) => return Ok(()),
            Err(needed_bytes) => room_bytes = needed_bytes,
        }
    }
}

/// The length of the record that `bytes` start with, as far as they tell. What is no record ends with
/// its header, so that rustls refuses it at once.
fn record_bytes(bytes: &[u8]) -> usize {
    let [kind, _, _, high, low, ..] = *bytes else { return HEADER_BYTES };
    let body_bytes = usize::from(u16::from_be_bytes([high, low]));
    let is_record = RECORD_TYPES.contains(&kind) && body_bytes <= BODY_BYTES_MAX;
    HEADER_BYTES + if is_record { body_bytes } else { 0 }
}
