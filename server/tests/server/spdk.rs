//! The server on SPDK, over NVMe/TCP and over PCIe.

mod hosts;
mod kernel;
mod outages;
mod pcie;
mod takeover;

use windrow_bench::{Dataset, Generator, Until, Workload};
use windrow_testkit::NvmfTarget;

use crate::support::{Setup, memaslap_verifies, noise};

#[test]
fn what_spdk_wrote_over_tcp_opens_whole_through_io_uring() {
    for sector_bytes in [512, 4096] {
        let Some(mut target) = NvmfTarget::start(64 << 20, sector_bytes) else { return };
        let (setup, flags) = (Setup::new(), format!("--device {} -t 1", target.device()));
        let server = setup.start(&format!("{flags} --hot-cache 0"));
        assert_eq!(server.client().stats()["io_backend"], "spdk");
        memaslap_verifies(&server, "");

        let mut load = Generator::new(Dataset::new(15_000, 16, 1000).unwrap(), 1);
        load.run(server.address(), &Workload::fill(0..15_000)).unwrap();
        let churn = Workload::uniform(0..15_000, 0.9, Until::Sets(100_000)).pipelined(8, 16);
        load.run(server.address(), &churn).unwrap().check_all_hit().unwrap();
        server.client().set("large", &noise(1, 1_000_000));
        server.client().settle();
        server.check_peak_memory(64);
        server.kill();
        let device = format!("--device {}", target.device());
        assert!(setup.run(&format!("check {device}")).contains("sound: no findings"));
        assert!(setup.run(&format!("inspect --json {device}")).contains("crashed"));

        let server = setup.start(&format!("{flags} -t 2"));
        load.run(server.address(), &Workload::read_back(0..15_000))
            .unwrap()
            .check_all_hit()
            .unwrap();
        let items = server.client().stat("curr_items");
        server.stop();
        target.stop();

        let server = setup.start(&format!("--device {} --backend uring", target.path().display()));
        load.run(server.address(), &Workload::read_back(0..15_000))
            .unwrap()
            .check_all_hit()
            .unwrap();
        assert!(server.client().get("large") == Some(noise(1, 1_000_000)));
        assert_eq!(server.client().stat("curr_items"), items);
    }
}

#[test]
fn a_namespace_is_encrypted_and_erased() {
    let Some(target) = NvmfTarget::start(64 << 20, 4096) else { return };
    let (setup, device) = (Setup::new(), format!("--device {}", target.device()));
    setup.write_key("key", '5');
    let flags = format!("{device} --key-file key --hot-cache 0 -t 1");
    let values = [b"secret".repeat(100), b"secret".repeat(100_000)];
    let server = setup.start(&flags);
    (0..2).for_each(|n| server.client().set(&format!("secret-{n}"), &values[n]));
    server.client().settle();
    server.kill();
    let server = setup.start(&flags);
    assert!((0..2).all(|n| server.client().get(&format!("secret-{n}")).unwrap() == values[n]));
    server.stop();
    let stored = || std::fs::read(target.path()).unwrap();
    assert!(memchr::memmem::find(&stored(), b"secret").is_none());
    setup.run(&format!("erase {device} --force"));
    assert!(stored().iter().all(|&byte| byte == 0));
}

#[test]
fn an_upgrade_in_place_attaches_the_drive_again_while_requests_wait() {
    let Some(target) = NvmfTarget::start(64 << 20, 512) else { return };
    let setup = Setup::new();
    let mut server = setup.start(&format!("--device {} --hot-cache 0", target.device()));
    let (address, mut load) =
        (server.address(), Generator::new(Dataset::new(15_000, 16, 1000).unwrap(), 1));
    load.run(address, &Workload::fill(0..15_000)).unwrap();
    let churn = Workload::uniform(0..15_000, 0.5, Until::Sets(5000)).pipelined(8, 16);
    std::thread::scope(|scope| {
        let upgrader = scope.spawn(|| (0..3).for_each(|_| server.upgrade()));
        while !upgrader.is_finished() {
            load.run(address, &churn).unwrap().check_all_hit().unwrap();
        }
    });
    load.run(address, &Workload::read_back(0..15_000)).unwrap().check_all_hit().unwrap();
    server.check_peak_memory(64);
    assert_eq!(server.whole_log().matches("watching for").count(), 0);
}

#[test]
fn a_cache_on_several_targets_serves_on_without_one() {
    let Some(mut targets) =
        (0..3).map(|_| NvmfTarget::start(32 << 20, 512)).collect::<Option<Vec<_>>>()
    else {
        return;
    };
    let flags: String =
        targets.iter().map(|target| format!("--device {} ", target.device())).collect();
    let (setup, mut load) =
        (Setup::new(), Generator::new(Dataset::new(9000, 16, 1000).unwrap(), 1));
    let server = setup.start(&format!("{flags} -t 1"));
    load.run(server.address(), &Workload::fill(0..9000)).unwrap();
    server.stop();

    let misnamed = flags.replacen(":disk", ":typo", 1);
    assert!(setup.refusal(&format!("-p -1 {misnamed}")).contains("has this NQN"));
    targets[0].stop();
    let server = setup.start(&format!("{flags} -t 1"));
    let report = load.run(server.address(), &Workload::read_back(0..9000)).unwrap();
    report.check().unwrap();
    assert!((5500..6500).contains(&report.hits), "{} hits", report.hits);
    assert_eq!(server.client().stat("devices_missing"), 1);
}

#[test]
fn tenants_are_stored_through_spdk() {
    let Some(target) = NvmfTarget::start(64 << 20, 512) else { return };
    let (setup, flags) =
        (Setup::new(), format!("--device {} -t 1 --durability always", target.device()));
    let (server, admin) = setup.start_with_tenants(&flags);
    let login = admin.create("shop", "8M");
    login.connect(&server).set("k", b"v");
    server.kill();
    let (server, _) = setup.start_with_tenants(&flags);
    assert_eq!(login.connect(&server).get("k").unwrap(), b"v");
}
