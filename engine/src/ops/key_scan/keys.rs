//! Reads the headers and keys of live entries, a few at a time.

use std::mem::take;
use std::ops::Range;

use super::{Found, ScanStep, ScannedItem, SegmentContext, SegmentCursor};
use crate::base::clock::Expiry;
use crate::format::compression;
use crate::format::manifest::Chunks;
use crate::format::record::{Kind, PREFIX_BYTES_MAX, RecordHeader};
use crate::format::summary::Entry;

/// A group of reads is small, as it shares the core's time and read buffers with gets.
const GROUP_ITEMS_MAX: usize = 64;
const GROUP_READS_MAX: usize = 16;
const GROUP_BYTES_MAX: usize = 64 << 10;
/// Headers this close together are fetched with one read.
const GAP_BYTES_MAX: usize = 4 << 10;
impl SegmentCursor {
    /// Starts or continues a group of reads. Its items are returned only when all its reads have
    /// finished, so that a caller which then waits for its client holds no read buffer.
    pub(super) fn list(
        &mut self,
        at: &SegmentContext<'_>,
        each: &mut impl FnMut(ScannedItem<'_>),
    ) -> ScanStep {
        if self.reads.is_empty() {
            self.start_group(at);
        }
        for (run, ticket) in take(&mut self.reads) {
            match ticket.fetched() {
                None => self.reads.push((run, ticket)),
                Some(Ok(bytes)) => {
                    let start = self.live[run.start].0.offset;
                    for number in run {
                        let skip = (self.live[number].0.offset - start) as usize;
                        self.examine(at, number, &bytes[skip..]);
                    }
                }
                // One bad sector should cost only the records on it.
                Some(Err(_)) if run.len() > 1 => run.for_each(|one| self.read(at, one..one + 1)),
                Some(Err(_)) => self.met_error = true,
            }
        }
        if !self.reads.is_empty() {
            return ScanStep::Reading;
        }

        let (now, wall) =
            (at.cx.seconds(), at.cx.store().clock().reading(at.cx.now()).wall_ms / 1000);
        let unix_time = |second: u32| (wall + u64::from(second)).saturating_sub(now.into());
        let mut keys = &self.keys[..];
        for Found { entry, header, value_bytes, reads } in self.found.drain(..) {
            let expiry = at.partition.expiry_of(&at.codec, &entry);
            let key = keys.split_off(..usize::from(header.key_bytes)).expect("each has its key");
            self.is_outdated |= expiry.has_passed(now);
            if !expiry.has_passed(now) {
                each(ScannedItem {
                    key,
                    flags: header.flags,
                    cas: header.cas,
                    value_bytes,
                    expires_at: (expiry != Expiry::NEVER).then(|| unix_time(expiry.0)),
                    written_at: unix_time(at.codec.identity.opened_at),
                    was_read: reads.count() > 0,
                });
            }
        }
        self.keys.clear();
        ScanStep::Paused
    }

    fn start_group(&mut self, at: &SegmentContext<'_>) {
        let (id, _) = at.cx.drive().geometry().locate(at.codec.start);
        let segment = at.cx.drive().allocator().segment(id);
        let last = self.live.len().min(self.started + GROUP_ITEMS_MAX);
        let mut group_bytes = 0;
        while self.started < last
            && self.reads.len() < GROUP_READS_MAX
            && group_bytes < GROUP_BYTES_MAX
        {
            let first = self.started;
            self.started += 1;
            let entry = self.live[first].0;
            if !segment.is_written(entry.offset) {
                let guard = at.partition.lock();
                // A segment that was retired since this step began may hold another log's batch by
                // now.
                let log = guard.log(at.codec.identity.stream);
                if log.codec(self.sequence).is_none() {
                    return;
                }
                if let Some(bytes) = log.unwritten_from(at.codec.address_of(&entry)) {
                    self.examine(at, first, bytes);
                    continue;
                }
            }
            let (start, mut end) = (entry.offset as usize, prefix_end(at, &entry));
            for (next, _) in &self.live[self.started..last] {
                let near = (self.live[self.started - 1].0.offset as usize..end + GAP_BYTES_MAX)
                    .contains(&(next.offset as usize));
                let fits = group_bytes + prefix_end(at, next).max(end) - start <= GROUP_BYTES_MAX;
                if !(near && fits && segment.is_written(next.offset)) {
                    break;
                }
                (self.started, end) = (self.started + 1, end.max(prefix_end(at, next)));
            }
            group_bytes += end - start;
            self.read(at, first..self.started);
        }
    }

    fn read(&mut self, at: &SegmentContext<'_>, run: Range<usize>) {
        let first = &self.live[run.start].0;
        let end =
            self.live[run.clone()].iter().fold(0, |end, (entry, _)| prefix_end(at, entry).max(end));
        let bytes = end - first.offset as usize;
        self.reads.push((run, at.cx.io().read(at.codec.address_of(first), bytes, at.client.class)));
    }

    /// Notes the item whose record starts `bytes`, unless a get would miss it.
    fn examine(&mut self, at: &SegmentContext<'_>, number: usize, bytes: &[u8]) {
        let ((entry, reads), codec) = (self.live[number], &at.codec);

        let Some(header) = RecordHeader::decode(bytes, codec.binding_of(&entry)) else {
            return at.cx.counters().damaged.add(1);
        };
        let (mut value_bytes, mut decrypted) = (header.value_bytes.into(), Vec::new());
        if let Some(keys) = at.cx.core().keys() {
            decrypted.extend_from_slice(&bytes[..bytes.len().min(header.size_bytes())]);
            if !header.is_encrypted || !keys.decrypt(&header, &mut decrypted) {
                // A tenant may have been deleted since the segment was listed.
                let is_damaged = !at.partition.hides(header.tenant, header.serial);
                return at.cx.counters().damaged.add(is_damaged.into());
            }
        }
        let bytes = if decrypted.is_empty() { bytes } else { &decrypted };
        if header.kind == Kind::Large {
            let chunks = header.checked_value(bytes).and_then(Chunks::decode);
            let whole = chunks.filter(|chunks| at.partition.has_chunks(entry.hash, chunks));
            self.is_outdated |= whole.is_none();
            let Some(chunks) = whole else { return };
            value_bytes = chunks.value_bytes();
        } else if header.compressed {
            let stored = bytes.get(header.value_range().start..);
            let Some(original) = stored.and_then(compression::original_bytes) else { return };
            value_bytes = original as u64;
        }
        self.keys.extend_from_slice(&bytes[header.bare_key_range()]);
        self.found.push(Found { entry, header, value_bytes, reads });
    }
}

/// How far to read for the record's key. An encrypted one is authenticated together with its value.
fn prefix_end(at: &SegmentContext<'_>, entry: &Entry) -> usize {
    let bytes_max = if at.cx.core().keys().is_some() { usize::MAX } else { PREFIX_BYTES_MAX };
    entry.offset as usize + entry.read_bytes().min(bytes_max)
}
