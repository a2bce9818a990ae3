//! Clearing a key space.

use super::barrier::Barrier;
use super::refusal::Refusal;
use crate::base::clock::Expiry;
use crate::base::config::Durability;
use crate::base::failpoint::{Failpoint, is_enabled};
use crate::base::ids::KeySpace;
use crate::state::store::StoreState;

/// Ends a key space's items at `at`, or now if that has passed.
pub(crate) fn clear(
    store: &StoreState,
    space: KeySpace,
    at: Expiry,
    barrier: &mut Barrier,
) -> Result<(), Refusal> {
    if let Some(tenants) = store.tenants() {
        match tenants.lock_account(space.id).filter(|_| tenants.is_current(space)) {
            Some(mut account) => account.clear(at, store.clock().seconds()),
            None => return Ok(()),
        }
    }
    let mut outcome = Ok(());
    for (number, drive) in store.drives().iter().enumerate() {
        let round = match store.tenants() {
            Some(_) if is_enabled(Failpoint::ClearingNotAwaited) => 0,
            // Every round takes the tenants' floors with it.
            Some(_) => drive.group_commit().ask_for_flush(0),
            None => drive.clear(at, store.clock()),
        };
        if !drive.is_serving() {
            // Its keys would be back after a restart.
            outcome = Err(Refusal::Failed);
        } else if store.config().durability != Durability::Shutdown {
            barrier.add(number, round);
        }
    }
    outcome
}
