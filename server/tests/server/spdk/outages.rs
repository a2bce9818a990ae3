//! A target that dies and comes back, or gives errors for a while.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use windrow_bench::{Dataset, Generator, Until, Workload};
use windrow_testkit::NvmfTarget;

use crate::support::{Client, Setup, eventually, noise};

const KEYS: usize = 2000;
const FAILED: &str = "SERVER_ERROR storage device failed";

/// Sets and gets keys of its own until told to stop. Returns the version that each must have.
fn keep_busy(server: SocketAddr, prefix: u64, stop: &AtomicBool) -> Vec<Option<u64>> {
    let mut client = Client::connect(server);
    let (mut random, mut versions) = (fastrand::Rng::with_seed(prefix), vec![None; KEYS]);
    while !stop.load(Ordering::Relaxed) {
        let (key, version) = (random.usize(..KEYS), random.u64(..));
        let name = format!("{prefix}:{key}");
        if let Some(value) = client.get(&name) {
            assert!(Some(value) == versions[key].map(|last| noise(last, 2000)), "{name} is wrong");
        }
        let line = format!("set {name} 0 0 2000\r\n");
        client.send([line.as_bytes(), &noise(version, 2000), b"\r\n"].concat());
        match client.line_unless_closed().as_deref() {
            Some("STORED") => versions[key] = Some(version),
            Some(reply) => assert_eq!(reply, FAILED),
            // The change was made, and its reply was waiting for the drive.
            None => (versions[key], client) = (Some(version), Client::connect(server)),
        }
    }
    versions
}

#[test]
fn a_target_that_is_killed_under_load_comes_back_with_every_acknowledged_value() {
    let Some(mut target) = NvmfTarget::start(64 << 20, 512) else { return };
    let (setup, flags) = (Setup::new(), format!("--device {} --hot-cache 0", target.device()));
    let server = setup.start(&flags);
    let (mut watcher, stop) = (server.client(), &AtomicBool::new(false));
    let versions = std::thread::scope(|scope| {
        let address = server.address();
        let clients =
            [0, 1, 2, 3].map(|prefix| scope.spawn(move || keep_busy(address, prefix, stop)));
        for _ in 0..5 {
            let stored = watcher.stat("total_items");
            eventually("the load runs", || watcher.stat("total_items") > stored + 8000);
            target.stop();
            eventually("the loss is noticed", || watcher.stat("devices_disconnected") == 1);
            assert_eq!(watcher.converse("get 0:1|incr 0:1 1|"), format!("END|{FAILED}|"));
            target.restart();
            eventually("the drive is back", || watcher.stat("devices_disconnected") == 0);
        }
        stop.store(true, Ordering::Relaxed);
        clients.map(|client| client.join().unwrap())
    });
    assert!(watcher.stat("extstore_page_reclaims") > 0);
    let check = |client: &mut Client| {
        for (prefix, versions) in versions.iter().enumerate() {
            for (key, version) in versions.iter().enumerate() {
                let name = format!("{prefix}:{key}");
                assert!(client.get(&name) == version.map(|last| noise(last, 2000)), "{name}");
            }
        }
        assert_eq!(client.stat("badcrc_from_extstore"), 0);
    };
    check(&mut watcher);
    server.stop();
    check(&mut setup.start(&flags).client());
}

#[test]
fn a_server_exits_if_its_target_comes_back_empty_and_stops_while_it_is_away() {
    let Some(mut target) = NvmfTarget::start(64 << 20, 512) else { return };
    let (setup, flags) = (Setup::new(), format!("--device {} -t 1", target.device()));
    let server = setup.start(&flags);
    server.client().set("k", b"value");
    target.stop();
    let file = std::fs::File::create(target.path()).unwrap();
    file.set_len(64 << 20).unwrap();
    target.restart();
    let (status, log) = server.await_exit();
    assert!(status.code() == Some(1) && log.contains("changed or replaced"), "{log}");

    let mut server = setup.start(&flags);
    server.client().set("k", b"value");
    target.stop();
    server.await_log("connecting again");
    assert!(server.whole_log().contains("still disconnected at the stop"));
}

#[test]
fn reclaim_waits_out_read_errors_and_a_store_loses_nothing() {
    let Some(target) = NvmfTarget::start(32 << 20, 512) else { return };
    let setup = Setup::new();
    let server = setup.start(&format!("-M --device {} -t 1 --hot-cache 0", target.device()));
    let (mut client, mut load) =
        (server.client(), Generator::new(Dataset::new(16_000, 16, 1000).unwrap(), 1));
    client.set("cold", b"1");
    load.run(server.address(), &Workload::fill(0..16_000)).unwrap();
    client.settle();

    target.inject("read", 1_000_000, (2, 0x81));
    assert_eq!(client.converse("get cold|add cold 0 0 1|2|"), format!("END|{FAILED}|"));
    std::thread::scope(|scope| {
        // New keys need no reads, and these fill the log with records that are dead at once.
        let mut filler = server.client();
        let filling = scope.spawn(move || {
            for number in 0..1000 {
                assert_eq!(
                    filler.store(&format!("set {number} 0 -1"), &noise(0, 30_000)),
                    "STORED"
                );
            }
        });
        let errors = client.stat("device_read_errors");
        eventually("reclaim has long been trying", || {
            client.stat("device_read_errors") > errors + 30
        });
        assert!(!filling.is_finished());
        target.inject("read", 0, (2, 0x81));
    });
    let churn = Workload::uniform(0..16_000, 0.5, Until::Sets(30_000)).pipelined(4, 16);
    load.run(server.address(), &churn).unwrap().check_all_hit().unwrap();
    assert_eq!(client.get("cold").unwrap(), b"1");
    assert_eq!(client.stat("badcrc_from_extstore"), 0);
}

#[test]
fn a_large_value_that_cannot_be_read_for_now_is_not_replaced_by_an_empty_one() {
    let Some(target) = NvmfTarget::start(64 << 20, 512) else { return };
    let setup = Setup::new();
    let server = setup.start(&format!("-M --device {} -t 1", target.device()));
    let (mut client, value) = (server.client(), noise(1, 200_000));
    client.set("large", &value);
    client.settle();
    // This puts the item's manifest in the hot cache, and none of its chunks.
    (0..3).for_each(|_| assert_eq!(client.ask("mg large s"), "HD s200000"));

    target.inject("read", 1_000_000, (2, 0x81));
    assert_eq!(client.ask("mg large s"), "HD s200000");
    assert_eq!(client.ask("mg large v N30"), FAILED);
    target.inject("read", 0, (2, 0x81));
    assert!(client.get("large") == Some(value));
}

#[test]
fn a_drive_whose_owner_cannot_be_confirmed_takes_no_writes_and_is_given_up() {
    let Some(target) = NvmfTarget::start(32 << 20, 512) else { return };
    let setup = Setup::new();
    let mut server = setup.start(&format!("--device {} -t 1", target.device()));
    server.await_log("ready after");
    let mut client = server.client();
    target.inject("read", 1_000_000, (2, 0x81));
    let await_errors = |client: &mut Client| {
        let errors = client.stat("device_read_errors");
        eventually("reads have failed for some seconds", || {
            client.stat("device_read_errors") > errors + 8
        });
    };
    // Read errors alone stop no write.
    await_errors(&mut client);
    assert_eq!(client.ask("flush_all"), "OK");

    // Another host could take the drive in a longer gap than a lease.
    target.freeze();
    std::thread::sleep(std::time::Duration::from_secs(3));
    target.thaw();
    await_errors(&mut client);
    let before = std::fs::read(target.path()).unwrap();
    assert_eq!(client.store("set k 0 0", b"value"), FAILED);
    let (status, log) = server.await_exit();
    assert!(status.code() == Some(1) && log.contains("cannot be read in time"), "{log}");
    assert!(std::fs::read(target.path()).unwrap() == before);
}
