//! Checks of records, and of the two kinds that have more structure: notes and manifests.

use super::segment::codec;
use super::{ADDRESS, GENERATION, SALT, SEGMENT_BYTES, flip, overwrite};
use crate::base::hash::KeyHash;
use crate::format::block::Layout;
use crate::format::checksum::crc;
use crate::format::manifest::{CHUNK_BYTES, Chunks};
use crate::format::note::{NOTE_BYTES, Note, Target};
use crate::format::record::{
    self, ALIGN_BYTES, INLINE_BYTES_MAX, Kind, RecordHeader, VALUE_BYTES_MAX,
};
use crate::format::summary::Entry;
use crate::format::{
    Address, BLOCK_BYTES, Generation, Geometry, Position, RecordId, Sequence, Stream, compression,
};

pub(super) fn record(bytes: &[u8], place: usize) {
    let binding = SALT.at(GENERATION, ADDRESS);
    RecordHeader::decode(bytes, binding);

    let mut record = bytes.to_vec();
    record.resize(bytes.len().max(record::HEADER_BYTES), 0);
    let shape = u32::from_le_bytes(*record[24..].first_chunk().expect("inside the header"));
    let serial_bytes = if RecordHeader::has_serial(shape) { size_of::<u64>() } else { 0 };
    let value_start = record::HEADER_BYTES + serial_bytes + usize::from((shape >> 17) as u8);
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
    // Only a flip that moves the key's end changes what the checksum covers.
    if damaged.is_none_or(|damaged| damaged.key_range() == header.key_range()) {
        assert_eq!(damaged.and_then(|damaged| damaged.checked_value(&again)), None);
    }
}

/// A note must mean the same whether recovery reads its record or its summary entry.
pub(super) fn note(bytes: &[u8]) {
    let mut fields = [0; 1 + KeyHash::BYTES + 2 * size_of::<u64>()];
    overwrite(&mut fields, bytes);
    let word = |at: usize| u64::from_le_bytes(*fields[at..].first_chunk().expect("it is within"));
    let hash = KeyHash::from_bytes(*fields.last_chunk().expect("it is within"));
    let (choice, generation) = (fields[0], Generation(word(1)));
    let address = (word(9) % Geometry::SIZE_BYTES_MAX).max(ADDRESS.0);
    let start = address - address % u64::from(SEGMENT_BYTES);
    let target = |address| Target::from(RecordId { address: Address(address), generation });
    // A segment starts with a batch's header, and never with a record.
    let record = target((address - address % ALIGN_BYTES as u64).max(start + ALIGN_BYTES as u64));
    let (stream, note) = match choice % 5 {
        0 => (Stream::New, Note::Tombstone { hash, target: record }),
        1 => (Stream::Main, Note::Tombstone { hash, target: record }),
        2 => (Stream::New, Note::Tombstone { hash, target: Target::NONE }),
        3 => (Stream::New, Note::Overdue(target(start))),
        _ => (Stream::Main, Note::Mark(Sequence(generation.0))),
    };
    let codec = codec(stream, Layout::new(choice >= 128, BLOCK_BYTES));

    let ((hash, header), binding) = (note.encode(), SALT.at(GENERATION, ADDRESS));
    let mut stored = [0xff; NOTE_BYTES];
    assert_eq!(header.size_bytes(), NOTE_BYTES);
    header.encode(&[], &[], binding, &mut stored);
    assert_eq!(RecordHeader::decode(&stored, binding), Some(header));
    assert_eq!(Note::hash_in(&header), hash);
    let entry = Entry::new(hash, &header, None, 0);
    assert_eq!(Note::of(&entry, &codec), Some(note));

    let (mut seal, mut found, end) = ([0; BLOCK_BYTES], Vec::new(), BLOCK_BYTES as u32);
    codec.encode_seal(&[entry], 1, end, Position::default(), &mut seal);
    assert_eq!(codec.decode_seal(&seal, end, &mut found), Some(0));
    assert_eq!(found, [entry]);
}

pub(super) fn manifest(bytes: &[u8], place: usize) {
    let Some(mut chunks) = Chunks::decode(bytes) else { return };
    assert_eq!(chunks.encoded(), bytes);
    check_chunks(&chunks);

    // Enough appends to use up the runs that a manifest has room for.
    for first_id in (1..=5).map(|append| append << 40) {
        let value_bytes = (chunks.value_bytes() + 3 * place as u64).min(VALUE_BYTES_MAX);
        let (kept, longer) = (chunks.reusable(), chunks.extended(first_id, value_bytes));
        assert!(kept * CHUNK_BYTES as u64 <= chunks.value_bytes());
        let fresh = first_id..first_id + longer.count() - kept;
        assert!(longer.ids().eq(chunks.ids().take(kept as usize).chain(fresh)));
        assert_eq!(Chunks::decode(longer.encoded()), Some(longer));
        chunks = longer;
    }
    check_chunks(&chunks);
}

fn check_chunks(chunks: &Chunks) {
    let numbers = || 0..chunks.count();
    assert!(numbers().map(|number| chunks.id(number)).eq(chunks.ids()));
    assert!(chunks.ids().all(|id| chunks.includes(id as u32)));
    let sizes = || numbers().map(|number| chunks.bytes_in(number));
    assert!(sizes().all(|size| (1..=CHUNK_BYTES).contains(&size)));
    assert_eq!(sizes().sum::<usize>() as u64, chunks.value_bytes());
    assert!(chunks.size_bytes() <= chunks.count() * INLINE_BYTES_MAX as u64);
}
