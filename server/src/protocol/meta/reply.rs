//! From a reply to a meta command's line: a code, and the metadata that its flags asked for.

use std::io::Write;

use super::encode_key;
use crate::protocol::text::words::next_word;
use crate::protocol::text::{self, LINE_END, push_number};
use crate::protocol::{CLASS, Command, Metadata, Reply, Span, item_bytes};

/// The parts of a request that shape its reply.
pub(in crate::protocol) struct Asked<'a> {
    pub bytes: &'a [u8],
    pub flags: Span,
    pub quiet: bool,
    pub key: &'a [u8],
    pub base64: bool,
}

pub(in crate::protocol) fn write_reply(
    out: &mut Vec<u8>,
    command: &Command,
    asked: &Asked<'_>,
    reply: Reply,
) {
    let mut digits = itoa::Buffer::new();
    let mut number = None;
    // Each reply's code, the metadata that it can give besides the key and the opaque, and whether
    // quiet mode hides it.
    let (code, gives, metadata, routine): (_, &[u8], _, _) = match (reply, command) {
        (Reply::Hit { metadata, .. }, Command::Describe { .. }) => {
            return describe(out, asked, &metadata);
        }
        (Reply::Miss, Command::Describe { .. }) => return out.extend_from_slice(b"EN\r\n"),
        (Reply::Hit { metadata, value_follows }, _) => {
            (if value_follows { "VA" } else { "HD" }, b"stcflh", metadata, false)
        }
        (Reply::Miss, _) => ("EN", b"", Metadata::default(), true),
        (Reply::Stored(metadata), _) => ("HD", b"cs", metadata, true),
        (Reply::Deleted, _) => ("HD", b"", Metadata::default(), true),
        (Reply::Number { number: value, metadata }, _) => {
            number = asked.words().any(|word| word[0] == b'v').then(|| digits.format(value));
            let metadata = Metadata { value_bytes: number.map_or(0, str::len) as u64, ..metadata };
            (if number.is_some() { "VA" } else { "HD" }, b"ct", metadata, true)
        }
        (Reply::NotStored | Reply::Exists | Reply::NotFound, _) => {
            let code = [(Reply::NotStored, "NS"), (Reply::Exists, "EX")]
                .into_iter()
                .find(|(one, _)| *one == reply);
            let code = code.map_or("NF", |(_, code)| code);
            match command {
                Command::Store(storage) => (
                    code,
                    b"cs",
                    Metadata { value_bytes: storage.payload.size_bytes(), ..Metadata::default() },
                    false,
                ),
                _ => (code, b"", Metadata::default(), false),
            }
        }
        _ => return text::write_reply(out, command, asked.key, false, reply),
    };
    if routine && asked.quiet {
        return;
    }
    out.extend_from_slice(code.as_bytes());
    if code == "VA" {
        out.push(b' ');
        push_number(out, metadata.value_bytes);
    }
    write_facts(out, asked, gives, &metadata);
    out.extend_from_slice(LINE_END);
    if let Some(number) = number {
        out.extend_from_slice(number.as_bytes());
        out.extend_from_slice(LINE_END);
    }
}

fn write_facts(out: &mut Vec<u8>, asked: &Asked<'_>, gives: &[u8], metadata: &Metadata) {
    // Flags act in their order, so a `t` before a new expiry gives the old one.
    let mut seconds_left = metadata.seconds_left_before;
    for word in asked.words() {
        let letter = word[0];
        if letter == b'T' || (letter == b'N' && metadata.created) {
            seconds_left = metadata.seconds_left;
        }
        if !gives.contains(&letter) && !matches!(letter, b'O' | b'k') {
            continue;
        }
        out.extend_from_slice(&[b' ', letter]);
        match (letter, seconds_left) {
            (b'O', _) => out.extend_from_slice(&word[1..]),
            (b'k', _) => {
                asked.write_key(out);
                out.extend_from_slice(if asked.base64 { b" b" } else { b"" });
            }
            (b't', None) => out.extend_from_slice(b"-1"),
            (b't', Some(seconds)) => push_number(out, seconds.into()),
            (b's', _) => push_number(out, metadata.value_bytes),
            (b'c', _) => push_number(out, metadata.cas),
            (b'f', _) => push_number(out, metadata.flags.into()),
            (b'l', _) => push_number(out, metadata.age_seconds.into()),
            _ => push_number(out, metadata.was_read.into()),
        }
    }
    for (applies, mark) in
        [(metadata.lease.taken, b" Z"), (metadata.lease.stale, b" X"), (metadata.lease.won, b" W")]
    {
        out.extend_from_slice(if applies { mark } else { b"" });
    }
}

fn describe(out: &mut Vec<u8>, asked: &Asked<'_>, metadata: &Metadata) {
    out.extend_from_slice(b"ME ");
    asked.write_key(out);
    write!(
        out,
        " exp={} la={} cas={} fetch={} cls={CLASS} size={}\r\n",
        metadata.seconds_left.map_or(-1, i64::from),
        metadata.age_seconds,
        metadata.cas,
        if metadata.was_read { "yes" } else { "no" },
        item_bytes(asked.key.len(), metadata.flags, metadata.value_bytes)
    )
    .expect("a vector takes every write");
}

impl Asked<'_> {
    fn words(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = self.flags;
        std::iter::from_fn(move || next_word(self.bytes, &mut rest).map(|word| word.of(self.bytes)))
    }

    fn write_key(&self, out: &mut Vec<u8>) {
        match self.base64 {
            true => out.extend_from_slice(encode_key(self.key).as_bytes()),
            false => out.extend_from_slice(self.key),
        }
    }
}
