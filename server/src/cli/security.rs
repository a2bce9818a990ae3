//! The flags for authentication, TLS, tenants and the admin port.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use windrow_engine::nonblocking::Store;

use crate::access::tenants::Registry;
use crate::access::{Access, PasswordFile, Role, TokenSource, Tokens, Users};
use crate::protocol::Protocol;

/// The variable that names the users of `-S`, as in memcached.
const SASL_FILE_VARIABLE: &str = "MEMCACHED_SASL_PWDB";

#[derive(Debug, Args)]
pub struct SecurityOptions {
    /// Require a login on the text protocols, from this file of name:password lines
    #[arg(short = 'Y', long, value_name = "FILE", conflicts_with = "tenants")]
    auth_file: Option<PathBuf>,

    /// Require SASL PLAIN on the binary protocol, from the file in $MEMCACHED_SASL_PWDB or of -Y
    #[arg(short = 'S', long)]
    enable_sasl: bool,

    /// Speak TLS, with the files of -o ssl_chain_cert and ssl_key
    #[arg(short = 'Z', long)]
    pub(super) enable_ssl: bool,

    /// Share the cache out among tenants, who log in as for -Y or -S
    #[arg(long, conflicts_with = "disable_evictions")]
    pub tenants: bool,

    /// Serve health checks, metrics, the dashboard and the tenants' API on this address
    #[arg(long, value_name = "HOST:PORT")]
    pub admin: Option<String>,

    #[command(flatten)]
    token: TokenSource,

    /// The file that holds a second bearer token, which can read metrics and list tenants only
    #[arg(long, value_name = "FILE", requires = "admin")]
    read_token_file: Option<PathBuf>,
}

impl SecurityOptions {
    /// Whether logins or TLS are on. UDP has neither, so it would bypass them.
    pub(super) fn excludes_udp(&self) -> bool {
        self.text_login() || self.sasl_login() || self.enable_ssl
    }

    /// The protocol that clients must speak, if only one of them offers a login.
    pub(super) fn protocol(&self) -> Option<Protocol> {
        match (self.text_login(), self.sasl_login()) {
            (true, false) => Some(Protocol::Text),
            (false, true) => Some(Protocol::Binary),
            _ => None,
        }
    }

    pub fn users(&self) -> Result<Users> {
        let for_sasl =
            std::env::var_os(SASL_FILE_VARIABLE).filter(|_| self.enable_sasl && !self.tenants);
        ensure!(
            !self.enable_sasl || self.tenants || for_sasl.is_some() || self.auth_file.is_some(),
            "-S has no users, as windrow reads no sasldb; name a file of name:password lines in {SASL_FILE_VARIABLE}"
        );
        let for_text = self.auth_file.clone().map(|path| PasswordFile { path, is_for_sasl: false });
        let for_sasl = for_sasl.map(|path| PasswordFile { path: path.into(), is_for_sasl: true });
        Users::load(for_text.into_iter().chain(for_sasl).collect())
    }

    pub fn tokens(&self) -> Result<Tokens> {
        if self.admin.is_none() {
            return Ok(Tokens::default());
        }
        let tokens = Tokens::load(&self.token, self.read_token_file.as_deref())?;
        ensure!(
            tokens.has(Role::Admin) || !self.tenants,
            "the tenants' API needs a token; {}",
            TokenSource::ADVICE
        );
        Ok(tokens)
    }

    pub fn access(
        &self,
        users: Users,
        tokens: Tokens,
        store: &Store,
        cores: usize,
    ) -> Result<Access> {
        let tenants = self.tenants.then(|| Registry::load(store, cores)).transpose()?;
        let (text_login, sasl_login) = (self.text_login(), self.sasl_login());
        Ok(Access { text_login, sasl_login, users, tenants, tokens, audit: Default::default() })
    }

    fn text_login(&self) -> bool {
        self.auth_file.is_some() || self.tenants
    }

    fn sasl_login(&self) -> bool {
        self.enable_sasl || self.tenants
    }
}
