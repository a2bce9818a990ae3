//! From a meta command's line to a request: a pure function.

use super::decode_key;
use super::flags::Flags;
use crate::protocol::text::numbers::value_length;
use crate::protocol::text::words::{WORDS_MAX, checked_key, next_word, words};
use crate::protocol::{
    Arithmetic, Command, Deletion, Dialect, Fault, Payload, Retrieval, Span, Storage, StoreMode,
};

/// The words of a valid line, with the command and the key.
const VALID_WORDS_MAX: usize = 20;

/// Reads `m` and `letter`, whose line is `len` long and has the words `rest` after them.
pub(in crate::protocol) fn parse(
    input: &[u8],
    letter: u8,
    rest: Span,
    len: usize,
    item_bytes_max: u64,
) -> (Result<Command, Fault>, Dialect) {
    let mut line = Line { input, rest, word_count: 1, quiet: false, encoded_key: None };
    let command = match letter {
        b'n' => Ok(Command::Noop),
        b'e' => line.describe(),
        b'g' => line.get(),
        b's' => line.set(len, item_bytes_max),
        b'd' => line.delete(),
        _ => line.arithmetic(),
    };
    (command, Dialect::Meta { flags: line.rest, quiet: line.quiet, encoded_key: line.encoded_key })
}

struct Line<'a> {
    input: &'a [u8],
    /// The flags, once the words before them have been read.
    rest: Span,
    /// The words that have been read or scanned.
    word_count: usize,
    quiet: bool,
    encoded_key: Option<Span>,
}

impl Line<'_> {
    fn describe(&mut self) -> Result<Command, Fault> {
        let mut key = self.argument()?;
        self.scan_flags()?;
        checked_key(key)?;
        if words(self.rest.of(self.input)).next() == Some(b"b") {
            self.encoded_key = Some(key);
            key.len = decode_key(key.of(self.input)).ok_or(Fault::BadFormat)?.len() as u32;
        }
        Ok(Command::Describe { key })
    }

    fn get(&mut self) -> Result<Command, Fault> {
        let key = self.argument()?;
        self.scan_flags()?;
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
        let key = self.argument()?;
        let bytes = value_length(self.argument()?.of(self.input)).ok_or(Fault::BadFormat)?;
        self.scan_flags()?;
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
        let vivify = flags
            .vivify_as_given
            .filter(|_| matches!(mode, StoreMode::Append | StoreMode::Prepend));
        let exptime = vivify.or(flags.touch).unwrap_or_default();
        let payload = Payload::new(len, bytes, key, flags.client_flags, item_bytes_max);
        // A value that is too large must still remove the old one.
        if !matches!(payload, Payload::TooLarge(_)) {
            check_opaque(&flags)?;
        }
        Ok(Command::Store(Storage {
            cas: flags.cas.unwrap_or(0),
            // Only this command takes `E0` to mean no `E`.
            new_cas: flags.new_cas.filter(|&cas| cas != 0),
            accepts_stale: flags.has(b'I'),
            vivify: vivify.is_some(),
            drops_old: true,
            ..Storage::new(key, mode, flags.client_flags, exptime, payload)
        }))
    }

    fn delete(&mut self) -> Result<Command, Fault> {
        let key = self.argument()?;
        self.scan_flags()?;
        let (key, flags) = self.flags(key)?;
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
        let key = self.argument()?;
        self.scan_flags()?;
        let (key, flags) =
            self.flags(key).map_err(|_| Fault::Client("invalid or duplicate flag"))?;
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

    /// Takes a word that comes before the flags.
    fn argument(&mut self) -> Result<Span, Fault> {
        self.word_count += 1;
        next_word(self.input, &mut self.rest).ok_or(Fault::BadFormat)
    }

    /// Counts the flags. One that starts with a byte that is nothing like a flag spoils the line
    /// before any other fault can.
    fn scan_flags(&mut self) -> Result<(), Fault> {
        for word in words(self.rest.of(self.input)).take(WORDS_MAX - self.word_count) {
            if !matches!(word[0], b'0'..=b'9' | b'A'..=b'z') {
                return Err(Fault::BadFormat);
            }
            self.word_count += 1;
        }
        Ok(())
    }

    /// The flags, and where the key will be once it is decoded.
    fn flags(&mut self, key: Span) -> Result<(Span, Flags), Fault> {
        checked_key(key)?;
        if self.word_count > VALID_WORDS_MAX {
            return Err(Fault::Client("options flags are too long"));
        }
        let flags = Flags::parse(self.input, key, self.rest)?;
        (self.quiet, self.encoded_key) = (flags.has(b'q'), flags.decoded_bytes.map(|_| key));
        Ok((Span { len: flags.decoded_bytes.unwrap_or(key.len), ..key }, flags))
    }
}

fn check_opaque(flags: &Flags) -> Result<(), Fault> {
    if flags.opaque_too_long { Err(Fault::Client("opaque token too long")) } else { Ok(()) }
}
