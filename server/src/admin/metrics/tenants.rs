//! Each tenant's metrics, which need a token.

use std::fmt;

use prometheus_client::metrics::MetricType;
use windrow_engine::tenants::Usage;

use super::page::{Page, histogram};
use crate::access::tenants::Entry;
use crate::instance::Instance;
use crate::metrics::Counts;

/// A tenant's histogram has a third of the buckets, as a thousand tenants make many series.
const BUCKET_STEP: usize = 3;

pub(super) fn write(page: &mut Page<'_>, instance: &Instance, entries: &[Entry]) -> fmt::Result {
    let with_figures = |entry: &Entry| {
        let usage = entry.tenant.usage(&instance.store);
        (usage, entry.tenant.totals(&usage))
    };
    let figures: Vec<_> = entries.iter().map(with_figures).collect();
    let all = || entries.iter().zip(&figures);
    type Level = fn(&Entry, &Usage) -> u64;
    let levels: [(_, _, Level); 4] = [
        ("tenant_quota_bytes", "A tenant's quota", |entry, _| entry.quota_bytes),
        ("tenant_used_bytes", "Bytes that count against a tenant's quota", |_, usage| {
            usage.charged_bytes
        }),
        ("tenant_items", "A tenant's items", |_, usage| usage.items),
        ("tenant_connections", "A tenant's open connections", |entry, _| {
            entry.tenant.connections() as u64
        }),
    ];
    for (name, help, level) in levels {
        page.gauges(
            name,
            help,
            "tenant",
            all().map(|(entry, (usage, _))| (&*entry.profile.name, level(entry, usage))),
        )?;
    }
    type Count = fn(&Counts) -> u64;
    let counts: [(_, _, Count); 8] = [
        ("tenant_requests", "A tenant's commands; a get counts each key", Counts::requests),
        ("tenant_gets", "Keys that a tenant asked for", Counts::gets),
        ("tenant_hits", "Keys that a tenant asked for and found", Counts::hits),
        ("tenant_sets", "A tenant's storage commands", |all| all.get("cmd_set")),
        ("tenant_evictions", "A tenant's items that were evicted", |all| all.get("evictions")),
        ("tenant_received_bytes", "Bytes of a tenant's requests", |all| all.get("bytes_read")),
        ("tenant_sent_bytes", "Bytes of the replies to a tenant", |all| all.get("bytes_written")),
        ("tenant_throttled", "Times that a tenant's rate limit delayed a connection", |all| {
            all.get("throttled")
        }),
    ];
    for (name, help, count) in counts {
        page.counters(
            name,
            help,
            "tenant",
            all().map(|(entry, (_, counts))| (&*entry.profile.name, count(counts))),
        )?;
    }
    let help = "Time from parsing a tenant's request to sending its reply";
    let mut family =
        page.0.encode_descriptor("tenant_request_seconds", help, None, MetricType::Histogram)?;
    entries.iter().try_for_each(|Entry { tenant, .. }| {
        let cores = tenant.counters.iter().map(|counters| &counters.latency);
        histogram(family.encode_family(&[("tenant", &*tenant.name)])?, cores, BUCKET_STEP)
    })
}
