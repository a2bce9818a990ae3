//! From a reply to a packet.

use std::fmt::Display;

use zerocopy::IntoBytes;

use super::{Header, Operation, REPLY_MAGIC, operation};
use crate::protocol::{Fault, MEMCACHED_VERSION, Reply};

/// A status, and the words that go with it.
type Status = (u16, &'static str);

const NOT_FOUND: Status = (0x01, "Not found");
const EXISTS: Status = (0x02, "Data exists for key.");

#[derive(Default)]
struct Packet<'a> {
    status: u16,
    cas: u64,
    extras: &'a [u8],
    key: &'a [u8],
    value: &'a [u8],
    /// More of the value, which the caller adds.
    following_bytes: u64,
}

pub(in crate::protocol) fn write_reply(
    out: &mut Vec<u8>,
    opcode: u8,
    opaque: u32,
    key: &[u8],
    reply: Reply,
) {
    let (operation, quiet) =
        operation(opcode).map_or((None, false), |(operation, quiet)| (Some(operation), quiet));
    let key =
        if matches!(operation, Some(Operation::Get { with_key: true, .. })) { key } else { &[] };
    let failure =
        |(status, words): Status| Packet { status, value: words.as_bytes(), ..Packet::default() };
    let (flags, digits);
    let packet = match reply {
        Reply::Hit { metadata, value_follows } => {
            flags = metadata.flags.to_be_bytes();
            let following_bytes = if value_follows { metadata.value_bytes } else { 0 };
            Packet { cas: metadata.cas, extras: &flags, key, following_bytes, ..Packet::default() }
        }
        Reply::NotFound => failure(NOT_FOUND),
        Reply::Exists => failure(EXISTS),
        Reply::NotStored => failure(match operation {
            Some(Operation::Add) => EXISTS,
            Some(Operation::Replace) => NOT_FOUND,
            _ => (0x05, "Not stored."),
        }),
        Reply::Fault(fault) => failure(describe(fault)),
        _ if quiet => return,
        Reply::Miss if key.is_empty() => failure(NOT_FOUND),
        Reply::Miss => Packet { status: NOT_FOUND.0, key, ..Packet::default() },
        Reply::Stored(metadata) => Packet { cas: metadata.cas, ..Packet::default() },
        Reply::Number { number, metadata } => {
            digits = number.to_be_bytes();
            Packet { cas: metadata.cas, value: &digits, ..Packet::default() }
        }
        Reply::Version => Packet { value: MEMCACHED_VERSION.as_bytes(), ..Packet::default() },
        Reply::LoggedIn => Packet { value: b"Authenticated", ..Packet::default() },
        Reply::Mechanisms => Packet { value: b"PLAIN", ..Packet::default() },
        Reply::Deleted | Reply::Ok | Reply::End | Reply::Reset | Reply::Noop | Reply::Goodbye => {
            Packet::default()
        }
    };
    packet.write(out, opcode, opaque);
}

pub(in crate::protocol) fn write_stat(
    out: &mut Vec<u8>,
    opcode: u8,
    opaque: u32,
    name: &str,
    value: &dyn Display,
) {
    let value = value.to_string();
    Packet { key: name.as_bytes(), value: value.as_bytes(), ..Packet::default() }
        .write(out, opcode, opaque);
}

impl Packet<'_> {
    fn write(&self, out: &mut Vec<u8>, opcode: u8, opaque: u32) {
        let body = [self.extras, self.key, self.value];
        let body_bytes =
            body.iter().map(|part| part.len() as u64).sum::<u64>() + self.following_bytes;
        let header = Header {
            magic: REPLY_MAGIC,
            opcode,
            key_bytes: (self.key.len() as u16).into(),
            extras_bytes: self.extras.len() as u8,
            data_type: 0,
            status: self.status.into(),
            body_bytes: (body_bytes as u32).into(),
            opaque: opaque.into(),
            cas: self.cas.into(),
        };
        [header.as_bytes()].into_iter().chain(body).for_each(|part| out.extend_from_slice(part));
    }
}

fn describe(fault: Fault) -> Status {
    match fault {
        Fault::UnknownStats => NOT_FOUND,
        Fault::TooLarge => (0x03, "Too large."),
        Fault::BadPacket
        | Fault::BadFormat
        | Fault::BadExptime
        | Fault::BadShutdownMode
        | Fault::BadChunk
        | Fault::Client(_) => (0x04, "Invalid arguments"),
        Fault::NotNumeric => (0x06, "Non-numeric server-side value for incr or decr"),
        Fault::FlushForbidden
        | Fault::ShutdownForbidden
        | Fault::Unauthenticated
        | Fault::BadLogin
        | Fault::LoginTooLong
        | Fault::LoginFailed
        | Fault::Forbidden => (0x20, "Auth failure."),
        Fault::Suspended => (0x20, "This tenant is suspended"),
        Fault::TooManyConnections => (0x20, "Too many connections for this tenant"),
        Fault::ServerFull | Fault::TooManyWatchers => (0x85, "Too many open connections"),
        Fault::Unknown | Fault::BadLengths | Fault::CertsNotRefreshed => (0x81, "Unknown command"),
        Fault::OutOfMemory => (0x82, "Out of memory allocating item"),
        Fault::DeviceFailed => (0x84, "Storage device failed"),
    }
}
