//! `stats`: memcached's fields where they mean the same, and a few of windrow's own.

use std::fmt::Display;
use std::sync::atomic::Ordering;
use std::time::{SystemTime, UNIX_EPOCH};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeVal;

use crate::counters::Counters;
use crate::instance::Instance;
use crate::protocol::{Fault, MEMCACHED_VERSION, Reply};

pub(super) fn report(
    instance: &Instance,
    arguments: &[u8],
    stat: impl FnMut(&str, &dyn Display),
) -> Reply {
    if !arguments.trim_ascii().is_empty() {
        return Reply::Fault(Fault::UnknownStats);
    }
    general(instance, stat);
    Reply::End
}

fn general(instance: &Instance, mut stat: impl FnMut(&str, &dyn Display)) {
    let store = instance.store.stats();
    stat("pid", &std::process::id());
    stat("uptime", &instance.started.elapsed().as_secs());
    stat("time", &SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs());
    stat("version", &MEMCACHED_VERSION);
    stat("windrow_version", &env!("CARGO_PKG_VERSION"));
    stat("pointer_size", &usize::BITS);
    if let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) {
        let seconds = |time: TimeVal| format!("{}.{:06}", time.tv_sec(), time.tv_usec());
        stat("rusage_user", &seconds(usage.user_time()));
        stat("rusage_system", &seconds(usage.system_time()));
    }
    stat("io_backend", &store.backend);
    stat("net_backend", &instance.net_backend);

    let own = [
        ("max_connections", instance.limits.connections as u64),
        ("curr_connections", instance.connections() as u64),
        ("total_connections", instance.total_connections.load(Ordering::Relaxed)),
        ("rejected_connections", instance.rejected_connections.load(Ordering::Relaxed)),
        ("limit_maxbytes", instance.limits.memory_bytes),
        ("threads", instance.cores.len() as u64),
    ];
    let of_store = [
        ("hash_bytes", store.index_bytes),
        ("bytes", store.live_bytes),
        ("curr_items", store.items),
        ("total_items", store.stores),
        ("evictions", store.evictions),
        ("reclaimed", store.expirations),
        ("extstore_limit_maxbytes", store.device_bytes),
        ("extstore_bytes_used", store.device_bytes - store.free_bytes),
        ("extstore_bytes_read", store.read_bytes),
        ("extstore_bytes_written", store.written_bytes),
        ("extstore_compact_rescues", store.copies),
        ("extstore_page_reclaims", store.reclaimed_segments),
        ("badcrc_from_extstore", store.damaged),
        ("index_capacity", store.index_capacity),
        ("log_bytes", store.log_bytes),
        ("stored_bytes", store.stored_bytes),
        ("device_reads", store.reads),
        ("device_writes", store.writes),
        ("device_flushes", store.flushes),
        ("discarded_bytes", store.discarded_bytes),
        ("devices", store.devices),
        ("devices_missing", store.missing_devices),
        ("devices_failed", store.failed_devices),
    ];
    let of_cores = Counters::totals(instance.cores.iter().map(|core| &core.counters));
    own.into_iter().chain(of_cores).chain(of_store).for_each(|(name, value)| stat(name, &value));
}
