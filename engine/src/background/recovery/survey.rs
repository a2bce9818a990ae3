//! The survey: reads the first and last block headers of every segment, to find which log it
//! belongs to.

use std::collections::VecDeque;

use super::{Recorded, Recovery};
use crate::device::io::Class;
use crate::format::block::{BlockHeader, HEADER_BYTES, Identity, Role};
use crate::format::{BLOCK_BYTES, Position, SegmentId};
use crate::state::context::DriveContext;

const SEGMENTS_IN_FLIGHT: usize = 48;

/// What a segment's first block and its seal say of its latest use.
#[derive(Clone, Copy, Debug)]
pub(super) struct FoundSegment {
    pub id: SegmentId,
    pub identity: Identity,
    pub flushed: Position,
    /// Where its data ends, if it has a seal.
    pub sealed_end: Option<u32>,
    /// How many records the seal counts.
    pub records: u32,
}

/// Returns the segments of each partition.
pub(super) async fn survey(
    cx: &DriveContext,
    recovery: &Recovery,
    recorded: &Recorded,
) -> Vec<Vec<FoundSegment>> {
    let (drive, io) = (cx.drive(), cx.io());
    // A segment's first batch may be only in the journal.
    let journaled = recorded.batch_headers(drive.salt());
    let is_in_journal =
        |id| recorded.journal.iter().any(|journal| journal.root.taken().any(|own| own == id));
    let mut segments = drive.geometry().log_segments().filter(|&id| !is_in_journal(id));
    let mut reads = VecDeque::new();
    let mut found = vec![Vec::new(); drive.partitions().len()];
    loop {
        for id in segments.by_ref().take(SEGMENTS_IN_FLIGHT - reads.len()) {
            let start = drive.geometry().start(id);
            let ends = [start, start.plus(drive.geometry().segment_bytes as usize - BLOCK_BYTES)];
            reads.push_back((
                id,
                ends.map(|address| (address, io.read(address, HEADER_BYTES, Class::Background))),
            ));
        }
        let Some((id, ends)) = reads.pop_front() else { return found };
        let mut latest = journaled.get(&drive.geometry().start(id)).copied();
        for (address, ticket) in ends {
            let bytes = ticket.wait().await;
            let header =
                bytes.ok().and_then(|bytes| BlockHeader::decode(&bytes, drive.salt(), address));
            // In a tie the seal wins, as it says more.
            latest =
                latest.into_iter().chain(header).max_by_key(|header| header.identity.generation);
        }
        if let Some(BlockHeader { identity, flushed, role }) = latest
            && let Some(found) = found.get_mut(usize::from(identity.partition))
        {
            let (sealed_end, records) = match role {
                Role::Seal { data_end, count, .. } => (Some(data_end), count),
                _ => (None, 0),
            };
            found.push(FoundSegment { id, identity, flushed, sealed_end, records });
        }
        recovery.advance(1);
    }
}
