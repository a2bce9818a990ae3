//! Reads and replaces a drive's copies of the list of tenants.

use std::io;
use std::sync::Arc;

use super::flusher::write_buffer;
use crate::device::Operation;
use crate::device::io::Io;
use crate::format::BLOCK_BYTES;
use crate::format::catalog::{address, capacity_bytes, decode, encode, stated_bytes};
use crate::format::superblock::Superblock;
use crate::log::superblock::flush;
use crate::state::context::DriveContext;
use crate::state::tenant::Catalog;

const PIECE_BYTES: usize = 64 << 10;

/// The versions of a drive's two copies of the catalog. A missing or damaged copy has version 0.
#[derive(Clone, Copy, Default)]
pub(crate) struct CatalogFile([u64; 2]);

impl CatalogFile {
    /// Reads a drive's two copies. A damaged or unreadable copy is returned as none.
    pub async fn read(io: &Io, superblock: &Superblock) -> (Self, [Option<Catalog>; 2]) {
        let copies = [read_copy(io, superblock, 0).await, read_copy(io, superblock, 1).await];
        (Self(copies.each_ref().map(|copy| copy.as_ref().map_or(0, |copy| copy.version))), copies)
    }

    /// Makes the current catalog durable in both copies, unless they already have it. The older
    /// copy is written first.
    pub async fn update(&mut self, cx: &DriveContext) -> io::Result<()> {
        let (drive, Some(tenants)) = (cx.drive(), cx.store().tenants()) else { return Ok(()) };
        if self.0 == [tenants.catalog().version; 2] {
            return Ok(());
        }
        let Catalog { version, entries } = tenants.catalog().clone();
        let first = usize::from(self.0[1] < self.0[0]);
        for copy in [first, 1 - first] {
            let start = address(drive.geometry(), copy);
            let mut bytes = encode(version, &entries, drive.salt(), start);
            bytes.resize(bytes.len().next_multiple_of(BLOCK_BYTES), 0);
            drive.writes().budget().spend(bytes.len());
            for (piece, offset) in bytes.chunks(PIECE_BYTES).zip((start.0..).step_by(PIECE_BYTES)) {
                let mut buffer = write_buffer(cx, piece.len()).await?;
                buffer.copy_from_slice(piece);
                cx.io().perform(Operation::Write { offset, buffer: Arc::new(buffer) }).await?;
            }
            flush(cx.io(), drive.device()).await?;
            self.0[copy] = version;
        }
        Ok(())
    }
}

/// A copy that has never been written is an empty list.
async fn read_copy(io: &Io, superblock: &Superblock, copy: usize) -> Option<Catalog> {
    let start = address(&superblock.geometry, copy);
    let mut bytes = io.fetch(start, BLOCK_BYTES).await.ok()?.to_vec();
    let Some(stated) = stated_bytes(&bytes, superblock.salt) else {
        return Some(Catalog::default());
    };
    let end = stated.next_multiple_of(BLOCK_BYTES).min(capacity_bytes(&superblock.geometry));
    while bytes.len() < end {
        let piece = io.fetch(start.plus(bytes.len()), PIECE_BYTES.min(end - bytes.len()));
        bytes.extend_from_slice(&piece.await.ok()?);
    }
    let (version, entries) = decode(&bytes, superblock.salt, start)?;
    Some(Catalog { version, entries })
}
