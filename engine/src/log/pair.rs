//! A partition's two logs, and the rules that let reclaim take their segments in any order.
//!
//! Clients append to the *new* log, and reclaim copies what it keeps to the *main* log. Marks in the
//! main log put the two in one order, in which a key's last record wins. That alone would let an
//! older record come back when the last one is reclaimed first. So a record that is replaced or
//! deleted also gets a tombstone, which reclaim carries along until the record's own segment is gone.
//!
//! Copies get no tombstone for their originals. Instead they count only from the round of the
//! journal that retires the victim, and until then the main log ends before them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::allocator::{Purpose, SegmentAllocator};
use super::write_queue::WriteQueue;
use super::{Busy, Log, LogSegment, Progress, Record};
use crate::base::failpoint::{Failpoint, is_enabled};
use crate::base::hash::KeyHash;
use crate::format::block::Layout;
use crate::format::journal::{Item, RoundBuffer};
use crate::format::note::{NOTE_BYTES, Note, Target};
use crate::format::summary::{Codec, Entry};
use crate::format::{Address, BLOCK_BYTES, Position, SegmentId, Sequence, Stream};

/// How much of a partition a round of the journal commits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    /// Only the notes that replies are waiting for.
    Notes,
    /// Every change so far.
    Changes,
    /// Every change so far, without relying on an earlier round.
    Checkpoint,
}

/// What a round has taken from a partition's logs.
pub(crate) struct Capture {
    progress: Progress,
    clearings: u64,
    /// The segments that a clearing gave up. They can be freed once the round is durable.
    pub cleared: Vec<SegmentId>,
}

/// Reclaim's work on one victim, until the victim's retirement is durable.
struct Evacuation {
    victim: SegmentId,
    /// Where its copies start in the main log.
    from: Position,
    /// The new log says that the victim is overdue.
    is_noted: bool,
}

pub(crate) struct Logs {
    allocator: Arc<SegmentAllocator>,
    logs: [Log; 2],
    /// Copies with an earlier mark were given up with the damage that came after them.
    floor: Sequence,
    /// The main log's last mark.
    mark: Sequence,
    /// The segments that must be reclaimed before any other, in this order.
    overdue: VecDeque<SegmentId>,
    evacuation: Option<Evacuation>,
    /// By log: how much the journal may list as flushed, and how much it has listed.
    listable: [Progress; 2],
    listed: [Progress; 2],
    /// The segments that have left the logs since the last round.
    retired: Vec<(Stream, Sequence)>,
    cleared: Option<Vec<SegmentId>>,
    clearings: u64,
    durable_clearings: u64,
}

impl Logs {
    pub fn new(
        partition: usize,
        layout: Layout,
        allocator: Arc<SegmentAllocator>,
        writes: &Arc<WriteQueue>,
    ) -> Self {
        let log = |stream| {
            Log::new((partition as u16, stream), layout, Arc::clone(&allocator), Arc::clone(writes))
        };
        Self {
            logs: Stream::BOTH.map(log),
            allocator,
            floor: Sequence::default(),
            mark: Sequence::default(),
            overdue: VecDeque::new(),
            evacuation: None,
            listable: Default::default(),
            listed: Default::default(),
            retired: Vec::new(),
            cleared: None,
            clearings: 0,
            durable_clearings: 0,
        }
    }

    /// Continues from what recovery kept: each log's segments and its next sequence.
    pub fn resume(
        &mut self,
        kept: [(BTreeMap<Sequence, LogSegment>, Sequence); 2],
        floor: Sequence,
        overdue: VecDeque<SegmentId>,
    ) {
        self.logs.iter_mut().zip(kept).for_each(|(log, (members, next))| log.resume(members, next));
        self.listable = self.logs.each_ref().map(Log::progress);
        (self.floor, self.overdue) = (floor, overdue);
    }

    /// The floor and the overdue segments, for [`Self::resume`]. None if the logs in RAM are ahead of
    /// what the journal can say of them.
    pub fn resumable(&self) -> Option<(Sequence, VecDeque<SegmentId>)> {
        (self.evacuation.is_none() && !self.is_clearing())
            .then(|| (self.floor, self.overdue.clone()))
    }

    pub fn log(&self, stream: Stream) -> &Log {
        &self.logs[stream as usize]
    }

    pub fn log_mut(&mut self, stream: Stream) -> &mut Log {
        &mut self.logs[stream as usize]
    }

    /// How to read a segment, and where its batches end, unless it is in neither log.
    pub fn codec(&self, id: SegmentId) -> Option<(Codec, u32)> {
        let (_, stream, sequence) = self.allocator.segment(id).place();
        let start = self.allocator.geometry().start(id);
        self.log(stream).codec(sequence).filter(|(codec, _)| codec.start == start)
    }

    /// A log from `address` to the end of its batch, if that is still in RAM.
    pub fn unwritten_from(&self, address: Address) -> Option<&[u8]> {
        self.logs.iter().find_map(|log| log.unwritten_from(address))
    }

    /// How often the logs have been cleared.
    pub fn clearings(&self) -> u64 {
        self.clearings
    }

    /// Whether a clearing is not yet durable.
    pub fn is_clearing(&self) -> bool {
        self.durable_clearings < self.clearings
    }

    /// Whether a key that has no index entry may have a record that recovery would find.
    pub fn is_in_doubt(&self) -> bool {
        !self.overdue.is_empty() || self.is_clearing()
    }
}

/// What clients append.
impl Logs {
    /// Appends a record that replaces the one at `old`.
    pub fn replace(
        &mut self,
        record: &Record<'_>,
        old: Option<Address>,
    ) -> Result<(Address, Entry), Busy> {
        let notes = if old.is_some() { 2 } else { 0 };
        let bytes = record.header.size_bytes() + notes * NOTE_BYTES;
        self.log_mut(Stream::New).reserve(bytes, 1 + notes, Purpose::Store)?;
        // Two records in one segment are reclaimed together.
        if let Some(old) = old.filter(|&old| !self.log(Stream::New).is_open_at(old)) {
            self.push_tombstone(record.hash, Some(old));
        }
        Ok(self.log_mut(Stream::New).push(record))
    }

    /// Appends the tombstone of a key, whose record is at `old` if that is known.
    pub fn delete(&mut self, hash: KeyHash, old: Option<Address>) -> Result<(), Busy> {
        self.log_mut(Stream::New).reserve(2 * NOTE_BYTES, 2, Purpose::Delete)?;
        self.push_tombstone(hash, old);
        Ok(())
    }

    /// Appends a tombstone that recovery found to be missing.
    pub fn append_tombstone(&mut self, tombstone: Note) -> Result<(), Busy> {
        let log = self.log_mut(Stream::New);
        log.reserve(NOTE_BYTES, 1, Purpose::Delete)?;
        log.push(&tombstone.into());
        Ok(())
    }

    /// Gives up the record at `address`, which can have no tombstone because its key is unknown.
    pub fn condemn(&mut self, address: Address) -> Result<(), Busy> {
        let (id, _) = self.allocator.geometry().locate(address);
        // Whatever supersedes the record must lie in another segment.
        self.logs.iter_mut().filter(|log| log.is_open_at(address)).try_for_each(Log::seal)?;
        self.log_mut(Stream::New).reserve(2 * NOTE_BYTES, 2, Purpose::Delete)?;
        self.protect_original(address);
        self.push_overdue(id);
        if !self.overdue.contains(&id) {
            self.overdue.push_back(id);
            self.allocator.want_reclaim();
        }
        Ok(())
    }

    /// Whether the record at `address` is a copy that a crash would undo.
    pub fn is_tentative(&self, address: Address) -> bool {
        self.evacuation.as_ref().is_some_and(|evacuation| {
            let (id, offset) = self.allocator.geometry().locate(address);
            let (_, stream, sequence) = self.allocator.segment(id).place();
            stream == Stream::Main && (Position { sequence, offset }) >= evacuation.from
        })
    }

    fn push_tombstone(&mut self, hash: KeyHash, old: Option<Address>) {
        old.inspect(|&old| self.protect_original(old));
        let target = old.map_or(Target::NONE, |old| self.allocator.record_at(old).into());
        self.log_mut(Stream::New).push(&Note::Tombstone { hash, target }.into());
    }

    /// A crash would bring back the original of a tentative copy, which no tombstone names.
    fn protect_original(&mut self, address: Address) {
        if self.is_tentative(address)
            && let Some(evacuation) = self.evacuation.as_mut().filter(|one| !one.is_noted)
        {
            evacuation.is_noted = true;
            let victim = evacuation.victim;
            let is_forgotten = is_enabled(Failpoint::OriginalForgotten);
            (!is_forgotten).then(|| self.push_overdue(victim));
        }
    }

    fn push_overdue(&mut self, id: SegmentId) {
        let start = self.allocator.record_at(self.allocator.geometry().start(id));
        self.log_mut(Stream::New).push(&Note::Overdue(start.into()).into());
    }

    /// Gives up every segment.
    pub fn clear(&mut self) {
        let ids = self.logs.iter_mut().flat_map(Log::remove_all);
        self.cleared.get_or_insert_default().extend(ids);
        self.listable = self.logs.each_ref().map(Log::progress);
        self.overdue.clear();
        self.evacuation = None;
        self.clearings += 1;
    }
}

/// What reclaim does.
impl Logs {
    /// The segment that must be reclaimed next, if there is no choice.
    pub fn overdue(&self) -> Option<SegmentId> {
        let unfinished = self.evacuation.as_ref().map(|evacuation| evacuation.victim);
        unfinished.or(self.overdue.front().copied())
    }

    /// `wanted`, or the segment that must go before it. Format 1's segments have no tombstones for
    /// replaced records, so they go oldest first.
    pub fn first_before(&self, wanted: SegmentId) -> SegmentId {
        let is_old =
            self.codec(wanted).is_some_and(|(codec, _)| codec.identity.layout.is_version_1);
        self.log(Stream::New).oldest().filter(|_| is_old).map_or(wanted, |oldest| oldest.id)
    }

    pub fn begin_evacuation(&mut self, victim: SegmentId) {
        let from = self.log(Stream::Main).head();
        self.evacuation.get_or_insert(Evacuation { victim, from, is_noted: false });
    }

    /// Appends a copy, or a tombstone that is still needed, to the main log.
    pub fn keep(&mut self, record: &Record<'_>) -> Result<(Address, Entry), Busy> {
        let [new, main] = &mut self.logs;
        main.reserve(record.header.size_bytes() + NOTE_BYTES, 2, Purpose::Reclaim)?;
        if std::mem::replace(&mut self.mark, new.current()) != self.mark
            || main.open_records() == Some(0)
        {
            main.push(&Note::Mark(self.mark).into());
        }
        Ok(main.push(record))
    }

    /// Takes the victim out of its log. The main log must be flushed up to `copied`.
    pub fn retire(&mut self, victim: SegmentId, copied: Progress) {
        let (_, stream, sequence) = self.allocator.segment(victim).place();
        self.log_mut(stream).remove(sequence);
        self.retired.push((stream, sequence));
        self.listable[Stream::Main as usize] = copied;
    }

    /// Notes that the victim's retirement is durable, and that no index entry points into it.
    pub fn end_evacuation(&mut self, victim: SegmentId) {
        self.overdue.retain(|&id| id != victim);
        self.evacuation = None;
    }
}

/// What the journal is told.
impl Logs {
    /// Seals both logs, so that the next start reads only summaries. A checkpoint must follow.
    pub fn seal(&mut self) -> Result<(), Busy> {
        self.logs.iter_mut().try_for_each(Log::seal)?;
        if self.evacuation.is_none() {
            self.listable[Stream::Main as usize] = self.log(Stream::Main).progress();
        }
        Ok(())
    }

    /// Adds to `round` what makes the changes so far durable, together with the writes that have
    /// been queued. A checkpoint may be written only once those writes are flushed.
    pub fn capture(&mut self, round: &mut RoundBuffer, scope: Scope) -> Capture {
        if scope == Scope::Checkpoint {
            self.log_mut(Stream::New).close_batch();
            self.listable[Stream::New as usize] = self.log(Stream::New).progress();
        }
        if scope == Scope::Checkpoint || self.cleared.is_some() {
            round.push(&Item::Restart { floor: self.floor });
            self.listed = Default::default();
            self.retired.clear();
        }
        Stream::BOTH.into_iter().for_each(|stream| self.list_segments(round, stream));
        self.retired
            .drain(..)
            .for_each(|(stream, sequence)| round.push(&Item::Retired(stream, sequence)));
        self.log_mut(Stream::New).commit_batch(round);
        let cleared = self.cleared.take().unwrap_or_default();
        Capture { progress: self.log(Stream::New).progress(), clearings: self.clearings, cleared }
    }

    pub fn note_durable(&mut self, capture: &Capture) {
        if capture.clearings == self.clearings {
            let listable = &mut self.listable[Stream::New as usize];
            *listable = capture.progress.max(*listable);
            self.log_mut(Stream::New).note_flushed(capture.progress.position);
        }
        self.durable_clearings = capture.clearings;
    }

    fn list_segments(&mut self, round: &mut RoundBuffer, stream: Stream) {
        let flushed = self.listable[stream as usize];
        let listed = std::mem::replace(&mut self.listed[stream as usize], flushed);
        if listed == flushed {
            return;
        }
        let (last, mut before) = (flushed.position, Sequence(0));
        let members = self.log(stream).members(listed.position.sequence..=last.sequence);
        let list = members.map(|(sequence, member)| {
            let end = if sequence == last.sequence { last.offset } else { member.end };
            let step = sequence.0 - std::mem::replace(&mut before, sequence).0;
            (step, (end as usize / BLOCK_BYTES) as u16)
        });
        let (list, next) = (list.collect(), last.sequence.next());
        round.push(&Item::Segments { stream, list, last_is_open: !flushed.is_sealed, next });
    }
}
