//! The catalog: the list of a store's tenants. Each drive has two copies, in segment 0 after the
//! superblocks.

use std::collections::BTreeMap;
use std::sync::Arc;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::superblock::SUPERBLOCK_BYTES;
use super::{Address, BLOCK_BYTES, Generation, Geometry, Salt};
use crate::base::ids::TenantId;
use crate::base::limits::TENANTS_MAX;

const MAGIC: [u8; 8] = *b"tenants\0";
const BYTES_MAX: usize = 1 << 20;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    checksum: U32,
    /// The size of the header and the entries.
    bytes: U32,
    magic: [u8; 8],
    version: U64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RawEntry {
    id: U16,
    note_bytes: U16,
    quota_bytes: U64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub quota_bytes: u64,
    /// Opaque bytes from the caller, under 64 KiB.
    pub note: Arc<[u8]>,
}

pub(crate) type Entries = BTreeMap<TenantId, Entry>;

/// The room that each copy has.
pub(crate) fn capacity_bytes(geometry: &Geometry) -> usize {
    ((geometry.segment_bytes as usize - 2 * SUPERBLOCK_BYTES) / 2 / BLOCK_BYTES * BLOCK_BYTES)
        .min(BYTES_MAX)
}

pub(crate) fn address(geometry: &Geometry, copy: usize) -> Address {
    Address((2 * SUPERBLOCK_BYTES + copy * capacity_bytes(geometry)) as u64)
}

pub(crate) fn size_bytes(entries: &Entries) -> usize {
    let notes: usize = entries.values().map(|entry| entry.note.len()).sum();
    size_of::<Header>() + entries.len() * size_of::<RawEntry>() + notes
}

pub(crate) fn encode(version: u64, entries: &Entries, salt: Salt, address: Address) -> Vec<u8> {
    let bytes = (size_bytes(entries) as u32).into();
    let mut out = Header { checksum: 0.into(), bytes, magic: magic(salt), version: version.into() }
        .as_bytes()
        .to_vec();
    for (id, Entry { quota_bytes, note }) in entries {
        let (note_bytes, quota_bytes) = ((note.len() as u16).into(), (*quota_bytes).into());
        out.extend_from_slice(RawEntry { id: id.0.into(), note_bytes, quota_bytes }.as_bytes());
        out.extend_from_slice(note);
    }
    salt.at(Generation(0), address).sign(&mut out);
    out
}

/// The length that the catalog copy at the start of `bytes` states, if its magic matches. The magic
/// is mixed with the drive's salt, so that a catalog left by a former store does not match.
pub(crate) fn stated_bytes(bytes: &[u8], salt: Salt) -> Option<usize> {
    let (header, _) = Header::ref_from_prefix(bytes).ok()?;
    (header.magic == magic(salt)).then(|| (header.bytes.get() as usize).max(size_of::<Header>()))
}

/// The version and the entries of a sound copy.
pub(crate) fn decode(bytes: &[u8], salt: Salt, address: Address) -> Option<(u64, Entries)> {
    let bytes = bytes.get(..stated_bytes(bytes, salt)?)?;
    salt.at(Generation(0), address).verifies(bytes).then_some(())?;
    let (header, mut rest) = Header::ref_from_prefix(bytes).ok()?;
    let mut entries = Entries::new();
    while !rest.is_empty() {
        let (raw, after) = RawEntry::ref_from_prefix(rest).ok()?;
        let note;
        (note, rest) = after.split_at_checked(raw.note_bytes.get().into())?;
        let (id, quota_bytes) = (raw.id.get(), raw.quota_bytes.get());
        ((1..=TENANTS_MAX).contains(&id.into()) && quota_bytes < 1 << 52).then_some(())?;
        entries.insert(TenantId(id), Entry { quota_bytes, note: note.into() });
    }
    Some((header.version.get(), entries))
}

fn magic(salt: Salt) -> [u8; 8] {
    (u64::from_le_bytes(MAGIC) ^ salt.0).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_holds_only_whole_and_where_it_was_written() {
        let entry = |id: u16| {
            (TenantId(id), Entry { quota_bytes: 7 << id, note: vec![9; id.into()].into() })
        };
        let (entries, at) = (Entries::from([entry(1), entry(20)]), Address(8192));
        let bytes = encode(5, &entries, Salt(1), at);
        assert_eq!(decode(&bytes, Salt(1), at), Some((5, entries)));
        assert_eq!(decode(&bytes, Salt(1), Address(4096)), None);
        assert_eq!(stated_bytes(&bytes, Salt(2)), None);
        for bit in 0..bytes.len() * 8 {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(decode(&damaged, Salt(1), at), None);
            assert_eq!(decode(&bytes[..bit / 8], Salt(1), at), None);
        }
    }
}
