//! Reads certificates and private keys. No message passes on a parser's own, which may quote a key.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustls::RootCertStore;
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::pem::{Error, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use crate::text_file::{normalize, read_exactly};

/// A system's bundle of authorities is about a tenth of this.
const FILE_BYTES_MAX: usize = 8 << 20;

/// A certificate with its chain, and its private key.
pub fn identity(chain_path: &Path, key_path: &Path, key_is_der: bool) -> Result<CertifiedKey> {
    let (chain, key) = (certificates(chain_path)?, private_key(key_path, key_is_der)?);
    let (chain_name, key_name) = (chain_path.display(), key_path.display());
    let key = any_supported_type(&key).ok().with_context(|| {
        format!(
            "the key in {key_name} is of a kind or size that rustls lacks; use RSA of 2048 to 8192 \
             bits, ECDSA on P-256, P-384 or P-521, or Ed25519"
        )
    })?;
    // rustls compares the keys only in X.509 version 3, but reads an authority of version 1 too.
    let mut parsed = RootCertStore::empty();
    parsed.add(chain[0].clone()).map_err(|cause| {
        anyhow!("the first certificate in {chain_name} cannot be parsed ({cause}); issue it again")
    })?;
    let certified = &parsed.roots[0].subject_public_key_info;
    ensure!(
        key.public_key().is_none_or(|public| public.ends_with(certified)),
        "the key in {key_name} does not match the first certificate in {chain_name}; name that \
         certificate's key, and put it before its authorities"
    );
    Ok(CertifiedKey::new(chain, key))
}

/// The certificate authorities in a PEM file.
pub fn authorities(path: &Path) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    let (added, _) = roots.add_parsable_certificates(certificates(path)?);
    ensure!(
        added > 0,
        "{} holds no certificate that is usable as a CA certificate",
        path.display()
    );
    Ok(roots)
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let (text, name) = (normalize(&read(path)?), path.display());
    let found: Option<Vec<_>> = CertificateDer::pem_slice_iter(&text).map(Result::ok).collect();
    let found = found.with_context(|| format!("the PEM in {name} is cut short or garbled"))?;
    ensure!(
        !found.is_empty(),
        "{name} holds no certificate in PEM; `openssl x509 -in FILE` converts other forms"
    );
    Ok(found)
}

fn private_key(path: &Path, is_der: bool) -> Result<PrivateKeyDer<'static>> {
    let (bytes, name) = (read(path)?, path.display());
    let (text, der) = (normalize(&bytes), PrivateKeyDer::try_from(bytes));
    // Both of OpenSSL's forms of an encrypted key have this word in their first lines.
    let is_encrypted = ["BEGIN ENCRYPTED", "4,ENCRYPTED"]
        .iter()
        .any(|mark| memchr::memmem::find(&text, mark.as_bytes()).is_some());
    match (PrivateKeyDer::from_pem_slice(&text), der) {
        (_, Ok(key)) if is_der => Ok(key),
        (Ok(key), _) if !is_der => Ok(key),
        (Ok(_), _) => bail!("the key in {name} is in PEM; leave ssl_keyformat out"),
        (_, Ok(_)) => bail!("the key in {name} is in DER; convert it, or add -o ssl_keyformat=2"),
        _ if is_encrypted => {
            bail!("the key in {name} is encrypted; `openssl pkey -in FILE` removes its passphrase")
        }
        (Err(Error::NoItemsFound), _) => {
            bail!("{name} holds no unencrypted private key; add it there, or name its own file")
        }
        (Err(_), _) => bail!("the PEM in {name} is cut short or garbled"),
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    read_exactly(path, FILE_BYTES_MAX).with_context(|| format!("cannot read {}", path.display()))
}
