//! Puts tenants' floors in the logs.
//!
//! A watermark follows the records that it ends, and reclaim goes oldest first, so it is never
//! copied. An eviction needs none to be safe, as its entries stay in the index until there is one;
//! those are written with each root. A clearing is acknowledged only after its own.

use std::sync::atomic::Ordering;

use super::{Tenant, TenantId, Tenants};
use crate::barrier::Barrier;
use crate::clock::Expiry;
use crate::config::Durability;
use crate::drive::Drive;
use crate::format::record::{Head, Kind};
use crate::format::watermark::Watermark;
use crate::log::{Busy, Record};
use crate::partition::Partition;
use crate::planted::{Fault, planted};
use crate::refusal::Refusal;
use crate::shared::Shared;
use crate::space::Claimant;

impl Tenants {
    /// Writes the watermarks that a drive lacks, as far as there is room now.
    pub fn mark(&self, drive: &Drive, drive_number: usize) {
        let bit = 1 << drive_number;
        for (id, account) in self.ids().zip(&self.accounts) {
            let drives = &account.unmarked_drives;
            if drives.load(Ordering::Relaxed) & bit != 0 {
                drives.fetch_and(!bit, Ordering::Acquire);
                if drive.partitions.iter().any(|one| self.write(drive, one, id, None).is_err()) {
                    drives.fetch_or(bit, Ordering::Relaxed);
                }
            }
        }
    }

    /// Ends a tenant's items at `at`, or now if that has passed.
    pub fn clear(
        &self,
        store: &Shared,
        tenant: Tenant,
        at: Expiry,
        barrier: &mut Barrier,
    ) -> Result<(), Refusal> {
        let now = store.clock.seconds();
        match self.tab(tenant.id).filter(|_| self.is_current(tenant)) {
            Some(mut tab) => tab.clear(at, now),
            None => return Ok(()),
        }
        if planted(Fault::ClearingWritesNoWatermark) {
            return Ok(());
        }
        for (number, drive) in store.drives.iter().enumerate().filter(|(_, one)| !one.has_failed())
        {
            for partition in &drive.partitions {
                if self.write(drive, partition, tenant.id, Some(at)).is_err() {
                    drive.want_reclaim();
                    drive.writer_bell.ring();
                    return Err(Refusal::Busy);
                }
            }
            if store.config.durability != Durability::Shutdown {
                barrier.add(number, drive.rounds.ask_for_flush(u64::MAX));
                drive.writer_bell.ring();
            }
        }
        // A failed drive's keys would be back after a restart.
        if store.drives.iter().any(Drive::has_failed) { Err(Refusal::Failed) } else { Ok(()) }
    }

    /// Appends a watermark for a `clearing`, or else for a floor that has none.
    fn write(
        &self,
        drive: &Drive,
        partition: &Partition,
        id: TenantId,
        clearing: Option<Expiry>,
    ) -> Result<(), Busy> {
        let books = &mut *partition.lock();
        let (mut tab, number) = (self.tab(id).expect("it has an account"), partition.number);
        let floor = tab.account.floor(number);
        let watermark = match clearing {
            None if floor <= tab.books.marked[number] => return Ok(()),
            Some(at) if at == tab.account.clear_at() => {
                Watermark { floor: tab.books.eras.end_in(number), from: at, is_clearing: true }
            }
            // The clearing has been carried out, or replaced by one that writes its own.
            _ => {
                let is_clearing = clearing.is_some() && tab.account.clear_at() == Expiry::NEVER;
                Watermark { floor, from: Expiry::PAST, is_clearing }
            }
        };
        let (hash, expiry) = watermark.encode();
        let key = &hash.to_bytes();
        let head = Head { tenant: id, expiry, ..Head::new(Kind::Tombstone, key, &[]) };
        let record = Record { hash, head, key, value: &[], chunks: None };
        books.log.append(drive, &record, Claimant::Delete)?;
        if watermark.from == Expiry::PAST {
            tab.books.marked[number] = floor;
        }
        Ok(())
    }
}
