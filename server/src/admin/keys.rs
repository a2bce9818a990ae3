//! `/v1/keys`: the busiest keys, the largest values and the prefixes, of all tenants together.

use hyper::StatusCode;
use serde_json::{Value, json};

use super::routes::Problem;
use crate::instance::Instance;
use crate::traffic::{Row, escape};

pub(super) fn list(instance: &Instance) -> Result<Value, Problem> {
    if !instance.limits.may_dump {
        return Err(Problem::new(StatusCode::FORBIDDEN, "the server shows no keys, as it has -X"));
    }
    let (tables, now, names) =
        (&instance.traffic.tables, instance.store.seconds(), instance.tenant_names());
    let keys = |rows: Vec<Row<u64>>, field: &str| -> Value {
        let describe = |Row { space, name, figure }| json!({ "tenant": names.get(&space), "key": escape(&name), field: figure });
        rows.into_iter().map(describe).collect()
    };
    let prefixes = tables.prefixes(None).into_iter().map(|Row { space, name, figure }| {
        let ([gets, hits, sets, deletes], tenant, prefix) = (figure, names.get(&space), escape(&name));
        json!({ "tenant": tenant, "prefix": prefix, "gets": gets, "hits": hits, "sets": sets, "deletes": deletes })
    });
    Ok(json!({
        "busiest": keys(tables.busiest(None, now), "requests"),
        "largest": keys(tables.largest(None, now), "bytes"),
        "prefixes": Value::from_iter(prefixes),
    }))
}
