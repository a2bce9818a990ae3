//! Tells the device which segments are dead (TRIM), and then frees them.

use crate::base::task::until;
use crate::device::Operation;
use crate::log::allocator::Purpose;
use crate::state::context::DriveContext;

/// Neighbouring segments go in one request, up to this much.
const RUN_BYTES_MAX: u64 = 64 << 20;

/// A segment is not free until its discard has finished, as a late discard could erase a new write.
pub(super) async fn run(cx: DriveContext) {
    let drive = cx.drive();
    let segment_bytes = u64::from(drive.geometry().segment_bytes);
    loop {
        let run =
            until(|| drive.allocator().next_discard((RUN_BYTES_MAX / segment_bytes) as usize))
                .await;
        // A discard is only advice, so it is skipped when writers are short of free segments.
        if drive.allocator().free() > drive.allocator().min_free(Purpose::Store) {
            let offset = drive.geometry().start(run[0]).0;
            let discard = Operation::Discard { offset, bytes: run.len() as u64 * segment_bytes };
            if let Err(cause) = cx.io().perform(discard).await {
                tracing::debug!("cannot discard part of {}: {cause}", drive.name());
            }
        }
        drive.allocator().finish_discard(run);
        cx.store().cores().wake_waiters();
    }
}
