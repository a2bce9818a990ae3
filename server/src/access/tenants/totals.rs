//! Keeps each tenant's totals through restarts, in its profile.

use std::sync::atomic::Ordering::AcqRel;
use std::time::Duration;

use windrow_engine::nonblocking::Barrier;
use windrow_engine::tenants::Usage;

use super::{Entry, Profile, Registry, Tenant, Totals};

const PERIOD_MIN: Duration = Duration::from_secs(2);
/// The whole list is written each time, so a longer one is written less often.
const PERIOD_PER_TENANT: Duration = Duration::from_millis(60);

impl Tenant {
    pub fn lifetime_totals(&self) -> Totals {
        let (counts, earlier) = (self.totals(&Usage::default()), self.earlier);
        let is_other = |(command, _): &(_, u64)| !matches!(*command, "get" | "set" | "flush");
        let others: u64 = counts.commands().filter(is_other).map(|(_, count)| count).sum();
        Totals {
            gets: earlier.gets + counts.get("cmd_get"),
            hits: earlier.hits + counts.get("get_hits"),
            sets: earlier.sets + counts.get("cmd_set"),
            others: earlier.others + others,
            received_bytes: earlier.received_bytes + counts.get("bytes_read"),
            sent_bytes: earlier.sent_bytes + counts.get("bytes_written"),
        }
    }
}

impl Registry {
    /// How often to [save the totals](Self::save_totals).
    pub fn totals_period(&self) -> Duration {
        (PERIOD_PER_TENANT * self.read().by_name.len() as u32).max(PERIOD_MIN)
    }

    /// Puts the totals that have changed in the drives' next superblocks. It waits for no drive, and
    /// does nothing while a change to the tenants is under way.
    pub fn save_totals(&self) {
        let _saving = self.saving.lock().expect("a panic aborts");
        // A minority of the drives may have an old list, which must not come to seem the newest.
        let Some(changes) = self.try_changes().filter(|_| self.has_majority) else { return };
        let renewed = |Entry { tenant, quota_bytes, profile, .. }| {
            let totals = tenant.lifetime_totals();
            (totals != profile.totals)
                .then(|| (tenant.space, quota_bytes, Profile { totals, ..profile }))
        };
        let entries = self.read().entries();
        let changed = entries.into_iter().filter_map(renewed).collect();
        if let Err(cause) = changes.stage(changed, &mut Barrier::default()) {
            tracing::warn!("cannot save the tenants' totals: {cause}");
        }
    }

    /// Each core calls this before it closes its worker, and the last one saves the totals.
    pub fn note_core_stopped(&self) {
        if self.running_cores.fetch_sub(1, AcqRel) == 1 {
            self.save_totals();
        }
    }
}
