//! A record as the cache holds it, in whole words.
//!
//! ```text
//! │ fingerprint, length, tenant │ room, shape │ address │ generation │ CAS │ flags, expiry │ key… │ value… │
//! ```
//!
//! A tenant's item has its serial number in one more word, after the value. Its room is the number of
//! words up to the next item, which is more than it needs if it has replaced a longer one.

use std::sync::atomic::Ordering::Relaxed;

use super::words::{WORD_BYTES, load, store};
use crate::base::clock::Expiry;
use crate::base::ids::TenantId;
use crate::base::shared::AtomicU64;
use crate::device::io::Fetched;
use crate::format::RecordId;
use crate::format::record::RecordHeader;
use crate::log::contents::{Contents, Want};

const HEADER_WORDS: usize = 6;
const TENANT_SHIFT: u32 = 17;

/// A sound record, whose value is as it was before any compression.
pub(crate) struct RecordView<'a> {
    pub record_id: RecordId,
    pub header: &'a RecordHeader,
    pub key: &'a [u8],
    pub value: &'a [u8],
}

impl RecordView<'_> {
    pub(super) fn words(&self) -> usize {
        words(self.header.shape(), self.value.len())
    }

    /// `out` is all of its room.
    pub(super) fn write(&self, fingerprint: u32, out: &[AtomicU64]) {
        let fields = [
            join(
                fingerprint,
                self.value.len() as u32 | u32::from(self.header.tenant.0) << TENANT_SHIFT,
            ),
            join(out.len() as u32, self.header.shape()),
            self.record_id.address.0,
            self.record_id.generation.0,
            self.header.cas,
            join(self.header.flags, self.header.expiry.0),
        ];
        out.iter().zip(fields).for_each(|(word, bits)| word.store(bits, Relaxed));
        let (key, value) = out[HEADER_WORDS..].split_at(self.key.len().div_ceil(WORD_BYTES));
        store(self.key, key);
        store(self.value, value);
        if self.header.serial != 0 {
            out[self.words() - 1].store(self.header.serial, Relaxed);
        }
    }
}

/// The fingerprint and the room of the item that starts `item`.
pub(super) fn outline(item: &[AtomicU64]) -> (u32, usize) {
    (split(&item[0]).0, split(&item[1]).0 as usize)
}

/// Copies an item out, if it is the record at `record_id`. A writer may be overwriting these words,
/// so the caller must check that the item's slot is unchanged before it trusts the result.
#[inline(always)]
pub(super) fn read(
    item: &[AtomicU64],
    record_id: RecordId,
    want: Want,
    hold: impl FnOnce(usize) -> Fetched,
) -> Option<Contents> {
    let (fields, body) = item.split_first_chunk::<HEADER_WORDS>()?;
    if (fields[2].load(Relaxed), fields[3].load(Relaxed))
        != (record_id.address.0, record_id.generation.0)
    {
        return None;
    }
    let ((_, shape), (flags, expiry)) = (split(&fields[1]), split(&fields[5]));
    let (cas, (_, length)) = (fields[4].load(Relaxed), split(&fields[0]));
    let (tenant, value_bytes) =
        (TenantId((length >> TENANT_SHIFT) as u16), length % (1 << TENANT_SHIFT));
    let serial = match RecordHeader::has_serial(shape) {
        true => item.get(words(shape, value_bytes as usize) - 1)?.load(Relaxed),
        false => 0,
    };
    let header = RecordHeader {
        tenant,
        serial,
        cas,
        flags,
        expiry: Expiry(expiry),
        ..RecordHeader::of_shape(shape)
    };
    let key_bytes = usize::from(header.key_bytes);
    let start = key_bytes.next_multiple_of(WORD_BYTES);
    let value =
        start..start + if want.includes_value_of(&header) { value_bytes as usize } else { 0 };
    let body = body.get(..value.end.div_ceil(WORD_BYTES))?;
    let mut bytes = hold(body.len() * WORD_BYTES);
    load(body, bytes.as_chunks_mut().0);
    Some(Contents { header, bytes, key: 0..key_bytes, value: Some(value), is_opaque: false })
}

fn words(shape: u32, value_bytes: usize) -> usize {
    let key_words = usize::from(RecordHeader::of_shape(shape).key_bytes).div_ceil(WORD_BYTES);
    let serial_words = usize::from(RecordHeader::has_serial(shape));
    HEADER_WORDS + key_words + value_bytes.div_ceil(WORD_BYTES) + serial_words
}

fn join(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

fn split(word: &AtomicU64) -> (u32, u32) {
    let bits = word.load(Relaxed);
    (bits as u32, (bits >> 32) as u32)
}
