//! Reads and replaces a device's superblock.

use std::io;
use std::sync::Arc;

use crate::base::failpoint::{Failpoint, is_enabled};
use crate::device::io::Io;
use crate::device::{Buffer, Device, Operation};
use crate::format::Address;
use crate::format::superblock::{Found, SUPERBLOCK_BYTES, Superblock};
use crate::log::ownership::LastSuperblock;

/// A superblock, and the state of its two copies on the device.
#[derive(Clone)]
pub(crate) struct SuperblockFile {
    pub superblock: Superblock,
    /// The copy that may be stale or torn. The other is not touched until this one is durable.
    weaker_copy: usize,
    pub last: LastSuperblock,
}

impl SuperblockFile {
    /// A superblock that will replace whatever the device holds. Copy 0 is written first, because
    /// it wins when the two copies belong to different stores.
    pub fn fresh(superblock: Superblock) -> Self {
        Self { superblock, weaker_copy: 0, last: LastSuperblock::default() }
    }

    /// A superblock that has been read from `sound_copy`.
    pub fn found(superblock: Box<Superblock>, sound_copy: usize) -> Self {
        let last = LastSuperblock::default();
        last.set(superblock.clone());
        Self { superblock: *superblock, weaker_copy: 1 - sound_copy, last }
    }

    /// The superblock as the device has it, without the changes that are yet to be written.
    pub fn as_stored(&self) -> Self {
        Self { superblock: *self.last.get().expect("it has been read or written"), ..self.clone() }
    }

    pub async fn read(io: &Io) -> io::Result<Found> {
        let mut bytes = vec![0; 2 * SUPERBLOCK_BYTES];
        let mut unread = None;
        for (copy, out) in bytes.chunks_mut(SUPERBLOCK_BYTES).enumerate() {
            match io.fetch(Address((copy * SUPERBLOCK_BYTES) as u64), SUPERBLOCK_BYTES).await {
                Ok(fetched) => out.copy_from_slice(&fetched),
                Err(cause) => unread = Some(cause),
            }
        }
        match (Superblock::find(&bytes), unread) {
            (Found::Nothing | Found::Damaged, Some(cause)) => Err(cause),
            (found, _) => Ok(found),
        }
    }

    /// Makes `self.superblock` durable in both copies, unless someone else has written there. `buffer` is
    /// one superblock long, and not shared.
    pub async fn write(
        &mut self,
        io: &Io,
        device: &dyn Device,
        buffer: &mut Arc<Buffer>,
    ) -> io::Result<()> {
        self.last.confirm(io).await?;
        self.superblock.counter =
            self.last.get().map_or(self.superblock.counter, |last| last.counter) + 1;
        self.superblock.encode(Arc::get_mut(buffer).expect("the last write has given it back"));
        let Found::Superblock { superblock, .. } = Superblock::find(buffer) else {
            unreachable!("it was just encoded")
        };
        self.last.set(superblock);
        for copy in [self.weaker_copy, 1 - self.weaker_copy] {
            let offset = (copy * SUPERBLOCK_BYTES) as u64;
            io.perform(Operation::Write { offset, buffer: Arc::clone(buffer) }).await?;
            if copy != self.weaker_copy || !is_enabled(Failpoint::SuperblocksWrittenTogether) {
                flush(io, device).await?;
            }
        }
        Ok(())
    }
}

/// Makes every finished write durable.
pub(crate) async fn flush(io: &Io, device: &dyn Device) -> io::Result<()> {
    if device.info().volatile_cache { io.perform(Operation::Flush).await } else { Ok(()) }
}
