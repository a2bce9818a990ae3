//! From bytes to a request: a pure function.

use arrayvec::ArrayVec;
use windrow_engine::{INLINE_BYTES_MAX, KEY_BYTES_MAX};

use super::reply::LINE_END;
use super::words::{next_word, signed, unsigned};
use crate::protocol::{
    Command, Exptime, Fault, Parsed, Payload, Request, Retrieval, Span, Storage, StoreMode,
};

/// The longest line of a retrieval, which holds 8,000 of the longest keys.
const KEYS_LINE_BYTES_MAX: usize = 2 << 20;
/// The longest of any other line.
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
            return Parsed::Hopeless;
        }
    }
    let Some(end) = end else { return Parsed::Partial { len: input.len() + 1 } };
    text = text.strip_suffix(b"\r").unwrap_or(text);

    let mut rest = Span { start: 0, len: text.len() as u32 };
    let name = next_word(input, &mut rest).map_or(&[][..], |name| name.of(input));
    let mut line = Line { input, rest, arguments: ArrayVec::new(), noreply: false, len: end + 1 };
    let command = match name {
        b"get" | b"gets" => line.retrieval(name.len() == 4, false),
        b"gat" | b"gats" => line.retrieval(name.len() == 4, true),
        b"set" => line.storage(Some(StoreMode::Set), item_bytes_max),
        b"add" => line.storage(Some(StoreMode::Add), item_bytes_max),
        b"replace" => line.storage(Some(StoreMode::Replace), item_bytes_max),
        b"append" => line.storage(Some(StoreMode::Append), item_bytes_max),
        b"prepend" => line.storage(Some(StoreMode::Prepend), item_bytes_max),
        b"cas" => line.storage(None, item_bytes_max),
        b"incr" | b"decr" => line.arithmetic(name == b"incr"),
        b"touch" => line.touch(),
        b"delete" => line.delete(),
        b"flush_all" => line.flush_all(),
        b"verbosity" => line.verbosity(),
        b"stats" => line.split(0, 0).map(|()| Command::Stats),
        b"version" => Ok(Command::Version),
        b"quit" => Ok(Command::Quit),
        // A web page must not be able to reach the server through its visitor's browser.
        _ if line.last_word().starts_with(b"HTTP/") => return Parsed::Hopeless,
        _ => Err(Fault::Unknown),
    };
    if line.len > input.len() {
        return Parsed::Partial { len: line.len };
    }
    let request =
        Request { command: command.unwrap_or_else(Command::Malformed), noreply: line.noreply };
    Parsed::Request { request, len: line.len }
}

/// A command's line, after its name.
struct Line<'a> {
    input: &'a [u8],
    rest: Span,
    arguments: ArrayVec<Span, ARGUMENTS_MAX>,
    noreply: bool,
    /// Of the whole request.
    len: usize,
}

impl Line<'_> {
    fn retrieval(&mut self, with_cas: bool, touches: bool) -> Result<Command, Fault> {
        let mut keys = self.rest;
        let first = next_word(self.input, &mut keys).ok_or(Fault::Unknown)?;
        let touch =
            touches.then(|| signed(first.of(self.input)).map(Exptime).ok_or(Fault::BadExptime));
        let how = Retrieval { with_cas, touch: touch.transpose()? };
        let keys = if touches { keys } else { self.rest };
        let mut rest = keys;
        while rest.len as usize > KEY_BYTES_MAX {
            let Some(key) = next_word(self.input, &mut rest) else { break };
            checked_key(key)?;
        }
        Ok(Command::GetMany { keys, how })
    }

    /// With no `mode` it is a `cas`.
    fn storage(&mut self, mode: Option<StoreMode>, item_bytes_max: u64) -> Result<Command, Fault> {
        let count = 4 + usize::from(mode.is_none());
        self.split(count, count + 1)?;
        let key = checked_key(self.arguments[0])?;
        let flags = unsigned(self.argument(1)).ok_or(Fault::BadFormat)? as u32;
        let exptime = Exptime(signed(self.argument(2)).ok_or(Fault::BadFormat)?);
        let bytes = signed(self.argument(3)).filter(|bytes| (0..=i32::MAX - 2).contains(bytes));
        let bytes = bytes.ok_or(Fault::BadFormat)? as u32;
        let mode = mode
            .or_else(|| unsigned(self.argument(4)).map(StoreMode::Cas))
            .ok_or(Fault::BadFormat)?;

        let payload = if crate::protocol::item_bytes(key.len as usize, flags, bytes.into())
            > item_bytes_max
        {
            Payload::TooLarge(bytes)
        } else if bytes as usize > INLINE_BYTES_MAX {
            Payload::Streamed(bytes)
        } else {
            let value = Span { start: self.len as u32, len: bytes };
            self.len += bytes as usize + LINE_END.len();
            if self.input.get(..self.len).is_some_and(|request| !request.ends_with(LINE_END)) {
                return Err(Fault::BadChunk);
            }
            Payload::Inline(value)
        };
        Ok(Command::Store(Storage { key, mode, flags, exptime, payload }))
    }

    fn arithmetic(&mut self, increment: bool) -> Result<Command, Fault> {
        self.split(2, 3)?;
        let key = checked_key(self.arguments[0])?;
        Ok(Command::Arithmetic {
            key,
            delta: unsigned(self.argument(1)).ok_or(Fault::BadDelta)?,
            increment,
        })
    }

    fn touch(&mut self) -> Result<Command, Fault> {
        self.split(2, 3)?;
        let key = checked_key(self.arguments[0])?;
        Ok(Command::Touch {
            key,
            exptime: Exptime(signed(self.argument(1)).ok_or(Fault::BadExptime)?),
        })
    }

    /// Old clients send a time to hold the key for, which may only be 0.
    fn delete(&mut self) -> Result<Command, Fault> {
        self.split(1, 3)?;
        self.noreply &= self.arguments.len() > 1;
        match self.arguments.len() - usize::from(self.noreply) {
            1 => {}
            2 if self.argument(1) == b"0" => {}
            _ => return Err(Fault::BadDelete),
        }
        Ok(Command::Delete { key: checked_key(self.arguments[0])? })
    }

    fn flush_all(&mut self) -> Result<Command, Fault> {
        self.split(0, 2)?;
        let delayed = self.arguments.len() > usize::from(self.noreply);
        let delay = if delayed { signed(self.argument(0)).ok_or(Fault::BadExptime)? } else { 0 };
        Ok(Command::FlushAll { delay: Exptime(delay) })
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
            assert_eq!(parse(&line[..=limit], ITEM_BYTES_MAX), Parsed::Hopeless);
            line.push(b'\n');
            assert_eq!(parse(&line, ITEM_BYTES_MAX), Parsed::Hopeless);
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
                Parsed::Hopeless => panic!("gave up on {input:?}"),
            }
        }
    }
}
