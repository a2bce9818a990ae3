//! Gives back the RAM of a drive's indexes after a clearing, a little on each turn.

use crate::base::task::until;
use crate::state::context::DriveContext;

pub(super) async fn run(cx: DriveContext) {
    let mut seen = 0;
    until(|| cx.store().is_ready().then_some(())).await;
    loop {
        // A round follows every clearing.
        let finished = || cx.drive().group_commit().finished();
        seen = until(|| Some(finished()).filter(|&round| round != seen)).await;
        for partition in cx.drive().partitions() {
            while partition.index().has_stale_buckets() {
                partition.lock().release_some_index();
                cx.pause().await;
            }
        }
    }
}
