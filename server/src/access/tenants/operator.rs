//! An operator's login to a tenant's items, for a backup or a restore.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{ChangeError, Registry, Rights, Tenant, TenantLogin, Totals};
use crate::access::Digest;

const LIFETIME: Duration = Duration::from_secs(60);
/// Beyond this the oldest pass is forgotten.
const PASSES_MAX: usize = 1024;

struct Pass {
    tenant: Arc<Tenant>,
    digest: Digest,
    rights: Rights,
    issued: Instant,
}

/// The passwords that each admit one operator's connection. They are only in RAM.
#[derive(Default)]
pub(super) struct Passes(Mutex<VecDeque<Pass>>);

impl Passes {
    pub fn redeem(&self, tenant: &Arc<Tenant>, digest: Digest) -> Option<Rights> {
        let mut passes = self.0.lock().expect("a panic aborts");
        passes.retain(|pass| pass.issued.elapsed() < LIFETIME);
        let is_it = |pass: &Pass| Arc::ptr_eq(&pass.tenant, tenant) && pass.digest == digest;
        let place = passes.iter().position(is_it)?;
        passes.remove(place).map(|pass| pass.rights)
    }
}

impl Registry {
    /// Returns the password.
    pub fn issue_pass(&self, name: &str, rights: Rights) -> Result<String, ChangeError> {
        let (tenant, password) = (self.entry(name)?.tenant, Digest::generate_secret());
        let mut passes = self.passes.0.lock().expect("a panic aborts");
        if passes.len() == PASSES_MAX {
            passes.pop_front();
        }
        let digest = Digest::of(&[password.as_bytes()]);
        passes.push_back(Pass { tenant, digest, rights, issued: Instant::now() });
        Ok(password)
    }

    /// Logs in a connection that was an operator's before an upgrade.
    pub(in crate::access) fn resume_operator(
        &self,
        name: &str,
        rights: Rights,
    ) -> Option<Arc<TenantLogin>> {
        Some(self.operator_login(&self.read().by_name.get(name)?.tenant, rights))
    }

    /// The login has the tenant's items, with counters of its own and no limits.
    pub(super) fn operator_login(&self, tenant: &Tenant, rights: Rights) -> Arc<TenantLogin> {
        let unbilled = Tenant::new(&tenant.name, tenant.space, self.cores, Totals::default());
        unbilled.connections.fetch_add(1, Relaxed);
        let revoked = Arc::clone(&tenant.is_deleted);
        Arc::new(TenantLogin { tenant: unbilled, credential_id: None, rights, revoked })
    }
}
