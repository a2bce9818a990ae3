//! The kinds of value that flags take.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use windrow_engine::parse_size;

pub fn named<T: Copy + Send + Sync + 'static>(
    choices: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().map(|(name, _)| *name)).map(|given| {
        choices.iter().find(|(name, _)| *name == given).expect("clap checked the name").1
    })
}

/// A port as memcached's users write it: 0 is none, and -1 is any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    Off,
    Any,
    Number(u16),
}

impl Port {
    /// What to ask the kernel for, to which 0 is any port.
    pub fn to_bind(self) -> Option<u16> {
        match self {
            Self::Off => None,
            Self::Any => Some(0),
            Self::Number(number) => Some(number),
        }
    }
}

pub fn port(text: &str) -> Result<Port, String> {
    match text.trim().parse::<i32>().map(|number| (number, u16::try_from(number))) {
        Ok((0, _)) => Ok(Port::Off),
        Ok((-1, _)) => Ok(Port::Any),
        Ok((_, Ok(number))) => Ok(Port::Number(number)),
        _ => Err("give 1 to 65535, 0 for none, or -1 for any".into()),
    }
}

pub fn permissions(text: &str) -> Result<u32, String> {
    let bits = u32::from_str_radix(text.trim(), 8).ok().filter(|&bits| bits <= 0o7777);
    bits.map(|bits| bits & 0o777).ok_or("give permissions in octal, as in 0770".into())
}

pub fn count<const MAX: usize>(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|count| (1..=MAX).contains(count));
    count.ok_or_else(|| format!("give a number from 1 to {MAX}"))
}

pub fn mebibytes(text: &str) -> Result<u64, String> {
    let bytes = match text.trim().parse::<u32>() {
        Ok(count) => u64::from(count) << 20,
        Err(_) => parse_size(text).map_err(|error| error.to_string())?,
    };
    Some(bytes).filter(|bytes| (1 << 20..=1 << 44).contains(bytes)).ok_or("give 1M to 16T".into())
}

/// A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse().map(Duration::from_secs);
    seconds
        .or_else(|_| humantime::parse_duration(text.trim()))
        .map_err(|_| "give a time such as 90s, 15m or 2h".into())
}

pub fn item_size(text: &str) -> Result<u64, String> {
    let bytes = parse_size(text).map_err(|error| error.to_string())?;
    let limits = 1024..=windrow_engine::VALUE_BYTES_MAX;
    Some(bytes).filter(|bytes| limits.contains(bytes)).ok_or("give 1k to 512m".into())
}

/// As in memcached, only the first byte counts.
pub fn delimiter(text: &str) -> Result<u8, String> {
    text.bytes().next().ok_or("give a character, such as `:`".into())
}
