//! Whether expired items give way to live ones, though nobody asks for them again.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Bench;
use super::trial::{Trial, loss};
use crate::comparison::{Figure, Section};
use crate::interrupt;
use crate::load::{Generator, Workload};

const LONG_TTL_SECONDS: u32 = 86_400;
const SHORT_TTL_SECONDS: u32 = 1;
/// A server counts in whole seconds, so an item may outlive its TTL by up to one.
const EXPIRY_SLACK: Duration = Duration::from_secs(1);

/// Live items never take more than 6 × 10 + 18 = 78% of the store, so expired ones hold over a
/// tenth of it whenever it is full.
const WAVES: u32 = 6;
const WAVE_LONG_PERCENT: u32 = 10;
const WAVE_SHORT_PERCENT: u32 = 18;

/// The tenant's long-lived items, and twice over its short-lived ones.
const QUOTA_PERCENT: u32 = 40;
const TENANT_TTL_SECONDS: u32 = 2;
const RELEASE_TARGET: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

fn fill(keys: Range<u32>, ttl_seconds: u32) -> Workload {
    Workload { ttl_seconds, ..Workload::fill(keys) }
}

pub(super) fn mixed(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    let value_bytes = bench.options.value_size;
    let mut trial = Trial::start(bench)?;
    let mut items = trial.items(value_bytes, 2)?;
    let (long_count, short_count) =
        (items.share(WAVE_LONG_PERCENT), items.share(WAVE_SHORT_PERCENT));
    section.work = format!(
        "{WAVES} waves of {value_bytes}-byte values go to a store of {} MiB. Each mixes \
         {long_count} that live a day with {short_count} that live {SHORT_TTL_SECONDS} s, and \
         starts when those of the last have expired.",
        trial.device_bytes >> 20
    );
    let long = items.new_keys(WAVES * long_count);
    let mut short_generator = Generator::new(items.generator.dataset().clone(), 1);
    let address = trial.server.address();
    let (wear, ()) = trial.wear_of(section, |trial| {
        for wave in 0..WAVES {
            if wave > 0 {
                interrupt::sleep(Duration::from_secs(SHORT_TTL_SECONDS.into()) + EXPIRY_SLACK)?;
            }
            // With depths in the ratio of their counts, the two kinds arrive evenly mixed.
            let first = long.start + wave * long_count;
            let longs = fill(first..first + long_count, LONG_TTL_SECONDS)
                .pipelined(1, WAVE_LONG_PERCENT as usize);
            let shorts = fill(items.new_keys(short_count), SHORT_TTL_SECONDS)
                .pipelined(1, WAVE_SHORT_PERCENT as usize);
            std::thread::scope(|scope| {
                let other = scope.spawn(|| short_generator.run(address, &shorts));
                trial.run(&mut items, "storing", &longs)?;
                other.join().expect("a generator does not panic")
            })?;
        }
        Ok(())
    })?;
    let missing = trial.missing(&mut items, &long)?;
    section.judge("no live item evicted", missing == 0);
    section.figures = vec![loss(missing, long.len()), wear.amplification()];
    Ok(())
}

pub(super) fn tenant(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    let Bench { options, .. } = bench;
    let mut trial = Trial::with_tenants(bench)?;
    let quota_bytes = trial.device_bytes / 2;
    let mut items = trial.tenant("expiring", quota_bytes, options.value_size, 2)?;
    let count = items.share(QUOTA_PERCENT);
    section.work = format!(
        "A tenant fills {QUOTA_PERCENT}% of a quota of {} MiB with items that stay, and as much \
         with items that live {TENANT_TTL_SECONDS} s. It watches `charged_bytes` for up to {:?} \
         after they expire, and then stores as much again.",
        quota_bytes >> 20,
        options.duration
    );
    let lasting = trial.store(&mut items, count)?;
    let lasting_bytes = trial.used_bytes(&items)?;
    let shorts = fill(items.new_keys(count), TENANT_TTL_SECONDS);
    trial.run(&mut items, "storing", &shorts)?;
    interrupt::sleep(Duration::from_secs(TENANT_TTL_SECONDS.into()))?;

    let expired = Instant::now();
    let (charged_share, waited) = loop {
        // The expired items were charged as much as the lasting ones.
        let charged_bytes = trial.used_bytes(&items)?.saturating_sub(lasting_bytes);
        if charged_bytes == 0 || expired.elapsed() >= options.duration {
            break (charged_bytes as f64 / lasting_bytes as f64, expired.elapsed());
        }
        interrupt::sleep(POLL_INTERVAL)?;
    };
    let later = trial.store(&mut items, count)?;
    let missing = trial.missing(&mut items, &lasting)? + trial.missing(&mut items, &later)?;
    section.judge(
        "0% within 5 s, none evicted",
        charged_share == 0.0 && waited <= RELEASE_TARGET && missing == 0,
    );
    let unit = format!("% still charged after {:.1} s", waited.as_secs_f64());
    section.figures =
        vec![Figure::new(charged_share * 100.0, &unit), loss(missing, lasting.len() + later.len())];
    Ok(())
}
