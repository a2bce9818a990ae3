//! What one turn gave, and medians and ratios over rounds.

use serde::Serialize;

use super::Figure;
use crate::host::Usage;
use crate::load::Report;

/// One side in one round. An operation is a key that was asked for, a change, or a read by fio.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Sample {
    /// Operations other than misses, which are quick and would flatter a server that lost items.
    pub per_second: f64,
    /// Of the gets that hit, or of the writes if there were none.
    pub p50_us: Option<f64>,
    pub p99_us: Option<f64>,
    /// For each operation, as are the next two.
    pub cpu_us: Option<f64>,
    pub client_cpu_us: Option<f64>,
    pub read_bytes: Option<f64>,
    pub miss_share: Option<f64>,
    /// Gets that returned a value which had been replaced.
    pub older: u64,
    /// How much of its threads' time the client ran for.
    pub client_busy_share: Option<f64>,
}

/// What a turn took.
#[derive(Clone, Copy)]
pub(crate) struct Cost {
    pub seconds: f64,
    pub usage: Usage,
}

impl Sample {
    pub fn new(operations: u64, cost: Cost) -> Self {
        let each = |all: f64| (operations > 0).then(|| all / operations as f64);
        Self {
            per_second: operations as f64 / cost.seconds,
            cpu_us: each(cost.usage.cpu_seconds * 1e6),
            read_bytes: each(cost.usage.read_bytes as f64),
            ..Self::default()
        }
    }

    pub fn of_run(report: &Report, usage: Usage) -> Self {
        let latency = report.hit_latency.or(report.write_latency);
        Self {
            p50_us: latency.map(|latency| latency.p50_us),
            p99_us: latency.map(|latency| latency.p99_us),
            miss_share: (report.gets() > 0).then(|| report.misses as f64 / report.gets() as f64),
            older: report.older,
            ..Self::new(
                report.operations() - report.misses,
                Cost { seconds: report.seconds, usage },
            )
        }
    }

    /// `cores` is the client's CPU time over the time that passed.
    pub fn with_client(self, cores: f64, threads: usize) -> Self {
        Self {
            client_cpu_us: Some(cores * 1e6 / self.per_second),
            client_busy_share: Some(cores / threads as f64),
            ..self
        }
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct Series {
    pub name: String,
    /// Each field is its own median, but for `older`, which is a sum.
    pub median: Sample,
    pub rounds: Vec<Sample>,
}

pub(crate) fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    Some(values.get(values.len() / 2)?.midpoint(values[(values.len() - 1) / 2]))
}

impl Series {
    pub fn new(name: String, rounds: Vec<Sample>) -> Self {
        let of = |field: fn(&Sample) -> Option<f64>| median(rounds.iter().filter_map(field));
        let median = Sample {
            per_second: of(|sample| Some(sample.per_second)).unwrap_or_default(),
            p50_us: of(|sample| sample.p50_us),
            p99_us: of(|sample| sample.p99_us),
            cpu_us: of(|sample| sample.cpu_us),
            client_cpu_us: of(|sample| sample.client_cpu_us),
            read_bytes: of(|sample| sample.read_bytes),
            miss_share: of(|sample| sample.miss_share),
            older: rounds.iter().map(|sample| sample.older).sum(),
            client_busy_share: of(|sample| sample.client_busy_share),
        };
        Self { name, median, rounds }
    }

    pub fn client_was_full(&self) -> bool {
        self.median.client_busy_share > Some(0.9)
    }

    pub fn rate_over(&self, other: &Self, name: &str) -> Figure {
        self.over(other, name, |sample| Some(sample.per_second))
    }

    pub fn cpu_over(&self, other: &Self, name: &str) -> Figure {
        self.over(other, name, |sample| sample.cpu_us)
    }

    pub fn p99_over(&self, other: &Self, name: &str) -> Figure {
        self.over(other, name, |sample| sample.p99_us)
    }

    pub fn misses_over(&self, other: &Self, name: &str) -> Figure {
        self.over(other, name, |sample| sample.miss_share)
    }

    /// With no round in which both sides have the field, the figure is NaN and meets no target.
    fn over(&self, other: &Self, name: &str, field: fn(&Sample) -> Option<f64>) -> Figure {
        let pairs = self.rounds.iter().zip(&other.rounds);
        let ratios = pairs.filter_map(|(own, other)| Some(field(own)? / field(other)?));
        Figure::of_rounds(ratios, &format!("× {name}"))
    }
}

impl Figure {
    /// The median of some rounds' values, with their range.
    pub fn of_rounds(values: impl Iterator<Item = f64> + Clone, unit: &str) -> Self {
        Self {
            value: median(values.clone()).unwrap_or(f64::NAN),
            unit: unit.to_owned(),
            range: values.clone().reduce(f64::min).zip(values.reduce(f64::max)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn series(rates: &[f64]) -> Series {
        let sample = |&per_second| Sample { per_second, ..Sample::default() };
        Series::new(String::new(), rates.iter().map(sample).collect())
    }

    #[test]
    fn ratios_are_taken_within_rounds() {
        let (own, other) = (series(&[10.0, 40.0, 90.0]), series(&[5.0, 80.0, 30.0]));
        assert_eq!(own.rate_over(&other, "fio").to_string(), "**2.00**× fio (0.50 to 3.00)");
        assert!(own.p99_over(&other, "fio").value.is_nan());
    }

    #[test]
    fn an_even_count_has_its_median_between_two() {
        assert_eq!(series(&[9.0, 1.0, 4.0, 2.0]).median.per_second, 3.0);
    }
}
