//! Writes the record of changes and the node's state to the store, and trims the record. It runs on
//! core 0.
//!
//! A round makes the outboxes' entries durable. A few of them are written as a *piece*, and more as a
//! whole page, so that a trickle of changes does not take an index entry each.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::Duration;

use windrow_engine::nonblocking::{Barrier, Worker};

use super::dropper::empty;
use super::peers::Outage;
use super::record::{PAGE_BYTES_MAX, Position, Tail};
use super::reopening::Reopening;
use super::stored::{Piece, State, StateReader, encode_page};
use super::{CatchUp, now_us, random};
use crate::storage::reserved::{Key, Writer};

/// The record may take this fraction of the devices and of the index, up to a limit.
const DEVICE_BYTES_PER_RECORD_BYTE: u64 = 50;
const RECORD_BYTES_MAX: u64 = 16 << 30;
const INDEX_ENTRIES_PER_PAGE: u64 = 32;
/// How long an entry waits for a round, if no reply waits for it.
const PERIOD_US: u64 = 50_000;
/// How long a round waits for the engine's next flush, before it asks for one.
const PATIENCE_US: u64 = 150_000;
/// A drive that takes this long to flush may have made clients give the node up.
const STALL_US: u64 = 750_000;
const SAVE_PERIOD_US: u64 = 1_000_000;
const PIECE_BYTES_MAX: usize = 1 << 10;
/// These two add up to less than the 256 slots, so a slot is reused only once its page is durable.
const PIECES_PER_PAGE_MAX: usize = 64;
const ROUNDS_MAX: usize = 128;
const TRIMS_PER_TURN: usize = 8;
/// A crash may undo the trimming of so many pages that the state has as trimmed.
const TRIMS_UNDONE_MAX: u64 = 1024;

/// Outside `Recording`, each phase waits until the one before it is durable.
enum Phase {
    Reading(StateReader),
    Reopening(Reopening),
    /// The page that was open at the crash is being written.
    Sealing,
    /// The state is being written with the new run.
    Announcing,
    Recording,
    /// The last entries are being written, and then the state that says so.
    Draining,
    Closing,
    Closed,
}

struct Round {
    number: u64,
    end: Position,
    barrier: Barrier,
    began_us: u64,
    hastened_us: Option<u64>,
}

pub struct Recorder {
    phase: Phase,
    /// As it was last saved, but for its `first`.
    state: State,
    writer: Writer,
    /// The round whose writes are not all committed, and those that wait for their flushes.
    committing: Option<Round>,
    rounds: VecDeque<Round>,
    last_round: u64,
    last_round_us: u64,
    saved_us: u64,
    must_save: bool,
    /// How much of the open page is in pieces, and in how many.
    pieced_bytes: usize,
    pieces: usize,
    next_slot: u8,
    clearings: u64,
    may_trim: bool,
    bytes_max: u64,
    pages_max: u64,
    has_warned: bool,
    spare: Vec<u8>,
}

impl Recorder {
    pub fn new(catch_up: &CatchUp) -> Self {
        let stats = catch_up.store.stats();
        Self {
            phase: Phase::Reading(StateReader::default()),
            state: State::default(),
            writer: Writer::default(),
            committing: None,
            rounds: VecDeque::new(),
            last_round: 0,
            last_round_us: 0,
            saved_us: 0,
            must_save: false,
            pieced_bytes: 0,
            pieces: 0,
            next_slot: 0,
            clearings: catch_up.store.clearings(),
            may_trim: true,
            bytes_max: (stats.device_bytes / DEVICE_BYTES_PER_RECORD_BYTE).min(RECORD_BYTES_MAX),
            pages_max: stats.index_capacity / INDEX_ENTRIES_PER_PAGE,
            has_warned: false,
            spare: Vec::with_capacity(PAGE_BYTES_MAX),
        }
    }

    /// Whether all cores have stopped, and the whole record is durable.
    pub fn is_closed(&self) -> bool {
        matches!(self.phase, Phase::Closed)
    }

    /// Since when it has waited for the flush that it has asked for longest.
    pub fn waits_since_us(&self) -> Option<u64> {
        self.rounds.front()?.hastened_us
    }

    /// Whether it waits for reclaim.
    pub fn lacks_room(&self) -> bool {
        self.writer.lacks_room
    }

    /// Does what can be done without waiting. Returns whether there may be more at once.
    pub fn poll(&mut self, catch_up: &CatchUp, worker: &Worker, now_us: u64) -> bool {
        self.finish_rounds(catch_up, worker, now_us);
        if !self.commit(worker, now_us) {
            return false;
        }
        let (last_round, is_settled) = (self.last_round, self.rounds.is_empty());
        match &mut self.phase {
            Phase::Reading(reader) => {
                let Poll::Ready(state) = reader.poll(worker) else { return false };
                self.phase = Phase::Reopening(Reopening::new(state.unwrap_or_default()));
                return true;
            }
            Phase::Reopening(reopening) => {
                let Poll::Ready(entries) = reopening.poll(worker) else { return false };
                self.state = std::mem::take(&mut reopening.state);
                self.resume(catch_up, worker, entries, now_us);
            }
            Phase::Recording if catch_up.record.have_all_stopped() => {
                self.phase = Phase::Draining;
                self.start_round(catch_up, now_us, true);
                self.seal(&mut catch_up.record.tail());
            }
            Phase::Recording => self.record(catch_up, now_us),
            _ if !is_settled => return false,
            Phase::Sealing => self.announce(catch_up, now_us),
            Phase::Draining => {
                (self.phase, self.state.is_closed, self.must_save) = (Phase::Closing, true, true);
                self.start_round(catch_up, now_us, true);
            }
            Phase::Announcing => self.phase = Phase::Recording,
            Phase::Closing | Phase::Closed => self.phase = Phase::Closed,
        }
        let is_committed = self.commit(worker, now_us);
        let has_trimmed = is_committed && self.may_trim && self.trim(catch_up, worker);
        // The engine wakes the core for a round only once it has been asked about it.
        self.finish_rounds(catch_up, worker, now_us);
        let is_between_phases = self.rounds.is_empty() && !matches!(self.phase, Phase::Recording);
        has_trimmed || (is_committed && is_between_phases) || self.last_round != last_round
    }

    /// Goes on from the end that has been found. The old run's open page takes no more entries.
    fn resume(&mut self, catch_up: &CatchUp, worker: &Worker, entries: Vec<u8>, now_us: u64) {
        let state = &mut self.state;
        {
            let tail = &mut *catch_up.record.tail();
            (tail.first, tail.emptied) = (state.first, state.emptied);
            (tail.page, tail.bytes) = (state.settled, entries);
        }
        if state.writes == 0 {
            state.first = state.settled.saturating_sub(self.pages_max);
        } else if !state.is_closed {
            state.first = state.first.saturating_sub(TRIMS_UNDONE_MAX);
        }
        let was_cleared = catch_up.store.clearings() != self.clearings;
        // No sooner, as a clearing would hide the record's end, and its positions would be used again.
        open(catch_up, worker, state, was_cleared, &mut self.writer.barrier);
        self.clearings = catch_up.store.clearings();
        let tail = &mut *catch_up.record.tail();
        // Even if it is empty: a crash in a clearing may have lost entries that a peer has read past.
        if self.state.writes > 0 && !self.state.is_closed {
            self.write_page(tail);
        }
        self.phase = Phase::Sealing;
        self.begin_silent_round(tail, now_us);
    }

    /// Nothing of the new run may be written before its state is durable.
    fn announce(&mut self, catch_up: &CatchUp, now_us: u64) {
        let page = catch_up.record.tail().page;
        if self.state.record == 0 {
            (self.state.record, self.state.start) = (random(), page);
        }
        (self.state.run, self.state.is_closed) = (random(), false);
        self.save(catch_up, now_us);
        self.phase = Phase::Announcing;
        self.begin_silent_round(&catch_up.record.tail(), now_us);
    }

    /// A round that takes no entries, and so has no number of its own.
    fn begin_silent_round(&mut self, tail: &Tail, now_us: u64) {
        self.committing = Some(Round {
            number: self.last_round,
            end: Position::start_of(tail.page),
            barrier: Barrier::default(),
            began_us: now_us,
            hastened_us: Some(now_us),
        });
    }

    fn record(&mut self, catch_up: &CatchUp, now_us: u64) {
        if self.rounds.len() >= ROUNDS_MAX {
            return;
        }
        let record = &catch_up.record;
        let is_wanted = record.is_wanted_after(self.last_round)
            || catch_up.signals.has_news()
            || catch_up.store.clearings() != self.clearings;
        if is_wanted || now_us >= self.last_round_us + PERIOD_US {
            self.start_round(catch_up, now_us, is_wanted);
        } else if record.has_bulk() {
            self.gather(catch_up);
        }
    }

    fn start_round(&mut self, catch_up: &CatchUp, now_us: u64, is_wanted: bool) {
        (self.last_round, self.last_round_us) = (catch_up.record.start_round(), now_us);
        // A witness asks for this round once it has news, which must then be saved in it.
        self.must_save |= catch_up.signals.take_news();
        // A clearing has taken the state and the pieces, and the pages too, which leaves a gap.
        let clearings = catch_up.store.clearings();
        if std::mem::replace(&mut self.clearings, clearings) != clearings {
            (self.pieced_bytes, self.must_save) = (0, true);
        }
        let is_rewritten = self.must_save && self.pieced_bytes == 0;
        self.gather(catch_up);

        let mut tail = catch_up.record.tail();
        let fresh = &tail.bytes[self.pieced_bytes..];
        // A peer that follows the record is in the open page, so it stays open after a clearing.
        let is_small = fresh.len() <= PIECE_BYTES_MAX || is_rewritten;
        if self.pieces >= PIECES_PER_PAGE_MAX || !is_small {
            self.seal(&mut tail);
        } else if !fresh.is_empty() {
            let at = Position { page: tail.page, offset: self.pieced_bytes as u32 };
            let piece = Piece { run: self.state.run, settled: tail.durable.page, at };
            self.writer.put(Key::Slot(self.next_slot), piece.encode(fresh));
            (self.pieced_bytes, self.pieces) = (tail.bytes.len(), self.pieces + 1);
            self.next_slot = self.next_slot.wrapping_add(1);
        }
        drop(tail);
        if self.must_save || now_us >= self.saved_us + SAVE_PERIOD_US {
            self.save(catch_up, now_us);
        }
        self.committing = Some(Round {
            number: self.last_round,
            end: Position::default(),
            barrier: Barrier::default(),
            began_us: now_us,
            hastened_us: is_wanted.then_some(now_us),
        });
        self.note_end(&catch_up.record.tail());
    }

    fn note_end(&mut self, tail: &Tail) {
        if let Some(round) = &mut self.committing {
            round.end = Position { page: tail.page, offset: self.pieced_bytes as u32 };
        }
    }

    /// Moves the outboxes' entries to the open page.
    fn gather(&mut self, catch_up: &CatchUp) {
        let (mut spare, tail) = (std::mem::take(&mut self.spare), &mut *catch_up.record.tail());
        catch_up.record.empty_outboxes(&mut spare, |entries| {
            if tail.bytes.len() + entries.len() > PAGE_BYTES_MAX {
                self.seal(tail);
            }
            tail.bytes.extend_from_slice(entries);
        });
        self.spare = spare;
    }

    /// Writes the open page, unless it is empty, and opens the next.
    fn seal(&mut self, tail: &mut Tail) {
        if !tail.bytes.is_empty() {
            self.write_page(tail);
        }
    }

    fn write_page(&mut self, tail: &mut Tail) {
        self.writer.put(Key::Page(tail.page), encode_page(self.state.run, &tail.bytes));
        tail.bytes.clear();
        tail.page += 1;
        (self.pieced_bytes, self.pieces) = (0, 0);
        self.note_end(tail);
    }

    /// Writes the state if it has changed, or must be written.
    fn save(&mut self, catch_up: &CatchUp, now_us: u64) {
        let (stamp, peers) = catch_up.peers().saved();
        let settled = catch_up.record.tail().durable.page;
        let is_same = (stamp, settled) == (self.state.stamp, self.state.settled)
            && peers == self.state.peers
            && matches!(self.phase, Phase::Recording);
        (self.state.stamp, self.state.settled, self.state.peers) = (stamp, settled, peers);
        self.state.emptied = catch_up.record.tail().emptied;
        self.state.is_tainted = catch_up.is_tainted.load(SeqCst);
        if std::mem::take(&mut self.must_save) || !is_same {
            self.state.save(&mut self.writer);
        }
        self.saved_us = now_us;
    }

    /// Returns whether every write so far has been committed.
    fn commit(&mut self, worker: &Worker, now_us: u64) -> bool {
        if !self.writer.poll(worker) {
            return false;
        }
        if let Some(mut round) = self.committing.take() {
            round.barrier = std::mem::take(&mut self.writer.barrier);
            let is_wanted = round.hastened_us.take().is_some();
            self.rounds.push_back(round);
            if is_wanted {
                self.hasten(worker, now_us);
            }
        }
        true
    }

    fn hasten(&mut self, worker: &Worker, now_us: u64) {
        for round in self.rounds.iter_mut().rev().take_while(|one| one.hastened_us.is_none()) {
            round.hastened_us = Some(now_us);
            worker.hasten(&round.barrier);
        }
    }

    fn finish_rounds(&mut self, catch_up: &CatchUp, worker: &Worker, now_us: u64) {
        while let Some(round) = self.rounds.front_mut() {
            let Poll::Ready(outcome) = worker.reached(&mut round.barrier) else {
                let is_overdue =
                    round.hastened_us.is_none() && now_us >= round.began_us + PATIENCE_US;
                // A core may have asked for the last round just as the timer started it.
                if is_overdue || catch_up.record.is_wanted_after(self.last_round.saturating_sub(1))
                {
                    self.hasten(worker, now_us);
                }
                return;
            };
            let Round { number, end, hastened_us, .. } = *round;
            self.rounds.pop_front();
            if std::mem::take(&mut self.writer.has_failed) || outcome.is_err() {
                self.note_failure(catch_up);
            }
            if let Some(began_us) = hastened_us.filter(|&at_us| now_us > at_us + STALL_US)
                && matches!(self.phase, Phase::Recording)
                && began_us > catch_up.signals.returned_us()
            {
                catch_up.note_outage(Outage::Stall { began_us });
            }
            if matches!(self.phase, Phase::Announcing) {
                catch_up.peers().note_record(self.state.record);
                let mut tail = catch_up.record.tail();
                (tail.id, tail.start) = (self.state.record, self.state.start);
            }
            self.may_trim |= catch_up.record.finish_round(number, end).page != end.page;
        }
    }

    /// A lost piece would go unnoticed after a crash, but a lost page is a gap that peers notice.
    fn note_failure(&mut self, catch_up: &CatchUp) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                "the store has refused part of the record of changes, so a node that is away now \
                 will return empty; check the drives, or with -M make room"
            );
        }
        // The next round writes the open page whole, and the state.
        if !catch_up.record.tail().bytes.is_empty() {
            self.pieces = PIECES_PER_PAGE_MAX;
        }
        (self.last_round_us, self.saved_us) = (0, 0);
    }

    /// Deletes the oldest pages while the record is too large. Returns whether it has deleted any.
    fn trim(&mut self, catch_up: &CatchUp, worker: &Worker) -> bool {
        let (before, settled) = (self.state.first, catch_up.record.tail().durable.page);
        for _ in 0..TRIMS_PER_TURN {
            let pages = settled.saturating_sub(self.state.first);
            self.may_trim = pages > self.pages_max
                || (pages > 0 && catch_up.store.reserved_bytes() > self.bytes_max);
            if !self.may_trim {
                break;
            }
            self.writer.delete(Key::Page(self.state.first));
            self.state.first += 1;
            if !self.writer.poll(worker) {
                break;
            }
        }
        let tail = &mut *catch_up.record.tail();
        tail.first = tail.first.max(self.state.first);
        self.state.first != before
    }
}

/// Decides from the saved state which items may be served, and whether the record goes on.
/// `was_cleared` says that a delayed clearing came due while the record's end was sought.
fn open(
    catch_up: &CatchUp,
    worker: &Worker,
    state: &mut State,
    was_cleared: bool,
    barrier: &mut Barrier,
) {
    let stats = catch_up.store.stats();
    let is_lost = state.writes == 0 && catch_up.store.reserved_bytes() > 0;
    let paused = catch_up.paused_at_us.map(|at_us| Duration::from_micros(now_us() - at_us));
    catch_up.peers().open(state, paused, catch_up.started.elapsed());
    if is_lost && catch_up.drops {
        empty(catch_up, worker, "it has lost track of which changes it has seen", barrier);
    } else if state.is_tainted && catch_up.drops && stats.missing_devices == 0 {
        empty(catch_up, worker, "a drive that had failed has missed changes", barrier);
    }
    // After a crash, an end that was lost to damage or a clearing looks like one never written.
    if !state.is_closed && (was_cleared || stats.damaged + stats.missing_devices > 0) {
        state.record = 0;
    }
    catch_up.signals.open();
}

#[cfg(test)]
mod tests {
    use windrow_engine::nonblocking::{Events, KeySpace, Now};

    use super::*;
    use crate::catch_up::testing::lone_node;
    use crate::catch_up::{Change, Entry, Kind, Node};

    #[test]
    fn a_flush_that_takes_too_long_is_an_outage() {
        let peer = Node { name: "peer:1".to_owned(), host: "peer".to_owned(), port: 1 };
        let (_folder, catch_up, mut worker) = lone_node(vec![peer]);
        let (mut recorder, mut at_us) = (Recorder::new(&catch_up), now_us());
        for (flush_us, outages) in [(0, 0), (STALL_US, 0), (STALL_US + 1, 1)] {
            let entry = Entry { kind: Kind::Change, tenant: &[], key: b"k", was_absent: false };
            let change = Change { fingerprint: Some(1), is_invalidation: true, now_us: at_us };
            let round = catch_up.record(0, entry, change);
            recorder.poll(&catch_up, &worker, at_us);
            at_us += flush_us;
            while catch_up.record.finished() < round {
                worker.poll(Now::read(), &mut Events::default());
                recorder.poll(&catch_up, &worker, at_us);
            }
            let report = catch_up.report();
            assert_eq!((report.outages, report.is_hiding), (outages, outages > 0));
        }
    }

    #[test]
    fn a_record_that_is_cleared_while_its_end_is_sought_is_replaced() {
        let (_folder, catch_up, mut worker) = lone_node(Vec::new());
        // Each recorder but the first finds the store as a crash would leave it.
        let ids = [false, false, true].map(|mut is_due| {
            let mut recorder = Recorder::new(&catch_up);
            while !matches!(recorder.phase, Phase::Recording) {
                if matches!(recorder.phase, Phase::Reopening(_)) && std::mem::take(&mut is_due) {
                    let now = worker.expiry_in(0);
                    worker.clear(KeySpace::DEFAULT, now, &mut Barrier::default()).unwrap();
                }
                worker.poll(Now::read(), &mut Events::default());
                recorder.poll(&catch_up, &worker, now_us());
            }
            catch_up.record.tail().id
        });
        assert_eq!((ids[0] == ids[1], ids[1] == ids[2]), (true, false));
    }
}
