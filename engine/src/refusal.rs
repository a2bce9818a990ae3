//! Why a change is not made, and what is then done to make room for it.

use crate::lane::Lane;
use crate::partition::{Books, Partition};

/// Why a change was not made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The key has changed since the lookup was resolved. Resolve it, and decide again.
    Stale,
    /// There is no room yet. Try again when [`Events::retry`](crate::Events::retry) is set.
    Busy,
    /// There is no room, and none can be made.
    Full,
    /// The key's device has failed, is disconnected, or cannot read the key's record.
    Failed,
}

/// Refuses what a drive that may not evict has no room for.
pub(crate) fn admit(lane: &Lane, growth_bytes: u64) -> Result<(), Refusal> {
    let drive = lane.drive();
    if lane.store().config.evict || drive.fullness.admits(drive, growth_bytes) {
        Ok(())
    } else {
        Err(Refusal::Full)
    }
}

/// The refusal for a record that [`Partition::put`] did not take.
pub(crate) fn no_room(lane: &Lane, partition: &Partition, books: &mut Books) -> Refusal {
    let index_is_full = !lane.store().config.evict
        && books.refused_key
        && !books.reclaiming
        && !partition.is_worth_sweeping(books, lane.seconds())
        && !partition.has_dead_chunks(books, lane.seconds());
    if index_is_full {
        books.refused_key = false;
        return Refusal::Full;
    }
    busy(lane)
}

/// Refuses for now, and sees to it that room is made and the core is told.
pub(crate) fn busy(lane: &Lane) -> Refusal {
    let drive = lane.drive();
    if drive.fullness.is_wedged() {
        return Refusal::Full;
    }
    drive.fullness.starve();
    drive.want_reclaim();
    lane.turn.expect_progress();
    Refusal::Busy
}
