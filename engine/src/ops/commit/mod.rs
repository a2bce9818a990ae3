//! Changing a key.
//!
//! Changes are optimistic. The caller resolves a lookup, decides from what it found, and commits;
//! the commit goes through only if the index still says what the lookup saw. So no lock is held
//! across a read, and nothing is logged before it is decided.

mod edit;

use edit::Edit;
use zerocopy::IntoBytes;

use crate::base::clock::Expiry;
use crate::base::config::Durability;
use crate::base::failpoint::{Failpoint, is_enabled};
use crate::cache::{OfferedOn, RecordView};
use crate::format::compression::Compressor;
use crate::format::record::{INLINE_BYTES_MAX, Kind, RecordHeader};
use crate::log::Record;
use crate::log::contents::Want;
use crate::ops::barrier::Barrier;
use crate::ops::large::Upload;
use crate::ops::lookup::Lookup;
use crate::ops::refusal::{Refusal, request_room};
use crate::state::context::DriveContext;

/// The value of a [`Change::Store`].
#[derive(Clone, Copy, Debug)]
pub enum Body<'a> {
    /// At most [`INLINE_BYTES_MAX`].
    Bytes(&'a [u8]),
    /// A finished upload for the same key.
    Upload(&'a Upload),
}

/// Everything about an item except its key and its value.
#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    /// The client's opaque flags.
    pub flags: u32,
    /// When the item expires.
    pub expiry: Expiry,
    /// Two opaque bits for the caller.
    pub marks: u8,
    /// The CAS to store, or none to assign a new one.
    pub cas: Option<u64>,
    /// The change must be as durable as a delete. This is not stored.
    pub invalidates: bool,
}

impl Attributes {
    /// Attributes with no marks and a new CAS.
    pub fn new(flags: u32, expiry: Expiry) -> Self {
        Self { flags, expiry, marks: 0, cas: None, invalidates: false }
    }

    fn apply_to(self, header: RecordHeader) -> RecordHeader {
        RecordHeader {
            flags: self.flags,
            expiry: self.expiry,
            marks: self.marks,
            cas: self.cas.unwrap_or(0),
            ..header
        }
    }
}

/// What to do to a key.
#[derive(Clone, Copy, Debug)]
pub enum Change<'a> {
    /// Gives the key a value.
    Store(Attributes, Body<'a>),
    /// Changes the item's attributes and keeps its value, which the lookup must have read.
    Amend(Attributes),
    /// Makes sure that the key has no value.
    Delete,
}

/// Makes a change, if the key still is as `lookup` last resolved it. Returns the item's CAS, or 0
/// for a delete.
pub(crate) fn commit(
    cx: &DriveContext,
    lookup: &Lookup,
    key: &[u8],
    change: Change<'_>,
    barrier: &mut Barrier,
) -> Result<u64, Refusal> {
    let drive = cx.drive();
    if !drive.is_serving() {
        return Err(Refusal::Failed);
    }
    // Compression and the value's checksum are the slow parts, so they come before the lock.
    let mut compressor = cx.core().compressor();
    let (mut record, value) = record_for(lookup, key, change, compressor.as_deref_mut());
    let attributes = match change {
        Change::Store(new, _) | Change::Amend(new) => Some(new),
        Change::Delete => None,
    };
    let number = drive.partition_of(lookup.hash);
    let partition = &drive.partitions()[number];
    let mut edit = Edit { cx, lookup, partition, guard: partition.lock(), written: None };
    if attributes.is_some_and(|new| new.cas.is_none()) {
        // Under the lock, so that a key's CAS values rise.
        record.header.cas = drive.ids().take(1).ok_or_else(|| request_room(cx))?;
    }
    let admitted = match change {
        Change::Store(_, Body::Upload(upload)) => upload.admitted,
        Change::Delete => true,
        _ => drive.writes().budget().admits(lookup.item().is_some_and(|old| old.reads > 0)),
    };
    let needs_flush = match change {
        Change::Amend(_) if lookup.found().is_some_and(|old| old.header == record.header) => {
            edit.validate().map(|_| true)?
        }
        Change::Store(_, body) if admitted => {
            edit.store(&mut record, body, value).map(|()| true)?
        }
        Change::Amend(_) if admitted => edit.amend(&mut record).map(|()| true)?,
        _ if !admitted && is_enabled(Failpoint::UnadmittedKeepsOld) => false,
        // A value that the write budget rejects is treated as stored and evicted at once, so the
        // old value is deleted.
        _ => edit.delete(&record_for(lookup, key, Change::Delete, None).0)?,
    };
    let written = edit.written;
    drop(edit);
    match written {
        Some(record_id) => {
            let original = RecordView { record_id, header: &record.header, key, value };
            cx.store().hot_cache().offer(lookup.hash, &original, OfferedOn::Write);
        }
        None => cx.counters().unadmitted.add((!admitted).into()),
    }
    cx.core().stay_awake();

    let durability = cx.store().config().durability;
    if needs_flush && durability != Durability::Shutdown {
        if durability == Durability::Always || attributes.is_none_or(|new| new.invalidates) {
            barrier.add(cx.number(), drive.group_commit().ask_for_flush(1 << number));
        } else {
            drive.group_commit().mark_dirty(number);
        }
    }
    Ok(record.header.cas)
}

/// The record that a change would append, without any new CAS yet, and its value before
/// compression.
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
            assert!(
                lookup.want() != Want::Header && lookup.item().is_some(),
                "the value is needed"
            );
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
    let header = RecordHeader { tenant: lookup.space().id, ..new.apply_to(record.header) };
    (Record { header, chunks, ..record }, value)
}
