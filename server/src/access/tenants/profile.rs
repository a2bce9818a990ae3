//! What is stored of a tenant besides its quota. `docs/format.md` gives the bytes, so no field or
//! variant here may move.

use serde::{Deserialize, Serialize};

use crate::access::Digest;

const VERSION: u8 = 2;
/// What a profile of version 1 lacks: it is not suspended, and its totals are zero.
const SINCE_VERSION_1: [u8; 7] = [0; 7];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    pub name: String,
    /// A Unix time.
    pub created_at: u64,
    pub limits: Limits,
    /// Ids only rise, so that a revoked credential's id is never reused.
    pub last_credential_id: u32,
    pub credentials: Vec<Credential>,
    /// Nobody can log in, and the items stay.
    pub is_suspended: bool,
    pub totals: Totals,
}

/// What a tenant has asked of this node since it was created.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub gets: u64,
    pub hits: u64,
    pub sets: u64,
    /// Deletes, touches, and changes to counters.
    pub others: u64,
    pub received_bytes: u64,
    pub sent_bytes: u64,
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
    pub fn new(name: &str, limits: Limits) -> Self {
        Self {
            name: name.to_owned(),
            created_at: crate::process::clock::since_epoch().as_secs(),
            limits,
            last_credential_id: 0,
            credentials: Vec::new(),
            is_suspended: false,
            totals: Totals::default(),
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(&(VERSION, self)).expect("a vector takes every write")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        match bytes.split_first()? {
            (1, fields) => postcard::from_bytes(&[fields, &SINCE_VERSION_1].concat()).ok(),
            (&VERSION, fields) => postcard::from_bytes(fields).ok(),
            _ => None,
        }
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
            is_suspended: true,
            totals: Totals {
                gets: 1,
                hits: 2,
                sets: 3,
                others: 4,
                received_bytes: 5,
                sent_bytes: 6,
            },
        };
        let fields = format!("026162ac0200010900040103050201{}", digest.to_hex());
        let bytes = hex::decode(format!("02{fields}01010203040506")).unwrap();
        assert_eq!(profile.encode(), bytes);
        assert_eq!(Profile::decode(&bytes).as_ref(), Some(&profile));
        let old = Profile { is_suspended: false, totals: Totals::default(), ..profile };
        assert_eq!(Profile::decode(&hex::decode(format!("01{fields}")).unwrap()), Some(old));
    }
}
