//! `/metrics`, for Prometheus. `stats reset` does not affect these.

mod misses;
mod page;
mod tenants;

use std::fmt;
use std::sync::Arc;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use page::{Page, histogram, with_whole_names};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use windrow_engine::Stats;
use windrow_engine::host::Health;
use windrow_engine::nonblocking::Status;

use crate::catch_up::Report;
use crate::instance::Instance;
use crate::metrics::{Counts, Latency};
use crate::net::tls_config::Tls;
use crate::process::heap;

pub(super) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub(super) fn render(instance: &Arc<Instance>, with_tenants: bool) -> String {
    let (mut registry, mut out) = (Registry::with_prefix("windrow"), String::new());
    registry.register_collector(Box::new(Scrape { instance: Arc::clone(instance), with_tenants }));
    text::encode(&mut out, &registry).expect("a string takes every write");
    with_whole_names(&out)
}

struct Scrape {
    instance: Arc<Instance>,
    with_tenants: bool,
}

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Scrape")
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (instance, page) = (&*self.instance, &mut Page(encoder));
        let store = instance.store.stats();
        process(page, instance)?;
        let counts = instance.totals(&store);
        requests(page, instance, &counts)?;
        misses::write(page, &counts, &store.eviction_ages)?;
        storage(page, instance, &store)?;
        drives(page, &instance.drive_health.read().clone())?;
        memory(page, instance, &store)?;
        instance.catch_up.iter().try_for_each(|catch_up| catching_up(page, &catch_up.report()))?;
        let Some(registry) = &instance.access.tenants else { return Ok(()) };
        let entries = registry.read().entries();
        page.gauge("tenants", "Tenants", entries.len() as f64)?;
        if self.with_tenants { tenants::write(page, instance, &entries) } else { Ok(()) }
    }
}

fn process(page: &mut Page<'_>, instance: &Instance) -> fmt::Result {
    page.gauges("build_info", "The release", "version", [(env!("CARGO_PKG_VERSION"), 1)])?;
    page.gauge("cores", "Threads that serve requests", instance.cores.count() as f64)?;
    if let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) {
        let seconds = (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6;
        let help = "CPU time of the whole process";
        let mut family =
            page.0.encode_descriptor("cpu_seconds", help, None, MetricType::Counter)?;
        family.encode_counter::<NoLabelSet, _, u64>(&seconds, None)?;
    }
    if let Some(expiry) = instance.tls.as_ref().and_then(Tls::expiry) {
        let help = "When the first certificate of the server's chain expires";
        page.gauge("certificate_expiry_timestamp_seconds", help, expiry.as_secs() as f64)?;
    }
    page.gauge(
        "ready",
        "Whether recovery is over",
        matches!(instance.store.status(), Status::Ready).into(),
    )?;
    page.gauge(
        "uptime_seconds",
        "Time since the server started",
        instance.started.elapsed().as_secs_f64(),
    )
}

fn requests(page: &mut Page<'_>, instance: &Instance, counts: &Counts) -> fmt::Result {
    let count = |name| counts.get(name);
    let commands = counts.commands();
    page.counters("commands", "Commands carried out; a get counts each key", "command", commands)?;
    page.counters(
        "gets",
        "Keys asked for, also by a gat",
        "result",
        [("hit", counts.hits()), ("miss", counts.misses())],
    )?;
    page.gauge(
        "hit_ratio",
        "Hits over gets, since the start",
        ratio(counts.hits(), counts.gets()),
    )?;
    page.counter("hot_cache_hits", "Hits that were served from RAM", count("hot_cache_hits"))?;
    page.counters(
        "network_bytes",
        "Bytes of requests and replies",
        "direction",
        [("in", count("bytes_read")), ("out", count("bytes_written"))],
    )?;
    page.gauge("connections", "Open connections", instance.cores.connections() as f64)?;
    page.gauge("connections_limit", "The limit of -c", instance.limits.connections as f64)?;
    let help = "Connections that were refused at that limit";
    page.counter("rejected_connections", help, count("rejected_connections"))?;
    let errors = [("request", count("request_errors")), ("server", count("server_errors"))];
    page.counters("errors", "Requests that ended with an error, by whose fault", "cause", errors)?;
    page.counter("login_failures", "Logins that were refused", count("auth_errors"))?;
    page.counter(
        "tls_handshake_failures",
        "TLS handshakes that failed",
        count("ssl_handshake_errors"),
    )?;
    let help = "Time from parsing a request to sending its reply";
    let mut family =
        page.0.encode_descriptor("request_seconds", help, None, MetricType::Histogram)?;
    for (number, kind) in Latency::KINDS.into_iter().enumerate() {
        let cores = instance.cores.iter().map(|core| &core.latency.0[number]);
        histogram(family.encode_family(&[("command", kind)])?, cores, 1)?;
    }
    Ok(())
}

fn storage(page: &mut Page<'_>, instance: &Instance, store: &Stats) -> fmt::Result {
    page.gauge("items", "Live items", store.items as f64)?;
    page.gauge(
        "index_capacity_items",
        "Items that the index has room for",
        store.index_capacity as f64,
    )?;
    let sizes = [
        ("live", store.live_bytes),
        ("log", store.log_bytes),
        ("free", store.free_bytes),
        ("device", store.device_bytes),
    ];
    page.gauges(
        "flash_bytes",
        "Live items, what the logs can fill, free segments, and the devices",
        "part",
        sizes,
    )?;
    let states = [
        ("serving", store.devices - store.failed_devices - store.disconnected_devices),
        ("disconnected", store.disconnected_devices),
        ("failed", store.failed_devices),
        ("missing", store.missing_devices),
    ];
    page.gauges("devices", "Devices of the store", "state", states)?;
    page.counters(
        "device_operations",
        "Requests to the devices",
        "operation",
        [("read", store.reads), ("write", store.writes), ("flush", store.flushes)],
    )?;
    let bytes = [
        ("read", store.read_bytes),
        ("write", store.written_bytes),
        ("discard", store.discarded_bytes),
    ];
    page.counters("device_bytes", "The bytes of requests to the devices", "operation", bytes)?;
    page.counter("stored_bytes", "Keys and values stored", store.stored_bytes)?;
    page.gauge(
        "write_amplification",
        "Bytes written over bytes stored, since the start",
        ratio(store.written_bytes, store.stored_bytes),
    )?;
    let causes = [
        ("flash", store.evictions.saturating_sub(store.index_evictions + store.quota_evictions)),
        ("index", store.index_evictions),
        ("quota", store.quota_evictions),
        ("write_budget", store.unadmitted),
    ];
    page.counters(
        "evictions",
        "Items dropped before they expired, by the resource that ran out",
        "cause",
        causes,
    )?;
    page.counter(
        "checksum_errors",
        "Records and summaries that were damaged, or given up as unreadable",
        store.damaged,
    )?;
    page.counter("device_read_errors", "Reads that ended with an error", store.read_errors)?;
    let help = "Reads of the devices for clients";
    page.histogram("device_read_seconds", help, instance.store.read_latencies())?;
    page.histogram(
        "device_flush_seconds",
        "Flushes of the devices",
        instance.store.flush_latencies(),
    )
}

fn drives(page: &mut Page<'_>, drives: &[(String, Health)]) -> fmt::Result {
    if drives.is_empty() {
        return Ok(());
    }
    let each = |of: fn(&Health) -> u64| {
        drives.iter().map(move |(name, health)| (name.as_str(), of(health)))
    };
    let warnings = each(|health| health.warnings.into());
    page.gauges("drive_warnings", "NVMe's critical warnings, a bit each", "drive", warnings)?;
    let used = each(|health| health.used_percent.into());
    page.gauges(
        "drive_used_percent",
        "Share of the drive's rated life that is used",
        "drive",
        used,
    )?;
    let spare = each(|health| health.spare_percent.into());
    page.gauges(
        "drive_spare_percent",
        "Share of the drive's spare flash that is left",
        "drive",
        spare,
    )?;
    let temperature = each(|health| health.temperature_celsius.max(0) as u64);
    page.gauges(
        "drive_temperature_celsius",
        "The drive's composite temperature",
        "drive",
        temperature,
    )?;
    let written = each(|health| health.written_bytes);
    page.counters(
        "drive_written_bytes",
        "Bytes written to the drive in its life, by any host",
        "drive",
        written,
    )?;
    page.counters(
        "drive_media_errors",
        "Media errors in the drive's life",
        "drive",
        each(|health| health.media_errors),
    )
}

fn memory(page: &mut Page<'_>, instance: &Instance, store: &Stats) -> fmt::Result {
    let connections = instance.cores.iter().map(|core| core.buffer_bytes() as u64).sum();
    let uses = [
        ("index", store.index_bytes),
        ("hot_cache", store.hot_cache_bytes),
        ("io_buffers", store.buffer_bytes),
        ("connections", connections),
    ];
    page.gauges("memory_bytes", "RAM in use", "use", uses)?;
    page.gauge("memory_resident_bytes", "RAM of the whole process", heap::resident_bytes() as f64)?;
    page.gauge("memory_limit_bytes", "The limit of -m", instance.memory_limit.bytes() as f64)
}

fn catching_up(page: &mut Page<'_>, report: &Report) -> fmt::Result {
    let help = "Whether older items are hidden until the peers have answered";
    page.gauge("catch_up_hiding", help, report.is_hiding.into())?;
    page.counter("catch_up_outages", "Outages that this node has returned from", report.outages)?;
    page.counter("catch_up_drops", "Stale copies that were dropped", report.drops)?;
    page.counter(
        "catch_up_clearings",
        "Times that catching up emptied the cache",
        report.clearings,
    )?;
    let states = [("in_contact", report.in_contact), ("out_of_contact", report.out_of_contact)];
    page.gauges("peers", "Other nodes that keep a record of changes", "state", states)?;
    page.gauge("peers_awaited", "Silent peers that keep the items hidden", report.awaited as f64)?;
    page.gauge(
        "change_record_bytes",
        "The size of the record of changes",
        report.record_bytes as f64,
    )
}

fn ratio(part: u64, whole: u64) -> f64 {
    if whole == 0 { 0.0 } else { part as f64 / whole as f64 }
}
