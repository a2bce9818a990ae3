//! Very many, very idle and very greedy clients.

use std::io::Write;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};
use windrow_testkit::skip;

use crate::support::{PATHS, Server, Setup, noise};

#[test]
fn ten_thousand_idle_connections_are_kept_and_served() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    if maximum.is_some_and(|most| most < 12_000) {
        return skip("too few files may be open");
    }
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    for paths in PATHS {
        let setup = Setup::new();
        // A large device, so that the index leaves the connections only their share.
        let server = setup.start(&format!("--device store:1G -m 64 -c 10001 {paths}"));
        let mut first = server.client();
        first.set("k", b"value");
        let mut idle: Vec<_> = (0..10_000).map(|_| server.client()).collect();
        for _ in 0..2 {
            idle.iter_mut().for_each(|client| client.send("get k\r\n"));
            for client in &mut idle {
                assert_eq!(client.value().unwrap().1, b"value");
                assert_eq!(client.value(), None);
            }
        }
        assert_eq!(first.stat("curr_connections"), 10_001);
        first.set("big", &noise(1, 1_000_000));
        assert!(first.get("big") == Some(noise(1, 1_000_000)));
        server.check_peak_memory(64);
    }
}

#[test]
fn without_descriptors_old_clients_are_served_and_new_ones_wait() {
    for paths in PATHS {
        let mut server = Server::fresh(&format!("-t 1 {paths}"));
        let mut first = server.client();
        first.set("k", b"value");
        let few = Rlimit { current: Some(64), maximum: Some(64) };
        prlimit(Pid::from_raw(server.pid() as i32), Resource::Nofile, few).unwrap();

        let crowd: Vec<_> = (0..100).map(|_| server.client()).collect();
        let mut last = server.client();
        last.send("get k\r\n");
        server.await_log("out of file descriptors");
        first.settle();
        assert_eq!(first.get("k").unwrap(), b"value");
        drop(crowd);
        assert_eq!(last.value().unwrap().1, b"value");
        server.stop();
    }
}

#[test]
fn two_hundred_stalled_clients_neither_exhaust_memory_nor_shut_another_out() {
    let value = noise(1, 1_000_000);
    let half_a_set = [&b"set x 0 0 1000000\r\n"[..], &value[..500_000]].concat();
    let a_gigabyte = format!("get{}\r\n", " big".repeat(1075)).into_bytes();
    for (paths, request) in
        PATHS.iter().flat_map(|paths| [(paths, &half_a_set), (paths, &a_gigabyte)])
    {
        let setup = Setup::new();
        let server = setup.start(&format!("--device store:1G -m 128 {paths} --hot-cache 1G"));
        let mut client = server.client();
        client.set("big", &value);
        let stall = |_| {
            let stalled = server.client();
            // The server may stop reading before all of it has gone.
            stalled.stream().set_write_timeout(Some(Duration::from_millis(5))).unwrap();
            let _ = stalled.stream().write_all(request);
            stalled
        };
        let _stalled: Vec<_> = (0..200).map(stall).collect();
        for round in 0..10 {
            let mut other = server.client();
            for len in [100, 1_000_000] {
                other.set("other", &noise(round, len));
                assert!(other.get("other") == Some(noise(round, len)));
            }
        }
        server.check_peak_memory(128);
    }
}

#[test]
fn a_client_that_trickles_a_long_line_is_answered_and_holds_nobody_up() {
    let server = Server::fresh("-t 1 -m 22");
    let (mut trickler, mut other) = (server.client(), server.client());
    trickler.send(format!("get{}", " key".repeat(450_000)));
    for round in 0..5 {
        trickler.send(" key");
        other.set("k", &noise(round, 1_000_000));
        assert!(other.get("k") == Some(noise(round, 1_000_000)));
    }
    assert_eq!(trickler.ask(""), "END");
}

#[test]
fn an_item_of_128_mib_streams_through_and_one_more_is_refused() {
    let setup = Setup::new();
    let server = setup.start("--device store:512M -m 256 -I 128m --hot-cache 0");
    let (mut client, value) = (server.client(), noise(1, 128 << 20));
    let largest = &value[..value.len() - 100];
    client.set("k", largest);
    assert!(client.get("k").unwrap() == largest);
    assert_eq!(client.store("set k 0 0", &value), "SERVER_ERROR object too large for cache");
    assert_eq!(client.get("k"), None);
    // Less than the value itself, so it was never held whole.
    server.check_peak_memory(115);
}

#[test]
fn idle_connections_are_closed_but_not_one_in_mid_value() {
    for paths in PATHS {
        let server = Server::fresh(&format!("-t 1 -o idle_timeout=1 {paths}"));
        let mut storing = server.client();
        storing.send("set k 0 0 2\r\na");
        let (mut silent, mut finished) = (server.client(), server.client());
        assert_eq!(finished.get("k"), None);
        assert_eq!((silent.rest(), finished.rest()), (vec![], vec![]));
        assert_eq!(storing.ask("b"), "STORED");
        assert_eq!(storing.stat("idle_kicks"), 2);
    }
}
