//! Brings the accounts back while one partition is replayed.

use std::collections::BTreeMap;

use super::eras::ERAS_PER_QUOTA;
use super::{TenantId, Tenants};
use crate::clock::Expiry;
use crate::format::Position;
use crate::format::watermark::Watermark;
use crate::ledger::Charge;

pub(crate) struct Restoration<'a> {
    tenants: &'a Tenants,
    partition: usize,
    /// Clearings that are still to come.
    pending: BTreeMap<TenantId, Expiry>,
    /// A floor has risen since this was last taken.
    pub has_new_floors: bool,
}

impl<'a> Restoration<'a> {
    pub fn new(tenants: &'a Tenants, partition: usize) -> Self {
        Self { tenants, partition, pending: BTreeMap::new(), has_new_floors: false }
    }

    pub fn note(&mut self, id: TenantId, watermark: Watermark, now: u32) {
        let Some(mut tab) = self.tenants.tab(id) else { return };
        if watermark.is_clearing {
            self.pending.remove(&id);
        }
        if watermark.from.has_passed(now) {
            tab.account.raise_floor(self.partition, watermark.floor);
            tab.books.marked[self.partition] = tab.account.floor(self.partition);
            self.has_new_floors = true;
        } else {
            self.pending.insert(id, watermark.from);
        }
    }

    pub fn hides(&self, id: TenantId, at: Position) -> bool {
        self.tenants.account(id).is_some_and(|account| account.hides(self.partition, at))
    }

    /// Takes one tenant's live items, oldest first. Equal parts of them join each era, so that an
    /// era is of about one age in all partitions.
    pub fn admit(&self, id: TenantId, items: impl Iterator<Item = (Position, Charge)> + Clone) {
        let Some(mut tab) = self.tenants.tab(id) else { return };
        let total: u64 = items.clone().map(|(_, charge)| tab.load_of(charge).weight).sum();
        let mut before = 0;
        for (at, charge) in items {
            let (load, era) = (tab.load_of(charge), before * ERAS_PER_QUOTA as u64 / total);
            tab.books.eras.restore(era as usize, self.partition, at, load);
            before += load.weight;
        }
    }

    pub fn finish(self) {
        for (id, at) in self.pending {
            self.tenants.tab(id).expect("it was noted").set_clear_at(at);
        }
    }
}
