//! The server on SPDK, over NVMe/TCP and over PCIe.

use windrow_bench::{Dataset, Generator, Until, Workload};
use windrow_testkit::{Drive, Guest, NvmfTarget, skip_spdk, tool};

use crate::support::{Setup, WINDROW, check_memaslap_report, memaslap_verifies, noise};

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
fn nothing_is_acknowledged_once_the_target_has_gone() {
    let Some(mut target) = NvmfTarget::start(64 << 20, 512) else { return };
    let setup = Setup::new();
    let mut server = setup.start(&format!("--device {} -t 1", target.device()));
    let mut client = server.client();
    client.set("k", b"value");
    target.stop();
    server.await_log("its keys will miss");
    assert_eq!(client.converse("get k|set k 0 0 1|a|"), "END|SERVER_ERROR storage device failed|");
}

#[test]
fn what_spdk_wrote_over_pcie_opens_whole_through_io_uring() {
    let Some(guest) = Guest::new() else { return };
    let Some(memaslap) = tool("memcaslap") else { return skip_spdk("memcaslap is not installed") };
    let setup = Setup::new();
    let files = ["first", "second"].map(|name| setup.path(name));
    files.iter().for_each(|file| std::fs::File::create(file).unwrap().set_len(32 << 20).unwrap());
    let script = format!(
        "set -e
        windrow --device {} --device {} -t 1 2>log &
        until grep -q 'ready after' log; do kill -0 $! || {{ cat log; exit 1; }}; sleep 0.2; done
        memcaslap -s 127.0.0.1:11211 -T 1 -c 128 -v 1.0 -x 10000
        printf 'set from 0 0 5\\r\\nguest\\r\\nstats\\r\\nquit\\r\\n' | nc 127.0.0.1 11211
        kill $!
        wait $!",
        Guest::device(0),
        Guest::device(1)
    );
    let run = guest.program(WINDROW).program(memaslap).run(
        &[Drive::new(&files[0]), Drive { sector_bytes: 4096, ..Drive::new(&files[1]) }],
        &script,
    );
    assert_eq!(run.status, 0, "{}", run.output);
    check_memaslap_report(&run.output);
    assert!(run.output.contains("STAT io_backend spdk"), "{}", run.output);

    let server = setup.start("--device second --device first --backend uring");
    let mut client = server.client();
    assert_eq!(client.get("from").unwrap(), b"guest");
    let items = format!("STAT curr_items {}", client.stat("curr_items"));
    assert!(run.output.lines().any(|line| line.trim() == items), "{}", run.output);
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
