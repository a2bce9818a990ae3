//! The hit ratio of a look-aside cache, beside that of an exact LRU which is fed the same keys.

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use lru::LruCache;

use super::bench::{Bench, Setup, dataset};
use crate::commands::rig::Slot;
use crate::comparison::{Figure, Section};
use crate::load::{Named, Order, Until, Workload};
use crate::progress::Progress;

const ALPHA: f64 = 0.9;
const DATA_OVER_DEVICE: u64 = 4;
/// Gets for each key, in the warm-up and again when measuring. Their misses write the device about
/// three times.
const GETS_PER_KEY: u64 = 3;
/// On less, open and reserved segments take a larger share than on any real device.
const DEVICE_BYTES_MIN: u64 = 16 << 20;

pub(super) fn run(bench: &Bench<'_>, section: &mut Section) -> Result<()> {
    let device_bytes = (bench.options.data_size / DATA_OVER_DEVICE).max(DEVICE_BYTES_MIN);
    let data = |device_bytes| dataset(Named::Flash1k, DATA_OVER_DEVICE * device_bytes);
    let memory_mib = bench.memory_mib(device_bytes >> 25);
    let setup = Setup { dataset: data(device_bytes)?, device_bytes, memory_mib };
    let (_, mut server) = bench.start_windrow(Slot::First, &setup, &[])?;
    // A namespace is used whole, whatever was asked for.
    let device_bytes = server.stats()?.number("extstore_limit_maxbytes")?;
    let setup = Setup { dataset: data(device_bytes)?, ..setup };

    let count = GETS_PER_KEY * u64::from(setup.dataset.keys());
    let gets = Workload::uniform(setup.all_keys(), 0.0, Until::Requests(count));
    let gets = Workload { order: Order::Zipf(ALPHA), look_aside: true, ..gets };
    let gets = bench.options.client.adjust(gets);
    section.work = format!(
        "Zipf {ALPHA} gets of {}, on a device of {} MiB. Each miss is followed by a set. \
         {count} gets warm up, and as many are counted.",
        setup.describe(&gets),
        device_bytes >> 20
    );
    let mut generator = bench.generator(&setup);
    let mut phase = |label| {
        let keys = generator.next_keys(&gets)?.take(count as usize);
        let report = server.run(&mut generator, &gets, &Progress::new(label))?;
        report.check()?;
        anyhow::Ok((keys, report.hit_ratio()))
    };
    let ((warm_up_keys, _), (keys, own)) = (phase("warming up")?, phase("measuring")?);

    let stats = server.stats()?;
    let (log_bytes, items) = (stats.number("log_bytes")?, stats.number("curr_items")?);
    let item_bytes = stats.number("bytes")?.checked_div(items);
    let capacity =
        item_bytes.and_then(|bytes| NonZeroUsize::new(log_bytes.checked_div(bytes)? as usize));
    let capacity = capacity.context("the server holds nothing")?;
    let mut lru = LruCache::new(capacity);
    hit_ratio(&mut lru, warm_up_keys);
    let exact = hit_ratio(&mut lru, keys);

    section.notes.push(format!(
        "The LRU holds {capacity} items: `log_bytes` over what an item takes of the log. \
         windrow ended with {items}."
    ));
    section.judge("an exact LRU's, less 2 points", own >= exact - 0.02);
    section.figures =
        vec![Figure::new(own * 100.0, "% hits"), Figure::new(exact * 100.0, "% for the LRU")];
    Ok(())
}

fn hit_ratio(lru: &mut LruCache<u32, ()>, keys: impl Iterator<Item = u32>) -> f64 {
    let (mut hits, mut gets) = (0u64, 0u64);
    for key in keys {
        hits += u64::from(lru.put(key, ()).is_some());
        gets += 1;
    }
    hits as f64 / gets as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hit_saves_its_key_from_the_next_eviction() {
        let mut lru = LruCache::new(NonZeroUsize::new(2).unwrap());
        assert_eq!(hit_ratio(&mut lru, [1, 2, 1, 3, 1, 2, 1, 3].into_iter()), 3.0 / 8.0);
    }
}
