//! The expiries that touches have given to records that are too large to write again for that.
//!
//! They live in RAM and in the journal, until the record is replaced or its segment is freed.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::base::clock::Expiry;
use crate::format::journal::{Item, RoundBuffer};
use crate::format::{Address, Generation, RecordId};
use crate::log::Scope;

#[derive(Default)]
pub(crate) struct Touches {
    expiries: BTreeMap<Address, Touch>,
    unjournaled: Vec<Address>,
    /// The journal is not told when a touch is forgotten, so recovery would find all of these.
    added_since_checkpoint: usize,
}

struct Touch {
    generation: Generation,
    expiry: Expiry,
    is_journaled: bool,
}

impl Touches {
    /// A smaller record is written again instead.
    pub const RECORD_BYTES_MIN: usize = 2048;
    /// The most that one touch takes, in RAM and in a checkpoint.
    pub const MEMORY_BYTES: usize = 64;
    pub const JOURNAL_BYTES: usize = 24;

    pub fn len(&self) -> usize {
        self.expiries.len()
    }

    pub fn added_since_checkpoint(&self) -> usize {
        self.added_since_checkpoint
    }

    pub fn get(&self, record: RecordId) -> Option<Expiry> {
        let touch = self.expiries.get(&record.address)?;
        (touch.generation == record.generation).then_some(touch.expiry)
    }

    pub fn set(&mut self, RecordId { address, generation }: RecordId, expiry: Expiry) {
        let before =
            self.expiries.insert(address, Touch { generation, expiry, is_journaled: false });
        self.added_since_checkpoint += usize::from(before.is_none());
        if before.is_none_or(|before| before.is_journaled) {
            self.unjournaled.push(address);
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (RecordId, Expiry)> {
        self.expiries.iter().map(|(&address, touch)| {
            (RecordId { address, generation: touch.generation }, touch.expiry)
        })
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = Address> {
        self.expiries.keys().copied()
    }

    pub fn retain(&mut self, keep: impl Fn(RecordId) -> bool) {
        self.expiries
            .retain(|&address, touch| keep(RecordId { address, generation: touch.generation }));
    }

    pub(super) fn forget(&mut self, addresses: Range<Address>) {
        while !self.expiries.is_empty()
            && let Some((&address, _)) = self.expiries.range(addresses.clone()).next()
        {
            self.expiries.remove(&address);
        }
    }

    pub(super) fn capture(&mut self, round: &mut RoundBuffer, scope: Scope) {
        if scope == Scope::Checkpoint {
            self.added_since_checkpoint = 0;
            self.unjournaled = self.addresses().collect();
        }
        for address in std::mem::take(&mut self.unjournaled) {
            let Some(touch) = self.expiries.get_mut(&address) else { continue };
            touch.is_journaled = true;
            let record = RecordId { address, generation: touch.generation };
            round.push(&Item::Touched(record, touch.expiry.0));
        }
    }
}
