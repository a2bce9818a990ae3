//! One tenant's items, counted in age groups by when they were written.
//!
//! An age group covers a range of every partition's log. Evicting the oldest group takes no I/O:
//! the tenant's floors rise to where that group ends.

use std::collections::VecDeque;

use crate::format::Position;

/// A new group starts when the newest holds this fraction of the quota, so eviction works in steps
/// of that size.
pub(super) const GROUPS_PER_QUOTA: usize = 16;
/// Overwrites shrink old groups. At this many groups, the two smallest neighbours are merged.
pub(super) const GROUPS_MAX: usize = 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Load {
    pub items: u64,
    pub bytes: u64,
    /// What counts against the quota.
    pub weight: u64,
}

impl Load {
    fn add(&mut self, other: Self) {
        self.items += other.items;
        self.bytes += other.bytes;
        self.weight += other.weight;
    }

    fn subtract(&mut self, other: Self) {
        self.items = self.items.saturating_sub(other.items);
        self.bytes = self.bytes.saturating_sub(other.bytes);
        self.weight = self.weight.saturating_sub(other.weight);
    }
}

#[derive(Clone)]
struct AgeGroup {
    /// By partition: the packed log position before which the records of this group and all older
    /// groups start.
    ends: Box<[u64]>,
    load: Load,
}

pub(super) struct AgeGroups {
    /// Oldest first, and never empty. The last group takes new records.
    list: VecDeque<AgeGroup>,
    pub total: Load,
}

impl AgeGroups {
    pub fn new(partitions: usize) -> Self {
        let first = AgeGroup { ends: vec![0; partitions].into(), load: Load::default() };
        Self { list: [first].into(), total: Load::default() }
    }

    /// Just past the tenant's last record in a partition.
    pub fn end_in(&self, partition: usize) -> u64 {
        self.newest().ends[partition]
    }

    pub fn add(&mut self, partition: usize, at: Position, load: Load, quota_bytes: u64) {
        if self.newest().load.weight > quota_bytes / GROUPS_PER_QUOTA as u64 {
            self.begin();
        }
        self.add_to(self.list.len() - 1, partition, at, load);
    }

    /// Adds a record that recovery has found to one of the first [`GROUPS_PER_QUOTA`] groups. A
    /// partition's records must come in log order.
    pub fn restore(&mut self, group: usize, partition: usize, at: Position, load: Load) {
        while self.list.len() < GROUPS_PER_QUOTA {
            self.begin();
        }
        self.add_to(group, partition, at, load);
    }

    /// Subtracts a record, which must not be below the tenant's floor.
    pub fn remove(&mut self, partition: usize, at: Position, load: Load) {
        if let Some(group) = self.list.iter_mut().find(|group| at.pack() < group.ends[partition]) {
            group.load.subtract(load);
            self.total.subtract(load);
        }
    }

    /// Drops the oldest group, passes its end positions to `floors`, and returns how many items it
    /// held.
    pub fn drop_oldest(&mut self, floors: impl FnOnce(&[u64])) -> u64 {
        floors(&self.list[0].ends);
        let load = std::mem::take(&mut self.list[0].load);
        self.total.subtract(load);
        if self.list.len() > 1 {
            self.list.pop_front();
        }
        load.items
    }

    /// Drops all groups, and passes the newest group's end positions to `floors`.
    pub fn drop_all(&mut self, floors: impl FnOnce(&[u64])) {
        self.list.drain(..self.list.len() - 1);
        self.drop_oldest(floors);
        self.total = Load::default();
    }

    fn add_to(&mut self, group: usize, partition: usize, at: Position, load: Load) {
        self.list.range_mut(group..).for_each(|group| group.ends[partition] = at.pack() + 1);
        self.list[group].load.add(load);
        self.total.add(load);
    }

    fn begin(&mut self) {
        if self.list.len() == GROUPS_MAX {
            let pair =
                |&first: &usize| self.list[first].load.weight + self.list[first + 1].load.weight;
            let first = (0..GROUPS_MAX - 1).min_by_key(pair).expect("there are pairs");
            let earlier = self.list.remove(first).expect("it is within the list");
            self.list[first].load.add(earlier.load);
        }
        self.list.push_back(AgeGroup { load: Load::default(), ..self.newest().clone() });
    }

    fn newest(&self) -> &AgeGroup {
        self.list.back().expect("there always is one")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::Sequence;

    #[test]
    fn the_total_is_always_that_of_the_records_above_the_floors() {
        let (mut random, mut groups) = (fastrand::Rng::with_seed(1), AgeGroups::new(3));
        let (mut held, mut floors) = (Vec::<(usize, Position, Load)>::new(), [0; 3]);
        for step in 0..20_000 {
            let weight = random.u64(1..200);
            let at = Position { sequence: Sequence(step / 100), offset: step as u32 % 100 * 8 };
            let (partition, load) = (random.usize(..3), Load { items: 1, bytes: weight, weight });
            // Long spells of overwrites thin the old groups out.
            if step % 4000 > 1000 {
                let (partition, at, load) = held.swap_remove(random.usize(..held.len()));
                groups.remove(partition, at, load);
            }
            while groups.total.weight + weight > 50_000 {
                let before = groups.total.weight;
                groups.drop_oldest(|ends| floors.copy_from_slice(ends));
                assert!(before - groups.total.weight < 50_000 / 8);
            }
            held.retain(|(partition, at, _)| at.pack() >= floors[*partition]);
            groups.add(partition, at, load, 50_000);
            held.push((partition, at, load));
            assert_eq!(groups.total.weight, held.iter().map(|(.., load)| load.weight).sum::<u64>());
            assert!(groups.list.len() <= GROUPS_MAX);
        }
        assert!(floors.iter().all(|&floor| floor > 0));
    }
}
