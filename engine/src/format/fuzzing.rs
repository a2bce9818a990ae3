//! What the fuzzer checks of the format's decoders.
//!
//! No fuzzer guesses a checksum. So each check writes the fuzzer's bytes over a structure and signs
//! the result, as a faulty or hostile writer might have, and the decoder's other guards are reached.

use zerocopy::IntoBytes;

use super::block::{self, BlockHeader, Identity, Role};
use super::checksum::crc;
use super::membership::{Membership, SHARES, Share};
use super::record::{
    self, CHUNK_BYTES, Chunks, INLINE_BYTES_MAX, Kind, PREFIX_BYTES_MAX, RecordHeader,
};
use super::summary::{self, Codec, ENTRIES_PER_BLOCK, Entry};
use super::superblock::{CHECKED_FROM, Found, MAGIC, SUPERBLOCK_BYTES, Superblock};
use super::{Address, BLOCK_BYTES, Generation, Geometry, Position, Salt, Sequence};
use super::{catalog, compression};
use crate::base::clock::Now;
use crate::base::hash::KeyHash;

const SALT: Salt = Salt(0x5a17);
const GENERATION: Generation = Generation(7);
const SEGMENT_BYTES: u32 = 4 << 20;
const ADDRESS: Address = Address(SEGMENT_BYTES as u64);

/// Panics if a decoder misbehaves on what `input` describes.
pub fn check(input: &[u8]) {
    let Some((&[choice, low, high], bytes)) = input.split_first_chunk() else { return };
    let place = usize::from(u16::from_le_bytes([low, high]));
    match choice % 6 {
        0 => superblocks(bytes, place),
        1 => block_header(bytes, place),
        2 => record(bytes, place),
        3 => chunks(bytes),
        4 => tenants(bytes),
        _ => summary(bytes, place),
    }
}

fn superblocks(bytes: &[u8], place: usize) {
    let mut both = vec![0; 2 * SUPERBLOCK_BYTES];
    both.chunks_mut(SUPERBLOCK_BYTES).for_each(|copy| sound_superblock().encode(copy));
    let (edited, start) = (place / SUPERBLOCK_BYTES % 2, place % SUPERBLOCK_BYTES);
    let copy = edited * SUPERBLOCK_BYTES..(edited + 1) * SUPERBLOCK_BYTES;
    let before = both[copy.clone()].to_vec();
    overwrite(&mut both[copy.clone()][start..], bytes);

    // A checksum catches every change this short, and the other copy is then used.
    if bytes.len() <= 4 && start >= CHECKED_FROM && both[copy.clone()] != before {
        let other =
            Found::Superblock { superblock: Box::new(sound_superblock()), copy: 1 - edited };
        assert_eq!(Superblock::find(&both), other);
    }

    let copy = &mut both[copy];
    let checksum = crc(&copy[CHECKED_FROM..]);
    copy[MAGIC.len()..CHECKED_FROM].copy_from_slice(&checksum.to_le_bytes());
    let superblock = match Superblock::find(&both) {
        Found::Superblock { superblock, .. } => superblock,
        Found::Newer { .. } => return,
        lost => panic!("{lost:?}, although one copy is sound"),
    };
    // The engine uses these as indices without checking them again.
    assert!(superblock.geometry.is_valid());
    assert_eq!(superblock.logs.len(), superblock.geometry.partitions as usize);
    let Membership { members, shares, .. } = &superblock.membership;
    assert_eq!(shares.len(), SHARES);
    assert!(shares.iter().all(|share| usize::from(share.home.max(share.holder)) < members.len()));

    both.chunks_mut(SUPERBLOCK_BYTES).for_each(|copy| superblock.encode(copy));
    assert_eq!(Superblock::find(&both), Found::Superblock { superblock, copy: 0 });
}

fn sound_superblock() -> Superblock {
    let shares = vec![Share { home: 0, holder: 0, since: GENERATION }; SHARES];
    let members = vec![SALT];
    let membership = Membership { era: 1, epoch: 1, promised: 1, members, voters: 1, shares };
    let geometry = Geometry::for_size(1 << 30).expect("a usual size");
    Superblock::new(SALT, [1; 16], geometry, membership, Now::default())
}

fn block_header(bytes: &[u8], place: usize) {
    // The raw input, of any length, must not cause a panic.
    BlockHeader::decode(bytes, SALT, ADDRESS);

    let mut block = [0; block::HEADER_BYTES];
    overwrite(&mut block, bytes);
    let generation = u64::from_le_bytes(*block[16..].first_chunk().expect("inside the header"));
    SALT.at(Generation(generation), ADDRESS).sign(&mut block);
    let Some(header) = BlockHeader::decode(&block, SALT, ADDRESS) else { return };

    header.encode(SALT, ADDRESS, &mut block);
    assert_eq!(BlockHeader::decode(&block, SALT, ADDRESS), Some(header));
    assert_eq!(BlockHeader::decode(&block[..place % block.len()], SALT, ADDRESS), None);
    // No bit of the generation is flipped: that would also change the binding, which cancels the
    // flip one time in 2^32.
    flip(&mut block[24..], place);
    assert_eq!(BlockHeader::decode(&block, SALT, ADDRESS), None);
}

fn record(bytes: &[u8], place: usize) {
    let binding = SALT.at(GENERATION, ADDRESS);
    RecordHeader::decode(bytes, binding);

    let mut record = bytes.to_vec();
    record.resize(bytes.len().max(record::HEADER_BYTES), 0);
    let shape = u32::from_le_bytes(*record[24..].first_chunk().expect("inside the header"));
    let value_start = record::HEADER_BYTES + usize::from((shape >> 17) as u8);
    let value_end = value_start + shape as usize % (1 << 17);
    record.resize(value_end, 0);
    let value_crc = crc(&record[value_start..]);
    record[4..8].copy_from_slice(&value_crc.to_le_bytes());
    binding.sign(&mut record[..value_start]);
    let Some(header) = RecordHeader::decode(&record, binding) else { return };

    // A read that ends early gives the same header or none, and no value.
    let cut = &record[..place % record.len()];
    assert_eq!(RecordHeader::decode(cut, binding), (cut.len() >= value_start).then_some(header));
    assert_eq!(header.checked_value(cut), None);

    let (key, value) = (header.key(&record), header.checked_value(&record).expect("it was signed"));
    let mut again = vec![0xff; header.size_bytes()];
    header.encode(key, value, binding, &mut again);
    assert_eq!(RecordHeader::decode(&again, binding), Some(header));
    assert_eq!((header.key(&again), header.checked_value(&again)), (key, Some(value)));

    if let Some(bytes) = compression::original_bytes(value).filter(|_| header.compressed) {
        compression::decompress(value, &mut vec![0; bytes]);
    }

    // A read of the size in the summary entry must cover the whole record.
    let chunks = Chunks::decode(value).filter(|_| header.kind == Kind::Large);
    if header.kind != Kind::Large || chunks.is_some() {
        let entry = Entry::new(KeyHash { place: 0, tag: 0 }, &header, chunks, 0);
        assert!(entry.read_bytes() >= header.size_bytes());
    }

    flip(&mut again[..value_end], place);
    let damaged = RecordHeader::decode(&again, binding);
    // Only a flip in the key's length changes what the checksum covers.
    if damaged.is_none_or(|damaged| damaged.key_bytes == header.key_bytes) {
        assert_eq!(damaged.and_then(|damaged| damaged.checked_value(&again)), None);
    }
}

fn chunks(bytes: &[u8]) {
    let Some(chunks) = Chunks::decode(bytes) else { return };
    assert_eq!(chunks.as_bytes(), bytes);
    let sizes = || chunks.ids().map(|id| chunks.bytes_in(id));
    assert!(sizes().all(|size| (1..=CHUNK_BYTES).contains(&size)));
    assert_eq!(sizes().sum::<usize>() as u64, chunks.value_bytes());
    assert!(chunks.size_bytes() <= chunks.ids().count() as u64 * INLINE_BYTES_MAX as u64);
}

fn tenants(body: &[u8]) {
    let mut bytes = catalog::encode(1, &catalog::Entries::new(), SALT, ADDRESS);
    bytes.extend_from_slice(body);
    let stated = bytes.len() as u32;
    bytes[4..8].copy_from_slice(&stated.to_le_bytes());
    SALT.at(Generation(0), ADDRESS).sign(&mut bytes);
    let Some((version, entries)) = catalog::decode(&bytes, SALT, ADDRESS) else { return };
    assert!(catalog::size_bytes(&entries) <= bytes.len());
    let again = catalog::encode(version, &entries, SALT, ADDRESS);
    assert_eq!(catalog::decode(&again, SALT, ADDRESS), Some((version, entries)));
}

fn summary(bytes: &[u8], place: usize) {
    let Some((end, bytes)) = bytes.split_first_chunk() else { return };
    let Some((count, body)) = bytes.split_first_chunk() else { return };
    let (end, count) = (u32::from_le_bytes(*end), u32::from_le_bytes(*count));
    let (sequence, flushed) = (Sequence(1), Position::default());
    let identity =
        Identity { partition: 0, sequence, generation: GENERATION, previous_end: 0, opened_at: 0 };
    let codec = Codec { salt: SALT, identity, start: ADDRESS, segment_bytes: SEGMENT_BYTES };

    let mut block = [0; BLOCK_BYTES];
    overwrite(&mut block[block::HEADER_BYTES..], body);
    let body_crc = crc(&block[block::HEADER_BYTES..]);
    let signed = |role, address| {
        let mut block = block;
        BlockHeader { identity, flushed, role }.encode(SALT, address, &mut block);
        block
    };

    let mut full = signed(Role::Summary { body_crc }, codec.block_address(0));
    let read_full = |block: &[u8]| entries(end, |out| codec.decode_block(0, block, end, out));
    if let Some(((), found)) = read_full(&full) {
        assert_eq!(found.len(), ENTRIES_PER_BLOCK);
        codec.encode_blocks(0, &found, flushed, &mut full);
        assert_eq!(read_full(&full), Some(((), found)));
        flip(&mut full[block::HEADER_BYTES..], place);
        assert_eq!(read_full(&full), None);
    }

    let mut seal = signed(Role::Seal { data_end: end, count, body_crc }, codec.seal_address());
    let read_seal = |block: &[u8]| entries(end, |out| codec.decode_seal(block, end, out));
    assert_eq!((read_full(&seal), read_seal(&full)), (None, None));
    if let Some((blocks, found)) = read_seal(&seal) {
        assert_eq!(blocks * ENTRIES_PER_BLOCK + found.len(), count as usize);
        assert!(end as usize + summary::size_bytes(count as usize) <= SEGMENT_BYTES as usize);
        codec.encode_seal(&found, count as usize, end, flushed, &mut seal);
        assert_eq!(read_seal(&seal), Some((blocks, found)));
        flip(&mut seal[block::HEADER_BYTES..], place);
        assert_eq!(read_seal(&seal), None);
    }
}

/// Runs a summary's decoder, which must add only entries that are safe to read, or none at all.
fn entries<T>(
    end: u32,
    decode: impl FnOnce(&mut Vec<Entry>) -> Option<T>,
) -> Option<(T, Vec<Entry>)> {
    let mut found = Vec::new();
    let result = decode(&mut found);
    assert!(result.is_some() || found.is_empty());
    for entry in &found {
        assert!(entry.read_bytes() <= PREFIX_BYTES_MAX + INLINE_BYTES_MAX);
        assert!(entry.offset as usize + entry.read_bytes() <= end as usize + PREFIX_BYTES_MAX);
    }
    Some((result?, found))
}

fn overwrite(target: &mut [u8], bytes: &[u8]) {
    let len = target.len().min(bytes.len());
    target[..len].copy_from_slice(&bytes[..len]);
}

fn flip(bytes: &mut [u8], bit: usize) {
    bytes[bit / 8 % bytes.len()] ^= 1 << (bit % 8);
}
