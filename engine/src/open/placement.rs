//! Decides, from the superblocks of the drives that are present, where each share of the keys now is.
//! Nothing here does I/O.
//!
//! The membership is agreed as in Paxos. At each start every present drive first records the new
//! epoch as promised, and only then the membership itself. Any two majorities share a drive, so
//! the membership that was last served under is always found, whenever the power failed.

use crate::base::failpoint::{Failpoint, is_enabled};
use crate::base::limits::DRIVES_MAX;
use crate::format::membership::{Membership, SHARES, Share};
use crate::format::superblock::{State, Superblock};
use crate::format::{Generation, Salt};

impl Membership {
    /// The membership of a new store on drives with these ids and sizes.
    pub fn new(drives: &[(Salt, u64)]) -> Self {
        let share = Share { home: 0, holder: 0, since: Generation(0) };
        let mut membership = Self {
            era: 0,
            epoch: 0,
            promised: 0,
            members: Vec::new(),
            voters: 0,
            shares: vec![share; SHARES],
        };
        membership.regroup(drives, Generation(0));
        membership
    }

    /// Makes `drives` the members, with shares in proportion to their sizes, and as few moved as
    /// that allows. A share that moves is valid on its new drive from generation `since`.
    pub fn regroup(&mut self, drives: &[(Salt, u64)], since: Generation) {
        let renumber = |old: u8| {
            let salt = self.members.get(usize::from(old))?;
            drives.iter().position(|(other, _)| other == salt)
        };
        let holders: Vec<_> = self.shares.iter().map(|share| renumber(share.holder)).collect();
        let mut quotas = quotas(drives);
        let mut claim =
            |number: usize| quotas[number].checked_sub(1).map(|left| quotas[number] = left);
        let stays: Vec<_> =
            holders.iter().map(|holder| holder.filter(|&n| claim(n).is_some())).collect();
        for (share, stays) in self.shares.iter_mut().zip(stays) {
            let moved = || (0..drives.len()).find(|&number| claim(number).is_some());
            let home = stays.or_else(moved).expect("the quotas add up to the shares") as u8;
            *share = Share {
                home,
                holder: home,
                since: if stays.is_some() { share.since } else { since },
            };
        }
        self.members = drives.iter().map(|&(salt, _)| salt).collect();
        self.voters = ((1u32 << drives.len()) - 1) as u16;
    }

    /// Whether the shares' homes are in proportion to the members' sizes.
    pub fn is_balanced(&self, size_of: impl Fn(Salt) -> u64) -> bool {
        let drives: Vec<_> = self.members.iter().map(|&salt| (salt, size_of(salt))).collect();
        let mut counts = vec![0; drives.len()];
        self.shares.iter().for_each(|share| counts[usize::from(share.home)] += 1);
        counts == quotas(&drives)
    }

    fn has_majority(&self, present: &[&Superblock]) -> bool {
        let votes = |superblock: &&&Superblock| {
            self.number_of(superblock.salt).is_some_and(|n| self.voters & 1 << n != 0)
        };
        2 * present.iter().filter(votes).count() > self.voters.count_ones() as usize
    }
}

/// How many shares each of the drives should have, by its size.
fn quotas(drives: &[(Salt, u64)]) -> Vec<u32> {
    let mut quotas = vec![0; drives.len()];
    for _ in 0..SHARES {
        let next = lightest(&quotas, |number| Some(drives[number].1));
        quotas[next] += 1;
    }
    quotas
}

/// The drive that would be least loaded with one more share. `size_of` is none for an absent drive.
fn lightest(counts: &[u32], size_of: impl Fn(usize) -> Option<u64>) -> usize {
    let load = |number: usize| {
        Some(((u128::from(counts[number] + 1) << 64) / u128::from(size_of(number)?), number))
    };
    (0..counts.len()).filter_map(load).min().expect("some drive is present").1
}

/// Compares the superblocks of a store's drives that are present.
pub(crate) struct PresentDrives<'a> {
    present: &'a [&'a Superblock],
    /// The superblock with the latest membership.
    pub newest: &'a Superblock,
}

impl<'a> PresentDrives<'a> {
    pub fn new(present: &'a [&'a Superblock]) -> Self {
        let rank = |superblock: &&&Superblock| (superblock.membership.epoch, superblock.salt.0);
        Self { present, newest: present.iter().max_by_key(rank).expect("some drive is present") }
    }

    /// Whether some of the drives were used separately from the others, and have diverged.
    pub fn have_diverged(&self) -> bool {
        self.present
            .iter()
            .any(|superblock| superblock.membership.era != self.newest.membership.era)
    }

    /// Whether no other set of drives can have served since these last did.
    pub fn has_majority(&self) -> bool {
        !self.have_diverged() && self.newest.membership.has_majority(self.present)
    }

    /// Whether the drives have a majority or, if they have diverged, include a majority of the
    /// voters in one drive's membership.
    pub fn may_start(&self) -> bool {
        let of_any_side = || {
            self.present.iter().any(|superblock| superblock.membership.has_majority(self.present))
        };
        self.has_majority() || (self.have_diverged() && of_any_side())
    }

    pub fn is_member(&self, superblock: &Superblock) -> bool {
        self.have_diverged() || self.newest.membership.number_of(superblock.salt).is_some()
    }

    /// Whether the store has run without this drive, or with a later copy of it.
    pub fn is_stale(&self, superblock: &Superblock) -> bool {
        (superblock.membership.promised < self.newest.membership.epoch
            || superblock.state == State::Stale)
            && !is_enabled(Failpoint::StaleDriveTrusted)
    }

    /// How many members are not present.
    pub fn missing(&self) -> usize {
        let members = self.newest.membership.members.iter();
        members
            .filter(|&&salt| self.present.iter().all(|superblock| superblock.salt != salt))
            .count()
    }

    /// The membership to serve under. A share that changes drives starts empty, from `since`.
    /// Without a majority every share starts empty, and the membership takes the new `era`. Shares
    /// that are away from their homes go back only if `go_home` is set.
    pub fn next(&self, since: Generation, era: u64, go_home: bool) -> Membership {
        let mut next = self.newest.membership.clone();
        let restart = !self.has_majority();
        if restart {
            let new = self
                .present
                .iter()
                .map(|superblock| superblock.salt)
                .filter(|&salt| next.number_of(salt).is_none());
            let new: Vec<_> = new.filter(|_| self.have_diverged()).collect();
            next.members.extend(new);
            next.members.truncate(DRIVES_MAX);
            let bit = |superblock: &&Superblock| {
                next.number_of(superblock.salt).map(|number| 1u16 << number)
            };
            (next.era, next.voters) = (era, self.present.iter().filter_map(bit).sum());
        }
        next.epoch =
            self.present.iter().map(|superblock| superblock.membership.promised).max().unwrap_or(0)
                + 1;
        next.promised = next.epoch;

        let superblock_of = |number: u8| {
            self.present
                .iter()
                .find(|superblock| superblock.salt == next.members[usize::from(number)])
        };
        let place = |share: &Share| {
            let order =
                if go_home { [share.home, share.holder] } else { [share.holder, share.home] };
            order.into_iter().find(|&number| superblock_of(number).is_some())
        };
        let places: Vec<_> = next.shares.iter().map(place).collect();
        let mut counts = vec![0; next.members.len()];
        places.iter().flatten().for_each(|&number| counts[usize::from(number)] += 1);
        for (share, place) in next.shares.iter_mut().zip(places) {
            let holder = place.unwrap_or_else(|| {
                let number = lightest(&counts, |number| {
                    Some(superblock_of(number as u8)?.geometry.size_bytes)
                });
                counts[number] += 1;
                number as u8
            });

            if restart || (holder != share.holder && !is_enabled(Failpoint::StaleDriveTrusted)) {
                share.since = since;
            }
            share.holder = holder;
        }
        next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(membership: &Membership) -> Vec<usize> {
        let held = |&salt| (0..SHARES).filter(|&share| membership.holder(share) == salt).count();
        membership.members.iter().map(held).collect()
    }

    #[test]
    fn shares_follow_sizes_and_only_those_that_must_move_do() {
        let (a, b, c) = ((Salt(1), 100), (Salt(2), 300), (Salt(3), 400));
        let mut membership = Membership::new(&[a, b]);
        assert_eq!(counts(&membership), [64, 192]);
        let before = membership.clone();
        membership.regroup(&[c, b, a], Generation(7));
        assert_eq!(counts(&membership), [128, 96, 32]);
        for share in 0..SHARES {
            let moved = membership.holder(share) != before.holder(share);
            assert_eq!(moved, membership.holder(share) == c.0);
            assert_eq!(moved, membership.shares[share].since == Generation(7));
        }
    }
}
