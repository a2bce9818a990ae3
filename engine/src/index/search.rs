//! Searches, which take no lock.

use std::sync::atomic::Ordering;

use arrayvec::ArrayVec;

use super::{BUCKET_SLOTS, Index, Pointer, Slot, Table};
use crate::base::hash::KeyHash;
use crate::base::shared::fence;
use crate::format::Address;

/// The entries whose tag matches a key's.
type Candidates = ArrayVec<(Slot, Pointer), { 2 * BUCKET_SLOTS }>;

/// The current table's number and its count of moves. A search that ends with the same as it began
/// with has overlooked nothing.
type Version = (usize, u64);

impl Index {
    pub fn candidates(&self, hash: KeyHash) -> Candidates {
        loop {
            let (version, mut found) = (self.version(), Candidates::new());
            self.glance(hash, |slot, pointer| {
                found.push((slot, pointer));
                None::<()>
            });
            if self.is_still(version) {
                return found;
            }
        }
    }

    /// What `pick` makes of the first candidate that it accepts. It may be shown one more than once.
    #[inline(always)]
    pub fn search<T>(
        &self,
        hash: KeyHash,
        mut pick: impl FnMut(Slot, Pointer) -> Option<T>,
    ) -> Option<T> {
        let mut version = None;
        loop {
            let found = self.glance(hash, &mut pick);
            if found.is_some() || version.is_some_and(|version| self.is_still(version)) {
                return found;
            }
            version = Some(self.version());
        }
    }

    /// The entry of the record at `address`.
    pub fn find(&self, hash: KeyHash, address: Address) -> Option<(Slot, Pointer)> {
        self.search(hash, |slot, pointer| (pointer.address == address).then_some((slot, pointer)))
    }

    #[inline]
    fn version(&self) -> Version {
        let current = self.current.load(Ordering::Acquire);
        (current, self.table(current).moves.load(Ordering::Acquire))
    }

    #[inline]
    fn is_still(&self, version: Version) -> bool {
        fence(Ordering::Acquire);
        self.version() == version
    }
}

impl Table {
    /// Like [`Index::search`], but it may overlook an entry that another core is moving.
    #[inline(always)]
    pub fn glance<T>(
        &self,
        hash: KeyHash,
        mut pick: impl FnMut(Slot, Pointer) -> Option<T>,
    ) -> Option<T> {
        let ((mask, wanted), buckets) = (self.packing.pattern(hash), self.buckets_of(hash));
        let mut matches = self.matches(buckets, mask, wanted);
        if buckets[0] == buckets[1] {
            matches >>= BUCKET_SLOTS;
        }
        while matches != 0 {
            let bit = matches.trailing_zeros();
            let bucket = if bit < BUCKET_SLOTS as u32 { buckets[0] } else { buckets[1] };
            let slot = Slot::at(bucket, bit % BUCKET_SLOTS as u32);
            if let Some(found) = self.tagged(slot, hash).and_then(|pointer| pick(slot, pointer)) {
                return Some(found);
            }
            matches &= matches - 1;
        }
        None
    }

    /// What a slot from an earlier search holds now, if that has the tag of `hash`.
    #[inline]
    pub fn revisit(&self, slot: Slot, hash: KeyHash) -> Option<Pointer> {
        (slot.0 < self.shape().buckets * BUCKET_SLOTS).then(|| self.tagged(slot, hash))?
    }

    #[inline]
    fn tagged(&self, slot: Slot, hash: KeyHash) -> Option<Pointer> {
        let (mask, wanted) = self.packing.pattern(hash);
        let word = self.words[slot.0].load(Ordering::Acquire);
        (word & mask == wanted && word != 0).then(|| self.packing.unpack(word))
    }
}
