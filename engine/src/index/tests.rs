use std::sync::atomic::AtomicBool;

use super::*;
use crate::base::hash::mix;
use crate::base::memory_file::MemoryFile;
use crate::format::Address;

fn key(number: u64) -> (KeyHash, Pointer) {
    let hash = KeyHash { place: mix(number), tag: mix(!number) as u32 };
    (hash, Pointer::new(Address((number + 1) * 8), 100, Reads::None))
}

fn insert(index: &Index, number: u64) -> bool {
    let (hash, pointer) = key(number);
    index.vacancy(hash).inspect(|&slot| index.set(slot, hash, pointer)).is_some()
}

fn find(index: &Index, number: u64) -> Option<Slot> {
    let (hash, pointer) = key(number);
    index.find(hash, pointer.address).map(|(slot, _)| slot)
}

#[test]
fn it_fills_to_its_limit_and_loses_nothing_on_any_size_of_device() {
    for device_bytes in [16 << 20, 4 << 40, 64 << 40] {
        let index = Index::new(10_007, device_bytes, &IndexMemory::default()).unwrap();
        let stored = (0..).take_while(|&number| insert(&index, number)).count();
        assert_eq!(stored, 9984 * BUCKET_SLOTS * FULL_PERCENT / 100);
        assert!((0..stored as u64).all(|number| find(&index, number).is_some()));
    }
}

#[test]
fn it_takes_memory_as_keys_arrive_and_gives_it_back_when_cleared() {
    let memory = IndexMemory::default();
    let index = Index::new(30_000, 1 << 40, &memory).unwrap();
    let least = memory.bytes();
    assert!(least * 100 < index.bytes_max());
    for _ in 0..2 {
        for number in 0..index.capacity() {
            assert!(insert(&index, number as u64));
            assert!(memory.bytes() <= (least + 13 * number).min(index.bytes_max() + (64 << 10)));
        }
        assert_eq!(memory.bytes(), index.bytes_max());
        index.clear();
        assert_eq!((memory.bytes(), find(&index, 0)), (index.bytes_max(), None));
        while index.release_some() {}
        assert_eq!(memory.bytes(), least);
    }
}

#[test]
fn a_search_never_misses_an_entry_while_the_table_grows() {
    for _ in 0..20 {
        let index = Index::new(4096, 1 << 40, &IndexMemory::default()).unwrap();
        assert!((0..8).all(|number| insert(&index, number)));
        std::thread::scope(|scope| {
            let filler = scope.spawn(|| (8..30_000).all(|number| insert(&index, number)));
            while !filler.is_finished() {
                assert!((0..8).all(|number| find(&index, number).is_some()));
            }
            assert!(filler.join().unwrap());
        });
    }
}

#[test]
fn a_search_never_misses_an_entry_that_is_being_moved() {
    let index = Index::new(16, 1 << 40, &IndexMemory::default()).unwrap();
    assert!((0..110).all(|number| insert(&index, number)));
    let stop = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for number in 1000..400_000 {
                insert(&index, number);
                find(&index, number - 10).inspect(|&slot| index.remove(slot, None));
            }
            stop.store(true, Ordering::Relaxed);
        });
        while !stop.load(Ordering::Relaxed) {
            assert!((0..110).all(|number| find(&index, number).is_some()));
        }
    });
    assert!(index.moves.load(Ordering::Relaxed) > 10_000);
}

#[test]
fn a_table_that_grows_back_after_a_clearing_has_none_of_its_old_entries() {
    let (memory, mut random) = (IndexMemory::default(), fastrand::Rng::with_seed(1));
    let index = Index::new(100_000, 1 << 40, &memory).unwrap();
    let (least, mut first) = (memory.bytes(), 0);
    for count in [500_000, 3000, 200_000, 10, 400_000] {
        let slots: Vec<_> = (0..first).step_by(97).map(|old| (old, find(&index, old))).collect();
        index.clear();
        assert!(slots.iter().all(|&(old, slot)| {
            slot.is_none_or(|slot| index.revisit(slot, key(old).0).is_none())
        }));
        for number in first..first + count {
            assert!(insert(&index, number));
            if random.u32(..100_000) == 0 {
                index.release_some();
            }
        }
        let mut entries = 0;
        index.remove_if(|_, pointer| {
            entries += 1;
            pointer.address < key(first).1.address
        });
        assert_eq!((entries, index.len() as u64), (count, count));
        assert!((first..first + count).all(|number| find(&index, number).is_some()));
        first += count;
    }
    index.clear();
    while index.release_some() {}
    assert_eq!(memory.bytes(), least);
}

fn record(number: u64) -> (KeyHash, Address) {
    (key(number).0, key(number).1.address)
}

/// Resizes an index whose records are among `numbers`, and calls `between` after each piece.
fn resize(index: &Index, buckets: usize, numbers: u64, mut between: impl FnMut()) {
    index.want(buckets);
    let mut spare = index.open_draft().unwrap();
    for first in (0..numbers).step_by(64) {
        index.copy_to_draft((first..first + 64).map(record));
        between();
    }
    assert!(index.finish_draft(&mut spare) && !index.needs_resize());
    while let Some(rest) = index.release_spare(spare) {
        spare = rest;
    }
}

#[test]
fn a_resize_keeps_exactly_the_entries_that_changes_leave_and_no_search_misses_one() {
    const STEADY: u64 = 100;
    let memory = IndexMemory::new(Some(MemoryFile::new().unwrap()));
    let index = Index::new(1000, 1 << 40, &memory).unwrap();
    assert!((0..STEADY).all(|number| insert(&index, number)));
    std::thread::scope(|scope| {
        let resizer = scope.spawn(|| {
            let (mut random, mut held) = (fastrand::Rng::with_seed(1), [false; 4000]);
            // More resizes than an index can have tables.
            for _ in 0..3 * TABLES_MAX {
                let buckets = 600 << random.u32(..4) | random.usize(..300);
                resize(&index, buckets, 4000, || {
                    let number = random.u64(STEADY..4000);
                    match find(&index, number) {
                        Some(slot) => index.remove(slot, Some(key(number).0)),
                        None => assert!(insert(&index, number)),
                    }
                    held[number as usize] ^= true;
                });
                assert_eq!(index.capacity(), Index::capacity_of(buckets));
                assert_eq!(memory.bytes(), index.resident_bytes(index.shape()));
                let is_right = |at: u64| find(&index, at).is_some() == held[at as usize];
                assert!((STEADY..4000).all(is_right));
            }
        });
        while !resizer.is_finished() {
            assert!((0..STEADY).all(|number| find(&index, number).is_some()));
        }
    });
}

#[test]
fn a_draft_that_lacks_an_entry_or_may_have_one_too_many_is_not_used() {
    let index = Index::new(100, 1 << 40, &IndexMemory::default()).unwrap();
    assert!((0..3).all(|number| insert(&index, number)));
    index.want(200);
    let mut spare = index.open_draft().unwrap();
    index.copy_to_draft((0..2).map(record));
    assert!(!index.finish_draft(&mut spare));
    index.remove(find(&index, 0).unwrap(), None);
    assert!(!index.finish_draft(&mut spare));
}

/// A program that took over another layout for its own would miss entries, and then fail to delete
/// their records. So a change that fails this test must raise `SNAPSHOT_LAYOUT`.
#[test]
fn a_table_is_laid_out_as_handovers_expect() {
    let memory = IndexMemory::new(Some(MemoryFile::new().unwrap()));
    let old = Index::new(1000, 1 << 40, &memory).unwrap();
    assert!((0..3000).all(|number| insert(&old, number)));
    let new = Index::adopt(&old.snapshot().unwrap(), 1 << 40, &memory).unwrap();
    drop(old);
    assert!((3000..3500).all(|number| insert(&new, number)));
    assert!((0..3500).all(|number| find(&new, number).is_some()));
    let words = new.words.iter().map(|word| word.load(Ordering::Relaxed));
    let rows = new.rows.iter().map(|row| row.load(Ordering::Relaxed).into());
    assert_eq!(words.chain(rows).fold(0, |sum, word: u64| mix(sum ^ word)), 11458902886953920804);
}

/// Runs `change` and `read` side by side, in every order with up to three switches between them.
#[cfg(feature = "loom")]
fn check_model(make: fn() -> Index, change: fn(&Index), read: fn(&Index)) {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(3), 100_000);
    let run = move || {
        let index = std::sync::Arc::new(make());
        let shared = std::sync::Arc::clone(&index);
        let reader = loom::thread::spawn(move || read(&shared));
        change(&index);
        reader.join().unwrap();
    };
    // Without optimisation, an insert needs more stack than loom gives its first thread.
    model.check(move || {
        loom::thread::Builder::new().stack_size(1 << 17).spawn(run).unwrap().join().unwrap()
    });
}

/// The first keys that may be in exactly these buckets.
#[cfg(feature = "loom")]
fn keys_in(index: &Index, buckets: [usize; 2]) -> impl Iterator<Item = u64> + use<> {
    let (shape, packing) = (index.shape(), index.packing);
    (0..).filter(move |&number| {
        shape.homes(key(number).0, packing).map(|home| shape.bucket(home)) == buckets
    })
}

#[test]
#[cfg(feature = "loom")]
fn loom_a_search_finds_an_entry_that_moves_in_either_direction() {
    fn crowded(buckets: [usize; 2]) -> Index {
        let index = Index::new(2, 1 << 40, &IndexMemory::default()).unwrap();
        let (hash, pointer) = key(keys_in(&index, buckets).next().unwrap());
        index.set(Slot::at(0, 0), hash, pointer);
        assert!(keys_in(&index, [0, 0]).take(7).all(|number| insert(&index, number)));
        index
    }
    let displace = |index: &Index| {
        assert!(insert(index, keys_in(index, [0, 0]).nth(7).unwrap()));
        assert_eq!(index.moves.load(Ordering::Relaxed), 1);
    };
    fn expect(index: &Index, buckets: [usize; 2]) {
        assert!(find(index, keys_in(index, buckets).next().unwrap()).is_some());
    }
    check_model(|| crowded([0, 1]), displace, |index| expect(index, [0, 1]));
    check_model(|| crowded([1, 0]), displace, |index| expect(index, [1, 0]));
}

#[test]
#[cfg(feature = "loom")]
fn loom_a_search_finds_an_entry_whose_bucket_is_split() {
    /// A key that leaves its bucket at the first split.
    fn leaver(index: &Index) -> u64 {
        let leaves = |home: shape::Home| home.column == 0 && home.row % 2 == 1;
        let homes = |number| index.full().homes(key(number).0, index.packing);
        (0..).find(|&number| homes(number).into_iter().all(leaves)).unwrap()
    }
    let make = || {
        let index = Index::new(4, 1 << 40, &IndexMemory::default()).unwrap();
        assert!(insert(&index, leaver(&index)));
        index
    };
    let split = |index: &Index| assert!(index.grow(&mut |from, _| assert_eq!(from, Slot(0))));
    check_model(make, split, |index| assert!(find(index, leaver(index)).is_some()));
}

#[test]
#[cfg(feature = "loom")]
fn loom_a_cleared_entry_does_not_come_back_when_the_table_grows() {
    let make = || {
        let index = Index::new(4, 1 << 40, &IndexMemory::default()).unwrap();
        assert!(index.grow(&mut |_, _| {}));
        index.set(Slot::at(2, 0), key(0).0, key(0).1);
        index.clear();
        index
    };
    let grow = |index: &Index| assert!(index.grow(&mut |_, _| {}));
    check_model(make, grow, |index| assert_eq!(index.revisit(Slot::at(2, 0), key(0).0), None));
}

#[test]
#[cfg(feature = "loom")]
fn loom_a_search_finds_an_entry_whose_table_is_replaced() {
    let make = || {
        let index = Index::new(2, 1 << 40, &IndexMemory::default()).unwrap();
        assert!(insert(&index, 0));
        index.want(3);
        index
    };
    let replace = |index: &Index| {
        let mut spare = index.open_draft().unwrap();
        index.copy_to_draft([record(0)].into_iter());
        assert!(index.finish_draft(&mut spare) && index.release_spare(spare).is_none());
    };
    check_model(make, replace, |index| assert!(find(index, 0).is_some()));
}
