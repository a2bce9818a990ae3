//! Checks of a segment's block headers and its summary.

use super::{ADDRESS, GENERATION, SALT, SEGMENT_BYTES, flip, overwrite};
use crate::format::block::{self, BlockHeader, Identity, Layout, Role};
use crate::format::checksum::crc;
use crate::format::record::{INLINE_BYTES_MAX, PREFIX_BYTES_MAX};
use crate::format::summary::{Codec, Entry};
use crate::format::{BLOCK_BYTES, Generation, Position, Sequence, Stream};

pub(super) fn codec(stream: Stream, layout: Layout) -> Codec {
    let identity = Identity {
        partition: 0,
        stream,
        sequence: Sequence(1),
        generation: GENERATION,
        previous_end: 0,
        opened_at: 0,
        layout,
    };
    Codec { salt: SALT, identity, start: ADDRESS, segment_bytes: SEGMENT_BYTES }
}

pub(super) fn block_header(bytes: &[u8], place: usize) {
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

pub(super) fn summary(bytes: &[u8], place: usize) {
    let Some((end, bytes)) = bytes.split_first_chunk() else { return };
    let Some((count, body)) = bytes.split_first_chunk() else { return };
    let (end, count) = (u32::from_le_bytes(*end), u32::from_le_bytes(*count));
    let layout =
        Layout { is_version_1: place & 1 == 1, has_serials: place & 2 == 2, unit_shift: 0 };
    let (codec, flushed) = (codec(Stream::New, layout), Position::default());
    let identity = codec.identity;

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
        assert_eq!(found.len(), layout.entries_per_block());
        codec.encode_blocks(0, &found, flushed, &mut full);
        assert_eq!(read_full(&full), Some(((), found)));
        flip(&mut full[block::HEADER_BYTES..], place);
        assert_eq!(read_full(&full), None);
    }

    let mut seal = signed(Role::Seal { data_end: end, count, body_crc }, codec.seal_address());
    let read_seal = |block: &[u8]| entries(end, |out| codec.decode_seal(block, end, out));
    assert_eq!((read_full(&seal), read_seal(&full)), (None, None));
    if let Some((blocks, found)) = read_seal(&seal) {
        assert_eq!(blocks * layout.entries_per_block() + found.len(), count as usize);
        assert!(end as usize + layout.summary_bytes(count as usize) <= SEGMENT_BYTES as usize);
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
