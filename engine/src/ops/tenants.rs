//! Adding, changing and deleting tenants, from any thread. No call blocks: each gives a barrier.

use std::sync::Arc;
use std::task::Poll;

use crate::base::clock::Expiry;
use crate::base::ids::{KeySpace, TenantId};
use crate::base::key::EncryptionKey;
use crate::base::limits::TENANTS_MAX;
use crate::format::catalog::{self, Entries, Entry};
use crate::ops::barrier::Barrier;
use crate::ops::refusal::Refusal;
use crate::state::drive::Drive;
use crate::state::partition::Partition;
use crate::state::store::StoreState;
use crate::state::tenant::{Catalog, Tenants, Usage};

/// A tenant, as it was last saved.
#[derive(Clone, Debug)]
pub struct SavedTenant {
    /// Its key space.
    pub space: KeySpace,
    /// The tenant's quota, which is both a cap and a reservation.
    pub quota_bytes: u64,
    /// Opaque bytes from the caller.
    pub note: Arc<[u8]>,
}

/// Why a change to the tenants was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TenantError {
    /// The store has the maximum number of tenants.
    #[error("a store has at most {TENANTS_MAX} tenants; delete one first")]
    TooMany,
    /// The quota is more than is left.
    #[error("quotas may total 75% of the devices, which leaves {left_bytes} bytes")]
    Quota {
        /// The most that the tenants who were to be saved could have together.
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

/// Manages the tenants of a store that is ready.
#[derive(Clone, Copy)]
pub struct TenantAdmin<'a> {
    store: &'a StoreState,
    tenants: &'a Tenants,
}

impl<'a> TenantAdmin<'a> {
    pub(crate) fn new(store: &'a StoreState) -> Option<Self> {
        Some(Self { store, tenants: store.tenants()? })
    }

    /// The tenants that have been saved.
    pub fn list(self) -> Vec<SavedTenant> {
        let saved = |(&id, entry): (&TenantId, &Entry)| SavedTenant {
            space: self.tenants.key_space(id),
            quota_bytes: entry.quota_bytes,
            note: Arc::clone(&entry.note),
        };
        self.tenants.catalog().entries.iter().map(saved).collect()
    }

    /// What quotas may add up to.
    pub fn quotas_bytes_max(self) -> u64 {
        self.tenants.quotas_bytes_max()
    }

    /// What a tenant holds now.
    pub fn usage(self, space: KeySpace) -> Usage {
        let partitions = self.store.drives().iter().flat_map(Drive::partitions);
        partitions.for_each(Partition::try_apply_charges);
        let account =
            self.tenants.lock_account(space.id).filter(|_| self.tenants.is_current(space));
        account.map(|account| account.usage()).unwrap_or_default()
    }

    /// A key space for a new tenant. A deleted tenant may have left items under its id, so it must
    /// be [cleared](Self::clear), and that barrier reached, before it is saved.
    pub fn unused_key_space(self) -> Result<KeySpace, TenantError> {
        self.unused_key_spaces(1).map(|spaces| spaces[0])
    }

    /// The same for several new tenants.
    pub fn unused_key_spaces(self, count: usize) -> Result<Vec<KeySpace>, TenantError> {
        let catalog = self.tenants.catalog();
        let ids = self.tenants.ids().filter(|id| !catalog.entries.contains_key(id));
        let spaces: Vec<_> = ids.take(count).map(|id| self.tenants.key_space(id)).collect();
        (spaces.len() == count).then_some(spaces).ok_or(TenantError::TooMany)
    }

    /// Deletes all of a tenant's items.
    pub fn clear(self, space: KeySpace, barrier: &mut Barrier) -> Result<(), Refusal> {
        super::clear::clear(self.store, space, Expiry::PAST, barrier)
    }

    /// Adds a tenant, or changes its quota and its note. A lower quota evicts at once, apart from
    /// the few small items whose charges are deferred.
    ///
    /// # Panics
    /// If the tenant has been deleted, or the note is over 65,535 bytes.
    pub fn save(
        self,
        space: KeySpace,
        quota_bytes: u64,
        note: &[u8],
        barrier: &mut Barrier,
    ) -> Result<(), TenantError> {
        self.save_all(&[SavedTenant { space, quota_bytes, note: note.into() }], barrier)
    }

    /// Like [`Self::save`], for all of these tenants or none.
    pub fn save_all(self, all: &[SavedTenant], barrier: &mut Barrier) -> Result<(), TenantError> {
        self.change_catalog(barrier, |catalog| {
            let old = all.iter().filter_map(|one| catalog.entries.remove_entry(&one.space.id));
            let mut old: Entries = old.collect();
            let old_bytes: u64 = old.values().map(|old| old.quota_bytes).sum();
            let left_bytes = self.quotas_bytes_max().saturating_sub(catalog.quotas_bytes());
            let quota_bytes = all.iter().map(|one| one.quota_bytes).fold(0, u64::saturating_add);
            for &SavedTenant { space, quota_bytes, ref note } in all {
                assert!(self.tenants.is_current(space) && note.len() <= u16::MAX.into());
                let new_key = || self.store.keyring().map(|_| EncryptionKey::random());
                let key = old.remove(&space.id).map_or_else(new_key, |old| old.key);
                catalog
                    .entries
                    .insert(space.id, Entry { quota_bytes, note: Arc::clone(note), key });
            }
            let drives = self.store.drives().iter();
            let room = drives
                .map(|drive| catalog::capacity_bytes(drive.geometry()))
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

    /// Deletes a tenant, and at once all its items. In an encrypted store that destroys its key.
    ///
    /// # Panics
    /// If it has been deleted already.
    pub fn remove(self, space: KeySpace, barrier: &mut Barrier) -> Result<(), TenantError> {
        assert!(self.tenants.is_current(space));
        self.change_catalog(barrier, |catalog| {
            catalog.entries.remove(&space.id);
            self.tenants.lock_account(space.id).expect("it is current").close();
            Ok(())
        })
    }

    /// Like [`Worker::reached`](crate::nonblocking::Worker::reached), for a thread that has no
    /// worker and so polls by itself.
    pub fn reached(self, barrier: &mut Barrier) -> Poll<Result<(), Refusal>> {
        barrier.poll(self.store)
    }

    fn change_catalog(
        self,
        barrier: &mut Barrier,
        change: impl FnOnce(&mut Catalog) -> Result<(), TenantError>,
    ) -> Result<(), TenantError> {
        let drives = self.store.drives();
        let sound = || drives.iter().enumerate().filter(|(_, drive)| !drive.has_failed());
        // Any majority that starts next must include a drive that has the change.
        let count = sound().count();
        if count < drives.len() && 2 * count < drives.len() + self.store.missing_drives() {
            return Err(TenantError::Failed);
        }
        let change = |catalog: &mut Catalog| {
            change(catalog)?;
            self.store.keyring().inspect(|keyring| keyring.set_tenants(&catalog.entries));
            Ok(())
        };
        // Using an id as the version also orders changes made by runs with different drives.
        self.tenants.change_catalog(|| drives[0].ids().take_for_next_superblock(), change)?;
        sound().for_each(|(number, drive)| {
            barrier.add(number, drive.group_commit().ask_for_superblock())
        });
        Ok(())
    }
}
