//! The flags for authentication, TLS, tenants and the admin port.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use windrow_engine::Store;

use super::tls_option::TlsOption;
use crate::access::tenants::Registry;
use crate::access::{Access, TokenSource, Users};
use crate::net::tls_config::Tls;
use crate::protocol::Protocol;

/// Where memcached looks for the users of `-S` too.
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
    pub token: TokenSource,
}

impl SecurityOptions {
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
        let mut given = given.peekable();
        // To go on would leave a server open that its operator believes is guarded.
        ensure!(
            self.enable_ssl || given.peek().is_none(),
            "the -o ssl_ options have no effect without -Z; add it"
        );
        self.enable_ssl.then(|| Tls::load(TlsOption::gather(given))).transpose()
    }

    fn by_set(&self) -> bool {
        self.auth_file.is_some() || self.tenants
    }

    fn by_sasl(&self) -> bool {
        self.enable_sasl || self.tenants
    }
}
