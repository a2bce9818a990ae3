//! Changing a key.
//!
//! Changes are optimistic. The caller resolves a lookup, decides from what it found, and commits;
//! the commit goes through only if the index still says what the lookup saw. So no lock is held
//! across a read, and nothing is logged before it is decided.

mod edit;

use edit::{Edit, Reason};

use crate::base::clock::Expiry;
use crate::base::failpoint::{Failpoint, is_enabled};
use crate::cache::{OfferedOn, RecordView};
use crate::format::RecordId;
use crate::format::compression::Compressor;
use crate::format::record::{INLINE_BYTES_MAX, Kind, RecordHeader};
use crate::index::Reads;
use crate::log::Record;
use crate::log::contents::Want;
use crate::ops::barrier::Barrier;
use crate::ops::large::Upload;
use crate::ops::lookup::Lookup;
use crate::ops::refusal::Refusal;
use crate::state::context::DriveContext;

/// A longer value in the reserved key space is not worth its room in the hot cache.
const RESERVED_CACHED_BYTES_MAX: usize = 2 << 10;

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
    if !cx.drive().is_serving() {
        return Err(Refusal::Failed);
    }
    let (new, body) = match change {
        Change::Store(new, body) => (new, Some(body)),
        Change::Amend(new) => (new, None),
        Change::Delete => return delete(cx, lookup, barrier).map(|()| 0),
    };
    let has_expired = new.expiry.has_passed(cx.seconds());
    if body.is_none()
        && let Some(item) = lookup.item()
        && (new.flags, new.marks, new.cas) == (item.flags, item.marks, Some(item.cas))
    {
        if has_expired {
            return delete(cx, lookup, barrier).map(|()| item.cas);
        }
        let mut edit = Edit::begin(cx, lookup)?;
        if edit.touch(new.expiry) {
            edit.finish(new.invalidates, barrier);
            return Ok(item.cas);
        }
    }

    let (reason, is_admitted) = match body {
        Some(Body::Upload(upload)) => (Reason::Store(Some(upload)), upload.admitted),
        Some(_) if lookup.is_reserved() => (Reason::Store(None), true),
        _ => (
            body.map_or(Reason::Amend, |_| Reason::Store(None)),
            cx.drive()
                .writes()
                .budget()
                .admits(lookup.found().is_some_and(|old| old.reads > Reads::None)),
        ),
    };
    // A value that a clearing has overtaken counts as stored before it. That cannot be said once the
    // key has a newer value, so the write below refuses it then.
    let is_overtaken = lookup.found().is_none()
        && matches!(body, Some(Body::Upload(upload)) if upload.was_cleared());
    if !is_admitted || is_overtaken {
        // A value that the write budget rejects is treated as stored and evicted at once, so the
        // old value is deleted.
        let mut edit = Edit::begin(cx, lookup)?;
        let cas = new.cas.map_or_else(|| edit.take_id(), Ok)?;
        if !is_enabled(Failpoint::UnadmittedKeepsOld) {
            edit.delete()?;
        }
        edit.finish(new.invalidates || has_expired, barrier);
        cx.counters().unadmitted.add((!is_admitted).into());
        return Ok(cas);
    }

    // Compression, encryption and the value's checksum are the slow parts, so they come before the
    // lock.
    let (mut compressor, mut buffer) = (cx.core().compressor(), cx.core().encryption_buffer());
    let (record, value) = record_for(lookup, key, new, body, compressor.as_deref_mut());
    let mut record = cx.core().encrypt(record, &mut buffer).ok_or(Refusal::Full)?;
    let mut edit = Edit::begin(cx, lookup)?;
    let written = edit.write(&mut record, new.cas.is_none(), reason)?;
    edit.finish(new.invalidates || has_expired, barrier);
    if lookup.is_reserved() {
        if value.len() <= RESERVED_CACHED_BYTES_MAX {
            offer(cx, written, &record, (key, value), OfferedOn::Write);
        }
        return Ok(record.header.cas);
    }
    let is_load = lookup.found().is_none() && cx.core().note_new_key();
    offer(
        cx,
        written,
        &record,
        (key, value),
        if is_load { OfferedOn::Load } else { OfferedOn::Write },
    );
    if let Some(body) = body {
        let value_bytes = match body {
            Body::Bytes(value) => value.len() as u64,
            Body::Upload(upload) => upload.large().chunks.value_bytes() - upload.kept_bytes(),
        };
        cx.counters().stores.add(1);
        cx.counters().stored_bytes.add(key.len() as u64 + value_bytes);
    }
    Ok(record.header.cas)
}

/// Writes the tenant's item that a client has just read again, if that keeps it from being evicted.
/// The record says nothing new, so nobody waits for it to be durable. Returns false if the log has
/// no room for it yet.
pub(crate) fn renew(cx: &DriveContext, lookup: &Lookup, key: &[u8]) -> bool {
    let (Some(tenants), Some(found)) = (cx.store().tenants(), lookup.found()) else { return true };
    if lookup.want() == Want::Hit
        && tenants.renews(found.header.tenant, found.charge(lookup.hash).serial)
        && !tenants.are_renewals_paused()
        && cx.drive().writes().budget().admits(true)
        && let Some(item) = lookup.item()
    {
        let (mut compressor, mut buffer) = (cx.core().compressor(), cx.core().encryption_buffer());
        let (record, value) =
            record_for(lookup, key, item.attributes(), None, compressor.as_deref_mut());
        let Some(mut record) = cx.core().encrypt(record, &mut buffer) else { return true };
        let write = |mut edit: Edit<'_>| edit.write(&mut record, false, Reason::Renewal);
        match Edit::begin(cx, lookup).and_then(write) {
            Ok(written) => offer(cx, written, &record, (key, value), OfferedOn::Write),
            Err(refusal) => return refusal != Refusal::Busy,
        }
    }
    true
}

fn delete(cx: &DriveContext, lookup: &Lookup, barrier: &mut Barrier) -> Result<(), Refusal> {
    let mut edit = Edit::begin(cx, lookup)?;
    edit.delete()?;
    edit.finish(true, barrier);
    Ok(())
}

fn offer(
    cx: &DriveContext,
    record_id: RecordId,
    record: &Record<'_>,
    (key, value): (&[u8], &[u8]),
    occasion: OfferedOn,
) {
    let original = RecordView { record_id, header: &record.header, key, value };
    cx.store().hot_cache().offer(record.hash, &original, occasion);
}

/// The record for `body`, or else for the value that the lookup found, without any new CAS yet.
/// Also returns its value before compression.
fn record_for<'a>(
    lookup: &'a Lookup,
    key: &'a [u8],
    new: Attributes,
    body: Option<Body<'a>>,
    compressor: Option<&'a mut Compressor>,
) -> (Record<'a>, &'a [u8]) {
    let (value, chunks) = match body {
        Some(Body::Bytes(value)) => {
            assert!(value.len() <= INLINE_BYTES_MAX, "a longer value must be uploaded");
            (value, None)
        }
        Some(Body::Upload(upload)) => {
            let chunks = upload.finished_for(lookup.hash);
            (chunks.encoded(), Some(*chunks))
        }
        None => {
            assert!(
                lookup.want() != Want::Header && lookup.item().is_some(),
                "the value is needed"
            );
            let found = lookup.found().expect("there is an item");
            (found.value(), found.chunks)
        }
    };
    // Recovery and key scans read a manifest as it is stored.
    let record = match chunks {
        Some(_) => Record::new(lookup.hash, Kind::Large, key, value, None),
        None => Record::new(lookup.hash, Kind::Value, key, value, compressor),
    };
    let header = RecordHeader { tenant: lookup.space().id, ..new.apply_to(record.header) };
    (Record { header, chunks, ..record }, value)
}
