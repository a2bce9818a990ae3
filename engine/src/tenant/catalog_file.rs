//! Reads and replaces a drive's copies of the list of tenants.

use std::io;
use std::sync::Arc;

use super::Catalog;
use crate::config::Config;
use crate::device::Operation;
use crate::error::{Error, Result};
use crate::format::BLOCK_BYTES;
use crate::format::catalog::{address, capacity_bytes, decode, encode, size_bytes, stated_bytes};
use crate::format::root::Root;
use crate::host::Host;
use crate::io::Io;
use crate::lane::Lane;
use crate::muster::Mounted;
use crate::provision::Provisioner;
use crate::root_file::flush;

const PIECE_BYTES: usize = 64 << 10;

/// The versions of a drive's two copies, where 0 is none that is sound.
#[derive(Clone, Copy, Default)]
pub(crate) struct CatalogFile([u64; 2]);

impl CatalogFile {
    /// The newest list that any of the drives has, and how each drive stands.
    pub fn gather(
        config: &Config,
        drives: &[Mounted],
        host: &dyn Host,
    ) -> Result<(Catalog, Vec<Self>)> {
        let (mut newest, mut files, mut damaged) = (Catalog::default(), Vec::new(), None);
        for Mounted { device, file, spec } in drives {
            let copies = Provisioner::new(&**device, host)?.read_with(async |io| {
                [read(io, &file.root, 0).await, read(io, &file.root, 1).await]
            });
            // The second copy is not touched until the first is durable, so no crash explains this.
            damaged = damaged.or(copies.iter().all(std::result::Result::is_err).then_some(spec));
            let copies = copies.map(std::result::Result::unwrap_or_default);
            files.push(Self(copies.each_ref().map(|copy| copy.version)));
            newest =
                copies.into_iter().fold(newest, |a, b| if b.version > a.version { b } else { a });
        }
        if let Some(spec) = damaged.filter(|_| newest.version == 0 && !config.accept_damage) {
            return Err(Error::Invalid(format!(
                "the list of tenants on {spec} is damaged or unreadable; restore it, or give up the tenants with --accept-damage"
            )));
        }
        let is_small = |drive: &&Mounted| {
            capacity_bytes(&drive.file.root.geometry) < size_bytes(&newest.entries)
        };
        if let Some(Mounted { spec, .. }) = drives.iter().find(is_small) {
            return Err(Error::Invalid(format!(
                "{spec} has no room for the list of tenants; use a larger drive"
            )));
        }
        Ok((newest, files))
    }

    /// Makes the store's list durable in both copies, unless they have it. The older goes first.
    pub async fn update(&mut self, lane: &Lane) -> io::Result<()> {
        let (drive, Some(tenants)) = (lane.drive(), &lane.store().tenants) else { return Ok(()) };
        if self.0 == [tenants.catalog.lock().version; 2] {
            return Ok(());
        }
        let Catalog { version, entries } = tenants.catalog.lock().clone();
        let first = usize::from(self.0[1] < self.0[0]);
        for copy in [first, 1 - first] {
            let start = address(&drive.geometry, copy);
            let mut bytes = encode(version, &entries, drive.salt, start);
            bytes.resize(bytes.len().next_multiple_of(BLOCK_BYTES), 0);
            drive.allowance.spend(bytes.len());
            for (piece, offset) in bytes.chunks(PIECE_BYTES).zip((start.0..).step_by(PIECE_BYTES)) {
                let take = || drive.write_pool.take(piece.len()).map(Ok);
                let failed = || drive.has_failed().then(|| Err(io::Error::other("a write failed")));
                let mut buffer = lane.patiently(|| take().or_else(failed)).await?;
                buffer.copy_from_slice(piece);
                lane.io().perform(Operation::Write { offset, buffer: Arc::new(buffer) }).await?;
            }
            flush(lane.io(), &*drive.device).await?;
            self.0[copy] = version;
        }
        Ok(())
    }
}

/// A copy that has never been written is an empty list, and an error is one that is unsound.
async fn read(io: &Io, root: &Root, copy: usize) -> std::result::Result<Catalog, ()> {
    let start = address(&root.geometry, copy);
    let mut bytes = io.fetch(start, BLOCK_BYTES).await.map_err(drop)?.to_vec();
    let Some(stated) = stated_bytes(&bytes, root.salt) else { return Ok(Catalog::default()) };
    let end = stated.next_multiple_of(BLOCK_BYTES).min(capacity_bytes(&root.geometry));
    while bytes.len() < end {
        let piece = io.fetch(start.plus(bytes.len()), PIECE_BYTES.min(end - bytes.len()));
        bytes.extend_from_slice(&piece.await.map_err(drop)?);
    }
    let (version, entries) = decode(&bytes, root.salt, start).ok_or(())?;
    Ok(Catalog { version, entries })
}
