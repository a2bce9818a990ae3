//! The words of a line. Only spaces separate them.

use windrow_engine::KEY_BYTES_MAX;

use crate::protocol::{Fault, Span};

/// memcached reads no more of a line than this many words, unless they are keys.
pub const WORDS_MAX: usize = 23;
const SHORT_BYTES: usize = 6;

/// Takes the first word off `rest`, which is part of `request`.
#[inline]
pub fn next_word(request: &[u8], rest: &mut Span) -> Option<Span> {
    let bytes = rest.of(request);
    let skipped = bytes.iter().position(|&byte| byte != b' ')?;
    let len = word_bytes(&bytes[skipped..]);
    let word = Span { start: rest.start + skipped as u32, len: len as u32 };
    *rest = Span { start: word.start + word.len, len: rest.len - skipped as u32 - word.len };
    Some(word)
}

/// Most words are numbers or short keys, for which a search with vectors is slower to start.
#[inline]
fn word_bytes(bytes: &[u8]) -> usize {
    let (head, tail) = bytes.split_at(bytes.len().min(SHORT_BYTES));
    let in_tail = || head.len() + memchr::memchr(b' ', tail).unwrap_or(tail.len());
    head.iter()
        .position(|&byte| byte == b' ')
        .unwrap_or_else(|| if tail.is_empty() { head.len() } else { in_tail() })
}

pub fn checked_key(key: Span) -> Result<Span, Fault> {
    if key.len as usize <= KEY_BYTES_MAX { Ok(key) } else { Err(Fault::BadFormat) }
}

pub fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(|&byte| byte == b' ').filter(|word| !word.is_empty())
}
