//! The large values whose chunks reclaim must keep although no manifest may name them: those that
//! are being written, and those that are being read.

use slab::Slab;

use crate::base::hash::KeyHash;
use crate::format::manifest::Chunks;
use crate::format::summary::Entry;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    Read,
    Upload,
    /// An upload that appends to the key's value.
    Extension,
}

pub(crate) struct Pin {
    pub hash: KeyHash,
    pub chunks: Chunks,
    pub usage: Use,
    /// What the live data of a store that does not evict will grow by.
    pub growth_bytes: u64,
}

#[derive(Default)]
pub(crate) struct Pins {
    pins: Slab<Pin>,
    growth_bytes: u64,
}

impl Pins {
    pub(super) fn add(&mut self, pin: Pin) -> usize {
        self.growth_bytes += pin.growth_bytes;
        self.pins.insert(pin)
    }

    pub(super) fn remove(&mut self, number: usize) -> Use {
        let pin = self.pins.remove(number);
        self.growth_bytes -= pin.growth_bytes;
        pin.usage
    }

    pub fn growth_bytes(&self) -> u64 {
        self.growth_bytes
    }

    /// How many chunks the uploads have, or will have.
    pub fn uploading_chunks(&self) -> u64 {
        self.iter().filter(|pin| pin.usage != Use::Read).map(|pin| pin.chunks.count()).sum()
    }

    pub fn holds(&self, chunk: &Entry) -> bool {
        self.iter().any(|pin| pin.hash == chunk.hash && chunk.is_among(&pin.chunks))
    }

    pub fn is_extending(&self, hash: KeyHash) -> bool {
        self.iter().any(|pin| pin.hash == hash && pin.usage == Use::Extension)
    }

    fn iter(&self) -> impl Iterator<Item = &Pin> {
        self.pins.iter().map(|(_, pin)| pin)
    }
}
