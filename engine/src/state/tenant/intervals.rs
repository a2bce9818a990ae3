//! A histogram with few bins that adapts to what it is given. Its bins are disjoint intervals, so
//! whatever was added for a point is found again in the bin that contains the point.

use serde::{Deserialize, Serialize};

pub(super) trait Bin {
    /// The most bins in one histogram.
    const COUNT_MAX: usize;

    fn merge(&mut self, other: Self);

    /// What merging two neighbours would cost. `gap` is how much further the later one reaches.
    fn merge_cost(&self, later: &Self, gap: u64) -> u128;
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
        if self.0.len() > T::COUNT_MAX {
            let cost = |&at: &usize| {
                let (earlier, later) = (&self.0[at], &self.0[at + 1]);
                earlier.bin.merge_cost(&later.bin, later.last - earlier.last)
            };
            let at = (0..T::COUNT_MAX).min_by_key(cost).expect("there are pairs");
            let later = self.0.remove(at + 1);
            self.0[at].absorb(later);
        }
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
