//! The memory that holds a record while it is looked at.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};

use crate::device::Buffer;

const SMALL_BYTES: usize = 2048;

thread_local! {
    static SPARE: Cell<Option<Box<[u8; SMALL_BYTES]>>> = Cell::new(Some(Box::new([0; _])));
}

/// Bytes of the log, from the address that was asked for on.
pub(crate) enum Fetched {
    Small(SmallBuffer),
    Pooled { buffer: Buffer, skip: u16 },
    Copied(Box<[u8]>),
}

/// A get that hits RAM is done with its copy before the next one starts, so one buffer serves nearly
/// all of a thread's, with no locked instruction.
pub(crate) struct SmallBuffer {
    /// None only while it is dropped.
    memory: Option<Box<[u8; SMALL_BYTES]>>,
    bytes: u16,
}

impl SmallBuffer {
    /// The thread's buffer, if it is free and large enough.
    #[inline]
    pub(super) fn take(bytes: usize) -> Option<Self> {
        let memory = (bytes <= SMALL_BYTES).then(|| SPARE.try_with(Cell::take).ok())???;
        Some(Self { memory: Some(memory), bytes: bytes as u16 })
    }
}

impl Drop for SmallBuffer {
    #[inline]
    fn drop(&mut self) {
        let _ = SPARE.try_with(|spare| spare.set(self.memory.take()));
    }
}

impl Deref for Fetched {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Small(SmallBuffer { memory, bytes }) => {
                memory.as_ref().map_or(&[], |memory| &memory[..usize::from(*bytes)])
            }
            Self::Pooled { buffer, skip } => &buffer[usize::from(*skip)..],
            Self::Copied(bytes) => bytes,
        }
    }
}

impl DerefMut for Fetched {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Small(SmallBuffer { memory, bytes }) => {
                memory.as_mut().map_or(&mut [], |memory| &mut memory[..usize::from(*bytes)])
            }
            Self::Pooled { buffer, skip } => &mut buffer[usize::from(*skip)..],
            Self::Copied(bytes) => bytes,
        }
    }
}
