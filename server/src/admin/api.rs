//! The API under `/v1`, as `openapi.json` describes it.

use hyper::{Method, StatusCode};
use serde_json::{Value, json};
use windrow_engine::tenants::TenantError;

use super::fields::{Fields, LIMITS};
use super::routes::Problem;
use super::{export, keys};
use crate::access::audit::{Kind, quoted};
use crate::access::tenants::{ChangeError, Credential, Entry, Limits, Registry, Verifier};
use crate::instance::Instance;
use crate::net::tls_config::Tls;

/// A status and a body, where null means that there is no body.
type Answer = Result<(StatusCode, Value), Problem>;

const DONE: Answer = Ok((StatusCode::NO_CONTENT, Value::Null));

/// `caller` has the fields with which the call's audit lines begin.
pub(super) fn call(
    instance: &Instance,
    caller: Value,
    method: &Method,
    path: &str,
    body: &[u8],
) -> Answer {
    let parts: Vec<_> = path.trim_end_matches('/').split('/').skip(2).collect();
    match parts[..] {
        ["keys"] if method == Method::GET => return Ok((StatusCode::OK, keys::list(instance)?)),
        ["keys"] => return Err(Problem::wrong_method()),
        ["tenants" | "export" | "apply", ..] => {}
        _ => return Err(Problem::no_route()),
    }
    let registry = instance.access.tenants.as_ref();
    let registry = registry.ok_or_else(|| {
        Problem::new(StatusCode::NOT_FOUND, "the server has no tenants; start it with --tenants")
    })?;
    let api = Api { instance, registry, caller };
    let answer = match (method, &parts[..]) {
        (&Method::GET, ["export"]) => {
            api.audit("export", None, Value::Null);
            Ok((StatusCode::OK, export::write(&registry.read().entries())))
        }
        (&Method::POST, ["apply"]) => api.apply(body),
        (_, ["export" | "apply"]) => Err(Problem::wrong_method()),
        (_, ["tenants", rest @ ..]) => api.route(method, rest, body),
        _ => Err(Problem::no_route()),
    };
    if method != Method::GET {
        // The cores close the connections of revoked credentials.
        instance.cores.wake();
    }
    answer.inspect_err(|Problem { status, .. }| {
        if method != Method::GET {
            let request = quoted(format!("{method} {path}").as_bytes());
            api.audit("refused", None, json!({ "request": request, "status": status.as_u16() }));
        }
    })
}

struct Api<'a> {
    instance: &'a Instance,
    registry: &'a Registry,
    caller: Value,
}

impl Api<'_> {
    fn route(&self, method: &Method, parts: &[&str], body: &[u8]) -> Answer {
        match (method, parts) {
            (&Method::GET, []) => Ok((StatusCode::OK, self.list())),
            (&Method::GET, [name]) => {
                Ok((StatusCode::OK, self.describe(&self.registry.entry(name)?)))
            }
            (&Method::POST, []) => self.create(body),
            (&Method::PATCH, [name]) => self.update(name, body),
            (&Method::DELETE, [name]) => {
                let changes = self.registry.changes();
                let space = changes.entry(name)?.tenant.space;
                changes.delete(name)?;
                self.instance.traffic.forget(space);
                self.audit("delete", Some(name), Value::Null);
                DONE
            }
            (&Method::POST, [name, "flush"]) => {
                Fields::parse(body, &[])?;
                let changes = self.registry.changes();
                changes.flush(name)?;
                self.instance.traffic.note_flush(changes.entry(name)?.tenant.space, 0, 0);
                self.instance.catch_up.iter().for_each(|catch_up| catch_up.record_flush(name));
                self.audit("flush", Some(name), Value::Null);
                DONE
            }
            (&Method::POST, [name, "credentials"]) => self.issue(name, body),
            (&Method::DELETE, [name, "credentials", id]) => {
                let id = id.parse().map_err(|_| ChangeError::NoCredential)?;
                self.registry.changes().revoke(name, id)?;
                self.audit("revoke", Some(name), json!({ "credential": id }));
                DONE
            }
            (&Method::POST, [name, "operator-login"]) => {
                let rights = Fields::parse(body, &["access"])?.rights()?;
                let password = self.registry.issue_pass(name, rights)?;
                self.audit("operator_login", Some(name), json!({ "access": rights }));
                Ok((StatusCode::CREATED, json!({ "username": name, "password": password })))
            }
            (
                _,
                [] | [_] | [_, "flush" | "credentials" | "operator-login"] | [_, "credentials", _],
            ) => Err(Problem::wrong_method()),
            _ => Err(Problem::no_route()),
        }
    }

    /// `tenant` must be a valid name, and `details` an object or null.
    fn audit(&self, action: &str, tenant: Option<&str>, details: Value) {
        self.instance.access.audit.log(Kind::Admin, || {
            let mut fields = self.caller.clone();
            (fields["action"], fields["tenant"]) = (action.into(), tenant.into());
            let details = details.as_object().into_iter().flatten();
            details.for_each(|(name, value)| fields[name] = value.clone());
            fields
        });
    }

    fn apply(&self, body: &[u8]) -> Answer {
        let changes = self.registry.changes();
        let outcomes = changes.apply(export::read(body)?)?;
        for (name, outcome) in outcomes.iter().filter(|(_, outcome)| *outcome != "unchanged") {
            let entry = changes.entry(name)?;
            let ids: Vec<_> = entry.profile.credentials.iter().map(|one| one.id).collect();
            let mut details = export::settings(&entry);
            (details["outcome"], details["credentials"]) = ((*outcome).into(), ids.into());
            self.audit("apply", Some(name), details);
        }
        let described = |(name, outcome)| json!({ "name": name, "outcome": outcome });
        let tenants: Vec<_> = outcomes.into_iter().map(described).collect();
        Ok((StatusCode::OK, json!({ "tenants": tenants })))
    }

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
        let entry = changes.entry(name)?;
        self.audit("create", Some(name), export::settings(&entry));
        let mut tenant = self.describe(&entry);
        (tenant["username"], tenant["password"]) = (name.into(), password.into());
        tenant["credential_id"] = credential.id.into();
        Ok((StatusCode::CREATED, tenant))
    }

    fn update(&self, name: &str, body: &[u8]) -> Answer {
        let (fields, changes) = (
            Fields::parse(body, &[&["quota", "suspended"][..], &LIMITS].concat())?,
            self.registry.changes(),
        );
        let old = changes.entry(name)?;
        changes.update(
            name,
            fields.quota(Some(old.quota_bytes))?,
            fields.limits(old.profile.limits)?,
            fields.is_suspended(old.profile.is_suspended)?,
        )?;
        let entry = changes.entry(name)?;
        self.audit("update", Some(name), export::settings(&entry));
        Ok((StatusCode::OK, self.describe(&entry)))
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
        self.audit("issue", Some(name), json!({ "credential": credential.id, "access": rights }));
        let mut described = describe_credential(&credential);
        if let Some(password) = password {
            (described["username"], described["password"]) = (name.into(), password.into());
        }
        Ok((StatusCode::CREATED, described))
    }

    fn describe(&self, entry: &Entry) -> Value {
        let Entry { tenant, profile, .. } = entry;
        let usage = tenant.usage(&self.instance.store);
        let counts = tenant.totals(&usage);
        let mut described = export::settings(entry);
        described["name"] = profile.name.as_str().into();
        described["created_at"] = profile.created_at.into();
        described["totals"] = json!(tenant.lifetime_totals());
        described["usage"] = json!({
            "items": usage.items,
            "bytes": usage.charged_bytes,
            "evictions": usage.evictions,
            "connections": tenant.connections(),
            "requests": counts.requests(),
            "gets": counts.gets(),
            "hits": counts.hits(),
            "sets": counts.get("cmd_set"),
        });
        described["credentials"] = profile.credentials.iter().map(describe_credential).collect();
        described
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
