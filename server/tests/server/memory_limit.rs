//! `cache_memlimit`.

use windrow_bench::{Dataset, Generator, Until, Workload};

use crate::support::{CODE_MIB, Client, Server, Setup, eventually, noise, status_field};

const LOW_MIB: u64 = CODE_MIB + 12;
const HIGH_MIB: u64 = CODE_MIB + 20;

fn set_limit(client: &mut Client, mib: u64) {
    assert_eq!(client.ask(&format!("cache_memlimit {mib}")), "OK");
    assert_eq!(client.stat("memory_limit_bytes"), mib << 20);
}

/// Waits until the memory that is not code fits a limit.
fn await_memory(server: &Server, mib: u64) {
    eventually("the memory fits", || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
        let kib =
            |name| status_field(&status, name).trim_end_matches(" kB").parse::<u64>().unwrap();
        kib("RssAnon") + kib("RssShmem") <= (mib * 11 / 10 - CODE_MIB / 2) << 10
    });
}

#[test]
fn a_store_that_evicts_nothing_takes_more_keys_and_refuses_a_limit_that_would_cost_some() {
    let (setup, flags) = (Setup::new(), "--device store:256M -t 1 -M --durability periodic");
    let server = setup.start(&format!("{flags} -m {LOW_MIB}"));
    let (mut client, address) = (server.client(), server.address());
    let few = client.stat("index_capacity") as u32;
    let mut load = Generator::new(Dataset::new(2 * few, 16, 16).unwrap(), 1);
    load.run(address, &Workload::fill(0..few / 10 * 9)).unwrap();

    let changes = Workload::uniform(0..few / 10 * 9, 0.5, Until::Sets(2000)).pipelined(4, 16);
    std::thread::scope(|scope| {
        let changer = scope.spawn(|| {
            for mib in [HIGH_MIB, LOW_MIB, HIGH_MIB] {
                set_limit(&mut client, mib);
            }
            eventually("the index grows", || {
                client.stat("index_capacity") > u64::from(few) * 11 / 5
            });
        });
        while !changer.is_finished() {
            load.run(address, &changes).unwrap().check_all_hit().unwrap();
        }
    });
    load.run(address, &Workload::fill(few / 10 * 9..2 * few)).unwrap();
    let refusal = client.ask(&format!("cache_memlimit {LOW_MIB}"));
    assert!(refusal.starts_with("MEMLIMIT_ADJUST_FAILED") && refusal.contains("-M"), "{refusal}");
    assert_eq!(client.stat("memory_limit_bytes"), HIGH_MIB << 20);
    assert_eq!(client.stat("curr_items"), u64::from(2 * few));
    let sample = Workload::uniform(0..2 * few, 0.0, Until::Requests(50_000)).pipelined(4, 16);
    load.run(address, &sample).unwrap().check_all_hit().unwrap();
    server.check_peak_memory(HIGH_MIB);
    server.stop();

    let server = setup.start(&format!("{flags} -m {HIGH_MIB}"));
    assert_eq!(server.client().stat("curr_items"), u64::from(2 * few));
}

#[test]
fn a_cache_evicts_its_oldest_keys_to_fit_a_lower_limit() {
    let setup = Setup::new();
    let server = setup.start(&format!("--device store:256M -t 1 -m {HIGH_MIB}"));
    let (mut client, address) = (server.client(), server.address());
    let keys = client.stat("index_capacity") as u32 / 10 * 9;
    let mut load = Generator::new(Dataset::new(keys, 16, 16).unwrap(), 1);
    load.run(address, &Workload::fill(0..keys)).unwrap();

    set_limit(&mut client, LOW_MIB);
    await_memory(&server, LOW_MIB);
    let (capacity, items) = (client.stat("index_capacity"), client.stat("curr_items"));
    assert!(capacity < u64::from(keys) / 2 && items > capacity / 2, "{items} of {capacity}");
    load.run(address, &Workload::read_back(keys - 20_000..keys)).unwrap().check_all_hit().unwrap();
    assert_eq!(load.run(address, &Workload::read_back(0..20_000)).unwrap().misses, 20_000);
}

#[test]
fn the_hot_cache_follows_the_limit_and_an_upgrade_returns_to_the_flag() {
    let setup = Setup::new();
    let mut server = setup.start("--device store:64M -t 1 -m 40");
    let (mut client, address) = (server.client(), server.address());
    let mut load = Generator::new(Dataset::new(10_000, 16, 4000).unwrap(), 1);
    load.run(address, &Workload::fill(0..10_000)).unwrap();
    client.set("large", &noise(1, 900_000));
    for (mib, least_mib) in [(128, 32), (32, 1), (200, 32)] {
        set_limit(&mut client, mib);
        eventually("the hot cache fills", || {
            load.run(address, &Workload::read_back(0..10_000)).unwrap().check_all_hit().unwrap();
            client.stat("hot_cache_bytes") > least_mib << 20
        });
        await_memory(&server, mib);
        assert!(client.get("large") == Some(noise(1, 900_000)));
    }
    assert!(client.converse("stats settings|").contains(&format!("STAT maxbytes {}|", 200 << 20)));
    server.upgrade();
    assert_eq!(client.stat("memory_limit_bytes"), 40 << 20);
}

#[test]
fn a_limit_that_cannot_be_is_refused_in_memcacheds_words() {
    let server = Server::fresh("-I 12m");
    let mut client = server.client();
    for (limit, reply) in [
        ("", "ERROR"),
        ("1g", "ERROR"),
        ("7", "MEMLIMIT_TOO_SMALL cannot set maxbytes to less than 8m"),
        ("2000000000", "MEMLIMIT_ADJUST_FAILED input value is megabytes not bytes"),
        ("20", "MEMLIMIT_ADJUST_FAILED -I would be more than half of the limit"),
    ] {
        assert_eq!(client.ask(&format!("cache_memlimit {limit}")), reply);
    }
    assert_eq!(client.converse("cache_memlimit 7 noreply|cache_memlimit 80 noreply|"), "");
    assert_eq!(client.stat("memory_limit_bytes"), 80 << 20);
    assert!(Server::fresh("").client().ask("cache_memlimit 8").contains("too low"));

    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device store:64M");
    let mut tenant = admin.create("ann", "4M").connect(&server);
    assert_eq!(tenant.ask("cache_memlimit 100"), "CLIENT_ERROR permission denied");
}
