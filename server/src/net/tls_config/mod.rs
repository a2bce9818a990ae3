//! The server's certificates, which can be read again while it runs.

mod ciphers;
pub mod failure;
pub mod files;
mod peers;

use std::path::PathBuf;
use std::sync::{Arc, RwLock};
use std::time::Duration;

use anyhow::{Context, Result};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{ServerConfig, SupportedCipherSuite};
use x509_cert::Certificate;
use x509_cert::der::Decode;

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
    /// What the listeners ask of their clients.
    pub verify: Vec<Verify>,
    pub authorities: Option<PathBuf>,
    pub ciphers: Option<String>,
    pub resumes_sessions: bool,
    pub only_tls13: bool,
}

struct Configs {
    /// One for each kind of listener. The admin port asks for no client certificate.
    listeners: Vec<(Verify, Arc<ServerConfig>)>,
    identity: Arc<CertifiedKey>,
}

pub struct Tls {
    options: Options,
    configs: RwLock<Configs>,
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
        if options.authorities.is_none() && options.verify.contains(&Verify::IfShown) {
            tracing::warn!("clients are not asked for certificates, as there is no ssl_ca_cert");
        }
        Ok(Self { configs: RwLock::new(options.configs()?), options })
    }

    /// Reads the files again, for new connections. If that fails it logs why, and changes nothing.
    pub fn refresh(&self) -> bool {
        // The cores wait for this lock, so the old configurations are freed after its release.
        let swap =
            |new| std::mem::replace(&mut *self.configs.write().expect("a panic aborts"), new);
        let replaced = self.options.configs().map(swap);
        match &replaced {
            Ok(_) => tracing::info!("read the certificates again"),
            Err(error) => tracing::error!("keeping the old certificates: {error:#}"),
        }
        replaced.is_ok()
    }

    pub fn config(&self, verify: Verify) -> Arc<ServerConfig> {
        let configs = self.configs.read().expect("a panic aborts");
        let found = configs.listeners.iter().find(|(other, _)| *other == verify);
        Arc::clone(&found.expect("it is some listener's").1)
    }

    /// The Unix time at which the first certificate of the server's chain expires.
    pub fn expiry(&self) -> Option<Duration> {
        let identity = Arc::clone(&self.configs.read().expect("a panic aborts").identity);
        let chain = identity.cert.iter().filter_map(|der| Certificate::from_der(der).ok());
        chain.map(|one| one.tbs_certificate().validity().not_after.to_unix_duration()).min()
    }

    pub fn sees_certificates(&self) -> bool {
        self.options.authorities.is_some()
            && self.options.verify.iter().any(|&verify| verify != Verify::Never)
    }
}

impl Options {
    fn configs(&self) -> Result<Configs> {
        let chain =
            self.chain.as_deref().context("-Z needs a certificate; add -o ssl_chain_cert=FILE")?;
        let key = self.key.as_deref().unwrap_or(chain);
        let identity = Arc::new(files::identity(chain, key, self.key_is_der)?);
        let (own, provider) = (Arc::new(Arc::clone(&identity).into()), Arc::new(self.provider()?));
        let asked = [Verify::IfShown, Verify::Always].into_iter();
        let kinds = asked.filter(|verify| self.verify.contains(verify)).chain([Verify::Never]);
        let listener = |verify| Ok((verify, self.config(verify, &own, &provider)?.into()));
        Ok(Configs { listeners: kinds.map(listener).collect::<Result<_>>()?, identity })
    }

    fn config(
        &self,
        verify: Verify,
        identity: &Arc<SingleCertAndKey>,
        provider: &Arc<CryptoProvider>,
    ) -> Result<ServerConfig> {
        let clients = match (verify, self.authorities.as_deref()) {
            (Verify::Never, _) | (Verify::IfShown, None) => WebPkiClientVerifier::no_client_auth(),
            (_, path) => {
                let path = path.context(
                    "requiring clients' certificates needs their CA; add -o ssl_ca_cert=FILE",
                )?;
                let roots = files::authorities(path)?.into();
                let builder =
                    WebPkiClientVerifier::builder_with_provider(roots, Arc::clone(provider));
                if verify == Verify::IfShown { builder.allow_unauthenticated() } else { builder }
                    .build()?
            }
        };
        let versions = if self.only_tls13 { &[&TLS13][..] } else { &[&TLS13, &TLS12][..] };
        let mut config = ServerConfig::builder_with_provider(Arc::clone(provider))
            .with_protocol_versions(versions)?
            .with_client_cert_verifier(clients)
            .with_cert_resolver(Arc::<SingleCertAndKey>::clone(identity));
        if !self.resumes_sessions {
            (config.session_storage, config.send_tls13_tickets) =
                (Arc::new(NoServerSessionStorage {}), 0);
        }
        Ok(config)
    }

    fn provider(&self) -> Result<CryptoProvider> {
        let mut provider = aws_lc_rs::default_provider();
        let Some(list) = &self.ciphers else { return Ok(provider) };
        let allowed = ciphers::allowed(list)?;
        provider.cipher_suites.retain(|suite| {
            matches!(suite, SupportedCipherSuite::Tls13(_)) || allowed.contains(&suite.suite())
        });
        Ok(provider)
    }
}
