//! Validates the fields of a request's body. Each error names the field at fault.

use hyper::StatusCode;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Map, Value};
use windrow_engine::parse_size;

use super::routes::Problem;
use crate::access::Digest;
use crate::access::tenants::{Limits, Rights};

const NAME_BYTES_MAX: usize = 63;
const QUOTA_BYTES_MIN: u64 = 64 << 10;
/// A higher limit would restrict nothing, and the throttle's nanoseconds are too coarse for it.
const LIMIT_MAX: u64 = 1 << 40;

pub(super) const LIMITS: [&str; 3] =
    ["max_connections", "max_ops_per_second", "max_bytes_per_second"];

pub(super) struct Fields(pub Map<String, Value>);

pub(super) fn not_an_object(cause: serde_json::Error) -> Problem {
    bad("body", format!("it is not a JSON object: {cause}"))
}

pub(super) fn bad(field: &str, cause: impl std::fmt::Display) -> Problem {
    Problem::in_field(StatusCode::BAD_REQUEST, field, cause)
}

impl Fields {
    /// Parses a JSON object with only `known` fields. An empty body counts as an empty object.
    pub fn parse(body: &[u8], known: &[&str]) -> Result<Self, Problem> {
        match body.trim_ascii() {
            [] => Ok(Self(Map::new())),
            body => Self::of(serde_json::from_slice(body).map_err(not_an_object)?, known),
        }
    }

    pub fn of(fields: Map<String, Value>, known: &[&str]) -> Result<Self, Problem> {
        match fields.keys().find(|name| !known.contains(&name.as_str())) {
            Some(name) => Err(bad(name, format!("there is no such field; use only {known:?}"))),
            None => Ok(Self(fields)),
        }
    }

    pub fn name(&self) -> Result<&str, Problem> {
        let is_valid = |name: &&str| {
            name.len() <= NAME_BYTES_MAX
                && name.starts_with(|char: char| char.is_ascii_alphanumeric())
                && name.chars().all(|char| char.is_ascii_alphanumeric() || "-_.".contains(char))
        };
        self.0.get("name").and_then(Value::as_str).filter(is_valid).ok_or_else(|| {
            bad("name", "give up to 63 letters, digits, hyphens, underscores and dots, starting with a letter or a digit")
        })
    }

    /// The quota that the body gives, or `old` if it gives none.
    pub fn quota(&self, old: Option<u64>) -> Result<u64, Problem> {
        let quota = self.0.get("quota").map_or(old, size).filter(|&bytes| bytes >= QUOTA_BYTES_MIN);
        quota.ok_or_else(|| bad("quota", r#"give a size of 64K or more, in bytes or as in "64M""#))
    }

    /// A field that is absent keeps the `old` limit, and one that is null lifts it.
    pub fn limits(&self, old: Limits) -> Result<Limits, Problem> {
        let limit = |field: &str, old, read: fn(&Value) -> Option<u64>| match self.0.get(field) {
            None => Ok(old),
            Some(Value::Null) => Ok(None),
            Some(value) => {
                read(value).filter(|most| (1..=LIMIT_MAX).contains(most)).map(Some).ok_or_else(
                    || bad(field, "give a whole number from 1 to 2^40, or null for no limit"),
                )
            }
        };
        Ok(Limits {
            connections: limit(LIMITS[0], old.connections, Value::as_u64)?,
            operations_per_second: limit(LIMITS[1], old.operations_per_second, Value::as_u64)?,
            bytes_per_second: limit(LIMITS[2], old.bytes_per_second, size)?,
        })
    }

    pub fn is_suspended(&self, old: bool) -> Result<bool, Problem> {
        let given = self.0.get("suspended").map_or(Some(old), Value::as_bool);
        given.ok_or_else(|| bad("suspended", "give true or false"))
    }

    pub fn rights(&self) -> Result<Rights, Problem> {
        let read = |value: &Value| {
            serde_json::from_value(value.clone()).ok().filter(|_| value.is_string())
        };
        self.0
            .get("access")
            .map_or(Some(Rights::Full), read)
            .ok_or_else(|| bad("access", "give full, no-flush or read-only"))
    }

    pub fn certificate(&self) -> Result<Option<Digest>, Problem> {
        let Some(value) = self.0.get("certificate") else { return Ok(None) };
        let own =
            value.as_str().and_then(|text| CertificateDer::from_pem_slice(text.as_bytes()).ok());
        let own = own.filter(|own| rustls::server::ParsedCertificate::try_from(own).is_ok());
        own.map(|own| Some(Digest::of(&[&own]))).ok_or_else(|| {
            bad("certificate", "give the client's X.509 version 3 certificate, in PEM")
        })
    }
}

fn size(value: &Value) -> Option<u64> {
    value.as_u64().or_else(|| parse_size(value.as_str()?).ok())
}
