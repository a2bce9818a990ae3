//! What catching up keeps in the store's reserved key space, as `docs/format.md` describes it.

use std::task::Poll;

use serde::{Deserialize, Serialize};
use windrow_engine::nonblocking::Worker;

use super::record::Position;
use crate::storage::reserved::{Key, Reader, TOKEN, Writer};

/// The state is kept under several keys, so that it is likely to outlast the loss of a drive.
pub(super) const STATE_COPIES: u8 = 4;
const STATE_VERSION: u8 = 2;

/// What a node remembers from one run to the next.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct State {
    /// The copy with the highest count is the newest.
    pub writes: u64,
    /// The record's id, or 0 if the node has since run without keeping it.
    pub record: u64,
    /// Marks the pages and pieces that have been written since the last start.
    pub run: u64,
    /// The record's first page, its first that has not been trimmed, and its first that may not be
    /// durable.
    pub start: u64,
    pub first: u64,
    pub settled: u64,
    /// The page that was open when the node last emptied itself.
    pub emptied: u64,
    /// The record ends at `settled`, as the server has stopped cleanly.
    pub is_closed: bool,
    /// A drive that had failed could not drop its stale copies.
    pub is_tainted: bool,
    pub stamp: u64,
    pub peers: Vec<SavedPeer>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct SavedPeer {
    pub id: u64,
    /// Its run at its last answer, and the latest that any node is known to have seen.
    pub known: Option<Known>,
    pub seen: Option<Known>,
    /// Where to read its record from after an outage.
    pub since: Position,
    /// Where its record ended when this node last had all that it needed.
    pub reached: Position,
    /// It may take this node's changes, so after an outage the items stay hidden until it answers.
    pub is_awaited: bool,
    pub is_lost: bool,
    pub is_silent: bool,
    /// This node has shown its items again without having read its record.
    pub is_excused: bool,
    pub duty: Duty,
}

/// What a node says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Known {
    pub record: u64,
    /// Rises each time that it returns from an outage.
    pub stamp: u64,
    /// Rises with each link that a peer opens to it, so it also tells of a return from a split of the
    /// network, which may have been no outage.
    pub links: u64,
}

impl Known {
    pub fn is_same_run(self, other: Self) -> bool {
        (self.record, self.stamp) == (other.record, other.stamp)
    }

    pub fn is_later_than(self, other: Self) -> bool {
        (self.stamp, self.links) > (other.stamp, other.links)
    }
}

/// Why a node reads a peer's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Duty {
    /// It does not. It only notes where the record ends.
    None,
    /// The peer has returned, and this node may hold copies from standing in for it.
    StandIn,
    /// This node has caught up, but some clients may still send its changes to the peer.
    Grace,
    /// This node has returned, and has yet to reach the end of the record.
    Backlog,
}

impl State {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, vec![STATE_VERSION]).expect("a vector grows")
    }

    pub fn save(&mut self, writer: &mut Writer) {
        self.writes += 1;
        let bytes = self.encode();
        (0..STATE_COPIES).for_each(|copy| writer.put(Key::State(copy), bytes.clone()));
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let state: Self = postcard::from_bytes(bytes.strip_prefix(&[STATE_VERSION])?).ok()?;
        let is_sound = state.writes.max(state.stamp).max(state.settled) < 1 << 62;
        (is_sound && state.first <= state.settled).then_some(state)
    }
}

/// The header of some entries of the open page, which make them durable before that page is full.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Piece {
    pub run: u64,
    /// As in [`State`].
    pub settled: u64,
    pub at: Position,
}

impl Piece {
    pub fn encode(&self, entries: &[u8]) -> Vec<u8> {
        let mut bytes = postcard::to_allocvec(self).expect("a vector grows");
        bytes.extend_from_slice(entries);
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        postcard::take_from_bytes::<Self>(bytes).ok().filter(|(piece, _)| piece.settled < 1 << 62)
    }
}

pub(super) fn encode_page(run: u64, entries: &[u8]) -> Vec<u8> {
    [&run.to_le_bytes(), entries].concat()
}

/// The run that wrote a page, and its entries.
pub(super) fn decode_page(bytes: &[u8]) -> Option<(u64, &[u8])> {
    bytes.split_first_chunk().map(|(run, entries)| (u64::from_le_bytes(*run), entries))
}

/// Finds the newest copy of the state.
#[derive(Default)]
pub(super) struct StateReader {
    reader: Reader,
    copy: u8,
    newest: Option<State>,
}

impl StateReader {
    pub fn poll(&mut self, worker: &Worker) -> Poll<Option<State>> {
        while self.copy < STATE_COPIES {
            let decode = |bytes: Option<&[u8]>| State::decode(bytes?);
            let found =
                std::task::ready!(self.reader.read((worker, TOKEN), Key::State(self.copy), decode));
            self.newest = self.newest.take().into_iter().chain(found).max_by_key(|one| one.writes);
            self.copy += 1;
        }
        Poll::Ready(self.newest.take())
    }
}
