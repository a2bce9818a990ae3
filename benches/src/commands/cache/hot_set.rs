//! Items that are read again and again, beside a flood of new keys that are never read.

use anyhow::Result;

use super::Bench;
use super::trial::{Items, Trial};
use crate::comparison::{Figure, Section};

const STEPS_PER_LAP: u32 = 4;
const READS_PER_STEP: u32 = 2;

pub(super) fn in_store(bench: Bench<'_>, percent: u32, section: &mut Section) -> Result<()> {
    let mut trial = Trial::start(bench)?;
    let items = trial.items(bench.options.value_size, bench.options.laps + 1)?;
    let room = format!("a store of {} MiB", trial.device_bytes >> 20);
    run(bench, trial, items, percent, &room, section)
}

/// The quota is half of the store, and the flood is the tenant's own.
pub(super) fn in_quota(bench: Bench<'_>, percent: u32, section: &mut Section) -> Result<()> {
    let mut trial = Trial::with_tenants(bench)?;
    let quota_bytes = trial.device_bytes / 2;
    let items =
        trial.tenant("hot", quota_bytes, bench.options.value_size, bench.options.laps + 1)?;
    run(bench, trial, items, percent, &format!("a quota of {} MiB", quota_bytes >> 20), section)
}

fn run(
    Bench { options, .. }: Bench<'_>,
    mut trial: Trial<'_>,
    mut items: Items,
    percent: u32,
    room: &str,
    section: &mut Section,
) -> Result<()> {
    let (hot_count, flood_count) = (items.share(percent), items.capacity / STEPS_PER_LAP);
    let steps = options.laps * STEPS_PER_LAP;
    section.work = format!(
        "{hot_count} values of {} bytes take {percent}% of {room}. {steps} times, each is read \
         twice and {flood_count} new keys are stored. What is lost is not stored again.",
        options.value_size
    );
    let hot = trial.store(&mut items, hot_count)?;
    let (wear, ()) = trial.wear_of(section, |trial| {
        for _ in 0..steps {
            for _ in 0..READS_PER_STEP {
                trial.missing(&mut items, &hot)?;
            }
            trial.store(&mut items, flood_count)?;
        }
        Ok(())
    })?;
    let kept = 1.0 - trial.missing(&mut items, &hot)? as f64 / f64::from(hot_count);
    section.judge("98% kept", kept >= 0.98);
    section.figures = vec![Figure::new(kept * 100.0, "% kept"), wear.amplification()];
    Ok(())
}
