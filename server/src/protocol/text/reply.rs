//! From a reply to bytes.

use std::fmt::Display;
use std::io::Write;

use crate::protocol::{Command, Fault, MEMCACHED_VERSION, Metadata, Reply};

pub const LINE_END: &[u8] = b"\r\n";
pub const LIST_END: &[u8] = b"END\r\n";
pub const SERVER_FULL: &str = "ERROR Too many open connections";

pub fn write_reply(out: &mut Vec<u8>, command: &Command, key: &[u8], with_cas: bool, reply: Reply) {
    let mut put = |text: &str| out.extend_from_slice(text.as_bytes());
    match reply {
        Reply::Hit { metadata, value_follows: true } => {
            return write_value_line(out, key, with_cas, &metadata);
        }
        Reply::Hit { .. } => put("TOUCHED"),
        Reply::Miss if matches!(command, Command::Get { how, .. } if how.without_value) => {
            put("NOT_FOUND")
        }
        Reply::Miss | Reply::Goodbye | Reply::Mechanisms => return,
        Reply::Stored(_) | Reply::LoggedIn => put("STORED"),
        Reply::NotStored => put("NOT_STORED"),
        Reply::Exists => put("EXISTS"),
        Reply::NotFound => put("NOT_FOUND"),
        Reply::Deleted => put("DELETED"),
        Reply::Number { number, .. } => push_number(out, number),
        Reply::Ok => put("OK"),
        Reply::End => return out.extend_from_slice(LIST_END),
        Reply::Reset => put("RESET"),
        Reply::Noop => put("MN"),
        Reply::Version => ["VERSION ", MEMCACHED_VERSION].into_iter().for_each(put),
        Reply::Fault(Fault::OutOfMemory)
            if matches!(command, Command::Arithmetic(_) | Command::Delete(_)) =>
        {
            put("SERVER_ERROR out of memory")
        }
        Reply::Fault(fault) => describe(fault).into_iter().for_each(put),
    }
    out.extend_from_slice(LINE_END);
}

#[inline(always)]
pub fn write_value_line(out: &mut Vec<u8>, key: &[u8], with_cas: bool, metadata: &Metadata) {
    out.extend_from_slice(b"VALUE ");
    out.extend_from_slice(key);
    out.push(b' ');
    push_number(out, metadata.flags.into());
    out.push(b' ');
    push_number(out, metadata.value_bytes);
    if with_cas {
        out.push(b' ');
        push_number(out, metadata.cas);
    }
    out.extend_from_slice(LINE_END);
}

pub fn write_stat(out: &mut Vec<u8>, name: &str, value: &dyn Display) {
    write!(out, "STAT {name} {value}\r\n").expect("a vector takes every write");
}

pub fn write_nodes(out: &mut Vec<u8>, list: &str) {
    write!(out, "CONFIG cluster 0 {}\r\n{list}\r\n", list.len())
        .expect("a vector takes every write");
}

#[inline]
pub fn push_number(out: &mut Vec<u8>, number: u64) {
    match number {
        ..10 => out.push(b'0' + number as u8),
        _ => out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes()),
    }
}

fn describe(fault: Fault) -> [&'static str; 2] {
    let (client, server) = (|text| ["CLIENT_ERROR ", text], |text| ["SERVER_ERROR ", text]);
    match fault {
        Fault::Unknown | Fault::UnknownStats | Fault::BadPacket | Fault::BadLengths => {
            ["ERROR", ""]
        }
        Fault::ShutdownForbidden => ["SERVER_ERROR", ": shutdown not enabled"],
        Fault::BadFormat => client("bad command line format"),
        Fault::BadExptime => client("invalid exptime argument"),
        Fault::BadShutdownMode => client("invalid shutdown mode"),
        Fault::BadChunk => client("bad data chunk"),
        Fault::Client(text) => client(text),
        Fault::NotNumeric => client("cannot increment or decrement non-numeric value"),
        Fault::FlushForbidden => client("flush_all not allowed"),
        Fault::Unauthenticated => client("unauthenticated"),
        Fault::BadLogin => client("bad authentication token format"),
        Fault::LoginTooLong => client("auth token too long"),
        Fault::LoginFailed => client("authentication failure"),
        Fault::Forbidden => client("permission denied"),
        Fault::Suspended => server("this tenant is suspended"),
        Fault::TooManyConnections => server("too many connections for this tenant"),
        Fault::TooManyWatchers => ["WATCHER_TOO_MANY", " log watcher limit reached"],
        Fault::ServerFull => [SERVER_FULL, ""],
        Fault::CertsNotRefreshed => server("cannot refresh the certificates; the log says why"),
        Fault::TooLarge => server("object too large for cache"),
        Fault::OutOfMemory => server("out of memory storing object"),
        Fault::DeviceFailed => server("storage device failed"),
    }
}
