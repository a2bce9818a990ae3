//! From a meta command's line to a request: a pure function.

use windrow_engine::KEY_BYTES_MAX;

use super::decode_key;
use super::flags::Flags;
use crate::protocol::text::LINE_END;
use crate::protocol::text::words::{next_word, value_length};
use crate::protocol::{
    Arithmetic, Command, Deletion, Dialect, Fault, Parsed, Payload, Request, Retrieval, Span,
    Storage, StoreMode,
};

/// The words of a line, with the command and the key.
const WORDS_MAX: usize = 19;

/// Reads `m` and `letter`, whose line is `len` long and has the words `rest` after them.
pub(in crate::protocol) fn parse(
    input: &[u8],
    letter: u8,
    rest: Span,
    len: usize,
    item_bytes_max: u64,
) -> Parsed {
    let mut line = Line { input, rest, skip: 0, quiet: false, encoded_key: None };
    let command = match letter {
        b'n' => Ok(Command::Noop),
        b'e' => line.describe(),
        b'g' => line.get(),
        b's' => line.set(len, item_bytes_max),
        b'd' => line.delete(),
        _ => line.arithmetic(),
    };
    let dialect =
        Dialect::Meta { flags: line.rest, quiet: line.quiet, encoded_key: line.encoded_key };
    match command {
        Ok(command) => Parsed::with_value(input, Request { command, dialect }, len),
        Err(fault) => {
            let request = Request { command: Command::Malformed(fault), dialect };
            Parsed::Request { request, len, skip: line.skip }
        }
    }
}

struct Line<'a> {
    input: &'a [u8],
    /// The flags, once the words before them have been read.
    rest: Span,
    /// What must be passed over if the line is malformed.
    skip: usize,
    quiet: bool,
    encoded_key: Option<Span>,
}

impl Line<'_> {
    fn describe(&mut self) -> Result<Command, Fault> {
        let mut key =
            self.word().filter(|key| key.len as usize <= KEY_BYTES_MAX).ok_or(Fault::BadFormat)?;
        if self.word().is_some_and(|flag| flag.of(self.input) == b"b") {
            self.encoded_key = Some(key);
            key.len = decode_key(key.of(self.input)).ok_or(Fault::BadFormat)?.len() as u32;
        }
        Ok(Command::Describe { key })
    }

    fn get(&mut self) -> Result<Command, Fault> {
        let key = self.key("options flags are too long")?;
        let (key, flags) = self.flags(key)?;
        check_opaque(&flags)?;
        let how = Retrieval {
            without_value: !flags.has(b'v'),
            unless_cas: flags.cas,
            uncounted: flags.has(b'u'),
            touch: flags.touch,
            sees_lease: true,
            leases: true,
            vivify: flags.vivify,
            new_cas: flags.new_cas,
            recache: flags.recache,
            recache_after_touch: flags.recache_after_touch,
        };
        Ok(Command::Get { key, how })
    }

    fn set(&mut self, len: usize, item_bytes_max: u64) -> Result<Command, Fault> {
        let key = self.key("options flags too long")?;
        let bytes = self
            .word()
            .and_then(|word| value_length(word.of(self.input)))
            .ok_or(Fault::BadFormat)?;
        self.skip = bytes as usize + LINE_END.len();
        let (key, flags) = self.flags(key)?;
        let mode = match (flags.mode.unwrap_or(b'S'), flags.cas) {
            (b'S' | b'R', Some(_)) => StoreMode::Cas,
            (b'S', None) => StoreMode::Set,
            (b'R', None) => StoreMode::Replace,
            (b'E', _) => StoreMode::Add,
            (b'A', _) => StoreMode::Append,
            (b'P', _) => StoreMode::Prepend,
            _ => return Err(Fault::Client("invalid mode for ms M token")),
        };
        check_opaque(&flags)?;
        let vivify = flags
            .vivify_as_given
            .filter(|_| matches!(mode, StoreMode::Append | StoreMode::Prepend));
        let exptime = vivify.or(flags.touch).unwrap_or_default();
        let payload = Payload::new(len, bytes, key, flags.client_flags, item_bytes_max);
        Ok(Command::Store(Storage {
            cas: flags.cas.unwrap_or(0),
            new_cas: flags.new_cas,
            accepts_stale: flags.has(b'I'),
            vivify: vivify.is_some(),
            drops_old: true,
            ..Storage::new(key, mode, flags.client_flags, exptime, payload)
        }))
    }

    fn delete(&mut self) -> Result<Command, Fault> {
        let (key, flags) = self.key_and_flags()?;
        check_opaque(&flags)?;
        let Flags { cas, touch, new_cas, .. } = flags;
        let empties = flags.has(b'x').then_some(flags.client_flags);
        Ok(Command::Delete(Deletion {
            key,
            cas,
            marks_stale: flags.has(b'I'),
            empties,
            touch,
            new_cas,
        }))
    }

    fn arithmetic(&mut self) -> Result<Command, Fault> {
        let (key, flags) = self.key_and_flags()?;
        let increment = match flags.mode {
            None | Some(b'I' | b'+') => true,
            Some(b'D' | b'-') => false,
            Some(_) => return Err(Fault::Client("invalid mode for ma M token")),
        };
        check_opaque(&flags)?;
        Ok(Command::Arithmetic(Arithmetic {
            key,
            delta: flags.delta.unwrap_or(1),
            increment,
            cas: flags.cas.unwrap_or(0),
            new_cas: flags.new_cas,
            touch: flags.touch,
            vivify: flags.vivify.map(|exptime| (flags.initial, exptime)),
        }))
    }

    /// For the commands that do not say which flag is wrong.
    fn key_and_flags(&mut self) -> Result<(Span, Flags), Fault> {
        let key = self.key("options flags too long")?;
        self.flags(key).map_err(|_| Fault::Client("invalid or duplicate flag"))
    }

    /// `too_long` is the fault of a line with too many words.
    fn key(&mut self, too_long: &'static str) -> Result<Span, Fault> {
        let key = self.word().ok_or(Fault::Unknown)?;
        if key.len as usize > KEY_BYTES_MAX {
            return Err(Fault::BadFormat);
        }
        let mut rest = self.rest;
        let others = std::iter::from_fn(|| next_word(self.input, &mut rest));
        if 2 + others.take(WORDS_MAX).count() > WORDS_MAX {
            Err(Fault::Client(too_long))
        } else {
            Ok(key)
        }
    }

    /// The flags, and where the key will be once it is decoded.
    fn flags(&mut self, key: Span) -> Result<(Span, Flags), Fault> {
        let flags = Flags::parse(self.input, key, self.rest)?;
        (self.quiet, self.encoded_key) = (flags.has(b'q'), flags.decoded_bytes.map(|_| key));
        Ok((Span { len: flags.decoded_bytes.unwrap_or(key.len), ..key }, flags))
    }

    fn word(&mut self) -> Option<Span> {
        next_word(self.input, &mut self.rest)
    }
}

fn check_opaque(flags: &Flags) -> Result<(), Fault> {
    if flags.opaque_too_long { Err(Fault::Client("opaque token too long")) } else { Ok(()) }
}
