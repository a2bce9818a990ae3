//! Starts whose devices or sizes differ from the store's.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::Value;
use windrow_bench::{Dataset, Generator, Until, Workload};
use windrow_testkit::LoopDevice;

use crate::support::{CODE_MIB, Server, Setup, Tmpfs, in_private_mounts, noise};

const NEW_FILE: &str = "a.windrow-resize";

/// A stopped store with values of 1,000 bytes, written in the order of their keys.
struct Filled {
    setup: Setup,
    load: Generator,
    keys: u32,
}

impl Filled {
    fn new(setup: Setup, flags: &str, keys: u32) -> Self {
        let mut load = Generator::new(Dataset::new(keys, 16, 1000).unwrap(), 1);
        let server = setup.start(flags);
        load.run(server.address(), &Workload::fill(0..keys)).unwrap();
        server.stop();
        Self { setup, load, keys }
    }

    /// Starts a server, and checks that its drives add up to `mebibytes`.
    fn start(&self, flags: &str, mebibytes: u64) -> Server {
        let server = self.setup.start(flags);
        assert_eq!(server.client().stat("extstore_limit_maxbytes"), mebibytes << 20, "{flags}");
        server
    }

    /// How many of the keys are there. It fails on a wrong or older value.
    fn hits(&mut self, server: &Server, keys: Range<u32>) -> u32 {
        let report = self.load.run(server.address(), &Workload::read_back(keys)).unwrap();
        report.check().unwrap();
        report.hits as u32
    }

    fn assert_whole(&mut self, server: &Server) {
        assert_eq!(self.hits(server, 0..self.keys), self.keys);
    }

    fn overwrite_some(&mut self, server: &Server) {
        let writes = Workload::uniform(0..self.keys, 1.0, Until::Sets(2000));
        self.load.run(server.address(), &writes).unwrap();
    }
}

#[test]
fn a_store_grows_and_takes_drives_with_every_value() {
    for (mode, device) in [("-M", "--device "), ("--durability shutdown", "-o ext_path=")] {
        let mut store = Filled::new(Setup::new(), &format!("{mode} {device}a:32M"), 8000);
        let server = store.setup.start("--device a");
        server.client().set("large", &noise(1, 700_000));
        let large = server.client().gets("large");
        server.stop();
        for (drives, mebibytes) in [
            ("a:48M", 48),
            ("a b:32M", 80),
            ("c:16M b:64M a:48M", 128),
            ("a:512M b:64M c:16M", 592),
        ] {
            let devices: String = drives.split(' ').map(|one| format!(" {device}{one}")).collect();
            let server = store.start(&format!("{mode}{devices}"), mebibytes);
            store.assert_whole(&server);
            assert!(server.client().gets("large") == large);
            store.overwrite_some(&server);
            server.stop();
            assert!(
                !store.setup.start(&format!("{mode}{devices}")).whole_log().contains("resizing")
            );
        }
        let report = store.setup.run("inspect --json --device a --device b --device c");
        let first = &serde_json::from_str::<Value>(&report).unwrap()["drives"][0];
        assert!(first["key_share"].as_f64().unwrap() > 0.85, "{first}");
        // Only a cache's file is given a new layout.
        assert_eq!(first["segment_bytes"], if mode == "-M" { 256 << 10 } else { 1 << 20 });
    }
}

#[test]
fn a_cache_shrinks_and_keeps_its_newest_items() {
    let mut store = Filled::new(Setup::new(), "--device a:160M", 40_000);
    fs::set_permissions(store.setup.path("a"), fs::Permissions::from_mode(0o640)).unwrap();
    symlink("a", store.setup.path("link")).unwrap();
    let server = store.start("--device link:128M", 128);
    store.assert_whole(&server);
    store.load.run(server.address(), &Workload::fill(0..40_000)).unwrap();
    server.client().set("large", &noise(1, 700_000));
    server.stop();

    let server = store.start("--device link:32M", 32);
    assert!(server.client().get("large").unwrap() == noise(1, 700_000));
    assert_eq!(store.hits(&server, 0..12_000), 0);
    store.hits(&server, 12_000..22_000);
    assert_eq!(store.hits(&server, 22_000..40_000), 18_000);
    store.overwrite_some(&server);
    server.stop();
    let file = fs::metadata(store.setup.path("a")).unwrap();
    assert_eq!((file.len(), file.permissions().mode() & 0o777), (32 << 20, 0o640));
    assert!(store.setup.path("link").is_symlink() && !store.setup.path(NEW_FILE).exists());
    store.setup.run("check --device a");
}

#[test]
fn full_drives_shrink_together_while_another_joins() {
    let mut store = Filled::new(Setup::new(), "--device a:32M --device b:32M", 60_000);
    let server = store.start("--device a:16M --device b:20M --device c:16M", 52);
    assert!(store.hits(&server, 0..60_000) > 25_000);
}

/// Flags for one core, and this much memory besides the code's.
fn tight(mode: &str, mib: u64, devices: &str) -> String {
    format!("{mode} -t 1 -m {} {devices}", CODE_MIB + mib)
}

/// A stopped store whose index is nine tenths full, and the number of its keys.
fn with_full_index(mode: &str, mib: u64) -> (Setup, Generator, u32) {
    let setup = Setup::new();
    let server = setup.start(&tight(mode, mib, "--device a:128M"));
    let keys = server.client().stat("index_capacity") as u32 / 10 * 9;
    let mut load = Generator::new(Dataset::new(keys, 16, 16).unwrap(), 1);
    load.run(server.address(), &Workload::fill(0..keys)).unwrap();
    server.stop();
    (setup, load, keys)
}

#[test]
fn a_full_index_loses_no_key_when_most_of_them_move() {
    for mode in ["", "-M"] {
        let (setup, mut load, keys) = with_full_index(mode, 12);
        // The 6 MiB more are for the second drive's buffers.
        let server = setup.start(&tight(mode, 18, "--device a --device b:256M"));
        let report = load.run(server.address(), &Workload::read_back(0..keys)).unwrap();
        report.check().unwrap();
        assert_eq!(report.hits, u64::from(keys), "{mode}");
        server.check_peak_memory(CODE_MIB + 18);
    }
}

#[test]
fn a_drive_that_would_leave_no_room_for_the_keys_is_refused_before_they_move() {
    let (setup, _, keys) = with_full_index("-M", 14);
    // The resize has one core, so it has room for them all.
    let flags = format!("-M -t 2 -m {} --device a --device b:128M", CODE_MIB + 19);
    let log = setup.refusal(&flags);
    assert!(log.contains("too little memory for the keys"), "{log}");
    let server = setup.start(&tight("-M", 14, "--device a"));
    assert_eq!(server.client().stat("curr_items"), u64::from(keys));
}

#[test]
fn tenants_keep_their_logins_and_what_fits_through_a_shrink() {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device a:128M");
    let login = admin.create("shop", "64M");
    let mut client = login.connect(&server);
    (0..500).for_each(|number| client.set(&format!("k{number}"), &noise(number, 100_000)));
    server.stop();
    let (server, _) = setup.start_with_tenants("--device a:32M");
    let mut client = login.connect(&server);
    let kept: Vec<_> =
        (0..500).filter_map(|number| Some((number, client.get(&format!("k{number}"))?))).collect();
    assert!(
        kept.len() > 150 && kept.iter().all(|(number, value)| *value == noise(*number, 100_000))
    );
    assert_eq!(fs::metadata(setup.path("a")).unwrap().len(), 32 << 20);
}

#[test]
fn a_value_that_is_larger_than_the_new_size_is_dropped() {
    let setup = Setup::new();
    let server = setup.start("-I 24m --device a:128M");
    server.client().set("large", &noise(1, 20 << 20));
    server.client().set("k", b"value");
    server.stop();
    let server = setup.start("--device a:16M");
    assert_eq!(["large", "k"].map(|key| server.client().get(key)), [None, Some(b"value".to_vec())]);
}

#[test]
fn a_resize_that_is_killed_loses_nothing_whichever_size_is_asked_for_next() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut store = Filled::new(Setup::new(), "--device a:64M", 8000);
    let mut mebibytes = 64;
    for _ in 0..8 {
        let flags = format!("-p -1 --device a:{}M", mebibytes - 4);
        let mut server = Server::launch(store.setup.command(&flags));
        server.await_log("resizing the store");
        std::thread::sleep(std::time::Duration::from_millis(random.u64(..200) >> random.u32(..4)));
        server.kill();
        mebibytes -= if random.bool() { 4 } else { 0 };
        let server = store.start(&format!("--device a:{mebibytes}M"), mebibytes);
        store.assert_whole(&server);
        store.overwrite_some(&server);
        server.stop();
        assert!(!store.setup.path(NEW_FILE).exists());
    }
}

#[test]
fn a_new_file_takes_the_old_ones_name_only_if_the_keys_have_moved_to_it() {
    let mut store = Filled::new(Setup::new(), "--device a:32M", 4000);
    fs::write(store.setup.path(NEW_FILE), noise(1, 1 << 20)).unwrap();
    store.start("--device a", 32).stop();
    assert!(!store.setup.path(NEW_FILE).exists());

    store.setup.run(&format!("resize -m 64 --device {NEW_FILE}:16M --remove a"));
    let server = store.start("--device a:16M", 16);
    store.assert_whole(&server);
    assert!(!store.setup.path(NEW_FILE).exists());
}

#[test]
fn a_cache_on_extstores_files_gives_up_those_that_are_no_longer_named() {
    let flags = |names: &str| -> String {
        names.chars().map(|name| format!(" -o ext_path={name}:16M")).collect()
    };
    let mut store = Filled::new(Setup::new(), &flags("abc"), 6000);
    assert!(store.setup.refusal(&format!("-p -1 -M{}", flags("ab"))).contains("missing"));
    let mut last_cas = 0;
    for (names, kept) in [
        ("abd", 3700..4300),
        ("ab", 3700..4300),
        ("abc", 6000..6001),
        ("b", 0..1),
        ("ab", 0..1),
        ("ab", 6000..6001),
    ] {
        let server = store.start(&flags(names), 16 * names.len() as u64);
        let hits = store.hits(&server, 0..6000);
        assert!(kept.contains(&hits), "{names}: {hits}");
        store.load.run(server.address(), &Workload::fill(0..6000)).unwrap();
        let mut client = server.client();
        client.set("k", b"value");
        let cas = client.gets("k").unwrap().1;
        assert!(std::mem::replace(&mut last_cas, cas) < cas);
        assert_eq!(client.stat("devices_missing"), 0);
        server.stop();
    }
}

#[test]
fn a_shrink_needs_little_free_space_and_without_any_the_size_stays() {
    in_private_mounts(|| {
        let setup = Setup::new();
        let _mounted = Tmpfs::mount(setup.path("small"), "size=148m");
        let mut store = Filled::new(setup, "--device small/a:128M", 20_000);
        fs::write(store.setup.path("small/other"), vec![1; 10 << 20]).unwrap();
        let mut server = store.start("--device small/a:64M", 128);
        server.await_log("too little room");
        store.assert_whole(&server);
        server.stop();

        fs::remove_file(store.setup.path("small/other")).unwrap();
        let server = store.start("--device small/a:64M", 64);
        store.hits(&server, 0..14_000);
        assert_eq!(store.hits(&server, 14_000..20_000), 6000);
    });
}

#[test]
fn a_block_device_grows_when_told_to_and_does_not_shrink() {
    let Some(disk) = LoopDevice::attach(64 << 20, 512) else { return };
    let device = format!("--device {}", disk.path().display());
    let mut store = Filled::new(Setup::new(), &format!("{device}:32M"), 4000);
    for (rest, mebibytes) in [(":48M", 48), (":32M", 48), (" --device b:16M", 64)] {
        let server = store.start(&format!("{device}{rest}"), mebibytes);
        store.assert_whole(&server);
        server.stop();
    }
}
