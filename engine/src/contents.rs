//! A record's key and value in RAM, checked and as its client gave them.

use std::ops::Range;

use crate::format::compression;
use crate::format::record::Head;
use crate::io::Fetched;
use crate::item::Want;
use crate::lane::Lane;
use crate::spot::Spot;

pub(crate) struct Contents {
    pub head: Head,
    pub bytes: Fetched,
    pub key: Range<usize>,
    /// None if it is damaged, and empty if it was not wanted.
    pub value: Option<Range<usize>>,
}

impl Contents {
    /// Of the record at `spot`, which starts `bytes`, unless its header or key is damaged.
    pub fn decode(lane: &Lane, spot: Spot, bytes: Fetched, want: Want) -> Option<Self> {
        let head = Head::decode(&bytes, lane.drive().salt.at(spot.generation, spot.address))?;
        let value = match want.includes_value_of(&head) {
            true => head.checked_value(&bytes).map(|_| head.value_range()),
            false => Some(0..0),
        };
        let mut contents = Self { head, bytes, key: head.key_range(), value };
        if head.compressed && want.includes_value_of(&head) {
            match contents.decompressed(lane) {
                Some(original) => return Some(original),
                None => contents.value = None,
            }
        }
        Some(contents)
    }

    pub fn key(&self) -> &[u8] {
        &self.bytes[self.key.clone()]
    }

    pub fn value(&self) -> Option<&[u8]> {
        Some(&self.bytes[self.value.clone()?])
    }

    fn decompressed(&self, lane: &Lane) -> Option<Self> {
        let (key, stored) = (0..self.key.len(), self.value()?);
        let value = key.end..key.end + compression::original_bytes(stored)?;
        let mut bytes = lane.io().hold(value.end);
        bytes[key.clone()].copy_from_slice(self.key());
        compression::decompress(stored, &mut bytes[value.clone()])?;
        Some(Self { head: self.head, bytes, key, value: Some(value) })
    }
}
