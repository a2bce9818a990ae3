//! A store's secrets, as its superblocks have them: in the clear, or wrapped with a master key.

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::cipher::{Cipher, Nonces, PREFIX_BYTES};
use crate::base::key::EncryptionKey;

/// The secret of the key hash.
pub(crate) type HashSecret = [u8; 16];
/// What all drives of a store have in common. Encrypting the store does not change it.
pub(crate) type StoreId = [u8; 16];

pub(super) const WRAPPED_BYTES: usize =
    PREFIX_BYTES + size_of::<HashSecret>() + EncryptionKey::BYTES + 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Secret {
    Clear(HashSecret),
    Wrapped(Wrapped),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Wrapped {
    pub(super) id: StoreId,
    pub(super) message: Vec<u8>,
}

/// The secrets of an encrypted store.
#[derive(Clone)]
pub(crate) struct Unwrapped {
    pub hash_secret: HashSecret,
    /// The data key of every record that is no tenant's.
    pub data_key: EncryptionKey,
    /// Some of the store may still be in the clear.
    pub is_converting: bool,
}

impl Secret {
    pub fn store_id(&self) -> StoreId {
        match self {
            Self::Clear(secret) => id_of(secret),
            Self::Wrapped(wrapped) => wrapped.id,
        }
    }

    pub fn wrapped(&self) -> Option<&Wrapped> {
        if let Self::Wrapped(wrapped) = self { Some(wrapped) } else { None }
    }
}

fn id_of(secret: &HashSecret) -> StoreId {
    *digest(&SHA256, secret).as_ref().first_chunk().expect("16 of 32 bytes")
}

impl Unwrapped {
    /// With a new data key.
    pub fn new(hash_secret: HashSecret, is_converting: bool) -> Self {
        Self { hash_secret, data_key: EncryptionKey::random(), is_converting }
    }

    pub fn wrap(&self, master: &Cipher) -> Wrapped {
        let Self { hash_secret, data_key, is_converting } = self;
        let parts: [&[u8]; 4] =
            [&[0; PREFIX_BYTES], hash_secret, &data_key.0, &[(*is_converting).into()]];
        let (id, mut message) = (id_of(hash_secret), parts.concat());
        master.encrypt(&mut Nonces::new(), &id, &mut message);
        Wrapped { id, message }
    }
}

impl Wrapped {
    pub fn open(&self, master: &Cipher) -> Option<Unwrapped> {
        let mut message = self.message.clone();
        let (&hash_secret, rest) = master.decrypt(&self.id, &mut message)?.split_first_chunk()?;
        let (&data_key, rest) = rest.split_first_chunk()?;
        Some(Unwrapped { hash_secret, data_key: data_key.into(), is_converting: rest != [0] })
    }
}
