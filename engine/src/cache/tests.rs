use std::sync::atomic::AtomicBool;

use super::*;
use crate::format::record::{Kind, RecordHeader};
use crate::format::{Address, Generation};

const MIB: usize = 1 << 20;
/// From this key on, values are small, and a key's versions have the same size.
const SMALL: u64 = 1 << 30;

fn cache(bytes: usize) -> HotCache {
    let cache = HotCache::new(bytes, bytes).unwrap();
    cache.fit(0);
    cache
}

/// One version of one key. Its value is derived from both numbers.
#[derive(Clone, Copy)]
struct Version(u64, u64);

impl Version {
    fn hash(self) -> KeyHash {
        KeyHash { place: mix(self.0), tag: 0 }
    }

    fn record_id(self) -> RecordId {
        RecordId { address: Address(self.0 * 8), generation: Generation(self.1) }
    }

    fn value(self) -> Vec<u8> {
        let bits = mix(self.0 ^ self.1 << 32);
        let usual_bytes = self.0 as usize % 2 * 16 + 16;
        vec![bits as u8; if self.0 >= SMALL { usual_bytes } else { (bits >> 32) as usize % 2000 }]
    }

    fn offer(self, cache: &HotCache, occasion: OfferedOn) {
        let (key, value) = (&self.0.to_le_bytes()[..5], &self.value());
        let header = &RecordHeader { cas: self.1, ..RecordHeader::new(Kind::Value, key, value) };
        cache.offer(
            self.hash(),
            &RecordView { record_id: self.record_id(), header, key, value },
            occasion,
        );
    }

    /// Whether it is a hit, which must be exact.
    fn read(self, cache: &HotCache) -> bool {
        let hold = |bytes| Fetched::Copied(vec![0; bytes].into());
        let read = |place| cache.read(place, self.record_id(), Want::Hit, hold);
        let Some(copy) = cache.place_of(self.hash()).and_then(read) else { return false };
        assert_eq!((copy.header.cas, copy.key()), (self.1, &self.0.to_le_bytes()[..5]));
        assert_eq!(copy.value(), Some(&self.value()[..]));
        true
    }

    fn fetch(self, cache: &HotCache) -> bool {
        let hit = self.read(cache);
        if !hit {
            self.offer(cache, OfferedOn::Read);
        }
        hit
    }
}

fn hits(cache: &HotCache, keys: std::ops::Range<u64>) -> usize {
    keys.filter(|&key| Version(key, 1).fetch(cache)).count()
}

#[test]
fn it_holds_what_fits_and_only_for_the_record_that_is_asked_for() {
    let cache = cache(4 * MIB);
    (0..2500).for_each(|key| Version(key, 1).offer(&cache, OfferedOn::Write));
    assert!((0..2500).all(|key| !Version(key, 2).read(&cache)));
    assert_eq!(hits(&cache, 0..2500), 2500);
}

#[test]
fn a_scan_or_a_load_leaves_the_hot_items_where_they_are() {
    let cache = cache(4 * MIB);
    hits(&cache, 100_000..110_000);
    (0..3).for_each(|_| _ = hits(&cache, 0..1500));
    hits(&cache, 200_000..250_000);
    (300_000..350_000).for_each(|key| Version(key, 1).offer(&cache, OfferedOn::Write));
    assert!(hits(&cache, 0..1500) > 1480);
}

#[test]
fn overwrites_take_no_more_room() {
    let cache = cache(4 * MIB);
    let write = |version| {
        (SMALL..SMALL + 2000).for_each(|key| Version(key, version).offer(&cache, OfferedOn::Write));
        cache.resident_bytes()
    };
    let first_bytes = write(1);
    assert!((2..20).all(|version| write(version) == first_bytes));
    assert!((SMALL..SMALL + 2000).all(|key| Version(key, 19).read(&cache)));
}

#[test]
fn a_load_fills_the_cache_and_then_leaves_it_alone() {
    let cache = cache(2 * MIB);
    (0..4000).for_each(|key| Version(key, 1).offer(&cache, OfferedOn::Load));
    let held =
        |keys: std::ops::Range<u64>| keys.filter(|&key| Version(key, 1).read(&cache)).count();
    assert_eq!((held(0..1500), held(2000..4000)), (1500, 0));
}

#[test]
fn it_beats_an_exact_lru_of_its_size_on_skewed_reads() {
    let (cache, mut random) = (cache(2 * MIB), fastrand::Rng::with_seed(1));
    let mut lru = std::collections::VecDeque::new();
    let (mut ours, mut theirs) = (0, 0);
    for _ in 0..60_000 {
        // Each key is asked for in inverse proportion to its number.
        let key = 100_000f64.powf(random.f64()) as u64;
        ours += usize::from(Version(key, 1).fetch(&cache));
        let place = lru.iter().position(|&other| other == key);
        theirs += usize::from(place.and_then(|place| lru.remove(place)).is_some());
        lru.push_front(key);
        lru.truncate(2 * MIB / 1000);
    }
    assert!(ours > theirs, "{ours} hits against {theirs}");
}

#[test]
fn it_gives_way_to_the_index_and_keeps_the_rest() {
    let cache = cache(16 * MIB);
    hits(&cache, 0..4000);
    assert!((4 * MIB..6 * MIB).contains(&cache.resident_bytes()));
    cache.fit(7 * MIB);
    assert!(cache.resident_bytes() < 3 * MIB);
    assert!((1800..2200).contains(&hits(&cache, 0..4000)));
    assert!(hits(&cache, 0..4000) > 3990);
    hits(&cache, 0..20_000);
    assert!((7 * MIB..=8 * MIB).contains(&cache.resident_bytes()));
    cache.fit(15 * MIB);
    assert_eq!((hits(&cache, 0..4000), cache.resident_bytes()), (0, 0));
}

#[test]
fn it_can_be_enlarged_and_made_smaller() {
    let cache = cache(4 * MIB);
    for mib in [8, 2, 24, 0, 10] {
        cache.reserve(mib * MIB).unwrap();
        cache.resize(mib * MIB, mib * MIB, || 0);
        assert!(cache.resident_bytes() <= mib * MIB);
        let keys = 0..mib as u64 * 600;
        (0..10).for_each(|_| _ = hits(&cache, keys.clone()));
        assert!(hits(&cache, keys) >= mib * 500, "{mib} MiB");
    }
}

#[test]
fn a_reader_never_gets_part_of_an_item_that_is_being_overwritten() {
    let (cache, stop) = (cache(32 << 10), AtomicBool::new(false));
    let draw = |random: &mut fastrand::Rng| {
        Version(random.u64(..30) + u64::from(random.bool()) * SMALL, random.u64(..2))
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut random = fastrand::Rng::with_seed(1);
            while !stop.load(Ordering::Relaxed) {
                draw(&mut random).offer(&cache, OfferedOn::Write);
                cache.fit(usize::from(random.u16(..2000) == 0));
            }
        });
        let reader = scope.spawn(|| {
            let mut random = fastrand::Rng::with_seed(2);
            (0..400_000).filter(|_| draw(&mut random).fetch(&cache)).count()
        });
        let hits = reader.join();
        stop.store(true, Ordering::Relaxed);
        assert!(hits.unwrap() > 1000);
    });
}

/// Reads one small item while `change` runs, in every order with up to two switches.
#[cfg(feature = "loom")]
fn check_model(change: fn(&HotCache)) {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(2), 100_000);
    model.check(move || {
        let cache = std::sync::Arc::new(cache(CELL_BYTES_MIN));
        Version(SMALL, 1).offer(&cache, OfferedOn::Write);
        let shared = std::sync::Arc::clone(&cache);
        let reader = loom::thread::spawn(move || Version(SMALL, 1).read(&shared));
        change(&cache);
        reader.join().unwrap();
    });
}

#[test]
#[cfg(feature = "loom")]
fn loom_a_reader_never_gets_part_of_an_overwrite() {
    check_model(|cache| Version(SMALL, 2).offer(cache, OfferedOn::Write));
}

#[test]
#[cfg(feature = "loom")]
fn loom_a_reader_never_gets_part_of_a_cell_that_is_given_back() {
    check_model(|cache| cache.fit(CELL_BYTES_MIN));
}
