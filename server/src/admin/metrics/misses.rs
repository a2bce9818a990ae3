//! Why gets miss, what another size of flash would change, and how old evicted items are.

use std::fmt;

use prometheus_client::encoding::NoLabelSet;
use prometheus_client::metrics::MetricType;
use windrow_engine::metrics::EvictionAges;

use super::page::Page;
use crate::metrics::{Counters, Counts};
use crate::traffic::HitRatios;

pub(super) fn write(page: &mut Page<'_>, counts: &Counts, ages: &EvictionAges) -> fmt::Result {
    let causes = Counters::MISS_CAUSES.map(|cause| (cause, counts.get(&format!("get_{cause}"))));
    page.counters("misses", "Misses by their cause, from a sample of the keys", "cause", causes)?;
    let modelled =
        ["0.5", "1", "2", "4"].into_iter().zip(HitRatios::COUNTS.map(|name| counts.get(name)));
    page.counters(
        "model_misses",
        "Misses of a model with this many times the flash",
        "flash",
        modelled,
    )?;

    let help = "The hit ratio since the start, with this many times the flash";
    let mut family =
        page.0.encode_descriptor("estimated_hit_ratio", help, None, MetricType::Gauge)?;
    let ratios = HitRatios::of(counts).into_iter().flat_map(|HitRatios(ratios)| ratios);
    for (flash, ratio) in ["0.5", "2", "4"].into_iter().zip(ratios) {
        family.encode_family(&[("flash", flash)])?.encode_gauge(&ratio)?;
    }

    let ends =
        (0..EvictionAges::BUCKETS - 1).map(|bucket| f64::from(1 << bucket)).chain([f64::MAX]);
    let (help, buckets) =
        ("Time from an item's last write to its eviction", Vec::from_iter(ends.zip(ages.counts)));
    let mut family =
        page.0.encode_descriptor("evicted_age_seconds", help, None, MetricType::Histogram)?;
    family.encode_histogram::<NoLabelSet>(
        ages.total_seconds as f64,
        ages.counts.iter().sum(),
        &buckets,
        None,
    )
}
