//! Crowds, slow clients and stalled ones: nobody is closed, every value is right, and `-m` holds.
//! `windrow-bench fairness` times the same traffic.

use std::net::SocketAddr;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use serde_json::json;
use windrow_bench::{Crowd, Dataset, Generator, Link, Round, Served, Workload};

use crate::support::{
    CODE_MIB, Client, Setup, TLS, eventually, make_certificates, noise, output_of, python,
};

const NETS: [&str; 2] = ["--net uring -t 1", "--net epoll -t 2"];

fn fill(server: SocketAddr, keys: u32, value_bytes: usize) {
    let mut generator = Generator::new(Dataset::new(keys, 16, value_bytes).unwrap(), 1);
    generator.run(server, &Workload::fill(0..keys)).unwrap();
}

/// The index takes the hot cache's place, so connections can borrow nothing.
fn fill_index(server: SocketAddr) {
    fill(server, Client::connect(server).stat("index_capacity") as u32 / 20 * 19, 12);
}

fn check(crowd: &Crowd, served: anyhow::Result<Served>) {
    let served = served.unwrap();
    assert_eq!((served.dropped, served.misses), (0, 0), "{crowd:?}");
    assert!(served.rounds >= crowd.clients.into(), "{crowd:?}");
}

#[test]
fn crowds_and_slow_clients_are_all_served_within_the_default_memory() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let slow = |link, value_bytes, round| Crowd { link, ..Crowd::new(100, value_bytes, round) };
    for net in NETS {
        let setup = Setup::new();
        let server = setup.start(&format!("--device store:1G {net}"));
        // This fills the hot cache.
        fill(server.address(), 12_000, 4096);
        for crowd in [
            Crowd::new(900, 100_000, Round::SetAndGet),
            slow(Link::Uploads(1_000_000), 200_000, Round::SetAndGet),
            slow(Link::Downloads(2_000_000), 600_000, Round::Gets(1)),
            slow(Link::Late(Duration::from_millis(300)), 200_000, Round::Gets(4)),
            Crowd::new(1000, 20_000, Round::SetAndGet),
        ] {
            if matches!(crowd.round, Round::Gets(_)) {
                crowd.store(server.address()).unwrap();
            }
            eventually("the last crowd has gone", || server.client().stat("curr_connections") < 10);
            let mut gathered = crowd.gather(server.address()).unwrap();
            server.signal(Signal::STOP);
            gathered.begin().unwrap();
            server.signal(Signal::CONT);
            check(&crowd, gathered.run(Duration::ZERO));
        }
        server.check_peak_memory(64);
    }
}

#[test]
fn without_a_loan_a_crowd_is_served_beside_stalled_clients_and_none_is_closed() {
    for net in ["uring", "epoll"] {
        let (setup, mib) = (Setup::new(), CODE_MIB + 11);
        let server = setup.start(&format!("--device store:256M -m {mib} -t 1 --net {net}"));
        fill_index(server.address());
        let stalling = Crowd::new(200, 100_000, Round::Set);
        stalling.store(server.address()).unwrap();
        let _stalled = stalling.stall(server.address()).unwrap();
        let crowd = Crowd { first_key: 200, ..Crowd::new(100, 100_000, Round::SetAndGet) };
        check(&crowd, crowd.run(server.address(), Duration::ZERO));
        assert_eq!(server.client().stat("stalled_kicks"), 0);
        server.check_peak_memory(mib);
    }
}

#[test]
fn a_tenants_sets_wait_for_its_rate_and_none_is_closed() {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device store:64M");
    let login = admin.create("shop", "32M");
    admin.call("PATCH /v1/tenants/shop", json!({ "max_bytes_per_second": 10_000_000 }));
    let crowd = Crowd {
        login: Some(format!("{} {}", login.0, login.1)),
        ..Crowd::new(80, 100_000, Round::Set)
    };
    let served = crowd.run(server.address(), Duration::ZERO);
    // Only the least time that the limit allows is checked, which a slow machine cannot fail.
    assert!(served.as_ref().is_ok_and(|served| served.seconds > 0.7), "{served:?}");
    check(&crowd, served);
}

#[test]
fn requests_of_every_kind_pass_while_unfinished_lines_hold_the_memory() {
    let setup = Setup::new();
    let Some(()) = make_certificates(&setup) else { return };
    for (net, part) in [("uring", "awkward"), ("epoll", "traffic")] {
        let flags = format!("-m 21 -t 1 -c 200 --net {net} {TLS} -l 127.0.0.1,notls:127.0.0.2");
        let server = setup.start(&format!("--device {net}:256M {flags}"));
        let plain = ([127, 0, 0, 2], server.address().port()).into();
        fill_index(plain);
        let mut client = Client::connect(plain);
        eventually("the other connections close", || client.stat("curr_connections") == 1);
        let line = format!("get{}", " not".repeat(3000));
        let mut holders: Vec<Client> = (0..55).map(|_| Client::connect(plain)).collect();
        holders.iter_mut().for_each(|holder| holder.send(&line));

        for len in [0, 500, 513, 2000, 16_384, 65_536, 65_537, 300_000] {
            client.set("k", &noise(1, len));
            assert!(client.get("k") == Some(noise(1, len)));
        }
        client.set("k", b"v");
        let hits = client.converse(&format!("get{}|", " k".repeat(20_000)));
        assert_eq!(hits.matches("VALUE k 0 1|v|").count(), 20_000);
        if let Some(mut python) = python("pymemcache", "tls.py") {
            let port = server.address().port().to_string();
            output_of(python.args([&port, part]).current_dir(setup.path("")));
        }
        holders.iter_mut().for_each(|holder| assert_eq!(holder.ask(""), "END"));
    }
}
