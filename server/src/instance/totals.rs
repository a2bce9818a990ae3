//! Adds up the server's counts over its cores, its tenants and the store.

use windrow_engine::Stats;

use super::Instance;
use crate::access::tenants::{Directory, Registry};
use crate::metrics::{Counters, Counts};

impl Instance {
    /// The counts since the start, under memcached's names. `stats reset` does not affect them.
    pub fn totals(&self, store: &Stats) -> Counts {
        let of_listeners = [
            ("total_connections", self.cores.accepted_connections()),
            ("rejected_connections", self.cores.rejected_connections()),
        ];
        let directory = self.access.tenants.as_ref().map(Registry::read);
        let of_tenants = directory.as_deref().into_iter().flat_map(Directory::counters);
        let of_cores =
            Counters::totals(self.cores.iter().map(|core| &core.counters).chain(of_tenants));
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
            ("joined_reads", store.joined_reads),
            ("write_budget_drops", store.unadmitted),
            ("device_reads", store.reads),
            ("device_read_errors", store.read_errors),
            ("device_writes", store.writes),
            ("device_flushes", store.flushes),
            ("discarded_bytes", store.discarded_bytes),
        ];
        of_listeners.into_iter().chain(of_cores).chain(of_store).collect()
    }
}
