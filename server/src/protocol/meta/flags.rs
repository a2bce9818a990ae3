//! The flags of a meta command. Every command accepts every flag, and ignores those that it has no
//! use for.

use super::decode_key;
use crate::protocol::text::numbers::{exptime, unsigned_32, unsigned_64};
use crate::protocol::text::words::next_word;
use crate::protocol::{Exptime, Fault, Span};

/// The longest opaque token, including its flag letter.
const OPAQUE_BYTES_MAX: usize = 32;
const BAD_TOKEN: Fault = Fault::Client("bad token in command line format");

#[derive(Default)]
pub(super) struct Flags {
    /// A bit for each letter.
    seen: u128,
    /// The key's length, if it is in base64.
    pub decoded_bytes: Option<u32>,
    pub touch: Option<Exptime>,
    /// The expiry of an item that the command makes: `N`'s, or that of a `T` after it.
    pub vivify: Option<Exptime>,
    /// The expiry that `N` itself gave, whatever `T` says.
    pub vivify_as_given: Option<Exptime>,
    pub recache: Option<Exptime>,
    pub recache_after_touch: bool,
    pub client_flags: u32,
    pub cas: Option<u64>,
    pub new_cas: Option<u64>,
    pub mode: Option<u8>,
    pub initial: u64,
    pub delta: Option<u64>,
    pub opaque_too_long: bool,
}

impl Flags {
    /// As in memcached, an unknown or repeated flag is the fault at once, and otherwise the last
    /// bad one is.
    pub fn parse(input: &[u8], key: Span, mut rest: Span) -> Result<Self, Fault> {
        let (mut flags, mut fault) = (Self::default(), None);
        while let Some([letter, token @ ..]) =
            next_word(input, &mut rest).map(|word| word.of(input))
        {
            if !b"bNTRFCEMJDOPLkstcfvhluqxI".contains(letter) {
                return Err(Fault::Client("invalid flag"));
            }
            if flags.has(*letter) {
                return Err(Fault::Client("duplicate flag"));
            }
            flags.seen |= 1 << letter;
            match flags.take(*letter, token, key.of(input)) {
                Err(Fault::BadFormat) => fault = fault.or(Some(Fault::BadFormat)),
                taken => fault = taken.err().or(fault),
            }
        }
        fault.map_or(Ok(flags), Err)
    }

    pub fn has(&self, letter: u8) -> bool {
        self.seen & 1 << letter != 0
    }

    fn take(&mut self, letter: u8, token: &[u8], key: &[u8]) -> Result<(), Fault> {
        let time = || exptime(token).ok_or(BAD_TOKEN).map(Some);
        let number = |fault| unsigned_64(token).ok_or(fault);
        match letter {
            b'b' => {
                self.decoded_bytes =
                    Some(decode_key(key).ok_or(Fault::Client("error decoding key"))?.len() as u32)
            }
            b'N' => (self.vivify, self.vivify_as_given) = (time()?, time()?),
            b'T' => (self.touch, self.vivify) = (time()?, self.vivify.and(time()?)),
            b'R' => (self.recache, self.recache_after_touch) = (time()?, self.touch.is_some()),
            b'F' => self.client_flags = unsigned_32(token).ok_or(Fault::BadFormat)?,
            b'C' => self.cas = Some(number(BAD_TOKEN)?),
            b'E' => self.new_cas = Some(number(BAD_TOKEN)?),
            // Only the first letter counts. A bare `M` is no command's mode.
            b'M' => self.mode = Some(token.first().copied().unwrap_or(b' ')),
            b'J' => self.initial = number(Fault::Client("invalid numeric initial value"))?,
            b'D' => self.delta = Some(number(Fault::Client("invalid numeric delta value"))?),
            b'O' => self.opaque_too_long = token.len() >= OPAQUE_BYTES_MAX,
            _ => {}
        }
        Ok(())
    }
}
