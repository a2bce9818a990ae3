//! Finds the end of the record after a crash.

use std::task::{Poll, ready};

use windrow_engine::nonblocking::Worker;

use super::record::PAGE_BYTES_MAX;
use super::stored::{Piece, State, decode_page};
use crate::storage::reserved::{Key, Reader, TOKEN};

/// Reads the slots, and then the pages that the state does not know to be durable.
pub(super) struct Reopening {
    pub state: State,
    reader: Reader,
    next_slot: Option<u8>,
    pieces: Vec<(Piece, Vec<u8>)>,
}

impl Reopening {
    pub fn new(state: State) -> Self {
        Self { state, reader: Reader::default(), next_slot: Some(0), pieces: Vec::new() }
    }

    /// Returns the entries of the page that was open, which is then the state's `settled`.
    pub fn poll(&mut self, worker: &Worker) -> Poll<Vec<u8>> {
        let Self { state, reader, next_slot, pieces } = self;
        if state.is_closed {
            return Poll::Ready(Vec::new());
        }
        while let Some(slot) = *next_slot {
            ready!(reader.read((worker, TOKEN), Key::Slot(slot), |bytes| {
                // A piece of any run says truly how far the pages have come.
                if let Some((piece, entries)) = bytes.and_then(Piece::decode) {
                    state.settled = state.settled.max(piece.settled);
                    pieces.extend((piece.run == state.run).then(|| (piece, entries.to_vec())));
                }
            }));
            *next_slot = slot.checked_add(1);
        }
        // An earlier crash may have left pages beyond the end.
        let run = state.run;
        let is_own =
            |bytes: Option<&[u8]>| bytes.and_then(decode_page).is_some_and(|it| it.0 == run);
        while ready!(reader.read((worker, TOKEN), Key::Page(state.settled), is_own)) {
            state.settled += 1;
        }
        Poll::Ready(join(state.settled, std::mem::take(pieces)))
    }
}

/// The start of a page, as far as its pieces reach without a hole. Rounds finish in order, so no
/// reply has waited for a piece behind a hole.
fn join(page: u64, mut pieces: Vec<(Piece, Vec<u8>)>) -> Vec<u8> {
    pieces.retain(|(piece, _)| piece.at.page == page);
    pieces.sort_by_key(|(piece, _)| piece.at.offset);
    let mut joined = Vec::new();
    for (piece, entries) in pieces {
        let Some(known_bytes) = joined.len().checked_sub(piece.at.offset as usize) else { break };
        joined.extend_from_slice(entries.get(known_bytes..).unwrap_or_default());
    }
    joined.truncate(PAGE_BYTES_MAX);
    joined
}

#[cfg(test)]
mod tests {
    use super::super::record::Position;
    use super::*;

    #[test]
    fn pieces_may_overlap_and_a_hole_ends_the_page() {
        let piece = |(page, offset, entries): (u64, u32, &str)| {
            (Piece { run: 1, settled: 0, at: Position { page, offset } }, entries.into())
        };
        let pieces = [(5, 2, "cd"), (4, 4, "X"), (5, 0, "abc"), (5, 1, "b"), (5, 5, "f")];
        assert_eq!(join(5, pieces.map(piece).into()), b"abcd");
        assert_eq!(join(4, pieces.map(piece).into()), b"");
    }
}
