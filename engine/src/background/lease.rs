//! Renews this host's lease on a drive that other hosts can reach (see `log/ownership.rs`).

use std::io;

use crate::base::task::until;
use crate::device::io::deadline::DEADLINE_US;
use crate::log::ownership::{LEASE_RENEWAL_US, LEASE_US, LastSuperblock, Probe};
use crate::state::context::DriveContext;

/// Lets the drive be served and written only while it has lately been confirmed to be this host's.
pub(super) async fn renew(cx: &DriveContext, last: &LastSuperblock) {
    cx.io().allow_writes(0);
    let (mut lease_end_us, mut leaseless_us) = (0, 0);
    loop {
        let asked_at_us = cx.now().monotonic_us;
        let may_renew = match last.confirm(cx.io()).await {
            Ok(Probe::Unchanged) => true,
            // While the lease has not lapsed the heartbeat has gone on, so no other host has had
            // cause to take the drive. Holding writes back would only delay acknowledged changes.
            Ok(Probe::Unreadable(_)) => cx.now().monotonic_us < lease_end_us,
            Err(cause) => return cx.fail(&cause),
        };
        let took_us = cx.now().monotonic_us - asked_at_us;
        if may_renew && took_us < LEASE_US {
            (lease_end_us, leaseless_us) = (asked_at_us + LEASE_US, 0);
            cx.io().allow_writes(lease_end_us);
            cx.drive().extend_lease(lease_end_us);
        } else if !cx.drive().service().is_disconnected() {
            // One long wait may be the process's own pause, so it counts for little.
            leaseless_us += took_us.clamp(LEASE_RENEWAL_US, 2 * LEASE_US);
        }
        // Writes wait for a lease, so a drive that gives none has in effect hung.
        if leaseless_us >= DEADLINE_US {
            let message =
                "its superblock cannot be read in time, so another host may have taken it";
            return cx.fail(&io::Error::new(io::ErrorKind::TimedOut, message));
        }
        until(|| cx.has_come(asked_at_us + LEASE_RENEWAL_US).then_some(())).await;
    }
}
