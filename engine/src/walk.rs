//! Lists a store's items while it serves: each partition's log in turn, from its tail to its head.
//!
//! ```text
//! a block of a summary ──► the entries that the index names ──► their heads and keys, in rounds
//! ```
//!
//! A record only ever moves to the head of its log, so a walk that reaches the head has met every
//! item that was there throughout, and those that moved meanwhile perhaps twice. It holds nothing
//! back for that: if reclaim or a clearing takes its segment, it goes on from the new tail.

use std::mem::take;
use std::ops::Range;

use crate::clock::Expiry;
use crate::format::record::{Chunks, HEAD_BYTES_MAX, Head, Kind};
use crate::format::summary::{Codec, Entry};
use crate::format::{BLOCK_BYTES, Sequence, compression};
use crate::io::{Class, Ticket};
use crate::lane::Lane;
use crate::partition::Partition;
use crate::record_reader::address;
use crate::tenant::Tenant;
use crate::worker::Worker;

/// A round is small, as it shares the core's time and read buffers with gets.
const ROUND_ITEMS_MAX: usize = 64;
const ROUND_READS_MAX: usize = 16;
const ROUND_BYTES_MAX: usize = 64 << 10;
/// Heads this close together are fetched with one read.
const GAP_BYTES_MAX: usize = 4 << 10;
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
        /// False if a damaged summary may have hidden items.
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
        // The keys of a failed drive miss, so they are not listed.
        if !lane.drive().has_failed() {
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
            visit.list(&site, each)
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

impl Visit {
    /// Starts on the next piece of the summary: in RAM, a full block, or the seal.
    fn ask_for_summary(&mut self, site: &Site<'_>) -> Walked {
        let books = site.partition.lock();
        let (block, readable) = match books.log.open_summary(self.sequence) {
            Some((blocks, entries)) if blocks == self.block => {
                // Under the lock nothing moves, so this is the whole of what was left to see.
                self.judge(site, entries);
                self.at_head = true;
                return Walked::Paused;
            }
            Some(_) => (Some(self.block), !books.log.is_writing_summary()),
            None => (self.blocks.map(|_| self.block), books.log.is_written(self.sequence)),
        };
        drop(books);
        if !readable {
            site.lane.turn.expect_progress();
            return Walked::Busy;
        }
        let at = block.map_or(site.codec.seal_address(), |block| site.codec.block_address(block));
        self.summary = Some((block, site.lane.io().read(at, BLOCK_BYTES, site.asker.class)));
        Walked::Reading
    }

    /// Takes in a full block, or the seal. Returns whether it was readable and sound.
    fn take_summary(
        &mut self,
        site: &Site<'_>,
        block: Option<usize>,
        bytes: Option<&[u8]>,
    ) -> bool {
        let mut entries = Vec::new();
        let sound = if let Some(number) = block {
            self.block += 1;
            // In an open segment, entries reach the device before their batch is closed.
            let end = site.codec.segment_bytes;
            bytes
                .and_then(|bytes| site.codec.decode_block(number, bytes, end, &mut entries))
                .is_some()
        } else {
            let blocks =
                bytes.and_then(|bytes| site.codec.decode_seal(bytes, site.end, &mut entries));
            self.blocks = Some(blocks.unwrap_or(0));
            blocks.is_some()
        };
        site.lane.counters().damaged.add((!sound).into());
        self.judge(site, &entries);
        sound
    }

    /// Keeps the entries of the items that are there now.
    fn judge(&mut self, site: &Site<'_>, entries: &[Entry]) {
        let (index, now) = (&site.partition.index, site.lane.seconds());
        let (drive, tenant) = (site.lane.drive(), site.asker.tenant);
        let items = entries.iter().filter(|entry| {
            matches!(entry.kind, Kind::Value | Kind::Large)
                && !entry.expiry().has_passed(now)
                && entry.tenant == tenant.id
                && !site.partition.hides(drive, tenant.id, address(&site.codec, entry))
        });
        index.prefetch(items.clone().map(|entry| entry.hash));
        self.started = 0;
        self.live.clear();
        self.live.extend(items.filter_map(|entry| {
            let (_, pointer) = index.find(entry.hash, address(&site.codec, entry))?;
            Some((*entry, pointer.reads))
        }));
        // They may be those of a later tenant with the same id.
        if drive.tenants.as_ref().is_some_and(|tenants| !tenants.is_current(tenant)) {
            self.live.clear();
        }
    }

    /// Runs a round. Its items are given out only when all its reads are over, so that a caller
    /// which then waits for its client leaves none behind.
    fn list(&mut self, site: &Site<'_>, each: &mut impl FnMut(Listed<'_>)) -> Walked {
        if self.reads.is_empty() {
            self.start_round(site);
        }
        for (run, ticket) in take(&mut self.reads) {
            match ticket.fetched() {
                None => self.reads.push((run, ticket)),
                Some(Ok(bytes)) => {
                    let start = self.live[run.start].0.offset;
                    for number in run {
                        let skip = (self.live[number].0.offset - start) as usize;
                        self.examine(site, number, &bytes[skip..]);
                    }
                }
                // One bad sector should cost only the records on it.
                Some(Err(_)) if run.len() > 1 => run.for_each(|one| self.read(site, one..one + 1)),
                Some(Err(_)) => site.lane.counters().damaged.add(1),
            }
        }
        if !self.reads.is_empty() {
            return Walked::Reading;
        }

        let (now, wall) = (site.lane.seconds(), site.lane.now().wall_ms / 1000);
        let unix_time = |second: u32| (wall + u64::from(second)).saturating_sub(now.into());
        let mut keys = &self.keys[..];
        for Found { head, value_bytes, reads } in self.found.drain(..) {
            let key = keys.split_off(..usize::from(head.key_bytes)).expect("each has its key");
            if !head.expiry.has_passed(now) {
                each(Listed {
                    key,
                    flags: head.flags,
                    cas: head.cas,
                    value_bytes,
                    expires_at: (head.expiry != Expiry::NEVER).then(|| unix_time(head.expiry.0)),
                    written_at: unix_time(site.codec.identity.opened_at),
                    was_read: reads > 0,
                });
            }
        }
        self.keys.clear();
        Walked::Paused
    }

    fn start_round(&mut self, site: &Site<'_>) {
        let (id, _) = site.lane.drive().geometry.locate(site.codec.start);
        let segment = site.lane.drive().space.segment(id);
        let last = self.live.len().min(self.started + ROUND_ITEMS_MAX);
        let mut round_bytes = 0;
        while self.started < last
            && self.reads.len() < ROUND_READS_MAX
            && round_bytes < ROUND_BYTES_MAX
        {
            let first = self.started;
            self.started += 1;
            let entry = self.live[first].0;
            if !segment.is_written(entry.offset) {
                let books = site.partition.lock();
                // A segment that died since this step began may hold another's batch by now.
                if books.log.tail() > self.sequence {
                    return;
                }
                if let Some(bytes) = books.log.unwritten_from(address(&site.codec, &entry)) {
                    self.examine(site, first, bytes);
                    continue;
                }
            }
            let (start, mut end) = (entry.offset as usize, head_end(&entry));
            for (next, _) in &self.live[self.started..last] {
                let near = (self.live[self.started - 1].0.offset as usize..end + GAP_BYTES_MAX)
                    .contains(&(next.offset as usize));
                let fits = round_bytes + end - start < ROUND_BYTES_MAX;
                if !(near && fits && segment.is_written(next.offset)) {
                    break;
                }
                (self.started, end) = (self.started + 1, end.max(head_end(next)));
            }
            round_bytes += end - start;
            self.read(site, first..self.started);
        }
    }

    fn read(&mut self, site: &Site<'_>, run: Range<usize>) {
        let first = &self.live[run.start].0;
        let end = self.live[run.clone()].iter().fold(0, |end, (entry, _)| head_end(entry).max(end));
        let bytes = end - first.offset as usize;
        self.reads
            .push((run, site.lane.io().read(address(&site.codec, first), bytes, site.asker.class)));
    }

    /// Notes the item whose record starts `bytes`, unless a get would miss it.
    fn examine(&mut self, site: &Site<'_>, number: usize, bytes: &[u8]) {
        let ((entry, reads), codec) = (self.live[number], &site.codec);
        let binding = codec.salt.at(codec.identity.generation, address(codec, &entry));
        let Some(head) = Head::decode(bytes, binding) else {
            return site.lane.counters().damaged.add(1);
        };
        let mut value_bytes = head.value_bytes.into();
        if head.kind == Kind::Large {
            let chunks = head.checked_value(bytes).and_then(Chunks::decode);
            let whole = chunks.filter(|chunks| site.partition.has_chunks(entry.hash, chunks));
            let Some(chunks) = whole else { return };
            value_bytes = chunks.value_bytes();
        } else if head.compressed {
            let stored = bytes.get(head.value_range().start..);
            let Some(original) = stored.and_then(compression::original_bytes) else { return };
            value_bytes = original as u64;
        }
        self.keys.extend_from_slice(head.key(bytes));
        self.found.push(Found { head, value_bytes, reads });
    }
}

/// An offset that the record's header and key end before.
fn head_end(entry: &Entry) -> usize {
    entry.offset as usize + entry.read_bytes().min(HEAD_BYTES_MAX)
}
