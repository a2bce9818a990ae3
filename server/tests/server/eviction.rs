//! A full log, and a full index.

use windrow_bench::{Dataset, Generator, Until, Workload};

use crate::support::{CODE_MIB, Client, PATHS, Server, Setup};

fn generator(keys: u32, value_bytes: usize) -> Generator {
    Generator::new(Dataset::new(keys, 16, value_bytes).unwrap(), 1)
}

#[test]
fn ten_times_the_device_is_written_with_no_wrong_or_older_value() {
    for paths in PATHS {
        let (setup, flags) = (Setup::new(), format!("--device store:16M {paths}"));
        let mut load = generator(30_000, 1000);
        let server = setup.start(&flags);
        let churn = Workload::uniform(0..30_000, 0.7, Until::Sets(165_000)).pipelined(8, 16);
        load.run(server.address(), &churn).unwrap().check().unwrap();
        let items = server.client().stat("curr_items");
        server.stop();

        let server = setup.start(&flags);
        let report = load.run(server.address(), &Workload::read_back(0..30_000)).unwrap();
        report.check().unwrap();
        assert!(
            report.hits > 8000 && report.hits.abs_diff(items) < 500,
            "{} of {items}",
            report.hits
        );
    }
}

#[test]
fn at_78_percent_lock_cycles_touches_and_rewrites_evict_nothing() {
    // An item takes 1,072 bytes.
    const KEYS: u32 = 48_900;
    let server = Server::fresh("");
    let (mut load, mut client) = (generator(KEYS, 1000), server.client());
    load.run(server.address(), &Workload::fill(0..KEYS)).unwrap();
    assert_eq!(client.stat("bytes") * 100 / (64 << 20), 78);
    let check = |traffic: &str, client: &mut Client| {
        // The traffic must have written far more than was free.
        assert!(client.stat("extstore_page_reclaims") > 64, "{traffic}");
        assert_eq!(client.stat("evictions"), 0, "{traffic}");
        assert_eq!(client.ask("stats reset"), "RESET");
    };
    let repeat = |client: &mut Client, request: &dyn Fn(u32) -> String, replies: &str| {
        for first in (0..40_000).step_by(100) {
            let requests: String = (first..first + 100).map(request).collect();
            assert_eq!(client.converse(&requests), replies.repeat(100));
        }
    };

    let owner = "o".repeat(1000);
    let cycle = |n: u32| format!("add lock{0} 0 0 1000|{owner}|delete lock{0}|", n % 16);
    repeat(&mut client, &cycle, "STORED|DELETED|");
    check("lock cycles", &mut client);
    repeat(&mut client, &|n| format!("touch {:016} {}|", n % 20, 100_000 + n), "TOUCHED|");
    check("touches", &mut client);
    let rewrites = Workload::uniform(0..100, 1.0, Until::Sets(80_000)).pipelined(4, 32);
    load.run(server.address(), &rewrites).unwrap();
    check("rewrites", &mut client);
    load.run(server.address(), &Workload::read_back(0..KEYS)).unwrap().check_all_hit().unwrap();
}

#[test]
fn values_that_fit_segments_badly_still_fill_a_small_device_to_80_percent() {
    for value_bytes in [52_500, 58_000, 65_536, 196_000] {
        let server = Server::fresh("");
        let (mut load, mut client) = (generator(2000, value_bytes), server.client());
        let mut keys = 0;
        while client.stat("bytes") * 100 / (64 << 20) < 79 {
            assert_eq!(client.stat("evictions"), 0, "{keys} values of {value_bytes} bytes");
            load.run(server.address(), &Workload::fill(keys..keys + 3)).unwrap();
            keys += 3;
        }
        load.run(server.address(), &Workload::uniform(0..keys, 1.0, Until::Sets(200))).unwrap();
        load.run(server.address(), &Workload::read_back(0..keys)).unwrap().check_all_hit().unwrap();
    }
}

#[test]
fn the_tombstones_of_many_small_items_cause_no_eviction() {
    const KEYS: u32 = 550_000;
    let setup = Setup::new();
    let server = setup.start("--device store:127M -t 1");
    let mut client = server.client();
    generator(KEYS, 50).run(server.address(), &Workload::fill(0..KEYS)).unwrap();
    let deletes = (0..KEYS).step_by(2).map(|number| format!("delete {number:016} noreply\r\n"));
    client.send(deletes.collect::<String>());
    let mut load = generator(2 * KEYS, 4000);
    for first in (KEYS..).step_by(200) {
        if client.stat("bytes") * 100 / (127 << 20) >= 78 {
            break;
        }
        assert_eq!(client.stat("evictions"), 0);
        load.run(server.address(), &Workload::fill(first..first + 200)).unwrap();
    }
}

#[test]
fn a_hot_set_of_40_percent_outlasts_a_flood() {
    // The device holds 16,000 items.
    const HOT: u32 = 6400;
    let server = Server::fresh("");
    let mut load = generator(60_000, 4096);
    load.run(server.address(), &Workload::fill(0..HOT)).unwrap();
    for first in (HOT..50_000).step_by(4000) {
        for _ in 0..2 {
            let hits = load.run(server.address(), &Workload::read_back(0..HOT)).unwrap().hits;
            assert!(hits * 100 >= u64::from(HOT) * 98, "{hits} before key {first}");
        }
        load.run(server.address(), &Workload::fill(first..first + 4000)).unwrap();
    }
}

#[test]
fn expired_items_do_not_count_as_live() {
    let server = Server::fresh("");
    let mut client = server.client();
    client.set("kept", b"value");
    for number in 0..6000 {
        assert_eq!(client.store(&format!("set k{number} 0 -1"), &[0; 30_000]), "STORED");
    }
    assert_eq!(client.get("kept").unwrap(), b"value");
    assert_eq!((client.stat("evictions"), client.stat("curr_items")), (0, 1));
}

#[test]
fn items_that_are_read_get_another_lap() {
    let server = Server::fresh("");
    let mut load = generator(200_000, 1000);
    load.run(server.address(), &Workload::fill(0..2000)).unwrap();
    for first in (2000..200_000).step_by(18_000) {
        load.run(server.address(), &Workload::read_back(0..1000)).unwrap().check_all_hit().unwrap();
        load.run(server.address(), &Workload::fill(first..first + 18_000)).unwrap();
    }
    assert_eq!(load.run(server.address(), &Workload::read_back(1000..2000)).unwrap().hits, 0);
}

#[test]
fn a_full_index_evicts_the_oldest_within_the_memory_limit() {
    let (setup, mib) = (Setup::new(), CODE_MIB + 12);
    let server = setup.start(&format!("--device store:256M -m {mib} -t 1"));
    let capacity = server.client().stat("index_capacity") as u32;
    let mut load = generator(2 * capacity, 16);
    load.run(server.address(), &Workload::fill(0..capacity / 10 * 9)).unwrap();
    assert_eq!(server.client().stat("evictions"), 0);
    load.run(server.address(), &Workload::fill(capacity / 10 * 9..2 * capacity)).unwrap();
    let newest = Workload::read_back(capacity / 4 * 5..2 * capacity);
    load.run(server.address(), &newest).unwrap().check_all_hit().unwrap();
    assert_eq!(load.run(server.address(), &Workload::read_back(0..capacity / 2)).unwrap().hits, 0);
    server.check_peak_memory(mib);
}
