//! A record: a header, a key and a value, packed to a multiple of 8 bytes.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Binding;
use super::checksum::crc;
use super::cipher::RECORD_PREFIX_BYTES;
use super::manifest::Chunks;
use crate::base::clock::Expiry;
use crate::base::hash::KeyHash;
use crate::base::ids::TenantId;
use crate::base::limits::KEY_BYTES_MAX;

/// The longest value that one record holds, and so one read fetches. Longer ones are cut into
/// chunks.
pub const INLINE_BYTES_MAX: usize = 64 << 10;
/// The longest value that can be stored, in chunks.
pub const VALUE_BYTES_MAX: u64 = 512 << 20;
pub(crate) const ALIGN_BYTES: usize = 8;
/// Enough bytes to hold any record's header and key, and the whole manifest of a large value.
pub(crate) const PREFIX_BYTES_MAX: usize =
    (HEADER_BYTES + SERIAL_BYTES + RECORD_PREFIX_BYTES + KEY_BYTES_MAX + size_of::<Chunks>())
        .next_multiple_of(ALIGN_BYTES);

const MARKS: u8 = 0b11;
const HAS_SERIAL: u32 = 1 << 30;
/// In a record of kind 3 this bit means a note, and in any other that it is encrypted.
const IS_NOTE_OR_ENCRYPTED: u32 = 1 << 31;
const SERIAL_BYTES: usize = size_of::<u64>();
pub(super) const HEADER_BYTES: usize = size_of::<RawHeader>();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Value = 0,
    /// The manifest of a large value. Its own value is a [`Chunks`].
    Large = 1,
    /// Part of a large value. Its key is the hash of the item's key, and its CAS is its id.
    Chunk = 2,
    /// Format 1's tombstone or watermark.
    Version1Tombstone = 3,
    /// A [`Note`](super::note::Note). Its low two bits are the same, and its segment's version or a
    /// third bit tells the two apart.
    Note = 7,
}

impl Kind {
    pub(super) fn from_low_bits(bits: u64, may_be_note: bool) -> Self {
        let last = if may_be_note { Self::Note } else { Self::Version1Tombstone };
        [Self::Value, Self::Large, Self::Chunk, last][(bits % 4) as usize]
    }

    /// Whether the record is a key's value, or the manifest of one.
    pub fn is_item(self) -> bool {
        matches!(self, Self::Value | Self::Large)
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RawHeader {
    /// Covers the rest of the header, and the key.
    checksum: U32,
    value_crc: U32,
    cas: U64,
    flags: U32,
    expiry: U32,
    /// From the low end: the value's length (17 bits), the key's (8), the kind (2), marks (2),
    /// whether the value is compressed (1), whether a serial number follows (1), whether it is a
    /// note or encrypted (1).
    shape: U32,
    tenant: U16,
}

/// A record's decoded header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RecordHeader {
    pub kind: Kind,
    pub tenant: TenantId,
    /// The id that was next when a tenant wrote the item, which copies keep. Otherwise 0.
    pub serial: u64,
    pub cas: u64,
    pub flags: u32,
    pub expiry: Expiry,
    pub key_bytes: u8,
    pub marks: u8,
    pub compressed: bool,
    pub is_encrypted: bool,
    /// The value's stored length, after any compression.
    pub value_bytes: u32,
    pub value_crc: u32,
}

impl RecordHeader {
    /// The header of a new record, with no CAS, flags or expiry yet.
    pub fn new(kind: Kind, key: &[u8], value: &[u8]) -> Self {
        assert!(key.len() <= KEY_BYTES_MAX && value.len() <= INLINE_BYTES_MAX);
        Self {
            kind,
            tenant: TenantId::NONE,
            serial: 0,
            cas: 0,
            flags: 0,
            marks: 0,
            compressed: false,
            is_encrypted: false,
            expiry: Expiry::NEVER,
            key_bytes: key.len() as u8,
            value_bytes: value.len() as u32,
            value_crc: crc(value),
        }
    }

    /// For another value of the same length.
    pub fn with_value(self, value: &[u8]) -> Self {
        Self { value_crc: crc(value), ..self }
    }

    /// A header with the lengths, kind, marks and compression bit from `shape`. Its other fields are
    /// zero.
    pub fn of_shape(shape: u32) -> Self {
        let is_special = shape & IS_NOTE_OR_ENCRYPTED != 0;
        let kind = Kind::from_low_bits((shape >> 25).into(), is_special);
        Self {
            kind,
            is_encrypted: is_special && kind != Kind::Note,
            tenant: TenantId::NONE,
            serial: 0,
            cas: 0,
            flags: 0,
            expiry: Expiry::NEVER,
            key_bytes: (shape >> 17) as u8,
            marks: (shape >> 27) as u8 & MARKS,
            compressed: shape >> 29 & 1 == 1,
            value_bytes: shape % (1 << 17),
            value_crc: 0,
        }
    }

    pub fn shape(&self) -> u32 {
        self.value_bytes
            | u32::from(self.key_bytes) << 17
            | (self.kind as u32 & 3) << 25
            | u32::from(self.marks & MARKS) << 27
            | u32::from(self.compressed) << 29
            | if self.serial == 0 { 0 } else { HAS_SERIAL }
            | if self.kind == Kind::Note || self.is_encrypted { IS_NOTE_OR_ENCRYPTED } else { 0 }
    }

    pub fn has_serial(shape: u32) -> bool {
        shape & HAS_SERIAL != 0
    }

    /// Reads the record that starts `bytes`, if its header and key are sound.
    pub fn decode(bytes: &[u8], binding: Binding) -> Option<Self> {
        let (raw, rest) = RawHeader::ref_from_prefix(bytes).ok()?;
        let header = Self {
            serial: match Self::has_serial(raw.shape.get()) {
                true => Some(u64::from_le_bytes(*rest.first_chunk()?)).filter(|&id| id != 0)?,
                false => 0,
            },
            tenant: TenantId(raw.tenant.get()),
            cas: raw.cas.get(),
            flags: raw.flags.get(),
            expiry: Expiry(raw.expiry.get()),
            value_crc: raw.value_crc.get(),
            ..Self::of_shape(raw.shape.get())
        };
        let sound = binding.verifies(bytes.get(..header.value_start())?)
            && usize::from(header.key_bytes) <= KEY_BYTES_MAX
            && header.value_bytes as usize <= INLINE_BYTES_MAX
            && (header.kind != Kind::Note || header.value_range().end == HEADER_BYTES);
        sound.then_some(header)
    }

    /// Writes the whole record. `out` must be [`Self::size_bytes`] long.
    pub fn encode(&self, key: &[u8], value: &[u8], binding: Binding, out: &mut [u8]) {
        let raw = RawHeader {
            checksum: 0.into(),
            value_crc: self.value_crc.into(),
            cas: self.cas.into(),
            flags: self.flags.into(),
            expiry: self.expiry.0.into(),
            shape: self.shape().into(),
            tenant: self.tenant.0.into(),
        };
        let padded = out.len() - ALIGN_BYTES;
        out[padded..].fill(0);
        let (front, back) = out.split_at_mut(self.value_start());
        front[..HEADER_BYTES].copy_from_slice(raw.as_bytes());
        if self.serial != 0 {
            front[HEADER_BYTES..][..SERIAL_BYTES].copy_from_slice(&self.serial.to_le_bytes());
        }
        front[self.key_range()].copy_from_slice(key);
        binding.sign(front);
        back[..value.len()].copy_from_slice(value);
    }

    pub fn size_bytes(&self) -> usize {
        self.value_range().end.next_multiple_of(ALIGN_BYTES)
    }

    /// The key as stored, in the bytes that this was decoded from. An encrypted one has a prefix.
    pub fn key<'a>(&self, record: &'a [u8]) -> &'a [u8] {
        &record[self.key_range()]
    }

    pub fn key_range(&self) -> std::ops::Range<usize> {
        let start = HEADER_BYTES + if self.serial == 0 { 0 } else { SERIAL_BYTES };
        let prefix_bytes = usize::from(self.is_encrypted) * RECORD_PREFIX_BYTES;
        start..start + prefix_bytes + usize::from(self.key_bytes)
    }

    /// Where the key is, without any prefix.
    pub fn bare_key_range(&self) -> std::ops::Range<usize> {
        self.value_start() - usize::from(self.key_bytes)..self.value_start()
    }

    /// The hash of the item's key, if the record is encrypted.
    pub fn stated_hash(&self, record: &[u8]) -> Option<KeyHash> {
        let bytes = self.key(record).first_chunk().filter(|_| self.is_encrypted);
        bytes.copied().map(KeyHash::from_bytes)
    }

    /// The value, if all of it is there and sound.
    pub fn checked_value<'a>(&self, record: &'a [u8]) -> Option<&'a [u8]> {
        // A note has no value, and another use for that field.
        let is_sound = |value: &&[u8]| self.kind == Kind::Note || crc(value) == self.value_crc;
        record.get(self.value_range()).filter(is_sound)
    }

    pub fn value_range(&self) -> std::ops::Range<usize> {
        self.value_start()..self.value_start() + self.value_bytes as usize
    }

    fn value_start(&self) -> usize {
        self.key_range().end
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::{Address, Generation, Salt};

    fn sample(binding: Binding) -> (RecordHeader, Vec<u8>) {
        let (key, value) = (b"key", b"a value");
        let header = RecordHeader {
            serial: 6,
            cas: 7,
            flags: 8,
            expiry: Expiry(9),
            ..RecordHeader::new(Kind::Value, key, value)
        };
        let mut bytes = vec![0xff; header.size_bytes()];
        header.encode(key, value, binding, &mut bytes);
        (header, bytes)
    }

    #[test]
    fn a_record_holds_only_where_it_was_written() {
        let at =
            |salt, generation, address| Salt(salt).at(Generation(generation), Address(address));
        let (header, bytes) = sample(at(1, 2, 4096));
        assert_eq!(RecordHeader::decode(&bytes, at(1, 2, 4096)), Some(header));
        assert_eq!(header.key(&bytes), b"key");
        assert_eq!(header.checked_value(&bytes), Some(&b"a value"[..]));
        for elsewhere in [at(5, 2, 4096), at(1, 3, 4096), at(1, 2, 4104)] {
            assert_eq!(RecordHeader::decode(&bytes, elsewhere), None);
        }
    }

    #[test]
    fn every_flipped_bit_is_caught_and_a_damaged_value_keeps_its_key() {
        let binding = Salt(1).at(Generation(2), Address(3));
        let (header, bytes) = sample(binding);
        for bit in 0..header.value_range().end * 8 {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            let in_value = header.value_range().contains(&(bit / 8));
            assert_eq!(RecordHeader::decode(&damaged, binding), in_value.then_some(header));
            assert_eq!(header.checked_value(&damaged).is_none(), in_value);
        }
    }
}
