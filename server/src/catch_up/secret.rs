//! The secret that the nodes of a fleet share, and the proofs that they have it.

use std::path::{Path, PathBuf};
use std::sync::RwLock;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::hmac;
use serde::Serialize;

use crate::access::Digest;
use crate::text_file::read_text;

/// Whoever overhears a proof can try secrets against it at leisure.
const SECRET_BYTES_MIN: usize = 16;

pub type Proof = [u8; 32];

/// Without a file it is empty, which anyone can prove.
pub struct Secret {
    path: Option<PathBuf>,
    key: RwLock<hmac::Key>,
}

/// What both sides' proofs are bound to.
#[derive(Serialize)]
pub struct Handshake {
    pub answerers_nonce: u64,
    pub askers_nonce: [u64; 2],
    /// A relay that ends TLS has another certificate, so it cannot pass the proofs on.
    pub certificate: Option<Digest>,
}

#[derive(Clone, Copy, Serialize)]
pub enum Role {
    Asker,
    Answerer,
}

impl Secret {
    pub fn load(path: Option<&Path>) -> Result<Self> {
        // A daemon changes its working folder, so a relative path would break at a reload.
        let path = path.map(std::path::absolute).transpose();
        let path = path.context("give --cluster-secret a file")?;
        let key =
            path.as_deref().map_or_else(|| Ok(hmac::Key::new(hmac::HMAC_SHA256, b"")), read)?;
        Ok(Self { path, key: RwLock::new(key) })
    }

    /// Reads its file again, for new links. If that fails it logs why, and changes nothing.
    pub fn reload(&self) {
        match self.path.as_deref().map(read) {
            Some(Ok(key)) => {
                *self.key.write().expect("a panic aborts") = key;
                tracing::info!("read the cluster's secret again");
            }
            Some(Err(error)) => tracing::error!("keeping the cluster's old secret: {error:#}"),
            None => {}
        }
    }

    pub fn prove(&self, role: Role, handshake: &Handshake) -> Proof {
        let tag = hmac::sign(&self.key.read().expect("a panic aborts"), &message(role, handshake));
        tag.as_ref().try_into().expect("SHA-256 gives 32 bytes")
    }

    pub fn verifies(&self, role: Role, handshake: &Handshake, proof: &Proof) -> bool {
        let key = self.key.read().expect("a panic aborts");
        hmac::verify(&key, &message(role, handshake), proof).is_ok()
    }
}

fn message(role: Role, handshake: &Handshake) -> Vec<u8> {
    postcard::to_allocvec(&("windrow peer", role, handshake)).expect("a vector grows")
}

fn read(path: &Path) -> Result<hmac::Key> {
    let name = path.display();
    let text = read_text(path).with_context(|| format!("cannot read the secret in {name}"))?;
    let secret = text.trim();
    ensure!(
        secret.len() >= SECRET_BYTES_MIN && secret.bytes().all(|byte| byte.is_ascii_graphic()),
        "the secret in {name} must be one word of {SECRET_BYTES_MIN} or more ASCII characters; make \
         one with `openssl rand -hex 20`"
    );
    Ok(hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_only_for_its_secret_its_role_and_its_handshake() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "\u{feff}0123456789abcdef\r\n").unwrap();
        let secret = Secret::load(Some(file.path())).unwrap();
        let handshake = Handshake { answerers_nonce: 1, askers_nonce: [2, 3], certificate: None };
        let proof = secret.prove(Role::Asker, &handshake);
        assert!(secret.verifies(Role::Asker, &handshake, &proof));
        assert!(!secret.verifies(Role::Answerer, &handshake, &proof));
        assert!(!Secret::load(None).unwrap().verifies(Role::Asker, &handshake, &proof));
        for other in [
            Handshake { answerers_nonce: 4, ..handshake },
            Handshake { askers_nonce: [2, 4], ..handshake },
            Handshake { certificate: Some(Digest::of(&[])), ..handshake },
        ] {
            assert!(!secret.verifies(Role::Asker, &other, &proof));
        }
    }
}
