//! Creates, changes and deletes tenants. Each call blocks until it is durable, so a core must never
//! make one.

use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Release;
use std::task::Poll;
use std::time::Duration;

use windrow_engine::nonblocking::{Barrier, KeySpace, Refusal};
use windrow_engine::tenants::{SavedTenant, TenantError};

use super::{Credential, Entry, Limits, Profile, Registry, Rights, Verifier};
use crate::access::Digest;
use crate::process::clock::since_epoch;

pub const CREDENTIALS_MAX: usize = 16;
const PAUSE: Duration = Duration::from_micros(200);

/// Why a change was not made.
#[derive(Debug)]
pub enum ChangeError {
    NoTenant,
    NoCredential,
    NameTaken,
    CertificateTaken,
    TooManyCredentials(usize),
    Store(TenantError),
}

impl From<TenantError> for ChangeError {
    fn from(error: TenantError) -> Self {
        Self::Store(error)
    }
}

/// A credential that has just been made, with its password if it has one.
pub type Issued = (Credential, Option<String>);

/// A tenant as another node has it.
pub struct Wanted {
    pub name: String,
    pub quota_bytes: u64,
    pub limits: Limits,
    pub is_suspended: bool,
    pub credentials: Vec<Credential>,
}

/// A tenant's key space, quota and profile.
type Version = (KeySpace, u64, Profile);

/// Exclusive access for changing tenants, which one thread holds at a time.
pub struct Changes<'a> {
    registry: &'a Registry,
    _turn: MutexGuard<'a, ()>,
}

impl Registry {
    pub fn entry(&self, name: &str) -> Result<Entry, ChangeError> {
        self.read().by_name.get(name).cloned().ok_or(ChangeError::NoTenant)
    }

    pub fn changes(&self) -> Changes<'_> {
        Changes { registry: self, _turn: self.changing.lock().expect("a panic aborts") }
    }

    pub(super) fn try_changes(&self) -> Option<Changes<'_>> {
        Some(Changes { registry: self, _turn: self.changing.try_lock().ok()? })
    }
}

impl Changes<'_> {
    pub fn entry(&self, name: &str) -> Result<Entry, ChangeError> {
        self.registry.entry(name)
    }

    pub fn create(
        &self,
        name: &str,
        quota_bytes: u64,
        limits: Limits,
    ) -> Result<Issued, ChangeError> {
        if self.entry(name).is_ok() {
            return Err(ChangeError::NameTaken);
        }
        let space = self.registry.admin().unused_key_space()?;
        self.clear(&[space])?;
        let mut profile = Profile::new(name, limits);
        let issued = add_credential(&mut profile, Rights::Full, None);
        self.save(space, quota_bytes, profile).map(|()| issued)
    }

    pub fn update(
        &self,
        name: &str,
        quota_bytes: u64,
        limits: Limits,
        is_suspended: bool,
    ) -> Result<(), ChangeError> {
        let Entry { tenant, profile, .. } = self.entry(name)?;
        self.save(tenant.space, quota_bytes, Profile { limits, is_suspended, ..profile })
    }

    /// Creates or changes all of these tenants, or none. No name or certificate may occur twice.
    /// Returns what became of each.
    pub fn apply(&self, all: Vec<Wanted>) -> Result<Vec<(String, &'static str)>, ChangeError> {
        self.check_certificates(&all)?;
        let new = all.iter().filter(|wanted| self.entry(&wanted.name).is_err()).count();
        let mut spaces = self.registry.admin().unused_key_spaces(new)?;
        self.clear(&spaces)?;
        let (mut changed, mut outcomes) = (Vec::new(), Vec::new());
        for Wanted { name, quota_bytes, limits, is_suspended, credentials } in all {
            let old = self.entry(&name).ok();
            let base = old.as_ref().map_or(Profile::new(&name, limits), |old| old.profile.clone());
            let last_credential_id =
                credentials.iter().map(|one| one.id).fold(base.last_credential_id, u32::max);
            let profile = Profile { limits, is_suspended, credentials, last_credential_id, ..base };
            let (space, outcome) = match old {
                None => (spaces.pop(), "created"),
                Some(old) if old.quota_bytes == quota_bytes && old.profile == profile => {
                    (None, "unchanged")
                }
                Some(old) => (Some(old.tenant.space), "changed"),
            };
            changed.extend(space.map(|space| (space, quota_bytes, profile)));
            outcomes.push((name, outcome));
        }
        let mut barrier = Barrier::default();
        self.stage(changed, &mut barrier)?;
        self.reach(barrier).map(|()| outcomes)
    }

    /// A certificate may move only between the tenants that are being changed.
    fn check_certificates(&self, all: &[Wanted]) -> Result<(), ChangeError> {
        let directory = self.registry.read();
        let is_taken = |credential: &Credential| {
            let Verifier::Certificate(digest) = credential.verifier else { return false };
            let owner = directory.names_by_certificate.get(&digest);
            owner.is_some_and(|owner| all.iter().all(|wanted| wanted.name != *owner))
        };
        let any = all.iter().flat_map(|wanted| &wanted.credentials).any(is_taken);
        if any { Err(ChangeError::CertificateTaken) } else { Ok(()) }
    }

    pub fn flush(&self, name: &str) -> Result<(), ChangeError> {
        self.clear(&[self.entry(name)?.tenant.space])
    }

    pub fn delete(&self, name: &str) -> Result<(), ChangeError> {
        let (Entry { tenant, .. }, mut barrier) = (self.entry(name)?, Barrier::default());
        self.registry.admin().remove(tenant.space, &mut barrier)?;
        let mut directory = self.registry.directory.write().expect("a panic aborts");
        self.registry.withdraw(&mut directory, name, &[]);
        tenant.is_deleted.store(true, Release);
        self.registry.revocations.fetch_add(1, Release);
        tenant.counters.iter().for_each(|counters| directory.retired.add_all(counters));
        drop(directory);
        self.reach(barrier)
    }

    /// Adds a credential for a client's certificate, or with a new password if there is no
    /// certificate.
    pub fn issue(
        &self,
        name: &str,
        rights: Rights,
        certificate: Option<Digest>,
    ) -> Result<Issued, ChangeError> {
        let Entry { tenant, quota_bytes, mut profile, .. } = self.entry(name)?;
        if profile.credentials.len() == CREDENTIALS_MAX {
            return Err(ChangeError::TooManyCredentials(CREDENTIALS_MAX));
        }
        if certificate
            .is_some_and(|one| self.registry.read().names_by_certificate.contains_key(&one))
        {
            return Err(ChangeError::CertificateTaken);
        }
        let issued = add_credential(&mut profile, rights, certificate);
        self.save(tenant.space, quota_bytes, profile).map(|()| issued)
    }

    pub fn revoke(&self, name: &str, id: u32) -> Result<(), ChangeError> {
        let Entry { tenant, quota_bytes, mut profile, .. } = self.entry(name)?;
        let place = profile.credentials.iter().position(|credential| credential.id == id);
        profile.credentials.remove(place.ok_or(ChangeError::NoCredential)?);
        self.save(tenant.space, quota_bytes, profile)
    }

    fn save(&self, space: KeySpace, quota_bytes: u64, profile: Profile) -> Result<(), ChangeError> {
        let mut barrier = Barrier::default();
        self.stage(vec![(space, quota_bytes, profile)], &mut barrier)?;
        self.reach(barrier)
    }

    /// Puts these versions into effect. They are durable once `barrier` is reached.
    pub(super) fn stage(
        &self,
        all: Vec<Version>,
        barrier: &mut Barrier,
    ) -> Result<(), TenantError> {
        let saved = |&(space, quota_bytes, ref profile): &Version| SavedTenant {
            space,
            quota_bytes,
            note: profile.encode().into(),
        };
        if !all.is_empty() {
            self.registry.admin().save_all(&all.iter().map(saved).collect::<Vec<_>>(), barrier)?;
        }
        for (space, quota_bytes, profile) in all {
            self.registry.publish(space, quota_bytes, profile);
        }
        Ok(())
    }

    fn clear(&self, mut spaces: &[KeySpace]) -> Result<(), ChangeError> {
        let mut barrier = Barrier::default();
        while let [space, rest @ ..] = spaces {
            match self.registry.admin().clear(*space, &mut barrier) {
                Ok(()) => spaces = rest,
                Err(Refusal::Busy) => std::thread::sleep(PAUSE),
                Err(_) => return Err(TenantError::Failed.into()),
            }
        }
        self.reach(barrier)
    }

    fn reach(&self, mut barrier: Barrier) -> Result<(), ChangeError> {
        loop {
            match self.registry.admin().reached(&mut barrier) {
                Poll::Ready(outcome) => return outcome.map_err(|_| TenantError::Failed.into()),
                Poll::Pending => std::thread::sleep(PAUSE),
            }
        }
    }
}

fn add_credential(profile: &mut Profile, rights: Rights, certificate: Option<Digest>) -> Issued {
    let password = Digest::generate_secret();
    let (verifier, password) = match certificate {
        Some(digest) => (Verifier::Certificate(digest), None),
        None => (Verifier::Password(Digest::of(&[password.as_bytes()])), Some(password)),
    };
    profile.last_credential_id += 1;
    let credential = Credential {
        id: profile.last_credential_id,
        created_at: since_epoch().as_secs(),
        rights,
        verifier,
    };
    profile.credentials.push(credential);
    (credential, password)
}
