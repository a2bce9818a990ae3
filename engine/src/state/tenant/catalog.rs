//! The list of tenants.

use crate::format::catalog::Entries;

/// The list as the drives will have it after their next superblocks.
#[derive(Clone, Default)]
pub(crate) struct Catalog {
    /// Rises with each change. It is 0 for a store that has never had a tenant.
    pub version: u64,
    pub entries: Entries,
}

impl Catalog {
    pub fn quotas_bytes(&self) -> u64 {
        self.entries.values().map(|entry| entry.quota_bytes).sum()
    }
}
