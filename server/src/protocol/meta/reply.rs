//! From a reply to a meta command's line: a code, and the facts that its flags asked for.

use std::io::Write;

use super::encode_key;
use crate::protocol::text::words::next_word;
use crate::protocol::text::{self, LINE_END, push_number};
use crate::protocol::{CLASS, Command, Facts, Reply, Span, item_bytes};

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
    // Each reply's code, the facts that it can give besides the key and the opaque, and whether
    // quiet mode hides it.
    let (code, gives, facts, routine): (_, &[u8], _, _) = match (reply, command) {
        (Reply::Hit { facts, .. }, Command::Describe { .. }) => {
            return describe(out, asked, &facts);
        }
        (Reply::Miss, Command::Describe { .. }) => return out.extend_from_slice(b"EN\r\n"),
        (Reply::Hit { facts, value_follows }, _) => {
            (if value_follows { "VA" } else { "HD" }, b"stcflh", facts, false)
        }
        (Reply::Miss, _) => ("EN", b"", Facts::default(), true),
        (Reply::Stored(facts), _) => ("HD", b"cs", facts, true),
        (Reply::Deleted, _) => ("HD", b"", Facts::default(), true),
        (Reply::Number { number: value, facts }, _) => {
            number = asked.words().any(|word| word[0] == b'v').then(|| digits.format(value));
            let facts = Facts { value_bytes: number.map_or(0, str::len) as u64, ..facts };
            (if number.is_some() { "VA" } else { "HD" }, b"ct", facts, true)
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
                    Facts { value_bytes: storage.payload.size_bytes(), ..Facts::default() },
                    false,
                ),
                _ => (code, b"", Facts::default(), false),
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
        push_number(out, facts.value_bytes);
    }
    write_facts(out, asked, gives, &facts);
    out.extend_from_slice(LINE_END);
    if let Some(number) = number {
        out.extend_from_slice(number.as_bytes());
        out.extend_from_slice(LINE_END);
    }
}

fn write_facts(out: &mut Vec<u8>, asked: &Asked<'_>, gives: &[u8], facts: &Facts) {
    // Flags act in their order, so a `t` before a new expiry gives the old one.
    let mut seconds_left = facts.seconds_left_before;
    for word in asked.words() {
        let letter = word[0];
        if letter == b'T' || (letter == b'N' && facts.created) {
            seconds_left = facts.seconds_left;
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
            (b's', _) => push_number(out, facts.value_bytes),
            (b'c', _) => push_number(out, facts.cas),
            (b'f', _) => push_number(out, facts.flags.into()),
            (b'l', _) => push_number(out, facts.age_seconds.into()),
            _ => push_number(out, facts.was_read.into()),
        }
    }
    for (applies, mark) in
        [(facts.lease.taken, b" Z"), (facts.lease.stale, b" X"), (facts.lease.won, b" W")]
    {
        out.extend_from_slice(if applies { mark } else { b"" });
    }
}

fn describe(out: &mut Vec<u8>, asked: &Asked<'_>, facts: &Facts) {
    out.extend_from_slice(b"ME ");
    asked.write_key(out);
    write!(
        out,
        " exp={} la={} cas={} fetch={} cls={CLASS} size={}\r\n",
        facts.seconds_left.map_or(-1, i64::from),
        facts.age_seconds,
        facts.cas,
        if facts.was_read { "yes" } else { "no" },
        item_bytes(asked.key.len(), facts.flags, facts.value_bytes)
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
