//! Adds replayed records to a partition's index, and removes those that later records end.

use std::collections::{BTreeSet, VecDeque};

use super::HeldShares;
use super::version_1::Watermarks;
use crate::base::clock::Expiry;
use crate::base::error::{Doing, Result};
use crate::base::hash::KeyHash;
use crate::base::ids::TenantId;
use crate::format::note::{Note, Target};
use crate::format::record::Kind;
use crate::format::summary::{Codec, ENTRY_BYTES, Entry};
use crate::format::{SegmentId, Stream};
use crate::index::{Aside, Pointer, Reads, Rebuild};
use crate::log::allocator::SegmentAllocator;
use crate::state::context::DriveContext;
use crate::state::live_data::{Charge, LiveData};
use crate::state::partition::{Partition, Touches};

/// How many entries' buckets are fetched together.
const PREFETCH_ENTRIES: usize = 16;

/// The hashes of the keys that the journal says were changing.
pub(super) type Unsettled = BTreeSet<[u8; KeyHash::BYTES]>;

pub(super) struct Indexer<'a> {
    cx: &'a DriveContext,
    partition: &'a Partition,
    allocator: &'a SegmentAllocator,
    shares: &'a HeldShares,
    touches: &'a Touches,
    unsettled: &'a Unsettled,
    rebuild: Rebuild<'a>,
    pub watermarks: Watermarks,
    pub live_data: LiveData,
    pub overdue: VecDeque<SegmentId>,
    now: u32,
}

impl<'a> Indexer<'a> {
    /// Empties the index. `records` is about how many will be added.
    pub fn new(
        cx: &'a DriveContext,
        partition: &'a Partition,
        shares: &'a HeldShares,
        (touches, unsettled): (&'a Touches, &'a Unsettled),
        watermarks: Watermarks,
        records: usize,
    ) -> Result<Self> {
        partition.index().clear();
        let rebuild = Rebuild::new(partition.index(), records, cx.store().tenants().is_some());
        Ok(Self {
            cx,
            partition,
            allocator: cx.drive().allocator(),
            shares,
            touches,
            unsettled,
            rebuild: rebuild.doing(|| "allocate memory for recovery".to_owned())?,
            watermarks,
            live_data: LiveData::default(),
            overdue: VecDeque::new(),
            now: cx.seconds(),
        })
    }

    /// Replays entries until the index is full. Returns how many it has taken.
    pub fn add(&mut self, codec: &Codec, entries: &[Entry]) -> usize {
        let is_taken = |&number: &usize| {
            if number % PREFETCH_ENTRIES == 0 {
                self.rebuild.prefetch(
                    entries[number..].iter().take(PREFETCH_ENTRIES).map(Entry::index_hash),
                );
            }
            self.add_one(codec, &entries[number])
        };
        (0..entries.len()).take_while(is_taken).count()
    }

    #[inline]
    fn add_one(&mut self, codec: &Codec, entry: &Entry) -> bool {
        let generation = codec.identity.generation;
        if let Some(note) = Note::of(entry, codec) {
            self.follow_note(codec, entry, note);
            return true;
        }
        // If the store has no tenants, a record's tenant has been deleted.
        if self.watermarks.note(entry)
            || (entry.tenant.is_tenant() && self.cx.store().tenants().is_none())
            || self.shares[entry.hash.share()].is_none_or(|since| generation < since)
        {
            return true;
        }
        let (hash, mut charge) = (entry.index_hash(), Charge::of(entry, generation));
        self.remove(hash, |_| true);
        if charge.size_bytes as usize >= Touches::RECORD_BYTES_MIN {
            charge.expiry = self.touches.get(codec.record_id(entry)).unwrap_or(charge.expiry);
        }
        let pointer = Pointer::new(codec.address_of(entry), entry.read_bytes(), Reads::None);
        // A key that was changing needs its tombstone even if its record has expired. The clock is
        // not yet durable, and may read earlier at the next start if this one is cut short.
        if charge.expiry.has_passed(self.now) && !self.unsettled.contains(&hash.to_bytes()) {
            self.allocator.note_expired(pointer.address, charge.own_bytes(pointer));
        } else if entry.kind != Kind::Version1Tombstone
            && !self.partition.hides(charge.tenant, charge.serial)
        {
            if !self.rebuild.insert(hash, pointer, pack(charge)) {
                return false;
            }
            self.live_data.enter(self.allocator, pointer, charge);
        }
        true
    }

    fn follow_note(&mut self, codec: &Codec, entry: &Entry, note: Note) {
        match note {
            Note::Tombstone { hash, .. } if codec.identity.stream == Stream::New => {
                self.remove(hash, |_| true);
            }
            Note::Tombstone { hash, target } => {
                self.remove_target(hash, target);
                let bytes = self
                    .allocator
                    .segment_of(target)
                    .map_or(0, |_| entry.size_bytes + ENTRY_BYTES as u32);
                self.allocator.segment_at(codec.start).other_bytes.add(bytes);
            }
            Note::Overdue(target) => {
                let id = self.allocator.segment_of(target);
                self.overdue.extend(id.filter(|id| !self.overdue.contains(id)));
            }
            Note::Mark(_) => {}
        }
    }

    /// Follows a carried tombstone, which names its record and so holds wherever it comes. Returns
    /// whether the record had an entry.
    pub fn remove_target(&mut self, hash: KeyHash, target: Target) -> bool {
        let allocator = self.allocator;
        self.remove(hash, |pointer| Target::from(allocator.record_at(pointer.address)) == target)
            .is_some()
    }

    /// Drops a key, and returns the tombstone that it needs if it had an entry.
    pub fn drop_key(&mut self, hash: KeyHash) -> Option<Note> {
        let pointer = self.remove(hash, |_| true)?;
        Some(Note::Tombstone { hash, target: self.allocator.record_at(pointer.address).into() })
    }

    /// Removes the entries that format 1's watermarks have ended. Returns whether there were any.
    pub fn follow_watermarks(&mut self) -> bool {
        let before = self.partition.index().len();
        if self.watermarks.take_news() {
            self.rebuild.remove_if(|pointer, aside| {
                let is_ended = self.watermarks.end(aside.1, self.allocator, pointer.address);
                is_ended
                    .then(|| self.live_data.leave(self.allocator, pointer, unpack(aside)))
                    .is_some()
            });
        }
        self.partition.index().len() < before
    }

    /// Gives the tenants' accounts their items, and ends the rebuild. Returns the live data, and
    /// whether some of it was written when the store had no tenants.
    pub fn finish(self) -> (LiveData, bool) {
        let mut has_untenanted = false;
        if self.cx.store().tenants().is_some() {
            self.rebuild.remove_if(|_, aside| {
                let charge = unpack(aside);
                match self.partition.lock_account(charge.tenant) {
                    Some(mut account) => account.restore(charge),
                    None => {
                        has_untenanted |=
                            charge.size_bytes > 0 && charge.tenant != TenantId::RESERVED
                    }
                }
                false
            });
        }
        self.rebuild.finish(self.cx.store().config().resizing.is_some());
        (self.live_data, has_untenanted)
    }

    #[inline]
    fn remove(&mut self, hash: KeyHash, is_meant: impl Fn(Pointer) -> bool) -> Option<Pointer> {
        let (pointer, aside) = self.rebuild.remove(hash, is_meant)?;
        self.live_data.leave(self.allocator, pointer, unpack(aside));
        Some(pointer)
    }
}

/// A store without tenants keeps no id beside an entry, so a bit above any size stands for the
/// reserved one.
const IS_RESERVED: u64 = 1 << 63;

fn pack(charge: Charge) -> Aside {
    let flag = if charge.tenant == TenantId::RESERVED { IS_RESERVED } else { 0 };
    let word = flag | u64::from(charge.size_bytes) << 32 | u64::from(charge.expiry.0);
    (word, charge.tenant, charge.serial)
}

fn unpack((word, tenant, serial): Aside) -> Charge {
    let tenant = if word & IS_RESERVED == 0 { tenant } else { TenantId::RESERVED };
    Charge {
        size_bytes: ((word & !IS_RESERVED) >> 32) as u32,
        expiry: Expiry(word as u32),
        tenant,
        serial,
    }
}
