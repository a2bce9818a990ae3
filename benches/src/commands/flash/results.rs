//! Medians, ratios, and the checks that a comparison was fair.

use std::fmt;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::Kind;
use crate::commands::Outcome;
use crate::commands::options::Cores;

/// One side in one round. For fio, a hit is a read.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(super) struct Sample {
    pub hits_per_second: f64,
    pub p50_us: f64,
    pub p99_us: f64,
    pub cpu_us_per_hit: f64,
    pub device_bytes_per_hit: f64,
    pub miss_share: f64,
    pub client_cpu_share: f64,
}

#[derive(Serialize)]
pub(super) struct Series {
    side: Kind,
    name: String,
    /// Each field is its own median.
    median: Sample,
    rounds: Vec<Sample>,
}

/// A configuration that was tried before the rounds.
#[derive(Serialize)]
pub(super) struct Trial {
    pub name: String,
    pub hits_per_second: f64,
}

#[derive(Serialize)]
pub(super) struct Settings {
    pub items: u32,
    pub value_bytes: u64,
    pub connections: usize,
    pub depth: usize,
    pub rounds: u32,
    pub seconds: f64,
    pub device_bytes: u64,
    pub memory_mib: u64,
    pub cores: Cores,
}

/// One side's rate over another's, taken within each round.
#[derive(Serialize)]
struct Ratio {
    name: String,
    median: f64,
    lowest: f64,
    highest: f64,
}

#[derive(Serialize)]
pub(in crate::commands) struct Results {
    settings: Settings,
    sides: Vec<Series>,
    ratios: Vec<Ratio>,
    trials: Vec<Trial>,
    warnings: Vec<String>,
}

/// Of at least one value.
pub(super) fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

impl Series {
    pub fn new(side: Kind, name: String, rounds: Vec<Sample>) -> Self {
        let of = |field: fn(&Sample) -> f64| median(rounds.iter().map(field));
        let median = Sample {
            hits_per_second: of(|sample| sample.hits_per_second),
            p50_us: of(|sample| sample.p50_us),
            p99_us: of(|sample| sample.p99_us),
            cpu_us_per_hit: of(|sample| sample.cpu_us_per_hit),
            device_bytes_per_hit: of(|sample| sample.device_bytes_per_hit),
            miss_share: of(|sample| sample.miss_share),
            client_cpu_share: of(|sample| sample.client_cpu_share),
        };
        Self { side, name, median, rounds }
    }

    /// In the worst round, the bytes read over the least that hits from the device must read.
    fn device_share(&self, value_bytes: u64) -> f64 {
        let least_bytes = match self.side {
            // The page cache reads whole pages.
            Kind::Extstore => value_bytes.max(rustix::param::page_size() as u64),
            Kind::Windrow | Kind::Fio => value_bytes,
        };
        let bytes = self.rounds.iter().map(|sample| sample.device_bytes_per_hit);
        bytes.fold(f64::INFINITY, f64::min) / least_bytes as f64
    }

    fn over(&self, other: &Self) -> Ratio {
        let pairs = self.rounds.iter().zip(&other.rounds);
        let ratios = pairs.map(|(own, other)| own.hits_per_second / other.hits_per_second);
        Ratio {
            name: format!("{:?}/{:?}", self.side, other.side).to_lowercase(),
            median: median(ratios.clone()),
            lowest: ratios.clone().fold(f64::INFINITY, f64::min),
            highest: ratios.fold(0.0, f64::max),
        }
    }
}

impl Results {
    pub(super) fn new(settings: Settings, sides: Vec<Series>, trials: Vec<Trial>) -> Self {
        let ratios = sides.iter().skip(1).map(|other| sides[0].over(other)).collect();
        let mut warnings = Vec::new();
        if settings.cores.server == settings.cores.client {
            warnings.push("the client shared the server's core".to_owned());
        }
        for series @ Series { name, median, .. } in &sides {
            if series.device_share(settings.value_bytes) < 0.95 {
                warnings.push(format!("{name} served some gets from RAM, not from the device"));
            }
            if median.miss_share > 0.001 {
                warnings.push(format!("{name} lost items, and spent time on misses"));
            }
            if median.client_cpu_share > 0.9 {
                warnings.push(format!("the client's core was full, and may have held back {name}"));
            }
        }
        Self { settings, sides, ratios, trials, warnings }
    }
}

impl Outcome for Results {
    fn check(&self) -> Result<()> {
        for series in &self.sides {
            ensure!(
                series.device_share(self.settings.value_bytes) >= 0.75,
                "{} is not reading from the device, so the comparison is void; \
                 raise --items, or give a --folder on a disk",
                series.name
            );
        }
        Ok(())
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { items, value_bytes, connections, depth, rounds, seconds, .. } =
            self.settings;
        writeln!(
            f,
            "Uniform gets of {items} values of {value_bytes} bytes, {connections} connections \
             {depth} deep. Medians of {rounds} rounds of {seconds} s.\n"
        )?;
        write!(f, "| side | hits/s | p50 µs | p99 µs | server CPU µs a hit ")?;
        writeln!(f, "| device bytes a hit | misses | client CPU |")?;
        writeln!(f, "|---|--:|--:|--:|--:|--:|--:|--:|")?;
        for Series { name, median, .. } in &self.sides {
            writeln!(
                f,
                "| {name} | {:.0} | {:.0} | {:.0} | {:.1} | {:.0} | {:.2}% | {:.0}% |",
                median.hits_per_second,
                median.p50_us,
                median.p99_us,
                median.cpu_us_per_hit,
                median.device_bytes_per_hit,
                median.miss_share * 100.0,
                median.client_cpu_share * 100.0
            )?;
        }
        writeln!(f)?;
        for Ratio { name, median, lowest, highest } in &self.ratios {
            writeln!(f, "- {name}: **{median:.2}** (rounds from {lowest:.2} to {highest:.2})")?;
        }
        for Trial { name, hits_per_second } in &self.trials {
            writeln!(f, "- tried {name}: {hits_per_second:.0} hits/s")?;
        }
        self.warnings.iter().try_for_each(|warning| writeln!(f, "\n**WARNING: {warning}.**"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn series(side: Kind, rates: &[f64], device_bytes_per_hit: f64) -> Series {
        let sample = |&hits_per_second| Sample {
            hits_per_second,
            device_bytes_per_hit,
            ..Sample::default()
        };
        Series::new(side, format!("{side:?}"), rates.iter().map(sample).collect())
    }

    fn results(sides: Vec<Series>) -> Results {
        let settings = Settings {
            items: 1000,
            value_bytes: 1024,
            connections: 1,
            depth: 1,
            rounds: 3,
            seconds: 1.0,
            device_bytes: 1 << 30,
            memory_mib: 64,
            cores: Cores { server: 1, client: 0 },
        };
        Results::new(settings, sides, Vec::new())
    }

    #[test]
    fn ratios_are_taken_within_rounds() {
        let results = results(vec![
            series(Kind::Windrow, &[10.0, 40.0, 90.0], 1536.0),
            series(Kind::Fio, &[5.0, 80.0, 30.0], 1536.0),
        ]);
        let Ratio { name, median, lowest, highest } = &results.ratios[0];
        assert_eq!((name.as_str(), *median, *lowest, *highest), ("windrow/fio", 2.0, 0.5, 3.0));
        assert!(results.check().is_ok() && results.warnings.is_empty());
    }

    #[test]
    fn an_even_count_has_its_median_between_two() {
        assert_eq!(median([9.0, 1.0, 4.0, 2.0].into_iter()), 3.0);
    }

    #[test]
    fn reading_from_ram_warns_and_then_fails() {
        let slightly = results(vec![series(Kind::Windrow, &[1.0], 900.0)]);
        assert!(slightly.check().is_ok() && slightly.warnings.len() == 1);
        assert!(results(vec![series(Kind::Windrow, &[1.0], 100.0)]).check().is_err());
        assert!(results(vec![series(Kind::Extstore, &[1.0], 1536.0)]).check().is_err());
    }
}
