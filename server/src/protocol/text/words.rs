//! The words of a line. Only spaces separate them.

use windrow_engine::KEY_BYTES_MAX;

use crate::protocol::{Fault, Span};

/// memcached reads no more of a line than this many words, unless they are keys.
pub const WORDS_MAX: usize = 23;

/// Takes the first word off `rest`, which is part of `request`.
pub fn next_word(request: &[u8], rest: &mut Span) -> Option<Span> {
    let bytes = rest.of(request);
    let skipped = bytes.iter().position(|&byte| byte != b' ')?;
    let len = memchr::memchr(b' ', &bytes[skipped..]).unwrap_or(bytes.len() - skipped);
    let word = Span { start: rest.start + skipped as u32, len: len as u32 };
    *rest = Span { start: word.start + word.len, len: rest.len - skipped as u32 - word.len };
    Some(word)
}

pub fn checked_key(key: Span) -> Result<Span, Fault> {
    if key.len as usize <= KEY_BYTES_MAX { Ok(key) } else { Err(Fault::BadFormat) }
}

pub fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(|&byte| byte == b' ').filter(|word| !word.is_empty())
}
