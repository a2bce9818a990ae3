//! Lists a store's items while it serves: each partition's log in turn, from its tail to its head.
//!
//! ```text
//! a block of a summary ──► the entries that the index names ──► their heads and keys, in rounds
//! ```
//!
//! A record only ever moves to the head of its log, so a walk that reaches the head has met every
//! item that was there throughout, and those that moved meanwhile perhaps twice. It holds nothing
//! back for that: if reclaim or a clearing takes its segment, it goes on from the new tail.

mod round;
mod summary;

use std::mem::take;
use std::ops::Range;

use crate::format::Sequence;
use crate::format::record::Head;
use crate::format::summary::{Codec, Entry};
use crate::io::{Class, Ticket};
use crate::lane::Lane;
use crate::partition::Partition;
use crate::tenant::Tenant;
use crate::worker::Worker;

/// A lap ends where the head was when it began. Clients that write faster than the walk goes would
/// keep it from the head for ever, so after this many it settles for the items that stayed as they
/// were.
const LAPS_MAX: u32 = 8;

/// An item, as it was at some moment of the walk.
#[derive(Clone, Copy, Debug)]
pub struct Listed<'a> {
    /// Its key.
    pub key: &'a [u8],
    /// The client's own bits.
    pub flags: u32,
    /// Differs for each value that the key has had.
    pub cas: u64,
    /// The value's length.
    pub value_bytes: u64,
    /// The Unix time at which it goes, if it does.
    pub expires_at: Option<u64>,
    /// A Unix time that its record is no older than.
    pub written_at: u64,
    /// Whether the index remembers a read of it.
    pub was_read: bool,
}

/// Where a call has left a walk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Walked {
    /// It can go on at any time, and holds no read buffer until then.
    Paused,
    /// It can go on when its token is reported.
    Reading,
    /// It can go on when [`Events::retry`](crate::Events::retry) says so.
    Busy,
    /// It is over.
    Ended {
        /// False if a damaged summary, or a device that gave no answer, may have hidden items.
        whole: bool,
    },
}

/// A walk through all items of a key space. Dropping it gives up its reads.
pub struct Walk {
    asker: Asker,
    drive: usize,
    partition: usize,
    cursor: Cursor,
    whole: bool,
}

#[derive(Clone, Copy)]
struct Asker {
    tenant: Tenant,
    class: Class,
}

/// The walk through one partition.
#[derive(Default)]
struct Cursor {
    visit: Visit,
    laps: u32,
    lap_end: Sequence,
    /// This lap has been in the oldest segment, from where reclaim moves records past its end.
    met_reclaim: bool,
    met_damage: bool,
}

/// The walk through one segment.
#[derive(Default)]
struct Visit {
    sequence: Sequence,
    /// The next full block of the summary.
    block: usize,
    /// How many there are, once the seal has been read.
    blocks: Option<usize>,
    /// The read of the seal, or of the full block with that number.
    summary: Option<(Option<usize>, Ticket)>,
    /// The live entries of one piece of the summary, with their read counts.
    live: Vec<(Entry, u8)>,
    /// How many of them have been in a round.
    started: usize,
    /// They reach the head of the log.
    at_head: bool,
    /// A record could not be read.
    met_error: bool,
    reads: Vec<(Range<usize>, Ticket)>,
    /// What the round has found, and the keys of that end to end.
    found: Vec<Found>,
    keys: Vec<u8>,
}

struct Found {
    head: Head,
    value_bytes: u64,
    reads: u8,
}

/// What a visit works with.
struct Site<'a> {
    lane: &'a Lane,
    partition: &'a Partition,
    asker: Asker,
    codec: Codec,
    end: u32,
}

impl Walk {
    /// [`Worker::poll`] reports `token` each time that a read of this walk finishes.
    pub fn new(tenant: Tenant, token: u64) -> Self {
        let asker = Asker { tenant, class: Class::Bulk { token } };
        Self { asker, drive: 0, partition: 0, cursor: Cursor::default(), whole: true }
    }

    /// The memory that it holds, which one piece of a summary and one round bound.
    pub fn memory_bytes(&self) -> usize {
        let Visit { live, reads, found, keys, .. } = &self.cursor.visit;
        live.capacity() * size_of::<(Entry, u8)>()
            + reads.capacity() * size_of::<(Range<usize>, Ticket)>()
            + found.capacity() * size_of::<Found>()
            + keys.capacity()
    }
}

impl Worker {
    /// Takes a walk a short way on, and gives `each` the items that it finds there.
    pub fn walk(&self, walk: &mut Walk, mut each: impl FnMut(Listed<'_>)) -> Walked {
        let Some(lane) = self.lanes.get(walk.drive) else {
            return Walked::Ended { whole: walk.whole };
        };
        let partitions = &lane.drive().partitions;
        // The keys of a drive that is out of service miss, so they are not listed.
        walk.whole &= !lane.drive().service.is_disconnected();
        if lane.drive().service.is_up() {
            let partition = &partitions[walk.partition];
            let walked = walk.cursor.step(lane, partition, walk.asker, &mut each);
            let Walked::Ended { whole } = walked else { return walked };
            walk.whole &= whole;
        }
        walk.cursor = Cursor::default();
        walk.partition = (walk.partition + 1) % partitions.len();
        walk.drive += usize::from(walk.partition == 0);
        Walked::Paused
    }
}

impl Cursor {
    fn step(
        &mut self,
        lane: &Lane,
        partition: &Partition,
        asker: Asker,
        each: &mut impl FnMut(Listed<'_>),
    ) -> Walked {
        let books = partition.lock();
        if self.visit.sequence < books.log.tail() {
            self.visit = Visit { sequence: books.log.tail(), ..Visit::default() };
        }
        self.met_reclaim |= self.visit.sequence == books.log.tail();
        let segment = books.log.codec(lane.drive(), self.visit.sequence);
        drop(books);
        let ended = Walked::Ended { whole: !self.met_damage };
        let Some((codec, end)) = segment else { return ended };
        // Only a poll finishes a read, so whatever has been read was read while the segment lived.
        let site = Site { lane, partition, asker, codec, end };

        let visit = &mut self.visit;
        if let Some((block, ticket)) = &visit.summary {
            let (block, Some(fetched)) = (*block, ticket.fetched()) else { return Walked::Reading };
            visit.summary = None;
            let sound = visit.take_summary(&site, block, fetched.as_deref().ok());
            self.met_damage |= !sound;
            // Reclaim may have moved some of the entries before they were judged.
            self.met_reclaim |= visit.sequence <= partition.lock().log.tail();
            Walked::Paused
        } else if visit.started < visit.live.len() || !visit.reads.is_empty() {
            let walked = visit.list(&site, each);
            self.met_damage |= visit.met_error;
            walked
        } else if visit.at_head {
            ended
        } else if visit.blocks.is_none_or(|blocks| visit.block < blocks) {
            visit.ask_for_summary(&site)
        } else if self.leave_segment(partition) {
            Walked::Paused
        } else {
            ended
        }
    }

    /// Returns whether the walk goes on to the next segment.
    fn leave_segment(&mut self, partition: &Partition) -> bool {
        let sequence = self.visit.sequence;
        self.visit = Visit { sequence: sequence.next(), ..Visit::default() };
        if sequence < self.lap_end {
            return true;
        }
        self.laps = self.laps.saturating_add(1);
        self.lap_end = partition.lock().log.head().sequence;
        take(&mut self.met_reclaim) || self.laps <= LAPS_MAX
    }
}
