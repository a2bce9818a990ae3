//! `stats items`, `slabs` and `sizes`. Records are packed in one log, which is shown as one slab
//! class whose chunk is the mean item.

use super::Stat;
use crate::instance::Instance;
use crate::protocol::CLASS;

/// Tools take a page to be memcached's.
const PAGE_BYTES: u64 = 1 << 20;
/// The counts that memcached also keeps for each class.
const COMMANDS: [&str; 8] = [
    "get_hits",
    "cmd_set",
    "delete_hits",
    "incr_hits",
    "decr_hits",
    "cas_hits",
    "cas_badval",
    "touch_hits",
];

pub(super) fn items(instance: &Instance, stat: Stat<'_>) {
    let store = instance.store.stats();
    if store.items == 0 {
        return;
    }
    let counts = instance.baseline.since(instance.totals(&store));
    for (name, value) in [
        ("number", store.items),
        ("age", store.oldest_seconds),
        ("mem_requested", store.live_bytes),
        ("evicted", counts.get("evictions")),
        ("evicted_time", store.eviction_ages.latest_seconds.into()),
        ("outofmemory", counts.get("store_no_memory")),
        ("reclaimed", counts.get("reclaimed")),
    ] {
        stat(&format!("items:{CLASS}:{name}"), &value);
    }
}

pub(super) fn slabs(instance: &Instance, stat: Stat<'_>) {
    let store = instance.store.stats();
    let used_bytes = store.device_bytes - store.free_bytes;
    let mean_bytes = store.live_bytes.checked_div(store.items).filter(|&mean| mean > 0);
    if let Some(mean_bytes) = mean_bytes {
        let room = (store.log_bytes / mean_bytes).min(store.index_capacity).max(store.items);
        let levels = [
            ("chunk_size", mean_bytes),
            ("chunks_per_page", (PAGE_BYTES / mean_bytes).max(1)),
            ("total_pages", used_bytes.div_ceil(PAGE_BYTES)),
            ("total_chunks", room),
            ("used_chunks", store.items),
            ("free_chunks", room - store.items),
        ];
        let counts = instance.baseline.since(instance.totals(&store));
        for (name, value) in levels.into_iter().chain(COMMANDS.map(|name| (name, counts.get(name))))
        {
            stat(&format!("{CLASS}:{name}"), &value);
        }
    }
    stat("active_slabs", &u8::from(mean_bytes.is_some()));
    stat("total_malloced", &used_bytes);
}

pub(super) fn sizes(instance: &Instance, stat: Stat<'_>) {
    for (size_bytes, count) in instance.store.item_sizes() {
        stat(&size_bytes.to_string(), &count);
    }
}
