//! Finding a key: from the index to the hot cache or the device, and back.
//!
//! A lookup starts its read early, so that many can be in flight. It is only resolved when its
//! caller needs the answer, and then looks at the index again: the answer is that of the moment of
//! resolving, whatever has happened to the key or the segment since the start.

mod examine;

use std::fmt;
use std::io;

pub(crate) use examine::Found;

use crate::base::hash::KeyHash;
use crate::base::ids::KeySpace;
use crate::cache::Place;
use crate::device::io::{Class, Fetched, Ticket, Tolerance};
use crate::device::is_media_error;
use crate::format::RecordId;
use crate::format::record::PREFIX_BYTES_MAX;
use crate::index::{Pointer, Slot};
use crate::log::contents::Want;
use crate::ops::item::{Item, Value};
use crate::ops::large::Large;
use crate::state::context::{CoreContext, DriveContext};
use crate::state::live_data::Charge;
use crate::state::partition::{OldEntry, Partition, Removal};

/// Which record a lookup is after.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    /// The record of the key that is passed to `resolve`.
    Key {
        space: KeySpace,
    },
    /// The record of whichever key has the lookup's hash.
    Hash,
    Chunk {
        id: u64,
    },
}

/// What a record with the same tag turned out to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    AnotherKey,
    /// Its header is lost, so it may or may not be this key's.
    Damaged,
    /// The read failed, so it may be this key's, and a later read may succeed. A change to the key
    /// drops the entry if `may_be_dropped`, and is refused otherwise.
    Unreadable {
        may_be_dropped: bool,
    },
}

/// An entry of the index that has the key's tag.
#[derive(Clone, Copy)]
struct Candidate {
    slot: Slot,
    pointer: Pointer,
    record_id: RecordId,
}

impl Candidate {
    #[inline(always)]
    fn at(partition: &Partition, slot: Slot, pointer: Pointer) -> Self {
        Self { slot, pointer, record_id: partition.allocator().record_at(pointer.address) }
    }
}

enum Progress {
    Nothing,
    Reading { record_id: RecordId, ticket: Ticket },
    Found(Found),
}

/// The search for one key. Dropping it gives up its read.
pub struct Lookup {
    /// The hash of the item's key, even if the target is a chunk.
    pub(crate) hash: KeyHash,
    /// The hash under which the index and the hot cache keep the target.
    index_hash: KeyHash,
    target: Target,
    want: Want,
    class: Class,
    /// Where the last search found its candidate. It is usually still there.
    slot: Option<Slot>,
    cache_place: Option<Place>,
    progress: Progress,
    pub(crate) ruled_out: Vec<(RecordId, Verdict)>,
    /// The drive was out of service when the lookup was last resolved.
    drive_is_down: bool,
    sees_withheld: bool,
}

impl Lookup {
    /// The item, as of the last time that [`Worker::resolve`](crate::nonblocking::Worker::resolve)
    /// returned true.
    #[inline]
    pub fn item(&self) -> Option<Item<'_>> {
        let found =
            self.found().filter(|found| found.is_intact && !found.hidden && !found.is_withheld)?;
        let value = match found.chunks {
            Some(chunks) => Value::Large(Large { hash: self.hash, chunks }),
            None => Value::Bytes(found.value()),
        };
        Some(Item {
            flags: found.header.flags,
            cas: found.header.cas,
            expiry: found.header.expiry,
            marks: found.header.marks,
            reads: found.reads.count(),
            age_seconds: found.age_seconds,
            value,
        })
    }

    /// 64 bits of the key's hash, which is keyed by the store's secret and the key space.
    #[inline]
    pub fn fingerprint(&self) -> u64 {
        self.hash.place
    }

    /// The length of the item's value, whatever was wanted. It is the stored length of a compressed
    /// value that was not read.
    pub fn value_bytes(&self) -> Option<u64> {
        let (item, found) = self.item().zip(self.found())?;
        let is_known = self.want != Want::Header || found.chunks.is_some();
        Some(if is_known { item.value.size_bytes() } else { found.header.value_bytes.into() })
    }

    /// Lets it find an item that is [withheld](Self::is_withheld), when it is next resolved.
    pub fn reveal(&mut self) {
        self.sees_withheld = true;
    }

    /// Whether the item's record has come from the hot cache.
    #[inline]
    pub fn is_from_hot_cache(&self) -> bool {
        self.found().is_some_and(|found| found.is_from_hot_cache)
    }

    /// Whether the lookup has found no item only because
    /// [`Store::hide_before`](crate::nonblocking::Store::hide_before) hides it.
    pub fn is_withheld(&self) -> bool {
        self.found().is_some_and(|found| found.is_withheld && !found.hidden)
    }

    /// Whether the lookup has found no item only because the device gave no answer. A read may
    /// treat that as a miss, but the key may still have a value.
    pub fn is_inconclusive(&self) -> bool {
        let is_unread =
            |(_, other): &(RecordId, Verdict)| matches!(other, Verdict::Unreadable { .. });
        self.found().is_none() && (self.drive_is_down || self.ruled_out.iter().any(is_unread))
    }

    /// Moves the value out of the core's read buffers. Whoever keeps a resolved lookup while
    /// waiting for another read must call this, or that read may never get a buffer.
    pub fn detach(&mut self) {
        if let Progress::Found(Found { bytes: Some(bytes @ Fetched::Pooled { .. }), .. }) =
            &mut self.progress
        {
            *bytes = Fetched::Copied(bytes[..].into());
        }
    }

    #[inline(always)]
    pub(crate) fn new(hash: KeyHash, target: Target, want: Want, class: Class) -> Self {
        Self {
            hash,
            index_hash: if let Target::Chunk { id } = target { hash.of_chunk(id) } else { hash },
            slot: None,
            cache_place: None,
            target,
            want,
            class,
            progress: Progress::Nothing,
            ruled_out: Vec::new(),
            drive_is_down: false,
            sees_withheld: false,
        }
    }

    /// The lookup of a client's key. The cache lines that it will search are prefetched, together
    /// with those of other lookups, when the first of them is started.
    #[inline(always)]
    pub(crate) fn of_key(
        core: &CoreContext,
        space: KeySpace,
        key: &[u8],
        want: Want,
        token: u64,
    ) -> Self {
        let store = core.store();
        let hash = store.hasher().hash(space.id, key);
        let [first, second] =
            store.drives()[store.drive_of(hash)].partition(hash).index().lines_of(hash);
        let cache_place = store.hot_cache().place_of(hash);
        let cached = cache_place.map_or(first, |place| store.hot_cache().line_of(place));
        core.bucket_prefetches().add([first, second, cached]);
        if want == Want::Hit {
            core.note_read();
        }
        let mut lookup = Self::new(hash, Target::Key { space }, want, Class::Client { token });
        lookup.cache_place = cache_place;
        lookup
    }

    /// Gives the lookup's reads bulk priority, below that of ordinary client reads.
    pub(crate) fn lower_priority(&mut self) {
        if let Class::Client { token } = self.class {
            self.class = Class::Bulk { token };
        }
    }

    /// Starts fetching the record early: a read from the device, or a prefetch from the hot cache.
    pub(crate) fn start(&mut self, cx: &DriveContext) {
        let (partition, cache) = (cx.drive().partition(self.hash), cx.store().hot_cache());
        let candidate = |slot, pointer| Some(Candidate::at(partition, slot, pointer));
        // The record id is taken before `is_written` is checked, so that the answer cannot be about
        // an earlier generation of the segment.
        let Some(Candidate { slot, pointer, record_id }) =
            partition.index().glance(self.index_hash, candidate)
        else {
            if self.want != Want::Hit {
                partition.index().prefetch_rows(self.index_hash, cx.core().cache_prefetches());
            }
            return;
        };
        self.slot = Some(slot);
        // A set reads only the header, but its own copy will take the same place.
        let likely_bytes = pointer.size_bytes_max().saturating_sub(Pointer::EXCESS_BYTES_MEAN);
        let is_cached = self.cache_place(cx).is_some_and(|place| {
            cache.prefetch_if_present(place, record_id, likely_bytes, cx.core().cache_prefetches())
        });
        if !is_cached && partition.allocator().is_written(pointer.address) {
            self.read(cx, record_id, pointer);
        }
    }

    pub(crate) fn is_reading(&self) -> bool {
        matches!(self.progress, Progress::Reading { .. })
    }

    /// Brings the lookup up to date with the index. False means that it waits for a read.
    pub(crate) fn resolve(&mut self, cx: &DriveContext, key: &[u8]) -> bool {
        let drive = cx.drive();
        let partition = drive.partition(self.hash);
        // Background reads wait for a disconnected drive, and client reads do not.
        self.drive_is_down =
            !drive.is_serving() && (self.class != Class::Background || drive.has_failed());
        loop {
            let Some(candidate) = self.next_candidate(partition) else {
                self.progress = Progress::Nothing;
                if self.want == Want::Hit {
                    partition.index().ghosts().note_miss(self.hash);
                }
                return true;
            };
            let (record_id, hold) = (candidate.record_id, |bytes| cx.io().hold(bytes));
            let cache = cx.store().hot_cache();
            if self.record_id() != Some(record_id)
                && let Some(place) = self.cache_place(cx)
                && let Some(copy) = cache.read(place, record_id, self.want, hold)
            {
                cx.counters().hot_cache_hits.add((self.want == Want::Hit).into());
                self.examine(cx, partition, candidate, copy, key);
                if let Progress::Found(found) = &mut self.progress {
                    found.is_from_hot_cache = true;
                }
            } else if !self.fetch(cx, candidate, key) {
                return false;
            }
            if self.is_current(cx, partition) {
                return true;
            }
        }
    }

    /// Examines a candidate that is not in the hot cache. False means that it waits for a read.
    #[inline(never)]
    fn fetch(&mut self, cx: &DriveContext, candidate: Candidate, key: &[u8]) -> bool {
        let Candidate { pointer, record_id, .. } = candidate;
        let fetched = match &self.progress {
            Progress::Found(found) if found.record_id == record_id => return true,
            Progress::Reading { record_id: reading, ticket } if *reading == record_id => {
                ticket.fetched()
            }
            _ => self.copy_unwritten(cx, record_id, pointer).map(Ok).or_else(|| {
                self.read(cx, record_id, pointer);
                None
            }),
        };
        match fetched {
            None => return false,
            Some(Ok(bytes)) => self.examine_stored(cx, candidate, bytes, key),
            Some(Err(cause)) => self.note_error(cx, record_id, &cause),
        }
        true
    }

    /// Forgets what was read.
    pub(crate) fn restart(&mut self) {
        self.progress = Progress::Nothing;
        self.ruled_out.clear();
    }

    /// Takes a chunk that was found damaged out of the index. A record whose header is lost
    /// is taken for the chunk only if it has the chunk's tag and no other record has.
    pub(crate) fn drop_damaged_chunk(&self, cx: &DriveContext) {
        let drive = cx.drive();
        let partition = drive.partition(self.hash);
        let mut guard = partition.lock();
        if let [(slot, pointer)] = partition.index().candidates(self.index_hash)[..] {
            let record_id = drive.allocator().record_at(pointer.address);
            let old = OldEntry { hash: None, slot, pointer, charge: Charge::NONE };
            if self.verdict_on(record_id) == Some(Verdict::Damaged) {
                // If the log is busy, the next reader tries again.
                let _ = guard.condemn(old);
            } else if self.record_id() == Some(record_id) {
                guard.remove(old, Removal::Unrecoverable);
            }
        }
    }

    #[inline]
    pub(crate) fn found(&self) -> Option<&Found> {
        if let Progress::Found(found) = &self.progress { Some(found) } else { None }
    }

    pub(crate) fn space(&self) -> KeySpace {
        if let Target::Key { space } = self.target { space } else { KeySpace::DEFAULT }
    }

    #[inline]
    pub(crate) fn is_reserved(&self) -> bool {
        self.space().id == KeySpace::RESERVED.id
    }

    /// Whether it is after a client's key, and not one of the store's or the caller's own.
    #[inline]
    pub(crate) fn is_of_a_client(&self) -> bool {
        matches!(self.target, Target::Key { .. }) && !self.is_reserved()
    }

    /// The token by which a client is told to resolve the lookup again.
    pub(crate) fn token(&self) -> Option<u64> {
        match self.class {
            Class::Client { token } | Class::Bulk { token } => Some(token),
            _ => None,
        }
    }

    pub(crate) fn want(&self) -> Want {
        self.want
    }

    #[inline]
    pub(crate) fn verdict_on(&self, record_id: RecordId) -> Option<Verdict> {
        self.ruled_out.iter().find(|(other, _)| *other == record_id).map(|&(_, verdict)| verdict)
    }

    /// The entry that the lookup is reading or has found, or else the first that it has not ruled
    /// out.
    #[inline(always)]
    fn next_candidate(&mut self, partition: &Partition) -> Option<Candidate> {
        if self.drive_is_down {
            return None;
        }
        if let Some(slot) = self.slot
            && let Some(pointer) = partition.index().revisit(slot, self.index_hash)
            && let candidate = Candidate::at(partition, slot, pointer)
            && self.record_id().map_or(self.ruled_out.is_empty(), |id| id == candidate.record_id)
        {
            return Some(candidate);
        }
        let candidate = self.search(partition);
        self.slot = candidate.map(|candidate| candidate.slot);
        candidate
    }

    #[inline(never)]
    fn search(&self, partition: &Partition) -> Option<Candidate> {
        let among = |is_wanted: &dyn Fn(RecordId) -> bool| {
            partition.index().search(self.index_hash, |slot, pointer| {
                Some(Candidate::at(partition, slot, pointer)).filter(|one| is_wanted(one.record_id))
            })
        };
        let own = self.record_id().and_then(|own| among(&|record_id| record_id == own));
        own.or_else(|| among(&|record_id| self.verdict_on(record_id).is_none()))
    }

    #[inline(always)]
    fn cache_place(&self, cx: &DriveContext) -> Option<Place> {
        self.cache_place.or_else(|| cx.store().hot_cache().place_of(self.index_hash))
    }

    #[inline]
    fn record_id(&self) -> Option<RecordId> {
        match &self.progress {
            Progress::Nothing => None,
            Progress::Reading { record_id, .. } | Progress::Found(Found { record_id, .. }) => {
                Some(*record_id)
            }
        }
    }

    fn bytes_wanted(&self, pointer: Pointer) -> usize {
        pointer.size_bytes_max().min(if self.want == Want::Header {
            PREFIX_BYTES_MAX
        } else {
            usize::MAX
        })
    }

    fn read(&mut self, cx: &DriveContext, record_id: RecordId, pointer: Pointer) {
        let ticket = cx.io().read_record(
            record_id.address,
            Some(record_id.generation),
            self.bytes_wanted(pointer),
            self.class,
        );
        self.progress = Progress::Reading { record_id, ticket };
    }

    fn copy_unwritten(
        &self,
        cx: &DriveContext,
        record_id: RecordId,
        pointer: Pointer,
    ) -> Option<Fetched> {
        let drive = cx.drive();
        if drive.allocator().is_written(record_id.address) {
            return None;
        }
        let guard = drive.partition(self.hash).lock();
        let bytes = guard.logs().unwritten_from(record_id.address)?;
        let bytes = &bytes[..bytes.len().min(self.bytes_wanted(pointer))];
        let mut copy = cx.io().hold(bytes.len());
        copy.copy_from_slice(bytes);
        Some(copy)
    }

    fn note_error(&mut self, cx: &DriveContext, record_id: RecordId, cause: &io::Error) {
        let tolerance = Tolerance::of(cx.store().config());
        let verdict = match tolerance == Tolerance::Lenient && is_media_error(cause) {
            true => Verdict::Damaged,
            false => Verdict::Unreadable { may_be_dropped: tolerance.accepts(cause) },
        };
        self.rule_out(cx, record_id, verdict);
    }

    #[cold]
    fn rule_out(&mut self, cx: &DriveContext, record_id: RecordId, verdict: Verdict) {
        cx.counters().damaged.add((verdict == Verdict::Damaged).into());
        self.progress = Progress::Nothing;
        self.ruled_out.push((record_id, verdict));
    }
}

impl fmt::Debug for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lookup").field("want", &self.want).finish_non_exhaustive()
    }
}
