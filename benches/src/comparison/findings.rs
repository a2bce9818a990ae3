//! A command's figures beside their targets, as Markdown, JSON and plots.

use std::fmt;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::{Curve, Sample, Series, plot};
use crate::interrupt;

#[derive(Debug, Serialize)]
pub(crate) struct Figure {
    pub value: f64,
    /// What follows the number.
    pub unit: String,
    /// The lowest and the highest round.
    pub range: Option<(f64, f64)>,
}

/// One scenario: a row of the table, and what lies behind it.
#[derive(Default, Serialize)]
pub(crate) struct Section {
    pub name: String,
    /// What was run, in a sentence or two.
    pub work: String,
    pub figures: Vec<Figure>,
    target: Option<&'static str>,
    met: Option<bool>,
    sides: Vec<Series>,
    pub curves: Vec<Curve>,
    pub notes: Vec<String>,
    /// Why the scenario has no result, or one that is void.
    error: Option<String>,
}

#[derive(Serialize)]
pub(crate) struct Findings {
    setting: String,
    scenarios: Vec<Section>,
}

impl Figure {
    pub fn new(value: f64, unit: &str) -> Self {
        Self { value, unit: unit.to_owned(), range: None }
    }
}

impl Section {
    pub fn judge(&mut self, target: &'static str, met: bool) {
        (self.target, self.met) = (Some(target), Some(met));
    }

    /// Adds sides to the table, with a note on each thing that may have bent their figures.
    pub fn show(&mut self, sides: impl IntoIterator<Item = Series>) {
        for series in sides {
            if series.median.miss_share > Some(0.001) {
                self.notes.push(format!("{} lost items.", series.name));
            }
            if let older @ 1.. = series.median.older {
                self.notes.push(format!("{} returned {older} replaced values.", series.name));
            }
            if series.client_was_full() {
                self.notes
                    .push(format!("The client was full, and may have held back {}.", series.name));
            }
            self.sides.push(series);
        }
    }

    /// Voids the scenario unless, in every round, a side read about `least_bytes` an operation.
    pub fn expect_reads(&mut self, series: &Series, least_bytes: u64) {
        let bytes = series.rounds.iter().filter_map(|sample| sample.read_bytes);
        let share = bytes.fold(f64::INFINITY, f64::min) / least_bytes as f64;
        if share < 0.75 {
            self.error = Some(format!(
                "{} is not reading from the device, so the comparison is void; \
                 use more data, and a --folder on a disk",
                series.name
            ));
        } else if share < 0.95 {
            self.notes.push(format!("{} served some gets from RAM.", series.name));
        }
    }
}

impl Findings {
    /// Runs each scenario, going on after one that fails. `output` is brought up to date after
    /// each, so that an interrupted run leaves what it has found.
    pub fn gather<S: clap::ValueEnum>(
        setting: String,
        scenarios: &[S],
        output: Option<&Path>,
        mut run: impl FnMut(&S, &mut Section) -> Result<()>,
    ) -> Result<Self> {
        let mut findings = Self { setting, scenarios: Vec::new() };
        findings.save(output)?;
        for scenario in scenarios {
            let value = scenario.to_possible_value().expect("no scenario is hidden");
            let mut section = Section { name: value.get_name().to_owned(), ..Section::default() };
            if let Err(error) = run(scenario, &mut section) {
                interrupt::check()?;
                section.error = Some(format!("{error:#}"));
            }
            section.met = section.met.filter(|_| section.error.is_none());
            eprintln!("{}", section.row());
            findings.scenarios.push(section);
            findings.save(output)?;
        }
        Ok(findings)
    }

    fn save(&self, output: Option<&Path>) -> Result<()> {
        let Some(folder) = output else { return Ok(()) };
        let save = || {
            fs::create_dir_all(folder)?;
            let mut markdown = self.to_string();
            for Section { name, curves, .. } in &self.scenarios {
                if !curves.is_empty() {
                    fs::write(folder.join(format!("{name}.svg")), plot::draw(curves)?)?;
                    markdown += &format!("\n![{name}: latency against throughput]({name}.svg)\n");
                }
            }
            fs::write(folder.join("results.md"), markdown)?;
            anyhow::Ok(fs::write(folder.join("results.json"), serde_json::to_string_pretty(self)?)?)
        };
        save().with_context(|| format!("cannot write in {}; change --output", folder.display()))
    }

    /// A target that is not met is a finding, and no failure.
    pub fn check(&self) -> Result<()> {
        let error =
            |section: &Section| Some(format!("{}: {}", section.name, section.error.as_ref()?));
        let errors: Vec<_> = self.scenarios.iter().filter_map(error).collect();
        ensure!(errors.is_empty(), "{}", errors.join("\n"));
        Ok(())
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = if self.value.abs() < 100.0 { 2 } else { 0 };
        write!(f, "**{:.digits$}**{}", self.value, self.unit)?;
        match self.range {
            Some((lowest, highest)) if lowest < highest => {
                write!(f, " ({lowest:.2} to {highest:.2})")
            }
            _ => Ok(()),
        }
    }
}

impl Section {
    fn row(&self) -> String {
        let figures: Vec<_> = self.figures.iter().map(Figure::to_string).collect();
        let met = match (&self.error, self.met) {
            (Some(_), _) => "**failed**",
            (_, Some(true)) => "yes",
            (_, Some(false)) => "**no**",
            (_, None) => "",
        };
        format!(
            "| {} | {} | {} | {met} |",
            self.name,
            figures.join("; "),
            self.target.unwrap_or("")
        )
    }
}

fn write_sample(f: &mut fmt::Formatter<'_>, name: &str, sample: &Sample) -> fmt::Result {
    write!(f, "| {name} | {:.0} |", sample.per_second)?;
    for (value, digits) in [
        (sample.p50_us, 0),
        (sample.p99_us, 0),
        (sample.cpu_us, 2),
        (sample.client_cpu_us, 2),
        (sample.read_bytes, 0),
        (sample.miss_share.map(|share| share * 100.0), 2),
    ] {
        match value {
            Some(value) => write!(f, " {value:.digits$} |")?,
            None => write!(f, " |")?,
        }
    }
    writeln!(f)
}

impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "\n### {}\n\n{}", self.name, self.work)?;
        if !self.sides.is_empty() || !self.curves.is_empty() {
            write!(f, "\n| side | operations/s | p50 µs | p99 µs | CPU µs each ")?;
            writeln!(f, "| client CPU µs each | bytes read each | missing % |")?;
            writeln!(f, "|---{}|", "|--:".repeat(7))?;
        }
        self.sides.iter().try_for_each(|side| write_sample(f, &side.name, &side.median))?;
        for Curve { name, points } in &self.curves {
            points.iter().try_for_each(|point| write_sample(f, name, point))?;
        }
        if !self.notes.is_empty() {
            writeln!(f)?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "- {note}"))?;
        self.error.iter().try_for_each(|error| writeln!(f, "\n**Failed:** {error}"))
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{}\n\n| scenario | measured | target | met |\n|---|---|---|---|",
            self.setting
        )?;
        self.scenarios.iter().try_for_each(|section| writeln!(f, "{}", section.row()))?;
        self.scenarios.iter().try_for_each(|section| section.fmt(f))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_reading(read_bytes: f64) -> Section {
        let sample = |bytes| Sample { read_bytes: Some(bytes), ..Sample::default() };
        let series = Series::new("side".to_owned(), vec![sample(1536.0), sample(read_bytes)]);
        let mut section = Section::default();
        section.judge("2×", true);
        section.expect_reads(&series, 1024);
        section
    }

    #[test]
    fn a_round_read_from_ram_is_noted_and_then_void() {
        let outcome = |section: Section| (section.notes.len(), section.row().contains("yes"));
        assert_eq!(outcome(after_reading(1536.0)), (0, true));
        assert_eq!(outcome(after_reading(900.0)), (1, true));
        assert_eq!(outcome(after_reading(100.0)), (0, false));
    }
}
