//! The server's certificates, which can be read again while it runs.

use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};

use anyhow::{Context, Result, ensure};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::version::{TLS12, TLS13};
use rustls::{CipherSuite, RootCertStore, ServerConfig, SupportedCipherSuite};

/// OpenSSL's names for the supported cipher suites of TLS 1.2.
const CIPHERS: [(&str, CipherSuite); 6] = [
    ("ECDHE-ECDSA-AES128-GCM-SHA256", CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256),
    ("ECDHE-ECDSA-AES256-GCM-SHA384", CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384),
    ("ECDHE-ECDSA-CHACHA20-POLY1305", CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256),
    ("ECDHE-RSA-AES128-GCM-SHA256", CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256),
    ("ECDHE-RSA-AES256-GCM-SHA384", CipherSuite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384),
    ("ECDHE-RSA-CHACHA20-POLY1305", CipherSuite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256),
];
/// OpenSSL's keywords that include all of those suites.
const ALL_CIPHERS: [&str; 3] = ["ALL", "DEFAULT", "HIGH"];

/// Whether clients must show a certificate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Verify {
    #[default]
    Never,
    IfShown,
    Always,
}

/// memcached's `-o ssl_*`.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub chain: Option<PathBuf>,
    /// The private key's file. By default the key is in the chain's file.
    pub key: Option<PathBuf>,
    pub key_is_der: bool,
    pub verify: Verify,
    pub authorities: Option<PathBuf>,
    pub ciphers: Option<String>,
    pub resumes_sessions: bool,
    pub only_tls13: bool,
}

pub struct Tls {
    options: Options,
    /// The configuration for clients, and the one for the admin port, which asks for no client
    /// certificate.
    configs: RwLock<[Arc<ServerConfig>; 2]>,
}

impl Tls {
    /// The memory of one TLS connection, apart from the buffers that its core counts.
    pub const CONNECTION_BYTES: u64 = 20 << 10;

    pub fn load(mut options: Options) -> Result<Self> {
        // A daemon changes its working folder, so relative paths would break at a refresh.
        for path in
            [&mut options.chain, &mut options.key, &mut options.authorities].into_iter().flatten()
        {
            *path = std::path::absolute(&path)
                .with_context(|| format!("cannot find {}", path.display()))?;
        }
        Ok(Self { configs: RwLock::new(options.configs()?), options })
    }

    /// Reads the files again, for new connections. If that fails it logs why, and changes nothing.
    pub fn refresh(&self) -> bool {
        let configs = self.options.configs();
        let replaced =
            configs.map(|configs| *self.configs.write().expect("a panic aborts") = configs);
        match &replaced {
            Ok(()) => tracing::info!("read the certificates again"),
            Err(error) => tracing::error!("keeping the old certificates: {error:#}"),
        }
        replaced.is_ok()
    }

    pub fn for_clients(&self) -> Arc<ServerConfig> {
        Arc::clone(&self.configs.read().expect("a panic aborts")[0])
    }

    pub fn for_admin(&self) -> Arc<ServerConfig> {
        Arc::clone(&self.configs.read().expect("a panic aborts")[1])
    }

    pub fn sees_certificates(&self) -> bool {
        self.options.verify != Verify::Never
    }
}

impl Options {
    fn configs(&self) -> Result<[Arc<ServerConfig>; 2]> {
        Ok([self.config(self.verify)?.into(), self.config(Verify::Never)?.into()])
    }

    fn config(&self, verify: Verify) -> Result<ServerConfig> {
        let chain_path =
            self.chain.as_deref().context("-Z needs a certificate; add -o ssl_chain_cert=FILE")?;
        let (chain, key_path) =
            (certificates(chain_path)?, self.key.as_deref().unwrap_or(chain_path));
        let key = std::fs::read(key_path)
            .with_context(|| format!("cannot read {}", key_path.display()))?;
        // A parser's own message may quote the key.
        let key = if self.key_is_der {
            PrivateKeyDer::try_from(key).ok()
        } else {
            PrivateKeyDer::from_pem_slice(&key).ok()
        };
        let key = key.with_context(|| {
            format!(
                "{} holds no unencrypted private key; name one with -o ssl_key=FILE",
                key_path.display()
            )
        })?;

        let provider = Arc::new(self.provider()?);
        let clients = if verify == Verify::Never {
            WebPkiClientVerifier::no_client_auth()
        } else {
            let path = self
                .authorities
                .as_deref()
                .context("ssl_verify_mode needs the clients' CA; add -o ssl_ca_cert=FILE")?;
            let builder = WebPkiClientVerifier::builder_with_provider(
                authorities(path)?.into(),
                Arc::clone(&provider),
            );
            if verify == Verify::IfShown { builder.allow_unauthenticated() } else { builder }
                .build()?
        };
        let versions = if self.only_tls13 { &[&TLS13][..] } else { &[&TLS13, &TLS12][..] };
        let builder =
            ServerConfig::builder_with_provider(provider).with_protocol_versions(versions)?;
        let mut config = builder
            .with_client_cert_verifier(clients)
            .with_single_cert(chain, key)
            .with_context(|| {
                format!(
                    "the key in {} does not match the certificate in {}",
                    key_path.display(),
                    chain_path.display()
                )
            })?;
        if !self.resumes_sessions {
            (config.session_storage, config.send_tls13_tickets) =
                (Arc::new(NoServerSessionStorage {}), 0);
        }
        Ok(config)
    }

    /// As in OpenSSL, the list of ciphers applies to TLS 1.2 alone.
    fn provider(&self) -> Result<CryptoProvider> {
        let mut provider = aws_lc_rs::default_provider();
        let Some(list) = &self.ciphers else { return Ok(provider) };
        let names = |wanted: &str| list.split([':', ' ']).any(|word| word == wanted);
        let allowed = |name: &str| {
            (names(name) || ALL_CIPHERS.into_iter().any(names)) && !names(&format!("!{name}"))
        };
        ensure!(
            CIPHERS.iter().any(|(name, _)| allowed(name)),
            "ssl_ciphers names no supported cipher; choose among {}",
            CIPHERS.map(|(name, _)| name).join(":")
        );
        provider.cipher_suites.retain(|suite| {
            matches!(suite, SupportedCipherSuite::Tls13(_))
                || CIPHERS.iter().any(|&(name, id)| id == suite.suite() && allowed(name))
        });
        Ok(provider)
    }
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
    let text = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let found: Option<Vec<_>> = CertificateDer::pem_slice_iter(&text).map(Result::ok).collect();
    found
        .filter(|found| !found.is_empty())
        .with_context(|| format!("{} holds no certificate in PEM", path.display()))
}
