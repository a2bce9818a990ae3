//! The hashes that are kept in place of passwords, tokens and certificates.

use std::fmt;

use aws_lc_rs::digest::{Context, SHA256};
use aws_lc_rs::rand::{SecureRandom, SystemRandom};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

/// A SHA-256 hash, which is compared in constant time and never logged.
///
/// The secrets whose digests are stored are 160 random bits, which no search can find, so a slow
/// hash would only slow logins.
#[derive(Clone, Copy, Eq, Serialize, Deserialize)]
pub struct Digest([u8; 32]);

impl Digest {
    /// Hashes the concatenation of `parts`.
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut context = Context::new(&SHA256);
        parts.iter().for_each(|part| context.update(part));
        Self(context.finish().as_ref().try_into().expect("SHA-256 gives 32 bytes"))
    }

    /// Generates 160 random bits, in hexadecimal.
    pub fn generate_secret() -> String {
        let mut bytes = [0; 20];
        SystemRandom::new().fill(&mut bytes).expect("the kernel gives random bytes");
        hex::encode(bytes)
    }

    /// A short name for something public.
    pub fn prefix(self) -> u64 {
        u64::from_le_bytes(*self.0.first_chunk().expect("8 of 32 bytes"))
    }

    pub fn from_hex(text: &str) -> Option<Self> {
        hex::FromHex::from_hex(text).ok().map(Self)
    }

    /// Use this only for something public, such as a certificate, or for a generated secret.
    pub fn to_hex(self) -> String {
        hex::encode(self.0)
    }
}

impl PartialEq for Digest {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl std::hash::Hash for Digest {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Digest")
    }
}
