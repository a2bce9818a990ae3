//! Changes a partition's index entries, together with their records and their accounting.

use super::{Partition, PartitionGuard, Touches};
use crate::base::clock::Expiry;
use crate::base::hash::KeyHash;
use crate::format::record::Kind;
use crate::format::summary::{Codec, ENTRY_BYTES, Entry};
use crate::format::{Address, RecordId, SegmentId};
use crate::index::{Pointer, Reads, Slot};
use crate::log::{Busy, Record};
use crate::state::drive::Drive;
use crate::state::live_data::Charge;
use crate::state::tenant::{Adjustment, Origin};

/// An entry of the index that is about to be replaced or removed.
#[derive(Clone, Copy)]
pub(crate) struct OldEntry {
    /// The hash that it is indexed under. That of a record which cannot be read is unknown.
    pub hash: Option<KeyHash>,
    pub slot: Slot,
    pub pointer: Pointer,
    pub charge: Charge,
}

/// Why an entry leaves the index without a tombstone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Removal {
    /// Its record has expired, and so is as good as a tombstone once it is durable.
    Expired,
    /// Recovery would not index it: its segment is retired, its tenant's floor is durable, or it is
    /// a damaged chunk.
    Unrecoverable,
}

impl Removal {
    /// Why an item's entry may be removed at `now`, if it may.
    #[inline]
    pub fn of(drive: &Drive, charge: Charge, now: u32) -> Option<Self> {
        match charge.expiry.has_passed(now) {
            true => Some(Self::Expired),
            false => drive.has_buried(charge.tenant, charge.serial).then_some(Self::Unrecoverable),
        }
    }
}

impl PartitionGuard<'_> {
    /// The index entry of a record, if it has one. The charge has the expiry of any touch.
    pub fn entry_of(&self, hash: KeyHash, record: RecordId, charge: Charge) -> Option<OldEntry> {
        let (slot, pointer) = self.partition.index.find(hash, record.address)?;
        let expiry = self.state.touches.get(record).unwrap_or(charge.expiry);
        let is_same = self.partition.allocator.record_at(record.address) == record;
        let charge = Charge { expiry, ..charge };
        is_same.then_some(OldEntry { hash: Some(hash), slot, pointer, charge })
    }

    /// Like [`Self::entry_of`], for an entry of a segment's summary.
    pub fn entry_in(&self, codec: &Codec, entry: &Entry) -> Option<OldEntry> {
        let charge = Charge::of(entry, codec.identity.generation);
        self.entry_of(entry.index_hash(), codec.record_id(entry), charge)
    }

    /// Appends a client's item or chunk, and points the index at it in place of `old`, with `reads`
    /// as its count of reads.
    pub fn put(
        &mut self,
        record: &Record<'_>,
        old: Option<OldEntry>,
        reads: Reads,
        origin: Origin,
    ) -> Result<Address, Busy> {
        let Partition { index, allocator, .. } = self.partition;
        let hash = match record.header.kind {
            Kind::Chunk => record.hash.of_chunk(record.header.cas),
            _ => record.hash,
        };
        let Some(slot) = old.map(|old| old.slot).or_else(|| index.vacancy(hash)) else {
            self.state.pressure.set_refused_key(true);
            return Err(Busy);
        };
        let (address, entry) =
            self.state.logs.replace(record, old.map(|old| old.pointer.address))?;
        let charge = self.point(slot, (address, &entry), reads, old);
        old.inspect(|old| self.forget_touch(old));
        // The index entry is set before this item evicts any, so that no reader sees the key without
        // a value for that.
        self.adjust_account(|| {
            let uploaded_bytes = record.chunks.map_or(0, |chunks| chunks.value_bytes());
            Adjustment::Put { old: old.map(|old| old.charge), new: charge, uploaded_bytes, origin }
        });
        if old.is_none() && index.is_crowded() && self.state.pressure.should_request() {
            allocator.want_reclaim();
        }
        Ok(address)
    }

    /// Copies the record of `old` to the main log. Any touch of the original stays, as a crash may
    /// yet undo the copy.
    pub fn copy(
        &mut self,
        mut record: Record<'_>,
        old: OldEntry,
        reads: Reads,
    ) -> Result<(), Busy> {
        if record.header.kind.is_item() {
            (record.header.expiry, record.header.serial) = (old.charge.expiry, old.charge.serial);
        }
        let (address, entry) = self.state.logs.keep(&record)?;
        let charge = self.point(old.slot, (address, &entry), reads, Some(old));
        let allocator = &self.partition.allocator;
        let (source, _) = allocator.geometry().locate(old.pointer.address);
        if old.pointer.reads == Reads::None
            && charge.size_bytes > 0
            && allocator.is_unproven(source)
        {
            allocator.segment_at(address).unproven_bytes.add(charge.own_bytes(old.pointer));
        }
        // An item from format 1 grows by its serial number.
        if charge.size_bytes != old.charge.size_bytes {
            self.adjust_account(|| Adjustment::Amend { old: old.charge, new: charge });
        }
        Ok(())
    }

    /// Copies a tombstone that is still needed to the main log.
    pub fn carry(&mut self, tombstone: &Record<'_>) -> Result<(), Busy> {
        let (address, entry) = self.state.logs.keep(tombstone)?;
        let segment = self.partition.allocator.segment_at(address);
        segment.other_bytes.add(entry.size_bytes + ENTRY_BYTES as u32);
        Ok(())
    }

    /// Gives an item a new expiry without writing its record. Returns false if the record should be
    /// written again instead.
    pub fn touch(&mut self, old: OldEntry, expiry: Expiry) -> bool {
        let (Partition { allocator, .. }, state) = (self.partition, &mut *self.state);
        let (record, charge) =
            (allocator.record_at(old.pointer.address), Charge { expiry, ..old.charge });
        let has_room =
            state.touches.len() < state.touches_max || state.touches.get(record).is_some();
        if (charge.size_bytes as usize) < Touches::RECORD_BYTES_MIN
            || !has_room
            || state.logs.is_tentative(record.address)
        {
            return false;
        }
        allocator.segment_at(record.address).note_touch(record.address);
        state.touches.set(record, expiry);
        state.live_data.leave(allocator, old.pointer, old.charge);
        state.live_data.enter(allocator, old.pointer, charge);
        self.adjust_account(|| Adjustment::Amend { old: old.charge, new: charge });
        true
    }

    /// Makes sure that a key has no value, whether or not it has an entry.
    pub fn delete(&mut self, hash: KeyHash, old: Option<OldEntry>) -> Result<(), Busy> {
        if old.is_some() || self.state.logs.is_in_doubt() {
            self.state.logs.delete(hash, old.map(|old| old.pointer.address))?;
            self.state.removals += 1;
        }
        if let Some(old) = old {
            self.forget_touch(&old);
            self.remove(old, Removal::Unrecoverable);
        }
        Ok(())
    }

    /// Removes an entry whose record cannot be read, so that nothing says which key it is of.
    pub fn condemn(&mut self, old: OldEntry) -> Result<(), Busy> {
        self.state.logs.condemn(old.pointer.address)?;
        self.remove(old, Removal::Unrecoverable);
        Ok(())
    }

    /// Removes an entry and its accounting.
    pub fn remove(&mut self, OldEntry { hash, slot, pointer, charge }: OldEntry, removal: Removal) {
        let (partition, state) = (self.partition, &mut *self.state);
        partition.index.remove(slot, hash);
        state.live_data.leave(&partition.allocator, pointer, charge);
        if removal == Removal::Expired {
            partition.allocator.note_expired(pointer.address, charge.own_bytes(pointer));
            state.removals += 1;
        }
        self.adjust_account(|| Adjustment::Remove(charge));
    }

    /// Stops counting chunks as live in their segments. Their entries stay, because only a read
    /// could tell them from others with the same tag.
    pub fn discount_chunks(
        &mut self,
        hash: KeyHash,
        ids: impl Iterator<Item = u64>,
        removal: Removal,
    ) {
        let Partition { index, allocator, .. } = self.partition;
        for id in ids {
            if let [(_, pointer)] = index.candidates(hash.of_chunk(id))[..] {
                let bytes = Charge::NONE.own_bytes(pointer);
                allocator.segment_at(pointer.address).other_bytes.subtract(bytes);
                if removal == Removal::Expired {
                    allocator.note_expired(pointer.address, bytes);
                }
            }
        }
    }

    /// Removes every entry that points into a retired segment whose records cannot be listed.
    /// Returns how many there were.
    pub fn remove_all_in(&mut self, id: SegmentId) -> u64 {
        let (Partition { index, allocator, .. }, mut count) = (self.partition, 0);
        index.remove_if(|_, pointer| {
            let is_inside = allocator.geometry().locate(pointer.address).0 == id;
            if is_inside {
                self.state.live_data.leave(allocator, pointer, Charge::guess(pointer));
                count += 1;
            }
            is_inside
        });
        count
    }

    /// Forgets a segment whose retirement is durable, and into which no entry points.
    pub fn end_evacuation(&mut self, victim: SegmentId) {
        let geometry = self.partition.allocator.geometry();
        self.state.touches.forget(geometry.start(victim)..geometry.start(SegmentId(victim.0 + 1)));
        self.state.logs.end_evacuation(victim);
    }

    /// Points `slot` at a record that has just been appended, and returns the record's charge.
    fn point(
        &mut self,
        slot: Slot,
        (address, entry): (Address, &Entry),
        reads: Reads,
        old: Option<OldEntry>,
    ) -> Charge {
        let Partition { index, allocator, .. } = self.partition;
        let pointer = Pointer::new(address, entry.read_bytes(), reads);
        let charge = Charge::of(entry, allocator.record_at(address).generation);
        self.state.live_data.enter(allocator, pointer, charge);
        old.inspect(|old| self.state.live_data.leave(allocator, old.pointer, old.charge));
        index.set(slot, entry.index_hash(), pointer);
        charge
    }

    #[inline]
    fn adjust_account(&mut self, adjustment: impl FnOnce() -> Adjustment) {
        if let Some(tenants) = &self.partition.tenants {
            self.state.charges.push(tenants, adjustment());
        }
    }

    fn forget_touch(&mut self, old: &OldEntry) {
        self.state.touches.forget(old.pointer.address..old.pointer.address.plus(1));
    }
}
