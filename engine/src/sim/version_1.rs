//! Replaces a stopped store with one in format 1, which the next start must take to format 2.

use fastrand::Rng;

use super::model::{Content, Version};
use super::process::Process;
use super::tenants::DELAYING;
use super::world::World;
use crate::base::clock::Expiry;
use crate::base::hash::KeyHash;
use crate::base::ids::TenantId;
use crate::format::block::{BlockHeader, HEADER_BYTES, Identity, Layout, Origin, Role};
use crate::format::manifest::{CHUNK_BYTES, Chunks};
use crate::format::record::{INLINE_BYTES_MAX, Kind};
use crate::format::summary::{Codec, Entry};
use crate::format::superblock::{Root, SUPERBLOCK_BYTES, State, Superblock};
use crate::format::version_1::{self, Bounds};
use crate::format::{BLOCK_BYTES, Generation, Position, SegmentId, Sequence, Stream};
use crate::log::Record;

const LAYOUT: Layout = Layout { is_version_1: true, has_serials: false, unit_shift: 0 };
/// What format 1's reclaim kept free in a full store, and what the longest change can take.
const FREE_SEGMENTS_MIN: usize = 3;
const CHANGE_SEGMENTS_MAX: usize = 2;

impl World {
    /// Stops the store, and gives each key a new history in format 1.
    pub fn go_back_to_format_1(&mut self, mut process: Process) {
        let store = std::sync::Arc::clone(process.worker().store().state());
        let keys = 0..self.oracle.model.len();
        let hash_of = |key| store.hasher().hash(self.oracle.id_of(key), &self.oracle.name_of(key));
        let hashes: Vec<_> = keys.clone().map(hash_of).collect();
        process.stop(&mut self.oracle, usize::MAX);
        drop(process);
        self.halt(true);

        let machine = self.oracle.machine.clone();
        let take = |disk: &mut super::disk::Disk| std::mem::take(&mut disk.bytes);
        let disks: Vec<_> = machine.state().disks.iter_mut().map(take).collect();
        let mut images: Vec<_> =
            disks.into_iter().map(|bytes| Image::new(bytes, &mut self.random)).collect();
        let mut next_id = images.iter().map(|image| image.superblock.id_ceiling).max().unwrap();
        self.oracle.model.clear(keys.clone(), 0);
        for _ in 0..self.random.usize(..4 * keys.len()) {
            if images.iter().any(|one| one.free.len() < FREE_SEGMENTS_MIN + CHANGE_SEGMENTS_MAX) {
                break;
            }
            let key = self.random.usize(keys.clone());
            let (tenant, name) = (self.oracle.id_of(key), self.oracle.name_of(key));
            let (hash, image) = (hashes[key], &mut images[self.oracle.disk_of[key]]);
            match self.random.u8(..100) {
                0 if self.oracle.scenario.tenants && image.free.len() > 16 => {
                    images
                        .iter_mut()
                        .for_each(|image| image.clear(tenant, Expiry::PAST, &mut next_id));
                    self.oracle.model.clear(self.oracle.neighbours(key), 0);
                }
                0..10 => {
                    let mut record = Record::new(hash, Kind::Version1Tombstone, &name, &[], None);
                    record.header.tenant = tenant;
                    image.append(image.partition_of(hash), &record, &mut next_id);
                    self.oracle.note_change(key, None);
                }
                roll => {
                    let seconds = self.oracle.model.seconds + self.random.u32(..6);
                    let expiry = if roll < 20 { Expiry(seconds) } else { Expiry::NEVER };
                    let (flags, content) = (self.random.u32(..), self.random_content());
                    let version =
                        Version { cas: take_ids(&mut next_id, 1), flags, expiry, content };
                    image.store((hash, tenant, &name), &version, &mut next_id);
                    self.oracle.note_change(key, Some(version));
                }
            }
        }
        let has_room = images.iter().all(|image| image.free.len() > 16);
        if self.oracle.scenario.tenants && has_room && self.random.bool() {
            let at = Expiry(self.oracle.model.seconds + self.random.u32(2..30));
            let tenant = self.oracle.id_of(DELAYING);
            images.iter_mut().for_each(|image| image.clear(tenant, at, &mut next_id));
            (self.oracle.model.clear_at, self.has_delayed) = (at, true);
        }
        self.oracle.model.make_all_durable(keys, u64::MAX);
        let crashed = self.random.bool();
        for (disk, image) in machine.state().disks.iter_mut().zip(images) {
            disk.bytes = image.finish(next_id, crashed, &mut self.random);
        }
        self.forfeit.fill(false);
        (self.counts.migrations, self.is_migrating) = (self.counts.migrations + 1, true);
    }
}

fn take_ids(next_id: &mut u64, count: u64) -> u64 {
    std::mem::replace(next_id, *next_id + count)
}

/// One drive that is being written.
struct Image {
    bytes: Vec<u8>,
    superblock: Superblock,
    free: Vec<SegmentId>,
    logs: Vec<Log>,
}

#[derive(Default)]
struct Log {
    tail: Sequence,
    head: Position,
    /// Where each batch ends.
    ends: Vec<Position>,
    open: Option<(Codec, Vec<Entry>)>,
}

impl Image {
    /// Keeps the first segment of a drive, which has its superblock and its list of tenants.
    fn new(mut bytes: Vec<u8>, random: &mut Rng) -> Self {
        let superblock = Superblock::decode(&bytes).expect("the store was stopped");
        let geometry = superblock.geometry;
        bytes[geometry.segment_bytes as usize..].fill(0);
        let mut free: Vec<_> = geometry.log_segments().collect();
        random.shuffle(&mut free);
        let log = |_| {
            let head = Position { sequence: Sequence(random.u64(..50)), offset: 0 };
            Log { tail: head.sequence.next(), head, ends: vec![head], open: None }
        };
        Self { bytes, superblock, free, logs: (0..geometry.partitions).map(log).collect() }
    }

    fn partition_of(&self, hash: KeyHash) -> usize {
        hash.partition(self.logs.len())
    }

    fn store(
        &mut self,
        (hash, tenant, name): (KeyHash, TenantId, &[u8]),
        Version { cas, flags, expiry, content }: &Version,
        next_id: &mut u64,
    ) {
        let (value, partition) = (Content::bytes(content), self.partition_of(hash));
        let chunks = (value.len() > INLINE_BYTES_MAX).then(|| {
            let first_id = take_ids(next_id, Chunks::count_for(value.len() as u64));
            for (piece, id) in value.chunks(CHUNK_BYTES).zip(first_id..) {
                let key = hash.to_bytes();
                let mut chunk = Record::new(hash, Kind::Chunk, &key, piece, None);
                (chunk.header.tenant, chunk.header.cas) = (tenant, id);
                self.append(partition, &chunk, next_id);
            }
            Chunks::new(first_id, value.len() as u64)
        });
        let mut record = match &chunks {
            Some(all) => {
                Record { chunks, ..Record::new(hash, Kind::Large, name, all.encoded(), None) }
            }
            None => Record::new(hash, Kind::Value, name, value, None),
        };
        let header = &mut record.header;
        (header.tenant, header.cas, header.flags, header.expiry) = (tenant, *cas, *flags, *expiry);
        self.append(partition, &record, next_id);
    }

    /// Appends to each log the watermark that ends all of a tenant's records at `at`.
    fn clear(&mut self, tenant: TenantId, at: Expiry, next_id: &mut u64) {
        for partition in 0..self.logs.len() {
            let hash = KeyHash { place: self.logs[partition].head.pack(), tag: 1 };
            let key = hash.to_bytes();
            let mut record = Record::new(hash, Kind::Version1Tombstone, &key, &[], None);
            (record.header.tenant, record.header.expiry) = (tenant, at);
            self.append(partition, &record, next_id);
        }
    }

    /// Writes a batch of one record.
    fn append(&mut self, partition: usize, record: &Record<'_>, next_id: &mut u64) {
        let Superblock { salt, geometry, written_at, .. } = self.superblock;
        let (log, bytes) = (&mut self.logs[partition], HEADER_BYTES + record.header.size_bytes());
        let end = log.head.offset as usize + LAYOUT.padded(bytes);
        let has_room = |(_, entries): &(Codec, Vec<Entry>)| {
            end + LAYOUT.summary_bytes(entries.len() + 1) <= geometry.segment_bytes as usize
        };
        if !log.open.as_ref().is_some_and(has_room) {
            log.seal(&mut self.bytes);
            let identity = Identity {
                partition: partition as u16,
                stream: Stream::New,
                sequence: log.head.sequence.next(),
                generation: Generation(take_ids(next_id, 1)),
                previous_end: log.head.offset,
                opened_at: (written_at.store_ms / 1000) as u32,
                layout: LAYOUT,
            };
            let start = geometry.start(self.free.pop().expect("some are kept free"));
            let codec = Codec { salt, identity, start, segment_bytes: geometry.segment_bytes };
            log.open = Some((codec, Vec::new()));
            log.head = Position { sequence: identity.sequence, offset: 0 };
        }
        let (codec, entries) = log.open.as_mut().expect("just opened");
        let address = codec.start.plus(log.head.offset as usize);
        let out = &mut self.bytes[address.0 as usize..][..bytes];
        let role = Role::Batch { bytes: bytes as u32, origin: Origin::Log };
        let header = BlockHeader { identity: codec.identity, flushed: Position::default(), role };
        header.encode(salt, address, out);
        let offset = log.head.offset + HEADER_BYTES as u32;
        let entry = Entry::new(record.hash, &record.header, record.chunks, offset);
        let binding = codec.binding_of(&entry);
        record.header.encode(record.key, record.value, binding, &mut out[HEADER_BYTES..]);
        entries.push(entry);
        log.head.offset += LAYOUT.padded(bytes) as u32;
        log.ends.push(log.head);
    }

    /// Writes the superblock. After a crash that is behind the logs, whose last segments are open.
    fn finish(mut self, next_id: u64, crashed: bool, random: &mut Rng) -> Vec<u8> {
        let bounds = |log: &mut Log| match crashed {
            true => {
                let flushed = log.ends[random.usize(..log.ends.len())];
                Bounds { tail: log.tail, flushed, resumed: log.ends[0] }
            }
            false => {
                log.seal(&mut self.bytes);
                Bounds { tail: log.tail, flushed: log.head, resumed: log.head }
            }
        };
        let logs = self.logs.iter_mut().map(bounds).collect();
        let superblock = &mut self.superblock;
        let resumed_generation = Generation(if crashed { superblock.id_ceiling } else { next_id });
        superblock.root = Root::Version1(version_1::Root { resumed_generation, logs });
        superblock.state = if crashed { State::Running } else { State::Stopped };
        superblock.id_ceiling = next_id;
        self.bytes.chunks_mut(SUPERBLOCK_BYTES).take(2).for_each(|copy| superblock.encode(copy));
        self.bytes
    }
}

impl Log {
    /// A batch for each record leaves a segment too few of them to need more than a seal.
    fn seal(&mut self, bytes: &mut [u8]) {
        let Some((codec, entries)) = self.open.take() else { return };
        let out = &mut bytes[codec.seal_address().0 as usize..][..BLOCK_BYTES];
        codec.encode_seal(&entries, entries.len(), self.head.offset, Position::default(), out);
    }
}
