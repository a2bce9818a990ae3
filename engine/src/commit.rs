//! Changing a key.
//!
//! Changes are optimistic. The caller resolves a lookup, decides from what it found, and commits;
//! the commit goes through only if the index still says what the lookup saw. So no lock is held
//! across a read, and nothing is logged before it is decided.

use std::task::Poll;

use zerocopy::IntoBytes;

use crate::clock::Expiry;
use crate::config::Durability;
use crate::format::compression::Compressor;
use crate::format::record::{Head, INLINE_BYTES_MAX, Kind};
use crate::format::summary::Entry;
use crate::hot::{Occasion, Original};
use crate::index::{Pointer, Slot};
use crate::lane::Lane;
use crate::large::Upload;
use crate::ledger::Charge;
use crate::log::{Busy, Record};
use crate::lookup::{Lookup, Other, Spot, Want};
use crate::partition::{Books, Partition, Replaced};
use crate::planted::{Fault, planted};
use crate::shared::Shared;
use crate::space::Claimant;
use crate::tenant::Tenant;
use crate::worker::Worker;

/// The value of a [`Change::Store`].
#[derive(Clone, Copy, Debug)]
pub enum Body<'a> {
    /// At most [`INLINE_BYTES_MAX`].
    Bytes(&'a [u8]),
    /// A finished upload for the same key.
    Upload(&'a Upload),
}

/// All of an item but its key and its value.
#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    /// The client's own bits.
    pub flags: u32,
    /// When the item goes.
    pub expiry: Expiry,
    /// Two bits of the caller's.
    pub marks: u8,
    /// None for one that has never been given out.
    pub cas: Option<u64>,
    /// The change must be as durable as a delete. This is not stored.
    pub invalidates: bool,
}

impl Attributes {
    /// With no marks, and a new CAS.
    pub fn new(flags: u32, expiry: Expiry) -> Self {
        Self { flags, expiry, marks: 0, cas: None, invalidates: false }
    }

    fn on(self, head: Head) -> Head {
        Head {
            flags: self.flags,
            expiry: self.expiry,
            marks: self.marks,
            cas: self.cas.unwrap_or(0),
            ..head
        }
    }
}

/// What to do to a key.
#[derive(Clone, Copy, Debug)]
pub enum Change<'a> {
    /// Gives it a value.
    Store(Attributes, Body<'a>),
    /// Keeps the item's value, which the lookup must have found.
    Amend(Attributes),
    /// Makes sure that it has no value.
    Delete,
}

/// Why a change was not made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The key has changed since the lookup was resolved. Resolve it, and decide again.
    Stale,
    /// There is no room yet. Try again when [`Events::retry`](crate::Events::retry) is set.
    Busy,
    /// There is no room, and none can be made.
    Full,
    /// The key's device has failed.
    Failed,
}

/// What must be durable before some changes may be acknowledged.
#[derive(Debug, Default)]
pub struct Barrier {
    /// The round to wait for, by drive.
    rounds: Vec<u64>,
}

impl Barrier {
    /// Whether there is nothing to wait for.
    pub fn is_empty(&self) -> bool {
        self.rounds.is_empty()
    }

    pub(crate) fn add(&mut self, drive: usize, round: u64) {
        if self.rounds.len() <= drive {
            self.rounds.resize(drive + 1, 0);
        }
        self.rounds[drive] = round;
    }

    pub(crate) fn poll(&mut self, store: &Shared) -> Poll<Result<(), Refusal>> {
        let mut behind = store
            .drives
            .iter()
            .zip(&self.rounds)
            .filter(|(drive, round)| !drive.rounds.has_finished(**round));
        let outcome = match behind.next() {
            None => Ok(()),
            Some((drive, _)) if drive.has_failed() => Err(Refusal::Failed),
            Some(_) => return Poll::Pending,
        };
        self.rounds.clear();
        Poll::Ready(outcome)
    }
}

impl Worker {
    /// Makes a change, if the key still is as `lookup` last resolved it. Returns the item's CAS,
    /// or 0 for a delete. The change is visible at once, and may be acknowledged when `barrier`
    /// has been [reached](Self::reached).
    pub fn commit(
        &self,
        lookup: &Lookup,
        key: &[u8],
        change: Change<'_>,
        barrier: &mut Barrier,
    ) -> Result<u64, Refusal> {
        let lane = self.lane_of(lookup.hash);
        let drive = lane.drive();
        if drive.has_failed() {
            return Err(Refusal::Failed);
        }
        // Compression and the value's checksum are the slow parts, so they come before the lock.
        let compressor = &mut *self.turn.compressor.borrow_mut();
        let compressor = lane.store().config.compress.then_some(compressor);
        let (mut record, value) = record_for(lookup, key, change, compressor);
        let attributes = match change {
            Change::Store(new, _) | Change::Amend(new) => Some(new),
            Change::Delete => None,
        };
        let number = drive.partition_of(lookup.hash);
        let partition = &drive.partitions[number];
        let mut books = partition.lock();
        let mut edit = Edit { lane, lookup, partition, books: &mut books, written: None };
        if attributes.is_some_and(|new| new.cas.is_none()) {
            // Under the lock, so that a key's CAS values rise.
            record.head.cas = drive.take_ids(1).ok_or_else(|| busy(lane))?;
        }
        let admitted = match change {
            Change::Store(_, Body::Upload(upload)) => upload.admitted,
            Change::Delete => true,
            _ => drive.allowance.admits(lookup.item().is_some_and(|old| old.reads > 0)),
        };
        let needs_flush = match change {
            Change::Amend(_) if lookup.found().is_some_and(|old| old.head == record.head) => {
                edit.entry().map(|_| true)?
            }
            Change::Store(_, body) if admitted => {
                edit.store(&mut record, body, value).map(|()| true)?
            }
            Change::Amend(_) if admitted => edit.amend(&mut record).map(|()| true)?,
            _ if !admitted && planted(Fault::UnadmittedKeepsOld) => false,
            // A value that the write budget keeps out is as if stored, and evicted at once.
            _ => edit.delete(&record_for(lookup, key, Change::Delete, None).0)?,
        };
        let written = edit.written;
        partition.publish(&books);
        drop(books);
        match written {
            Some(spot) => {
                let original = Original { spot, head: &record.head, key, value };
                lane.store().hot.offer(lookup.hash, &original, Occasion::Write);
            }
            None => lane.counters().unadmitted.add((!admitted).into()),
        }
        self.turn.again.set(true);

        let durability = lane.store().config.durability;
        if needs_flush && durability != Durability::Shutdown {
            if durability == Durability::Always || attributes.is_none_or(|new| new.invalidates) {
                barrier.add(lane.number(), drive.rounds.ask_for_flush(1 << number));
                drive.writer_bell.ring();
            } else if drive.rounds.mark_dirty(number) {
                drive.writer_bell.ring();
            }
        }
        Ok(record.head.cas)
    }

    /// Adds to `barrier` every change that any core has made so far, whatever the durability.
    pub fn flush(&self, barrier: &mut Barrier) {
        for (number, drive) in self.turn.store.drives.iter().enumerate() {
            barrier.add(number, drive.rounds.ask_for_flush(u64::MAX));
            drive.writer_bell.ring();
        }
    }

    /// Empties a key space at `at`, or now if that has passed. It replaces a clearing that is still
    /// to come.
    pub fn clear(&self, tenant: Tenant, at: Expiry, barrier: &mut Barrier) -> Result<(), Refusal> {
        if let Some(tenants) = &self.turn.store.tenants {
            self.turn.again.set(true);
            self.turn.expect_progress();
            return tenants.clear(&self.turn.store, tenant, at, barrier);
        }
        for (number, drive) in self.turn.store.drives.iter().enumerate() {
            let round = drive.clear(at);
            if self.turn.store.config.durability != Durability::Shutdown && !drive.has_failed() {
                barrier.add(number, round);
            }
        }
        // A failed drive's keys would be back after a restart.
        let failed = self.turn.store.drives.iter().any(|drive| drive.has_failed());
        if failed { Err(Refusal::Failed) } else { Ok(()) }
    }

    /// Whether the changes behind `barrier` may be acknowledged. If so, or if they never may, it
    /// is emptied. Otherwise ask again when [`Events::retry`](crate::Events::retry) is set.
    pub fn reached(&self, barrier: &mut Barrier) -> Poll<Result<(), Refusal>> {
        let outcome = barrier.poll(&self.turn.store);
        if outcome.is_pending() {
            self.turn.expect_progress();
        }
        outcome
    }
}

/// The record that a change would append, but for a new CAS, and its value before compression.
fn record_for<'a>(
    lookup: &'a Lookup,
    key: &'a [u8],
    change: Change<'a>,
    compressor: Option<&'a mut Compressor>,
) -> (Record<'a>, &'a [u8]) {
    let (new, value, chunks) = match change {
        Change::Store(new, Body::Bytes(value)) => {
            assert!(value.len() <= INLINE_BYTES_MAX, "a longer value must be uploaded");
            (new, value, None)
        }
        Change::Store(new, Body::Upload(upload)) => {
            let chunks = upload.finished_for(lookup.hash);
            (new, chunks.as_bytes(), Some(*chunks))
        }
        Change::Amend(new) => {
            assert!(lookup.want() != Want::Head && lookup.item().is_some(), "the value is needed");
            let found = lookup.found().expect("there is an item");
            (new, found.value(), found.chunks)
        }
        Change::Delete => (Attributes::new(0, Expiry::NEVER), &[][..], None),
    };
    let kind = match (change, chunks) {
        (Change::Delete, _) => Kind::Tombstone,
        (_, Some(_)) => Kind::Large,
        (_, None) => Kind::Value,
    };
    let record = Record::new(lookup.hash, kind, key, value, compressor);
    let head = Head { tenant: lookup.tenant().id, ..new.on(record.head) };
    (Record { head, chunks, ..record }, value)
}

/// One change, under its partition's lock.
struct Edit<'a> {
    lane: &'a Lane,
    lookup: &'a Lookup,
    partition: &'a Partition,
    books: &'a mut Books,
    /// Where the key's new record is.
    written: Option<Spot>,
}

impl Edit<'_> {
    fn store(
        &mut self,
        record: &mut Record<'_>,
        body: Body<'_>,
        value: &[u8],
    ) -> Result<(), Refusal> {
        let old = self.entry()?;
        if let Body::Upload(upload) = body
            && upload.was_evicted(self.partition, self.books)
        {
            return Err(Refusal::Full);
        }
        // A new value has yet to be read.
        self.replace(old.map(|(slot, _)| (slot, 0)), record)?;
        let value_bytes = record.chunks.map_or(value.len() as u64, |all| all.value_bytes());
        self.lane.counters().stores.add(1);
        self.lane.counters().stored_bytes.add(record.key.len() as u64 + value_bytes);
        Ok(())
    }

    fn amend(&mut self, record: &mut Record<'_>) -> Result<(), Refusal> {
        let old = self.entry()?;
        self.replace(old.map(|(slot, pointer)| (slot, pointer.reads)), record)
    }

    /// Returns whether the partition must be flushed for the key to stay gone.
    fn delete(&mut self, tombstone: &Record<'_>) -> Result<bool, Refusal> {
        let (old, drive) = (self.entry()?, self.lane.drive());
        // A key that is not in the index may still be in the log, if it was evicted only just now.
        let exposed = self.books.log.flushed_tail() < self.books.cover.tail;
        if old.is_some() || (exposed && !planted(Fault::MissWritesNoTombstone)) {
            self.books
                .log
                .append(drive, tombstone, Claimant::Delete)
                .map_err(|Busy| busy(self.lane))?;
            self.books.cover.position = self.books.log.head();
        }
        if let (Some((slot, pointer)), Some(found)) = (old, self.lookup.found()) {
            self.partition.remove(
                self.books,
                drive,
                slot,
                pointer.address,
                found.charge(self.lookup.hash),
            );
        }
        Ok(self.books.log.flushed() < self.books.cover.position)
    }

    /// `slot` is the key's entry, with its count of reads.
    fn replace(
        &mut self,
        slot: Option<(Slot, u8)>,
        record: &mut Record<'_>,
    ) -> Result<(), Refusal> {
        let drive = self.lane.drive();
        if !self.lane.store().config.evict {
            // An upload's chunks were admitted as they came.
            let new = Charge::of(&Entry::new(record.hash, &record.head, None, 0)).tally().bytes;
            let old =
                self.lookup.found().map_or(0, |found| found.charge(record.hash).tally().bytes);
            let growth_bytes = if record.chunks.is_some() { 0 } else { new.saturating_sub(old) };
            admit(self.lane, growth_bytes)?;
        }

        let old = slot.zip(self.lookup.found()).map(|((slot, reads), found)| Replaced {
            slot,
            reads,
            address: found.spot.address,
            charge: found.charge(record.hash),
        });
        // Floors move under this lock, and tenants are deleted under it.
        let tab = drive.tab(record.head.tenant);
        if let Some(tab) = &tab {
            self.check_tenant()?;
            if !tab.could_hold(Charge::of(&Entry::new(record.hash, &record.head, record.chunks, 0)))
            {
                return Err(Refusal::Full);
            }
        }
        let put = self.partition.put(self.books, drive, record, old, Claimant::Store, tab);
        let address = put.map_err(|Busy| no_room(self.lane, self.partition, self.books))?;
        self.written = Some(Spot::at(self.lane, address));
        if old.is_none() && self.partition.index.is_crowded() {
            drive.want_reclaim();
        }
        Ok(())
    }

    /// Refuses a change whose tenant has been deleted, or has given up the item that was seen.
    fn check_tenant(&self) -> Result<(), Refusal> {
        let (drive, tenant) = (self.lane.drive(), self.lookup.tenant());
        let Some(tenants) = &drive.tenants else { return Ok(()) };
        let seen = self.lookup.found().filter(|_| self.lookup.item().is_some());
        if !tenants.is_current(tenant) {
            Err(Refusal::Full)
        } else if seen.is_some_and(|seen| self.partition.hides(drive, tenant.id, seen.spot.address))
        {
            Err(Refusal::Stale)
        } else {
            Ok(())
        }
    }

    /// The key's entry, if the index is as the lookup saw it.
    fn entry(&mut self) -> Result<Option<(Slot, Pointer)>, Refusal> {
        self.check_tenant()?;
        let candidates = self.partition.index.candidates(self.lookup.hash);
        let spot = |pointer: &Pointer| Spot::of(self.lane, *pointer);
        if let Some(found) = self.lookup.found() {
            let entry = candidates.into_iter().find(|(_, pointer)| spot(pointer) == found.spot);
            return entry.map(Some).ok_or(Refusal::Stale);
        }
        if candidates.iter().any(|(_, pointer)| self.lookup.verdict_on(spot(pointer)).is_none()) {
            self.lookup.skips_hidden.set(false);
            return Err(Refusal::Stale);
        }
        // An entry that cannot be read may be this key's, and a key must never have two.
        for (slot, pointer) in candidates {
            if self.lookup.verdict_on(spot(&pointer)) == Some(Other::Unreadable) {
                let guess = Charge::guess(pointer);
                self.partition.remove(self.books, self.lane.drive(), slot, pointer.address, guess);
                self.books.cover_unknown_key();
            }
        }
        Ok(None)
    }
}

/// Refuses what a drive that may not evict has no room for.
pub(crate) fn admit(lane: &Lane, growth_bytes: u64) -> Result<(), Refusal> {
    let drive = lane.drive();
    if lane.store().config.evict || drive.fullness.admits(drive, growth_bytes) {
        Ok(())
    } else {
        Err(Refusal::Full)
    }
}

/// The refusal for a record that [`Partition::put`] did not take.
pub(crate) fn no_room(lane: &Lane, partition: &Partition, books: &mut Books) -> Refusal {
    let index_is_full = !lane.store().config.evict
        && books.refused_key
        && !books.reclaiming
        && !partition.is_worth_sweeping(books, lane.seconds());
    if index_is_full {
        books.refused_key = false;
        return Refusal::Full;
    }
    busy(lane)
}

/// Refuses for now, and sees to it that room is made and the core is told.
pub(crate) fn busy(lane: &Lane) -> Refusal {
    let drive = lane.drive();
    if drive.fullness.is_wedged() {
        return Refusal::Full;
    }
    drive.fullness.starve();
    drive.want_reclaim();
    lane.turn.expect_progress();
    Refusal::Busy
}
