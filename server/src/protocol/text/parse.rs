//! From bytes to a request: a pure function.

use arrayvec::ArrayVec;
use windrow_engine::KEY_BYTES_MAX;

use super::Dump;
use super::words::{exptime, next_word, unsigned, value_length};
use crate::protocol::{
    Arithmetic, Command, Deletion, Dialect, Exptime, Fault, Parsed, Payload, Request, Retrieval,
    Span, Storage, StoreMode, meta,
};

const BAD_EXPTIME: Fault = Fault::Client("invalid exptime argument");

/// The longest line of a retrieval, which holds 8,000 of the longest keys.
const KEYS_LINE_BYTES_MAX: usize = 2 << 20;
/// The longest line of any other command.
const LINE_BYTES_MAX: usize = 16 << 10;
/// One more than any command but a retrieval takes.
const ARGUMENTS_MAX: usize = 7;

/// Reads the request that starts `input`. `item_bytes_max` is `-I`.
pub fn parse(input: &[u8], item_bytes_max: u64) -> Parsed {
    let end = memchr::memchr(b'\n', input);
    let mut text = &input[..end.unwrap_or(input.len())];
    if text.len() > LINE_BYTES_MAX {
        let start = text[..LINE_BYTES_MAX].trim_ascii_start();
        let names_keys =
            [&b"get "[..], b"gets ", b"gat ", b"gats "].iter().any(|name| start.starts_with(name));
        if !names_keys || text.len() > KEYS_LINE_BYTES_MAX {
            return Parsed::Unrecoverable;
        }
    }
    let Some(end) = end else { return Parsed::Partial { len: input.len() + 1 } };
    text = text.strip_suffix(b"\r").unwrap_or(text);

    let mut rest = Span { start: 0, len: text.len() as u32 };
    let name = next_word(input, &mut rest).map_or(&[][..], |name| name.of(input));
    if let [b'm', letter @ (b'g' | b's' | b'd' | b'a' | b'n' | b'e')] = *name {
        return meta::parse(input, letter, rest, end + 1, item_bytes_max);
    }
    let mut line = Line { input, rest, arguments: ArrayVec::new(), noreply: false, len: end + 1 };
    let command = match name {
        b"get" | b"gets" => line.retrieval(false),
        b"gat" | b"gats" => line.retrieval(true),
        b"set" => line.storage(StoreMode::Set, item_bytes_max),
        b"add" => line.storage(StoreMode::Add, item_bytes_max),
        b"replace" => line.storage(StoreMode::Replace, item_bytes_max),
        b"append" => line.storage(StoreMode::Append, item_bytes_max),
        b"prepend" => line.storage(StoreMode::Prepend, item_bytes_max),
        b"cas" => line.storage(StoreMode::Cas, item_bytes_max),
        b"incr" | b"decr" => line.arithmetic(name == b"incr"),
        b"touch" => line.touch(),
        b"delete" => line.delete(),
        b"flush_all" => line.flush_all(),
        b"verbosity" => line.verbosity(),
        b"stats" => {
            Ok(Dump::of_stats(line.rest.of(input)).map_or(Command::Stats(line.rest), Command::Dump))
        }
        b"lru_crawler" => {
            Dump::of_crawler(line.rest.of(input)).map(Command::Dump).ok_or(Fault::Unknown)
        }
        b"shutdown" => line.shutdown(),
        b"refresh_certs" => Ok(Command::RefreshCerts),
        b"config" => line.config(),
        b"version" => Ok(Command::Version),
        b"quit" => Ok(Command::Quit),
        // A web page must not be able to reach the server through its visitor's browser.
        _ if line.last_word().starts_with(b"HTTP/") => return Parsed::Unrecoverable,
        _ => Err(Fault::Unknown),
    };
    let dialect =
        Dialect::Text { noreply: line.noreply, with_cas: matches!(name, b"gets" | b"gats") };
    Parsed::with_value(
        input,
        Request { command: command.unwrap_or_else(Command::Malformed), dialect },
        line.len,
    )
}

/// A command's line, after its name.
struct Line<'a> {
    input: &'a [u8],
    rest: Span,
    arguments: ArrayVec<Span, ARGUMENTS_MAX>,
    noreply: bool,
    /// The line's length, including its line end.
    len: usize,
}

impl Line<'_> {
    fn retrieval(&mut self, touches: bool) -> Result<Command, Fault> {
        let mut keys = self.rest;
        let first = next_word(self.input, &mut keys).ok_or(Fault::Unknown)?;
        let touch = touches.then(|| exptime(first.of(self.input)).ok_or(BAD_EXPTIME));
        let how = Retrieval { touch: touch.transpose()?, ..Retrieval::default() };
        let keys = if touches { keys } else { self.rest };
        let mut rest = keys;
        while rest.len as usize > KEY_BYTES_MAX {
            let Some(key) = next_word(self.input, &mut rest) else { break };
            checked_key(key)?;
        }
        Ok(Command::GetMany { keys, how })
    }

    fn storage(&mut self, mode: StoreMode, item_bytes_max: u64) -> Result<Command, Fault> {
        let count = 4 + usize::from(mode == StoreMode::Cas);
        self.split(count, count + 1)?;
        let key = checked_key(self.arguments[0])?;
        let flags = unsigned(self.argument(1)).ok_or(Fault::BadFormat)? as u32;
        let exptime = exptime(self.argument(2)).ok_or(Fault::BadFormat)?;
        let bytes = value_length(self.argument(3)).ok_or(Fault::BadFormat)?;
        let cas = if mode == StoreMode::Cas {
            unsigned(self.argument(4)).ok_or(Fault::BadFormat)?
        } else {
            0
        };
        let payload = Payload::new(self.len, bytes, key, flags, item_bytes_max);
        Ok(Command::Store(Storage { cas, ..Storage::new(key, mode, flags, exptime, payload) }))
    }

    fn arithmetic(&mut self, increment: bool) -> Result<Command, Fault> {
        self.split(2, 3)?;
        let key = checked_key(self.arguments[0])?;
        let delta =
            unsigned(self.argument(1)).ok_or(Fault::Client("invalid numeric delta argument"))?;
        Ok(Command::Arithmetic(Arithmetic { key, delta, increment, ..Arithmetic::default() }))
    }

    fn touch(&mut self) -> Result<Command, Fault> {
        self.split(2, 3)?;
        let key = checked_key(self.arguments[0])?;
        let touch = Some(exptime(self.argument(1)).ok_or(BAD_EXPTIME)?);
        Ok(Command::Get {
            key,
            how: Retrieval { touch, without_value: true, ..Retrieval::default() },
        })
    }

    fn config(&mut self) -> Result<Command, Fault> {
        self.split(2, 2)?;
        self.noreply = false;
        match [self.argument(0), self.argument(1)] {
            [b"get", b"cluster"] => Ok(Command::Nodes),
            _ => Err(Fault::Unknown),
        }
    }

    /// `shutdown graceful` means the same as `shutdown`, because every stop is graceful.
    fn shutdown(&mut self) -> Result<Command, Fault> {
        match self.last_word() {
            b"" | b"graceful" => Ok(Command::Shutdown),
            _ => Err(Fault::Client("invalid shutdown mode")),
        }
    }

    /// Old clients send a time to hold the key for, which may only be 0.
    fn delete(&mut self) -> Result<Command, Fault> {
        self.split(1, 3)?;
        self.noreply &= self.arguments.len() > 1;
        match self.arguments.len() - usize::from(self.noreply) {
            1 => {}
            2 if self.argument(1) == b"0" => {}
            _ => {
                return Err(Fault::Client(
                    "bad command line format.  Usage: delete <key> [noreply]",
                ));
            }
        }
        Ok(Command::Delete(Deletion {
            key: checked_key(self.arguments[0])?,
            ..Deletion::default()
        }))
    }

    fn flush_all(&mut self) -> Result<Command, Fault> {
        self.split(0, 2)?;
        let delayed = self.arguments.len() > usize::from(self.noreply);
        let delay =
            if delayed { exptime(self.argument(0)).ok_or(BAD_EXPTIME)? } else { Exptime(0) };
        Ok(Command::FlushAll { delay })
    }

    fn verbosity(&mut self) -> Result<Command, Fault> {
        self.split(1, 2)?;
        Ok(Command::Verbosity(unsigned(self.argument(0)).ok_or(Fault::BadFormat)? as u32))
    }

    /// Reads the arguments, of which the last may be `noreply`.
    fn split(&mut self, least: usize, most: usize) -> Result<(), Fault> {
        let words = std::iter::from_fn(|| next_word(self.input, &mut self.rest));
        self.arguments.extend(words.take(ARGUMENTS_MAX));
        if !(least..=most).contains(&self.arguments.len()) {
            return Err(Fault::Unknown);
        }
        self.noreply = self.arguments.last().is_some_and(|last| last.of(self.input) == b"noreply");
        Ok(())
    }

    fn argument(&self, index: usize) -> &[u8] {
        self.arguments[index].of(self.input)
    }

    fn last_word(&self) -> &[u8] {
        self.rest
            .of(self.input)
            .rsplit(|&byte| byte == b' ')
            .find(|word| !word.is_empty())
            .unwrap_or(&[])
    }
}

fn checked_key(key: Span) -> Result<Span, Fault> {
    if key.len as usize <= KEY_BYTES_MAX { Ok(key) } else { Err(Fault::BadFormat) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ITEM_BYTES_MAX: u64 = 1 << 20;

    #[test]
    fn a_request_is_partial_until_its_last_byte_and_ignores_what_follows() {
        for request in
            ["get a b\r\n", "set k 1 2 3 noreply\r\na\nc\r\n", "cas k 0 0 0 9\n\r\n", "\r\n"]
        {
            let input = format!("{request}get next\r\n").into_bytes();
            let whole = parse(&input, ITEM_BYTES_MAX);
            assert!(matches!(whole, Parsed::Request { len, .. } if len == request.len()));
            for cut in 0..input.len() {
                match parse(&input[..cut], ITEM_BYTES_MAX) {
                    Parsed::Partial { len } => assert!(cut < len && len <= request.len()),
                    parsed => assert!(cut >= request.len() && parsed == whole),
                }
            }
        }
    }

    #[test]
    fn a_line_past_its_limit_is_hopeless_however_it_arrives() {
        for (start, limit) in [("set ", LINE_BYTES_MAX), ("get ", KEYS_LINE_BYTES_MAX)] {
            let mut line = format!("{start}{}", "k ".repeat(limit)).into_bytes();
            assert_eq!(parse(&line[..limit], ITEM_BYTES_MAX), Parsed::Partial { len: limit + 1 });
            assert_eq!(parse(&line[..=limit], ITEM_BYTES_MAX), Parsed::Unrecoverable);
            line.push(b'\n');
            assert_eq!(parse(&line, ITEM_BYTES_MAX), Parsed::Unrecoverable);
        }
    }

    #[test]
    fn any_mix_of_words_parses_within_its_input() {
        let words: [&[u8]; 16] = [
            b"get",
            b"gat",
            b"set",
            b"cas",
            b"delete",
            b"incr",
            b"flush_all",
            b"noreply",
            b" ",
            b" ",
            b" 0 ",
            b" -1 ",
            b" 3 ",
            b"\r\n",
            b"\n",
            b"\xff\0",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200_000 {
            let input = (0..random.usize(..14))
                .map(|_| words[random.usize(..16)])
                .collect::<Vec<_>>()
                .concat();
            match parse(&input, ITEM_BYTES_MAX) {
                Parsed::Request { len, .. } => assert!((1..=input.len()).contains(&len)),
                Parsed::Partial { len } => assert!(len > input.len()),
                Parsed::Unrecoverable => panic!("gave up on {input:?}"),
            }
        }
    }
}
