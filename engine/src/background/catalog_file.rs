//! Reads and replaces a drive's copies of the list of tenants.

use std::io;
use std::sync::Arc;

use super::flusher::write_buffer;
use crate::device::Operation;
use crate::device::io::Io;
use crate::format::BLOCK_BYTES;
use crate::format::catalog::{Stored, address, capacity_bytes, encode, stated_bytes};
use crate::format::cipher::Cipher;
use crate::format::superblock::Superblock;
use crate::log::superblock::flush;
use crate::state::context::DriveContext;
use crate::state::tenant::Catalog;

const PIECE_BYTES: usize = 64 << 10;

/// A drive's two copies of the catalog.
#[derive(Clone, Copy, Default)]
pub(crate) struct CatalogFile {
    /// A missing or damaged copy has version 0.
    versions: [u64; 2],
    /// The length of what this run has last written to both.
    written_bytes: Option<usize>,
    /// The version of the empty catalog, in a run without tenants.
    pub empty_version: u64,
}

/// What a drive has in place of one copy.
pub(crate) enum CatalogCopy {
    /// `is_outdated` if it must be written again with the master key that is in use.
    Readable {
        catalog: Catalog,
        is_outdated: bool,
    },
    /// It is encrypted with a key that was not given.
    Locked {
        version: u64,
    },
    Damaged,
}

impl CatalogFile {
    /// Reads a drive's two copies. `masters` are the keys to try, of which the first is in use. None
    /// among them stands for a copy in the clear.
    pub async fn read(
        io: &Io,
        superblock: &Superblock,
        masters: &[Option<&Cipher>],
    ) -> (Self, [CatalogCopy; 2]) {
        let read = async |copy| {
            read_copy(io, superblock, copy, masters).await.unwrap_or(CatalogCopy::Damaged)
        };
        let copies = [read(0).await, read(1).await];
        let version = |copy: &CatalogCopy| match copy {
            CatalogCopy::Readable { catalog, .. } => catalog.version,
            _ => 0,
        };
        (Self { versions: copies.each_ref().map(version), ..Self::default() }, copies)
    }

    /// Makes the current catalog durable in both copies, unless they already have it. The older
    /// copy is written first.
    pub async fn update(&mut self, cx: &DriveContext) -> io::Result<()> {
        let (drive, tenants) = (cx.drive(), cx.store().tenants());
        if self.versions == [tenants.map_or(self.empty_version, |all| all.catalog().version); 2] {
            return Ok(());
        }
        let empty = || Catalog { version: self.empty_version, ..Catalog::default() };
        let Catalog { version, entries } = tenants.map_or_else(empty, |all| all.catalog().clone());
        let master = cx.store().keyring().map(|keyring| &keyring.master);
        // The end of a longer list would still give a deleted tenant's key to the master key's owner.
        let old_bytes = self.written_bytes.take().unwrap_or(capacity_bytes(drive.geometry()));
        let (first, mut new_bytes) = (usize::from(self.versions[1] < self.versions[0]), 0);
        for copy in [first, 1 - first] {
            let start = address(drive.geometry(), copy);
            let mut bytes = encode((version, &entries), master, drive.salt(), start);
            new_bytes = bytes.len().next_multiple_of(BLOCK_BYTES);
            bytes.resize(master.map_or(new_bytes, |_| new_bytes.max(old_bytes)), 0);
            drive.writes().budget().spend(bytes.len());
            for (piece, offset) in bytes.chunks(PIECE_BYTES).zip((start.0..).step_by(PIECE_BYTES)) {
                let mut buffer = write_buffer(cx, piece.len()).await?;
                buffer.copy_from_slice(piece);
                cx.io().perform(Operation::Write { offset, buffer: Arc::new(buffer) }).await?;
            }
            flush(cx.io(), drive.device()).await?;
            self.versions[copy] = version;
        }
        self.written_bytes = Some(new_bytes);
        Ok(())
    }
}

/// A copy that has never been written is an empty list.
async fn read_copy(
    io: &Io,
    superblock: &Superblock,
    copy: usize,
    masters: &[Option<&Cipher>],
) -> Option<CatalogCopy> {
    let start = address(&superblock.geometry, copy);
    let mut bytes = io.fetch(start, BLOCK_BYTES).await.ok()?.to_vec();
    let Some(stated) = stated_bytes(&bytes, superblock.salt) else {
        return Some(CatalogCopy::Readable { catalog: Catalog::default(), is_outdated: false });
    };
    let end = stated.next_multiple_of(BLOCK_BYTES).min(capacity_bytes(&superblock.geometry));
    while bytes.len() < end {
        let piece = io.fetch(start.plus(bytes.len()), PIECE_BYTES.min(end - bytes.len()));
        bytes.extend_from_slice(&piece.await.ok()?);
    }
    let stored @ Stored { version, .. } = &Stored::decode(&bytes, superblock.salt, start)?;
    let readable = masters.iter().enumerate().find_map(|(number, &master)| {
        let catalog = Catalog { version: *version, entries: stored.entries(master)? };
        Some(CatalogCopy::Readable { catalog, is_outdated: number > 0 })
    });
    readable.or(stored.is_encrypted.then_some(CatalogCopy::Locked { version: *version }))
}
