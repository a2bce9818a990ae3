//! The figures that only rise, and so those that `stats reset` starts again.

use std::sync::Mutex;
use std::sync::atomic::Ordering;

use windrow_engine::{Stats, Usage};

use crate::counters::Counters;
use crate::instance::Instance;
use crate::tenants::{Registry, Tenant};

/// Counts, by name.
pub struct Counts(Vec<(&'static str, u64)>);

impl Counts {
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.0.iter().copied()
    }

    pub fn get(&self, name: &str) -> u64 {
        self.iter().find(|&(other, _)| other == name).expect("the name is a count's").1
    }
}

/// The counts at the last reset. Only its own core may write a counter, so none is ever zeroed.
#[derive(Default)]
pub struct Baseline(Mutex<Vec<u64>>);

impl Baseline {
    pub(super) fn reset(&self, totals: &Counts) {
        *self.0.lock().expect("a panic aborts") = totals.iter().map(|(_, total)| total).collect();
    }

    /// What has been counted since the last reset.
    pub(super) fn since(&self, mut totals: Counts) -> Counts {
        for ((_, count), base) in totals.0.iter_mut().zip(&*self.0.lock().expect("a panic aborts"))
        {
            // A reset on another core may be later than these totals.
            *count = count.saturating_sub(*base);
        }
        totals
    }
}

impl Counts {
    pub fn of_tenant(tenant: &Tenant, usage: &Usage) -> Self {
        Self(
            Counters::totals(tenant.counters.iter())
                .chain([("evictions", usage.evictions)])
                .collect(),
        )
    }

    pub fn of_server(instance: &Instance, store: &Stats) -> Self {
        let of_listeners = [
            ("total_connections", instance.total_connections.load(Ordering::Relaxed)),
            ("rejected_connections", instance.rejected_connections.load(Ordering::Relaxed)),
        ];
        let directory = instance.access.tenants.as_ref().map(Registry::read);
        let of_tenants = directory.iter().flat_map(|directory| {
            directory
                .by_name
                .values()
                .flat_map(|entry| &entry.tenant.counters)
                .chain([&directory.retired])
        });
        let of_cores =
            Counters::totals(instance.cores.iter().map(|core| &core.counters).chain(of_tenants));
        let of_store = [
            ("total_items", store.stores),
            ("evictions", store.evictions),
            ("reclaimed", store.expirations),
            ("extstore_bytes_read", store.read_bytes),
            ("extstore_bytes_written", store.written_bytes),
            ("extstore_objects_written", store.stores + store.copies),
            ("extstore_objects_evicted", store.evictions),
            ("extstore_compact_rescues", store.copies),
            ("extstore_page_reclaims", store.reclaimed_segments),
            ("badcrc_from_extstore", store.damaged),
            ("stored_bytes", store.stored_bytes),
            ("hot_cache_hits", store.hot_cache_hits),
            ("joined_reads", store.joined_reads),
            ("write_budget_drops", store.unadmitted),
            ("device_reads", store.reads),
            ("device_read_errors", store.read_errors),
            ("device_writes", store.writes),
            ("device_flushes", store.flushes),
            ("discarded_bytes", store.discarded_bytes),
        ];
        Self(of_listeners.into_iter().chain(of_cores).chain(of_store).collect())
    }
}
