//! Ghosts: S3-FIFO's memory of the keys that were lately evicted. An item that comes back
//! after a client has missed it has proven its worth.
//!
//! A ghost is one byte, in the one place that its hash gives it, until another takes that place.
//! One key in 127 is mistaken for a ghost, which only keeps its item a little longer.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use super::IndexMemory;
use crate::base::hash::{KeyHash, mix};
use crate::base::memory::Pages;
use crate::base::shared::{Array, AtomicU8, AtomicUsize};

const WAS_MISSED: u8 = 0x80;

pub(crate) struct Ghosts {
    places: Array<AtomicU8>,
    /// How many places are in use. There are none until the first eviction.
    len: AtomicUsize,
    len_max: AtomicUsize,
    memory: IndexMemory,
}

impl Ghosts {
    /// There is at most one ghost for this many bytes of a full-size index.
    pub const INDEX_BYTES_EACH: usize = 16;

    pub(super) fn new(len_max: usize, memory: &IndexMemory) -> io::Result<Self> {
        let places = Array::zeroed(len_max, Pages::Small)?;
        let (len, len_max) = Default::default();
        Ok(Self { places, len, len_max, memory: memory.clone() })
    }

    /// Forgets every ghost, and allows `len_max` from now on.
    pub(super) fn reset(&self, len_max: usize) {
        self.len_max.store(len_max, Relaxed);
        self.resize(0);
    }

    fn resize(&self, len: usize) {
        let old = self.len.swap(len, Relaxed);
        self.places.release(0..old);
        self.memory.add(len.wrapping_sub(old));
    }

    /// Notes an eviction from a partition of `items`, whose lock the caller holds. There are about
    /// as many places as items, and a change in their number forgets the ghosts so far.
    pub fn add(&self, hash: KeyHash, items: usize) {
        let (len, wanted) = (self.len.load(Relaxed), items.clamp(1, self.len_max.load(Relaxed)));
        if wanted.abs_diff(len) > len / 2 {
            self.resize(wanted);
        }
        self.place_of(hash).inspect(|(place, tag)| place.store(*tag, Relaxed));
    }

    #[inline]
    pub fn note_miss(&self, hash: KeyHash) {
        if let Some((place, tag)) = self.place_of(hash).filter(|(at, tag)| at.load(Relaxed) == *tag)
        {
            place.store(tag | WAS_MISSED, Relaxed);
        }
    }

    /// Whether the key has been evicted and then missed. If so, its ghost is forgotten.
    #[inline]
    pub fn take(&self, hash: KeyHash) -> bool {
        let own =
            self.place_of(hash).filter(|(place, tag)| place.load(Relaxed) == tag | WAS_MISSED);
        own.inspect(|(place, _)| place.store(0, Relaxed)).is_some()
    }

    #[inline]
    fn place_of(&self, hash: KeyHash) -> Option<(&AtomicU8, u8)> {
        let len = Some(self.len.load(Relaxed)).filter(|&len| len > 0)?;
        let bits = mix(hash.place);
        let number = ((u128::from(bits) * len as u128) >> 64) as usize;
        Some((&self.places[number], (bits as u16 % 127) as u8 + 1))
    }
}
