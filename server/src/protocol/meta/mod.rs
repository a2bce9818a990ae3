//! memcached's meta commands, which share a connection with the text protocol.

mod flags;
mod parse;
mod reply;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
pub(super) use parse::parse;
pub(super) use reply::{Asked, write_reply};

pub(super) fn decode_key(encoded: &[u8]) -> Option<Vec<u8>> {
    STANDARD.decode(encoded).ok().filter(|key| !key.is_empty())
}

pub(super) fn encode_key(key: &[u8]) -> String {
    STANDARD.encode(key)
}
