//! `windrow tenant`: the admin API, from a shell.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use hyper::Method;
use indicatif::HumanBytes;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value, json};

use super::admin_client::AdminClient;
use super::report::print;
use crate::access::tenants::Rights;
use crate::text_file::read_text;

#[derive(Debug, Args)]
pub struct Options {
    #[command(subcommand)]
    action: Action,

    #[command(flatten)]
    client: AdminClient,

    /// Print the API's own answer
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Create a tenant, and print its login, which is never shown again
    Create {
        name: String,
        /// Its flash, as in 64M
        #[arg(long, value_name = "SIZE")]
        quota: String,
        #[command(flatten)]
        limits: Limits,
    },
    /// List the tenants
    List,
    /// Show a tenant and its credentials
    Show(Named),
    /// Change a tenant's quota or limits
    Resize {
        #[command(flatten)]
        tenant: Named,
        /// Its flash, as in 64M; less than it uses evicts at once
        #[arg(long, value_name = "SIZE")]
        quota: Option<String>,
        #[command(flatten)]
        limits: Limits,
    },
    /// Remove all of a tenant's items
    Flush(Named),
    /// Delete a tenant and its items
    Delete(Named),
    /// Issue a password, or register a client's certificate
    Issue {
        #[command(flatten)]
        tenant: Named,
        #[arg(long, value_enum, default_value = "full")]
        access: Rights,
        /// The client's certificate, in PEM, in place of a password
        #[arg(long, value_name = "FILE")]
        certificate: Option<PathBuf>,
    },
    /// Revoke a credential, and close its connections
    Revoke {
        #[command(flatten)]
        tenant: Named,
        /// The credential's id
        id: u32,
    },
}

#[derive(Debug, Args)]
struct Named {
    /// The tenant's name
    name: String,
}

impl Named {
    /// Whatever the name holds, it stays one part of the path.
    fn path(&self, rest: &str) -> String {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
        format!("/v1/tenants/{}{rest}", utf8_percent_encode(&self.name, ESCAPED))
    }
}

#[derive(Debug, Args)]
struct Limits {
    /// Connections at once, or none
    #[arg(long, value_name = "COUNT")]
    max_connections: Option<String>,
    /// Requests a second, or none
    #[arg(long, value_name = "COUNT")]
    max_ops_per_second: Option<String>,
    /// Bytes in and out a second, or none
    #[arg(long, value_name = "SIZE")]
    max_bytes_per_second: Option<String>,
}

impl Limits {
    /// The server checks the values.
    fn with_quota(&self, quota: Option<&String>) -> Value {
        let fields = [
            ("quota", quota),
            ("max_connections", self.max_connections.as_ref()),
            ("max_ops_per_second", self.max_ops_per_second.as_ref()),
            ("max_bytes_per_second", self.max_bytes_per_second.as_ref()),
        ];
        let value = |text: &str| match text {
            "none" => Value::Null,
            _ => text.parse::<u64>().map_or(text.into(), Value::from),
        };
        let given =
            fields.into_iter().filter_map(|(name, text)| Some((name.to_owned(), value(text?))));
        given.collect::<Map<_, _>>().into()
    }
}

impl Options {
    pub fn run(&self) -> Result<()> {
        let all = || "/v1/tenants".to_owned();
        let (method, path, body) = match &self.action {
            Action::Create { name, quota, limits } => {
                let mut body = limits.with_quota(Some(quota));
                body["name"] = name.as_str().into();
                (Method::POST, all(), body)
            }
            Action::List => (Method::GET, all(), Value::Null),
            Action::Show(tenant) => (Method::GET, tenant.path(""), Value::Null),
            Action::Resize { tenant, quota, limits } => {
                (Method::PATCH, tenant.path(""), limits.with_quota(quota.as_ref()))
            }
            Action::Flush(tenant) => (Method::POST, tenant.path("/flush"), Value::Null),
            Action::Delete(tenant) => (Method::DELETE, tenant.path(""), Value::Null),
            Action::Issue { tenant, access, certificate } => {
                let mut body = json!({ "access": access });
                if let Some(path) = certificate {
                    let text = read_text(path)
                        .with_context(|| format!("cannot read {}", path.display()))?;
                    body["certificate"] = without_keys(&text).into();
                }
                (Method::POST, tenant.path("/credentials"), body)
            }
            Action::Revoke { tenant, id } => {
                (Method::DELETE, tenant.path(&format!("/credentials/{id}")), Value::Null)
            }
        };
        match self.client.call(method, &path, body)? {
            Value::Null => Ok(()),
            answer if self.json => print(&format!("{answer:#}")),
            answer => print(&self.describe(&answer).join("\n")),
        }
    }

    fn describe(&self, answer: &Value) -> Vec<String> {
        let each = |list: &Value, line: fn(&Value) -> String| {
            list.as_array().into_iter().flatten().map(line).collect::<Vec<_>>()
        };
        let login = ["username", "password"]
            .into_iter()
            .filter_map(|field| Some(format!("{field}: {}", answer[field].as_str()?)));
        let mut lines = match self.action {
            Action::List => [
                each(&answer["tenants"], tenant_line),
                vec![format!(
                    "quotas total {} of {}",
                    size(&answer["quotas_bytes"]),
                    size(&answer["quotas_bytes_max"])
                )],
            ]
            .concat(),
            Action::Issue { .. } => vec![credential_line(answer)],
            _ => {
                [vec![tenant_line(answer)], each(&answer["credentials"], credential_line)].concat()
            }
        };
        lines.extend(login);
        lines
    }
}

/// A client's file may hold its private key too, which the server has no need to see.
fn without_keys(pem: &str) -> &str {
    let start = pem.find("-----BEGIN CERTIFICATE-----").unwrap_or(pem.len());
    pem[start..].split_inclusive("-----END CERTIFICATE-----").next().unwrap_or_default()
}

fn tenant_line(tenant: &Value) -> String {
    let (usage, name) = (&tenant["usage"], tenant["name"].as_str().unwrap_or_default());
    let limits = ["max_connections", "max_ops_per_second", "max_bytes_per_second"].into_iter();
    let limits: String =
        limits.filter_map(|limit| Some(format!(", {limit} {}", tenant[limit].as_u64()?))).collect();
    format!(
        "{name}: {} of {}, {} items, {} connections{limits}",
        size(&usage["bytes"]),
        size(&tenant["quota"]),
        usage["items"],
        usage["connections"]
    )
}

fn credential_line(credential: &Value) -> String {
    let words = ["access", "kind", "fingerprint"]
        .into_iter()
        .filter_map(|field| credential[field].as_str());
    format!("credential {}: {}", credential["id"], words.collect::<Vec<_>>().join(" "))
}

fn size(bytes: &Value) -> HumanBytes {
    HumanBytes(bytes.as_u64().unwrap_or(0))
}
