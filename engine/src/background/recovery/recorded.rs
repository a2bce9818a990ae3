//! What a drive's journal says, with all its rounds added up.

use std::collections::{BTreeMap, VecDeque};

use crate::base::clock::Expiry;
use crate::base::hash::KeyHash;
use crate::base::ids::TenantId;
use crate::device::io::Io;
use crate::format::block::BlockHeader;
use crate::format::journal::{Item, TenantFloor};
use crate::format::superblock::{Root, State, Superblock};
use crate::format::{Address, BLOCK_BYTES, Generation, Position, Salt, Sequence};
use crate::log::journal::Journal;
use crate::state::partition::Touches;

#[derive(Default)]
pub(crate) struct Recorded {
    /// None in format 1.
    pub(super) journal: Option<Journal>,
    /// Rounds that were durable are lost.
    pub is_damaged: bool,
    /// As in [`JournalRoot`](crate::format::journal::JournalRoot), once the survey is over.
    pub migrated_at: u32,
    pub floors: BTreeMap<TenantId, TenantFloor>,
    /// The first generation of the last run.
    pub(super) run: Generation,
    pub(super) partitions: Vec<RecordedPartition>,
}

#[derive(Default)]
pub(super) struct RecordedPartition {
    pub floor: Sequence,
    pub logs: [RecordedLog; 2],
    /// The last batches that were open in a round, by address. Those before them were flushed.
    pub batches: VecDeque<(Address, Vec<u8>)>,
    /// The keys that the last settling was for, and how far the new log must reach for it to hold.
    settled: (Position, Vec<KeyHash>),
    changing: Vec<KeyHash>,
    pub touches: Touches,
}

#[derive(Default)]
pub(super) struct RecordedLog {
    /// The segments that are known to be flushed, and where their batches end.
    pub ends: BTreeMap<Sequence, u32>,
    /// The one before `next` may have more batches, and no summary.
    pub last_is_open: bool,
    pub next: Sequence,
}

impl Recorded {
    pub async fn read(io: &Io, superblock: &Superblock) -> Self {
        let Superblock { salt, geometry, state, .. } = *superblock;
        let partitions = (0..geometry.partitions).map(|_| RecordedPartition::default()).collect();
        let mut recorded = Self { partitions, ..Self::default() };
        if let Root::Journal(root) = &superblock.root {
            let (mut journal, mut partition) = (Journal::new(root.clone(), salt, geometry), 0);
            let is_whole = journal
                .read(io, state != State::Stopped, |item| recorded.add(&mut partition, item))
                .await;
            (recorded.journal, recorded.is_damaged) = (Some(journal), !is_whole);
            recorded.migrated_at = root.migrated_at;
        }
        recorded
    }

    /// The header of the latest batch at each address. An earlier one, of any partition, may be from
    /// before the segment was reclaimed and used again.
    pub(super) fn batch_headers(&self, salt: Salt) -> BTreeMap<Address, BlockHeader> {
        let batches = self.partitions.iter().flat_map(|partition| &partition.batches);
        let mut headers: Vec<_> = batches
            .filter_map(|(at, bytes)| Some((*at, BlockHeader::decode(bytes, salt, *at)?)))
            .collect();
        headers.sort_by_key(|(_, header)| header.identity.generation);
        headers.into_iter().collect()
    }

    /// `partition` is the one that the items are about.
    fn add(&mut self, partition: &mut usize, item: Item<'_>) {
        match item {
            Item::Run(generation) => self.run = generation,
            Item::Tenant(id, floor) => drop(self.floors.insert(TenantId(id), floor)),
            Item::Partition(number) => *partition = number.into(),
            item => self.partitions.get_mut(*partition).into_iter().for_each(|one| one.add(&item)),
        }
    }
}

impl RecordedPartition {
    fn add(&mut self, item: &Item<'_>) {
        match *item {
            Item::Run(_) | Item::Tenant(..) | Item::Partition(_) => {}
            Item::Restart { floor } => (self.floor, self.logs) = (floor, Default::default()),
            Item::Segments { stream, ref list, last_is_open, next } => {
                let (log, mut sequence) = (&mut self.logs[stream as usize], Sequence(0));
                for &(step, blocks) in list {
                    sequence.0 = sequence.0.saturating_add(step);
                    log.ends.insert(sequence, u32::from(blocks) * BLOCK_BYTES as u32);
                }
                (log.last_is_open, log.next) = (last_is_open, next);
            }
            Item::Retired(stream, sequence) => {
                self.logs[stream as usize].ends.remove(&sequence);
            }
            Item::Batch { address, from: 0, bytes } => {
                // Only the last round can be incomplete, so only it and the one before it matter.
                self.batches.truncate(1);
                self.batches.push_front((address, bytes.to_vec()));
            }
            Item::Batch { address, from, bytes } => {
                let continues = |(at, front): &&mut (Address, Vec<u8>)| {
                    (*at, front.len()) == (address, from as usize)
                };
                self.batches
                    .front_mut()
                    .filter(continues)
                    .into_iter()
                    .for_each(|(_, front)| front.extend(bytes));
            }
            Item::Settled(position) => {
                self.settled = (position, std::mem::take(&mut self.changing))
            }
            Item::Changing(hash) => self.changing.push(KeyHash::from_bytes(hash)),
            Item::Touched(record, expiry) => self.touches.set(record, Expiry(expiry)),
        }
    }

    /// The keys that may have changed in what the new log has lost, if it ends at `end`.
    pub fn unsettled(&self, end: Position) -> impl Iterator<Item = KeyHash> {
        let (position, settled) = &self.settled;
        self.changing.iter().chain(settled.iter().filter(move |_| end < *position)).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::Stream;
    use crate::format::block::{HEADER_BYTES, Identity, Layout, Origin, Role};

    #[test]
    fn a_segment_that_is_used_again_belongs_to_its_latest_batch() {
        let (salt, address) = (Salt(7), Address(1 << 20));
        for partitions in [[0, 0], [0, 1], [1, 0]] {
            let empty = vec![RecordedPartition::default(), RecordedPartition::default()];
            let mut recorded = Recorded { partitions: empty, ..Recorded::default() };
            for (partition, generation) in partitions.into_iter().zip(1..) {
                let identity = Identity {
                    partition,
                    stream: Stream::New,
                    sequence: Sequence(generation),
                    generation: Generation(generation),
                    previous_end: 0,
                    opened_at: 0,
                    layout: Layout::new(false, BLOCK_BYTES),
                };
                let role = Role::Batch { bytes: HEADER_BYTES as u32, origin: Origin::Log };
                let mut bytes = [0; HEADER_BYTES];
                let header = BlockHeader { identity, flushed: Position::default(), role };
                header.encode(salt, address, &mut bytes);
                let batch = Item::Batch { address, from: 0, bytes: &bytes };
                recorded.add(&mut partition.into(), batch);
            }
            let found = recorded.batch_headers(salt)[&address].identity;
            assert_eq!((found.partition, found.generation), (partitions[1], Generation(2)));
        }
    }
}
