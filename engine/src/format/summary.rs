//! A segment's summary: one entry for each record, so that recovery and reclaim need not read
//! values. Full blocks grow back from the seal, which is the segment's last block.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::block::{BlockHeader, HEADER_BYTES, Identity, Role};
use super::checksum::Binding;
use super::checksum::crc;
use super::record::{ALIGN_BYTES, Chunks, INLINE_BYTES_MAX, Kind, PREFIX_BYTES_MAX, RecordHeader};
use super::{Address, BLOCK_BYTES, Position, Salt};
use crate::base::clock::Expiry;
use crate::base::hash::KeyHash;
use crate::base::ids::TenantId;

pub(crate) const ENTRY_BYTES: usize = size_of::<Raw>();
pub(crate) const ENTRIES_PER_BLOCK: usize = (BLOCK_BYTES - HEADER_BYTES) / ENTRY_BYTES;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Raw {
    hash: [u8; KeyHash::BYTES],
    stamp: U32,
    /// From the low end: kind (2 bits), offset (19), size (27), tenant (16). Offset and size are
    /// in units of 8 bytes.
    packed: U64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    /// The hash of the item's key, even if the record is a chunk.
    pub hash: KeyHash,
    pub kind: Kind,
    pub tenant: TenantId,
    /// The record's offset in its segment.
    pub offset: u32,
    /// The record's size. A large value's manifest counts its chunks too.
    pub size_bytes: u32,
    /// The expiry, or the low half of a chunk's id.
    stamp: u32,
}

impl Entry {
    /// `chunks` are those that a large value's manifest names.
    pub fn new(hash: KeyHash, header: &RecordHeader, chunks: Option<Chunks>, offset: u32) -> Self {
        let size_bytes =
            header.size_bytes() as u32 + chunks.map_or(0, |all| all.size_bytes() as u32);
        let stamp = if header.kind == Kind::Chunk { header.cas as u32 } else { header.expiry.0 };
        Self { hash, kind: header.kind, tenant: header.tenant, offset, size_bytes, stamp }
    }

    /// The hash under which the index keeps the record.
    pub fn index_hash(&self) -> KeyHash {
        if self.kind == Kind::Chunk { self.hash.of_chunk(self.stamp.into()) } else { self.hash }
    }

    /// A chunk has no expiry of its own: it lives as long as its value's manifest.
    pub fn expiry(&self) -> Expiry {
        if self.kind == Kind::Chunk { Expiry::NEVER } else { Expiry(self.stamp) }
    }

    /// Whether this chunk is one of `chunks`.
    pub fn is_among(&self, chunks: &Chunks) -> bool {
        let ids = chunks.ids();
        u64::from(self.stamp.wrapping_sub(ids.start as u32)) < ids.end - ids.start
    }

    /// How much to read to have the whole record.
    pub fn read_bytes(&self) -> usize {
        let most = PREFIX_BYTES_MAX + if self.kind == Kind::Large { 0 } else { INLINE_BYTES_MAX };
        (self.size_bytes as usize).clamp(ALIGN_BYTES, most)
    }

    fn encode(&self) -> Raw {
        let units = |bytes: u32| u64::from(bytes) / ALIGN_BYTES as u64;
        let packed = self.kind as u64
            | units(self.offset) << 2
            | units(self.size_bytes) << 21
            | u64::from(self.tenant.0) << 48;
        Raw { hash: self.hash.to_bytes(), stamp: self.stamp.into(), packed: packed.into() }
    }

    fn decode(raw: &Raw) -> Self {
        let packed = raw.packed.get();
        let bytes =
            |shift: u32, bits: u32| ((packed >> shift) % (1 << bits)) as u32 * ALIGN_BYTES as u32;
        Self {
            hash: KeyHash::from_bytes(raw.hash),
            kind: Kind::from_low_bits(packed),
            tenant: TenantId((packed >> 48) as u16),
            offset: bytes(2, 19),
            size_bytes: bytes(21, 27),
            stamp: raw.stamp.get(),
        }
    }
}

/// The space that the summary of `count` records takes in a segment.
pub(crate) fn size_bytes(count: usize) -> usize {
    count.div_ceil(ENTRIES_PER_BLOCK).max(1) * BLOCK_BYTES
}

/// How many blocks come before the seal in the summary of `count` records.
pub(crate) fn full_blocks(count: usize) -> usize {
    count.saturating_sub(1) / ENTRIES_PER_BLOCK
}

/// Writes and reads the summary of one segment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Codec {
    pub salt: Salt,
    pub identity: Identity,
    pub start: Address,
    pub segment_bytes: u32,
}

impl Codec {
    pub fn seal_address(&self) -> Address {
        self.start.plus(self.segment_bytes as usize - BLOCK_BYTES)
    }

    /// The address of full block `number`. Blocks grow backwards, so a run starts at the address of
    /// its highest-numbered block.
    pub fn block_address(&self, number: usize) -> Address {
        self.start.plus(self.segment_bytes as usize - (number + 2) * BLOCK_BYTES)
    }

    /// Writes full blocks, from number `first` on, and returns where `out` belongs.
    pub fn encode_blocks(
        &self,
        first: usize,
        entries: &[Entry],
        flushed: Position,
        out: &mut [u8],
    ) -> Address {
        assert_eq!(entries.len(), out.len() / BLOCK_BYTES * ENTRIES_PER_BLOCK);
        let blocks = entries.chunks(ENTRIES_PER_BLOCK).zip(out.rchunks_mut(BLOCK_BYTES));
        for (number, (entries, block)) in (first..).zip(blocks) {
            let role = Role::Summary { body_crc: encode_body(entries, block) };
            let header = BlockHeader { identity: self.identity, flushed, role };
            header.encode(self.salt, self.block_address(number), block);
        }
        self.block_address(first + out.len() / BLOCK_BYTES - 1)
    }

    pub fn address_of(&self, entry: &Entry) -> Address {
        self.start.plus(entry.offset as usize)
    }

    /// What the checksums of the entry's record are bound to.
    pub fn binding_of(&self, entry: &Entry) -> Binding {
        self.salt.at(self.identity.generation, self.address_of(entry))
    }

    /// Writes the seal of a segment of `count` records, of which `last` are in no full block.
    pub fn encode_seal(
        &self,
        last: &[Entry],
        count: usize,
        end: u32,
        flushed: Position,
        out: &mut [u8],
    ) {
        assert_eq!(full_blocks(count) * ENTRIES_PER_BLOCK + last.len(), count);
        let body_crc = encode_body(last, out);
        let role = Role::Seal { data_end: end, count: count as u32, body_crc };
        BlockHeader { identity: self.identity, flushed, role }.encode(
            self.salt,
            self.seal_address(),
            out,
        );
    }

    /// Adds the entries of the full block `number` to `out`, if it is sound.
    pub fn decode_block(
        &self,
        number: usize,
        block: &[u8],
        end: u32,
        out: &mut Vec<Entry>,
    ) -> Option<()> {
        let Role::Summary { body_crc } = self.role(block, self.block_address(number))? else {
            return None;
        };
        decode_body(block, body_crc, ENTRIES_PER_BLOCK, end, out)
    }

    /// Adds the seal's own entries to `out`, if it is sound and says that the data ends at `end`.
    /// Returns the number of full blocks.
    pub fn decode_seal(&self, block: &[u8], end: u32, out: &mut Vec<Entry>) -> Option<usize> {
        let Role::Seal { data_end, count, body_crc } = self.role(block, self.seal_address())?
        else {
            return None;
        };
        let count = count as usize;
        if data_end != end || end as usize + size_bytes(count) > self.segment_bytes as usize {
            return None;
        }
        decode_body(block, body_crc, count - full_blocks(count) * ENTRIES_PER_BLOCK, end, out)?;
        Some(full_blocks(count))
    }

    /// What the block at `address` is, if it belongs to this use of the segment.
    pub fn role(&self, block: &[u8], address: Address) -> Option<Role> {
        let header = BlockHeader::decode(block, self.salt, address)?;
        (header.identity == self.identity).then_some(header.role)
    }
}

fn encode_body(entries: &[Entry], block: &mut [u8]) -> u32 {
    let body = &mut block[HEADER_BYTES..];
    body[entries.len() * ENTRY_BYTES..].fill(0);
    for (entry, out) in entries.iter().zip(body.chunks_exact_mut(ENTRY_BYTES)) {
        out.copy_from_slice(entry.encode().as_bytes());
    }
    crc(body)
}

fn decode_body(
    block: &[u8],
    body_crc: u32,
    count: usize,
    end: u32,
    out: &mut Vec<Entry>,
) -> Option<()> {
    let body = &block[HEADER_BYTES..];
    let (raw, _) = <[Raw]>::ref_from_prefix_with_elems(body, count).ok()?;
    let before = out.len();
    out.extend(raw.iter().map(Entry::decode));
    // The read size of a large value's manifest is only an upper bound, so an entry may reach past
    // `end` by at most that bound.
    let inside = |entry: &Entry| {
        entry.offset as usize + entry.read_bytes() <= end as usize + PREFIX_BYTES_MAX
    };
    let sound = crc(body) == body_crc && out[before..].iter().all(inside);
    if !sound {
        out.truncate(before);
    }
    sound.then_some(())
}
