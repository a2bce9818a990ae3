//! The blocking interface, as a program that embeds the engine meets it.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::{scope, sleep};
use std::time::Duration;

use tempfile::TempDir;
use windrow_engine::{
    Config, Db, DeviceSpec, Durability, EncryptionKey, Error, KEY_BYTES_MAX, KernelBackend, Swap,
};

/// On the build's file system, as the temporary one may be RAM.
fn folder() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn config(folder: &Path, drives: usize) -> Config {
    let drive = |number| DeviceSpec::path(folder.join(format!("drive-{number}")), Some(16 << 20));
    Config::new((0..drives).map(drive).collect())
}

fn noise(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

#[test]
fn values_of_every_size_outlive_a_close_and_a_drop() {
    let sizes = [0usize, 1, 4096, 65_408, 65_536, 65_537, 2 * 65_408, 1 << 20, 4 << 20];
    for (backend, drives) in [(KernelBackend::Auto, 1), (KernelBackend::Aio, 3)] {
        let folder = folder();
        let mut config = config(folder.path(), drives);
        // Only a clean stop keeps anything in this mode.
        (config.backend, config.durability) = (backend, Durability::Shutdown);
        let db = Db::open(&config).unwrap();
        let handle = db.handle();
        for size in sizes {
            handle.put(&size.to_le_bytes(), &noise(size, size), None).unwrap();
            assert!(handle.get(&size.to_le_bytes()).unwrap() == Some(noise(size, size)), "{size}");
        }
        handle.put(b"gone", b"soon", None).unwrap();
        db.close().unwrap();

        let db = Db::open(&config).unwrap();
        assert!(db.handle().delete(b"gone").unwrap());
        assert!(!db.handle().delete(b"gone").unwrap());
        drop(db);

        let db = Db::open(&config).unwrap();
        let values = db.handle().get_many(&sizes.map(usize::to_le_bytes)).unwrap();
        assert!(values == sizes.map(|size| Some(noise(size, size))));
        assert_eq!(db.handle().get(b"gone").unwrap(), None);
    }
}

#[test]
fn a_batch_larger_than_the_read_buffers_answers_in_order() {
    let folder = folder();
    let mut config = config(folder.path(), 2);
    config.hot_cache_bytes = Some(0);
    let db = Db::open(&config).unwrap();
    let handle = db.handle();
    let value = |number: usize| match number % 100 {
        0..20 => None,
        50 => Some(noise(number, 200_000)),
        _ => Some(noise(number, 60_000 - 100 * number)),
    };
    for number in 0..300usize {
        if let Some(value) = value(number) {
            handle.put(&number.to_le_bytes(), &value, None).unwrap();
        }
    }
    handle.flush().unwrap();
    let numbers = || (0..900).map(|turn| turn * 7 % 300);
    let keys: Vec<_> = numbers().map(usize::to_le_bytes).collect();
    let before = handle.stats().unwrap().reads;
    assert!(handle.get_many(&keys).unwrap().into_iter().eq(numbers().map(value)));
    let reads = handle.stats().unwrap().reads - before;
    assert!(reads >= 720, "the values came from RAM: {reads} reads");
    assert!(handle.get_many(&keys[..0]).unwrap().is_empty());
}

#[test]
fn an_item_lasts_for_its_time_to_live() {
    let folder = folder();
    let db = Db::open(&config(folder.path(), 1)).unwrap();
    let handle = db.handle();
    let times = [Duration::ZERO, Duration::from_secs(1), Duration::MAX];
    let keys = ["none", "brief", "long"];
    for (key, time) in keys.iter().zip(times) {
        handle.put(key.as_bytes(), b"old", None).unwrap();
        handle.put(key.as_bytes(), b"new", Some(time)).unwrap();
    }
    let new = || Some(b"new".to_vec());
    assert_eq!(handle.get_many(&keys).unwrap(), [None, new(), new()]);
    sleep(Duration::from_millis(2010));
    assert_eq!(handle.get_many(&keys).unwrap(), [None, None, new()]);
}

#[test]
fn bad_input_is_an_error_and_changes_nothing() {
    let folder = folder();
    let mut config = config(folder.path(), 1);
    let db = Db::open(&config).unwrap();
    let handle = db.handle();
    for key in [&[][..], &[b'k'; KEY_BYTES_MAX + 1]] {
        assert!(matches!(handle.put(key, b"a", None), Err(Error::KeyLength(_))));
        assert!(matches!(handle.get_many(&[b"fine", key]), Err(Error::KeyLength(_))));
        assert!(matches!(handle.delete(key), Err(Error::KeyLength(_))));
    }
    let key = [b'k'; KEY_BYTES_MAX];
    handle.put(&key, b"a", None).unwrap();
    let too_large = vec![0; handle.value_bytes_max().unwrap() as usize + 1];
    assert!(matches!(handle.put(&key, &too_large, None), Err(Error::ValueTooLarge { .. })));
    assert_eq!(handle.get(&key).unwrap().unwrap(), b"a");

    assert!(matches!(Db::open(&config), Err(Error::InUse(_))));
    for cores in [0, usize::MAX] {
        config.cores = cores;
        assert!(matches!(Db::open(&config), Err(Error::Invalid(_))));
    }
    assert!(matches!(Db::open(&Config::new(Vec::new())), Err(Error::Invalid(_))));
}

#[test]
fn a_store_that_does_not_evict_says_when_it_is_full_and_recovers_after_deletes() {
    let folder = folder();
    let mut config = config(folder.path(), 1);
    config.evict = false;
    let db = Db::open(&config).unwrap();
    let handle = db.handle();
    let put = |number: usize| handle.put(&number.to_le_bytes(), &noise(number, 20_000), None);
    let stored = (0..1000).take_while(|&number| put(number).is_ok()).count();
    assert!(stored > 500, "{stored}");
    assert!(matches!(put(stored), Err(Error::Full(_))));
    assert!(matches!(handle.put(b"large", &noise(0, 3 << 20), None), Err(Error::Full(_))));
    for number in 0..stored / 2 {
        assert!(handle.delete(&number.to_le_bytes()).unwrap());
    }
    (1000..1200).try_for_each(put).unwrap();
    for number in (stored / 2..stored).chain(1000..1200) {
        assert!(handle.get(&number.to_le_bytes()).unwrap() == Some(noise(number, 20_000)));
    }
}

#[test]
fn a_full_store_takes_a_large_value_in_place_of_one_as_large() {
    let folder = folder();
    let mut config = config(folder.path(), 1);
    config.evict = false;
    let db = Db::open(&config).unwrap();
    let handle = db.handle();
    let put = |key: usize, seed| handle.put(&key.to_le_bytes(), &noise(seed, 200_000), None);
    let stored = (0..1000).take_while(|&key| put(key, key).is_ok()).count();
    assert!(stored > 45 && matches!(put(stored, 0), Err(Error::Full(_))), "{stored}");
    for key in 0..stored {
        put(key, key + 1).unwrap();
        assert!(handle.touch(&key.to_le_bytes(), Some(Duration::from_secs(100_000))).unwrap());
        assert!(handle.get(&key.to_le_bytes()).unwrap() == Some(noise(key + 1, 200_000)));
    }
}

#[test]
fn two_threads_wrap_the_log_beside_an_idle_handle() {
    for cores in [1, 2] {
        let folder = folder();
        let mut config = config(folder.path(), 1);
        config.cores = cores;
        let db = Db::open(&config).unwrap();
        let idle = db.handle();
        idle.put(b"shared", &[0; 150_000], None).unwrap();
        scope(|scope| {
            for thread in 1..=2 {
                let handle = db.handle();
                scope.spawn(move || {
                    for turn in 0..200 {
                        let (own, value) = ([thread, turn % 20], noise(turn.into(), 30_000));
                        handle.put(&own, &value, None).unwrap();
                        handle.put(b"shared", &[turn; 150_000], None).unwrap();
                        let shared = handle.get(b"shared").unwrap().unwrap();
                        assert!(shared == [shared[0]; 150_000]);
                        assert!(handle.get(&own).unwrap() == Some(value));
                    }
                });
            }
        });
        assert!(idle.stats().unwrap().reclaimed_segments > 100);
        db.close().unwrap();
        assert!(matches!(idle.get(b"shared"), Err(Error::Closed)));
        assert_eq!(Db::open(&config).unwrap().handle().stats().unwrap().items, 41);
    }
}

#[test]
fn a_close_keeps_every_put_that_another_thread_saw_succeed() {
    let folder = folder();
    let config = config(folder.path(), 1);
    let db = Db::open(&config).unwrap();
    let (writer, watcher) = (db.handle(), db.handle());
    let thread = std::thread::spawn(move || {
        let put = |number: u64| writer.put(b"count", &number.to_le_bytes(), None);
        (0..).find_map(|number| Some((number, put(number).err()?))).unwrap()
    });
    while watcher.get(b"count").unwrap().is_none() {}
    db.close().unwrap();
    let (refused, error) = thread.join().unwrap();
    assert!(matches!(error, Error::Closed));
    let count = Db::open(&config).unwrap().handle().get(b"count").unwrap();
    assert_eq!(count.unwrap(), (refused - 1).to_le_bytes());
}

/// The test runs itself as the process to kill, which this variable tells where its store is.
const VICTIM: &str = "WINDROW_TEST_VICTIM";

#[test]
fn a_kill_keeps_a_put_that_was_flushed_or_is_old_enough() {
    if let Ok(orders) = std::env::var(VICTIM) {
        let (how, folder) = orders.split_once(' ').unwrap();
        let mut config = config(folder.as_ref(), 2);
        config.durability = if how == "always" { Durability::Always } else { Durability::Periodic };
        let db = Db::open(&config).unwrap();
        (0..20).try_for_each(|key| db.handle().put(&[key], how.as_bytes(), None)).unwrap();
        if how == "flushed" {
            db.handle().flush().unwrap();
        }
        println!("stored");
        std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
        panic!("this process should have been killed");
    }
    // The wait is under the root's heartbeat of a second, which would flush too.
    for (how, wait_ms) in [("idle", 600), ("flushed", 0), ("always", 0)] {
        let folder = folder();
        let mut victim = Command::new(std::env::current_exe().unwrap())
            .args(["--nocapture", "a_kill_keeps_a_put"])
            .env(VICTIM, format!("{how} {}", folder.path().display()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(victim.stdout.take().unwrap()).lines();
        let stored = lines.any(|line| line.unwrap().ends_with("stored"));
        sleep(Duration::from_millis(wait_ms));
        victim.kill().unwrap();
        assert_eq!((stored, victim.wait().unwrap().code()), (true, None));
        let db = Db::open(&config(folder.path(), 2)).unwrap();
        for key in 0..20 {
            assert_eq!(db.handle().get(&[key]).unwrap(), Some(how.into()), "{how}");
        }
    }
}

#[test]
fn add_stores_only_where_there_is_no_value() {
    let folder = folder();
    let db = Db::open(&config(folder.path(), 1)).unwrap();
    let handle = db.handle();
    for (key, len) in [(b"small", 10), (b"large", 200_000)] {
        assert!(handle.add(key, &noise(1, len), None).unwrap());
        assert!(!handle.add(key, &noise(2, len), None).unwrap());
        assert!(handle.get(key).unwrap() == Some(noise(1, len)));
        handle.put(key, b"expired", Some(Duration::ZERO)).unwrap();
        assert!(handle.add(key, &noise(3, len), None).unwrap());
        assert!(handle.get(key).unwrap() == Some(noise(3, len)));
    }
}

#[test]
fn compare_and_swap_stores_only_over_the_value_that_was_read() {
    let folder = folder();
    let db = Db::open(&config(folder.path(), 1)).unwrap();
    let handle = db.handle();
    assert_eq!(handle.get_with_cas(b"k").unwrap(), None);
    handle.put(b"k", &noise(1, 200_000), None).unwrap();
    let (value, first) = handle.get_with_cas(b"k").unwrap().unwrap();
    assert!(value == noise(1, 200_000));
    assert_eq!(handle.compare_and_swap(b"k", first, b"b", None).unwrap(), Swap::Stored);
    assert_eq!(handle.compare_and_swap(b"k", first, b"c", None).unwrap(), Swap::Changed);
    let (value, second) = handle.get_with_cas(b"k").unwrap().unwrap();
    assert_eq!(value, b"b");
    handle.delete(b"k").unwrap();
    assert_eq!(handle.compare_and_swap(b"k", second, b"d", None).unwrap(), Swap::NotFound);
    assert_eq!(handle.get(b"k").unwrap(), None);
}

#[test]
fn threads_that_count_with_compare_and_swap_lose_no_step() {
    let folder = folder();
    let mut config = config(folder.path(), 1);
    config.cores = 4;
    let db = Db::open(&config).unwrap();
    db.handle().put(b"count", &0u32.to_le_bytes(), None).unwrap();
    let raise = |handle: &windrow_engine::Handle| {
        let (value, cas) = handle.get_with_cas(b"count").unwrap().unwrap();
        let next = u32::from_le_bytes(value.try_into().unwrap()) + 1;
        handle.compare_and_swap(b"count", cas, &next.to_le_bytes(), None).unwrap() == Swap::Stored
    };
    scope(|threads| {
        for handle in (0..4).map(|_| db.handle()) {
            threads.spawn(move || (0..2000).for_each(|_| while !raise(&handle) {}));
        }
    });
    assert_eq!(db.handle().get(b"count").unwrap().unwrap(), 8000u32.to_le_bytes());
}

#[test]
fn touch_changes_the_time_to_live_and_nothing_else() {
    let folder = folder();
    let db = Db::open(&config(folder.path(), 1)).unwrap();
    let (handle, second) = (db.handle(), Some(Duration::from_secs(1)));
    assert!(!handle.touch(b"absent", None).unwrap());
    handle.put(b"kept", &noise(1, 200_000), second).unwrap();
    let before = handle.get_with_cas(b"kept").unwrap();
    assert!(handle.touch(b"kept", None).unwrap());
    handle.put(b"shortened", b"v", None).unwrap();
    assert!(handle.touch(b"shortened", second).unwrap());
    sleep(Duration::from_millis(2100));
    assert!(before.is_some() && handle.get_with_cas(b"kept").unwrap() == before);
    assert_eq!(handle.get_many(&["shortened", "absent"]).unwrap(), [None, None]);
}

#[test]
fn keys_lists_the_items_of_every_drive_while_the_same_thread_changes_them() {
    let folder = folder();
    // With one worker, a scan that kept it would stop the deletes for ever.
    let mut config = config(folder.path(), 2);
    (config.cores, config.durability) = (1, Durability::Shutdown);
    let db = Db::open(&config).unwrap();
    let handle = db.handle();
    let mut expected: BTreeSet<_> = (0..10_000u32).map(|key| key.to_le_bytes().to_vec()).collect();
    expected.iter().for_each(|key| handle.put(key, b"value", None).unwrap());
    handle.put(b"expired", b"value", Some(Duration::ZERO)).unwrap();
    handle.delete(&expected.pop_first().unwrap()).unwrap();
    handle.put(b"large", &noise(1, 200_000), None).unwrap();
    expected.insert(b"large".to_vec());

    let listed = handle.keys().map(Result::unwrap).filter(|key| handle.delete(key).unwrap());
    assert!(listed.collect::<BTreeSet<_>>() == expected);
    assert_eq!(handle.keys().count(), 0);
}

#[test]
fn clear_removes_every_item_for_good() {
    let folder = folder();
    let keys: Vec<_> = (0..1000u32).map(u32::to_le_bytes).collect();
    let db = Db::open(&config(folder.path(), 2)).unwrap();
    keys.iter().for_each(|key| db.handle().put(key, b"old", None).unwrap());
    db.handle().clear().unwrap();
    assert!(db.handle().get_many(&keys).unwrap().iter().all(Option::is_none));
    db.handle().put(b"after", b"new", None).unwrap();
    db.close().unwrap();

    let db = Db::open(&config(folder.path(), 2)).unwrap();
    assert_eq!(db.handle().keys().collect::<Result<Vec<_>, _>>().unwrap(), [b"after"]);
}

#[test]
fn a_db_with_tenants_is_refused() {
    let folder = folder();
    let mut config = config(folder.path(), 1);
    config.tenants = true;
    assert!(Db::open(&config).unwrap_err().to_string().contains("has no tenants"));
}

#[test]
fn an_encrypted_store_opens_only_with_its_key() {
    let folder = folder();
    let keyed = |byte: Option<u8>| {
        let mut config = config(folder.path(), 1);
        config.key = byte.map(|byte| EncryptionKey::from([byte; 32]));
        config
    };
    let db = Db::open(&keyed(Some(1))).unwrap();
    db.handle().put(b"secret-key", b"secret-value", None).unwrap();
    db.close().unwrap();
    let stored = std::fs::read(folder.path().join("drive-0")).unwrap();
    assert!(!stored.windows(7).any(|bytes| bytes == b"secret-"));
    assert!([None, Some(2)].into_iter().all(|other| Db::open(&keyed(other)).is_err()));
    let db = Db::open(&keyed(Some(1))).unwrap();
    assert_eq!(db.handle().get(b"secret-key").unwrap().unwrap(), b"secret-value");
}
