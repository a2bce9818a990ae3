//! Keeps two hosts from writing to one drive.
//!
//! Locks hold only within a host, and not every device has reservations. So the superblock is a heartbeat
//! too. Its owner writes it each second, and first reads it to see that nobody else has.
//!
//! On a device that other hosts can reach, a newcomer watches the superblock for [`QUIET`], and takes the
//! drive only if nothing has changed. An owner that was paused meanwhile must not write until it has
//! looked again, so it writes only under a lease that is shorter than that.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::device::io::{Class, Io};
use crate::format::Address;
use crate::format::superblock::{Found, SUPERBLOCK_BYTES, Superblock};

/// The superblock is written at least this often. So it also tells recovery, to within this time, how
/// far the logs were flushed, how far the clock had run, and when the outage began.
pub(crate) const HEARTBEAT_US: u64 = 1_000_000;
pub(crate) const QUIET: Duration = Duration::from_secs(3);
/// For how long a confirmation lets the owner write.
pub(crate) const LEASE_US: u64 = 1_500_000;

/// The superblock that this process last read from a drive or sent to it. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct LastSuperblock(Arc<Mutex<Option<Box<Superblock>>>>);

impl LastSuperblock {
    pub fn get(&self) -> Option<Box<Superblock>> {
        self.0.lock().clone()
    }

    pub fn set(&self, superblock: Box<Superblock>) {
        *self.0.lock() = Some(superblock);
    }

    /// Fails if someone else has written to the drive. Damage and read errors prove nothing, and
    /// an older superblock of this drive's is a write that was lost.
    pub async fn confirm(&self, io: &Io) -> io::Result<()> {
        let read = io.read(Address(0), 2 * SUPERBLOCK_BYTES, Class::Probe).wait().await;
        let (Ok(bytes), Some(own)) = (read, &*self.0.lock()) else { return Ok(()) };
        let what_happened = match Superblock::find(&bytes) {
            Found::Superblock { superblock, .. }
                if superblock == *own
                    || (superblock.salt == own.salt && superblock.counter < own.counter) =>
            {
                return Ok(());
            }
            Found::Damaged => return Ok(()),
            Found::Nothing => "something else has overwritten its superblock",
            Found::Superblock { .. } | Found::Newer { .. } => "another windrow has written to it",
        };
        Err(io::Error::new(io::ErrorKind::ResourceBusy, what_happened))
    }
}
