//! How much of a partition is live.
//!
//! Reclaim may evict only when 80% of the device is live, and expired items must not count towards
//! that. So items are counted by expiry time, in steps of at most 1/32 of their lifetime.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::base::clock::Expiry;
use crate::base::ids::TenantId;
use crate::format::Generation;
use crate::format::manifest::Chunks;
use crate::format::record::INLINE_BYTES_MAX;
use crate::format::summary::{ENTRY_BYTES, Entry};
use crate::index::Pointer;
use crate::log::allocator::SegmentAllocator;
use crate::state::sizes::Sizes;

/// A count of items, and of the log space that they take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub items: u64,
    pub bytes: u64,
    /// The number of index entries for their chunks, estimated from size. It may be slightly high,
    /// or low if the chunks are compressed.
    pub chunks: u64,
    /// The sum of each record's size squared, in units of 64 bytes.
    pub squares: u64,
}

impl Totals {
    /// The space that the records take in segments of this size. A record that does not fit at the
    /// end of a segment leaves that end empty, and the larger it is, the likelier and the more.
    pub fn packed_bytes(self, segment_bytes: u32) -> u64 {
        self.bytes + self.squares / (u64::from(segment_bytes - (72 << 10)) / 64)
    }
}

impl std::ops::AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.items += other.items;
        self.bytes += other.bytes;
        self.chunks += other.chunks;
        self.squares += other.squares;
    }
}

impl std::ops::SubAssign for Totals {
    /// Saturates, because an unreadable record is subtracted with an estimated size.
    fn sub_assign(&mut self, other: Self) {
        self.items = self.items.saturating_sub(other.items);
        self.bytes = self.bytes.saturating_sub(other.bytes);
        self.chunks = self.chunks.saturating_sub(other.chunks);
        self.squares = self.squares.saturating_sub(other.squares);
    }
}

/// What one record adds to the live-data accounting.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Charge {
    pub size_bytes: u32,
    pub expiry: Expiry,
    pub tenant: TenantId,
    /// Orders a tenant's items by when they were written.
    pub serial: u64,
}

impl Charge {
    /// Chunks are charged with their manifest, so that they stop counting when it does.
    pub const NONE: Self =
        Self { size_bytes: 0, expiry: Expiry::NEVER, tenant: TenantId::NONE, serial: 0 };

    /// `generation` is that of the entry's segment.
    pub fn of(entry: &Entry, generation: Generation) -> Self {
        let Entry { size_bytes, tenant, .. } = *entry;
        let item =
            Self { size_bytes, expiry: entry.expiry(), tenant, serial: entry.serial(generation) };
        if entry.kind.is_item() { item } else { Self::NONE }
    }

    /// An estimate for a record that cannot be read.
    pub fn guess(pointer: Pointer) -> Self {
        Self { size_bytes: pointer.size_bytes_max() as u32, ..Self::NONE }
    }

    pub fn totals(self) -> Totals {
        let items = u64::from(self.size_bytes != 0);
        let chunks = Some(Chunks::count_for(self.size_bytes.into())).filter(|&count| count > 1);
        let bytes = u64::from(self.size_bytes) + items * ENTRY_BYTES as u64;
        let squares = bytes * bytes.min(INLINE_BYTES_MAX as u64) / 64;
        Totals { items, bytes, chunks: chunks.unwrap_or(0), squares }
    }

    /// What the record itself takes in its segment, without any chunks.
    pub fn own_bytes(self, pointer: Pointer) -> u32 {
        let read_bytes = pointer.size_bytes_max() as u32;
        let serial_bytes = if self.tenant.is_tenant() { size_of::<u64>() } else { 0 };
        (ENTRY_BYTES + serial_bytes) as u32
            + if self.size_bytes == 0 { read_bytes } else { self.size_bytes.min(read_bytes) }
    }

    /// The end of the expiry step that the item is counted in. `since` must be the same when a
    /// record is added and removed; it is when the record's segment was opened or recovered.
    fn step(self, since: u32) -> u64 {
        let lifetime = self.expiry.0.saturating_sub(since).max(32);
        u64::from(self.expiry.0).next_multiple_of(1 << (lifetime.ilog2() - 5))
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Step {
    totals: Totals,
    first_expiry: u32,
    last_expiry: u32,
}

/// The steps that have not ended, although their items have begun to expire.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Expiring {
    wholly: Totals,
    partly: Totals,
}

impl Expiring {
    /// The sum that `step` is part of at `now`, if any.
    #[inline]
    fn of(&mut self, step: &Step, now: u64) -> Option<&mut Totals> {
        let is_whole = u64::from(step.last_expiry) <= now;
        let sum = if is_whole { &mut self.wholly } else { &mut self.partly };
        (u64::from(step.first_expiry) <= now).then_some(sum)
    }

    #[inline]
    fn add(&mut self, step: &Step, now: u64) {
        self.of(step, now).into_iter().for_each(|sum| *sum += step.totals);
    }

    #[inline]
    fn remove(&mut self, step: &Step, now: u64) {
        self.of(step, now).into_iter().for_each(|sum| *sum -= step.totals);
    }
}

/// The counts are as of the last [`Self::advance`].
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct LiveData {
    /// Everything in the index.
    indexed: Totals,
    /// The part of that which is in the reserved key space.
    reserved: Totals,
    /// The size of those reserved records that never expire.
    lasting_reserved_bytes: u64,
    sizes: Sizes,
    /// The indexed items whose expiry step has ended.
    lapsed: Totals,
    lapsed_through: u64,
    expiring: Expiring,
    /// The steps that have not ended, by end time. There are at most 64 for each of 27 widths.
    steps: BTreeMap<u64, Step>,
}

impl LiveData {
    /// Counts a record that enters the index, here and in its segment.
    pub fn enter(&mut self, allocator: &SegmentAllocator, pointer: Pointer, charge: Charge) {
        let segment = allocator.segment_at(pointer.address);
        let tally = if charge.size_bytes == 0 { &segment.other_bytes } else { &segment.item_bytes };
        tally.add(charge.own_bytes(pointer));
        segment.note_expiry(charge.expiry);
        self.add(charge, segment.opened_at());
    }

    /// Undoes [`Self::enter`]. A chunk has stopped counting in its segment with its value.
    pub fn leave(&mut self, allocator: &SegmentAllocator, pointer: Pointer, charge: Charge) {
        let segment = allocator.segment_at(pointer.address);
        if charge.size_bytes != 0 {
            segment.item_bytes.subtract(charge.own_bytes(pointer));
        }
        self.remove(charge, segment.opened_at());
    }

    fn add(&mut self, charge: Charge, since: u32) {
        self.indexed += charge.totals();
        if charge.tenant == TenantId::RESERVED {
            self.lasting_reserved_bytes += Self::lasting_bytes(charge);
            return self.reserved += charge.totals();
        }
        self.sizes.add(charge.size_bytes, charge.totals().items);
        if charge.expiry == Expiry::NEVER {
            return;
        }
        match charge.step(since) {
            end if end <= self.lapsed_through => self.lapsed += charge.totals(),
            end => {
                let (expiry, totals) = (charge.expiry.0, Totals::default());
                let new = Step { totals, first_expiry: expiry, last_expiry: expiry };
                let step = self.steps.entry(end).or_insert(new);
                self.expiring.remove(step, self.lapsed_through);
                step.totals += charge.totals();
                step.first_expiry = step.first_expiry.min(expiry);
                step.last_expiry = step.last_expiry.max(expiry);
                self.expiring.add(step, self.lapsed_through);
            }
        }
    }

    fn remove(&mut self, charge: Charge, since: u32) {
        self.indexed -= charge.totals();
        if charge.tenant == TenantId::RESERVED {
            self.lasting_reserved_bytes -= Self::lasting_bytes(charge);
            return self.reserved -= charge.totals();
        }
        self.sizes.remove(charge.size_bytes, charge.totals().items);
        if charge.expiry == Expiry::NEVER {
            return;
        }
        match self.steps.get_mut(&charge.step(since)) {
            Some(step) => {
                self.expiring.remove(step, self.lapsed_through);
                step.totals -= charge.totals();
                self.expiring.add(step, self.lapsed_through);
            }
            None => self.lapsed -= charge.totals(),
        }
    }

    pub fn reserved(&self) -> Totals {
        self.reserved
    }

    pub fn lasting_reserved_bytes(&self) -> u64 {
        self.lasting_reserved_bytes
    }

    fn lasting_bytes(charge: Charge) -> u64 {
        if charge.expiry == Expiry::NEVER { charge.totals().bytes } else { 0 }
    }

    pub fn sizes(&self) -> &Sizes {
        &self.sizes
    }

    /// Moves the steps that have ended into `lapsed`.
    pub fn advance(&mut self, now: u32) {
        self.lapsed_through = self.lapsed_through.max(now.into());
        while let Some(step) = self.steps.first_entry().filter(|step| *step.key() <= now.into()) {
            self.lapsed += step.remove().totals;
        }
        self.expiring = Expiring::default();
        self.steps.values().for_each(|step| self.expiring.add(step, self.lapsed_through));
    }

    /// What is in the index and certain to have expired.
    #[inline]
    pub fn expired(&self) -> Totals {
        let mut expired = self.lapsed;
        expired += self.expiring.wholly;
        expired
    }

    /// What counts as live, although some of it has expired.
    pub fn due(&self) -> Totals {
        self.expiring.partly
    }

    #[inline]
    pub fn live(&self) -> Totals {
        let mut live = self.indexed;
        live -= self.expired();
        live
    }

    /// Forgets every item, but not the time.
    pub fn clear(&mut self) {
        *self = Self { lapsed_through: self.lapsed_through, ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_items_are_never_undercounted_nor_counted_long_after_they_expire() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut live_data = LiveData::default();
        let mut held: Vec<(Charge, u32)> = Vec::new();
        for now in 1_000_000..1_005_000 {
            live_data.advance(now);
            let expiry = if random.bool() { now - 5 + random.u32(..2000) } else { 0 };
            held.push((Charge { size_bytes: 40, expiry: Expiry(expiry), ..Charge::NONE }, now));
            live_data.add(held[held.len() - 1].0, now);
            if random.u8(..3) == 0 {
                let (charge, since) = held.swap_remove(random.usize(..held.len()));
                live_data.remove(charge, since);
            }
            let live_at =
                |time| held.iter().filter(|(one, _)| !one.expiry.has_passed(time)).count();
            let counted = live_data.live().items as usize;
            assert!((live_at(now)..=live_at(now - 2000 / 32)).contains(&counted));
            assert!(counted - live_data.due().items as usize <= live_at(now));
        }
        for (charge, since) in held {
            live_data.remove(charge, since);
        }
        assert_eq!((live_data.indexed, live_data.expired(), live_data.due()), Default::default());
    }
}
