//! Requests and replies in a form that all three protocols share.
//!
//! ```text
//!   text ──┐                                  ┌── text
//!   meta ──┼─► Request ── command/ ─► Reply ──┼── meta
//!   binary ┘                                  └── binary
//! ```

pub mod binary;
mod meta;
mod reply;
mod request;
pub mod text;

use std::fmt::Display;

pub use reply::{Fault, Lease, Metadata, Reply};
pub use request::{
    Arithmetic, Command, Deletion, Dialect, Exptime, Login, Parsed, Payload, Request, Retrieval,
    Span, Storage, StoreMode,
};
use serde::{Deserialize, Serialize};

/// What `version` answers. Clients parse it, and choose their features by it.
pub const MEMCACHED_VERSION: &str = "1.6.45";
/// The slab class that every item is said to be in.
pub const CLASS: u64 = 1;

/// What a connection speaks. Meta commands are part of the text protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    Text,
    Binary,
}

impl Protocol {
    pub fn detect(first_byte: u8) -> Self {
        if first_byte == binary::REQUEST_MAGIC { Self::Binary } else { Self::Text }
    }

    /// Reads the request that starts `input`. `item_bytes_max` is `-I`.
    pub fn parse(self, input: &[u8], item_bytes_max: u64) -> Parsed {
        match self {
            Self::Text => text::parse(input, item_bytes_max),
            Self::Binary => binary::parse(input, item_bytes_max),
        }
    }
}

impl Request {
    /// Decodes a base64 key in place. `bytes` start with the request.
    #[inline]
    pub fn decode_key(&self, bytes: &mut [u8]) {
        if let (Dialect::Meta { encoded_key: Some(encoded), .. }, Some(key)) =
            (self.dialect, self.command.key())
        {
            let decoded = meta::decode_key(encoded.of(bytes)).expect("the parser has checked it");
            bytes[key.start as usize..][..decoded.len()].copy_from_slice(&decoded);
        }
    }

    /// Undoes [`Self::decode_key`]. A key has only one valid encoding.
    pub fn encode_key(&self, bytes: &mut [u8]) {
        if let (Dialect::Meta { encoded_key: Some(place), .. }, Some(key)) =
            (self.dialect, self.command.key())
        {
            let encoded = meta::encode_key(key.of(bytes));
            bytes[place.start as usize..][..encoded.len()].copy_from_slice(encoded.as_bytes());
        }
    }

    /// Writes a reply, or the part of it before the value. `bytes` start with the request.
    pub fn write_reply(&self, out: &mut Vec<u8>, bytes: &[u8], reply: Reply) {
        let key = self.command.key().map_or(&[][..], |key| key.of(bytes));
        match self.dialect {
            // memcached answers a login whatever the request says.
            Dialect::Text { noreply: true, .. } if !reply.is_about_login() => {}
            Dialect::Text { with_cas, .. } => {
                text::write_reply(out, &self.command, key, with_cas, reply)
            }
            Dialect::Meta { flags, quiet, encoded_key } => {
                let asked = meta::Asked { bytes, flags, quiet, key, base64: encoded_key.is_some() };
                meta::write_reply(out, &self.command, &asked, reply);
            }
            Dialect::Binary { opcode, opaque } => {
                binary::write_reply(out, opcode, opaque, key, reply)
            }
        }
    }

    /// Writes a hit with its value.
    #[inline(always)]
    pub fn write_hit(
        &self,
        out: &mut Vec<u8>,
        bytes: &[u8],
        key: Span,
        metadata: Metadata,
        value: &[u8],
    ) {
        match self.dialect {
            Dialect::Text { with_cas, .. } => {
                text::write_value_line(out, key.of(bytes), with_cas, &metadata)
            }
            _ => self.write_reply(out, bytes, Reply::Hit { metadata, value_follows: true }),
        }
        out.extend_from_slice(value);
        if !self.value_end().is_empty() {
            out.extend_from_slice(text::LINE_END);
        }
    }

    pub fn write_stat(&self, out: &mut Vec<u8>, name: &str, value: &dyn Display) {
        match self.dialect {
            Dialect::Binary { opcode, opaque } => {
                binary::write_stat(out, opcode, opaque, name, value)
            }
            _ => text::write_stat(out, name, value),
        }
    }

    /// Writes the lines of `stats detail dump`, which are a single statistic in the binary protocol.
    pub fn write_detail(&self, out: &mut Vec<u8>, lines: &str) {
        match self.dialect {
            Dialect::Binary { .. } => {
                self.write_stat(out, "detailed", &format_args!("{lines}END\r\n"))
            }
            _ => out.extend_from_slice(lines.as_bytes()),
        }
    }

    /// What follows a value, in a request or a reply.
    #[inline]
    pub fn value_end(&self) -> &'static [u8] {
        if matches!(self.dialect, Dialect::Binary { .. }) { &[] } else { text::LINE_END }
    }
}

/// An item's size as memcached counts it against `-I`, so that the same values fit.
pub fn item_bytes(key_bytes: usize, flags: u32, value_bytes: u64) -> u64 {
    const OVERHEAD_BYTES: u64 = 59;
    OVERHEAD_BYTES + key_bytes as u64 + if flags == 0 { 0 } else { 4 } + value_bytes
}
