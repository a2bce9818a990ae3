//! Finding a key: from the index to the hot cache or the device, and back.
//!
//! A lookup starts its read early, so that many can be in flight. It is only resolved when its
//! caller needs the answer, and then looks at the index again: the answer is that of the moment of
//! resolving, whatever has happened to the key or the segment since the start.

use std::cell::Cell;
use std::fmt;
use std::io;
use std::ops::Range;

use zerocopy::IntoBytes;

use crate::contents::Contents;
use crate::device::is_media_error;
use crate::format::record::{Chunks, HEAD_BYTES_MAX, Head, KEY_BYTES_MAX, Kind};
use crate::format::summary::Entry;
use crate::hash::KeyHash;
use crate::hot::{Occasion, Original};
use crate::index::{Pointer, Slot};
use crate::io::{Class, Fetched, Ticket, Tolerance};
use crate::item::{Item, Value, Want};
use crate::lane::Lane;
use crate::large::Large;
use crate::ledger::Charge;
use crate::partition::Partition;
use crate::planted::{Fault, planted};
use crate::spot::Spot;
use crate::tenant::Tenant;
use crate::worker::Worker;

/// Which record a lookup is after.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    /// That of the key which is passed when resolving.
    Key {
        tenant: Tenant,
    },
    /// That of whichever key has the lookup's hash.
    Hash,
    Chunk {
        id: u64,
    },
}

/// The record that a lookup is after.
pub(crate) struct Found {
    pub spot: Spot,
    pub head: Head,
    pub chunks: Option<Chunks>,
    /// Kept only if the value was wanted.
    bytes: Option<Fetched>,
    /// Where in those the value is.
    value: Range<u32>,
    /// It has not expired, and what was wanted of it is sound.
    serves: bool,
    /// Its tenant has evicted or cleared it.
    hidden: bool,
    reads: u8,
    age_seconds: u32,
}

impl Found {
    pub fn charge(&self, hash: KeyHash) -> Charge {
        Charge::of(&Entry::new(hash, &self.head, self.chunks, 0))
    }

    pub fn value(&self) -> &[u8] {
        match (&self.chunks, &self.bytes) {
            (Some(chunks), _) => chunks.as_bytes(),
            (None, Some(bytes)) => &bytes[self.value.start as usize..self.value.end as usize],
            (None, None) => &[],
        }
    }
}

/// What a record with the same tag turned out to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Other {
    AnotherKey,
    /// Its header is lost, so it may or may not be this key's.
    Damaged,
    /// The same, but it may be read another time. A change of the key drops it if `may_go`.
    Unreadable {
        may_go: bool,
    },
}

enum Progress {
    Nothing,
    Reading { spot: Spot, ticket: Ticket },
    Found(Found),
}

/// The search for one key. Dropping it gives up its read.
pub struct Lookup {
    /// Of the item's key, for a chunk too.
    pub(crate) hash: KeyHash,
    target: Target,
    want: Want,
    class: Class,
    progress: Progress,
    pub(crate) others: Vec<(Spot, Other)>,
    /// The drive was out of service when the lookup was last resolved.
    is_cut_off: bool,
    /// A reader passes over records that their tenant has given up, but a change must find them.
    pub(crate) skips_hidden: Cell<bool>,
}

impl Lookup {
    /// The item, as of the last time that [`Worker::resolve`] returned true.
    #[inline]
    pub fn item(&self) -> Option<Item<'_>> {
        let found = self.found().filter(|found| found.serves && !found.hidden)?;
        let value = match found.chunks {
            Some(chunks) => Value::Large(Large { hash: self.hash, chunks }),
            None => Value::Bytes(found.value()),
        };
        Some(Item {
            flags: found.head.flags,
            cas: found.head.cas,
            expiry: found.head.expiry,
            marks: found.head.marks,

            reads: found.reads,
            age_seconds: found.age_seconds,
            value,
        })
    }

    /// Whether the lookup has found no item only because the device gave no answer. That is a miss
    /// to a reader, but nothing may be decided on it.
    pub fn is_inconclusive(&self) -> bool {
        let is_unread = |(_, other): &(Spot, Other)| matches!(other, Other::Unreadable { .. });
        self.found().is_none() && (self.is_cut_off || self.others.iter().any(is_unread))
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

    pub(crate) fn new(hash: KeyHash, target: Target, want: Want, class: Class) -> Self {
        let skips_hidden = Cell::new(want == Want::Hit);
        Self {
            hash,
            target,
            want,
            class,
            progress: Progress::Nothing,
            others: Vec::new(),
            is_cut_off: false,
            skips_hidden,
        }
    }

    /// Asks for the record early, be that from the device or from RAM.
    pub(crate) fn start(&mut self, lane: &Lane) {
        let (drive, hash) = (lane.drive(), self.index_hash());
        // The spot is taken first, so that what is said to be written is not of an earlier use.
        if let Some((_, pointer, spot)) = self.next_candidate(lane, drive.partition(hash)) {
            let (id, offset) = drive.geometry.locate(pointer.address);
            if !lane.store().hot.expect(hash, spot, &lane.turn.copies_ahead)
                && drive.space.segment(id).is_written(offset)
            {
                self.read(lane, spot, pointer);
            }
        }
    }

    pub(crate) fn is_reading(&self) -> bool {
        matches!(self.progress, Progress::Reading { .. })
    }

    /// Brings the lookup up to date with the index. False means that it waits for a read.
    pub(crate) fn resolve(&mut self, lane: &Lane, key: &[u8]) -> bool {
        let drive = lane.drive();
        let partition = drive.partition(self.hash);
        // The store's own reads wait for a drive that is disconnected.
        self.is_cut_off =
            !drive.service.is_up() && (self.class != Class::Chore || drive.has_failed());
        loop {
            let Some((slot, pointer, spot)) = self.next_candidate(lane, partition) else {
                self.progress = Progress::Nothing;
                return true;
            };
            let entry = (slot, pointer.reads);
            match &self.progress {
                Progress::Found(found) if found.spot == spot => {}
                Progress::Reading { spot: reading, ticket } if *reading == spot => {
                    let Some(result) = ticket.fetched() else { return false };
                    match result {
                        Ok(bytes) => self.examine_stored(lane, spot, entry, bytes, key),
                        Err(cause) => self.note_error(lane, spot, &cause),
                    }
                }
                _ => {
                    let hold = |bytes| lane.io().hold(bytes);
                    if let Some(copy) =
                        lane.store().hot.read(self.index_hash(), spot, self.want, hold)
                    {
                        lane.counters().hot_cache_hits.add((self.want == Want::Hit).into());
                        self.examine(lane, spot, entry, copy, key);
                    } else if let Some(bytes) = self.copy_unwritten(lane, spot, pointer) {
                        self.examine_stored(lane, spot, entry, bytes, key);
                    } else {
                        self.read(lane, spot, pointer);
                        return false;
                    }
                }
            }
            if let Progress::Found(found) = &mut self.progress {
                if found.head.expiry.has_passed(lane.seconds()) {
                    // Later misses then cost no read. The record itself covers the older ones.
                    let mut books = partition.lock();
                    let still = partition.index.find(self.hash, found.spot.address);
                    if let Some((slot, _)) =
                        still.filter(|&(_, now)| Spot::of(lane, now) == found.spot)
                    {
                        partition.remove(
                            &mut books,
                            drive,
                            slot,
                            found.spot.address,
                            found.charge(self.hash),
                        );
                        books.cover.position = books.log.head();
                    }
                    continue;
                }
                if let Some(tenants) = &drive.tenants
                    && found.head.kind != Kind::Chunk
                {
                    found.hidden = partition.hides(drive, found.head.tenant, found.spot.address)
                        || matches!(self.target, Target::Key { tenant } if !tenants.is_current(tenant));
                    // A segment that has just been reused gives a position that is not the record's.
                    if Spot::at(lane, found.spot.address) != found.spot {
                        continue;
                    }
                }
                return true;
            }
        }
    }

    /// Forgets what was read.
    pub(crate) fn restart(&mut self) {
        self.progress = Progress::Nothing;
        self.others.clear();
    }

    /// Takes a chunk that was found damaged out of the index. A record whose header is lost
    /// is taken for the chunk only if it has the chunk's tag and no other record has.
    pub(crate) fn drop_damaged_chunk(&self, lane: &Lane) {
        let drive = lane.drive();
        let partition = drive.partition(self.hash);
        let books = &mut *partition.lock();
        if let [(slot, pointer)] = partition.index.candidates(self.index_hash())[..] {
            let spot = Spot::of(lane, pointer);
            if self.verdict_on(spot) == Some(Other::Damaged) {
                books.cover_unknown_key();
            } else if self.spot() != Some(spot) {
                return;
            }
            partition.remove(books, drive, slot, pointer.address, Charge::NONE);
        }
    }

    pub(crate) fn found(&self) -> Option<&Found> {
        if let Progress::Found(found) = &self.progress { Some(found) } else { None }
    }

    pub(crate) fn tenant(&self) -> Tenant {
        if let Target::Key { tenant } = self.target { tenant } else { Tenant::NONE }
    }

    pub(crate) fn want(&self) -> Want {
        self.want
    }

    pub(crate) fn verdict_on(&self, spot: Spot) -> Option<Other> {
        self.others.iter().find(|(other, _)| *other == spot).map(|&(_, verdict)| verdict)
    }

    /// The entry that the lookup is at, or else the first that it has not ruled out.
    fn next_candidate(&self, lane: &Lane, partition: &Partition) -> Option<(Slot, Pointer, Spot)> {
        let mut first = None;
        for &(slot, pointer) in &partition.index.candidates(self.index_hash()) {
            let spot = Spot::of(lane, pointer);
            if self.skips_hidden.get()
                && partition.hides(lane.drive(), self.tenant().id, spot.address)
            {
                continue;
            }
            if self.spot() == Some(spot) || (first.is_none() && self.verdict_on(spot).is_none()) {
                first = Some((slot, pointer, spot));
            }
        }
        first.filter(|_| !self.is_cut_off)
    }

    fn spot(&self) -> Option<Spot> {
        match &self.progress {
            Progress::Nothing => None,
            Progress::Reading { spot, .. } | Progress::Found(Found { spot, .. }) => Some(*spot),
        }
    }

    fn index_hash(&self) -> KeyHash {
        if let Target::Chunk { id } = self.target { self.hash.of_chunk(id) } else { self.hash }
    }

    fn bytes_wanted(&self, pointer: Pointer) -> usize {
        pointer.size_bytes_max().min(if self.want == Want::Head {
            HEAD_BYTES_MAX
        } else {
            usize::MAX
        })
    }

    fn read(&mut self, lane: &Lane, spot: Spot, pointer: Pointer) {
        let ticket = lane.io().read_record(
            spot.address,
            Some(spot.generation),
            self.bytes_wanted(pointer),
            self.class,
        );
        self.progress = Progress::Reading { spot, ticket };
    }

    fn copy_unwritten(&self, lane: &Lane, spot: Spot, pointer: Pointer) -> Option<Fetched> {
        let drive = lane.drive();
        let (id, offset) = drive.geometry.locate(spot.address);
        if drive.space.segment(id).is_written(offset) {
            return None;
        }
        let books = drive.partition(self.hash).lock();
        let bytes = books.log.unwritten_from(spot.address)?;
        let bytes = &bytes[..bytes.len().min(self.bytes_wanted(pointer))];
        let mut copy = lane.io().hold(bytes.len());
        copy.copy_from_slice(bytes);
        Some(copy)
    }

    fn note_error(&mut self, lane: &Lane, spot: Spot, cause: &io::Error) {
        let tolerance = lane.store().config.tolerance();
        let verdict = match tolerance == Tolerance::Lenient && is_media_error(cause) {
            true => Other::Damaged,
            false => Other::Unreadable { may_go: tolerance.accepts(cause) },
        };
        self.rule_out(lane, spot, verdict);
    }

    fn rule_out(&mut self, lane: &Lane, spot: Spot, verdict: Other) {
        lane.counters().damaged.add((verdict == Other::Damaged).into());
        self.progress = Progress::Nothing;
        self.others.push((spot, verdict));
    }

    /// Checks a record from the log, and offers it to the hot cache.
    fn examine_stored(
        &mut self,
        lane: &Lane,
        spot: Spot,
        entry: (Slot, u8),
        bytes: Fetched,
        key: &[u8],
    ) {
        let Some(contents) = Contents::decode(lane, spot, bytes, self.want) else {
            return self.rule_out(lane, spot, Other::Damaged);
        };
        if let Some(value) = contents.value().filter(|_| self.want != Want::Head) {
            let original = Original { spot, head: &contents.head, key: contents.key(), value };
            lane.store().hot.offer(self.index_hash(), &original, Occasion::Read);
        }
        self.examine(lane, spot, entry, contents, key);
    }

    /// Decides whether the record at `spot` is the one that is sought.
    fn examine(
        &mut self,
        lane: &Lane,
        spot: Spot,
        (slot, reads): (Slot, u8),
        contents: Contents,
        key: &[u8],
    ) {
        let (drive, head) = (lane.drive(), contents.head);
        let is_target = match (self.target, head.kind) {
            (Target::Key { tenant }, Kind::Value | Kind::Large) => {
                (head.tenant, contents.key()) == (tenant.id, key) || planted(Fault::KeyNotCompared)
            }
            (Target::Hash, Kind::Value | Kind::Large) => {
                lane.store().hasher.hash(head.tenant, contents.key()) == self.hash
            }
            (Target::Chunk { id }, Kind::Chunk) => {
                head.cas == id && contents.key() == self.hash.to_bytes()
            }
            _ => false,
        };
        if !is_target {
            return self.rule_out(lane, spot, Other::AnotherKey);
        }

        let partition = drive.partition(self.hash);
        let value = contents.value();
        let chunks = value.filter(|_| head.kind == Kind::Large).and_then(Chunks::decode);
        let mut serves = value.is_some() && (head.kind != Kind::Large || chunks.is_some());
        if !serves {
            lane.counters().damaged.add(1);
        }
        serves &= chunks.is_none_or(|chunks| partition.has_chunks(self.hash, &chunks));
        if self.want == Want::Hit && reads < Pointer::READS_MAX {
            partition.index.count_read(slot, spot.address);
        }
        let bytes =
            (serves && self.want != Want::Head && chunks.is_none()).then_some(contents.bytes);
        let value = contents.value.map_or(0..0, |value| value.start as u32..value.end as u32);
        let age_seconds = lane.seconds().saturating_sub(drive.segment_at(spot.address).since());
        self.progress = Progress::Found(Found {
            spot,
            head,
            chunks,
            bytes,
            value,
            serves,
            hidden: false,
            reads,
            age_seconds,
        });
    }
}

impl fmt::Debug for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lookup").field("want", &self.want).finish_non_exhaustive()
    }
}

impl Worker {
    /// Begins to look for a key of at most [`KEY_BYTES_MAX`], by prefetching its buckets.
    /// [`Worker::poll`] reports `token` each time that a read of this lookup finishes.
    #[inline]
    pub fn lookup(&self, tenant: Tenant, key: &[u8], want: Want, token: u64) -> Lookup {
        assert!(key.len() <= KEY_BYTES_MAX, "a key is at most {KEY_BYTES_MAX} bytes");
        let hash = self.turn.store.hasher.hash(tenant.id, key);
        let drive = self.lane_of(hash).drive();
        let lines = drive.partition(hash).index.lines_of(hash);
        lines
            .into_iter()
            .chain(self.turn.store.hot.line_of(hash))
            .for_each(|word| self.turn.buckets_ahead.add(word));
        Lookup::new(hash, Target::Key { tenant }, want, Class::Client { token })
    }

    /// Starts the read that a new lookup will need, so that it overlaps others. A `bulk` read
    /// gives way to those that are not.
    pub fn start(&self, lookup: &mut Lookup, bulk: bool) {
        if let (Class::Client { token }, true) = (lookup.class, bulk) {
            lookup.class = Class::Bulk { token };
        }
        self.turn.buckets_ahead.issue();
        lookup.start(self.lane_of(lookup.hash));
    }

    /// Brings a lookup of `key` up to date. True means that [`Lookup::item`] is the answer as of
    /// now; false, that it waits for a read.
    pub fn resolve(&self, lookup: &mut Lookup, key: &[u8]) -> bool {
        self.turn.copies_ahead.issue();
        lookup.resolve(self.lane_of(lookup.hash), key)
    }
}
