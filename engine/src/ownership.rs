//! Keeps two hosts from writing to one drive.
//!
//! Locks hold only within a host, and not every device has reservations. So the root is a heartbeat
//! too. Its owner writes it each second, and first reads it to see that nobody else has.
//!
//! On a device that other hosts can reach, a newcomer watches the root for [`QUIET`], and takes the
//! drive only if nothing has changed. An owner that was paused meanwhile must not write until it has
//! looked again, so it writes only under a lease that is shorter than that.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::format::Address;
use crate::format::root::{Found, ROOT_BYTES, Root};
use crate::io::{Class, Io};
use crate::lane::Lane;
use crate::task::until;

pub(crate) const QUIET: Duration = Duration::from_secs(3);
const LEASE_US: u64 = 1_500_000;
const RENEWAL_US: u64 = 500_000;

/// The root that this process last read from a drive or sent to it. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct LastRoot(Arc<Mutex<Option<Box<Root>>>>);

impl LastRoot {
    pub fn get(&self) -> Option<Box<Root>> {
        self.0.lock().clone()
    }

    pub fn set(&self, root: Box<Root>) {
        *self.0.lock() = Some(root);
    }

    /// Fails if someone else has written to the drive. Damage and read errors prove nothing, and
    /// an older root of this drive's is a write that was lost.
    pub async fn confirm(&self, io: &Io) -> io::Result<()> {
        let read = io.read(Address(0), 2 * ROOT_BYTES, Class::Probe).wait().await;
        let (Ok(bytes), Some(own)) = (read, &*self.0.lock()) else { return Ok(()) };
        let what_happened = match Root::find(&bytes) {
            Found::Root { root, .. }
                if root == *own || (root.salt == own.salt && root.counter < own.counter) =>
            {
                return Ok(());
            }
            Found::Damaged => return Ok(()),
            Found::Nothing => "something else has overwritten its root",
            Found::Root { .. } | Found::Newer { .. } => "another windrow has written to it",
        };
        Err(io::Error::new(io::ErrorKind::ResourceBusy, what_happened))
    }

    /// Lets the drive's writer write only while its ownership has lately been confirmed.
    pub async fn renew_lease(&self, lane: &Lane) {
        lane.io().allow_changes(0);
        loop {
            let asked_at_us = lane.now().monotonic_us;
            if let Err(cause) = self.confirm(lane.io()).await {
                return lane.fail(&cause);
            }
            lane.io().allow_changes(asked_at_us + LEASE_US);
            until(|| lane.has_come(asked_at_us + RENEWAL_US).then_some(())).await;
        }
    }
}
