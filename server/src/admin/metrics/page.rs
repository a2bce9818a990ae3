//! Writes families of metrics, in Prometheus's text format.

use std::fmt;

use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use windrow_engine::metrics::Latencies;

pub(super) struct Page<'a>(pub DescriptorEncoder<'a>);

impl Page<'_> {
    pub fn gauge(&mut self, name: &str, help: &str, value: f64) -> fmt::Result {
        self.0.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)
    }

    pub fn counter(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        self.0
            .encode_descriptor(name, help, None, MetricType::Counter)?
            .encode_counter::<NoLabelSet, _, u64>(&value, None)
    }

    pub fn gauges<'v>(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        values: impl IntoIterator<Item = (&'v str, u64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Gauge)?;
        values.into_iter().try_for_each(|(part, value)| {
            family.encode_family(&[(label, part)])?.encode_gauge(&value)
        })
    }

    pub fn counters<'v>(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        values: impl IntoIterator<Item = (&'v str, u64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Counter)?;
        values.into_iter().try_for_each(|(part, value)| {
            family
                .encode_family(&[(label, part)])?
                .encode_counter::<NoLabelSet, _, u64>(&value, None)
        })
    }

    pub fn histogram<'a>(
        &mut self,
        name: &str,
        help: &str,
        cores: impl Iterator<Item = &'a Latencies> + Clone,
    ) -> fmt::Result {
        histogram(self.0.encode_descriptor(name, help, None, MetricType::Histogram)?, cores, 1)
    }
}

/// Every `step` buckets of the cores' histograms become one.
pub(super) fn histogram<'a>(
    mut encoder: MetricEncoder<'_>,
    cores: impl Iterator<Item = &'a Latencies> + Clone,
    step: usize,
) -> fmt::Result {
    let (total_us, buckets) = Latencies::sum(cores);
    let merge = |run: &[(Option<u64>, u64)]| {
        let end_us = run.last().and_then(|&(end_us, _)| end_us);
        // The encoder writes the largest number as +Inf.
        (end_us.map_or(f64::MAX, |us| us as f64 / 1e6), run.iter().map(|(_, count)| count).sum())
    };
    let buckets: Vec<(f64, u64)> = buckets.chunks(step).map(merge).collect();
    let count = buckets.iter().map(|(_, count)| count).sum();
    encoder.encode_histogram::<NoLabelSet>(total_us as f64 / 1e6, count, &buckets, None)
}

/// The encoder writes OpenMetrics, which describes a counter by its name without `_total`.
/// Prometheus's own format, which `promtool` and older scrapers read, has the whole name.
pub(super) fn with_whole_names(text: &str) -> String {
    let (mut out, mut lines) = (String::with_capacity(text.len() + 1024), text.lines().peekable());
    while let Some(line) = lines.next() {
        let kind =
            lines.peek().and_then(|next| next.strip_prefix("# TYPE ")?.strip_suffix(" counter"));
        match kind {
            Some(name) => {
                let whole = format!("{name}_total");
                out += &format!("{}\n# TYPE {whole} counter\n", line.replacen(name, &whole, 1));
                lines.next();
            }
            None => out.extend([line, "\n"]),
        }
    }
    out
}
