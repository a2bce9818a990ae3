//! What sets alone cost in writes: in a trickle, in a full cache, and among full tenants.

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::Bench;
use super::trial::{Items, KEY_BYTES, Trial, loss};
use crate::comparison::{Figure, Section};
use crate::load::{Dataset, Generator, Until, Workload};
use crate::progress::Progress;

const TRICKLE_PER_SECOND: u32 = 100;
const TRICKLE_VALUE_BYTES: usize = 100;
const FULL_VALUE_BYTES: u64 = 1024;

const TENANTS: u32 = 16;
/// The most that quotas may add up to.
const SOLD_PERCENT: u64 = 75;
/// Just short of what would make an idle tenant evict.
const IDLE_FULL_PERCENT: u32 = 99;

pub(super) fn trickle(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    let seconds = bench.options.duration.as_secs_f64().ceil() as u64;
    let count = u32::try_from(seconds.saturating_mul(TRICKLE_PER_SECOND.into())).ok();
    let keys = count.and_then(|count| count.checked_add(TRICKLE_PER_SECOND));
    let keys = keys.context("that takes over 4 billion keys; lower --duration")?;
    let mut trial = Trial::start(bench)?;
    section.work = format!(
        "{TRICKLE_PER_SECOND} new values of {TRICKLE_VALUE_BYTES} bytes a second for {seconds} s, \
         in an empty store of {} MiB.",
        trial.device_bytes >> 20
    );
    let mut generator = Generator::new(Dataset::new(keys, KEY_BYTES, TRICKLE_VALUE_BYTES)?, 1);
    let mut send = |trial: &mut Trial<'_>, keys| {
        let sets = Workload { rate: Some(TRICKLE_PER_SECOND.into()), ..Workload::fill(keys) };
        trial.server.run(&mut generator, &sets, &Progress::new("trickling"))
    };
    // The first second's sets may open segments, which a day's do not in proportion.
    send(&mut trial, 0..TRICKLE_PER_SECOND)?;
    let (wear, elapsed) = trial.wear_of(section, |trial| {
        let start = Instant::now();
        send(trial, TRICKLE_PER_SECOND..keys)?;
        Ok(start.elapsed())
    })?;
    ensure!(
        elapsed.as_secs() <= seconds + seconds.div_ceil(10),
        "the sets took {elapsed:.1?}, so the server did not keep up with the trickle"
    );
    let gib_per_day = wear.written_bytes as f64 / seconds as f64 * 86_400.0 / f64::from(1 << 30);
    section.judge("at most 8 GiB a day", gib_per_day <= 8.0);
    section.figures = vec![Figure::new(gib_per_day, " GiB a day")];
    Ok(())
}

pub(super) fn new_keys(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    full_cache(bench, "new keys", section, |trial, items, laps| {
        trial.store(items, laps * items.capacity).map(drop)
    })
}

pub(super) fn random_keys(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    full_cache(bench, "random keys among twice as many as fit", section, |trial, items, laps| {
        let sets = Until::Sets(u64::from(laps) * u64::from(items.capacity));
        trial.run(items, "storing", &Workload::uniform(0..2 * items.capacity, 1.0, sets)).map(drop)
    })
}

fn full_cache(
    bench: Bench<'_>,
    keys: &str,
    section: &mut Section,
    send_laps: impl Fn(&mut Trial<'_>, &mut Items, u32) -> Result<()>,
) -> Result<()> {
    /// Random keys overwrite each other, so one lap does not fill the store.
    const WARM_UP_LAPS: u32 = 2;
    let laps = bench.options.laps;
    let mut trial = Trial::start(bench)?;
    let mut items = trial.items(FULL_VALUE_BYTES, WARM_UP_LAPS + laps)?;
    section.work = format!(
        "Sets of {FULL_VALUE_BYTES} bytes to {keys}, in a store of {} MiB. {WARM_UP_LAPS} laps \
         warm up, and {laps} are counted.",
        trial.device_bytes >> 20
    );
    send_laps(&mut trial, &mut items, WARM_UP_LAPS)?;
    let (wear, ()) = trial.wear_of(section, |trial| send_laps(trial, &mut items, laps))?;
    let amplification = wear.amplification();
    let live_percent = trial.used_bytes(&items)? as f64 * 100.0 / trial.device_bytes as f64;
    section.judge("at most 1.35×", amplification.value <= 1.35);
    section.figures = vec![amplification, Figure::new(live_percent, "% of the store live")];
    Ok(())
}

pub(super) fn busy_tenant(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    let (value_bytes, laps) = (bench.options.value_size, bench.options.laps);
    let mut trial = Trial::with_tenants(bench)?;
    let quota_bytes = trial.device_bytes * SOLD_PERCENT / 100 / u64::from(TENANTS);
    section.work = format!(
        "{TENANTS} equal quotas add up to {SOLD_PERCENT}% of a store of {} MiB, and are full of \
         values of {value_bytes} bytes. One tenant stores new keys: one lap of the store warms up, \
         and {laps} are counted.",
        trial.device_bytes >> 20
    );
    let mut idle = Vec::new();
    for number in 1..TENANTS {
        let mut items = trial.tenant(&format!("idle{number}"), quota_bytes, value_bytes, 1)?;
        let count = items.share(IDLE_FULL_PERCENT);
        idle.push((trial.store(&mut items, count)?, items));
    }
    let fills_per_lap = (trial.device_bytes / quota_bytes) as u32;
    let mut busy = trial.tenant("busy", quota_bytes, value_bytes, (laps + 1) * fills_per_lap)?;
    let lap_count = fills_per_lap * busy.capacity;
    trial.store(&mut busy, lap_count)?;
    let (wear, _) = trial.wear_of(section, |trial| trial.store(&mut busy, laps * lap_count))?;

    let (mut missing, mut stored) = (0, 0);
    for (keys, items) in &mut idle {
        missing += trial.missing(items, keys)?;
        stored += keys.len();
    }
    let amplification = wear.amplification();
    section.judge(
        "at most 1.95×, no idle tenant's item evicted",
        amplification.value <= 1.95 && missing == 0,
    );
    section.figures = vec![amplification, loss(missing, stored)];
    Ok(())
}
