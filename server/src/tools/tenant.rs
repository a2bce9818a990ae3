//! `windrow tenant`: the admin API, from a shell.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use hyper::Method;
use indicatif::HumanBytes;
use serde_json::{Map, Value, json};

use super::admin_client::{AdminClient, Trust, tenant_path};
use super::report::print;
use crate::access::tenants::Rights;
use crate::text_file::{normalize, read_all, read_exactly, read_text};

const EXPORT_BYTES_MAX: usize = 32 << 20;

#[derive(Debug, Args)]
pub struct Options {
    #[command(subcommand)]
    action: Action,

    #[command(flatten)]
    client: AdminClient,

    #[command(flatten)]
    trust: Trust,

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
    /// Close a tenant's connections and refuse its logins, but keep its items
    Suspend(Named),
    /// Admit a suspended tenant again
    Resume(Named),
    /// Print tenants with their limits and their credentials' digests, for `apply` on another node
    Export {
        /// Which tenants [default: all]
        names: Vec<String>,
    },
    /// Create or change the tenants of an export, and leave all others as they are
    Apply {
        /// What `export` has printed [default: standard input]
        file: Option<PathBuf>,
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
    fn path(&self, rest: &str) -> String {
        tenant_path(&self.name) + rest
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
            Action::Suspend(tenant) => {
                (Method::PATCH, tenant.path(""), json!({ "suspended": true }))
            }
            Action::Resume(tenant) => {
                (Method::PATCH, tenant.path(""), json!({ "suspended": false }))
            }
            Action::Export { names } => return self.export(names),
            Action::Apply { file } => {
                (Method::POST, "/v1/apply".to_owned(), read_export(file.as_deref())?)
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
        match self.client.call(&self.trust, method, &path, body)? {
            Value::Null => Ok(()),
            answer if self.json => print(&format!("{answer:#}")),
            answer => print(&self.describe(&answer).join("\n")),
        }
    }

    fn export(&self, names: &[String]) -> Result<()> {
        let mut export = self.client.call(&self.trust, Method::GET, "/v1/export", Value::Null)?;
        if !names.is_empty() {
            let all = export["tenants"].as_array().into_iter().flatten();
            let find = |name: &String| {
                let found = all.clone().find(|tenant| tenant["name"] == **name).cloned();
                found.with_context(|| format!("there is no tenant {name:?}"))
            };
            export["tenants"] = names.iter().map(find).collect::<Result<_>>()?;
        }
        print(&format!("{export:#}"))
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
            Action::Apply { .. } => each(&answer["tenants"], |tenant| {
                ["name", "outcome"]
                    .map(|field| tenant[field].as_str().unwrap_or_default())
                    .join(": ")
            }),
            Action::Issue { .. } => vec![credential_line(answer)],
            _ => {
                [vec![tenant_line(answer)], each(&answer["credentials"], credential_line)].concat()
            }
        };
        lines.extend(login);
        lines
    }
}

fn read_export(file: Option<&Path>) -> Result<Value> {
    let file = file.filter(|path| path.as_os_str() != "-");
    let name = file.map_or("standard input".to_owned(), |path| path.display().to_string());
    let bytes = match file {
        Some(path) => read_exactly(path, EXPORT_BYTES_MAX),
        None => read_all(std::io::stdin(), EXPORT_BYTES_MAX),
    };
    let bytes = bytes.with_context(|| format!("cannot read {name}"))?;
    serde_json::from_slice(&normalize(&bytes))
        .with_context(|| format!("{name} is not the JSON that `windrow tenant export` prints"))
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
    let state = if tenant["suspended"] == true { ", suspended" } else { "" };
    format!(
        "{name}: {} of {}, {} items, {} connections{limits}{state}",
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
