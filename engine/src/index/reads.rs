//! What the two bits for reads in an index entry say.

/// An item's claim to be kept when others are evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reads {
    None = 0,
    /// This value has not been read, but the one before it was, or the key was missed soon after
    /// its eviction.
    Inherited = 1,
    Once = 2,
    Often = 3,
}

impl Reads {
    pub(super) const MASK: u64 = 3;

    pub(super) fn from_bits(word: u64) -> Self {
        [Self::None, Self::Inherited, Self::Once, Self::Often][(word & Self::MASK) as usize]
    }

    /// After another read.
    pub(super) fn raised(self) -> Self {
        if self == Self::None { Self::Once } else { Self::Often }
    }

    /// For the key's next value.
    pub fn inherited(self) -> Self {
        self.min(Self::Inherited)
    }

    /// How often this value has been read, up to 2.
    pub fn count(self) -> u8 {
        (self as u8).saturating_sub(1)
    }
}
