//! From a reply to bytes.

use std::fmt::Display;
use std::io::Write;

use crate::protocol::{Fault, MEMCACHED_VERSION, Reply};

pub const LINE_END: &[u8] = b"\r\n";

pub fn write_reply(out: &mut Vec<u8>, reply: Reply) {
    let mut digits = itoa::Buffer::new();
    let line = match reply {
        Reply::Stored => "STORED",
        Reply::NotStored => "NOT_STORED",
        Reply::Exists => "EXISTS",
        Reply::NotFound => "NOT_FOUND",
        Reply::Deleted => "DELETED",
        Reply::Touched => "TOUCHED",
        Reply::Number(number) => digits.format(number),
        Reply::Ok => "OK",
        Reply::End => "END",
        Reply::Version => {
            out.extend_from_slice(b"VERSION ");
            MEMCACHED_VERSION
        }
        Reply::Fault(fault) => describe(fault),
    };
    out.extend_from_slice(line.as_bytes());
    out.extend_from_slice(LINE_END);
}

/// The value and a [`LINE_END`] must follow.
pub fn write_value_header(
    out: &mut Vec<u8>,
    key: &[u8],
    flags: u32,
    value_bytes: u64,
    cas: Option<u64>,
) {
    out.extend_from_slice(b"VALUE ");
    out.extend_from_slice(key);
    for number in [flags.into(), value_bytes].into_iter().chain(cas) {
        out.push(b' ');
        out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
    }
    out.extend_from_slice(LINE_END);
}

pub fn write_stat(out: &mut Vec<u8>, name: &str, value: &dyn Display) {
    write!(out, "STAT {name} {value}\r\n").expect("a vector takes every write");
}

fn describe(fault: Fault) -> &'static str {
    match fault {
        Fault::Unknown => "ERROR",
        Fault::BadFormat => "CLIENT_ERROR bad command line format",
        Fault::BadDelete => "CLIENT_ERROR bad command line format.  Usage: delete <key> [noreply]",
        Fault::BadChunk => "CLIENT_ERROR bad data chunk",
        Fault::BadExptime => "CLIENT_ERROR invalid exptime argument",
        Fault::BadDelta => "CLIENT_ERROR invalid numeric delta argument",
        Fault::NotNumeric => "CLIENT_ERROR cannot increment or decrement non-numeric value",
        Fault::TooLarge => "SERVER_ERROR object too large for cache",
        Fault::OutOfMemory => "SERVER_ERROR out of memory storing object",
        Fault::DeviceFailed => "SERVER_ERROR storage device failed",
    }
}
