//! Tells a partition's older records from its newer ones, and hides the older ones for a while.
//!
//! Only the new log keeps the order of clients' changes. So a record counts as newer than a position
//! only while it is in that log, and becomes older when reclaim copies it.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::Partition;
use crate::base::hash::{KeyHash, mix};
use crate::format::{Position, RecordId, Stream};

/// The filter of suspects takes this fraction of the index's RAM, once there is one.
const INDEX_BYTES_PER_FILTER_BYTE: usize = 80;
const BITS_PER_SUSPECT: u32 = 5;

#[derive(Default)]
pub(super) struct Hiding {
    /// The packed position in the new log before which items are hidden, or 0.
    before: AtomicU64,
    /// Only the suspects among those are hidden.
    is_narrowed: AtomicBool,
    /// A Bloom filter, with all of a key's bits in one word.
    suspects: OnceLock<Box<[AtomicU64]>>,
    has_suspects: AtomicBool,
}

impl Partition {
    /// The position that every later change is at or past.
    pub fn head(&self) -> Position {
        self.lock().log(Stream::New).head()
    }

    /// Hides the items that may be older than `position`. None shows all, and forgets the suspects.
    pub fn hide_before(&self, position: Option<Position>) {
        let Hiding { before, is_narrowed, suspects, has_suspects } = &self.hiding;
        position.inspect(|_| is_narrowed.store(false, SeqCst));
        before.store(position.map_or(0, |at| at.pack().max(1)), SeqCst);
        if position.is_none() && has_suspects.swap(false, SeqCst) {
            suspects.get().into_iter().flatten().for_each(|word| word.store(0, Relaxed));
        }
    }

    pub fn narrow_hiding(&self, is_narrowed: bool) {
        self.hiding.is_narrowed.store(is_narrowed, SeqCst);
    }

    /// Keeps a key hidden when the hiding is narrowed, if it may have an item.
    pub fn suspect(&self, hash: KeyHash) {
        if self.index.search(hash, |_, _| Some(())).is_some() {
            let words = self.index.bytes_max() / INDEX_BYTES_PER_FILTER_BYTE / size_of::<u64>();
            let new = || (0..words.max(1)).map(|_| AtomicU64::new(0)).collect();
            let (word, bits) = place_in(self.hiding.suspects.get_or_init(new), hash);
            word.fetch_or(bits, SeqCst);
            self.hiding.has_suspects.store(true, Relaxed);
        }
    }

    #[inline]
    pub fn is_hiding(&self) -> bool {
        self.hiding.before.load(SeqCst) != 0
    }

    /// Whether the record, whose key has this hash, is hidden.
    pub fn withholds(&self, hash: KeyHash, record: RecordId) -> bool {
        let Hiding { before, is_narrowed, suspects, .. } = &self.hiding;
        let is_suspect = || {
            let place = suspects.get().map(|filter| place_in(filter, hash));
            place.is_some_and(|(word, bits)| word.load(SeqCst) & bits == bits)
        };
        let packed = before.load(SeqCst);
        packed != 0
            && (!is_narrowed.load(SeqCst) || is_suspect())
            && self.may_be_older(record, Position::unpack(packed))
    }

    pub fn may_be_older(&self, record: RecordId, position: Position) -> bool {
        let (id, offset) = self.allocator.geometry().locate(record.address);
        let segment = self.allocator.segment(id);
        let (_, stream, sequence) = segment.place();
        stream == Stream::Main
            || (Position { sequence, offset }) < position
            || segment.generation() != record.generation
    }
}

/// A key's word of the filter, and its bits there.
fn place_in(filter: &[AtomicU64], hash: KeyHash) -> (&AtomicU64, u64) {
    let mixed = mix(hash.place);
    let bits =
        (0..BITS_PER_SUSPECT).fold(0, |bits, number| bits | 1 << (mixed >> (6 * number) & 63));
    (&filter[(((mixed >> 32) * filter.len() as u64) >> 32) as usize], bits)
}
