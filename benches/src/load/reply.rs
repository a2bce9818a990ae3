//! Replies, as a pure function of bytes.

use std::fmt;

use anyhow::{Result, bail, ensure};

use super::workload::Protocol;

/// Bounds what a server can make the client hold.
pub(super) const VALUE_BYTES_MAX: usize = 128 << 20;
const LINE_BYTES_MAX: usize = 1024;
const END: &[u8] = b"END\r\n";
const OUT_OF_MEMORY: &[u8] = b"SERVER_ERROR out of memory storing object\r\n";

/// The error of a run in which the server had no room for a set.
#[derive(Debug)]
pub(crate) struct Full;

impl fmt::Display for Full {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "it answered {}", quote(OUT_OF_MEMORY))
    }
}

/// A get is answered by a `Value` for each hit, and then `End`.
#[derive(Debug, PartialEq)]
pub(super) enum Reply<'a> {
    Value(Item<'a>),
    End,
    /// The whole answer to a get in Redis's protocol.
    Bulk(Option<&'a [u8]>),
    Stored,
    NotStored,
    Exists,
    NotFound,
    Deleted,
    NoRoom,
}

#[derive(Debug, PartialEq)]
pub(super) struct Item<'a> {
    pub key: &'a [u8],
    pub flags: u64,
    pub cas: Option<u64>,
    pub value: &'a [u8],
}

impl fmt::Display for Reply<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Value(item) => return write!(f, "a value of {}", quote(item.key)),
            Self::End => "END",
            Self::Bulk(_) => "a bulk string",
            Self::Stored => "STORED",
            Self::NotStored => "NOT_STORED",
            Self::Exists => "EXISTS",
            Self::NotFound => "NOT_FOUND",
            Self::Deleted => "DELETED",
            Self::NoRoom => return f.write_str(&quote(OUT_OF_MEMORY)),
        })
    }
}

/// The first reply in `input` and its length, or `None` if it has not all arrived.
pub(super) fn parse(input: &[u8], protocol: Protocol) -> Result<Option<(Reply<'_>, usize)>> {
    // Half of all replies, which need no search.
    if input.starts_with(END) {
        return Ok(Some((Reply::End, END.len())));
    }
    let head = &input[..input.len().min(LINE_BYTES_MAX)];
    let Some((item, bytes, line_bytes)) = value_line(head).or_else(|| bulk_line(head, protocol))
    else {
        let Some(newline) = memchr::memchr(b'\n', head) else {
            ensure!(head.len() < LINE_BYTES_MAX, "it sent a line with no end: {}", quote(head));
            return Ok(None);
        };
        return Ok(Some((status(&head[..=newline], protocol)?, newline + 1)));
    };
    let (line, rest) = input.split_at(line_bytes);
    match rest.split_at_checked(bytes) {
        Some((value, [b'\r', b'\n', ..])) => {
            let reply = match protocol {
                Protocol::Memcached => Reply::Value(Item { value, ..item }),
                Protocol::Resp => Reply::Bulk(Some(value)),
            };
            Ok(Some((reply, line.len() + bytes + 2)))
        }
        None | Some((_, [] | [b'\r'])) => Ok(None),
        Some((_, after)) => bail!("the value after {} runs on into {}", quote(line), quote(after)),
    }
}

fn status(line: &[u8], protocol: Protocol) -> Result<Reply<'static>> {
    Ok(match (protocol, line) {
        (Protocol::Memcached, b"STORED\r\n") | (Protocol::Resp, b"+OK\r\n") => Reply::Stored,
        (Protocol::Resp, b"$-1\r\n") => Reply::Bulk(None),
        (_, b"NOT_STORED\r\n") => Reply::NotStored,
        (_, b"EXISTS\r\n") => Reply::Exists,
        (_, b"NOT_FOUND\r\n") => Reply::NotFound,
        (_, b"DELETED\r\n") => Reply::Deleted,
        (_, OUT_OF_MEMORY) => Reply::NoRoom,
        _ => bail!("it answered {}", quote(line)),
    })
}

/// An item without its value, the length of that, and the length of the line.
fn value_line(head: &[u8]) -> Option<(Item<'_>, usize, usize)> {
    let words = head.strip_prefix(b"VALUE ")?;
    let (key, mut rest) = words.split_at(memchr::memchr2(b' ', b'\n', words)?);
    let (flags, bytes) = (take_number(&mut rest, b' ')?, take_number(&mut rest, b' ')?);
    let cas = if rest.starts_with(b" ") { Some(take_number(&mut rest, b' ')?) } else { None };
    let line_bytes = head.len() - rest.strip_prefix(b"\r\n")?.len();
    (bytes <= VALUE_BYTES_MAX as u64).then_some((
        Item { key, flags, cas, value: &[] },
        bytes as usize,
        line_bytes,
    ))
}

/// The same for the line before a value in Redis's protocol, which names no key.
fn bulk_line(head: &[u8], protocol: Protocol) -> Option<(Item<'_>, usize, usize)> {
    let mut rest = Some(head).filter(|_| protocol == Protocol::Resp)?;
    let bytes = take_number(&mut rest, b'$').filter(|&bytes| bytes <= VALUE_BYTES_MAX as u64)?;
    let line_bytes = head.len() - rest.strip_prefix(b"\r\n")?.len();
    Some((Item { key: &[], flags: 0, cas: None, value: &[] }, bytes as usize, line_bytes))
}

/// Takes `sign` and the digits after it.
fn take_number(rest: &mut &[u8], sign: u8) -> Option<u64> {
    *rest =
        rest.strip_prefix(&[sign]).filter(|word| word.first().is_some_and(u8::is_ascii_digit))?;
    let mut number = 0u64;
    while let [digit @ b'0'..=b'9', after @ ..] = *rest {
        number = number.checked_mul(10)?.checked_add((digit - b'0').into())?;
        *rest = after;
    }
    Some(number)
}

/// The start of some bytes, fit for a message.
pub(super) fn quote(bytes: &[u8]) -> String {
    format!("\"{}\"", bytes[..bytes.len().min(80)].escape_ascii())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(input: &[u8]) -> Result<Option<(Reply<'_>, usize)>> {
        super::parse(input, Protocol::Memcached)
    }

    #[test]
    fn replies_are_the_same_wherever_the_stream_is_split() {
        let stream =
            b"STORED\r\nVALUE a 7 9\r\n\r\nEND\r\nxy\r\nVALUE bc 0 0 51\r\n\r\nEND\r\nEXISTS\r\n";
        let expected = [
            Reply::Stored,
            Reply::Value(Item { key: b"a", flags: 7, cas: None, value: b"\r\nEND\r\nxy" }),
            Reply::Value(Item { key: b"bc", flags: 0, cas: Some(51), value: b"" }),
            Reply::End,
            Reply::Exists,
        ];
        for split in 0..=stream.len() {
            let (mut replies, mut consumed) = (Vec::new(), 0);
            for arrived in [split, stream.len()] {
                while let Some((reply, length)) = parse(&stream[consumed..arrived]).unwrap() {
                    replies.push(reply);
                    consumed += length;
                }
            }
            assert_eq!(replies, expected, "split at {split}");
            assert_eq!(consumed, stream.len());
        }
    }

    #[test]
    fn a_bulk_string_is_a_value_or_a_miss() {
        let parse = |input| super::parse(input, Protocol::Resp).unwrap();
        assert_eq!(parse(b"$2\r\n\r\n\r\n+"), Some((Reply::Bulk(Some(b"\r\n")), 8)));
        assert_eq!(parse(b"$-1\r\n"), Some((Reply::Bulk(None), 5)));
        assert_eq!([&b"$2"[..], b"$2\r", b"$2\r\nab\r"].map(parse), [None, None, None]);
    }

    #[test]
    fn a_full_server_is_told_from_a_failed_one() {
        assert_eq!(parse(OUT_OF_MEMORY).unwrap(), Some((Reply::NoRoom, OUT_OF_MEMORY.len())));
        assert!(parse(b"SERVER_ERROR device failed\r\n").is_err());
    }

    #[test]
    fn nonsense_is_an_error() {
        let cases: [&[u8]; 10] = [
            b"SERVER_ERROR out of memory\r\n",
            b"END\n",
            b"VALUE a 0\r\n",
            b"VALUE a 0 \r\n",
            b"VALUE a 0 -1\r\n",
            b"VALUE a 0 1 2 3\r\n",
            b"VALUE a 0 4000000000\r\n",
            b"VALUE a 0 3\r\nab\r\nEND\r\n",
            b"+OK\r\n",
            &[b'x'; LINE_BYTES_MAX],
        ];
        for case in cases {
            assert!(parse(case).is_err(), "{}", quote(case));
        }
    }
}
