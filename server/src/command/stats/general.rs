//! `stats` with no argument.

use std::fmt::Display;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeVal;

use super::Stat;
use crate::catch_up::CatchUp;
use crate::instance::Instance;
use crate::metrics::as_word;
use crate::process::clock::since_epoch;
use crate::protocol::MEMCACHED_VERSION;

/// What every client may know of the server.
pub(super) fn identity(instance: &Instance, stat: Stat<'_>) {
    stat("pid", &std::process::id());
    stat("uptime", &instance.started.elapsed().as_secs());
    stat("time", &since_epoch().as_secs());
    stat("version", &MEMCACHED_VERSION);
    stat("windrow_version", &env!("CARGO_PKG_VERSION"));
    stat("pointer_size", &usize::BITS);
}

pub(super) fn report(instance: &Instance, stat: Stat<'_>) {
    let store = instance.store.stats();
    identity(instance, stat);
    if let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) {
        let seconds = |time: TimeVal| format!("{}.{:06}", time.tv_sec(), time.tv_usec());
        stat("rusage_user", &seconds(usage.user_time()));
        stat("rusage_system", &seconds(usage.system_time()));
    }
    stat("io_backend", &store.backend);
    stat("net_backend", &instance.net_backend);

    let connections = instance.cores.connections();
    let used_bytes = store.device_bytes - store.free_bytes;
    let levels = [
        ("max_connections", instance.limits.connections as u64),
        ("curr_connections", connections as u64),
        // A connection's structure is freed when it closes.
        ("connection_structures", connections as u64),
        ("accepting_conns", (connections < instance.limits.connections).into()),
        // Monitors subtract `bytes` from this, so it must be the room for items, and not `-m`.
        ("limit_maxbytes", store.device_bytes),
        ("threads", instance.cores.count() as u64),
        ("hash_bytes", store.index_bytes),
        ("bytes", store.live_bytes),
        ("curr_items", store.items),
        ("extstore_limit_maxbytes", store.device_bytes),
        ("extstore_bytes_used", store.live_bytes),
        ("extstore_bytes_fragmented", used_bytes.saturating_sub(store.live_bytes)),
        ("extstore_objects_used", store.items),
        ("extstore_pages_free", store.free_segments),
        ("extstore_pages_used", store.used_segments),
        ("memory_limit_bytes", instance.memory_limit.bytes()),
        ("index_capacity", store.index_capacity),
        ("index_bytes", store.index_bytes),
        ("hot_cache_bytes", store.hot_cache_bytes),
        ("log_bytes", store.log_bytes),
        ("longest_turn_us", instance.cores.longest_turn_us()),
        ("evicted_age", store.eviction_ages.latest_seconds.into()),
        ("log_watchers", instance.traffic.watchers() as u64),
        ("devices", store.devices),
        ("devices_missing", store.missing_devices),
        ("devices_failed", store.failed_devices),
        ("devices_disconnected", store.disconnected_devices),
    ];
    let counts = instance.baseline.since(instance.totals(&store));
    levels.into_iter().chain(counts.iter()).for_each(|(name, value)| stat(name, &value));
    super::estimates(&counts, stat);
    catching_up(instance, stat);
    drives(instance, stat);
}

fn catching_up(instance: &Instance, stat: Stat<'_>) {
    let Some(report) = instance.catch_up.as_deref().map(CatchUp::report) else { return };
    for (name, value) in [
        ("catch_up_hiding", report.is_hiding.into()),
        ("catch_up_dropping", report.is_dropping.into()),
        ("catch_up_outages", report.outages),
        ("catch_up_changes", report.changes),
        ("catch_up_drops", report.drops),
        ("catch_up_clearings", report.clearings),
        ("peers_in_contact", report.in_contact),
        ("peers_out_of_contact", report.out_of_contact),
        ("peers_awaited", report.awaited),
        ("peers_followed", report.followed),
        ("change_record_bytes", report.record_bytes),
    ] {
        stat(name, &value);
    }
}

fn drives(instance: &Instance, stat: Stat<'_>) {
    for (number, (name, health)) in instance.drive_health.read().iter().enumerate() {
        let mut field =
            |field, value: &dyn Display| stat(&format!("drive_{number}_{field}"), value);
        field("name", &as_word(name.as_ref()));
        field("warnings", &health.warnings);
        field("used_percent", &health.used_percent);
        field("spare_percent", &health.spare_percent);
        field("temperature_celsius", &health.temperature_celsius);
        field("written_bytes", &health.written_bytes);
        field("media_errors", &health.media_errors);
    }
}
