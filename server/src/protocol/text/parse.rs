//! From bytes to a request: a pure function.

use arrayvec::ArrayVec;
use windrow_engine::KEY_BYTES_MAX;

use super::numbers::{
    exptime, lenient_exptime, lenient_unsigned, unsigned_32, unsigned_64, value_length,
};
use super::words::{WORDS_MAX, checked_key, next_word};
use super::{Dump, Topics, refusal};
use crate::protocol::{
    Arithmetic, Command, Deletion, Dialect, Exptime, Fault, Parsed, Payload, Request, Retrieval,
    Span, Storage, StoreMode, meta,
};

/// What the nodes of a fleet send each other.
pub const PEER_COMMAND: &str = "windrow_peer";
/// The longest line of a retrieval, which holds 8,000 of the longest keys.
const KEYS_LINE_BYTES_MAX: usize = 2 << 20;
/// The longest line of any other command.
const LINE_BYTES_MAX: usize = 16 << 10;
/// The shortest line, with its line end.
const LINE_BYTES_MIN: usize = "mn\r\n".len();

/// The key and the length of a `get` of one key that starts `input`, if it is spelled in the usual
/// way. This is a short cut for the commonest request, which [`parse`] reads alike.
#[inline]
pub fn parse_lone_get(input: &[u8]) -> Option<(Span, usize)> {
    let rest = input.strip_prefix(b"get ")?;
    let end = memchr::memchr2(b' ', b'\n', rest)?;
    let len = end.checked_sub(1).filter(|len| (1..=KEY_BYTES_MAX).contains(len))?;
    let key = Span { start: "get ".len() as u32, len: len as u32 };
    (rest[len..=end] == *b"\r\n").then_some((key, "get \r\n".len() + len))
}

/// Reads the request that starts `input`. `item_bytes_max` is `-I`.
pub fn parse(input: &[u8], item_bytes_max: u64) -> Parsed {
    let end = memchr::memchr(b'\n', input);
    let mut text = &input[..end.unwrap_or(input.len())];
    if text.len() > LINE_BYTES_MAX {
        let names_keys =
            [&b"get "[..], b"gets ", b"gat ", b"gats "].iter().any(|name| text.starts_with(name));
        if !names_keys || text.len() > KEYS_LINE_BYTES_MAX {
            return Parsed::Unrecoverable;
        }
    }
    let Some(end) = end else { return Parsed::Partial { len: input.len() + 1 } };
    text = text.strip_suffix(b"\r").unwrap_or(text);

    let len = end + 1;
    let name = &text[..text.iter().position(|&byte| byte == b' ').unwrap_or(text.len())];
    let rest = Span { start: name.len() as u32, len: (text.len() - name.len()) as u32 };
    let (command, dialect) = match *name {
        _ if len < LINE_BYTES_MIN => (Err(Fault::BadFormat), Dialect::PLAIN),
        [b'm', letter @ (b'g' | b's' | b'd' | b'a' | b'n' | b'e')] => {
            meta::parse(input, letter, rest, len, item_bytes_max)
        }
        _ => {
            let mut line = Line { input, rest, words: ArrayVec::new(), noreply: false, len };
            let command = line.command(name, item_bytes_max);
            // A web page must not be able to reach the server through its visitor's browser.
            if matches!(command, Err(Fault::Unknown)) && line.is_http() {
                return Parsed::Unrecoverable;
            }
            let with_cas = matches!(name, b"gets" | b"gats");
            (command, Dialect::Text { noreply: line.noreply, with_cas })
        }
    };
    let (command, skip) = match command {
        Ok(command) => return Parsed::with_value(input, Request { command, dialect }, len),
        Err(fault) => match refusal::trailing_bytes(text) {
            Some(skip) => (Command::Malformed(fault), skip),
            None => (Command::Unframed(fault), 0),
        },
    };
    Parsed::Request { request: Request { command, dialect }, len, skip }
}

/// The line of a classic command. As in memcached, words that the command has no use for are
/// ignored.
struct Line<'a> {
    input: &'a [u8],
    /// What follows the command's name.
    rest: Span,
    /// The name and the arguments, once the line has been split.
    words: ArrayVec<Span, WORDS_MAX>,
    noreply: bool,
    /// The line's length, including its line end.
    len: usize,
}

impl Line<'_> {
    fn command(&mut self, name: &[u8], item_bytes_max: u64) -> Result<Command, Fault> {
        match name {
            b"get" | b"gets" => self.retrieval(false),
            b"gat" | b"gats" => self.retrieval(true),
            b"set" => self.storage(StoreMode::Set, item_bytes_max),
            b"add" => self.storage(StoreMode::Add, item_bytes_max),
            b"replace" => self.storage(StoreMode::Replace, item_bytes_max),
            b"append" => self.storage(StoreMode::Append, item_bytes_max),
            b"prepend" => self.storage(StoreMode::Prepend, item_bytes_max),
            b"cas" => self.storage(StoreMode::Cas, item_bytes_max),
            b"incr" | b"decr" => self.arithmetic(name == b"incr"),
            b"touch" => self.touch(),
            b"delete" => self.delete(),
            b"stats" => Ok(Dump::of_stats(self.rest.of(self.input))
                .map_or(Command::Stats(self.rest), Command::Dump)),
            b"watch" => {
                Topics::parse(self.rest.of(self.input)).map(Command::Watch).ok_or(Fault::Unknown)
            }
            b"version" => Ok(Command::Version),
            b"quit" => Ok(Command::Quit),
            _ => self.administration(),
        }
    }

    fn retrieval(&self, touches: bool) -> Result<Command, Fault> {
        let mut keys = self.rest;
        let time = if touches { next_word(self.input, &mut keys) } else { None };
        if keys.of(self.input).iter().all(|&byte| byte == b' ') {
            return Err(Fault::BadFormat);
        }
        let touch = time.map(|time| exptime(time.of(self.input)).ok_or(Fault::BadExptime));
        let how = Retrieval { touch: touch.transpose()?, ..Retrieval::default() };
        let mut rest = keys;
        while rest.len as usize > KEY_BYTES_MAX {
            let Some(key) = next_word(self.input, &mut rest) else { break };
            checked_key(key)?;
        }
        Ok(Command::GetMany { keys, how })
    }

    fn storage(&mut self, mode: StoreMode, item_bytes_max: u64) -> Result<Command, Fault> {
        self.split(5)?;
        let Some(bytes) = value_length(self.word(4)) else {
            self.noreply = false;
            return Err(Fault::BadFormat);
        };
        let key = checked_key(self.words[1])?;
        let flags = lenient_unsigned(self.word(2)).ok_or(Fault::BadFormat)? as u32;
        let exptime = lenient_exptime(self.word(3)).ok_or(Fault::BadFormat)?;
        let cas = match mode {
            StoreMode::Cas => unsigned_64(self.word(5)).ok_or(Fault::BadFormat)?,
            _ => 0,
        };
        let payload = Payload::new(self.len, bytes, key, flags, item_bytes_max);
        Ok(Command::Store(Storage { cas, ..Storage::new(key, mode, flags, exptime, payload) }))
    }

    fn arithmetic(&mut self, increment: bool) -> Result<Command, Fault> {
        self.split(3)?;
        let key = checked_key(self.words[1])?;
        let delta =
            unsigned_64(self.word(2)).ok_or(Fault::Client("invalid numeric delta argument"))?;
        Ok(Command::Arithmetic(Arithmetic { key, delta, increment, ..Arithmetic::default() }))
    }

    fn touch(&mut self) -> Result<Command, Fault> {
        self.split(3)?;
        let key = checked_key(self.words[1])?;
        let touch = Some(exptime(self.word(2)).ok_or(Fault::BadExptime)?);
        Ok(Command::Get {
            key,
            how: Retrieval { touch, without_value: true, ..Retrieval::default() },
        })
    }

    /// Old clients send a time after the key, which is ignored.
    fn delete(&mut self) -> Result<Command, Fault> {
        self.split(2)?;
        // memcached takes any number of words, but `memccapable` wants an error for five arguments.
        if self.words.len() > 5 && !self.noreply {
            return Err(Fault::Unknown);
        }
        Ok(Command::Delete(Deletion { key: checked_key(self.words[1])?, ..Deletion::default() }))
    }

    /// Only these commands may be indented. `noreply` silences them, and an unknown command too.
    fn administration(&mut self) -> Result<Command, Fault> {
        self.split(0)?;
        let arguments = self.words.len().saturating_sub(1);
        Ok(match (self.word(0), arguments) {
            (b"flush_all", _) => {
                let is_delayed = arguments > usize::from(self.noreply);
                Command::FlushAll {
                    delay: if is_delayed { exptime(self.word(1)) } else { Some(Exptime(0)) },
                }
            }
            (b"verbosity", _) => {
                Command::Verbosity(unsigned_32(self.word(1)).ok_or(Fault::BadFormat)?)
            }
            (b"cache_memlimit", _) => {
                Command::MemoryLimit(unsigned_32(self.word(1)).ok_or(Fault::Unknown)?)
            }
            (b"lru_crawler", 2) if !self.noreply => {
                Command::Dump(Dump::of_crawler(self.word(1), self.word(2)).ok_or(Fault::Unknown)?)
            }
            // Both modes do the same, because every stop is graceful.
            (b"shutdown", _) => Command::Shutdown {
                has_valid_mode: matches!((arguments, self.word(1)), (0, _) | (1, b"graceful")),
            },
            (b"refresh_certs", _) => Command::RefreshCerts,
            (b"config", 2) if self.word(1) == b"get" && self.word(2) == b"cluster" => {
                Command::Nodes
            }
            (name, 1) if name == PEER_COMMAND.as_bytes() => Command::Peer(self.words[1]),
            _ => return Err(Fault::Unknown),
        })
    }

    /// Reads the words, of which there must be `least`. The last may be `noreply`.
    fn split(&mut self, least: usize) -> Result<(), Fault> {
        let mut line = Span { start: 0, len: self.rest.start + self.rest.len };
        self.words.extend(std::iter::from_fn(|| next_word(self.input, &mut line)).take(WORDS_MAX));
        if self.words.len() < least {
            return Err(Fault::BadFormat);
        }
        self.noreply = self.words.last().is_some_and(|last| last.of(self.input) == b"noreply");
        Ok(())
    }

    /// A word that the line lacks is empty.
    fn word(&self, index: usize) -> &[u8] {
        self.words.get(index).map_or(&[], |word| word.of(self.input))
    }

    fn is_http(&self) -> bool {
        matches!(self.words[..], [_, .., last] if last.of(self.input).starts_with(b"HTTP/"))
    }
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

    #[test]
    fn the_short_cut_for_a_get_agrees_with_the_parser() {
        let (mut random, mut taken) = (fastrand::Rng::with_seed(1), 0);
        let pieces: [&[u8]; 8] = [b"k", &[b'k'; 249], b" ", b"\r", b"\n", b"\r\n", b"\r\n", b"\0"];
        for _ in 0..20_000 {
            let mut input = b"get ".to_vec();
            (0..random.usize(..6)).for_each(|_| input.extend(pieces[random.usize(..pieces.len())]));
            let Some((keys, len)) = parse_lone_get(&input) else { continue };
            let keys = Span { start: keys.start - 1, len: keys.len + 1 };
            let command = Command::GetMany { keys, how: Retrieval::default() };
            let request = Request { command, dialect: Dialect::PLAIN };
            assert_eq!(parse(&input, 1 << 20), Parsed::Request { request, len, skip: 0 });
            assert!(!keys.of(&input)[1..].contains(&b' '));
            taken += 1;
        }
        assert!(taken > 1000);
    }
}
