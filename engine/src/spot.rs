//! Naming a record for good.

use crate::format::{Address, Generation};
use crate::index::Pointer;
use crate::lane::Lane;

/// A record's address in one use of its segment. No other record ever has the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Spot {
    pub address: Address,
    pub generation: Generation,
}

impl Spot {
    pub fn of(lane: &Lane, pointer: Pointer) -> Self {
        Self::at(lane, pointer.address)
    }

    pub fn at(lane: &Lane, address: Address) -> Self {
        Self { address, generation: lane.drive().segment_at(address).generation() }
    }
}
