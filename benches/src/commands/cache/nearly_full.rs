//! A store that is 78% full, under traffic that adds no live data and so should evict nothing.

use anyhow::Result;

use super::Bench;
use super::clients::{Clients, Step, lock_cycle};
use super::trial::{Items, KEY_BYTES, Trial, Wear, loss};
use crate::comparison::Section;
use crate::load::{Until, Workload};

const FULL_PERCENT: u32 = 78;
/// One client that waits for a flush in each cycle writes too little to make the log wrap around.
const LOCKERS: u32 = 16;
const TOUCHED_KEYS: u64 = 20;
const REWRITTEN_KEYS: u32 = 100;
const TOUCH_TTL_SECONDS: u64 = 86_400;

pub(super) fn locks(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    let (_, none_lost) = run(bench, section, |trial, _| {
        let clients = Clients { count: LOCKERS, ..Clients::one(bench.options.duration) };
        let (cycles, _) = clients.repeat(&mut trial.server, lock_cycle)?;
        Ok(format!("{LOCKERS} clients take and release their locks {cycles} times in all"))
    })?;
    section.judge("none evicted", none_lost);
    Ok(())
}

pub(super) fn touches(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    let (_, none_lost) = run(bench, section, |trial, _| {
        let client = Clients::one(bench.options.duration);
        let (touches, _) = client.repeat(&mut trial.server, |control, Step { done, .. }| {
            // Each touch of a key changes its expiry, so that the server cannot skip it.
            let ttl = TOUCH_TTL_SECONDS + done / TOUCHED_KEYS % TOUCH_TTL_SECONDS;
            let key = done % TOUCHED_KEYS;
            control.expect(&format!("touch {key:0KEY_BYTES$} {ttl}"), "TOUCHED")
        })?;
        Ok(format!("one client sends {touches} touches of {TOUCHED_KEYS} of them"))
    })?;
    section.judge("none evicted", none_lost);
    Ok(())
}

pub(super) fn rewrites(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    let (wear, none_lost) = run(bench, section, |trial, items| {
        let sets = u64::from(bench.options.laps) * u64::from(items.capacity);
        let workload = Workload::uniform(0..REWRITTEN_KEYS, 1.0, Until::Sets(sets));
        trial.run(items, "rewriting", &workload)?;
        Ok(format!("{sets} sets rewrite {REWRITTEN_KEYS} of them"))
    })?;
    let amplification = wear.amplification();
    section.judge("none evicted, at most 2×", none_lost && amplification.value <= 2.0);
    section.figures.push(amplification);
    Ok(())
}

/// `traffic` says what it did. Returns what it wrote, and whether every item outlasted it.
fn run(
    bench: Bench<'_>,
    section: &mut Section,
    traffic: impl FnOnce(&mut Trial<'_>, &mut Items) -> Result<String>,
) -> Result<(Wear, bool)> {
    let value_bytes = bench.options.value_size;
    let mut trial = Trial::start(bench)?;
    let mut items = trial.items(value_bytes, 1)?;
    let count = items.share(FULL_PERCENT);
    let keys = trial.store(&mut items, count)?;
    let percent = trial.used_bytes(&items)? as f64 * 100.0 / trial.device_bytes as f64;
    let (wear, what) = trial.wear_of(section, |trial| traffic(trial, &mut items))?;
    section.work = format!(
        "{count} values of {value_bytes} bytes take {percent:.1}% of a store of {} MiB. \
         Then {what}.",
        trial.device_bytes >> 20
    );
    let missing = trial.missing(&mut items, &keys)?;
    section.figures.push(loss(missing, keys.len()));
    Ok((wear, missing == 0))
}
