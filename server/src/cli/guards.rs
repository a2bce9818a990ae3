//! The flags for authentication, TLS, tenants and the admin port.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use windrow_engine::Store;

use super::read_text;
use crate::access::{Access, Users};
use crate::protocol::Protocol;
use crate::tenants::Registry;
use crate::tls::{self, Tls, Verify};

/// Where memcached looks for the users of `-S` too.
const SASL_FILE_VARIABLE: &str = "MEMCACHED_SASL_PWDB";
const TOKEN_VARIABLE: &str = "WINDROW_ADMIN_TOKEN";

#[derive(Debug, Args)]
pub struct Guards {
    /// Require a login on the text protocols, from this file of name:password lines
    #[arg(short = 'Y', long, value_name = "FILE", conflicts_with = "tenants")]
    auth_file: Option<PathBuf>,

    /// Require SASL PLAIN on the binary protocol, from the file in $MEMCACHED_SASL_PWDB or of -Y
    #[arg(short = 'S', long)]
    enable_sasl: bool,

    /// Speak TLS, with the files of -o ssl_chain_cert and ssl_key
    #[arg(short = 'Z', long)]
    enable_ssl: bool,

    /// Share the cache out among tenants, who log in as for -Y or -S
    #[arg(long, conflicts_with = "disable_evictions")]
    pub tenants: bool,

    /// Serve health checks, metrics, the dashboard and the tenants' API on this address
    #[arg(long, value_name = "HOST:PORT")]
    pub admin: Option<String>,

    #[command(flatten)]
    pub token: TokenSource,
}

#[derive(Debug, Args)]
pub struct TokenSource {
    /// The file that holds the admin API's bearer token [default: $WINDROW_ADMIN_TOKEN]
    #[arg(long, value_name = "FILE")]
    admin_token_file: Option<PathBuf>,
}

impl TokenSource {
    pub const ADVICE: &str = "set WINDROW_ADMIN_TOKEN, or give --admin-token-file";

    pub fn read(&self) -> Result<Option<String>> {
        let text = match (&self.admin_token_file, std::env::var_os(TOKEN_VARIABLE)) {
            (Some(path), _) => read_text(path)
                .with_context(|| format!("cannot read the admin token in {}", path.display()))?,
            (None, Some(text)) => text.to_string_lossy().into_owned(),
            (None, None) => return Ok(None),
        };
        let token = text.trim();
        ensure!(
            !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()),
            "the admin token must be one word of ASCII; make one with `openssl rand -hex 20`"
        );
        Ok(Some(token.to_owned()))
    }
}

impl Guards {
    /// Whether a client can reach the cache only over a connection.
    pub(super) fn excludes_udp(&self) -> bool {
        self.by_set() || self.by_sasl() || self.enable_ssl
    }

    /// The only protocol that a client could log in on, if there is but one.
    pub(super) fn protocol(&self) -> Option<Protocol> {
        match (self.by_set(), self.by_sasl()) {
            (true, false) => Some(Protocol::Text),
            (false, true) => Some(Protocol::Binary),
            _ => None,
        }
    }

    pub fn users(&self) -> Result<Users> {
        let mut users = Users::default();
        let for_sasl =
            std::env::var_os(SASL_FILE_VARIABLE).filter(|_| self.enable_sasl && !self.tenants);
        ensure!(
            !self.enable_sasl || self.tenants || for_sasl.is_some() || self.auth_file.is_some(),
            "-S has no users, as windrow reads no sasldb; name a file of name:password lines in {SASL_FILE_VARIABLE}"
        );
        let files = self.auth_file.clone().into_iter().chain(for_sasl.map(PathBuf::from));
        files.into_iter().try_for_each(|path| users.add_file(&path))?;
        Ok(users)
    }

    pub fn access(&self, users: Users, store: &Store, cores: usize) -> Result<Access> {
        let tenants = self.tenants.then(|| Registry::load(store, cores)).transpose()?;
        Ok(Access { by_set: self.by_set(), by_sasl: self.by_sasl(), users, tenants })
    }

    pub(super) fn tls<'a>(
        &self,
        given: impl Iterator<Item = &'a TlsOption>,
    ) -> Result<Option<Tls>> {
        let (mut options, mut any) = (tls::Options::default(), false);
        for option in given {
            any = true;
            match option.clone() {
                TlsOption::Chain(path) => options.chain = Some(path),
                TlsOption::Key(path) => options.key = Some(path),
                TlsOption::KeyIsDer(is) => options.key_is_der = is,
                TlsOption::Verify(verify) => options.verify = verify,
                TlsOption::Authorities(path) => options.authorities = Some(path),
                TlsOption::Ciphers(list) => options.ciphers = Some(list),
                TlsOption::SessionCache => options.resumes_sessions = true,
                TlsOption::OnlyTls13(only) => options.only_tls13 = only,
            }
        }
        // To go on would leave a server open that its operator believes is guarded.
        ensure!(self.enable_ssl || !any, "the -o ssl_ options have no effect without -Z; add it");
        self.enable_ssl.then(|| Tls::load(options)).transpose()
    }

    fn by_set(&self) -> bool {
        self.auth_file.is_some() || self.tenants
    }

    fn by_sasl(&self) -> bool {
        self.enable_sasl || self.tenants
    }
}

/// One of `-o ssl_*`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TlsOption {
    Chain(PathBuf),
    Key(PathBuf),
    KeyIsDer(bool),
    Verify(Verify),
    Authorities(PathBuf),
    Ciphers(String),
    SessionCache,
    OnlyTls13(bool),
}

impl TlsOption {
    /// None if `name` is not one of them.
    pub(super) fn parse(name: &str, value: &str) -> Option<Result<Self, String>> {
        let advise = |advice: &str| Err(advice.to_owned());
        Some(match (name, value.to_ascii_lowercase().as_str()) {
            ("ssl_chain_cert" | "ssl_key" | "ssl_ca_cert", "") => advise("give it a file"),
            ("ssl_chain_cert", _) => Ok(Self::Chain(value.into())),
            ("ssl_key", _) => Ok(Self::Key(value.into())),
            ("ssl_ca_cert", _) => Ok(Self::Authorities(value.into())),
            ("ssl_keyformat", format @ ("1" | "pem" | "2" | "der")) => {
                Ok(Self::KeyIsDer(matches!(format, "2" | "der")))
            }
            ("ssl_keyformat", _) => advise("give PEM or DER"),
            ("ssl_verify_mode", "0") => Ok(Self::Verify(Verify::Never)),
            ("ssl_verify_mode", "1") => Ok(Self::Verify(Verify::IfShown)),
            ("ssl_verify_mode", "2" | "3") => Ok(Self::Verify(Verify::Always)),
            ("ssl_verify_mode", _) => advise("give 0 (none), 1 (request) or 2 (require)"),
            ("ssl_ciphers", _) => Ok(Self::Ciphers(value.to_owned())),
            ("ssl_session_cache", _) => Ok(Self::SessionCache),
            ("ssl_min_version", "0" | "1" | "2" | "tlsv1.0" | "tlsv1.1" | "tlsv1.2") => {
                Ok(Self::OnlyTls13(false))
            }
            ("ssl_min_version", "3" | "tlsv1.3") => Ok(Self::OnlyTls13(true)),
            ("ssl_min_version", _) => advise("give 2 (TLS 1.2) or 3 (TLS 1.3)"),
            _ => return None,
        })
    }
}
