//! Creates, changes and deletes tenants. Each call blocks until it is durable, so a core must never
//! make one.

use std::sync::MutexGuard;
use std::task::Poll;
use std::time::{Duration, SystemTime};

use windrow_engine::nonblocking::{Barrier, KeySpace, Refusal};
use windrow_engine::tenants::TenantError;

use super::{Credential, Entry, Limits, Profile, Registry, Rights, Verifier};
use crate::access::Digest;

const CREDENTIALS_MAX: usize = 16;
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

/// Exclusive access for changing tenants, which one thread holds at a time.
pub struct Changes<'a> {
    registry: &'a Registry,
    _turn: MutexGuard<'a, ()>,
}

impl Registry {
    pub fn changes(&self) -> Changes<'_> {
        Changes { registry: self, _turn: self.changing.lock().expect("a panic aborts") }
    }
}

impl Changes<'_> {
    pub fn entry(&self, name: &str) -> Result<Entry, ChangeError> {
        self.registry.read().by_name.get(name).cloned().ok_or(ChangeError::NoTenant)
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
        self.clear(space)?;
        let mut profile = Profile {
            name: name.to_owned(),
            created_at: unix_time(),
            limits,
            last_credential_id: 0,
            credentials: Vec::new(),
        };
        let issued = add_credential(&mut profile, Rights::Full, None);
        self.save(space, quota_bytes, profile).map(|()| issued)
    }

    pub fn update(&self, name: &str, quota_bytes: u64, limits: Limits) -> Result<(), ChangeError> {
        let Entry { tenant, profile, .. } = self.entry(name)?;
        self.save(tenant.space, quota_bytes, Profile { limits, ..profile })
    }

    pub fn flush(&self, name: &str) -> Result<(), ChangeError> {
        self.clear(self.entry(name)?.tenant.space)
    }

    pub fn delete(&self, name: &str) -> Result<(), ChangeError> {
        let (Entry { tenant, .. }, mut barrier) = (self.entry(name)?, Barrier::default());
        self.registry.admin().remove(tenant.space, &mut barrier)?;
        let mut directory = self.registry.directory.write().expect("a panic aborts");
        self.registry.withdraw(&mut directory, name, &[]);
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
        self.registry.admin().save(space, quota_bytes, &profile.encode(), &mut barrier)?;
        self.registry.publish(space, quota_bytes, profile);
        self.reach(barrier)
    }

    fn clear(&self, space: KeySpace) -> Result<(), ChangeError> {
        let mut barrier = Barrier::default();
        loop {
            match self.registry.admin().clear(space, &mut barrier) {
                Ok(()) => return self.reach(barrier),
                Err(Refusal::Busy) => std::thread::sleep(PAUSE),
                Err(_) => return Err(TenantError::Failed.into()),
            }
        }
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
    let credential =
        Credential { id: profile.last_credential_id, created_at: unix_time(), rights, verifier };
    profile.credentials.push(credential);
    (credential, password)
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
