//! Gives back the RAM of a drive's indexes after a clearing, a little on each turn.

use crate::base::task::until;
use crate::state::context::DriveContext;

pub(super) async fn run(cx: DriveContext) {
    let (drive, mut seen) = (cx.drive(), 0);
    until(|| cx.store().is_ready().then_some(())).await;
    loop {
        // A round follows a client's clearing, unless the drive has failed.
        let finished = || drive.group_commit().finished();
        let is_stale = || drive.partitions().iter().any(|one| one.index().has_stale_buckets());
        let is_due = |&round: &u64| round != seen || (drive.has_failed() && is_stale());
        seen = until(|| Some(finished()).filter(is_due)).await;
        for partition in drive.partitions() {
            while partition.index().has_stale_buckets() {
                partition.lock().release_some_index();
                cx.pause().await;
            }
        }
    }
}
