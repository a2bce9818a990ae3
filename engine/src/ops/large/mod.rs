//! Values too long for one record. They are written and read a chunk at a time, so no such value
//! is ever whole in RAM.
//!
//! Each chunk is a record with an index entry of its own, in the key's partition. The manifest comes
//! last and names them, so an upload that is given up or cut short changes nothing.

mod reader;
mod upload;

use std::fmt;
use std::sync::Arc;

pub use reader::{LargeReader, Lost, SuspendedRead};
use serde::{Deserialize, Serialize};
pub(crate) use upload::Replacing;
pub use upload::{SuspendedUpload, Upload};

use crate::base::hash::KeyHash;
use crate::format::manifest::Chunks;
use crate::state::context::DriveContext;
use crate::state::drive::Drive;
use crate::state::partition::{Partition, PartitionGuard, Pin, Use};
use crate::state::store::StoreState;

/// A value that is stored in chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Large {
    pub(crate) hash: KeyHash,
    pub(crate) chunks: Chunks,
}

/// A [`Large`], with its chunks as its manifest has them.
#[derive(Debug, Serialize, Deserialize)]
struct Encoded {
    hash: KeyHash,
    manifest: Vec<u8>,
}

impl Large {
    fn encode(&self) -> Encoded {
        Encoded { hash: self.hash, manifest: self.chunks.encoded().to_vec() }
    }
}

impl Encoded {
    /// Also returns the context of the value's drive, which is one of `drives`.
    fn decode<'a>(&self, drives: &'a [DriveContext]) -> Option<(Large, &'a DriveContext)> {
        let large = Large { hash: self.hash, chunks: Chunks::decode(&self.manifest)? };
        Some((large, &drives[drives[0].store().drive_of(self.hash)]))
    }
}

/// Keeps reclaim from dropping a value's chunks until this is dropped.
struct Pinned {
    store: Arc<StoreState>,
    hash: KeyHash,
    number: usize,
}

impl Pinned {
    fn new(cx: &DriveContext, guard: &mut PartitionGuard<'_>, pin: Pin) -> Self {
        Self { store: Arc::clone(cx.core().store()), hash: pin.hash, number: guard.pin(pin) }
    }

    fn drive(&self) -> &Drive {
        &self.store.drives()[self.store.drive_of(self.hash)]
    }

    fn partition(&self) -> &Partition {
        self.drive().partition(self.hash)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // Another upload may be waiting for its turn, or for room.
        if self.partition().lock().unpin(self.number) != Use::Read {
            self.store.cores().wake_waiters();
        }
    }
}

impl fmt::Debug for Pinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pinned").finish_non_exhaustive()
    }
}
