//! Writes a large value's chunks.

use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};

use super::{Encoded, Large, Pinned};
use crate::base::hash::KeyHash;
use crate::base::ids::KeySpace;
use crate::format::manifest::{CHUNK_BYTES, Chunks};
use crate::format::record::{Kind, PREFIX_BYTES_MAX, VALUE_BYTES_MAX};
use crate::index::Reads;
use crate::log::allocator::Purpose;
use crate::log::{Busy, Record};
use crate::ops::lookup::Found;
use crate::ops::refusal::{Refusal, check_index_room, check_room, no_room, request_room};
use crate::state::context::DriveContext;
use crate::state::live_data::Charge;
use crate::state::partition::{Pin, Removal, Use};
use crate::state::tenant::Origin;

/// Nearly every match of a tag is by chance, and a value of very many chunks seldom has none.
const ID_RETRIES_MAX: usize = 4;

/// The item whose place an upload is meant to take.
#[derive(Clone, Copy)]
pub(crate) struct Replacing<'a> {
    pub found: &'a Found,
    /// The new value starts with the old one.
    pub appends: bool,
}

/// A large value that is being written. Once it is finished, commit it as a
/// [`Body`](crate::nonblocking::Body).
#[derive(Debug)]
pub struct Upload {
    pinned: Pinned,
    space: KeySpace,
    large: Large,
    /// How many of its chunks it shares with the value that it extends, and how many it has so far.
    kept: u64,
    written: u64,
    /// What a store that does not evict has granted it for good, and until the old value is dead.
    growth_bytes: u64,
    replacing_bytes: u64,
    /// How often the partition had been cleared when the upload began.
    clearings: u64,
    /// False if the write budget rejected the value. Its chunks are then not written.
    pub(crate) admitted: bool,
    is_committed: AtomicBool,
}

/// An [`Upload`] during a handover.
#[derive(Debug, Serialize, Deserialize)]
pub struct SuspendedUpload {
    large: Encoded,
    written: u64,
    growth_bytes: u64,
    replacing_bytes: u64,
    admitted: bool,
    was_cleared: bool,
}

impl Upload {
    /// The exact length of what [`Worker::upload`](crate::nonblocking::Worker::upload) takes next,
    /// or 0 once the value is complete.
    pub fn wants_bytes(&self) -> usize {
        self.large.chunks.bytes_in(self.written)
    }

    /// How much of the start of the old value an append keeps. The upload takes only the rest.
    pub fn kept_bytes(&self) -> u64 {
        self.kept * CHUNK_BYTES as u64
    }

    /// The value, which can be read back while the upload lasts.
    pub fn large(&self) -> Large {
        self.large
    }

    /// Keeps its chunks for a program that takes the store over. It must not be an append's.
    pub fn suspend(self) -> SuspendedUpload {
        assert_eq!(self.commit(), 0, "an append starts over instead");
        let Self { written, growth_bytes, replacing_bytes, admitted, .. } = self;
        let was_cleared = self.pinned.partition().lock().logs().clearings() != self.clearings;
        let large = self.large.encode();
        SuspendedUpload { large, written, growth_bytes, replacing_bytes, admitted, was_cleared }
    }

    pub(crate) fn resume(
        drives: &[DriveContext],
        space: KeySpace,
        suspended: &SuspendedUpload,
    ) -> Option<Self> {
        let SuspendedUpload { written, growth_bytes, replacing_bytes, admitted, .. } = *suspended;
        let (large @ Large { hash, chunks }, cx) = suspended.large.decode(drives)?;
        let partition = cx.drive().partition(hash);
        let mut guard = partition.lock();
        let account = partition.lock_account(space.id);
        account
            .is_none_or(|mut account| account.begin_upload(chunks.value_bytes()))
            .then_some(())?;
        cx.drive().fullness().resume_replacing(replacing_bytes);
        Some(Self {
            pinned: Pinned::new(
                cx,
                &mut guard,
                Pin { hash, chunks, usage: Use::Upload, growth_bytes },
            ),
            space,
            large,
            kept: 0,
            written,
            growth_bytes,
            replacing_bytes,
            clearings: if suspended.was_cleared { u64::MAX } else { guard.logs().clearings() },
            admitted,
            is_committed: AtomicBool::new(false),
        })
    }

    /// `hash` is that of the key, and `cx` is for the key's drive.
    pub(crate) fn begin(
        cx: &DriveContext,
        (space, hash): (KeySpace, KeyHash),
        value_bytes: u64,
        replacing: Option<Replacing<'_>>,
    ) -> Result<Self, Refusal> {
        let (drive, partition) = (cx.drive(), cx.drive().partition(hash));
        if !drive.is_serving() {
            return Err(Refusal::Failed);
        }
        // A deleted tenant's id may be another's by now, whose quota the upload would take.
        let is_deleted = cx.store().tenants().is_some_and(|tenants| !tenants.is_current(space));
        if is_deleted || value_bytes > VALUE_BYTES_MAX.min(drive.geometry().size_bytes / 4) {
            return Err(Refusal::Full);
        }
        let mut guard = partition.lock();
        let appends_to = replacing.filter(|old| old.appends).map(|old| old.found);
        if let Some(found) = appends_to {
            // Appends take turns, as all but one of those that ran together would be in vain.
            if guard.pins().is_extending(hash) {
                cx.core().wake_on_progress();
                return Err(Refusal::Busy);
            }
            guard.entry_of(hash, found.record_id, found.charge(hash)).ok_or(Refusal::Conflict)?;
        }
        let base = appends_to.and_then(|found| found.chunks);
        let kept = base.map_or(0, |base| base.reusable());
        let fresh_bytes = value_bytes - kept * CHUNK_BYTES as u64;
        let (growth_bytes, replacing_bytes) =
            room_for(cx, hash, (value_bytes, fresh_bytes), replacing)?;
        // The chunks of the old value give their entries back, once reclaim meets them.
        let old_entries =
            replacing.map_or(0, |old| 1 + old.found.chunks.map_or(0, |old| old.count()));
        let entries = 1 + Chunks::count_for(value_bytes);
        check_index_room(cx, &mut guard, entries.saturating_sub(old_entries))?;
        let first_id = take_ids(cx, hash, Chunks::count_for(fresh_bytes));
        let first_id = first_id.ok_or_else(|| request_room(cx, Purpose::Reclaim))?;
        let chunks = match base {
            Some(base) => base.extended(first_id, value_bytes),
            None => Chunks::new(first_id, value_bytes),
        };
        if replacing_bytes > 0 {
            let fullness = drive.fullness();
            let begun =
                fullness.begin_replacing(replacing_bytes, drive.packed_bytes(), drive.log_bytes());
            cx.core().wake_on_progress();
            begun.map_err(|may_wait| if may_wait { Refusal::Busy } else { Refusal::Full })?;
        }
        if partition
            .lock_account(space.id)
            .is_some_and(|mut account| !account.begin_upload(fresh_bytes))
        {
            drive.fullness().end_replacing(replacing_bytes);
            return Err(Refusal::Full);
        }
        let usage = if appends_to.is_some() { Use::Extension } else { Use::Upload };
        Ok(Self {
            pinned: Pinned::new(cx, &mut guard, Pin { hash, chunks, usage, growth_bytes }),
            space,
            large: Large { hash, chunks },
            kept,
            written: kept,
            growth_bytes,
            replacing_bytes,
            clearings: guard.logs().clearings(),
            admitted: drive.writes().budget().admits(false),
            is_committed: AtomicBool::new(false),
        })
    }

    /// Appends the next chunk.
    pub(crate) fn append(&mut self, cx: &DriveContext, value: &[u8]) -> Result<(), Refusal> {
        assert!((1..=CHUNK_BYTES).contains(&value.len()) && value.len() == self.wants_bytes());
        let (hash, drive) = (self.large.hash, cx.drive());
        if !drive.is_serving() {
            return Err(Refusal::Failed);
        }
        if self.admitted {
            let (key, mut compressor) = (&hash.to_bytes(), cx.core().compressor());
            let mut record = Record::new(hash, Kind::Chunk, key, value, compressor.as_deref_mut());
            (record.header.tenant, record.header.cas) =
                (self.space.id, self.large.chunks.id(self.written));
            // A deleted tenant's id may have another tenant's key by now.
            let is_current = cx.store().tenants().is_none_or(|all| all.is_current(self.space));
            let mut buffer = cx.core().encryption_buffer();
            let record = cx
                .core()
                .encrypt(record, &mut buffer)
                .filter(|_| is_current)
                .ok_or(Refusal::Full)?;
            let mut guard = drive.partition(hash).lock();
            guard
                .put(&record, None, Reads::None, Origin::Client)
                .map_err(|Busy| no_room(cx, &mut guard))?;
            // A tenant is charged for its chunks' index entries, and their number is derived from
            // the size. So with tenants the size must stay uncompressed.
            if cx.store().tenants().is_none() {
                self.large.chunks.note_saving(value.len() - record.value.len());
            }
            cx.core().stay_awake();
        }
        self.written += 1;
        Ok(())
    }

    pub(crate) fn finished_for(&self, hash: KeyHash) -> &Chunks {
        assert!(self.wants_bytes() == 0 && self.large.hash == hash, "unfinished, or another key's");
        &self.large.chunks
    }

    pub(crate) fn growth_bytes(&self) -> u64 {
        self.growth_bytes
    }

    /// Notes that a manifest names the chunks. Returns how many of them the old value had too.
    pub(crate) fn commit(&self) -> u64 {
        self.is_committed.store(true, Ordering::Relaxed);
        self.kept
    }

    /// Whether a clearing has taken a chunk.
    pub(crate) fn was_cleared(&self) -> bool {
        self.has_lost_chunk() && self.pinned.partition().lock().logs().clearings() != self.clearings
    }

    pub(crate) fn has_lost_chunk(&self) -> bool {
        !self.pinned.partition().has_chunks(self.large.hash, &self.large.chunks)
    }
}

/// The first id for `count` new chunks of a key. Recovery tells a key's chunks apart by the low half
/// of their ids, so those that may repeat an indexed chunk's are passed over.
fn take_ids(cx: &DriveContext, hash: KeyHash, count: u64) -> Option<u64> {
    let index = cx.drive().partition(hash).index();
    let may_repeat = |id| index.search(hash.of_chunk(id), |_, _| Some(())).is_some();
    let mut first = cx.drive().ids().take(count)?;
    for _ in 0..ID_RETRIES_MAX {
        if !(first..first + count).any(may_repeat) {
            break;
        }
        first = cx.drive().ids().take(count)?;
    }
    Some(first)
}

/// In a store that does not evict: by how much a value will grow the live data, and how much more
/// its fresh chunks take until the old value is dead.
fn room_for(
    cx: &DriveContext,
    hash: KeyHash,
    (value_bytes, fresh_bytes): (u64, u64),
    replacing: Option<Replacing<'_>>,
) -> Result<(u64, u64), Refusal> {
    if cx.store().config().evict {
        return Ok((0, 0));
    }
    let packed = |charge: Charge| charge.totals().packed_bytes(cx.drive().geometry().segment_bytes);
    let packed_value = |bytes| {
        let size_bytes = Chunks::new(0, bytes).size_bytes() as usize + PREFIX_BYTES_MAX;
        packed(Charge { size_bytes: size_bytes as u32, ..Charge::NONE })
    };
    let old_bytes = replacing.map_or(0, |Replacing { found, .. }| match found.chunks {
        Some(chunks) => packed_value(chunks.value_bytes()),
        None => packed(found.charge(hash)),
    });
    let growth_bytes = packed_value(value_bytes).saturating_sub(old_bytes);
    check_room(cx, growth_bytes)?;
    Ok((growth_bytes, packed_value(fresh_bytes).saturating_sub(growth_bytes)))
}

impl Drop for Upload {
    fn drop(&mut self) {
        let (Large { hash, chunks }, partition) = (self.large, self.pinned.partition());
        if let Some(mut account) = partition.lock_account(self.space.id) {
            account.end_upload(chunks.value_bytes() - self.kept_bytes());
        }
        if !*self.is_committed.get_mut() {
            let fresh = chunks.ids().take(self.written as usize).skip(self.kept as usize);
            partition.lock().discount_chunks(hash, fresh, Removal::Unrecoverable);
        }
        self.pinned.drive().fullness().end_replacing(self.replacing_bytes);
    }
}
