//! The keys of an open store that is encrypted, and each core's use of them.
//!
//! ```text
//! master key ─┬─► superblock:  the hash's secret, and the store's data key ─► records
//!             └─► catalog:     each tenant's data key ─► that tenant's records
//! ```

use std::cell::{Ref, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::Record;
use crate::base::ids::TenantId;
use crate::base::key::EncryptionKey;
use crate::format::catalog::Entries;
use crate::format::cipher::{Cipher, Nonces, PREFIX_BYTES};
use crate::format::record::RecordHeader;
use crate::format::secret::{Unwrapped, Wrapped};

type TenantKeys = BTreeMap<TenantId, (EncryptionKey, Arc<Cipher>)>;

pub(crate) struct Keyring {
    pub master: Cipher,
    pub secrets: Unwrapped,
    /// The secrets as this run's superblocks have them.
    pub wrapped: Wrapped,
    /// The old master key was needed to open the store.
    pub is_rotating: bool,
    data: Cipher,
    tenants: Mutex<Arc<TenantKeys>>,
    /// Rises with each change to `tenants`, so that a core can keep a copy and take no lock.
    version: AtomicU64,
}

impl Keyring {
    pub fn new(master: Cipher, secrets: Unwrapped, is_rotating: bool) -> Self {
        let (wrapped, data) = (secrets.wrap(&master), Cipher::new(&secrets.data_key));
        let (tenants, version) = Default::default();
        Self { master, secrets, wrapped, is_rotating, data, tenants, version }
    }

    /// Takes the tenants' keys from the catalog, and forgets all others.
    pub fn set_tenants(&self, entries: &Entries) {
        let tenants = &mut *self.tenants.lock();
        let keys = entries.iter().filter_map(|(&id, entry)| Some((id, entry.key.as_ref()?)));
        let keep = |(id, key): (TenantId, &EncryptionKey)| {
            let known = tenants.get(&id).filter(|(own, _)| own == key).cloned();
            (id, known.unwrap_or_else(|| (key.clone(), Cipher::new(key).into())))
        };
        *tenants = Arc::new(keys.map(keep).collect());
        self.version.fetch_add(1, Ordering::Release);
    }
}

pub(crate) struct CoreKeys {
    keyring: Arc<Keyring>,
    tenants: RefCell<(u64, Arc<TenantKeys>)>,
    nonces: RefCell<Nonces>,
}

impl CoreKeys {
    pub fn new(keyring: Arc<Keyring>) -> Self {
        Self { keyring, tenants: RefCell::default(), nonces: Nonces::new().into() }
    }

    /// Whether a record in the clear may be the store's own.
    pub fn is_converting(&self) -> bool {
        self.keyring.secrets.is_converting
    }

    /// The encrypted form of a record, in `buffer`. None if its tenant has no key.
    pub fn encrypt<'a>(&self, record: Record<'a>, buffer: &'a mut Vec<u8>) -> Option<Record<'a>> {
        buffer.clear();
        let parts = [&record.hash.to_bytes()[..], &[0; PREFIX_BYTES], record.key, record.value];
        parts.into_iter().for_each(|part| buffer.extend_from_slice(part));
        let header = RecordHeader { is_encrypted: true, ..record.header };
        let nonces = &mut self.nonces.borrow_mut();
        self.with_cipher(header.tenant, |cipher| cipher.encrypt_body(nonces, &header, buffer))?;
        let (key, value) = buffer.split_at(buffer.len() - record.value.len());
        Some(Record { header: header.with_value(value), key, value, ..record })
    }

    /// Decrypts a whole record. Returns false if it is not authentic, or its tenant's key is gone.
    pub fn decrypt(&self, header: &RecordHeader, record: &mut [u8]) -> bool {
        self.with_cipher(header.tenant, |cipher| cipher.decrypt_record(header, record))
            == Some(true)
    }

    fn with_cipher<T>(&self, tenant: TenantId, work: impl FnOnce(&Cipher) -> T) -> Option<T> {
        match tenant.is_tenant() {
            true => self.tenants().get(&tenant).map(|(_, cipher)| work(cipher)),
            false => Some(work(&self.keyring.data)),
        }
    }

    fn tenants(&self) -> Ref<'_, TenantKeys> {
        let version = self.keyring.version.load(Ordering::Acquire);
        if self.tenants.borrow().0 != version {
            self.tenants.replace((version, Arc::clone(&self.keyring.tenants.lock())));
        }
        Ref::map(self.tenants.borrow(), |(_, keys)| &**keys)
    }
}
