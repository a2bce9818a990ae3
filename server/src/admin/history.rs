//! `/history`, as `openapi.json` describes it.

use hyper::StatusCode;
use serde_json::{Value, json};
use windrow_engine::metrics::Latencies;

use super::routes::Problem;
use crate::access::Role;
use crate::history::{BUSIEST, COUNTS, History, LEVELS, Period};
use crate::process::clock;
use crate::traffic::{HitRatios, escape};

const DEFAULT_SECONDS: u64 = 300;

/// `role` is that of the request's token, if it has one.
pub(super) fn render(
    history: &History,
    query: &str,
    role: Option<Role>,
) -> Result<String, Problem> {
    let seconds = query.split('&').find_map(|pair| pair.strip_prefix("seconds="));
    let seconds = seconds.map_or(Some(DEFAULT_SECONDS), |text| text.parse().ok());
    let seconds = seconds.filter(|seconds| (1..=History::SECONDS_MAX).contains(seconds));
    let seconds = seconds.ok_or_else(|| {
        let cause = format!("give a whole number from 1 to {}", History::SECONDS_MAX);
        Problem::in_field(StatusCode::BAD_REQUEST, "seconds", cause)
    })?;
    let now = clock::since_epoch().as_secs();
    // As one tree of values, a day's periods would take several times the memory.
    let (step, periods) = history.read((now, seconds), |step, periods| {
        (step, Vec::from_iter(periods.map(|period| describe(period, role).to_string())).join(","))
    });
    let (counts, levels) = (json!(COUNTS), json!(LEVELS));
    Ok(format!(
        r#"{{"now":{now},"step":{step},"counts":{counts},"levels":{levels},"periods":[{periods}]}}"#
    ))
}

fn describe(period: &Period, role: Option<Role>) -> Value {
    let (gets, hits) = (period.count("gets"), period.count("hits"));
    let modelled = HitRatios::COUNTS.map(|name| period.count(name));
    let ratios = HitRatios::new(gets, gets.saturating_sub(hits), modelled);
    let keys = period.keys.iter().take(BUSIEST).map(|(name, requests)| {
        json!({ "tenant": name.0, "key": escape(&name.1), "requests": requests })
    });
    let tenants = period.tenants.iter().take(BUSIEST);
    let tenants = tenants.map(|(name, requests)| json!({ "tenant": name, "requests": requests }));
    json!({
        "time": period.time,
        "measured_ms": period.measured_ms,
        "starts": period.starts,
        "counts": period.counts,
        "levels": period.levels,
        "latency_us": ([0.5, 0.99].map(|share| quantile_us(&period.latencies, share))),
        "hit_ratios": ratios.map(|HitRatios(all)| all.map(|ratio| (ratio * 1e4).round() / 1e4)),
        "tenants": role.map(|_| Vec::from_iter(tenants)),
        "keys": (role == Some(Role::Admin)).then(|| Vec::from_iter(keys)),
    })
}

/// Interpolates within a bucket. None if there were no gets.
fn quantile_us(buckets: &[u64], share: f64) -> Option<u64> {
    let mut wanted = buckets.iter().map(|&count| count as f64).sum::<f64>() * share;
    let (mut start_us, (_, ends)) = (0, Latencies::sum([].into_iter()));
    for (&count, (end_us, _)) in buckets.iter().zip(ends) {
        let end_us = end_us.unwrap_or(start_us);
        if count > 0 && wanted <= count as f64 {
            return Some(start_us + ((end_us - start_us) as f64 * wanted / count as f64) as u64);
        }
        (start_us, wanted) = (end_us, wanted - count as f64);
    }
    None
}
