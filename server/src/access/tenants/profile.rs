//! What is stored of a tenant besides its quota. `docs/format.md` gives the bytes, so no field or
//! variant here may move.

use serde::{Deserialize, Serialize};

use crate::access::Digest;

const VERSION: u8 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    pub name: String,
    /// A Unix time.
    pub created_at: u64,
    pub limits: Limits,
    /// Ids only rise, so that a revoked credential's id is never reused.
    pub last_credential_id: u32,
    pub credentials: Vec<Credential>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub connections: Option<u64>,
    pub operations_per_second: Option<u64>,
    /// Counts received and sent bytes together.
    pub bytes_per_second: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    pub id: u32,
    pub created_at: u64,
    pub rights: Rights,
    pub verifier: Verifier,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Rights {
    /// Every command on the tenant's own items
    Full,
    /// All but flush_all
    NoFlush,
    /// None that changes an item
    ReadOnly,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verifier {
    Password(Digest),
    /// The digest of a client's own certificate, in DER.
    Certificate(Digest),
}

impl Profile {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(&(VERSION, self)).expect("a vector takes every write")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(&[VERSION])?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_as_documented() {
        let digest = Digest::of(&[b"password"]);
        let profile = Profile {
            name: "ab".to_owned(),
            created_at: 300,
            limits: Limits { operations_per_second: Some(9), ..Limits::default() },
            last_credential_id: 4,
            credentials: vec![Credential {
                id: 3,
                created_at: 5,
                rights: Rights::ReadOnly,
                verifier: Verifier::Certificate(digest),
            }],
        };
        let bytes =
            hex::decode(format!("01026162ac0200010900040103050201{}", digest.to_hex())).unwrap();
        assert_eq!(profile.encode(), bytes);
        assert_eq!(Profile::decode(&bytes), Some(profile));
    }
}
