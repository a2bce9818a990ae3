//! Reads and replaces a device's superblock.

use std::io;
use std::sync::Arc;

use crate::base::failpoint::{Failpoint, is_enabled};
use crate::device::io::Io;
use crate::device::{Buffer, Device, Operation};
use crate::format::Address;
use crate::format::journal::JournalRoot;
use crate::format::superblock::{Found, LABEL, SUPERBLOCK_BYTES, Superblock};
use crate::log::ownership::LastSuperblock;

/// A superblock, and the state of its two copies on the device.
#[derive(Clone)]
pub(crate) struct SuperblockFile {
    pub superblock: Superblock,
    /// The copy that may be stale or torn. The other is not touched until this one is durable.
    weaker_copy: usize,
    has_label: bool,
    pub last: LastSuperblock,
}

/// What a device holds in place of a superblock.
pub(crate) struct Examination {
    pub found: Found,
    has_label: bool,
    /// Something else has replaced the first two blocks, and only the second copy is left.
    pub is_overwritten: bool,
}

impl SuperblockFile {
    /// A superblock that will replace whatever the device holds. Copy 0 is written first, because
    /// it wins when the two copies belong to different stores.
    pub fn fresh(superblock: Superblock) -> Self {
        Self { superblock, weaker_copy: 0, has_label: false, last: LastSuperblock::default() }
    }

    /// The superblock as the device has it, without the changes that are yet to be written.
    pub fn as_stored(&self) -> Self {
        Self { superblock: *self.last.get().expect("it has been read or written"), ..self.clone() }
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
        self.last.set(Box::new(self.superblock.clone()));
        let copies = self.superblock.copies();
        let label = (copies[1] != LABEL && !self.has_label).then_some((LABEL, true));
        // The label comes between the copies, as it may replace format 1's second copy.
        let [first, second] =
            [self.weaker_copy, 1 - self.weaker_copy].map(|copy| (copies[copy], false));
        for place @ (address, is_label) in [first].into_iter().chain(label).chain([second]) {
            let out = Arc::get_mut(buffer).expect("the last write has given it back");
            if is_label {
                self.superblock.encode_label(out)
            } else {
                self.superblock.encode(out)
            }
            io.perform(Operation::Write { offset: address.0, buffer: Arc::clone(buffer) }).await?;
            if place != first || !is_enabled(Failpoint::SuperblocksWrittenTogether) {
                flush(io, device).await?;
            }
        }
        self.has_label |= label.is_some();
        self.last.set_lacks_first_copy(false);
        Ok(())
    }
}

impl Examination {
    pub async fn read(io: &Io, device_bytes: u64) -> io::Result<Self> {
        let mut unread = None;
        let mut read = async |address: Address| match io.fetch(address, SUPERBLOCK_BYTES).await {
            Ok(fetched) => (fetched.to_vec(), true),
            Err(cause) => {
                unread = Some(cause);
                (vec![0; SUPERBLOCK_BYTES], false)
            }
        };
        let ((first, was_read), (label, _)) = (read(Address(0)).await, read(LABEL).await);
        let stated = Superblock::second_copy([&first, &label]);
        let address = stated.unwrap_or(JournalRoot::ANCHOR);
        let is_within = address.0 + SUPERBLOCK_BYTES as u64 <= device_bytes;
        let mut second = if is_within { read(address).await.0 } else { Vec::new() };
        // Without a trace at the start, what lies there counts only if it is a whole second copy.
        let is_in_place = |copy: Superblock| copy.copies()[1] == address;
        if stated.is_none() && !Superblock::decode(&second).is_some_and(is_in_place) {
            second.clear();
        }
        second.resize(SUPERBLOCK_BYTES, 0);
        let found = Superblock::find([&first, &second]);
        let mut expected = vec![0; SUPERBLOCK_BYTES];
        match (&found, unread) {
            (Found::Nothing | Found::Damaged, Some(cause)) => return Err(cause),
            (Found::Superblock { superblock, .. }, _) => superblock.encode_label(&mut expected),
            _ => {}
        }
        Ok(Self {
            found,
            has_label: label == expected,
            is_overwritten: stated.is_none() && was_read,
        })
    }

    /// The superblock that was found, or what was found instead.
    pub fn into_file(self) -> Result<SuperblockFile, Found> {
        let Found::Superblock { superblock, copy } = self.found else { return Err(self.found) };
        let last = LastSuperblock::default();
        last.set(superblock.clone());
        last.set_lacks_first_copy(self.is_overwritten);
        let has_label = self.has_label;
        Ok(SuperblockFile { superblock: *superblock, weaker_copy: 1 - copy, has_label, last })
    }
}

/// Makes every finished write durable.
pub(crate) async fn flush(io: &Io, device: &dyn Device) -> io::Result<()> {
    if device.info().volatile_cache { io.perform(Operation::Flush).await } else { Ok(()) }
}
