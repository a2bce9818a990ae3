//! Tells the device which segments are dead (TRIM), and then frees them.

use crate::device::Operation;
use crate::lane::Lane;
use crate::space::Claimant;
use crate::task::until;

/// Neighbouring segments go in one request, up to this much.
const RUN_BYTES_MAX: u64 = 64 << 20;

/// A segment is not free until its discard has finished, which could otherwise overtake a write.
pub(crate) async fn run(lane: Lane) {
    let drive = lane.drive();
    let segment_bytes = u64::from(drive.geometry.segment_bytes);
    loop {
        let run =
            until(|| drive.space.next_dead_run((RUN_BYTES_MAX / segment_bytes) as usize)).await;
        // Writers that are out of room should not wait for advice to the device.
        if drive.space.free() > drive.space.floor(Claimant::Store) {
            let offset = drive.geometry.start(run[0]).0;
            let discard = Operation::Discard { offset, bytes: run.len() as u64 * segment_bytes };
            if let Err(cause) = lane.io().perform(discard).await {
                tracing::debug!("cannot discard part of {}: {cause}", drive.name());
            }
        }
        drive.space.revive(run);
        lane.store().wake_waiters();
    }
}
