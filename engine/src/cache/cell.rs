//! One cell of the hot cache: a small, self-contained cache with the S3-FIFO policy.
//!
//! ```text
//! new ──► small queue ── was hit ──► main queue ── was hit ──┐
//!              └─► ghost ── read again ──▲  ▲────────────────┘
//! ```
//!
//! An item that is read once, as in a scan, passes through only the small queue. An item's slot
//! changes before its words do, so a reader whose slot is unchanged after copying has an intact
//! item.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::OfferedOn;
use super::entry::TableEntry;
use super::item::{self, RecordView};
use crate::base::prefetch::{LINE_BYTES, Prefetches, prefetch};
use crate::base::shared::{AtomicU64, fence};
use crate::device::io::Fetched;
use crate::format::RecordId;
use crate::log::contents::{Contents, Want};

const LINE_WORDS: usize = 8;
/// The table is this fraction of a cell, which is enough for items of 100 bytes.
const TABLE_DIVISOR: usize = 16;
/// The small queue is this fraction of the space after the table. A ghost lasts until as much data
/// has passed through the small queue as the main queue holds.
const SMALL_DIVISOR: usize = 10;
/// How many items one insertion may reinsert in the main queue, which bounds its time.
const MOVES_MAX: usize = 32;
/// Items are prefetched this many cache lines at a time, and no further than the second. The
/// hardware prefetcher fetches the rest.
const PREFETCH_LINES: usize = 4;
const PREFETCH_BYTES_MAX: usize = 1280;
/// A key's new copy takes the old one's place if that leaves at most this fraction of it unused.
const SLACK_DIVISOR: usize = 4;
/// A queue takes its RAM in steps of this fraction of the cell.
const STEP_DIVISOR: usize = 64;

/// A queue of items in a ring of words. None straddles the ring's end.
struct Ring {
    bounds: Range<usize>,
    /// Where the items of the current pass around the ring end.
    header: usize,
    /// The items that remain from the previous pass.
    old: Range<usize>,
    pass: u32,
    /// How many of its words have ever been written.
    used: usize,
    /// That, in whole steps.
    resident: usize,
}

impl Ring {
    fn new(bounds: Range<usize>) -> Self {
        Self { header: bounds.start, bounds, old: 0..0, pass: 0, used: 0, resident: 0 }
    }

    fn free_words(&self) -> usize {
        (if self.old.is_empty() { self.bounds.end } else { self.old.start }) - self.header
    }

    /// Where the oldest item is, unless there is room for `words` already.
    fn in_the_way_of(&mut self, words: usize) -> Option<usize> {
        if self.free_words() < words && self.old.is_empty() {
            self.old = self.bounds.start..self.header;
            (self.header, self.pass) = (self.bounds.start, self.pass.wrapping_add(1));
        }
        (self.free_words() < words).then_some(self.old.start)
    }

    fn take(&mut self, words: usize) -> usize {
        self.header += words;
        self.used = self.used.max(self.header - self.bounds.start);
        self.header - words
    }
}

/// What a cell's lock guards, besides writes to its words.
pub(super) struct Queues {
    small: Ring,
    main: Ring,
    moves_left: usize,
    /// Rises whenever an item is written or moved.
    stamp: u32,
}

impl Queues {
    pub fn new(cell_words: usize) -> Self {
        let table = cell_words / TABLE_DIVISOR;
        let small = table + (cell_words - table) / SMALL_DIVISOR;
        Self {
            small: Ring::new(table..small),
            main: Ring::new(small..cell_words),
            moves_left: 0,
            stamp: 0,
        }
    }

    pub fn is_full(&self) -> bool {
        self.small.used > self.small.bounds.len() / 2
    }

    pub fn resident_words(&self) -> usize {
        match self.small.resident + self.main.resident {
            0 => 0,
            items => items + self.small.bounds.start,
        }
    }

    /// Counts the steps that the queues have entered since the last call, and returns their words.
    /// It passes each to `populate`, but not a queue's first, as all cells take that at once.
    #[inline]
    pub fn grow(&mut self, mut populate: impl FnMut(Range<usize>)) -> usize {
        let (before, step) = (self.resident_words(), self.main.bounds.end / STEP_DIVISOR);
        for ring in [&mut self.small, &mut self.main] {
            if ring.used > ring.resident {
                let end = ring.used.next_multiple_of(step).min(ring.bounds.len());
                if std::mem::replace(&mut ring.resident, end) > 0 {
                    populate(ring.bounds.start + ring.used..ring.bounds.start + end);
                }
            }
        }
        self.resident_words() - before
    }

    fn next_stamp(&mut self) -> u32 {
        self.stamp = self.stamp.wrapping_add(1);
        self.stamp
    }
}

#[derive(Clone, Copy)]
pub(super) struct Cell<'a>(pub &'a [AtomicU64]);

impl<'a> Cell<'a> {
    #[inline]
    pub fn expect(
        self,
        fingerprint: u32,
        record_id: RecordId,
        bytes: usize,
        prefetches: &Prefetches,
    ) -> bool {
        let Some((_, slot)) = self.find(fingerprint, record_id) else { return false };
        let (start, mut done) = (self.0.as_ptr().wrapping_add(slot.offset()), 0);
        while done == 0 || done < bytes.min(PREFETCH_BYTES_MAX) {
            let line = |number| start.wrapping_byte_add(done + number * LINE_BYTES);
            prefetches.add::<_, PREFETCH_LINES>(std::array::from_fn(line));
            done += PREFETCH_LINES * LINE_BYTES;
        }
        true
    }

    #[inline(always)]
    pub fn read(
        self,
        fingerprint: u32,
        record_id: RecordId,
        want: Want,
        hold: impl FnOnce(usize) -> Fetched,
    ) -> Option<Contents> {
        let (word, slot) = self.find(fingerprint, record_id)?;
        let contents = item::read(&self.0[slot.offset()..], record_id, want, hold)?;
        fence(Acquire);
        let now = TableEntry(word.load(Relaxed));
        if let Some(counted) = now.with_hit().filter(|_| want != Want::Header && now == slot) {
            let _ = word.compare_exchange(now.0, counted.0, Relaxed, Relaxed);
        }
        now.is_same_but_for_hits(slot).then_some(contents)
    }

    pub fn insert(
        self,
        queues: &mut Queues,
        fingerprint: u32,
        new: &RecordView<'_>,
        occasion: OfferedOn,
    ) {
        let (fresh, words) = (TableEntry::new(fingerprint, new.record_id), new.words());
        let (word, before) = self.slot_for(fingerprint, fresh, queues.small.pass);
        if words > queues.small.bounds.len() {
            return;
        }
        let proven = before.has_key_of(fresh)
            && match before.offset() {
                0 => {
                    occasion == OfferedOn::Read
                        && before.passes_before(queues.small.pass) < SMALL_DIVISOR as u64
                }
                // The key is already cached. If it is the same record there is nothing to do.
                // Otherwise the new record goes to the main queue if the old copy had hits.
                _ if before.has_record_of(fresh) && occasion == OfferedOn::Read => return,
                _ => before.hits() > 0,
            };
        vacate(word, TableEntry::EMPTY);
        // A copy that is replaced keeps some credit, so that a key which is read now and then
        // survives a run of writes.
        let hits = if proven { before.hits().saturating_sub(1) } else { 0 };
        if before.has_key_of(fresh) && before.offset() != 0 {
            let (owner, room) = item::outline(&self.0[before.offset()..]);
            if owner == fingerprint && (room - room / SLACK_DIVISOR..=room).contains(&words) {
                new.write(fingerprint, &self.0[before.offset()..][..room]);
                let placed = fresh.placed(before.offset(), queues.next_stamp(), before.hits());
                return word.store(placed.0, Release);
            }
        }
        queues.moves_left = MOVES_MAX;
        // Until the main queue is full, nothing is gained by keeping items out of it.
        let is_filling =
            queues.main.used + words <= queues.main.bounds.len() && queues.small.used == 0;
        let ring = if (proven || is_filling) && self.make_room_in_main(queues, words) {
            &mut queues.main
        } else {
            self.make_room_in_small(queues, words);
            &mut queues.small
        };
        let offset = ring.take(words);
        new.write(fingerprint, &self.0[offset..][..words]);
        word.store(fresh.placed(offset, queues.next_stamp(), hits).0, Release);
    }

    /// Forgets every item.
    pub fn empty(self, queues: &mut Queues) {
        self.0[..queues.small.bounds.start].iter().for_each(|word| vacate(word, TableEntry::EMPTY));
        for ring in [&mut queues.small, &mut queues.main] {
            *ring = Ring::new(ring.bounds.clone());
        }
    }

    fn make_room_in_small(self, queues: &mut Queues, words: usize) {
        while let Some(from) = queues.small.in_the_way_of(words) {
            let (len, owner) = self.owner_of(from);
            queues.small.old.start += len;
            let Some((word, slot)) = owner else { continue };
            if slot.hits() > 0 && self.make_room_in_main(queues, len) {
                self.move_to_main(queues, word, slot, len, 0);
            } else {
                vacate(word, slot.placed(0, queues.small.pass, 0));
            }
        }
    }

    /// Returns false if it used up its reinsertions without making enough room.
    fn make_room_in_main(self, queues: &mut Queues, words: usize) -> bool {
        while let Some(from) = queues.main.in_the_way_of(words) {
            let (len, owner) = self.owner_of(from);
            let stays = owner.filter(|(_, slot)| slot.hits() > 0);
            if stays.is_some() && queues.moves_left == 0 {
                return false;
            }
            queues.main.old.start += len;
            match (stays, owner) {
                (Some((word, slot)), _) => {
                    queues.moves_left -= 1;
                    self.move_to_main(queues, word, slot, len, slot.hits() - 1);
                }
                (None, Some((word, _))) => vacate(word, TableEntry::EMPTY),
                (None, None) => {}
            }
        }
        true
    }

    /// Within a ring the head is never past the item, so a copy from the front overlaps safely.
    fn move_to_main(
        self,
        queues: &mut Queues,
        word: &AtomicU64,
        slot: TableEntry,
        len: usize,
        hits: u8,
    ) {
        let (from, to) = (slot.offset(), queues.main.take(len));
        if from != to {
            vacate(word, TableEntry::EMPTY);
            let pairs = self.0[to..][..len].iter().zip(&self.0[from..]);
            pairs.for_each(|(to, from)| to.store(from.load(Relaxed), Relaxed));
        }
        word.store(slot.placed(to, queues.next_stamp(), hits).0, Release);
    }

    /// The room of the item at `offset`, and its slot if it still has one.
    fn owner_of(self, offset: usize) -> (usize, Option<(&'a AtomicU64, TableEntry)>) {
        let (fingerprint, len) = item::outline(&self.0[offset..]);
        self.0.get(offset + len).inspect(|&next| prefetch(next));
        (len, self.slots(fingerprint).find(|(_, slot)| slot.offset() == offset))
    }

    /// The key's own slot, or else the least valuable slot in its bucket.
    fn slot_for(
        self,
        fingerprint: u32,
        fresh: TableEntry,
        pass: u32,
    ) -> (&'a AtomicU64, TableEntry) {
        let worth = |slot: TableEntry| match slot {
            TableEntry::EMPTY => (1, 0),
            _ if slot.offset() == 0 => (2, !slot.passes_before(pass)),
            _ => (3, slot.hits().into()),
        };
        let least = || self.slots(fingerprint).min_by_key(|&(_, slot)| worth(slot));
        let own = self.slots(fingerprint).find(|(_, slot)| slot.has_key_of(fresh));
        own.or_else(least).expect("a bucket has slots")
    }

    #[inline(always)]
    fn find(self, fingerprint: u32, record_id: RecordId) -> Option<(&'a AtomicU64, TableEntry)> {
        let wanted = TableEntry::new(fingerprint, record_id);
        self.slots(fingerprint).find(|(_, slot)| slot.has_record_of(wanted))
    }

    #[inline(always)]
    fn slots(self, fingerprint: u32) -> impl Iterator<Item = (&'a AtomicU64, TableEntry)> {
        self.bucket(fingerprint).iter().map(|word| (word, TableEntry(word.load(Acquire))))
    }

    #[inline(always)]
    pub fn bucket(self, fingerprint: u32) -> &'a [AtomicU64; LINE_WORDS] {
        let (lines, _) = self.0.as_chunks();
        &lines[((u64::from(fingerprint) * (lines.len() / TABLE_DIVISOR) as u64) >> 32) as usize]
    }
}

/// Takes an item's slot away, before any later write to the item's words can be seen.
fn vacate(word: &AtomicU64, remains: TableEntry) {
    word.store(remains.0, Relaxed);
    fence(Release);
}
