//! Adding, changing and deleting tenants, from any thread. No call blocks: each gives a barrier.

use std::sync::Arc;
use std::task::Poll;

use super::{TENANTS_MAX, Tenant, TenantId, Tenants, Usage};
use crate::barrier::Barrier;
use crate::clock::Expiry;
use crate::format::catalog::{self, Entries, Entry};
use crate::refusal::Refusal;
use crate::store::Store;

/// The list of tenants, as the drives will have it after their next roots.
#[derive(Clone, Default)]
pub(crate) struct Catalog {
    /// Rises with each change. It is 0 for a store that has never had a tenant.
    pub version: u64,
    pub entries: Entries,
}

impl Catalog {
    pub(super) fn quotas_bytes(&self) -> u64 {
        self.entries.values().map(|entry| entry.quota_bytes).sum()
    }
}

/// A tenant, as it was last saved.
#[derive(Clone, Debug)]
pub struct Listing {
    /// Its key space.
    pub tenant: Tenant,
    /// Its cap, and its reservation.
    pub quota_bytes: u64,
    /// The caller's own bytes.
    pub note: Arc<[u8]>,
}

/// Why the tenants were left as they were.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TenantError {
    /// The store has its most tenants.
    #[error("a store has at most {TENANTS_MAX} tenants; delete one first")]
    TooMany,
    /// The quota is more than is left.
    #[error("quotas may total 75% of the devices, which leaves this one {left_bytes} bytes")]
    Quota {
        /// The most that this tenant could have.
        left_bytes: u64,
    },
    /// The list has no room for the note.
    #[error(
        "the list of tenants is limited to {0} bytes on this store; delete a tenant or a credential"
    )]
    ListFull(usize),
    /// Too few drives would have the change.
    #[error("a device has failed, so the change could not be made durable; repair it and restart")]
    Failed,
}

/// These panic unless the store was opened with tenants, and must wait until it is ready.
impl Store {
    /// The tenants that have been saved.
    pub fn tenants(&self) -> Vec<Listing> {
        let listing = |(&id, entry): (&TenantId, &Entry)| Listing {
            tenant: self.handle_of(id),
            quota_bytes: entry.quota_bytes,
            note: Arc::clone(&entry.note),
        };
        self.tenancy().catalog.lock().entries.iter().map(listing).collect()
    }

    /// What quotas may add up to.
    pub fn quotas_bytes_max(&self) -> u64 {
        self.tenancy().quotas_bytes_max
    }

    /// What a tenant holds now.
    pub fn usage(&self, tenant: Tenant) -> Usage {
        let tab = self.tenancy().tab(tenant.id).filter(|_| self.tenancy().is_current(tenant));
        tab.map(|tab| tab.usage()).unwrap_or_default()
    }

    /// A key space for a new tenant. Its id may have had another, so it must be
    /// [cleared](Self::clear_tenant), and that barrier reached, before it is saved.
    pub fn vacant_tenant(&self) -> Result<Tenant, TenantError> {
        let catalog = self.tenancy().catalog.lock();
        let id = self.tenancy().ids().find(|id| !catalog.entries.contains_key(id));
        id.map(|id| self.handle_of(id)).ok_or(TenantError::TooMany)
    }

    /// Ends all of a tenant's items. After [`Refusal::Busy`], try again soon.
    pub fn clear_tenant(&self, tenant: Tenant, barrier: &mut Barrier) -> Result<(), Refusal> {
        self.tenancy().clear(&self.0, tenant, Expiry::PAST, barrier)
    }

    /// Adds a tenant, or changes its quota and its note. A lower quota evicts at once.
    pub fn save_tenant(
        &self,
        tenant: Tenant,
        quota_bytes: u64,
        note: &[u8],
        barrier: &mut Barrier,
    ) -> Result<(), TenantError> {
        assert!(self.tenancy().is_current(tenant) && note.len() <= u16::MAX.into());
        self.change_catalog(barrier, |catalog| {
            let old_bytes = catalog.entries.remove(&tenant.id).map_or(0, |old| old.quota_bytes);
            let left_bytes = self.quotas_bytes_max().saturating_sub(catalog.quotas_bytes());
            catalog.entries.insert(tenant.id, Entry { quota_bytes, note: note.into() });
            let drives = self.0.drives.iter();
            let room = drives
                .map(|drive| catalog::capacity_bytes(&drive.geometry))
                .fold(usize::MAX, usize::min);
            if quota_bytes > left_bytes.max(old_bytes) {
                Err(TenantError::Quota { left_bytes })
            } else if catalog::size_bytes(&catalog.entries) > room {
                Err(TenantError::ListFull(room))
            } else {
                Ok(())
            }
        })
    }

    /// Deletes a tenant, and at once all its items.
    pub fn remove_tenant(&self, tenant: Tenant, barrier: &mut Barrier) -> Result<(), TenantError> {
        assert!(self.tenancy().is_current(tenant));
        self.change_catalog(barrier, |catalog| {
            catalog.entries.remove(&tenant.id);
            self.tenancy().tab(tenant.id).expect("it is current").close();
            Ok(())
        })
    }

    /// As [`Worker::reached`](crate::Worker::reached), for a thread that asks again by itself.
    pub fn reached(&self, barrier: &mut Barrier) -> Poll<Result<(), Refusal>> {
        barrier.poll(&self.0)
    }

    fn change_catalog(
        &self,
        barrier: &mut Barrier,
        change: impl FnOnce(&mut Catalog) -> Result<(), TenantError>,
    ) -> Result<(), TenantError> {
        let sound = || self.0.drives.iter().enumerate().filter(|(_, drive)| !drive.has_failed());
        // Whichever majority starts next must have a drive that has the change.
        let (count, present) = (sound().count(), self.0.drives.len());
        if count < present && 2 * count < present + self.0.drives_missing {
            return Err(TenantError::Failed);
        }
        let catalog = &mut *self.tenancy().catalog.lock();
        let mut changed = catalog.clone();
        change(&mut changed)?;
        // Ids also order the changes of runs that had different drives.
        *catalog = Catalog { version: self.0.ids.take(1).max(catalog.version + 1), ..changed };
        self.tenancy().apply_quotas(catalog);
        for (number, drive) in sound() {
            barrier.add(number, drive.rounds.ask_for_root());
            drive.writer_bell.ring();
        }
        Ok(())
    }

    fn handle_of(&self, id: TenantId) -> Tenant {
        Tenant { id, life: self.tenancy().account(id).expect("it is within the limit").life() }
    }

    fn tenancy(&self) -> &Tenants {
        self.0.tenants.as_ref().expect("the store was opened with tenants")
    }
}
