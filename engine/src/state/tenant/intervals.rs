//! A histogram with few bins that adapts to what it is given. Its bins are disjoint intervals, so
//! whatever was added for a point is found again in the bin that contains the point.

use serde::{Deserialize, Serialize};

pub(super) trait Bin: Sized {
    fn merge(&mut self, other: Self);

    /// The first and last points of a merged bin that must hold these two.
    fn hull(first: u64, last: u64) -> (u64, u64) {
        (first, last)
    }

    /// What it would cost to merge the interval into one that ends at `last`.
    fn merge_cost(interval: &Interval<Self>, last: u64) -> u128;
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Interval<T> {
    pub first: u64,
    pub last: u64,
    pub bin: T,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Intervals<T>(Vec<Interval<T>>);

impl<T> Default for Intervals<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Bin> Intervals<T> {
    /// From the lowest up.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Interval<T>> {
        self.0.iter()
    }

    pub fn iter_mut(&mut self) -> impl DoubleEndedIterator<Item = &mut Interval<T>> {
        self.0.iter_mut()
    }

    pub fn containing(&mut self, point: u64) -> Option<&mut T> {
        let at = self.0.partition_point(|one| one.last < point);
        self.0.get_mut(at).filter(|one| one.first <= point).map(|one| &mut one.bin)
    }

    /// Adds an interval, which swallows those that it overlaps.
    pub fn insert(&mut self, mut new: Interval<T>) {
        let at = self.0.partition_point(|one| one.last < new.first);
        while self.0.get(at).is_some_and(|one| one.first <= new.last) {
            new.absorb(self.0.remove(at));
        }
        self.0.reserve_exact(1);
        self.0.insert(at, new);
    }

    /// Merges neighbours until `count_max` bins are left, and keeps memory for one more.
    pub fn trim(&mut self, count_max: usize) {
        while self.0.len() > count_max {
            let merges = (0..self.0.len() - 1).filter_map(|at| Some((self.merge_cost(at)?, at)));
            let (_, at) = merges.min().expect("the smallest hull holds only its pair");
            let later = self.0.remove(at + 1);
            let merged = &mut self.0[at];
            (merged.first, merged.last) = T::hull(merged.first, later.last);
            merged.bin.merge(later.bin);
        }
        self.0.shrink_to(count_max + 1);
    }

    /// What merging a bin with the next would cost, unless their hull holds a third.
    fn merge_cost(&self, at: usize) -> Option<u128> {
        let pair = &self.0[at..at + 2];
        let (first, last) = T::hull(pair[0].first, pair[1].last);
        let is_alone = self.0[..at].last().is_none_or(|before| before.last < first)
            && self.0.get(at + 2).is_none_or(|after| after.first > last);
        is_alone.then(|| pair.iter().map(|one| T::merge_cost(one, last)).sum())
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|interval| self.insert(interval));
    }

    pub fn pop_first_if(
        &mut self,
        is_due: impl FnOnce(&Interval<T>) -> bool,
    ) -> Option<Interval<T>> {
        self.0.first().is_some_and(is_due).then(|| self.0.remove(0))
    }
}

impl<T: Bin> Interval<T> {
    pub fn at(point: u64, bin: T) -> Self {
        Self { first: point, last: point, bin }
    }

    fn absorb(&mut self, other: Self) {
        (self.first, self.last) = (self.first.min(other.first), self.last.max(other.last));
        self.bin.merge(other.bin);
    }
}
