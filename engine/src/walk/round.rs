//! Reads the heads and keys of live entries, a few at a time.

use std::mem::take;
use std::ops::Range;

use super::{Found, Listed, Site, Visit, Walked};
use crate::clock::Expiry;
use crate::format::compression;
use crate::format::record::{Chunks, HEAD_BYTES_MAX, Head, Kind};
use crate::format::summary::Entry;

/// A round is small, as it shares the core's time and read buffers with gets.
const ROUND_ITEMS_MAX: usize = 64;
const ROUND_READS_MAX: usize = 16;
const ROUND_BYTES_MAX: usize = 64 << 10;
/// Heads this close together are fetched with one read.
const GAP_BYTES_MAX: usize = 4 << 10;
impl Visit {
    /// Runs a round. Its items are given out only when all its reads are over, so that a caller
    /// which then waits for its client leaves none behind.
    pub(super) fn list(&mut self, site: &Site<'_>, each: &mut impl FnMut(Listed<'_>)) -> Walked {
        if self.reads.is_empty() {
            self.start_round(site);
        }
        for (run, ticket) in take(&mut self.reads) {
            match ticket.fetched() {
                None => self.reads.push((run, ticket)),
                Some(Ok(bytes)) => {
                    let start = self.live[run.start].0.offset;
                    for number in run {
                        let skip = (self.live[number].0.offset - start) as usize;
                        self.examine(site, number, &bytes[skip..]);
                    }
                }
                // One bad sector should cost only the records on it.
                Some(Err(_)) if run.len() > 1 => run.for_each(|one| self.read(site, one..one + 1)),
                Some(Err(_)) => self.met_error = true,
            }
        }
        if !self.reads.is_empty() {
            return Walked::Reading;
        }

        let (now, wall) = (site.lane.seconds(), site.lane.now().wall_ms / 1000);
        let unix_time = |second: u32| (wall + u64::from(second)).saturating_sub(now.into());
        let mut keys = &self.keys[..];
        for Found { head, value_bytes, reads } in self.found.drain(..) {
            let key = keys.split_off(..usize::from(head.key_bytes)).expect("each has its key");
            if !head.expiry.has_passed(now) {
                each(Listed {
                    key,
                    flags: head.flags,
                    cas: head.cas,
                    value_bytes,
                    expires_at: (head.expiry != Expiry::NEVER).then(|| unix_time(head.expiry.0)),
                    written_at: unix_time(site.codec.identity.opened_at),
                    was_read: reads > 0,
                });
            }
        }
        self.keys.clear();
        Walked::Paused
    }

    fn start_round(&mut self, site: &Site<'_>) {
        let (id, _) = site.lane.drive().geometry.locate(site.codec.start);
        let segment = site.lane.drive().space.segment(id);
        let last = self.live.len().min(self.started + ROUND_ITEMS_MAX);
        let mut round_bytes = 0;
        while self.started < last
            && self.reads.len() < ROUND_READS_MAX
            && round_bytes < ROUND_BYTES_MAX
        {
            let first = self.started;
            self.started += 1;
            let entry = self.live[first].0;
            if !segment.is_written(entry.offset) {
                let books = site.partition.lock();
                // A segment that died since this step began may hold another's batch by now.
                if books.log.tail() > self.sequence {
                    return;
                }
                if let Some(bytes) = books.log.unwritten_from(site.codec.address_of(&entry)) {
                    self.examine(site, first, bytes);
                    continue;
                }
            }
            let (start, mut end) = (entry.offset as usize, head_end(&entry));
            for (next, _) in &self.live[self.started..last] {
                let near = (self.live[self.started - 1].0.offset as usize..end + GAP_BYTES_MAX)
                    .contains(&(next.offset as usize));
                let fits = round_bytes + end - start < ROUND_BYTES_MAX;
                if !(near && fits && segment.is_written(next.offset)) {
                    break;
                }
                (self.started, end) = (self.started + 1, end.max(head_end(next)));
            }
            round_bytes += end - start;
            self.read(site, first..self.started);
        }
    }

    fn read(&mut self, site: &Site<'_>, run: Range<usize>) {
        let first = &self.live[run.start].0;
        let end = self.live[run.clone()].iter().fold(0, |end, (entry, _)| head_end(entry).max(end));
        let bytes = end - first.offset as usize;
        self.reads.push((
            run,
            site.lane.io().read(site.codec.address_of(first), bytes, site.asker.class),
        ));
    }

    /// Notes the item whose record starts `bytes`, unless a get would miss it.
    fn examine(&mut self, site: &Site<'_>, number: usize, bytes: &[u8]) {
        let ((entry, reads), codec) = (self.live[number], &site.codec);

        let Some(head) = Head::decode(bytes, codec.binding_of(&entry)) else {
            return site.lane.counters().damaged.add(1);
        };
        let mut value_bytes = head.value_bytes.into();
        if head.kind == Kind::Large {
            let chunks = head.checked_value(bytes).and_then(Chunks::decode);
            let whole = chunks.filter(|chunks| site.partition.has_chunks(entry.hash, chunks));
            let Some(chunks) = whole else { return };
            value_bytes = chunks.value_bytes();
        } else if head.compressed {
            let stored = bytes.get(head.value_range().start..);
            let Some(original) = stored.and_then(compression::original_bytes) else { return };
            value_bytes = original as u64;
        }
        self.keys.extend_from_slice(head.key(bytes));
        self.found.push(Found { head, value_bytes, reads });
    }
}

/// An offset that the record's header and key end before.
fn head_end(entry: &Entry) -> usize {
    entry.offset as usize + entry.read_bytes().min(HEAD_BYTES_MAX)
}
