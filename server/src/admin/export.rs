//! The document that carries tenants from one node to another: their settings and their credentials'
//! digests, but no items and no totals.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::fields::{Fields, LIMITS, bad, not_an_object};
use super::routes::Problem;
use crate::access::Digest;
use crate::access::tenants::{
    CREDENTIALS_MAX, Credential, Entry, Limits, Rights, Verifier, Wanted,
};

/// Enough for the most tenants with the most credentials.
pub const BYTES_MAX: usize = 4 << 20;
const FORMAT: u64 = 1;
/// Ids rise from the highest that a tenant has had, and must not overflow.
const ID_MAX: u32 = 1 << 31;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document<'a> {
    format: u64,
    /// Each is parsed by itself, as a whole tree of values would take several times the memory.
    #[serde(borrow)]
    tenants: Vec<&'a serde_json::value::RawValue>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Exported {
    id: u32,
    created_at: u64,
    access: Rights,
    kind: String,
    sha256: String,
}

/// A tenant's quota and limits, and whether it is suspended.
pub(super) fn settings(Entry { quota_bytes, profile, .. }: &Entry) -> Value {
    json!({
        "quota": quota_bytes,
        LIMITS[0]: profile.limits.connections,
        LIMITS[1]: profile.limits.operations_per_second,
        LIMITS[2]: profile.limits.bytes_per_second,
        "suspended": profile.is_suspended,
    })
}

pub(super) fn write(entries: &[Entry]) -> Value {
    let credential = |Credential { id, created_at, rights, verifier }: &Credential| {
        let (kind, digest) = match verifier {
            Verifier::Password(digest) => ("password", digest.to_hex()),
            Verifier::Certificate(digest) => ("certificate", digest.to_hex()),
        };
        json!({ "id": id, "created_at": created_at, "access": rights, "kind": kind, "sha256": digest })
    };
    let tenant = |entry: &Entry| {
        let mut tenant = settings(entry);
        tenant["name"] = entry.profile.name.as_str().into();
        tenant["credentials"] = entry.profile.credentials.iter().map(credential).collect();
        tenant
    };
    json!({ "format": FORMAT, "tenants": entries.iter().map(tenant).collect::<Value>() })
}

pub(super) fn read(body: &[u8]) -> Result<Vec<Wanted>, Problem> {
    let Document { format, tenants } = serde_json::from_slice(body).map_err(|cause| {
        bad("body", format!("it is not what `windrow tenant export` prints: {cause}"))
    })?;
    if format != FORMAT {
        return Err(bad("format", "it is from a newer release; upgrade this node"));
    }
    let (mut all, mut names, mut certificates) = (Vec::new(), HashSet::new(), HashSet::new());
    for (number, text) in (1..).zip(tenants) {
        let locate = |problem: Problem| Problem {
            message: format!("tenant {number} of the list: {}", problem.message),
            ..problem
        };
        let wanted = read_tenant(text.get()).map_err(locate)?;
        let is_repeated = |one: &Credential| matches!(one.verifier, Verifier::Certificate(digest) if !certificates.insert(digest));
        if wanted.credentials.iter().any(is_repeated) {
            return Err(locate(bad("credentials", "a certificate is listed twice")));
        } else if !names.insert(wanted.name.clone()) {
            return Err(locate(bad("name", "it is listed twice")));
        }
        all.push(wanted);
    }
    Ok(all)
}

fn read_tenant(text: &str) -> Result<Wanted, Problem> {
    let fields: Map<_, _> = serde_json::from_str(text).map_err(not_an_object)?;
    let known = [&["name", "quota", "suspended", "credentials"][..], &LIMITS].concat();
    let mut fields = Fields::of(fields, &known)?;
    let listed = fields.0.remove("credentials").unwrap_or_default();
    let listed: Vec<Exported> =
        serde_json::from_value(listed).map_err(|cause| bad("credentials", cause))?;
    let ids: HashSet<_> = listed.iter().map(|one| one.id).filter(|&id| id < ID_MAX).collect();
    if ids.len() != listed.len() || ids.len() > CREDENTIALS_MAX {
        let cause = format!("give up to {CREDENTIALS_MAX}, each with an id of its own under 2^31");
        return Err(bad("credentials", cause));
    }
    Ok(Wanted {
        name: fields.name()?.to_owned(),
        quota_bytes: fields.quota(None)?,
        limits: fields.limits(Limits::default())?,
        is_suspended: fields.is_suspended(false)?,
        credentials: listed.into_iter().map(read_credential).collect::<Result<_, _>>()?,
    })
}

fn read_credential(one: Exported) -> Result<Credential, Problem> {
    let digest =
        Digest::from_hex(&one.sha256).ok_or_else(|| bad("sha256", "give 64 hex digits"))?;
    let verifier = match one.kind.as_str() {
        "password" => Verifier::Password(digest),
        "certificate" => Verifier::Certificate(digest),
        _ => return Err(bad("kind", "give password or certificate")),
    };
    Ok(Credential { id: one.id, created_at: one.created_at, rights: one.access, verifier })
}
