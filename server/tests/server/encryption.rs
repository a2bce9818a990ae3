//! Encryption at rest: what the devices hold, the keys, and converting a store.

use std::collections::HashSet;
use std::fs;

use serde_json::Value;

use crate::support::{Client, PATHS, Setup, TOKEN, noise};

const DRIVES: [&str; 2] = ["a", "b"];

fn with_keys() -> Setup {
    let setup = Setup::new();
    [("key", 'a'), ("new", 'b')].into_iter().for_each(|(name, digit)| setup.write_key(name, digit));
    setup
}

/// Values that are empty, small, incompressible, and in chunks.
fn items() -> Vec<(String, Vec<u8>)> {
    let text = |times| b"secret-value".repeat(times);
    let values = [text(0), text(1), text(100), [text(1), noise(1, 60_000)].concat(), text(30_000)];
    values.into_iter().enumerate().map(|(n, value)| (format!("secret-key-{n}"), value)).collect()
}

fn store_items(client: &mut Client) {
    client.set("secret-key-deleted", b"secret-value");
    items().iter().for_each(|(key, value)| client.set(key, value));
    assert_eq!(client.ask("delete secret-key-deleted"), "DELETED");
}

fn check_items(client: &mut Client) {
    let listing = client.converse("lru_crawler mgdump all|");
    for (key, value) in items() {
        assert!(client.get(&key) == Some(value), "{key}");
        assert!(listing.contains(&format!("mg {key}|")), "{listing}");
    }
    assert_eq!((client.get("secret-key-deleted"), client.stat("curr_items")), (None, 5));
}

fn is_in_the_clear(setup: &Setup, drives: &[&str]) -> bool {
    drives.iter().any(|drive| setup.holds(drive, "secret-"))
}

#[test]
fn nothing_is_in_the_clear_through_crashes_reclaim_and_resizes() {
    for (path, more) in PATHS.into_iter().zip(["", "--compress"]) {
        let setup = with_keys();
        let flags = format!("--key-file key -M {path} {more}");
        let server = setup.start(&format!("--device a:16M {flags}"));
        let mut client = server.client();
        store_items(&mut client);
        assert!(client.converse("stats settings|").contains("encryption_enabled yes"));
        assert_eq!(
            client.converse("touch secret-key-1 1000|append secret-key-4 0 0 0||"),
            "TOUCHED|STORED|"
        );
        (0..40).for_each(|seed| client.set("secret-key-filler", &noise(seed, 500_000)));
        client.ask("delete secret-key-filler");
        server.kill();
        assert!(!is_in_the_clear(&setup, &["a"]));

        let mut server = setup.start(&format!("--device a --device b:16M {flags}"));
        check_items(&mut server.client());
        server.upgrade();
        check_items(&mut server.client());
        server.stop();
        assert!(!is_in_the_clear(&setup, &DRIVES));
        setup.run("resize --device b --remove a --key-file key");
        setup.run("check --device b --key-file key");
        assert!(setup.run("inspect --device b --key-file key").contains("encryption: full"));
        check_items(&mut setup.start(&format!("--device b {flags}")).client());
    }
}

#[test]
fn a_wrong_or_missing_key_is_refused_and_changes_nothing() {
    let setup = with_keys();
    setup.run("format --device a:16M --key-file key");
    assert!(setup.refusal("-p -1 --device a").contains("no key was given"));
    let server = setup.start("--device a --key-file key");
    store_items(&mut server.client());
    server.stop();

    let before = fs::read(setup.path("a")).unwrap();
    for command in ["-p -1", "-p -1 --auto-format --start-empty", "check", "resize --device b:16M"]
    {
        for (key, cause) in [("", "no key was given"), ("--key-file new", "does not open it")] {
            let log = setup.refusal(&format!("{command} --device a {key}"));
            assert!(log.contains(cause), "{log}");
        }
    }
    assert!(setup.refusal("-p -1 -o ext_path=a:16M").contains("no key was given"));
    assert!(fs::read(setup.path("a")).unwrap() == before && !setup.path("b").exists());
    check_items(&mut setup.start("--device a --key-file key").client());
}

#[test]
fn a_key_file_reads_the_same_however_it_was_saved() {
    let (setup, key) = (with_keys(), "a".repeat(64));
    setup.run("format --device a:16M --key-file key");
    let utf_16 = format!("\u{feff}{key}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let forms =
        [key.to_uppercase(), format!("\u{feff} {key}\u{a0}\r\n\r\n")].map(String::into_bytes);
    for form in forms.into_iter().chain([utf_16]) {
        fs::write(setup.path("saved"), form).unwrap();
        setup.run("inspect --device a --key-file saved");
    }
    for text in ["", &key[1..], &format!("{key}\n{key}"), &format!("{}g", &key[1..])] {
        fs::write(setup.path("saved"), text).unwrap();
        let log = setup.refusal("-p -1 --device other:16M --key-file saved");
        assert!(log.contains("saved must hold 64 hex digits") && !log.contains("aaaa"), "{log}");
    }
    assert!(setup.refusal("-p -1 --device other:16M --key-file absent").contains("absent"));
    assert!(!setup.path("other").exists());
}

#[test]
fn no_ciphertext_repeats_even_from_a_restored_copy_of_the_drive() {
    let setup = with_keys();
    setup.start("--device a:16M --key-file key").stop();
    let (copy, mut seen) = (fs::read(setup.path("a")).unwrap(), HashSet::new());
    for _ in 0..2 {
        fs::write(setup.path("a"), &copy).unwrap();
        let server = setup.start("--device a --key-file key -t 1");
        (0..2).for_each(|_| server.client().set("key", &[0; 50_000]));
        server.stop();
        let bytes = fs::read(setup.path("a")).unwrap();
        let is_noise = |piece: &&[u8]| piece.iter().filter(|&&byte| byte == 0).count() < 16;
        let pieces: Vec<_> = bytes.chunks(512).filter(is_noise).map(<[u8]>::to_vec).collect();
        assert!(pieces.len() > 180 && pieces.into_iter().all(|piece| seen.insert(piece)));
    }
}

#[test]
fn the_master_key_is_replaced_while_serving_and_no_record_is_written_again() {
    let setup = with_keys();
    let configure = |keys: &str| fs::write(setup.path("conf"), keys).unwrap();
    configure("--key-file key");
    let (mut server, admin) =
        setup.start_with_tenants("--device a:16M --device b:16M --config conf");
    let login = admin.create("secret-shop", "4M");
    let mut client = login.connect(&server);
    store_items(&mut client);
    server.upgrade();
    // The first segment has the superblock and the tenants, and the journal starts at 8 MiB.
    let records =
        || DRIVES.map(|drive| fs::read(setup.path(drive)).unwrap()[1 << 18..8 << 20].to_vec());
    let before = records();
    for keys in ["", "--key-file new"] {
        configure(keys);
        assert!(server.try_upgrade().contains("not upgraded"));
    }
    configure("--key-file new\n--old-key-file key");
    server.upgrade();
    server.await_log("the old one is no longer needed");
    // Only the dashboard's history has been added.
    let changed =
        records().concat().into_iter().zip(before.concat()).filter(|(new, old)| new != old);
    assert!(changed.count() < 20_000);
    check_items(&mut client);
    server.kill();

    assert!(setup.refusal("check --device a --device b --key-file key").contains("does not open"));
    let (server, _) = setup.start_with_tenants("--device a --device b --key-file new");
    check_items(&mut login.connect(&server));
    assert!(!is_in_the_clear(&setup, &DRIVES));
}

#[test]
fn a_deleted_tenants_records_are_no_damage_to_the_next_tenant() {
    let setup = with_keys();
    let flags = "--device a:16M --key-file key --hot-cache 0 --durability always";
    let (server, admin) = setup.start_with_tenants(flags);
    store_items(&mut admin.create("old", "4M").connect(&server));
    admin.call("DELETE /v1/tenants/old", Value::Null);
    let login = admin.create("next", "4M");
    let mut client = login.connect(&server);
    assert!(items().iter().all(|(key, _)| client.get(key).is_none()));
    store_items(&mut client);
    check_items(&mut client);
    let (_, metrics) = admin.request("GET /metrics", Some(TOKEN), "");
    assert!(metrics.contains("checksum_errors_total 0\n"));
    server.kill();
    setup.run("check --device a --key-file key");
    let (server, _) = setup.start_with_tenants(flags);
    check_items(&mut login.connect(&server));
}

#[test]
fn a_store_is_converted_in_place_with_its_tenants() {
    let (setup, drives) = (with_keys(), "--device a:16M --device b:16M");
    let (server, admin) = setup.start_with_tenants(drives);
    let [login, gone] = ["secret-shop", "secret-gone"].map(|name| admin.create(name, "4M"));
    [&login, &gone].into_iter().for_each(|one| store_items(&mut one.connect(&server)));
    admin.call("DELETE /v1/tenants/secret-gone", Value::Null);
    server.kill();
    let hash_secret = fs::read(setup.path("a")).unwrap()[24..40].to_vec();
    assert!(is_in_the_clear(&setup, &DRIVES) && setup.holds("b", &hash_secret));
    assert!(setup.refusal(&format!("-p -1 {drives} --key-file key")).contains("windrow encrypt"));
    assert!(setup.refusal("encrypt --device a --key-file key").contains("all of the store's"));

    (0..2).for_each(|_| drop(setup.run(&format!("encrypt {drives} --key-file key"))));
    assert!(!is_in_the_clear(&setup, &DRIVES));
    assert!(DRIVES.iter().all(|drive| !setup.holds(drive, &hash_secret)));
    setup.run(&format!("check {drives} --key-file key"));
    let (server, _) = setup.start_with_tenants(&format!("{drives} --key-file key"));
    check_items(&mut login.connect(&server));
}

#[test]
fn a_full_cache_is_converted_only_if_it_may_lose_items() {
    let setup = with_keys();
    let server = setup.start("--device a:16M");
    let mut client = server.client();
    let set = |number| format!("set secret-{number} 0 0 100 noreply|{number:0100}|");
    client.converse(&(0..110_000).map(set).collect::<String>());
    let before = client.stat("curr_items");
    server.stop();
    assert!(setup.refusal("encrypt --device a --key-file key").contains("--evict"));
    assert!(setup.run("inspect --device a").contains("encryption: none"));

    setup.run("encrypt --device a --key-file key --evict");
    assert!(!is_in_the_clear(&setup, &["a"]));
    let server = setup.start("--device a --key-file key");
    let mut client = server.client();
    assert!((before * 6 / 10..before).contains(&client.stat("curr_items")));
    let values = (100_000..101_000).filter_map(|n| Some((n, client.get(&format!("secret-{n}"))?)));
    let is_right = |(number, value): (u32, Vec<u8>)| value == format!("{number:0100}").as_bytes();
    assert_eq!(values.map(is_right).reduce(|all, one| all && one), Some(true));
}

#[test]
fn a_list_of_no_tenants_is_converted_and_gets_the_new_key() {
    let setup = with_keys();
    let (server, admin) = setup.start_with_tenants("--device a:16M");
    admin.create("shop", "1M");
    admin.call("DELETE /v1/tenants/shop", Value::Null);
    server.stop();
    setup.run("encrypt --device a --key-file key");
    let both = "--device a --key-file new --old-key-file key";
    assert!(setup.refusal(&format!("encrypt {both}")).contains("keeps its old key"));
    let mut server = setup.start(both);
    server.await_log("the old one is no longer needed");
    server.kill();
    setup.start_with_tenants("--device a --key-file new").1.create("shop", "1M");
}

#[test]
fn a_shorter_list_of_tenants_leaves_nothing_of_the_longer_one() {
    let setup = with_keys();
    // The superblock and the two copies of the list are in the first segment.
    let used_bytes =
        || fs::read(setup.path("a")).unwrap()[..1 << 19].iter().filter(|&&byte| byte != 0).count();
    let (_server, admin) = setup.start_with_tenants("--device a:128M --key-file key");
    let before = used_bytes();
    (0..70).for_each(|number| drop(admin.create(&number.to_string(), "1M")));
    assert!(used_bytes() > before + 13_000);
    for number in 0..70 {
        admin.call(&format!("DELETE /v1/tenants/{number}"), Value::Null);
    }
    assert!(used_bytes() < before + 1000);
}

#[test]
fn a_drive_that_has_missed_a_new_key_does_not_bring_the_old_one_back() {
    let setup = with_keys();
    let all = "--device a:16M --device b:16M --device c:16M";
    for flags in [
        &format!("{all} --key-file key"),
        "--device a --device b --key-file new --old-key-file key",
    ] {
        let mut server = setup.start(flags);
        server.await_log("ready after");
        server.stop();
    }
    assert!(setup.refusal(&format!("-p -1 {all} --key-file key")).contains("does not open"));
    assert_eq!(setup.start(&format!("{all} --key-file new")).client().stat("devices"), 3);
}

#[test]
fn a_conversion_stops_at_a_damaged_item() {
    let setup = with_keys();
    let server = setup.start("--device a:16M -M");
    ["sound", "broken"]
        .into_iter()
        .for_each(|key| server.client().set(key, key.repeat(50).as_bytes()));
    server.stop();
    let mut bytes = fs::read(setup.path("a")).unwrap();
    let places = Vec::from_iter(memchr::memmem::find_iter(&bytes, &b"broken".repeat(40)));
    places.into_iter().for_each(|at| bytes[at + 100] ^= 1);
    fs::write(setup.path("a"), bytes).unwrap();
    assert!(setup.refusal("encrypt --device a --key-file key").contains("--accept-damage"));
    assert!(setup.holds("a", b"broken".repeat(10)));
    setup.run("encrypt --device a --key-file key --accept-damage");
    let server = setup.start("--device a -M --key-file key");
    assert_eq!(["sound", "broken"].map(|key| server.client().get(key).is_some()), [true, false]);
}
