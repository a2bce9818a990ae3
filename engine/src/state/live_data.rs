//! How much of a partition is live.
//!
//! Reclaim may evict only when half the device is live, and expired items must not count towards
//! that. So items are counted by expiry time, in steps of at most 1/32 of their lifetime.

use std::collections::BTreeMap;

use crate::base::clock::Expiry;
use crate::base::ids::TenantId;
use crate::format::record::{Chunks, Kind};
use crate::format::summary::{ENTRY_BYTES, Entry};
use crate::index::Pointer;
use crate::state::sizes::Sizes;

/// A count of items, and of the log space that they take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Totals {
    pub items: u64,
    pub bytes: u64,
    /// The number of index entries for their chunks, estimated from size. It may be slightly high,
    /// or low if the chunks are compressed.
    pub chunks: u64,
}

impl std::ops::AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.items += other.items;
        self.bytes += other.bytes;
        self.chunks += other.chunks;
    }
}

impl std::ops::SubAssign for Totals {
    /// Saturates, because an unreadable record is subtracted with an estimated size.
    fn sub_assign(&mut self, other: Self) {
        self.items = self.items.saturating_sub(other.items);
        self.bytes = self.bytes.saturating_sub(other.bytes);
        self.chunks = self.chunks.saturating_sub(other.chunks);
    }
}

/// What one record adds to the live-data accounting.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Charge {
    pub size_bytes: u32,
    pub expiry: Expiry,
    pub tenant: TenantId,
}

impl Charge {
    /// Chunks are charged with their manifest, so that they stop counting when it does.
    pub const NONE: Self = Self { size_bytes: 0, expiry: Expiry::NEVER, tenant: TenantId::NONE };

    pub fn of(entry: &Entry) -> Self {
        match entry.kind {
            Kind::Value | Kind::Large => {
                Self { size_bytes: entry.size_bytes, expiry: entry.expiry(), tenant: entry.tenant }
            }
            Kind::Chunk | Kind::Tombstone => Self::NONE,
        }
    }

    /// An estimate for a record that cannot be read.
    pub fn guess(pointer: Pointer) -> Self {
        Self { size_bytes: pointer.size_bytes_max() as u32, ..Self::NONE }
    }

    pub fn totals(self) -> Totals {
        let items = u64::from(self.size_bytes != 0);
        let chunks = Some(Chunks::count_for(self.size_bytes.into())).filter(|&count| count > 1);
        let bytes = u64::from(self.size_bytes) + items * ENTRY_BYTES as u64;
        Totals { items, bytes, chunks: chunks.unwrap_or(0) }
    }

    /// The end of the expiry step that the item is counted in. `since` must be the same when a
    /// record is added and removed; it is when the record's segment was opened or recovered.
    fn step(self, since: u32) -> u64 {
        let lifetime = self.expiry.0.saturating_sub(since).max(32);
        u64::from(self.expiry.0).next_multiple_of(1 << (lifetime.ilog2() - 5))
    }
}

#[derive(Default)]
struct Step {
    totals: Totals,
    last_expiry: u32,
}

#[derive(Default)]
pub(crate) struct LiveData {
    /// Everything in the index.
    indexed: Totals,
    sizes: Sizes,
    /// The indexed items whose expiry step has ended.
    lapsed: Totals,
    lapsed_through: u64,
    /// The steps that have not ended, by end time. There are at most 64 for each of 27 widths.
    steps: BTreeMap<u64, Step>,
}

impl LiveData {
    pub fn add(&mut self, charge: Charge, since: u32) {
        self.indexed += charge.totals();
        self.sizes.add(charge.size_bytes, charge.totals().items);
        if charge.expiry == Expiry::NEVER {
            return;
        }
        match charge.step(since) {
            end if end <= self.lapsed_through => self.lapsed += charge.totals(),
            end => {
                let step = self.steps.entry(end).or_default();
                step.totals += charge.totals();
                step.last_expiry = step.last_expiry.max(charge.expiry.0);
            }
        }
    }

    pub fn remove(&mut self, charge: Charge, since: u32) {
        self.indexed -= charge.totals();
        self.sizes.remove(charge.size_bytes, charge.totals().items);
        if charge.expiry == Expiry::NEVER {
            return;
        }
        match self.steps.get_mut(&charge.step(since)) {
            Some(step) => step.totals -= charge.totals(),
            None => self.lapsed -= charge.totals(),
        }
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
    }

    /// What is in the index and certain to have expired.
    pub fn expired(&self, now: u32) -> Totals {
        let mut expired = self.lapsed;
        for step in self.steps.values().filter(|step| step.last_expiry <= now) {
            expired += step.totals;
        }
        expired
    }

    /// The live bytes as of the last [`Self::advance`], or a few more. Unlike [`Self::live`], this
    /// takes constant time.
    pub fn live_bytes_upper_bound(&self) -> u64 {
        self.indexed.bytes.saturating_sub(self.lapsed.bytes)
    }

    pub fn live(&self, now: u32) -> Totals {
        let mut live = self.indexed;
        live -= self.expired(now);
        live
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
            let expiry = if random.bool() { now - 5 + random.u32(..2000) } else { 0 };
            held.push((Charge { size_bytes: 40, expiry: Expiry(expiry), ..Charge::NONE }, now));
            live_data.add(held[held.len() - 1].0, now);
            if random.u8(..3) == 0 {
                let (charge, since) = held.swap_remove(random.usize(..held.len()));
                live_data.remove(charge, since);
            }
            if random.bool() {
                live_data.advance(now);
            }
            let live_at =
                |time| held.iter().filter(|(one, _)| !one.expiry.has_passed(time)).count();
            let counted = live_data.live(now).items as usize;
            assert!((live_at(now)..=live_at(now - 2000 / 32)).contains(&counted));
        }
        for (charge, since) in held {
            live_data.remove(charge, since);
        }
        assert_eq!((live_data.indexed, live_data.expired(u32::MAX)), Default::default());
    }
}
