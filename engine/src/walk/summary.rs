//! Finds a segment's live entries, a piece of its summary at a time.

use super::{Site, Visit, Walked};
use crate::format::BLOCK_BYTES;
use crate::format::record::Kind;
use crate::format::summary::Entry;

impl Visit {
    /// Starts on the next piece of the summary: in RAM, a full block, or the seal.
    pub(super) fn ask_for_summary(&mut self, site: &Site<'_>) -> Walked {
        let books = site.partition.lock();
        let (block, readable) = match books.log.open_summary(self.sequence) {
            Some((blocks, entries)) if blocks == self.block => {
                // Under the lock nothing moves, so this is the whole of what was left to see.
                self.judge(site, entries);
                self.at_head = true;
                return Walked::Paused;
            }
            Some(_) => (Some(self.block), !books.log.is_writing_summary()),
            None => (self.blocks.map(|_| self.block), books.log.is_written(self.sequence)),
        };
        drop(books);
        if !readable {
            site.lane.turn.expect_progress();
            return Walked::Busy;
        }
        let at = block.map_or(site.codec.seal_address(), |block| site.codec.block_address(block));
        self.summary = Some((block, site.lane.io().read(at, BLOCK_BYTES, site.asker.class)));
        Walked::Reading
    }

    /// Takes in a full block, or the seal. Returns whether it was readable and sound.
    pub(super) fn take_summary(
        &mut self,
        site: &Site<'_>,
        block: Option<usize>,
        bytes: Option<&[u8]>,
    ) -> bool {
        let mut entries = Vec::new();
        let sound = if let Some(number) = block {
            self.block += 1;
            // In an open segment, entries reach the device before their batch is closed.
            let end = site.codec.segment_bytes;
            bytes
                .and_then(|bytes| site.codec.decode_block(number, bytes, end, &mut entries))
                .is_some()
        } else {
            let blocks =
                bytes.and_then(|bytes| site.codec.decode_seal(bytes, site.end, &mut entries));
            self.blocks = Some(blocks.unwrap_or(0));
            blocks.is_some()
        };
        site.lane.counters().damaged.add((!sound && bytes.is_some()).into());
        self.judge(site, &entries);
        sound
    }

    /// Keeps the entries of the items that are there now.
    fn judge(&mut self, site: &Site<'_>, entries: &[Entry]) {
        let (index, now) = (&site.partition.index, site.lane.seconds());
        let (drive, tenant) = (site.lane.drive(), site.asker.tenant);
        let items = entries.iter().filter(|entry| {
            matches!(entry.kind, Kind::Value | Kind::Large)
                && !entry.expiry().has_passed(now)
                && entry.tenant == tenant.id
                && !site.partition.hides(drive, tenant.id, site.codec.address_of(entry))
        });
        index.prefetch(items.clone().map(|entry| entry.hash));
        self.started = 0;
        self.live.clear();
        self.live.extend(items.filter_map(|entry| {
            let (_, pointer) = index.find(entry.hash, site.codec.address_of(entry))?;
            Some((*entry, pointer.reads))
        }));
        // They may be those of a later tenant with the same id.
        if drive.tenants.as_ref().is_some_and(|tenants| !tenants.is_current(tenant)) {
            self.live.clear();
        }
    }
}
