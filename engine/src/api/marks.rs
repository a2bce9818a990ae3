//! Marks, which tell the items that were stored before a moment from those stored after it.

use std::sync::Arc;

use super::store::Store;
use super::worker::Worker;
use crate::base::clock::Expiry;
use crate::format::Position;
use crate::ops::lookup::Lookup;
use crate::state::partition::Partition;

/// A moment in one run of a store. Every item from before it counts as older. So does a later one
/// that reclaim has moved. An item that is written again, as by a touch, counts as newer.
#[derive(Clone, Debug)]
pub struct Mark(Arc<[Box<[Position]>]>);

impl Store {
    /// The present moment. The store must be ready. This locks each partition in turn.
    pub fn mark(&self) -> Mark {
        let drives = self.state().drives().iter();
        Mark(drives.map(|drive| drive.partitions().iter().map(Partition::head).collect()).collect())
    }

    /// Makes the items that are older than `mark` misses for lookups and key scans, in place of
    /// those that were hidden. They stay in the store, and a change to their key replaces them.
    /// None shows all items again, as does a restart.
    pub fn hide_before(&self, mark: Option<&Mark>) {
        for (drive_number, drive) in self.state().drives().iter().enumerate() {
            for (number, partition) in drive.partitions().iter().enumerate() {
                partition.hide_before(mark.map(|mark| mark.0[drive_number][number]));
            }
        }
    }

    /// Keeps reads from writing tenants' items again, which would make them newer than every mark.
    pub fn pause_renewals(&self, are_paused: bool) {
        self.state().tenants().iter().for_each(|tenants| tenants.pause_renewals(are_paused));
    }
}

impl Worker {
    /// The expiry of the item that `lookup` has resolved, whether or not it is hidden, if the item
    /// is older than `mark`.
    pub fn expiry_if_older(&self, lookup: &Lookup, mark: &Mark) -> Option<Expiry> {
        let found = lookup.found().filter(|_| lookup.item().is_some() || lookup.is_withheld())?;
        let cx = self.drive_of(lookup.hash);
        let number = cx.drive().partition_of(lookup.hash);
        let position = mark.0[cx.number()][number];
        let is_older = cx.drive().partitions()[number].may_be_older(found.record_id, position);
        is_older.then_some(found.header.expiry)
    }
}
