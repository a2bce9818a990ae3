//! What another program needs to take over an index that is in a file in RAM.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::{BUCKET_SLOTS, Index, IndexMemory, Packing, Shape, Table};

#[derive(Serialize, Deserialize)]
pub(crate) struct IndexSnapshot {
    /// How many buckets its arrays have room for, and where they are in the file.
    buckets: usize,
    offsets: [u64; 2],
    full: usize,
    shape: usize,
    len: usize,
    stale: [usize; 2],
}

impl IndexSnapshot {
    /// How many buckets the table has when it is fully grown.
    pub fn buckets_max(&self) -> usize {
        Shape::unpack(self.full).buckets
    }
}

impl Index {
    /// None unless the table is in a file. The index must not change afterwards.
    pub fn snapshot(&self) -> Option<IndexSnapshot> {
        Some(IndexSnapshot {
            buckets: self.words.len() / BUCKET_SLOTS,
            offsets: [self.words.file_offset()?, self.rows.file_offset()?],
            full: self.full().pack(),
            shape: self.shape().pack(),
            len: self.len(),
            stale: [&self.stale.end, &self.stale.bytes].map(|count| count.load(Relaxed)),
        })
    }

    /// `memory` has the file that the snapshot's table is in.
    pub fn adopt(
        snapshot: &IndexSnapshot,
        device_bytes: u64,
        memory: &IndexMemory,
    ) -> io::Result<Self> {
        let IndexSnapshot { buckets, offsets, full, shape, len, stale: [end, bytes] } = *snapshot;
        let table = Table::new(buckets, Some(offsets), Packing::new(device_bytes), memory)?;
        table.open(Shape::unpack(full), Shape::unpack(shape));
        table.len.store(len, Relaxed);
        table.stale.end.store(end, Relaxed);
        table.stale.bytes.store(bytes, Relaxed);
        memory.add(bytes);
        Ok(Self::of(table))
    }
}
