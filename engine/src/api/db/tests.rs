//! Tests that need the engine's internals: a failed drive, and an index that fills long before the
//! log does.

use tempfile::TempDir;

use crate::api::db::Db;
use crate::base::config::Config;
use crate::base::device_spec::DeviceSpec;
use crate::base::error::Error;

/// A store whose index has a few hundred entries.
fn config(folder: &TempDir, evict: bool) -> Config {
    let device = DeviceSpec::path(folder.path().join("store"), Some(256 << 20));
    Config { evict, compress: true, index_buckets_max: 32, ..Config::new(vec![device]) }
}

#[test]
fn the_chunks_of_replaced_values_cost_no_live_item_its_entry() {
    for evict in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let db = Db::open(&config(&folder, evict)).unwrap();
        let (handle, mut value) = (db.handle(), vec![0; 200_000]);
        let keys: Vec<_> = (0..200u8).map(|key| [key]).collect();
        keys.iter().for_each(|key| handle.put(key, key, None).unwrap());
        fastrand::Rng::with_seed(1).fill(&mut value);
        (0..300).for_each(|_| handle.put(b"large", &value, None).unwrap());
        drop(handle);
        db.close().unwrap();

        let db = Db::open(&config(&folder, evict)).unwrap();
        assert!(db.handle().get(b"large").unwrap() == Some(value));
        assert!(db.handle().get_many(&keys).unwrap().iter().all(Option::is_some));
    }
}

#[test]
fn live_chunks_that_are_compressed_are_not_taken_for_dead_ones_for_ever() {
    for evict in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let db = Db::open(&config(&folder, evict)).unwrap();
        let (handle, value) = (db.handle(), vec![0; 500_000]);
        let outcome = (0..1000u32).try_for_each(|key| handle.put(&key.to_le_bytes(), &value, None));
        match evict {
            true => assert!(outcome.is_ok() && handle.stats().unwrap().evictions > 0),
            false => assert!(matches!(outcome, Err(Error::Full(_)))),
        }
    }
}

#[test]
fn a_failed_drive_makes_every_call_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let device = DeviceSpec::path(folder.path().join("store"), Some(16 << 20));
    let db = Db::open(&Config::new(vec![device])).unwrap();
    let handle = db.handle();
    handle.put(b"k", b"a", None).unwrap();
    db.store.state().drives()[0].fail(&std::io::Error::other("a test says so"));
    for outcome in [
        handle.get(b"k").map(drop),
        handle.put(b"k", b"b", None),
        handle.put(b"k", &[0; 100_000], None),
        handle.add(b"k", b"b", None).map(drop),
        handle.compare_and_swap(b"k", 1, b"b", None).map(drop),
        handle.touch(b"k", None).map(drop),
        handle.delete(b"k").map(drop),
        handle.keys().try_for_each(|key| key.map(drop)),
        handle.clear(),
        handle.flush(),
    ] {
        assert!(matches!(outcome, Err(Error::OutOfService(_))), "{outcome:?}");
    }
    assert!(matches!(db.close(), Err(Error::Failed(_))));
}
