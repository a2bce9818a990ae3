//! One partition's changes to the tenants' accounts, gathered so that a set seldom locks an account.
//!
//! Only *light* items wait here. They are so small beside their tenant's quota that all partitions
//! together hold back under 2% of it. A heavier one is charged at once, after those before it.

use super::Tenants;
use super::account::AccountGuard;
use crate::base::ids::TenantId;
use crate::state::live_data::Charge;

/// Who writes an item.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Client,
    /// A read, so that the item is not evicted.
    Renewal,
}

#[derive(Clone, Copy)]
pub(crate) enum Adjustment {
    /// `uploaded_bytes` of the new item came as an upload.
    Put {
        old: Option<Charge>,
        new: Charge,
        uploaded_bytes: u64,
        origin: Origin,
    },
    /// The item stays, with another size or expiry.
    Amend {
        old: Charge,
        new: Charge,
    },
    Remove(Charge),
}

impl Adjustment {
    fn tenant(&self) -> TenantId {
        let (Self::Put { new: charge, .. }
        | Self::Amend { new: charge, .. }
        | Self::Remove(charge)) = self;
        charge.tenant
    }

    fn is_light(&self, tenants: &Tenants) -> bool {
        match *self {
            Self::Put { old, new, uploaded_bytes, .. } => {
                uploaded_bytes == 0
                    && tenants.is_light(new)
                    && old.is_none_or(|old| tenants.is_light(old))
            }
            Self::Amend { new: charge, .. } | Self::Remove(charge) => tenants.is_light(charge),
        }
    }

    fn apply(self, account: &mut AccountGuard<'_>) {
        match self {
            Self::Put { old, new, uploaded_bytes, origin } => {
                account.note_write(new, origin);
                old.into_iter().for_each(|old| account.remove(old));
                account.make_room_for(new, uploaded_bytes);
                account.add(new);
            }
            Self::Amend { old, new } => {
                account.remove(old);
                account.add(new);
            }
            Self::Remove(charge) => account.remove(charge),
        }
    }
}

/// In the order in which they were made, so an item is added before it is removed.
#[derive(Default)]
pub(crate) struct DeferredCharges(Vec<Adjustment>);

impl DeferredCharges {
    pub(super) const COUNT_MAX: usize = 32;

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push(&mut self, tenants: &Tenants, adjustment: Adjustment) {
        if !adjustment.tenant().is_tenant() {
            return;
        }
        self.0.push(adjustment);
        if self.0.len() == Self::COUNT_MAX || !adjustment.is_light(tenants) {
            self.apply(tenants);
        }
    }

    pub fn apply(&mut self, tenants: &Tenants) {
        self.0.sort_by_key(Adjustment::tenant);
        for run in self.0.chunk_by(|one, next| one.tenant() == next.tenant()) {
            if let Some(mut account) = tenants.lock_account(run[0].tenant()) {
                run.iter().for_each(|adjustment| adjustment.apply(&mut account));
            }
        }
        self.0.clear();
    }
}
