//! A stopped partition's state in RAM, which spares the program that takes it over a recovery.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{PartitionGuard, Recovered, Touches};
use crate::base::clock::Expiry;
use crate::format::block::Identity;
use crate::format::note::Note;
use crate::format::{RecordId, SegmentId, Sequence, Stream};
use crate::index::IndexSnapshot;
use crate::log::LogSegment;
use crate::log::segment::SegmentSnapshot;
use crate::state::live_data::LiveData;

#[derive(Serialize, Deserialize)]
pub(crate) struct PartitionSnapshot {
    pub index: IndexSnapshot,
    logs: [LogSnapshot; 2],
    floor: Sequence,
    overdue: VecDeque<SegmentId>,
    live_data: LiveData,
    touches: Vec<(RecordId, u32)>,
    owed: Vec<Note>,
}

#[derive(Serialize, Deserialize)]
struct LogSnapshot {
    members: Vec<(Sequence, LogSegment, SegmentSnapshot)>,
    next: Sequence,
}

impl PartitionGuard<'_> {
    /// The drive must have been stopped cleanly. Returns none if only a recovery will do.
    pub fn snapshot(&self) -> Option<PartitionSnapshot> {
        let (floor, overdue) = self.logs().resumable()?;
        let member = |(sequence, member): (Sequence, LogSegment)| {
            (sequence, member, self.partition.allocator.segment(member.id).snapshot())
        };
        let log = |stream| {
            let log = self.log(stream);
            LogSnapshot { members: log.members(..).map(member).collect(), next: log.current() }
        };
        Some(PartitionSnapshot {
            index: self.partition.index.snapshot()?,
            logs: Stream::BOTH.map(log),
            floor,
            overdue,
            live_data: self.state.live_data.clone(),
            touches: self.state.touches.iter().map(|(record, at)| (record, at.0)).collect(),
            owed: self.state.changing.owed.clone(),
        })
    }

    /// Leaves the partition, whose index has been adopted and whose number this is, ready to serve.
    pub fn restore(&mut self, number: usize, snapshot: PartitionSnapshot, now: u32) {
        let PartitionSnapshot { logs, floor, overdue, live_data, touches: list, owed, .. } =
            snapshot;
        let (allocator, partition) = (&self.partition.allocator, number as u16);
        let log = |stream: Stream| {
            let LogSnapshot { members, next } = &logs[stream as usize];
            let member = |&(sequence, member, ref segment): &(_, _, SegmentSnapshot)| {
                let LogSegment { id, previous_end, opened_at, layout, .. } = member;
                let identity = Identity {
                    partition,
                    stream,
                    sequence,
                    generation: segment.generation,
                    previous_end,
                    opened_at,
                    layout,
                };
                allocator.segment(id).restore(&identity, segment);
                allocator.note_expired(allocator.geometry().start(id), segment.expired_bytes);
                (sequence, member)
            };
            (members.iter().map(member).collect(), *next)
        };
        let (logs, mut touches) = (Stream::BOTH.map(log), Touches::default());
        list.into_iter().for_each(|(record, at)| touches.set(record, Expiry(at)));
        self.resume(Recovered { logs, floor, overdue, live_data, touches, owed }, now);
    }
}
