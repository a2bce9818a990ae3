//! The catalog: the list of a store's tenants. Each drive has two copies, in segment 0 after the
//! superblocks.

use std::collections::BTreeMap;
use std::sync::Arc;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::cipher::{Cipher, Nonces, PREFIX_BYTES};
use super::superblock::SUPERBLOCK_BYTES;
use super::{Address, BLOCK_BYTES, Generation, Geometry, Salt};
use crate::base::ids::TenantId;
use crate::base::key::EncryptionKey;
use crate::base::limits::TENANTS_MAX;

const MAGIC: [u8; 8] = *b"tenants\0";
const ENCRYPTED_MAGIC: [u8; 8] = *b"tenants\x01";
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
    /// The tenant's data key, in an encrypted store. It is kept nowhere else.
    pub key: Option<EncryptionKey>,
}

/// A copy whose checksum holds.
pub(crate) struct Stored<'a> {
    pub version: u64,
    pub is_encrypted: bool,
    body: &'a [u8],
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
    let has_keys = entries.values().any(|entry| entry.key.is_some());
    let [prefix_bytes, key_bytes] =
        [PREFIX_BYTES, EncryptionKey::BYTES].map(|bytes| bytes * usize::from(has_keys));
    let notes: usize = entries.values().map(|entry| entry.note.len()).sum();
    size_of::<Header>() + prefix_bytes + entries.len() * (size_of::<RawEntry>() + key_bytes) + notes
}

/// With a master key, every entry must have a data key.
pub(crate) fn encode(
    (version, entries): (u64, &Entries),
    master: Option<&Cipher>,
    salt: Salt,
    address: Address,
) -> Vec<u8> {
    let mut out = vec![0; size_of::<Header>() + master.map_or(0, |_| PREFIX_BYTES)];
    for (id, Entry { quota_bytes, note, key }) in entries {
        let (note_bytes, quota_bytes) = ((note.len() as u16).into(), (*quota_bytes).into());
        out.extend_from_slice(RawEntry { id: id.0.into(), note_bytes, quota_bytes }.as_bytes());
        out.extend_from_slice(note);
        out.extend(master.map(|_| key.as_ref().expect("it has one").0).into_iter().flatten());
    }
    let (bytes, magic) = ((out.len() as u32).into(), magic(salt, master.is_some()));
    let (header, body) = out.split_at_mut(size_of::<Header>());
    let fields = Header { checksum: 0.into(), bytes, magic, version: version.into() };
    header.copy_from_slice(fields.as_bytes());
    master.inspect(|master| master.encrypt(&mut Nonces::new(), &version.to_le_bytes(), body));
    salt.at(Generation(0), address).sign(&mut out);
    out
}

/// The length that the catalog copy at the start of `bytes` states, if its magic matches. The magic
/// is mixed with the drive's salt, so that a catalog left by a former store does not match.
pub(crate) fn stated_bytes(bytes: &[u8], salt: Salt) -> Option<usize> {
    let (header, _) = Header::ref_from_prefix(bytes).ok()?;
    let is_own =
        [false, true].map(|is_encrypted| magic(salt, is_encrypted)).contains(&header.magic);
    is_own.then(|| (header.bytes.get() as usize).max(size_of::<Header>()))
}

impl<'a> Stored<'a> {
    pub fn decode(bytes: &'a [u8], salt: Salt, address: Address) -> Option<Self> {
        let bytes = bytes.get(..stated_bytes(bytes, salt)?)?;
        salt.at(Generation(0), address).verifies(bytes).then_some(())?;
        let (header, body) = Header::ref_from_prefix(bytes).ok()?;
        let is_encrypted = header.magic == magic(salt, true);
        Some(Self { version: header.version.get(), is_encrypted, body })
    }

    /// The entries, if they are sound and `master` is what they were written with.
    pub fn entries(&self, master: Option<&Cipher>) -> Option<Entries> {
        (self.is_encrypted == master.is_some()).then_some(())?;
        let (mut body, mut entries) = (self.body.to_vec(), Entries::new());
        let mut rest: &[u8] = match master {
            Some(master) => master.decrypt(&self.version.to_le_bytes(), &mut body)?,
            None => &body,
        };
        while !rest.is_empty() {
            let raw;
            (raw, rest) = RawEntry::ref_from_prefix(rest).ok()?;
            let note = rest.split_off(..usize::from(raw.note_bytes.get()))?.into();
            let key = match master {
                Some(_) => {
                    Some(EncryptionKey(*rest.split_off(..EncryptionKey::BYTES)?.first_chunk()?))
                }
                None => None,
            };
            let (id, quota_bytes) = (raw.id.get(), raw.quota_bytes.get());
            ((1..=TENANTS_MAX).contains(&id.into()) && quota_bytes < 1 << 52).then_some(())?;
            entries.insert(TenantId(id), Entry { quota_bytes, note, key });
        }
        Some(entries)
    }
}

fn magic(salt: Salt, is_encrypted: bool) -> [u8; 8] {
    (u64::from_le_bytes(if is_encrypted { ENCRYPTED_MAGIC } else { MAGIC }) ^ salt.0).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_holds_only_whole_and_where_it_was_written() {
        let [cipher, other] = [1, 2].map(|byte| Cipher::new(&[byte; 32].into()));
        for master in [None, Some(&cipher)] {
            let entry = |id: u16| {
                let (note, key) =
                    (vec![9; id.into()].into(), master.map(|_| [id as u8; 32].into()));
                (TenantId(id), Entry { quota_bytes: 7 << id, note, key })
            };
            let (entries, at) = (Entries::from([entry(1), entry(20)]), Address(8192));
            let bytes = encode((5, &entries), master, Salt(1), at);
            let stored = Stored::decode(&bytes, Salt(1), at).unwrap();
            assert_eq!(bytes.len(), size_bytes(&entries));
            assert_eq!((stored.version, stored.entries(master)), (5, Some(entries)));
            assert_eq!(stored.entries(Some(&other)), None);
            assert!(Stored::decode(&bytes, Salt(1), Address(4096)).is_none());
            assert_eq!(stated_bytes(&bytes, Salt(2)), None);
            for bit in 0..bytes.len() * 8 {
                let mut damaged = bytes.clone();
                damaged[bit / 8] ^= 1 << (bit % 8);
                assert!(Stored::decode(&damaged, Salt(1), at).is_none());
                assert!(Stored::decode(&bytes[..bit / 8], Salt(1), at).is_none());
            }
        }
    }
}
