//! Why a change is not made, and what is then done to make room for it.

use crate::log::allocator::Purpose;
use crate::state::context::DriveContext;
use crate::state::partition::PartitionGuard;

/// Why a change was not made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The key has changed since the lookup was resolved. Resolve it, and decide again.
    Conflict,
    /// There is no room yet. Try again when [`Events::retry`](crate::nonblocking::Events::retry) is
    /// set.
    Busy,
    /// There is no room, and none can be made.
    Full,
    /// The key's device has failed, is disconnected, or cannot read the key's record.
    Failed,
}

/// Refuses what a drive that may not evict has no room for.
pub(crate) fn check_room(cx: &DriveContext, growth_bytes: u64) -> Result<(), Refusal> {
    let has_room = cx.store().config().evict || cx.drive().has_room_for(growth_bytes);
    if has_room { Ok(()) } else { Err(Refusal::Full) }
}

/// Refuses new entries that would leave the index of a drive that may not evict no room for the
/// chunks that replace others.
pub(crate) fn check_index_room(
    cx: &DriveContext,
    guard: &mut PartitionGuard<'_>,
    entries: u64,
) -> Result<(), Refusal> {
    if entries == 0 || cx.store().config().evict || guard.index_can_grow_by(entries) {
        return Ok(());
    }
    guard.pressure().set_refused_key(true);
    Err(no_room(cx, guard))
}

/// The refusal for a record that [`PartitionGuard::put`] did not take.
pub(crate) fn no_room(cx: &DriveContext, guard: &mut PartitionGuard<'_>) -> Refusal {
    let index_is_full = !cx.store().config().evict
        && guard.pressure().has_refused_key()
        && !guard.is_claimed()
        && !guard.is_worth_sweeping(cx.seconds())
        && !guard.has_dead_chunks();
    if index_is_full {
        guard.pressure().set_refused_key(false);
        return Refusal::Full;
    }
    request_room(cx, Purpose::Store)
}

/// Refuses for now, requests reclaim, and arranges for the core to be woken when there is progress.
pub(crate) fn request_room(cx: &DriveContext, purpose: Purpose) -> Refusal {
    let drive = cx.drive();
    if drive.allocator().free() <= drive.allocator().min_free(purpose)
        && drive.fullness().is_exhausted(drive.packed_bytes())
    {
        return Refusal::Full;
    }
    drive.fullness().starve();
    drive.allocator().want_reclaim();
    cx.core().wake_on_progress();
    Refusal::Busy
}
