//! Keys for encryption.

use std::fmt;

/// 256 secret, random bits.
#[derive(Clone, PartialEq, Eq)]
pub struct EncryptionKey(pub(crate) [u8; Self::BYTES]);

impl EncryptionKey {
    /// A key's length.
    pub const BYTES: usize = 32;

    pub(crate) fn random() -> Self {
        Self(random_bytes())
    }
}

impl From<[u8; Self::BYTES]> for EncryptionKey {
    fn from(bytes: [u8; Self::BYTES]) -> Self {
        Self(bytes)
    }
}

impl fmt::Debug for EncryptionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EncryptionKey").finish_non_exhaustive()
    }
}

pub(crate) fn random_bytes<const COUNT: usize>() -> [u8; COUNT] {
    let mut bytes = [0; COUNT];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}
