//! Reads and replaces a device's root.

use std::io;
use std::sync::Arc;

use crate::device::{Buffer, Device, Operation};
use crate::format::Address;
use crate::format::root::{Found, ROOT_BYTES, Root};
use crate::io::Io;
use crate::ownership::LastRoot;
use crate::planted::{Fault, planted};

/// A root, and how its copies on the device stand.
#[derive(Clone)]
pub(crate) struct RootFile {
    pub root: Root,
    /// The copy that may be stale or torn. The other is not touched until this one is durable.
    weaker_copy: usize,
    pub last: LastRoot,
}

impl RootFile {
    /// A root that will replace whatever the device holds. The first copy goes first: between two
    /// stores' roots, it is the one that counts.
    pub fn fresh(root: Root) -> Self {
        Self { root, weaker_copy: 0, last: LastRoot::default() }
    }

    /// A root that has been read from `sound_copy`.
    pub fn found(root: Box<Root>, sound_copy: usize) -> Self {
        let last = LastRoot::default();
        last.set(root.clone());
        Self { root: *root, weaker_copy: 1 - sound_copy, last }
    }

    /// The root as the device has it, without the changes that are yet to be written.
    pub fn as_stored(&self) -> Self {
        Self { root: *self.last.get().expect("it has been read or written"), ..self.clone() }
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

    /// Makes `self.root` durable in both copies, unless someone else has written there. `buffer` is
    /// one root long, and not shared.
    pub async fn write(
        &mut self,
        io: &Io,
        device: &dyn Device,
        buffer: &mut Arc<Buffer>,
    ) -> io::Result<()> {
        self.last.confirm(io).await?;
        self.root.counter = self.last.get().map_or(self.root.counter, |last| last.counter) + 1;
        self.root.encode(Arc::get_mut(buffer).expect("the last write has given it back"));
        let Found::Root { root, .. } = Root::find(buffer) else {
            unreachable!("it was just encoded")
        };
        self.last.set(root);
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
