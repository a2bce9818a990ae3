//! One tenant's items, counted in age groups by their serial numbers, and in each group by expiry.
//!
//! Evicting the oldest group takes no I/O: the tenant's floor rises to where that group ends.

use serde::{Deserialize, Serialize};

use super::intervals::{Bin, Interval, Intervals};
use crate::base::clock::Expiry;
use crate::base::limits::TENANTS_MAX;

/// A new group starts when the newest holds this fraction of the quota, so eviction works in steps
/// of that size.
const GROUPS_PER_QUOTA: u64 = 20;
const GROUPS_MAX: usize = 22;
/// How many bins of expiry times a group has if the store has all its tenants, and if it has few.
const EXPIRY_BINS_MIN: usize = 6;
const EXPIRY_BINS_MAX: usize = 128;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Load {
    pub items: u64,
    pub bytes: u64,
    /// What counts against the quota.
    pub weight: u64,
}

impl Load {
    fn subtract(&mut self, other: Self) {
        self.items = self.items.saturating_sub(other.items);
        self.bytes = self.bytes.saturating_sub(other.bytes);
        self.weight = self.weight.saturating_sub(other.weight);
    }
}

impl Bin for Load {
    fn merge(&mut self, other: Self) {
        self.items += other.items;
        self.bytes += other.bytes;
        self.weight += other.weight;
    }

    /// Bins are aligned powers of two, so those of two groups are nested or apart. If they could
    /// overlap, merging the groups would chain all their bins into one.
    fn hull(first: u64, last: u64) -> (u64, u64) {
        let mask = u64::MAX >> (first ^ last).leading_zeros();
        (first & !mask, last | mask)
    }

    /// The items would count for that much longer than they live.
    fn merge_cost(interval: &Interval<Self>, last: u64) -> u128 {
        u128::from(interval.bin.weight + 1) * u128::from(last - interval.last)
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct AgeGroup {
    load: Load,
    /// The part of the load that expires, by the second in which it does.
    expiring: Intervals<Load>,
    /// The second of its last addition, or 0 if it has only what recovery has found.
    written_at: u32,
}

impl Bin for AgeGroup {
    fn merge(&mut self, other: Self) {
        self.load.merge(other.load);
        self.written_at = self.written_at.max(other.written_at);
        self.expiring.merge(other.expiring);
    }

    fn merge_cost(interval: &Interval<Self>, _: u64) -> u128 {
        interval.bin.load.weight.into()
    }
}

/// One item, as the groups see it.
#[derive(Clone, Copy)]
pub(super) struct Member {
    pub serial: u64,
    pub expiry: Expiry,
    pub load: Load,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct AgeGroups {
    groups: Intervals<AgeGroup>,
    pub total: Load,
    /// Items that have expired by this second are left to the intervals that they are in.
    now: u32,
}

impl AgeGroups {
    /// The most that they take, on average over the tenants that a store could have.
    pub const MEMORY_BYTES_MAX: usize = (GROUPS_MAX + 1)
        * (size_of::<Interval<AgeGroup>>() + (EXPIRY_BINS_MIN + 1) * size_of::<Interval<Load>>());

    /// A group's bins of expiry times, if this many tenants share the memory of all.
    pub fn expiry_bins_for(tenants: usize) -> usize {
        ((EXPIRY_BINS_MIN + 1) * TENANTS_MAX / tenants.max(1) - 1).min(EXPIRY_BINS_MAX)
    }

    /// Adds an item. Those that recovery finds come in no order, so it gives a `quota_bytes` of 0,
    /// which keeps the newest group from stretching over them.
    pub fn add(&mut self, member: Member, quota_bytes: u64, expiry_bins: usize) {
        let Member { serial, expiry, load } = member;
        if expiry.has_passed(self.now) {
            return;
        }
        if let Some(newest) = self.groups.iter_mut().next_back()
            && newest.bin.load.weight < quota_bytes / GROUPS_PER_QUOTA
        {
            newest.last = newest.last.max(serial);
        }
        if self.groups.containing(serial).is_none() {
            // Partitions give out serial numbers side by side, so lower ones may yet come.
            let newest = self.groups.iter().next_back().filter(|_| quota_bytes > 0);
            let first = newest.map_or(serial, |newest| serial.min(newest.last + 1));
            let bin = AgeGroup { load, ..AgeGroup::default() };
            self.groups.insert(Interval { first, last: serial, bin });
            self.groups.trim(GROUPS_MAX);
            self.trim_expiries(expiry_bins);
        } else {
            self.group_of(serial).load.merge(load);
        }
        if let Some(newest) = self.groups.iter_mut().next_back().filter(|one| one.first <= serial)
            && quota_bytes > 0
        {
            newest.bin.written_at = self.now;
        }
        if expiry != Expiry::NEVER {
            let expiring = &mut self.group_of(serial).expiring;
            match expiring.containing(expiry.0.into()) {
                Some(bin) => bin.merge(load),
                None => expiring.insert(Interval::at(expiry.0.into(), load)),
            }
            expiring.trim(expiry_bins);
        }
        self.total.merge(load);
    }

    pub fn trim_expiries(&mut self, bins: usize) {
        self.groups.iter_mut().for_each(|group| group.bin.expiring.trim(bins));
    }

    /// The age of the youngest item in the oldest group, if that is known.
    pub fn oldest_seconds(&self) -> Option<u32> {
        let oldest = self.groups.iter().next().map(|oldest| oldest.bin.written_at);
        oldest.filter(|&at| at > 0).map(|at| self.now.saturating_sub(at))
    }

    /// Subtracts an item, unless its group has been dropped.
    pub fn remove(&mut self, Member { serial, expiry, load }: Member) {
        if let Some(group) = self.groups.containing(serial).filter(|_| !expiry.has_passed(self.now))
        {
            group.load.subtract(load);
            group
                .expiring
                .containing(expiry.0.into())
                .into_iter()
                .for_each(|bin| bin.subtract(load));
            self.total.subtract(load);
        }
    }

    /// Stops counting the items that have expired by `now`.
    pub fn expire(&mut self, now: u32) {
        self.now = self.now.max(now);
        for Interval { bin: group, .. } in self.groups.iter_mut() {
            while let Some(expired) = group.expiring.pop_first_if(|one| one.last <= now.into()) {
                group.load.subtract(expired.bin);
                self.total.subtract(expired.bin);
            }
        }
    }

    /// Drops the oldest group. Returns the serial number after its last, and what it held.
    pub fn drop_oldest(&mut self) -> Option<(u64, Load)> {
        let oldest = self.groups.pop_first_if(|_| true)?;
        self.total.subtract(oldest.bin.load);
        Some((oldest.last + 1, oldest.bin.load))
    }

    /// The serial number from which a new item joins the group that is being filled.
    pub fn newest_from(&self, quota_bytes: u64) -> u64 {
        match self.groups.iter().next_back() {
            Some(newest) if newest.bin.load.weight < quota_bytes / GROUPS_PER_QUOTA => newest.first,
            newest => newest.map_or(0, |newest| newest.last + 1),
        }
    }

    /// The serial number from which the newest groups hold `weight`, or 0 if all of them hold less.
    pub fn start_of_newest(&self, mut weight: u64) -> u64 {
        let is_enough = |group: &&Interval<AgeGroup>| {
            weight = weight.saturating_sub(group.bin.load.weight);
            weight == 0
        };
        self.groups.iter().rev().find(is_enough).map_or(0, |group| group.first)
    }

    fn group_of(&mut self, serial: u64) -> &mut AgeGroup {
        self.groups.containing(serial).expect("it has been added")
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;

    use super::*;

    #[test]
    fn the_total_is_that_of_the_items_above_the_floor_until_soon_after_they_expire() {
        let (mut random, mut groups) = (fastrand::Rng::with_seed(1), AgeGroups::default());
        let (mut held, mut floor) = (Vec::<Member>::new(), 0);
        for serial in 1..20_000 {
            let (weight, now) = (random.u64(1..200), 1000 + serial as u32 / 20);
            let expiry = Expiry(if random.u8(..4) == 0 { now + random.u32(..30) } else { 0 });
            let member = Member { serial, expiry, load: Load { items: 1, bytes: weight, weight } };
            groups.expire(now);
            // Long spells of overwrites thin the old groups out.
            if serial % 4000 > 1000 {
                groups.remove(held.swap_remove(random.usize(..held.len())));
            }
            while groups.total.weight + weight > 50_000 {
                let dropped;
                (floor, dropped) = groups.drop_oldest().unwrap();
                assert!(dropped.weight < 50_000 / 8);
            }
            held.retain(|member| member.serial >= floor);
            groups.add(member, 50_000, EXPIRY_BINS_MIN);
            held.push(member);
            let live = held.iter().filter(|member| !member.expiry.has_passed(now));
            let live_weight: u64 = live.map(|member| member.load.weight).sum();
            assert!((live_weight..live_weight + 2000).contains(&groups.total.weight));
        }
        groups.expire(u32::MAX);
        let lasting = held.iter().filter(|member| member.expiry == Expiry::NEVER);
        assert_eq!(groups.total.items, lasting.count() as u64);
        assert!(floor > 0);
    }

    #[test]
    fn items_whose_expiries_are_spread_over_a_day_overstay_by_a_small_part_of_the_quota() {
        const QUOTA: u64 = 10_000;
        for (tenants, overstaying_max) in
            [(50, QUOTA / 40), (250, QUOTA / 8), (TENANTS_MAX, QUOTA / 2)]
        {
            let (mut random, mut groups) = (fastrand::Rng::with_seed(1), AgeGroups::default());
            let (mut expiries, mut worst) = (std::collections::BinaryHeap::new(), 0);
            // An item every 5 s, which lives for half a day on average, nearly fills the quota.
            for (serial, now) in (1..60_000).zip((1000..).step_by(5)) {
                let expiry = Expiry(now + random.u32(1..86_400));
                let load = Load { items: 1, bytes: 1, weight: 1 };
                groups.expire(now);
                let bins = AgeGroups::expiry_bins_for(tenants);
                groups.add(Member { serial, expiry, load }, QUOTA, bins);
                expiries.push(Reverse(expiry.0));
                while expiries.peek().is_some_and(|&Reverse(at)| Expiry(at).has_passed(now)) {
                    expiries.pop();
                }
                worst = worst.max(groups.total.weight - expiries.len() as u64);
            }
            assert!(worst <= overstaying_max, "{worst} with {tenants} tenants");
        }
    }
}
