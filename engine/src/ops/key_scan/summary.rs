//! Finds a segment's live entries, a piece of its summary at a time.

use super::{ScanStep, SegmentContext, SegmentCursor, heads};
use crate::format::BLOCK_BYTES;
use crate::format::summary::Entry;

impl SegmentCursor {
    /// Starts on the next piece of the summary: in RAM, a full block, or the seal.
    pub(super) fn ask_for_summary(&mut self, at: &SegmentContext<'_>) -> ScanStep {
        let guard = at.partition.lock();
        let log = guard.log(at.codec.identity.stream);
        let segment = at.cx.drive().allocator().segment_at(at.codec.start);
        // Reclaim may have taken the segment since this step began.
        if log.codec(self.sequence).is_none() {
            return ScanStep::Paused;
        }
        let (block, readable) = match log.open_summary(self.sequence) {
            Some((blocks, entries)) if blocks == self.block => {
                // Nothing moves while the lock is held, so these are all the remaining entries.
                self.keep_live(at, entries);
                self.heads = Some(heads(&guard));
                return ScanStep::Paused;
            }
            Some(_) => (Some(self.block), !log.is_writing_summary()),
            None => (self.blocks.map(|_| self.block), segment.is_reclaimable()),
        };
        drop(guard);
        if !readable {
            at.cx.core().wake_on_progress();
            return ScanStep::Busy;
        }
        let address = block.map_or(at.codec.seal_address(), |block| at.codec.block_address(block));
        self.summary = Some((block, at.cx.io().read(address, BLOCK_BYTES, at.client.class)));
        ScanStep::Reading
    }

    /// Decodes a full block, or the seal. Returns whether it was readable and valid.
    pub(super) fn take_summary(
        &mut self,
        at: &SegmentContext<'_>,
        block: Option<usize>,
        bytes: Option<&[u8]>,
    ) -> bool {
        let mut entries = Vec::new();
        let sound = if let Some(number) = block {
            self.block += 1;
            // In an open segment, entries reach the device before their batch is closed.
            let end = at.codec.segment_bytes;
            bytes
                .and_then(|bytes| at.codec.decode_block(number, bytes, end, &mut entries))
                .is_some()
        } else {
            let blocks = bytes.and_then(|bytes| at.codec.decode_seal(bytes, at.end, &mut entries));
            self.blocks = Some(blocks.unwrap_or(0));
            blocks.is_some()
        };
        at.cx.counters().damaged.add((!sound && bytes.is_some()).into());
        self.keep_live(at, &entries);
        sound
    }

    /// Keeps the entries of the key space's live items.
    fn keep_live(&mut self, at: &SegmentContext<'_>, entries: &[Entry]) {
        let (index, now) = (at.partition.index(), at.cx.seconds());
        let (space, listed_bytes) = (at.client.space, self.listed_bytes);
        let items = entries.iter().filter(|entry| {
            entry.kind.is_item()
                && entry.offset >= listed_bytes
                && (!entry.expiry().has_passed(now)
                    || at.partition.may_be_touched(at.codec.record_id(entry), entry.size_bytes))
                && entry.tenant == space.id
                && !at.partition.withholds(at.codec.record_id(entry))
                && !at.partition.hides(space.id, entry.serial(at.codec.identity.generation))
        });
        index.prefetch(items.clone().map(|entry| entry.hash));
        self.started = 0;
        self.live.clear();
        self.live.extend(items.filter_map(|entry| {
            let (_, pointer) = index.find(entry.hash, at.codec.address_of(entry))?;
            Some((*entry, pointer.reads))
        }));
        // If the tenant was deleted, the entries may belong to a later tenant with the same id.
        if at.cx.store().tenants().is_some_and(|tenants| !tenants.is_current(space)) {
            self.live.clear();
        }
    }
}
