//! Several drives, and `windrow resize`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use windrow_bench::{Dataset, Generator, Report, Until, Workload};
use windrow_testkit::LoopDevice;

use crate::support::{PATHS, Server, Setup, noise};

const KEYS: u32 = 12_000;
const ABC: &str = "--device a --device b --device c";

/// A stopped store on the devices, and the generator that knows its values.
fn filled(devices: &str) -> (Setup, Generator) {
    let (setup, mut load) =
        (Setup::new(), Generator::new(Dataset::new(KEYS, 16, 1000).unwrap(), 1));
    let server = setup.start(devices);
    load.run(server.address(), &Workload::fill(0..KEYS)).unwrap();
    server.stop();
    (setup, load)
}

fn three_drives() -> (Setup, Generator) {
    filled("--device a:32M --device b:32M --device c:64M")
}

/// Reads every key, and fails on a wrong or older value.
fn read_back(load: &mut Generator, server: &Server) -> Report {
    let report = load.run(server.address(), &Workload::read_back(0..KEYS)).unwrap();
    report.check().unwrap();
    report
}

fn overwrite_all(load: &mut Generator, server: &Server) {
    load.run(server.address(), &Workload::fill(0..KEYS)).unwrap();
}

fn assert_share(report: &Report, percent: u64) {
    let found = report.hits * 100 / u64::from(KEYS);
    assert!(found.abs_diff(percent) <= 3, "{found}% of the keys are there, not {percent}%");
}

#[test]
fn drives_may_be_named_in_any_order_on_any_back_end() {
    let (setup, mut load) = three_drives();
    for (devices, paths) in ["--device c --device a --device b", "--device b --device c --device a"]
        .into_iter()
        .zip(PATHS)
    {
        let server = setup.start(&format!("{devices} {paths}"));
        let churn = Workload::uniform(0..KEYS, 0.9, Until::Sets(75_000)).pipelined(4, 32);
        load.run(server.address(), &churn).unwrap().check_all_hit().unwrap();
        let mut client = server.client();
        assert_eq!((client.stat("devices"), client.stat("devices_missing")), (3, 0));
        client.make_durable();
        server.kill();
    }
    assert_share(&read_back(&mut load, &setup.start(ABC)), 100);
}

#[test]
fn a_cache_serves_on_without_a_drive_and_never_trusts_it_again() {
    let (setup, mut load) = three_drives();
    for (lost, kept_percent) in [("c", 50), ("a", 75), ("c", 50)] {
        fs::rename(setup.path(lost), setup.path("away")).unwrap();
        let mut server = setup.start(ABC);
        server.await_log("1 of the store's 3 drives are missing");
        assert_eq!(server.client().stat("devices_missing"), 1);
        assert_share(&read_back(&mut load, &server), kept_percent);
        overwrite_all(&mut load, &server);
        assert_share(&read_back(&mut load, &server), 100);
        server.stop();

        fs::rename(setup.path("away"), setup.path(lost)).unwrap();
        assert!(setup.refusal(&format!("-p -1 -M {ABC}")).contains("is stale"));
        let mut server = setup.start(ABC);
        server.await_log("comes back empty");
        assert_share(&read_back(&mut load, &server), kept_percent);
        overwrite_all(&mut load, &server);
        server.stop();
    }
}

#[test]
fn a_hosts_mistake_refuses_the_start_and_costs_no_key() {
    let (setup, mut load) = three_drives();
    let mut mistakes = vec![("/dev/null", "neither a regular file"), ("c/c", "Not a directory")];
    if !cfg!(feature = "spdk") {
        mistakes.push(("spdk:0000:5e:00.0", "needs SPDK"));
    }
    for (third, cause) in mistakes {
        let message = setup.refusal(&format!("-p -1 --device a --device b --device {third}"));
        assert!(message.contains(cause), "{message}");
    }
    assert_share(&read_back(&mut load, &setup.start(ABC)), 100);
}

#[test]
fn an_absent_device_is_a_missing_drive_and_is_never_made_as_a_file() {
    let (setup, _) = three_drives();
    // If the guard failed, this would be made in a folder that does not exist.
    let absent = "/dev/disk/by-id/windrow-test/absent";
    for command in ["-p -1", "format --force"] {
        let message = setup.refusal(&format!("{command} --device new:16M --device {absent}"));
        assert!(message.contains("there is no device"), "{message}");
    }
    assert!(!setup.path("new").exists());
    let server = setup.start(&format!("--device a --device b --device {absent}"));
    assert_eq!(server.client().stat("devices_missing"), 1);
}

#[test]
fn an_old_copy_of_a_drive_is_not_served() {
    let (setup, mut load) = three_drives();
    fs::copy(setup.path("c"), setup.path("old")).unwrap();
    assert!(setup.refusal(&format!("-p -1 {ABC} --device old")).contains("copies of one drive"));
    let server = setup.start(ABC);
    overwrite_all(&mut load, &server);
    server.stop();
    assert_share(&read_back(&mut load, &setup.start("--device a --device b --device old")), 50);
}

#[test]
fn too_few_drives_are_refused_unless_the_cache_is_emptied() {
    let (setup, mut load) = three_drives();
    assert!(
        setup
            .refusal("-p -1 -M --device a --device b")
            .contains("1 of the store's 3 drives are missing")
    );
    assert!(setup.refusal("-p -1 --device a").contains("--start-empty"));
    let server = setup.start(ABC);
    assert_share(&read_back(&mut load, &server), 100);
    server.stop();

    let server = setup.start("--device a --start-empty");
    assert_eq!(read_back(&mut load, &server).hits, 0);
    overwrite_all(&mut load, &server);
    server.stop();
    let server = setup.start("--device a");
    assert_share(&read_back(&mut load, &server), 100);
    server.stop();
    assert_eq!(read_back(&mut load, &setup.start(ABC)).hits, 0);
}

#[test]
fn devices_that_are_not_the_stores_are_refused() {
    let (setup, _) = filled("--device a:16M");
    setup.start("--device other:16M").client().set("k", b"value");
    fs::write(setup.path("noise"), noise(1, 16 << 20)).unwrap();
    for (second, advice) in
        [("noise", "not a windrow store"), ("other", "different stores"), ("a", "named twice")]
    {
        assert!(setup.refusal(&format!("-p -1 --device a --device {second}")).contains(advice));
    }
    assert!(fs::read(setup.path("noise")).unwrap() == noise(1, 16 << 20));
}

#[test]
fn resize_enlarges_adds_replaces_and_removes_and_keeps_every_value() {
    let (setup, mut load) = filled("--device a:32M");
    let server = setup.start("--device a");
    (0..4)
        .for_each(|number| server.client().set(&format!("large{number}"), &noise(number, 700_000)));
    let cas = server.client().gets("large0").unwrap().1;
    server.stop();
    for (resize, devices, mebibytes) in [
        ("--device a:48M", "--device a", 48),
        ("--device a --device b:32M --device c:16M", ABC, 96),
        (
            "--device a --device b --device d:64M --remove c",
            "--device d --device a --device b",
            144,
        ),
        ("--device e:32M --remove a --remove b --remove d", "--device e", 32),
    ] {
        setup.run(&format!("resize -m 128 {resize}"));
        let server = setup.start(&format!("-M {devices}"));
        let mut client = server.client();
        assert_eq!(client.stat("extstore_limit_maxbytes"), mebibytes << 20);
        assert_eq!(client.stat("curr_items"), u64::from(KEYS) + 4);
        assert!((0..4).all(|number| client.get(&format!("large{number}")) == Some(noise(number, 700_000))));
        assert_eq!(client.gets("large0").unwrap().1, cas);
        read_back(&mut load, &server).check_all_hit().unwrap();
        load.run(server.address(), &Workload::uniform(0..KEYS, 1.0, Until::Sets(5000))).unwrap();
        server.stop();
    }
    assert!(setup.refusal("-p -1 --device a").contains("not a drive of this store"));
}

#[test]
fn a_resize_that_would_lose_data_is_refused_and_loses_none() {
    let (setup, mut load) = three_drives();
    let server = setup.start(ABC);
    (0..20)
        .for_each(|number| server.client().set(&format!("large{number}"), &noise(number, 700_000)));
    server.stop();
    for (resize, advice) in [
        ("--device a --device b --device c:32M", "cannot shrink"),
        ("--device a --device b", "--forget-missing"),
        ("--device a --forget-missing", "not a majority"),
        ("--device small:16M --remove a --remove b --remove c", "make it larger"),
        ("--device nothing:16M", "none of these devices holds a store"),
    ] {
        let message = setup.refusal(&format!("resize -m 128 {resize}"));
        assert!(message.contains(advice), "{resize}: {message}");
    }
    read_back(&mut load, &setup.start(&format!("-M {ABC}"))).check_all_hit().unwrap();
}

#[test]
fn resize_replaces_a_dead_drive() {
    let (setup, mut load) = three_drives();
    fs::remove_file(setup.path("c")).unwrap();
    setup.run("resize -m 128 --device a --device b --device c:32M --forget-missing");
    let server = setup.start(&format!("-M {ABC}"));
    assert_eq!(server.client().stat("devices_missing"), 0);
    assert_share(&read_back(&mut load, &server), 50);
}

#[test]
fn reclaimed_space_is_discarded() {
    let Some(disk) = LoopDevice::attach(64 << 20, 512) else { return };
    let allocated_bytes = || fs::metadata(disk.backing()).unwrap().blocks() * 512;
    let (setup, mut load) =
        (Setup::new(), Generator::new(Dataset::new(50_000, 16, 1000).unwrap(), 1));
    let server = setup.start(&format!("--device {}", disk.path().display()));
    load.run(server.address(), &Workload::fill(0..50_000)).unwrap();
    let mut client = server.client();
    client.make_durable();
    assert!(allocated_bytes() > 48 << 20);
    assert_eq!(client.ask("flush_all"), "OK");
    let discarded = |_| {
        std::thread::sleep(std::time::Duration::from_millis(10));
        client.stat("discarded_bytes") > 48 << 20
    };
    assert!((0..3000).any(discarded));
    assert!(allocated_bytes() < 8 << 20);
}

#[test]
fn a_resize_does_not_hide_an_outage() {
    let (setup, mut load) = filled("--device a:32M");
    std::thread::sleep(std::time::Duration::from_millis(2100));
    setup.run("resize --device a --device b:32M");
    let server = setup.start("--device a --device b --discard-after 2s");
    assert_eq!(read_back(&mut load, &server).hits, 0);
}
