//! An item that is being transferred, and how its key and numbers are written in requests.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use windrow_engine::KEY_BYTES_MAX;

/// The numbers that a server takes for Unix times. It reads smaller ones as seconds from now, or as
/// never, and larger ones overflow.
pub const UNIX_TIMES: std::ops::RangeInclusive<i64> = 30 * 24 * 60 * 60 + 1..=i32::MAX as i64;

pub struct Item {
    pub key: Key,
    pub flags: u32,
    /// A Unix time by this host's clock, or none for never.
    pub expires_at_ms: Option<i64>,
    pub value: Vec<u8>,
}

/// A key that a request's line can hold, as it is or in base64.
#[derive(Clone)]
pub struct Key(Vec<u8>);

impl Key {
    /// None for a key that only the binary protocol can spell.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let key = Self(bytes.to_vec());
        (1..=KEY_BYTES_MAX).contains(&key.word().len()).then_some(key)
    }

    pub fn from_base64(word: &[u8]) -> Option<Self> {
        Self::new(&STANDARD.decode(word).ok()?)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn needs_base64(&self) -> bool {
        memchr::memchr3(b' ', b'\n', b'\0', &self.0).is_some()
    }

    /// The key as a request has it.
    pub fn word(&self) -> Cow<'_, [u8]> {
        match self.needs_base64() {
            true => STANDARD.encode(&self.0).into_bytes().into(),
            false => self.0.as_slice().into(),
        }
    }

    /// What a meta command needs among its flags to read `word`.
    pub fn flag(&self) -> &'static str {
        if self.needs_base64() { " b" } else { "" }
    }
}

pub fn now_ms() -> i64 {
    crate::process::clock::since_epoch().as_millis() as i64
}

/// A decimal number with no sign.
pub fn number<T: FromStr>(digits: &[u8]) -> Option<T> {
    digits.first().filter(|first| first.is_ascii_digit())?;
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Bytes from outside, made safe for a terminal and cut to a key's length.
pub fn excerpt(bytes: &[u8]) -> impl fmt::Display {
    let (shown, rest) = bytes.split_at(bytes.len().min(KEY_BYTES_MAX));
    format!("\"{}\"{}", shown.escape_ascii(), if rest.is_empty() { "" } else { "..." })
}
