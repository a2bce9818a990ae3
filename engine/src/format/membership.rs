//! Which drives make up a store, and which of them holds which keys. Every superblock has a copy.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Generation, Salt};

use crate::base::limits::DRIVES_MAX;

/// The keys are cut into this many shares.
pub(crate) const SHARES: usize = 256;

/// Where one share of the keys is. Drives are numbered by their place among the members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Share {
    /// The drive that it belongs on.
    pub home: u8,
    /// The drive that it is on, which is another while its home is missing.
    pub holder: u8,
    /// Its records in the holder's earlier segments are from an earlier stay, and stale.
    pub since: Generation,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Membership {
    /// Drawn anew when the store starts without a majority. Drives of different eras may each
    /// have served without the other.
    pub era: u64,
    /// Rises at each start. The highest among a majority of the voters is the true membership.
    pub epoch: u64,
    /// The latest epoch that this drive was present for the start of.
    pub promised: u64,
    pub members: Vec<Salt>,
    /// A bit for each member that was there when the era began.
    pub voters: u16,
    pub shares: Vec<Share>,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Raw {
    voters: zerocopy::little_endian::U16,
    era: U64,
    epoch: U64,
    promised: U64,
    /// Zeros follow the last.
    members: [U64; DRIVES_MAX],
    /// The home in the high four bits, and the holder in the low.
    places: [u8; SHARES],
    since: [U64; SHARES],
}

impl Membership {
    pub fn number_of(&self, salt: Salt) -> Option<usize> {
        self.members.iter().position(|&member| member == salt)
    }

    /// The drive that holds a share.
    pub fn holder(&self, share: usize) -> Salt {
        self.members[usize::from(self.shares[share].holder)]
    }

    pub(super) fn encode(&self) -> Raw {
        Raw {
            voters: self.voters.into(),
            era: self.era.into(),
            epoch: self.epoch.into(),
            promised: self.promised.into(),
            members: std::array::from_fn(|n| self.members.get(n).map_or(0, |salt| salt.0).into()),
            places: std::array::from_fn(|n| self.shares[n].home << 4 | self.shares[n].holder),
            since: std::array::from_fn(|n| self.shares[n].since.0.into()),
        }
    }

    pub(super) fn decode(raw: &Raw) -> Option<Self> {
        let salts = raw.members.iter().map(|salt| Salt(salt.get()));
        let members: Vec<_> = salts.take_while(|salt| salt.0 != 0).collect();
        let share = |(place, since): (&u8, &U64)| {
            let share =
                Share { home: place >> 4, holder: place & 15, since: Generation(since.get()) };
            (usize::from(share.home.max(share.holder)) < members.len()).then_some(share)
        };
        Some(Self {
            era: raw.era.get(),
            epoch: raw.epoch.get(),
            promised: raw.promised.get(),
            voters: raw.voters.get(),
            shares: raw.places.iter().zip(&raw.since).map(share).collect::<Option<_>>()?,
            members,
        })
    }
}
