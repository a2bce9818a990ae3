//! What the keeper of [`KeySpace::RESERVED`] needs besides lookups and commits.

use super::store::Store;
use super::worker::Worker;
use crate::base::clock::Expiry;
use crate::base::ids::KeySpace;
use crate::ops::barrier::Barrier;
use crate::state::drive::Drive;

impl Store {
    /// The log space that the records of [`KeySpace::RESERVED`] take, without those that have an
    /// expiry. This takes no lock.
    pub fn reserved_bytes(&self) -> u64 {
        let partitions = self.state().drives().iter().flat_map(Drive::partitions);
        partitions.map(|partition| partition.gauges().lasting_reserved_bytes()).sum()
    }

    /// A count that rises after a clearing has removed records of [`KeySpace::RESERVED`].
    pub fn clearings(&self) -> u64 {
        self.state().drives().iter().map(|drive| drive.allocator().clearings()).sum()
    }

    /// When a key space's delayed clearing is due, or [`Expiry::NEVER`].
    pub fn pending_clearing(&self, space: KeySpace) -> Expiry {
        match self.state().tenants() {
            Some(tenants) => tenants.clear_at(space.id),
            None => self.state().drives()[0].clear_at(),
        }
    }
}

impl Worker {
    /// Starts the flushes that `barrier` waits for. Changes to [`KeySpace::RESERVED`] otherwise wait
    /// for the next flush that comes anyway, whatever the durability.
    pub fn hasten(&self, barrier: &Barrier) {
        barrier.hasten(self.state());
    }
}
