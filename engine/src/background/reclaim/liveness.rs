//! Tells which of a segment's records are still needed.

use crate::base::failpoint::{Failpoint, is_enabled};
use crate::base::hash::KeyHash;
use crate::base::task::until;
use crate::device::io::Class;
use crate::format::manifest::Chunks;
use crate::format::note::Note;
use crate::format::summary::{Codec, Entry};
use crate::index::{Pointer, Reads};
use crate::log::contents::Want;
use crate::ops::lookup::{Lookup, Target, Verdict};
use crate::state::context::DriveContext;
use crate::state::live_data::Charge;
use crate::state::partition::{Partition, Removal};

/// How many entries are examined in one turn of the core's loop.
pub(super) const ENTRIES_PER_TURN: usize = 128;

/// The large value that a chunk belongs to.
#[derive(Clone, Copy)]
struct Owner {
    hash: KeyHash,
    chunks: Chunks,
    reads: Reads,
}

pub(super) struct Liveness<'a> {
    pub cx: &'a DriveContext,
    pub partition: &'a Partition,
    pub codec: Codec,
    last_owner: Option<Owner>,
}

impl<'a> Liveness<'a> {
    pub fn new(cx: &'a DriveContext, codec: Codec) -> Self {
        let partition = &cx.drive().partitions()[usize::from(codec.identity.partition)];
        Self { cx, partition, codec, last_owner: None }
    }

    pub fn pointer_to(&self, entry: &Entry) -> Option<Pointer> {
        let found = self.partition.index().find(entry.index_hash(), self.codec.address_of(entry));
        found.map(|(_, pointer)| pointer)
    }

    /// The entry's tombstone, if it is one and the record that it names is in another segment that
    /// is still in use.
    pub fn needed_tombstone(&self, entry: &Entry) -> Option<Note> {
        let note @ Note::Tombstone { target, .. } = Note::of(entry, &self.codec)? else {
            return None;
        };
        let is_needed = self.cx.drive().allocator().outlasts(target, &self.codec);
        (is_needed && !is_enabled(Failpoint::TombstoneDroppedEarly)).then_some(note)
    }

    /// Removes an item's entry if it has expired, or if its tenant has buried it. Returns whether
    /// the item is known to have no entry now.
    pub fn drop_if_dead(&self, entry: &Entry) -> bool {
        let removal_of = |charge: Charge| Removal::of(self.cx.drive(), charge, self.cx.seconds());
        let charge = Charge::of(entry, self.codec.identity.generation);
        let record = self.codec.record_id(entry);
        if removal_of(charge).is_none() && !self.partition.may_be_touched(record, charge.size_bytes)
        {
            return false;
        }
        let mut guard = self.partition.lock();
        let Some(old) = guard.entry_in(&self.codec, entry) else { return true };
        let Some(removal) = removal_of(old.charge) else { return false };
        guard.remove(old, removal);
        self.cx.counters().expirations.add((removal == Removal::Expired).into());
        true
    }

    pub fn is_hidden(&self, entry: &Entry) -> bool {
        self.partition.hides(entry.tenant, entry.serial(self.codec.identity.generation))
    }

    /// How often the live value that a chunk is part of has been read, or none if there is no such
    /// value. One that is being written or sent counts as read.
    pub async fn reads_of_owner(&mut self, chunk: &Entry) -> Option<Reads> {
        let owns = |owner: &Owner| owner.hash == chunk.hash && chunk.is_among(&owner.chunks);
        if let Some(owner) = self.last_owner.filter(owns) {
            return Some(owner.reads);
        }
        // Pins are checked before the index, because an upload ends only after its manifest is
        // indexed.
        if self.partition.lock().pins().holds(chunk) {
            return Some(Reads::Often);
        }
        let mut lookup = Lookup::new(chunk.hash, Target::Hash, Want::Header, Class::Background);
        until(|| lookup.resolve(self.cx, &[]).then_some(())).await;
        let Some(found) = lookup.found() else {
            // A manifest that cannot be read just now may still be there.
            return lookup
                .ruled_out
                .iter()
                .any(|&(_, other)| other != Verdict::AnotherKey)
                .then_some(Reads::None);
        };
        let chunks = lookup.item().and(found.chunks)?;
        self.last_owner = Some(Owner { hash: chunk.hash, chunks, reads: found.reads });
        self.last_owner.filter(owns).map(|owner| owner.reads)
    }
}
