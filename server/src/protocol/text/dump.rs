//! The three listings of keys: how they are asked for, and their lines.

use std::io::Write;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, percent_encode};
use windrow_engine::nonblocking::ScannedItem;

use super::numbers::{lenient_unsigned, unsigned_32};
use super::words::words;
use crate::protocol::{CLASS, item_bytes, meta};

/// memcached's slab classes are numbered below this.
const CLASSES: u64 = 64;

/// As in memcached, a key is percent-encoded except for a URI's unreserved characters.
pub fn encode_key(key: &[u8]) -> PercentEncode<'_> {
    const ESCAPED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    percent_encode(key, ESCAPED)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listing {
    /// `lru_crawler metadump`
    Metadata,
    /// `lru_crawler mgdump`
    MetaGets,
    /// `stats cachedump`
    Cache,
}

/// Why there is no listing, or not all of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DumpFault {
    Forbidden,
    TooFewArguments,
    BadNumber,
    BadClass,
    Damaged,
}

/// A request for a listing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dump {
    pub listing: Listing,
    /// A fault is kept until the command runs, because being forbidden comes before it.
    pub items_max: Result<u64, DumpFault>,
}

impl Dump {
    /// Reads the two arguments of `lru_crawler`, if they ask for a listing.
    pub fn of_crawler(subcommand: &[u8], classes: &[u8]) -> Option<Self> {
        let listing = match subcommand {
            b"metadump" => Listing::Metadata,
            b"mgdump" => Listing::MetaGets,
            _ => return None,
        };
        let widen = |items_max: u64, class| match lenient_unsigned(class) {
            Some(CLASS) => Ok(u64::MAX),
            Some(1..CLASSES) => Ok(items_max),
            _ => Err(DumpFault::BadClass),
        };
        let items_max = match classes {
            b"all" | b"hash" => Ok(u64::MAX),
            list => list
                .split(|&byte| byte == b',')
                .filter(|class| !class.is_empty())
                .try_fold(0, widen),
        };
        Some(Self { listing, items_max })
    }

    /// Reads what follows `stats`, if that asks for a listing.
    pub fn of_stats(arguments: &[u8]) -> Option<Self> {
        let mut words = words(arguments);
        words.next().filter(|&word| word == b"cachedump")?;
        let mut number = || words.next().map(|word| unsigned_32(word).map(u64::from));
        let items_max = match (number(), number()) {
            (None, _) | (_, None) => Err(DumpFault::TooFewArguments),
            (Some(None), _) | (_, Some(None)) => Err(DumpFault::BadNumber),
            (Some(Some(CLASS)), Some(Some(0))) => Ok(u64::MAX),
            (Some(Some(CLASS)), Some(Some(limit))) => Ok(limit),
            (Some(Some(..CLASSES)), _) => Ok(0),
            _ => Err(DumpFault::BadClass),
        };
        Some(Self { listing: Listing::Cache, items_max })
    }
}

impl Listing {
    /// Returns false if the listing has no way to spell the item's key.
    pub fn write_item(self, out: &mut Vec<u8>, item: &ScannedItem<'_>) -> bool {
        let ScannedItem { key, flags, cas, value_bytes, expires_at, written_at, was_read } = *item;
        let is_word = !key.iter().any(|byte| b" \r\n\0".contains(byte));
        match self {
            Self::Metadata => {
                out.extend_from_slice(b"key=");
                encode_key(key).for_each(|piece| out.extend_from_slice(piece.as_bytes()));
                let (expiry, size) = (expires_at.map_or(-1, |at| at as i64), item_bytes(key.len(), flags, value_bytes));
                let fetch = if was_read { "yes" } else { "no" };
                writeln!(out, " exp={expiry} la={written_at} cas={cas} fetch={fetch} cls={CLASS} size={size} flags={flags}")
            }
            Self::MetaGets => {
                out.extend_from_slice(b"mg ");
                if is_word {
                    out.extend_from_slice(key);
                } else {
                    out.extend_from_slice(meta::encode_key(key).as_bytes());
                    out.extend_from_slice(b" b");
                }
                write!(out, "\r\n")
            }
            Self::Cache if !is_word => return false,
            Self::Cache => {
                out.extend_from_slice(b"ITEM ");
                out.extend_from_slice(key);
                write!(out, " [{value_bytes} b; {} s]\r\n", expires_at.unwrap_or(0))
            }
        }
        .expect("a vector takes every write");
        true
    }

    /// Writes the listing's last line.
    pub fn write_end(self, out: &mut Vec<u8>, outcome: Result<(), DumpFault>) {
        let line = match (outcome, self) {
            (Ok(()), Self::MetaGets) => "EN",
            (Ok(()), _) => "END",
            (Err(DumpFault::Forbidden), Self::Metadata) => "ERROR metadump not allowed",
            (Err(DumpFault::Forbidden), Self::MetaGets) => "ERROR key dump not allowed",
            (Err(DumpFault::Forbidden), Self::Cache) => "CLIENT_ERROR stats cachedump not allowed",
            (Err(DumpFault::TooFewArguments), _) => "CLIENT_ERROR bad command line",
            (Err(DumpFault::BadNumber), _) => "CLIENT_ERROR bad command line format",
            (Err(DumpFault::BadClass), Self::Cache) => "CLIENT_ERROR Illegal slab id",
            (Err(DumpFault::BadClass), _) => "BADCLASS invalid class id",
            (Err(DumpFault::Damaged), _) => {
                "SERVER_ERROR damage on the device hid some keys; run windrow check"
            }
        };
        out.extend_from_slice(line.as_bytes());
        out.extend_from_slice(b"\r\n");
    }
}
