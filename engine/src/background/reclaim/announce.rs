//! Tells a listener which items were evicted, from their records in the retired segment.

use std::convert::Infallible;

use crate::base::clock::Expiry;
use crate::base::evictions::{EvictedItem, EvictionListener};
use crate::base::ids::TenantId;
use crate::format::compression;
use crate::format::summary::{Codec, Entry};
use crate::index::Reads;
use crate::log::record_reader::read_records;
use crate::state::context::DriveContext;

/// An item that has just left the index, and what only the index knew of it.
pub(super) struct Evicted {
    pub entry: Entry,
    pub expiry: Expiry,
    pub reads: Reads,
}

/// The items must be in the order of their records, and their segment must not be free yet.
pub(super) async fn announce(
    cx: &DriveContext,
    codec: &Codec,
    items: &[Evicted],
    age_seconds: u32,
    listener: &dyn EvictionListener,
) {
    let (entries, mut items) = (Vec::from_iter(items.iter().map(|one| one.entry)), items.iter());
    let Ok(()) = read_records::<Infallible>(cx.io(), codec, &entries, async |entry, record| {
        let Evicted { expiry, reads, .. } = *items.next().expect("each entry is passed on once");
        let Some(record) = record.filter(|_| entry.tenant == TenantId::NONE) else { return Ok(()) };
        let (header, mut bytes) = (record.header, vec![0; record.header.key_range().start]);
        bytes.extend([record.key, record.value].into_iter().flatten());
        if header.is_encrypted
            && !cx.core().keys().is_some_and(|keys| keys.decrypt(&header, &mut bytes))
        {
            return Ok(());
        }
        let value = &bytes[header.value_range()];
        let original = compression::original_bytes(value).filter(|_| header.compressed);
        let inline_bytes = original.unwrap_or(value.len()) as u64;
        listener.evicted(EvictedItem {
            key: &bytes[header.bare_key_range()],
            value_bytes: record.chunks.map_or(inline_bytes, |chunks| chunks.value_bytes()),
            seconds_left: (expiry != Expiry::NEVER).then(|| expiry.0.saturating_sub(cx.seconds())),
            age_seconds,
            was_read: reads.count() > 0,
        });
        Ok(())
    })
    .await;
}
