//! `stats` for a tenant, which shows its own figures and nothing about other tenants.

use super::{Stat, general};
use crate::access::tenants::Tenant;
use crate::instance::Instance;
use crate::protocol::{CLASS, Fault, Reply};

pub(super) fn report(instance: &Instance, tenant: &Tenant, group: &[u8], stat: Stat<'_>) -> Reply {
    let usage = tenant.usage(&instance.store);
    let counts = || tenant.baseline.since(tenant.totals(&usage));
    let connections_max = tenant.connections_max().min(instance.limits.connections);
    match group {
        b"" => {
            general::identity(instance, stat);
            let levels = [
                ("max_connections", connections_max as u64),
                ("curr_connections", tenant.connections() as u64),
                ("limit_maxbytes", usage.quota_bytes),
                ("bytes", usage.bytes),
                ("charged_bytes", usage.charged_bytes),
                ("curr_items", usage.items),
                ("evicted_age", usage.evicted_age_seconds.into()),
            ];
            let counts = counts();
            levels.into_iter().chain(counts.iter()).for_each(|(name, value)| stat(name, &value));
            super::estimates(&counts, stat);
        }
        b"settings" => {
            stat("maxbytes", &usage.quota_bytes);
            stat("maxconns", &connections_max);
            stat("item_size_max", &instance.limits.item_bytes);
            stat("evictions", &"on");
            super::settings::prefixes(instance, tenant.space, stat);
        }
        b"items" if usage.items > 0 => {
            let evicted = counts().get("evictions");
            for (name, value) in
                [("number", usage.items), ("mem_requested", usage.bytes), ("evicted", evicted)]
            {
                stat(&format!("items:{CLASS}:{name}"), &value);
            }
        }
        b"items" | b"slabs" | b"sizes" | b"conns" => {}
        b"reset" => {
            tenant.baseline.reset(&tenant.totals(&usage));
            return Reply::Reset;
        }
        _ => return Reply::Fault(Fault::UnknownStats),
    }
    Reply::End
}
