//! Measuring several things in turns, and reporting how they compare.
//!
//! A machine's speed drifts more between rounds than within one. So in each round every side has a
//! turn, ratios are taken within a round, and the median of those is reported.

mod findings;
mod loaded;
mod plot;
mod sample;

use std::time::Duration;

use anyhow::{Context, Result};

pub(crate) use findings::{Figure, Findings, Section};
pub(crate) use loaded::Loaded;
pub(crate) use plot::Curve;
pub(crate) use sample::{Cost, Sample, Series, median};

use crate::progress::Progress;

/// Something that can be measured for a time, and leaves the machine alone between its turns.
pub(crate) struct Side<'a> {
    name: String,
    turn: Box<dyn FnMut(Duration) -> Result<Sample> + 'a>,
}

impl<'a> Side<'a> {
    pub fn new(name: impl Into<String>, turn: impl FnMut(Duration) -> Result<Sample> + 'a) -> Self {
        Self { name: name.into(), turn: Box::new(turn) }
    }

    /// Tells apart two sides that are one server.
    pub fn labelled(self, label: &str) -> Self {
        Self { name: format!("{}, {label}", self.name), ..self }
    }
}

/// How many turns each side has, and how long one is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    pub rounds: u32,
    pub turn: Duration,
}

impl Plan {
    /// The order rotates, so that no side always goes first.
    pub fn interleave(self, mut sides: Vec<Side<'_>>) -> Result<Vec<Series>> {
        let progress = Progress::new("rounds");
        let turns = self.rounds as usize * sides.len();
        let mut samples = vec![Vec::new(); sides.len()];
        for turn in 0..turns {
            progress.show(turn as f64 / turns as f64);
            let index = (turn + turn / sides.len()) % sides.len();
            let side = &mut sides[index];
            samples[index].push((side.turn)(self.turn).with_context(|| side.name.clone())?);
        }
        let series = sides.into_iter().zip(samples);
        Ok(series.map(|(side, rounds)| Series::new(side.name, rounds)).collect())
    }

    pub fn compare<const N: usize>(self, sides: [Side<'_>; N]) -> Result<[Series; N]> {
        Ok(self.interleave(sides.into())?.try_into().expect("a series for each side"))
    }

    /// For what only prepares a comparison, or is one of many points.
    pub fn brief(self) -> Self {
        Self { rounds: self.rounds.min(3), turn: self.turn / 4 }
    }

    /// Keeps the candidate with the best rate in brief trials, and notes what each gave. A lone
    /// candidate's trials warm it up.
    pub fn fastest<T>(
        self,
        mut candidates: Vec<T>,
        side: impl Fn(&T) -> Side<'_>,
        section: &mut Section,
    ) -> Result<T> {
        let trials = self.brief().interleave(candidates.iter().map(side).collect())?;
        let rate = |index: usize| trials[index].median.per_second;
        if trials.len() > 1 {
            let tried = trials.iter().map(|t| format!("{}: {:.0}/s", t.name, t.median.per_second));
            section.notes.push(format!("Tried {}.", tried.collect::<Vec<_>>().join("; ")));
        }
        let best = (0..trials.len()).max_by(|&a, &b| rate(a).total_cmp(&rate(b)));
        Ok(candidates.swap_remove(best.context("there is nothing to measure")?))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    const PLAN: Plan = Plan { rounds: 3, turn: Duration::ZERO };

    fn at(per_second: f64) -> Result<Sample> {
        Ok(Sample { per_second, ..Sample::default() })
    }

    #[test]
    fn each_side_goes_first_in_turn() {
        let order = &RefCell::new(String::new());
        let side = |name| {
            Side::new(name, move |_| {
                order.borrow_mut().push_str(name);
                at(1.0)
            })
        };
        PLAN.compare(["a", "b", "c"].map(side)).unwrap();
        assert_eq!(*order.borrow(), "abcbcacab");
    }

    #[test]
    fn the_fastest_candidate_is_kept() {
        let mut section = Section::default();
        let best =
            PLAN.fastest(vec![2.0, 9.0, 4.0], |&r| Side::new("x", move |_| at(r)), &mut section);
        assert_eq!(best.unwrap(), 9.0);
        assert_eq!(section.notes, ["Tried x: 2/s; x: 9/s; x: 4/s."]);
    }
}
