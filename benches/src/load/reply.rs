//! Replies to `set` and to `get` of one key, as a pure function of bytes.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};

/// Bounds what a server can make the client hold.
pub(super) const VALUE_BYTES_MAX: usize = 128 << 20;
const LINE_BYTES_MAX: usize = 1024;
const TRAILER: &[u8] = b"\r\nEND\r\n";
const OUT_OF_MEMORY: &[u8] = b"SERVER_ERROR out of memory storing object\r\n";

/// The error of a run in which the server had no room for a set.
#[derive(Debug)]
pub(crate) struct Full;

impl fmt::Display for Full {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "it answered {}", quote(OUT_OF_MEMORY))
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Reply<'a> {
    Stored,
    Miss,
    Hit { key: &'a [u8], flags: u32, value: &'a [u8] },
}

/// The first reply in `input` and its length, or `None` if it has not all arrived.
pub(super) fn parse(input: &[u8]) -> Result<Option<(Reply<'_>, usize)>> {
    let Some(newline) = memchr::memchr(b'\n', &input[..input.len().min(LINE_BYTES_MAX)]) else {
        ensure!(input.len() < LINE_BYTES_MAX, "it sent a line with no end: {}", quote(input));
        return Ok(None);
    };
    let (line, rest) = input.split_at(newline + 1);
    match line {
        b"STORED\r\n" => return Ok(Some((Reply::Stored, line.len()))),
        b"END\r\n" => return Ok(Some((Reply::Miss, line.len()))),
        OUT_OF_MEMORY => bail!(Full),
        _ => {}
    }
    let (key, flags, bytes) =
        value_line(line).with_context(|| format!("it answered {}", quote(line)))?;
    let Some((value, after)) = rest.split_at_checked(bytes) else { return Ok(None) };
    if after.starts_with(TRAILER) {
        Ok(Some((Reply::Hit { key, flags, value }, line.len() + bytes + TRAILER.len())))
    } else if TRAILER.starts_with(after) {
        Ok(None)
    } else {
        bail!("the value after {} is not followed by END, but by {}", quote(line), quote(after))
    }
}

fn value_line(line: &[u8]) -> Option<(&[u8], u32, usize)> {
    let mut words = line.strip_prefix(b"VALUE ")?.strip_suffix(b"\r\n")?.split(|&b| b == b' ');
    let (key, flags, bytes) = (words.next()?, number(words.next()?)?, number(words.next()?)?);
    let bytes = bytes as usize;
    (words.next().is_none() && bytes <= VALUE_BYTES_MAX).then_some((key, flags, bytes))
}

fn number(word: &[u8]) -> Option<u32> {
    word.first()?;
    word.iter().try_fold(0u32, |number, &digit| {
        number.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?)
    })
}

/// The start of some bytes, fit for a message.
pub(super) fn quote(bytes: &[u8]) -> String {
    format!("\"{}\"", bytes[..bytes.len().min(80)].escape_ascii())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_are_the_same_wherever_the_stream_is_split() {
        let stream =
            b"STORED\r\nVALUE a 7 9\r\n\r\nEND\r\nxy\r\nEND\r\nEND\r\nVALUE bc 0 0\r\n\r\nEND\r\n";
        let expected = [
            Reply::Stored,
            Reply::Hit { key: b"a", flags: 7, value: b"\r\nEND\r\nxy" },
            Reply::Miss,
            Reply::Hit { key: b"bc", flags: 0, value: b"" },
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
    fn a_full_server_is_told_from_a_failed_one() {
        assert!(parse(OUT_OF_MEMORY).context("in a run").unwrap_err().is::<Full>());
        assert!(!parse(b"SERVER_ERROR device failed\r\n").unwrap_err().is::<Full>());
    }

    #[test]
    fn nonsense_is_an_error() {
        let cases: [&[u8]; 10] = [
            b"SERVER_ERROR out of memory\r\n",
            b"END\n",
            b"VALUE a 0\r\n",
            b"VALUE a 0 \r\n",
            b"VALUE a 0 -1\r\n",
            b"VALUE a 0 1 2\r\n",
            b"VALUE a 0 4000000000\r\n",
            b"VALUE a 0 3\r\nab\r\nEND\r\n",
            b"VALUE a 0 1\r\na\r\nVALUE",
            &[b'x'; LINE_BYTES_MAX],
        ];
        for case in cases {
            assert!(parse(case).is_err(), "{}", quote(case));
        }
    }
}
