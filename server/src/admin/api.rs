//! `/v1/tenants`, as `openapi.json` describes it.

use hyper::{Method, StatusCode};
use serde_json::{Value, json};
use windrow_engine::tenants::TenantError;

use super::fields::{Fields, LIMITS};
use super::routes::Problem;
use crate::access::tenants::{ChangeError, Credential, Entry, Limits, Registry, Verifier};
use crate::instance::Instance;
use crate::net::tls_config::Tls;

/// A status and a body, where null means that there is no body.
type Answer = Result<(StatusCode, Value), Problem>;

const DONE: Answer = Ok((StatusCode::NO_CONTENT, Value::Null));

pub(super) fn call(instance: &Instance, method: &Method, path: &str, body: &[u8]) -> Answer {
    let parts: Vec<_> = path.trim_end_matches('/').split('/').skip(2).collect();
    let ["tenants", rest @ ..] = &parts[..] else { return Err(Problem::no_route()) };
    let registry = instance.access.tenants.as_ref();
    let registry = registry.ok_or_else(|| {
        Problem::new(StatusCode::NOT_FOUND, "the server has no tenants; start it with --tenants")
    })?;
    let api = Api { instance, registry };
    let answer = match (method, rest) {
        (&Method::GET, []) => return Ok((StatusCode::OK, api.list())),
        (&Method::GET, [name]) => {
            return Ok((StatusCode::OK, api.describe(&registry.changes().entry(name)?)));
        }
        (&Method::POST, []) => api.create(body),
        (&Method::PATCH, [name]) => api.update(name, body),
        (&Method::DELETE, [name]) => {
            registry.changes().delete(name).map_err(Problem::from).and(DONE)
        }
        (&Method::POST, [name, "flush"]) => {
            Fields::parse(body, &[])?;
            registry.changes().flush(name).map_err(Problem::from).and(DONE)
        }
        (&Method::POST, [name, "credentials"]) => api.issue(name, body),
        (&Method::DELETE, [name, "credentials", id]) => {
            let id = id.parse().map_err(|_| ChangeError::NoCredential)?;
            registry.changes().revoke(name, id).map_err(Problem::from).and(DONE)
        }
        (_, [] | [_] | [_, "flush" | "credentials"] | [_, "credentials", _]) => {
            Err(Problem::wrong_method())
        }
        _ => Err(Problem::no_route()),
    };
    // Wake the cores, so that they close the connections of revoked credentials.
    instance.cores.wake();
    answer.inspect(|_| tracing::info!("the admin API has carried out {method} {path}"))
}

struct Api<'a> {
    instance: &'a Instance,
    registry: &'a Registry,
}

impl Api<'_> {
    fn list(&self) -> Value {
        let entries = self.registry.read().entries();
        json!({
            "quotas_bytes": entries.iter().map(|entry| entry.quota_bytes).sum::<u64>(),
            "quotas_bytes_max": self.registry.admin().quotas_bytes_max(),
            "tenants": entries.iter().map(|entry| self.describe(entry)).collect::<Vec<_>>(),
        })
    }

    fn create(&self, body: &[u8]) -> Answer {
        let fields = Fields::parse(body, &[&["name", "quota"][..], &LIMITS].concat())?;
        let (name, changes) = (fields.name()?, self.registry.changes());
        let (credential, password) =
            changes.create(name, fields.quota(None)?, fields.limits(Limits::default())?)?;
        let mut tenant = self.describe(&changes.entry(name)?);
        (tenant["username"], tenant["password"]) = (name.into(), password.into());
        tenant["credential_id"] = credential.id.into();
        Ok((StatusCode::CREATED, tenant))
    }

    fn update(&self, name: &str, body: &[u8]) -> Answer {
        let (fields, changes) =
            (Fields::parse(body, &[&["quota"][..], &LIMITS].concat())?, self.registry.changes());
        let old = changes.entry(name)?;
        changes.update(
            name,
            fields.quota(Some(old.quota_bytes))?,
            fields.limits(old.profile.limits)?,
        )?;
        Ok((StatusCode::OK, self.describe(&changes.entry(name)?)))
    }

    fn issue(&self, name: &str, body: &[u8]) -> Answer {
        let fields = Fields::parse(body, &["access", "certificate"])?;
        let (rights, certificate) = (fields.rights()?, fields.certificate()?);
        if certificate.is_some() && !self.instance.tls.as_ref().is_some_and(Tls::sees_certificates)
        {
            let cause = "the server does not ask clients for certificates; start it with -Z and -o ssl_verify_mode=1";
            return Err(Problem::in_field(StatusCode::CONFLICT, "certificate", cause));
        }
        let (credential, password) = self.registry.changes().issue(name, rights, certificate)?;
        let mut described = describe_credential(&credential);
        if let Some(password) = password {
            (described["username"], described["password"]) = (name.into(), password.into());
        }
        Ok((StatusCode::CREATED, described))
    }

    fn describe(&self, Entry { tenant, quota_bytes, profile, .. }: &Entry) -> Value {
        let usage = tenant.usage(&self.instance.store);
        let counts = tenant.totals(&usage);
        json!({
            "name": profile.name,
            "created_at": profile.created_at,
            "quota": quota_bytes,
            LIMITS[0]: profile.limits.connections,
            LIMITS[1]: profile.limits.operations_per_second,
            LIMITS[2]: profile.limits.bytes_per_second,
            "usage": {
                "items": usage.items,
                "bytes": usage.charged_bytes,
                "evictions": usage.evictions,
                "connections": tenant.connections(),
                "gets": counts.get("cmd_get"),
                "hits": counts.get("get_hits"),
                "sets": counts.get("cmd_set"),
            },
            "credentials": profile.credentials.iter().map(describe_credential).collect::<Vec<_>>(),
        })
    }
}

fn describe_credential(Credential { id, created_at, rights, verifier }: &Credential) -> Value {
    let (kind, fingerprint) = match verifier {
        Verifier::Password(_) => ("password", None),
        Verifier::Certificate(digest) => ("certificate", Some(digest.to_hex())),
    };
    json!({ "id": id, "created_at": created_at, "access": rights, "kind": kind, "fingerprint": fingerprint })
}

impl From<ChangeError> for Problem {
    fn from(error: ChangeError) -> Self {
        let (absent, conflict) = (StatusCode::NOT_FOUND, StatusCode::CONFLICT);
        match error {
            ChangeError::NoTenant => Self::in_field(absent, "name", "there is no such tenant"),
            ChangeError::NoCredential => {
                Self::in_field(absent, "id", "the tenant has no such credential")
            }
            ChangeError::NameTaken => {
                Self::in_field(conflict, "name", "a tenant has that name already")
            }
            ChangeError::CertificateTaken => Self::in_field(
                conflict,
                "certificate",
                "it is a credential already; revoke that first",
            ),
            ChangeError::TooManyCredentials(most) => Self::in_field(
                conflict,
                "credentials",
                format!("a tenant has at most {most}; revoke one first"),
            ),
            ChangeError::Store(error @ TenantError::Quota { .. }) => {
                Self::in_field(conflict, "quota", error)
            }
            ChangeError::Store(error @ TenantError::Failed) => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, error)
            }
            ChangeError::Store(error) => Self::in_field(conflict, "name", error),
        }
    }
}
