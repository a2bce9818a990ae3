//! Which drives make up a store, and which of them holds which keys. Every superblock has a copy.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Generation, Salt};

use crate::base::limits::DRIVES_MAX;

/// Keys are hashed into this many shares. A share is the unit of placement on drives.
pub(crate) const SHARES: usize = 256;

/// Where one share of the keys is. Drives are numbered by their place among the members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Share {
    /// The drive that the share belongs on.
    pub home: u8,
    /// The drive that the share is on now. It differs from `home` while that drive is missing.
    pub holder: u8,
    /// The generation from which the holder has had the share. The share's records in earlier
    /// segments are left from a previous placement, and are stale.
    pub since: Generation,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Membership {
    /// A random number that is replaced when the store starts without a majority. Drives with
    /// different values may have been used separately and have diverged.
    pub era: u64,
    /// Rises at each start. The membership with the highest epoch among a majority of the voters is
    /// the current one.
    pub epoch: u64,
    /// The latest epoch whose start this drive took part in.
    pub promised: u64,
    pub members: Vec<Salt>,
    /// A bit for each member that counts towards a majority: those present when `era` was chosen or
    /// the store was last resized.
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
    /// Unused slots are zero.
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
