//! What peers say to each other, on their ordinary ports.
//!
//! A request is a line of the text protocol, so any other server answers it with an error:
//!
//! ```text
//! windrow_peer HEX\r\n        PEER LENGTH\r\n and then the reply, and after it any entries
//! ```
//!
//! Both are in postcard's encoding. Variants are sent by number, so new ones go last.

use std::io::Write;

use serde::{Deserialize, Serialize};

use super::record::Position;
use super::secret::Proof;
use super::stored::Known;
use crate::access::Digest;
use crate::protocol::text::PEER_COMMAND;

pub(super) const REPLY_START: &str = "PEER ";
/// The entries of one answer, and the rest of it at its longest.
pub(super) const ENTRIES_BYTES_MAX: usize = 64 << 10;
pub(super) const REPLY_BYTES_MAX: usize = ENTRIES_BYTES_MAX + (14 << 10);

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Hello,
    /// `certificate` is the one that the asker was shown, under TLS.
    Prove {
        nonce: [u64; 2],
        certificate: Option<Digest>,
        proof: Proof,
    },
    Ask(Question),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Question {
    /// Asks for the entries from here on.
    pub(super) from: Option<Position>,
    /// Asks for every change that has been acknowledged, and not only those that are durable.
    pub(super) wants_all: bool,
    pub(super) wants_sightings: bool,
    /// The asker's run, while that needs a witness.
    pub(super) unwitnessed: Option<Known>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Challenge { process: u64, nonce: u64 },
    Welcome { proof: Proof },
    WrongSecret,
    Answer(Answer),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Answer {
    pub(super) sender: Known,
    pub(super) unix_seconds: u32,
    /// Where the sender's record began, how far it has been trimmed, and where it ends.
    pub(super) start: Position,
    pub(super) first: Position,
    pub(super) head: Position,
    /// What came before this was lost when the sender emptied itself.
    pub(super) emptied: Position,
    /// False if `wants_all` could not be met in time.
    pub(super) has_all: bool,
    /// Where the entries that follow end. It is none if the record lacks those that were asked for.
    pub(super) end: Option<Position>,
    pub(super) sightings: Vec<Sighting>,
    /// The sender will tell others of the question's run. Its state with that run has been flushed.
    pub(super) is_witness: bool,
}

/// What a node knows of one of its peers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sighting {
    pub(super) id: u64,
    pub(super) known: Known,
    pub(super) is_in_contact: bool,
}

impl Request {
    pub(super) fn encode(&self) -> String {
        let bytes = postcard::to_allocvec(self).expect("a vector grows");
        format!("{PEER_COMMAND} {}\r\n", hex::encode(bytes))
    }

    pub fn decode(argument: &[u8]) -> Option<Self> {
        postcard::from_bytes(&hex::decode(argument).ok()?).ok()
    }
}

impl Reply {
    pub fn encode(&self, entries: &[u8]) -> Vec<u8> {
        let bytes = postcard::to_allocvec(self).expect("a vector grows");
        let mut out = Vec::with_capacity(32 + bytes.len() + entries.len());
        write!(out, "{REPLY_START}{}\r\n", bytes.len() + entries.len()).expect("a vector grows");
        out.extend_from_slice(&bytes);
        out.extend_from_slice(entries);
        out
    }
}
