//! Changing a key.
//!
//! Changes are optimistic. The caller resolves a lookup, decides from what it found, and commits;
//! the commit goes through only if the index still says what the lookup saw. So no lock is held
//! across a read, and nothing is logged before it is decided.

mod edit;

use edit::Edit;
use zerocopy::IntoBytes;

use crate::barrier::Barrier;
use crate::clock::Expiry;
use crate::config::Durability;
use crate::format::compression::Compressor;
use crate::format::record::{Head, INLINE_BYTES_MAX, Kind};
use crate::hot::{Occasion, Original};
use crate::item::Want;
use crate::large::Upload;
use crate::log::Record;
use crate::lookup::Lookup;
use crate::planted::{Fault, planted};
use crate::refusal::{Refusal, busy};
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
        if !drive.service.is_up() {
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

    /// Empties a key space at `at`, or now if that has passed. It replaces a clearing that is still
    /// to come.
    pub fn clear(&self, tenant: Tenant, at: Expiry, barrier: &mut Barrier) -> Result<(), Refusal> {
        if let Some(tenants) = &self.turn.store.tenants {
            self.turn.again.set(true);
            self.turn.expect_progress();
            return tenants.clear(&self.turn.store, tenant, at, barrier);
        }
        let mut outcome = Ok(());
        for (number, drive) in self.turn.store.drives.iter().enumerate() {
            let round = drive.clear(at);
            if !drive.service.is_up() {
                // Its keys would be back after a restart.
                outcome = Err(Refusal::Failed);
            } else if self.turn.store.config.durability != Durability::Shutdown {
                barrier.add(number, round);
            }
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
