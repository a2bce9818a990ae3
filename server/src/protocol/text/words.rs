//! Words and numbers, read as memcached reads them.

use crate::protocol::{Exptime, Span};

/// Takes the first word off `rest`, which is part of `request`.
pub fn next_word(request: &[u8], rest: &mut Span) -> Option<Span> {
    let bytes = rest.of(request);
    let skipped = bytes.iter().position(|&byte| byte != b' ')?;
    let len = memchr::memchr(b' ', &bytes[skipped..]).unwrap_or(bytes.len() - skipped);
    let word = Span { start: rest.start + skipped as u32, len: len as u32 };
    *rest = Span { start: word.start + word.len, len: rest.len - skipped as u32 - word.len };
    Some(word)
}

/// C's `strtoull`, with nothing after but white space. As in memcached, a negative number is
/// refused unless it wraps to below 2⁶³.
pub fn unsigned(text: &[u8]) -> Option<u64> {
    match sign_and_digits(text)? {
        (false, number) => Some(number),
        (true, number) => Some(number.wrapping_neg()).filter(|&wrapped| wrapped < 1 << 63),
    }
}

pub fn exptime(text: &[u8]) -> Option<Exptime> {
    signed(text).map(|seconds| Exptime(seconds.into()))
}

/// With its line end, a value's length must fit 31 bits.
pub fn value_length(text: &[u8]) -> Option<u32> {
    signed(text).filter(|bytes| (0..=i32::MAX - 2).contains(bytes)).map(|bytes| bytes as u32)
}

/// C's `strtol`, cut to 32 bits.
fn signed(text: &[u8]) -> Option<i32> {
    let (negative, number) = sign_and_digits(text)?;
    let number = i64::try_from(if negative { -i128::from(number) } else { number.into() }).ok()?;
    Some(number as i32)
}

fn sign_and_digits(text: &[u8]) -> Option<(bool, u64)> {
    let is_space = |byte: &u8| matches!(byte, b' ' | b'\t'..=b'\r');
    let text = &text[text.iter().take_while(|byte| is_space(byte)).count()..];
    let (negative, text) = match text {
        [sign @ (b'-' | b'+'), rest @ ..] => (*sign == b'-', rest),
        _ => (false, text),
    };
    let (digits, rest) =
        text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count());
    if digits.is_empty() || rest.first().is_some_and(|byte| !is_space(byte) && *byte != 0) {
        return None;
    }
    let push = |number: u64, digit: &u8| number.checked_mul(10)?.checked_add((digit - b'0').into());
    Some((negative, digits.iter().try_fold(0, push)?))
}
