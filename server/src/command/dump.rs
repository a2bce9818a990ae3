//! `lru_crawler metadump`, `lru_crawler mgdump` and `stats cachedump`: a walk through the log that
//! goes only as fast as its client reads.

use serde::{Deserialize, Serialize};
use windrow_engine::nonblocking::{KeyScan, KeySpace, ScanStep, ScannedItem, SuspendedScan};

use super::{Call, Halt};
use crate::protocol::text::{Dump, DumpFault, Listing};

/// memcached's limit, which clients that take the whole reply into memory count on.
const CACHEDUMP_BYTES_MAX: u64 = 2 << 20;
/// The most memory that a walk and the lines of one of its steps can take.
const MEMORY_BYTES: usize = 128 << 10;

/// A listing that is being sent.
pub(super) struct Dumping {
    walk: KeyScan,
    items_left: u64,
    bytes_left: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SuspendedDump {
    walk: SuspendedScan,
    items_left: u64,
    bytes_left: u64,
}

impl Dumping {
    pub fn suspend(self) -> SuspendedDump {
        let Self { walk, items_left, bytes_left } = self;
        SuspendedDump { walk: walk.suspend(), items_left, bytes_left }
    }

    pub fn resume(dump: &SuspendedDump, space: KeySpace, token: u64) -> Self {
        let SuspendedDump { ref walk, items_left, bytes_left } = *dump;
        Self { walk: KeyScan::resume(space, token, walk), items_left, bytes_left }
    }

    pub fn capacity(&self) -> usize {
        size_of::<Self>() + self.walk.memory_bytes()
    }
}

impl Call<'_, '_> {
    pub(super) fn dump(&mut self, Dump { listing, items_max }: Dump) -> Result<(), Halt> {
        let outcome = match items_max {
            _ if !self.cx.instance.limits.may_dump => Err(DumpFault::Forbidden),
            Ok(0) => Ok(()),
            Ok(items_max) => self.list(listing, items_max)?.then_some(()).ok_or(DumpFault::Damaged),
            Err(fault) => Err(fault),
        };
        listing.write_end(&mut self.output.filling, outcome);
        // Clients read until the usual last line and would wait for it forever, so the connection
        // is closed.
        if outcome == Err(DumpFault::Damaged) { Err(Halt::Quit) } else { Ok(()) }
    }

    /// Advances the walk by one step. When it has ended, returns whether the listing is complete.
    fn list(&mut self, listing: Listing, items_max: u64) -> Result<bool, Halt> {
        let (token, space) = (self.token, self.cx.session.key_space());
        if !self.grants(MEMORY_BYTES) {
            return Err(Halt::Memory);
        }
        let dumping = self.transfer.get_or_insert_default().dumping.get_or_insert_with(|| {
            let bytes_left = if listing == Listing::Cache { CACHEDUMP_BYTES_MAX } else { u64::MAX };
            Box::new(Dumping {
                walk: KeyScan::new(space, token),
                items_left: items_max,
                bytes_left,
            })
        });
        let Dumping { walk, items_left, bytes_left } = &mut **dumping;
        let (out, has_cas) = (&mut self.output.filling, self.cx.instance.limits.cas);
        let walked = self.cx.worker.scan(walk, |item| {
            let (start, item) =
                (out.len(), ScannedItem { cas: if has_cas { item.cas } else { 0 }, ..item });
            if *items_left > 0 && listing.write_item(out, &item) {
                *bytes_left = bytes_left.saturating_sub((out.len() - start) as u64);
                *items_left = if *bytes_left == 0 { 0 } else { *items_left - 1 };
            }
        });
        match walked {
            _ if *items_left == 0 => Ok(true),
            ScanStep::Paused => Err(Halt::Yield),
            ScanStep::Reading => Err(Halt::Read),
            ScanStep::Busy => Err(Halt::LogRoom),
            ScanStep::Ended { whole } => Ok(whole),
        }
    }
}
