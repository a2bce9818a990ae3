//! What a store holds after a stop or a kill.

use std::time::Duration;

use rustix::process::Signal;
use windrow_bench::{Dataset, Generator, Workload};

use crate::support::{Server, Setup};

const STORE: &str = "--device store:128M";

#[test]
fn a_clean_stop_keeps_everything_under_any_settings() {
    let setup = Setup::new();
    let mut load = Generator::new(Dataset::new(300_000, 16, 121).unwrap(), 1);
    let starts = [
        ("-t 2 -m 64 --backend uring --durability shutdown", Signal::TERM),
        ("-t 1 -m 26 --backend aio --durability periodic", Signal::INT),
        ("-t 2 -m 32 --backend uring --durability always", Signal::TERM),
    ];
    for (number, (flags, signal)) in (1..).zip(starts) {
        let server = setup.start(&format!("{STORE} {flags}"));
        let stored = number * 100_000;
        load.run(server.address(), &Workload::fill(stored - 100_000..stored)).unwrap();
        assert!(server.stop_with(signal).success());
    }
    let server = setup.start("--device store -m 26");
    load.run(server.address(), &Workload::read_back(0..300_000)).unwrap().check_all_hit().unwrap();
    assert_eq!(server.client().stat("curr_items"), 300_000);
    server.check_peak_memory(26);
}

#[test]
fn a_kill_keeps_what_is_old_enough_with_its_flags_and_expiry() {
    let setup = Setup::new();
    let server = setup.start(STORE);
    let requests = "set k 3 0 1|a|set k 4 0 1|b|append k 9 0 1|c|set brief 0 0 1|a|touch brief 1|\
                    set long 0 1 1|a|touch long 500|set kept 0 0 1|a|add kept 0 0 1|b|";
    server.client().converse(requests);
    std::thread::sleep(Duration::from_secs(2));
    server.kill();
    let replies = setup.start(STORE).client().converse("get k brief long kept|");
    assert_eq!(replies, "VALUE k 4 2|bc|VALUE long 0 1|a|VALUE kept 0 1|a|END|");
}

#[test]
fn an_acknowledged_invalidation_holds_through_a_kill_straight_after() {
    let oversize = format!("set k 0 0 3000|{}|", "x".repeat(3000));
    let setup = Setup::new();
    let start = || setup.start(&format!("{STORE} -I 2k"));
    for invalidation in [
        "delete k|",
        "delete k noreply|",
        "flush_all|",
        "touch k -1|",
        "gat -1 k|",
        "touch k -1|get k|delete k|",
        &oversize,
    ] {
        let server = start();
        let mut client = server.client();
        client.set("k", b"old");
        client.make_durable();
        client.converse(invalidation);
        server.kill();
        assert_eq!(start().client().get("k"), None, "after {invalidation:.30}");
    }
}

#[test]
fn a_delayed_flush_outlives_a_kill() {
    let setup = Setup::new();
    let server = setup.start(&format!("{STORE} --durability always"));
    assert_eq!(server.client().converse("set k 0 0 1|a|flush_all 2|"), "STORED|OK|");
    server.kill();
    let server = setup.start(STORE);
    std::thread::sleep(Duration::from_millis(2100));
    assert_eq!(server.client().converse("get k|set new 0 0 1|b|"), "END|STORED|");
    server.stop();
    assert_eq!(setup.start(STORE).client().converse("get k new|"), "VALUE new 0 1|b|END|");
}

#[test]
fn each_durability_keeps_what_it_promises_through_a_kill() {
    let value = Some(b"a".to_vec());
    for (flag, kept) in
        [("--durability always", value.clone()), ("-M", value), ("--durability shutdown", None)]
    {
        let setup = Setup::new();
        let server = setup.start(&format!("{STORE} {flag}"));
        server.client().set("k", b"a");
        if kept.is_none() {
            std::thread::sleep(Duration::from_millis(300));
        }
        server.kill();
        assert_eq!(setup.start(STORE).client().get("k"), kept);
    }
}

#[test]
fn no_cas_is_given_out_twice() {
    let setup = Setup::new();
    let mut last = 0;
    for end in [Server::kill, Server::stop, Server::kill, Server::kill] {
        let server = setup.start(STORE);
        let mut client = server.client();
        client.set("k", b"a");
        let (_, cas) = client.gets("k").unwrap();
        assert!(cas > std::mem::replace(&mut last, cas));
        end(server);
    }
}

#[test]
fn requests_wait_for_recovery_and_a_smaller_index_keeps_the_newest() {
    let setup = Setup::new();
    let mut load = Generator::new(Dataset::new(1_200_000, 16, 16).unwrap(), 1);
    let server = setup.start("--device store:256M");
    server.client().set("early", b"old");
    load.run(server.address(), &Workload::fill(0..1_200_000)).unwrap();
    server.stop();

    // The server listens before it recovers, so this client is well ahead of it.
    let server = setup.start("--device store");
    let mut client = server.client();
    assert_eq!(
        client.converse("append early 0 0 3|new|get early|"),
        "STORED|VALUE early 0 6|oldnew|END|"
    );
    server.stop();

    // A time to live counts from when its request is carried out, however long recovery took.
    let server = setup.start("--device store -t 1");
    server.signal(Signal::STOP);
    let mut client = server.client();
    client.send("set brief 0 2 1\r\na\r\n");
    std::thread::sleep(Duration::from_millis(2100));
    server.signal(Signal::CONT);
    assert_eq!(client.line(), "STORED");
    assert_eq!(client.get("brief").unwrap(), b"a");
    server.stop();

    let mut server = setup.start("--device store -m 20 -t 1");
    server.await_log("the index is too small");
    assert_eq!(server.client().get("early").unwrap(), b"oldnew");
    let newest = Workload::read_back(1_000_000..1_200_000);
    load.run(server.address(), &newest).unwrap().check_all_hit().unwrap();
    server.check_peak_memory(20);
}

#[test]
fn a_long_outage_or_the_flag_empties_the_store_for_good() {
    let setup = Setup::new();
    for (flags, kept) in
        [("--discard-after 1h", true), ("--discard-after 200ms", false), ("--start-empty", false)]
    {
        let server = setup.start(STORE);
        server.client().set("k", b"value");
        server.stop();
        std::thread::sleep(Duration::from_millis(300));
        let mut server = setup.start(&format!("{STORE} {flags}"));
        assert!(server.await_log("was down for").contains("s, after a clean stop"));
        assert_eq!(server.client().get("k").is_some(), kept, "{flags}");
        server.kill();
        assert_eq!(setup.start(STORE).client().get("k").is_some(), kept, "after {flags}");
    }
}

#[test]
fn durable_sets_of_many_clients_share_flushes() {
    let server = Server::fresh("--durability always -t 1");
    let mut load = Generator::new(Dataset::new(20_000, 16, 100).unwrap(), 1);
    load.run(server.address(), &Workload::fill(0..20_000).pipelined(128, 1)).unwrap();
    let flushes = server.client().stat("device_flushes");
    assert!((20_000 / 128..20_000 / 4).contains(&flushes), "{flushes} flushes");
}
