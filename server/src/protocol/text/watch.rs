//! The arguments of `watch`.

use serde::{Deserialize, Serialize};

use super::words::words;

/// A set of the kinds of event that can be watched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topics(pub u8);

impl Topics {
    pub const FETCHERS: Self = Self(1);
    pub const MUTATIONS: Self = Self(2);
    pub const DELETIONS: Self = Self(4);
    pub const EVICTIONS: Self = Self(8);

    pub(super) fn parse(arguments: &[u8]) -> Option<Self> {
        let all = words(arguments).try_fold(0, |all, word| {
            let Self(one) = match word {
                b"fetchers" => Self::FETCHERS,
                b"mutations" => Self::MUTATIONS,
                b"deletions" => Self::DELETIONS,
                b"evictions" => Self::EVICTIONS,
                _ => return None,
            };
            Some(all | one)
        })?;
        Some(if all == 0 { Self::FETCHERS } else { Self(all) })
    }

    pub fn overlap(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}
