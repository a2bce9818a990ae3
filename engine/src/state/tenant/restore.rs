//! Restores the tenants' accounts while one partition is replayed.

use std::collections::BTreeMap;

use super::age_groups::GROUPS_PER_QUOTA;
use super::{TenantId, Tenants};
use crate::base::clock::Expiry;
use crate::format::Position;
use crate::format::watermark::Watermark;
use crate::state::live_data::Charge;

pub(crate) struct Restoration<'a> {
    tenants: &'a Tenants,
    partition: usize,
    /// Clearings that are still to come.
    pending: BTreeMap<TenantId, Expiry>,
    /// A floor has risen since this flag was last reset.
    pub has_new_floors: bool,
}

impl<'a> Restoration<'a> {
    pub fn new(tenants: &'a Tenants, partition: usize) -> Self {
        Self { tenants, partition, pending: BTreeMap::new(), has_new_floors: false }
    }

    pub fn note(&mut self, id: TenantId, watermark: Watermark, now: u32) {
        let Some(mut guard) = self.tenants.lock_account(id) else { return };
        if watermark.is_clearing {
            self.pending.remove(&id);
        }
        if watermark.from.has_passed(now) {
            guard.account.raise_floor(self.partition, watermark.floor);
            guard.state.marked[self.partition] = guard.account.floor(self.partition);
            self.has_new_floors = true;
        } else {
            self.pending.insert(id, watermark.from);
        }
    }

    pub fn hides(&self, id: TenantId, at: Position) -> bool {
        self.tenants.hides(id, self.partition, at)
    }

    /// Adds one tenant's live items, oldest first. Equal parts of them join each group, so that a
    /// group has about the same age in all partitions.
    pub fn admit(&self, id: TenantId, items: impl Iterator<Item = (Position, Charge)> + Clone) {
        let Some(mut guard) = self.tenants.lock_account(id) else { return };
        let total: u64 = items.clone().map(|(_, charge)| guard.load_of(charge).weight).sum();
        let mut before = 0;
        for (at, charge) in items {
            let (load, group) = (guard.load_of(charge), before * GROUPS_PER_QUOTA as u64 / total);
            guard.state.groups.restore(group as usize, self.partition, at, load);
            before += load.weight;
        }
    }

    pub fn finish(self) {
        for (id, at) in self.pending {
            self.tenants.lock_account(id).expect("it was noted").set_clear_at(at);
        }
    }
}
