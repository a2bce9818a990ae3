//! The tenants of `--tenants`, as the cores see them.
//!
//! The engine keeps each one's items apart and within its quota. Its name, limits and credentials
//! are a [`Profile`], which the engine stores beside the quota.

mod changes;
mod operator;
mod profile;
mod throttle;
mod totals;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard};

use anyhow::{Context, Result};
pub use changes::{CREDENTIALS_MAX, ChangeError, Wanted};
use operator::Passes;
pub use profile::{Credential, Limits, Profile, Rights, Totals, Verifier};
pub use throttle::Throttle;
use windrow_engine::nonblocking::{KeySpace, Store};
use windrow_engine::tenants::{TenantAdmin, Usage};

use crate::access::Digest;
use crate::metrics::{Baseline, Counters, Counts};
use crate::protocol::Fault;

/// A tenant's live state, which is kept when its profile or its quota changes.
pub struct Tenant {
    pub name: Box<str>,
    pub space: KeySpace,
    /// One set of counters for each core.
    pub counters: Box<[Counters]>,
    pub baseline: Baseline,
    connections: AtomicUsize,
    connections_max: AtomicUsize,
    pub operations: Throttle,
    pub bytes: Throttle,
    /// Its totals when the server started.
    earlier: Totals,
    is_deleted: Arc<AtomicBool>,
}

impl Tenant {
    /// It has no limits yet.
    fn new(name: &str, space: KeySpace, cores: usize, earlier: Totals) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            space,
            counters: (0..cores).map(|_| Counters::default()).collect(),
            baseline: Baseline::default(),
            connections: AtomicUsize::new(0),
            connections_max: AtomicUsize::new(usize::MAX),
            operations: Throttle::default(),
            bytes: Throttle::default(),
            earlier,
            is_deleted: Arc::default(),
        })
    }

    pub fn usage(&self, store: &Store) -> Usage {
        admin_of(store).usage(self.space)
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Relaxed)
    }

    pub fn connections_max(&self) -> usize {
        self.connections_max.load(Relaxed)
    }

    /// The tenant's counts since the start, summed over the cores.
    pub fn totals(&self, usage: &Usage) -> Counts {
        Counters::totals(self.counters.iter()).chain([("evictions", usage.evictions)]).collect()
    }
}

/// A tenant, as it was last saved.
#[derive(Clone)]
pub struct Entry {
    pub tenant: Arc<Tenant>,
    pub quota_bytes: u64,
    pub profile: Profile,
    /// Whether each of the profile's credentials has been revoked since.
    revoked: Vec<Arc<AtomicBool>>,
}

/// One connection's login. It counts against its tenant's limit until it is dropped.
pub struct TenantLogin {
    pub tenant: Arc<Tenant>,
    /// None for an operator.
    pub credential_id: Option<u32>,
    rights: Rights,
    revoked: Arc<AtomicBool>,
}

impl TenantLogin {
    pub fn rights(&self) -> Rights {
        self.rights
    }

    pub fn is_revoked(&self) -> bool {
        self.revoked.load(Acquire)
    }
}

impl Drop for TenantLogin {
    fn drop(&mut self) {
        self.tenant.connections.fetch_sub(1, Relaxed);
    }
}

impl Entry {
    /// Logs a connection in, within the tenant's limit on connections. A connection that is already
    /// logged in as `current` is about to drop that login, so it is not counted twice.
    fn log_in(
        &self,
        verifier: Verifier,
        current: Option<&Tenant>,
    ) -> Result<Arc<TenantLogin>, Fault> {
        let credentials = self.profile.credentials.iter().zip(&self.revoked);
        // Every credential is compared, so that the timing does not reveal which one matched.
        let matching = credentials
            .fold(None, |found, one| if one.0.verifier == verifier { Some(one) } else { found });
        let is_counted = current.is_some_and(|own| std::ptr::eq(own, &*self.tenant));
        let most = self.tenant.connections_max().saturating_add(is_counted.into());
        let matching = matching.ok_or(Fault::LoginFailed)?;
        if self.profile.is_suspended { Err(Fault::Suspended) } else { self.admit(matching, most) }
    }

    /// Counts a connection, unless the tenant has `most` already.
    fn admit(
        &self,
        (credential, revoked): (&Credential, &Arc<AtomicBool>),
        most: usize,
    ) -> Result<Arc<TenantLogin>, Fault> {
        let tenant = Arc::clone(&self.tenant);
        let taken = tenant
            .connections
            .fetch_update(Relaxed, Relaxed, |now| (now < most).then_some(now + 1));
        taken.map_err(|_| Fault::TooManyConnections)?;
        Ok(Arc::new(TenantLogin {
            tenant,
            credential_id: Some(credential.id),
            rights: credential.rights,
            revoked: Arc::clone(revoked),
        }))
    }

    fn certificates(&self) -> impl Iterator<Item = Digest> {
        self.profile.credentials.iter().filter_map(|credential| match credential.verifier {
            Verifier::Certificate(digest) => Some(digest),
            Verifier::Password(_) => None,
        })
    }
}

#[derive(Default)]
pub struct Directory {
    by_name: BTreeMap<String, Entry>,
    names_by_certificate: HashMap<Digest, String>,
    /// What deleted tenants had counted, so that the server's totals never fall.
    retired: Counters,
}

impl Directory {
    /// A copy of every entry, so that the caller need not hold the lock that logins wait for.
    pub fn entries(&self) -> Vec<Entry> {
        self.by_name.values().cloned().collect()
    }

    pub fn tenants(&self) -> Vec<Arc<Tenant>> {
        self.by_name.values().map(|entry| Arc::clone(&entry.tenant)).collect()
    }

    /// The counters of every tenant, including those that were deleted.
    pub fn counters(&self) -> impl Iterator<Item = &Counters> + Clone {
        self.by_name.values().flat_map(|entry| &entry.tenant.counters).chain([&self.retired])
    }
}

fn admin_of(store: &Store) -> TenantAdmin<'_> {
    store.tenants().expect("only a store with tenants has a registry")
}

pub struct Registry {
    store: Store,
    cores: usize,
    /// Whether most of the store's drives were there at the start.
    has_majority: bool,
    directory: RwLock<Directory>,
    /// Rises when a credential is revoked, which tells the cores to close its connections.
    revocations: AtomicU64,
    changing: Mutex<()>,
    /// Held while the totals are saved, so that the last save is not skipped for an earlier one.
    saving: Mutex<()>,
    passes: Passes,
    running_cores: AtomicUsize,
}

impl Registry {
    pub fn load(store: &Store, cores: usize) -> Result<Self> {
        let stats = store.stats();
        let registry = Self {
            store: store.clone(),
            cores,
            has_majority: stats.devices > stats.missing_devices,
            directory: RwLock::default(),
            revocations: AtomicU64::new(0),
            changing: Mutex::default(),
            saving: Mutex::default(),
            passes: Passes::default(),
            running_cores: AtomicUsize::new(cores),
        };
        for saved in registry.admin().list() {
            let profile = Profile::decode(&saved.note)
                .context("a tenant was saved by a newer release; upgrade")?;
            registry.publish(saved.space, saved.quota_bytes, profile);
        }
        Ok(registry)
    }

    pub fn admin(&self) -> TenantAdmin<'_> {
        admin_of(&self.store)
    }

    pub fn read(&self) -> RwLockReadGuard<'_, Directory> {
        self.directory.read().expect("a panic aborts")
    }

    pub fn revocations(&self) -> u64 {
        self.revocations.load(Acquire)
    }

    pub fn space_of(&self, name: &[u8]) -> Option<KeySpace> {
        Some(self.read().by_name.get(std::str::from_utf8(name).ok()?)?.tenant.space)
    }

    pub fn log_in(
        &self,
        name: &[u8],
        password: &[u8],
        current: Option<&Tenant>,
    ) -> Result<Arc<TenantLogin>, Fault> {
        let (digest, directory) = (Digest::of(&[password]), self.read());
        let entry = std::str::from_utf8(name).ok().and_then(|name| directory.by_name.get(name));
        let entry = entry.ok_or(Fault::LoginFailed)?;
        entry.log_in(Verifier::Password(digest), current).or_else(|fault| {
            let rights = self.passes.redeem(&entry.tenant, digest).ok_or(fault)?;
            Ok(self.operator_login(&entry.tenant, rights))
        })
    }

    /// Logs in a client that has proved in its TLS handshake that it holds the certificate's key.
    pub fn log_in_by_certificate(&self, certificate: Digest) -> Result<Arc<TenantLogin>, Fault> {
        let directory = self.read();
        let name = directory.names_by_certificate.get(&certificate).ok_or(Fault::LoginFailed)?;
        directory.by_name[name].log_in(Verifier::Certificate(certificate), None)
    }

    /// The tenant that has a certificate as a credential.
    pub(super) fn owner_of(&self, certificate: Digest) -> Option<String> {
        self.read().names_by_certificate.get(&certificate).cloned()
    }

    /// Logs in a connection that had this login before an upgrade, whatever the limit is now.
    pub(super) fn resume(&self, name: &str, credential_id: u32) -> Option<Arc<TenantLogin>> {
        let directory = self.read();
        let entry = directory.by_name.get(name)?;
        let mut credentials = entry.profile.credentials.iter().zip(&entry.revoked);
        entry.admit(credentials.find(|(one, _)| one.id == credential_id)?, usize::MAX).ok()
    }

    /// Makes a new or changed tenant visible to the cores.
    fn publish(&self, space: KeySpace, quota_bytes: u64, profile: Profile) {
        let directory = &mut *self.directory.write().expect("a panic aborts");
        let kept = if profile.is_suspended { &[][..] } else { &profile.credentials };
        let old = self.withdraw(directory, &profile.name, kept);
        let flag_of = |credential: &Credential| {
            let old = old.as_ref()?;
            let place = old.profile.credentials.iter().position(|other| other == credential)?;
            Some(Arc::clone(&old.revoked[place])).filter(|flag| !flag.load(Acquire))
        };
        let revoked =
            profile.credentials.iter().map(|one| flag_of(one).unwrap_or_default()).collect();
        let new = || Tenant::new(&profile.name, space, self.cores, profile.totals);
        let tenant = old.map_or_else(new, |old| old.tenant);
        let Limits { connections, operations_per_second, bytes_per_second } = profile.limits;
        tenant.connections_max.store(connections.map_or(usize::MAX, |most| most as usize), Release);
        tenant.operations.set_rate(operations_per_second);
        tenant.bytes.set_rate(bytes_per_second);
        let entry = Entry { tenant, quota_bytes, profile, revoked };
        directory
            .names_by_certificate
            .extend(entry.certificates().map(|one| (one, entry.profile.name.clone())));
        directory.by_name.insert(entry.profile.name.clone(), entry);
    }

    /// Takes a tenant out of the directory, and revokes its credentials but for those in `kept`.
    fn withdraw(
        &self,
        directory: &mut Directory,
        name: &str,
        kept: &[Credential],
    ) -> Option<Entry> {
        let entry = directory.by_name.remove(name)?;
        for digest in entry.certificates() {
            // A change to several tenants may have given it to another already.
            if directory.names_by_certificate.get(&digest).is_some_and(|owner| owner == name) {
                directory.names_by_certificate.remove(&digest);
            }
        }
        for (credential, revoked) in entry.profile.credentials.iter().zip(&entry.revoked) {
            if !kept.contains(credential) {
                revoked.store(true, Release);
                self.revocations.fetch_add(1, Release);
            }
        }
        Some(entry)
    }
}
