//! Clearing a key space, and the watermarks that make a tenant's clearings and evictions durable.
//!
//! A watermark is a record that ends all of one tenant's records before some position of its log.
//! It follows the records that it ends, and reclaim goes oldest first, so it is never copied. An
//! eviction needs none to be safe, because its entries stay in the index until there is one; those
//! are written with each superblock. A clearing is acknowledged only after its own.

use super::barrier::Barrier;
use super::refusal::Refusal;

use crate::base::clock::Expiry;
use crate::base::config::Durability;
use crate::base::failpoint::{Failpoint, is_enabled};
use crate::base::ids::{KeySpace, TenantId};
use crate::format::record::{Kind, RecordHeader};
use crate::log::Record;
use crate::log::allocator::Purpose;
use crate::state::context::DriveContext;
use crate::state::drive::Drive;
use crate::state::store::StoreState;
use crate::state::tenant::Tenants;

/// Ends a key space's items at `at`, or now if that has passed.
pub(crate) fn clear(
    store: &StoreState,
    space: KeySpace,
    at: Expiry,
    barrier: &mut Barrier,
) -> Result<(), Refusal> {
    if let Some(tenants) = store.tenants() {
        return clear_tenant(store, tenants, space, at, barrier);
    }
    let mut outcome = Ok(());
    for (number, drive) in store.drives().iter().enumerate() {
        let round = drive.clear(at, store.clock());
        if !drive.is_serving() {
            // Its keys would be back after a restart.
            outcome = Err(Refusal::Failed);
        } else if store.config().durability != Durability::Shutdown {
            barrier.add(number, round);
        }
    }
    outcome
}

fn clear_tenant(
    store: &StoreState,
    tenants: &Tenants,
    space: KeySpace,
    at: Expiry,
    barrier: &mut Barrier,
) -> Result<(), Refusal> {
    let now = store.clock().seconds();
    match tenants.lock_account(space.id).filter(|_| tenants.is_current(space)) {
        Some(mut account) => account.clear(at, now),
        None => return Ok(()),
    }
    if is_enabled(Failpoint::ClearingWritesNoWatermark) {
        return Ok(());
    }
    let mut outcome = Ok(());
    for (number, drive) in store.drives().iter().enumerate() {
        if !drive.is_serving() {
            // Its keys would be back after a restart.
            outcome = Err(Refusal::Failed);
            continue;
        }
        if !append_watermarks(drive, space.id, Some(at)) {
            drive.allocator().want_reclaim();
            drive.group_commit().wake_writer();
            return Err(Refusal::Busy);
        }
        if store.config().durability != Durability::Shutdown {
            barrier.add(number, drive.group_commit().ask_for_flush(u64::MAX));
        }
    }
    outcome
}

/// Appends the watermarks for evictions that a drive lacks, as far as there is room now.
pub(crate) fn mark_evictions(cx: &DriveContext) {
    if let Some(tenants) = cx.store().tenants() {
        tenants.for_each_unmarked(cx.number(), |id| append_watermarks(cx.drive(), id, None));
    }
}

/// Returns false if some log has no room.
fn append_watermarks(drive: &Drive, id: TenantId, clearing: Option<Expiry>) -> bool {
    drive.partitions().iter().all(|partition| {
        let mut guard = partition.lock();
        let mut account = partition.lock_account(id).expect("it has an account");
        let Some(watermark) = account.watermark(partition.number(), clearing) else { return true };
        let (hash, expiry) = watermark.encode();
        let key = &hash.to_bytes();
        let header =
            RecordHeader { tenant: id, expiry, ..RecordHeader::new(Kind::Tombstone, key, &[]) };
        let record = Record { hash, header, key, value: &[], chunks: None };
        let appended = guard.log_mut().append(&record, Purpose::Delete);
        appended.map(|_| account.note_appended(partition.number(), watermark)).is_ok()
    })
}
