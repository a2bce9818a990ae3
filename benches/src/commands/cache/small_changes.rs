//! The bytes that a small change to a large value writes.
//!
//! A lone change shares its write with no other, which shows padding. A burst shows what a server
//! puts off writing. Both must meet the target.

use anyhow::Result;

use super::Bench;
use super::clients::{append_byte, check_size, connect, noise};
use super::trial::Trial;
use crate::comparison::{Figure, Section, median};
use crate::control::Control;

pub(super) const APPENDED_VALUE_BYTES: usize = 300_000;
const TOUCHED_VALUE_BYTES: usize = 50_000;
const LONE_CHANGES: u64 = 15;
/// The values take this share of the store, so that reclaim has no part in the figures.
const FULL_PERCENT: u64 = 25;
const VALUES_MAX: u64 = 2000;

pub(super) fn touch(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    let most_kib = run(bench, "touch", TOUCHED_VALUE_BYTES, 0, section, |control, key| {
        control.expect(&format!("touch {key} 86400"), "TOUCHED")
    })?;
    section.judge("at most 8 KiB", most_kib <= 8.0);
    Ok(())
}

pub(super) fn append(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    let most_kib = run(bench, "append of one byte", APPENDED_VALUE_BYTES, 1, section, append_byte)?;
    section.judge("at most one chunk, 64 KiB", most_kib <= 64.0);
    Ok(())
}

/// Changes each value once. Returns the larger figure.
fn run(
    bench: Bench<'_>,
    what: &str,
    value_bytes: usize,
    growth_bytes: u64,
    section: &mut Section,
    change: impl Fn(&mut Control, &str) -> Result<()>,
) -> Result<f64> {
    let mut trial = Trial::start(bench)?;
    let count = trial.device_bytes * FULL_PERCENT / 100 / value_bytes as u64;
    let keys: Vec<_> =
        (0..count.clamp(LONE_CHANGES + 1, VALUES_MAX)).map(|key| format!("large{key}")).collect();
    let (lone, burst) = keys.split_at(LONE_CHANGES as usize);
    section.work = format!(
        "Values of {value_bytes} bytes get one {what} each: {} with a pause after each, and {} \
         with none.",
        lone.len(),
        burst.len()
    );
    let (mut control, value) = (connect(trial.server.address())?, noise(value_bytes));
    keys.iter().try_for_each(|key| control.set(key, &value))?;

    let mut lone_bytes = Vec::new();
    let mut before = trial.wear()?;
    for key in lone {
        change(&mut control, key)?;
        let after = trial.wear()?;
        lone_bytes.push(after.since(before).written_bytes as f64);
        before = after;
    }
    let (wear, ()) =
        trial.wear_of(section, |_| burst.iter().try_for_each(|key| change(&mut control, key)))?;
    let size_bytes = value_bytes as u64 + growth_bytes;
    keys.iter().try_for_each(|key| check_size(&mut control, key, size_bytes))?;

    // The median leaves out the writes that an idle server makes now and then.
    let lone_kib = median(lone_bytes.into_iter()).expect("lone changes") / 1024.0;
    let burst_kib = wear.written_bytes as f64 / burst.len() as f64 / 1024.0;
    section.figures =
        vec![Figure::new(lone_kib, " KiB alone"), Figure::new(burst_kib, " KiB each in a burst")];
    Ok(lone_kib.max(burst_kib))
}
