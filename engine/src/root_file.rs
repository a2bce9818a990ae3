//! Reads and replaces a device's root.

use std::io;
use std::sync::Arc;

use crate::device::{Buffer, Device, Operation};
use crate::format::Address;
use crate::format::root::{Found, ROOT_BYTES, Root};
use crate::io::Io;
use crate::planted::{Fault, planted};

/// A root, and how its copies on the device stand.
#[derive(Clone)]
pub(crate) struct RootFile {
    pub root: Root,
    /// The copy that may be stale or torn. The other is not touched until this one is durable.
    weaker_copy: usize,
}

impl RootFile {
    pub fn new(root: Root, sound_copy: usize) -> Self {
        Self { root, weaker_copy: 1 - sound_copy }
    }

    pub async fn read(io: &Io) -> io::Result<Found> {
        let mut bytes = vec![0; 2 * ROOT_BYTES];
        let mut unread = None;
        for (copy, out) in bytes.chunks_mut(ROOT_BYTES).enumerate() {
            match io.fetch(Address((copy * ROOT_BYTES) as u64), ROOT_BYTES).await {
                Ok(fetched) => out.copy_from_slice(&fetched),
                Err(cause) => unread = Some(cause),
            }
        }
        match (Root::find(&bytes), unread) {
            (Found::Nothing | Found::Damaged, Some(cause)) => Err(cause),
            (found, _) => Ok(found),
        }
    }

    /// Makes `self.root` durable in both copies. `buffer` is one root long, and not shared.
    pub async fn write(
        &mut self,
        io: &Io,
        device: &dyn Device,
        buffer: &mut Arc<Buffer>,
    ) -> io::Result<()> {
        self.root.counter += 1;
        self.root.encode(Arc::get_mut(buffer).expect("the last write has given it back"));
        for copy in [self.weaker_copy, 1 - self.weaker_copy] {
            let offset = (copy * ROOT_BYTES) as u64;
            io.perform(Operation::Write { offset, buffer: Arc::clone(buffer) }).await?;
            if copy != self.weaker_copy || !planted(Fault::RootsWrittenTogether) {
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
