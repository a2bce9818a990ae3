//! A segment's summary: one entry for each record, so that recovery and reclaim need not read
//! values. Full blocks grow back from the seal, which is the segment's last block.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::block::{BlockHeader, HEADER_BYTES, Identity, Layout, Role};
use super::checksum::{Binding, crc};
use super::manifest::Chunks;
use super::note::{NOTE_BYTES, Note};
use super::record::{ALIGN_BYTES, INLINE_BYTES_MAX, Kind, PREFIX_BYTES_MAX, RecordHeader};
use super::{Address, BLOCK_BYTES, Generation, Position, RecordId, Salt};
use crate::base::clock::Expiry;
use crate::base::hash::KeyHash;
use crate::base::ids::TenantId;

/// The size of an entry that has no serial number.
pub(crate) const ENTRY_BYTES: usize = size_of::<Raw>() - size_of::<U64>();

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Raw {
    hash: [u8; KeyHash::BYTES],
    stamp: U32,
    /// From the low end: kind (2 bits), offset (19), size (27), tenant (16). A note has its
    /// target's address in place of the last two. All but the tenant are in units of 8 bytes.
    packed: U64,
    /// Stored only if the segment's layout says so.
    serial: U64,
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
    /// The expiry, or the low half of a chunk's id or of a note's generation.
    stamp: u32,
    /// An item's serial number, or the address that a note names.
    wide: u64,
}

impl Entry {
    /// `chunks` are those that a large value's manifest names.
    pub fn new(hash: KeyHash, header: &RecordHeader, chunks: Option<Chunks>, offset: u32) -> Self {
        let size_bytes =
            header.size_bytes() as u32 + chunks.map_or(0, |all| all.size_bytes() as u32);
        let stamp = if header.kind == Kind::Chunk { header.cas as u32 } else { header.expiry.0 };
        let (tenant, wide) = match header.kind {
            Kind::Note => (TenantId::NONE, Note::address_in(header).0),
            _ => (header.tenant, header.serial),
        };
        Self { hash, kind: header.kind, tenant, offset, size_bytes, stamp, wide }
    }

    /// The hash under which the index keeps the record.
    pub fn index_hash(&self) -> KeyHash {
        if self.kind == Kind::Chunk { self.hash.of_chunk(self.stamp.into()) } else { self.hash }
    }

    /// A chunk has no expiry of its own: it lives as long as its value's manifest.
    pub fn expiry(&self) -> Expiry {
        if matches!(self.kind, Kind::Chunk | Kind::Note) {
            Expiry::NEVER
        } else {
            Expiry(self.stamp)
        }
    }

    /// The serial number of a tenant's item in a segment of this generation, or else 0. Format 1
    /// stored none, so there the generation, which is an id of about the same time, stands in.
    pub fn serial(&self, generation: Generation) -> u64 {
        match self.wide {
            _ if !self.tenant.is_tenant() || !self.kind.is_item() => 0,
            0 => generation.0,
            serial => serial,
        }
    }

    pub(super) fn target(&self) -> Option<(Address, u32)> {
        (self.kind == Kind::Note).then_some((Address(self.wide), self.stamp))
    }

    /// Whether this chunk is one of `chunks`.
    pub fn is_among(&self, chunks: &Chunks) -> bool {
        chunks.includes(self.stamp)
    }

    /// How much to read to have the whole record.
    pub fn read_bytes(&self) -> usize {
        let most = PREFIX_BYTES_MAX + if self.kind == Kind::Large { 0 } else { INLINE_BYTES_MAX };
        (self.size_bytes as usize).clamp(ALIGN_BYTES, most)
    }

    fn encode(&self) -> Raw {
        let units = |bytes: u64| bytes / ALIGN_BYTES as u64;
        let (rest, serial) = match self.kind {
            Kind::Note => (units(self.wide), 0),
            _ => (units(self.size_bytes.into()) | u64::from(self.tenant.0) << 27, self.wide),
        };
        let packed = (self.kind as u64 % 4) | units(self.offset.into()) << 2 | rest << 21;
        let (stamp, serial) = (self.stamp.into(), serial.into());
        Raw { hash: self.hash.to_bytes(), stamp, packed: packed.into(), serial }
    }

    fn decode(bytes: &[u8], layout: Layout) -> Self {
        let mut raw = Raw::new_zeroed();
        raw.as_mut_bytes()[..ENTRY_BYTES].copy_from_slice(&bytes[..ENTRY_BYTES]);
        let serial = bytes[ENTRY_BYTES..].first_chunk().map_or(0, |bits| u64::from_le_bytes(*bits));
        let packed = raw.packed.get();
        let bytes = |shift: u32, bits: u32| (packed >> shift) % (1 << bits) * ALIGN_BYTES as u64;
        let kind = Kind::from_low_bits(packed, !layout.is_version_1);
        let (size_bytes, tenant, wide) = match kind {
            Kind::Note => (NOTE_BYTES as u32, TenantId::NONE, bytes(21, 43)),
            _ => (bytes(21, 27) as u32, TenantId((packed >> 48) as u16), serial),
        };
        let (hash, offset) = (KeyHash::from_bytes(raw.hash), bytes(2, 19) as u32);
        Self { hash, kind, tenant, offset, size_bytes, stamp: raw.stamp.get(), wide }
    }
}

impl Layout {
    fn entry_bytes(self) -> usize {
        if self.has_serials { size_of::<Raw>() } else { ENTRY_BYTES }
    }

    pub fn entries_per_block(self) -> usize {
        (BLOCK_BYTES - HEADER_BYTES) / self.entry_bytes()
    }

    /// The space that the summary of `count` records takes in a segment.
    pub fn summary_bytes(self, count: usize) -> usize {
        (self.full_blocks(count) + 1) * BLOCK_BYTES
    }

    /// How many blocks come before the seal in the summary of `count` records.
    pub fn full_blocks(self, count: usize) -> usize {
        count.saturating_sub(1) / self.entries_per_block()
    }

    fn encode_body(self, entries: &[Entry], block: &mut [u8]) -> u32 {
        let (body, entry_bytes) = (&mut block[HEADER_BYTES..], self.entry_bytes());
        body[entries.len() * entry_bytes..].fill(0);
        for (entry, out) in entries.iter().zip(body.chunks_exact_mut(entry_bytes)) {
            out.copy_from_slice(&entry.encode().as_bytes()[..entry_bytes]);
        }
        crc(body)
    }

    fn decode_body(
        self,
        block: &[u8],
        body_crc: u32,
        count: usize,
        end: u32,
        out: &mut Vec<Entry>,
    ) -> Option<()> {
        let body = &block[HEADER_BYTES..];
        let raw = body.get(..count * self.entry_bytes())?.chunks_exact(self.entry_bytes());
        let before = out.len();
        out.extend(raw.map(|bytes| Entry::decode(bytes, self)));
        // The read size of a large value's manifest is only an upper bound, so an entry may reach
        // past `end` by at most that bound.
        let inside = |entry: &Entry| {
            entry.offset as usize + entry.read_bytes() <= end as usize + PREFIX_BYTES_MAX
        };
        let sound = crc(body) == body_crc && out[before..].iter().all(inside);
        if !sound {
            out.truncate(before);
        }
        sound.then_some(())
    }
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
        let layout = self.identity.layout;
        assert_eq!(entries.len(), out.len() / BLOCK_BYTES * layout.entries_per_block());
        let blocks = entries.chunks(layout.entries_per_block()).zip(out.rchunks_mut(BLOCK_BYTES));
        for (number, (entries, block)) in (first..).zip(blocks) {
            let role = Role::Summary { body_crc: layout.encode_body(entries, block) };
            let header = BlockHeader { identity: self.identity, flushed, role };
            header.encode(self.salt, self.block_address(number), block);
        }
        self.block_address(first + out.len() / BLOCK_BYTES - 1)
    }

    pub fn address_of(&self, entry: &Entry) -> Address {
        self.start.plus(entry.offset as usize)
    }

    pub fn record_id(&self, entry: &Entry) -> RecordId {
        RecordId { address: self.address_of(entry), generation: self.identity.generation }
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
        let layout = self.identity.layout;
        assert_eq!(layout.full_blocks(count) * layout.entries_per_block() + last.len(), count);
        let body_crc = layout.encode_body(last, out);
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
        let layout = self.identity.layout;
        layout.decode_body(block, body_crc, layout.entries_per_block(), end, out)
    }

    /// Adds the seal's own entries to `out`, if it is sound and says that the data ends at `end`.
    /// Returns the number of full blocks.
    pub fn decode_seal(&self, block: &[u8], end: u32, out: &mut Vec<Entry>) -> Option<usize> {
        let Role::Seal { data_end, count, body_crc } = self.role(block, self.seal_address())?
        else {
            return None;
        };
        let (count, layout) = (count as usize, self.identity.layout);
        if data_end != end
            || end as usize + layout.summary_bytes(count) > self.segment_bytes as usize
        {
            return None;
        }
        let blocks = layout.full_blocks(count);
        layout.decode_body(
            block,
            body_crc,
            count - blocks * layout.entries_per_block(),
            end,
            out,
        )?;
        Some(blocks)
    }

    /// What the block at `address` is, if it belongs to this use of the segment.
    pub fn role(&self, block: &[u8], address: Address) -> Option<Role> {
        let header = BlockHeader::decode(block, self.salt, address)?;
        (header.identity == self.identity).then_some(header.role)
    }
}
