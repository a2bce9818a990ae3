//! Numbers, read as memcached reads them.
//!
//! Most must be plain digits, and in range. The flags and the expiry of a classic storage command,
//! and a stored number, follow the lenient rules of C's `strtol` instead.

use crate::protocol::Exptime;

/// The longest number of each width, counting its sign and its leading zeros.
const BYTES_MAX_32: usize = 11;
const BYTES_MAX_64: usize = 22;

pub fn unsigned_64(word: &[u8]) -> Option<u64> {
    digits(within(word, BYTES_MAX_64)?)
}

pub fn unsigned_32(word: &[u8]) -> Option<u32> {
    digits(within(word, BYTES_MAX_32)?)?.try_into().ok()
}

pub fn exptime(word: &[u8]) -> Option<Exptime> {
    signed_32(word).map(|seconds| Exptime(seconds.into()))
}

/// With its line end, a value's length must fit 31 bits.
pub fn value_length(word: &[u8]) -> Option<u32> {
    signed_32(word).filter(|bytes| (0..=i32::MAX - 2).contains(bytes)).map(|bytes| bytes as u32)
}

/// A negative number is refused unless it wraps to below 2⁶³.
pub fn lenient_unsigned(text: &[u8]) -> Option<u64> {
    match sign_and_magnitude(text)? {
        (false, number) => Some(number),
        (true, number) => Some(number.wrapping_neg()).filter(|&wrapped| wrapped < 1 << 63),
    }
}

/// Any number of 64 bits is taken, and cut to 32.
pub fn lenient_exptime(text: &[u8]) -> Option<Exptime> {
    let (negative, number) = sign_and_magnitude(text)?;
    let number = i64::try_from(if negative { -i128::from(number) } else { number.into() }).ok()?;
    Some(Exptime((number as i32).into()))
}

fn signed_32(word: &[u8]) -> Option<i32> {
    let number = match within(word, BYTES_MAX_32)? {
        [b'-', magnitude @ ..] => -(digits(magnitude)? as i64),
        magnitude => digits(magnitude)? as i64,
    };
    number.try_into().ok()
}

fn within(word: &[u8], bytes_max: usize) -> Option<&[u8]> {
    (1..=bytes_max).contains(&word.len()).then_some(word)
}

fn digits(text: &[u8]) -> Option<u64> {
    text.iter().try_fold(0, |number: u64, &byte| {
        number.checked_mul(10)?.checked_add(char::from(byte).to_digit(10)?.into())
    })
}

/// White space may come before the number, and anything may come after white space that follows it.
fn sign_and_magnitude(text: &[u8]) -> Option<(bool, u64)> {
    let is_space = |byte: &u8| matches!(byte, b' ' | b'\t'..=b'\r');
    let text = &text[text.iter().take_while(|byte| is_space(byte)).count()..];
    let (negative, text) = match text {
        [sign @ (b'-' | b'+'), rest @ ..] => (*sign == b'-', rest),
        _ => (false, text),
    };
    let (magnitude, rest) =
        text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count());
    if magnitude.is_empty() || rest.first().is_some_and(|byte| !is_space(byte) && *byte != 0) {
        return None;
    }
    Some((negative, digits(magnitude)?))
}
