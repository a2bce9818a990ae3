//! The flags that the three tools share, and the connections that they describe.

use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Args;
use hyper::Method;
use rustls::ClientConfig;
use rustls::sign::SingleCertAndKey;

use super::address::Address;
use super::client::{Client, Login};
use crate::access::split_login;
use crate::access::tenants::Rights;
use crate::net::tls_config::files;
use crate::text_file::{read_bytes, trim};
use crate::tools::admin_client::{AdminClient, Trust, tenant_path};

pub const LOCAL: &str = "127.0.0.1:11211";

#[derive(Debug, Args)]
pub struct SourceFlags {
    /// A file with the source's login, as NAME:PASSWORD; or put that in WINDROW_FROM_LOGIN
    #[arg(long, value_name = "FILE")]
    from_login: Option<PathBuf>,
}

impl SourceFlags {
    /// `operator` is used in place of the login of these flags.
    pub fn connect(
        &self,
        address: &Address,
        tls: &TlsFlags,
        operator: Option<Login>,
    ) -> Result<Client> {
        let login = operator.or(login(self.from_login.as_deref(), "WINDROW_FROM_LOGIN")?);
        let advice = "give NAME:PASSWORD in WINDROW_FROM_LOGIN, or in a file with --from-login";
        Client::open(address, || tls.config(), login, advice)
            .with_context(|| format!("cannot use the source, {address}"))
    }
}

#[derive(Debug, Args)]
pub struct TargetFlags {
    /// The server to fill: HOST:PORT, tls://HOST:PORT, or a Unix socket's path
    #[arg(long, value_name = "ADDRESS", default_value = LOCAL)]
    to: Address,

    /// A file with that server's login, as NAME:PASSWORD; or put that in WINDROW_TO_LOGIN
    #[arg(long, value_name = "FILE")]
    to_login: Option<PathBuf>,
}

impl TargetFlags {
    /// `operator` is used in place of the login of these flags.
    pub fn connect(&self, tls: &TlsFlags, operator: Option<Login>) -> Result<Client> {
        let login = operator.or(login(self.to_login.as_deref(), "WINDROW_TO_LOGIN")?);
        let advice = "give NAME:PASSWORD in WINDROW_TO_LOGIN, or in a file with --to-login";
        Client::open(&self.to, || tls.config(), login, advice)
            .with_context(|| format!("cannot use the target, {}", self.to))
    }
}

#[derive(Debug, Args)]
pub struct OperatorFlags {
    /// Use this tenant's items with the admin token, outside the tenant's limits and totals
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,

    #[command(flatten)]
    admin: AdminClient,
}

impl OperatorFlags {
    /// A login for one connection, if the flags name a tenant.
    pub fn login(&self, rights: Rights, tls: &TlsFlags) -> Result<Option<Login>> {
        let Some(name) = &self.tenant else { return Ok(None) };
        let (path, body) =
            (tenant_path(name) + "/operator-login", serde_json::json!({ "access": rights }));
        let answer = self.admin.call(&tls.trust, Method::POST, &path, body)?;
        let password = answer["password"].as_str().unwrap_or_default().into();
        Ok(Some(Login { name: name.as_str().into(), password, is_required: true }))
    }
}

#[derive(Debug, Args)]
pub struct TlsFlags {
    #[command(flatten)]
    trust: Trust,

    /// A certificate and its key, in one PEM file, for a TLS server that asks for one
    #[arg(long, value_name = "FILE")]
    client_cert: Option<PathBuf>,
}

impl TlsFlags {
    fn config(&self) -> Result<Arc<ClientConfig>> {
        let config = self.trust.config()?;
        let Some(path) = &self.client_cert else { return Ok(config.with_no_client_auth().into()) };
        let identity = SingleCertAndKey::from(files::identity(path, path, false)?);
        Ok(config.with_client_cert_resolver(Arc::new(identity)).into())
    }
}

/// A password is never an argument, as other users can read those.
fn login(file: Option<&Path>, variable: &str) -> Result<Option<Login>> {
    let (text, origin) = match (file, std::env::var_os(variable)) {
        (Some(path), _) => {
            let text = read_bytes(path).with_context(|| format!("cannot read {}", path.display()));
            (text?, path.display().to_string())
        }
        (None, Some(text)) if !text.is_empty() => (text.into_vec(), variable.into()),
        (None, _) => return Ok(None),
    };
    let line = Some(trim(&text)).filter(|line| !line.contains(&b'\n'));
    let (name, password) = line
        .and_then(split_login)
        .with_context(|| format!("{origin} must hold one line, NAME:PASSWORD"))?;
    Ok(Some(Login { name: name.to_owned(), password: password.to_owned(), is_required: false }))
}
