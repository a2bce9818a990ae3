//! Keeps two hosts from writing to one drive.
//!
//! Locks hold only within a host, and not every device has reservations. So the superblock is a
//! heartbeat too. Its owner writes it each second, and first reads it to see that nobody else has.
//!
//! On a device that other hosts can reach, the owner works only under a lease, which each such read
//! renews. A newcomer watches the superblock for [`QUIET`], and writes to it only if nothing has
//! changed. An owner that was paused or slow sees that write at its next read. The newcomer waits
//! until the owner's last lease is over, and looks once more, before it reads the log.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::device::io::{Class, Io};
use crate::format::Address;
use crate::format::superblock::{Found, SUPERBLOCK_BYTES, Superblock};

/// The superblock is written at least this often. So it also tells recovery, to within this time, how
/// far the journal was flushed, how far the clock had run, and when the outage began.
pub(crate) const HEARTBEAT_US: u64 = 1_000_000;
pub(crate) const QUIET: Duration = Duration::from_secs(3);
/// For how long a confirmation lets the owner serve and write.
pub(crate) const LEASE_US: u64 = 1_500_000;
pub(crate) const LEASE_RENEWAL_US: u64 = 500_000;

/// What a look at the superblock has shown, if it has not shown another writer.
pub(crate) enum Probe {
    Unchanged,
    /// This proves nothing either way.
    Unreadable(io::Error),
}

/// The superblock that this process last read from a drive or sent to it. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct LastSuperblock(Arc<Mutex<Last>>);

#[derive(Default)]
struct Last {
    superblock: Option<Box<Superblock>>,
    /// The device's first blocks bore no trace of it, and have not been written since.
    lacks_first_copy: bool,
}

impl LastSuperblock {
    pub fn get(&self) -> Option<Box<Superblock>> {
        self.0.lock().superblock.clone()
    }

    pub fn set(&self, superblock: Box<Superblock>) {
        self.0.lock().superblock = Some(superblock);
    }

    pub(super) fn set_lacks_first_copy(&self, lacks_first_copy: bool) {
        self.0.lock().lacks_first_copy = lacks_first_copy;
    }

    /// Fails if someone else has written to the drive. Damage is no sign of that, and an older
    /// superblock of this drive's is a write that was lost.
    pub async fn confirm(&self, io: &Io) -> io::Result<Probe> {
        let Some([_, second]) = self.get().map(|own| own.copies()) else {
            return Ok(Probe::Unchanged);
        };
        let (near, far) = (
            io.read(Address(0), 2 * SUPERBLOCK_BYTES, Class::Probe),
            io.read(second, SUPERBLOCK_BYTES, Class::Probe),
        );
        // A writer changes both copies, so a bad sector in one of them hides nothing.
        let (near, far) = (near.wait().await.map(|bytes| bytes.to_vec()), far.wait().await);
        let blank = [0; 2 * SUPERBLOCK_BYTES];
        let (first, label) = near.as_deref().unwrap_or(&blank).split_at(SUPERBLOCK_BYTES);
        let found = match Superblock::second_copy([first, label]) {
            None if near.is_ok() && !self.0.lock().lacks_first_copy => Found::Nothing,
            _ => Superblock::find([first, far.as_deref().unwrap_or(&blank)]),
        };
        if let (Found::Nothing | Found::Damaged, Some(cause)) = (&found, near.err().or(far.err())) {
            return Ok(Probe::Unreadable(cause));
        }
        let own = self.get().expect("it stays");
        let what_happened = match found {
            Found::Superblock { superblock, .. }
                if superblock == own
                    || (superblock.salt == own.salt && superblock.counter < own.counter) =>
            {
                return Ok(Probe::Unchanged);
            }
            Found::Damaged => return Ok(Probe::Unchanged),
            Found::Nothing => "something else has overwritten its superblock",
            Found::Superblock { .. } | Found::Newer { .. } => "another windrow has written to it",
        };
        Err(io::Error::new(io::ErrorKind::ResourceBusy, what_happened))
    }
}
