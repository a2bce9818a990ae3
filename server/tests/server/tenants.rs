//! `--tenants`: quotas, credentials, limits, and what lasts.

mod across_nodes;
mod billing;
mod lifetimes;

use std::net::Shutdown;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::{CODE_MIB, Client, Login, Setup, TOKEN, noise, packet};

/// A memory limit that leaves the index little room.
const TIGHT_MIB: u64 = CODE_MIB + 30;

/// Stores keys in a pipeline. A key's value is its number, over and over.
fn fill(client: &mut Client, keys: std::ops::Range<usize>, value_bytes: usize) {
    for batch in keys.collect::<Vec<_>>().chunks(500) {
        let set = |&key: &usize| {
            format!("set k{key} 0 0 {value_bytes} noreply|{}|", value(key, value_bytes))
        };
        assert_eq!(client.converse(&batch.iter().map(set).collect::<String>()), "");
    }
}

fn value(key: usize, bytes: usize) -> String {
    format!("{key:08}").repeat(bytes / 8)
}

/// How many of the keys are there. Each must be right.
fn count(client: &mut Client, keys: std::ops::Range<usize>, value_bytes: usize) -> usize {
    let found = |&key: &usize| {
        client
            .get(&format!("k{key}"))
            .inspect(|found| assert!(*found == value(key, value_bytes).as_bytes()))
            .is_some()
    };
    keys.filter(found).count()
}

#[test]
fn a_tenant_that_writes_without_end_evicts_only_its_own_items() {
    let (setup, flags) = (Setup::new(), "--device store:64M");
    let (server, admin) = setup.start_with_tenants(flags);
    let (quiet, noisy) = (admin.create("quiet", "40M"), admin.create("noisy", "8M"));
    fill(&mut quiet.connect(&server), 0..9800, 4096);
    fill(&mut noisy.connect(&server), 0..150_000, 1024);
    let check = |server: &crate::support::Server| {
        let (mut quiet, mut noisy) = (quiet.connect(server), noisy.connect(server));
        assert_eq!((count(&mut quiet, 0..9800, 4096), quiet.stat("evictions")), (9800, 0));
        assert_eq!(count(&mut noisy, 146_000..150_000, 1024), 4000);
        assert_eq!(count(&mut noisy, 100_000..101_000, 1024), 0);
        assert!((7 << 20..=8 << 20).contains(&noisy.stat("bytes")));
        noisy.stat("curr_items")
    };
    let items = check(&server);
    assert_eq!(noisy.connect(&server).stat("evictions"), 150_000 - items);
    server.stop();
    setup.run("check --device store");

    let (server, admin) = setup.start_with_tenants(flags);
    assert_eq!(check(&server), items);
    let mut client = noisy.connect(&server);
    admin.call("PATCH /v1/tenants/noisy", json!({ "quota": "768K" }));
    assert!((1..=768 << 10).contains(&client.stat("bytes")));
    assert_eq!(count(&mut client, 149_900..150_000, 1024), 100);
    assert!(
        client.store("set big 0 0", &noise(1, 900_000)).starts_with("SERVER_ERROR out of memory")
    );
}

#[test]
fn tiny_items_cannot_take_the_index_from_a_neighbour() {
    let setup = Setup::new();
    let (server, admin) =
        setup.start_with_tenants(&format!("--device store:512M -m {TIGHT_MIB} -t 1"));
    let (quiet, noisy) = (admin.create("quiet", "100M"), admin.create("noisy", "280M"));
    let (_, page) = admin.request("GET /metrics", None, "");
    let capacity = page.lines().find_map(|line| line.strip_prefix("windrow_index_capacity_items "));
    let keys = capacity.unwrap().parse::<f64>().unwrap() as usize * 3 / 2;
    fill(&mut quiet.connect(&server), 0..5000, 8);
    fill(&mut noisy.connect(&server), 0..keys, 8);
    assert_eq!(count(&mut quiet.connect(&server), 0..5000, 8), 5000);
    // A change to the tenants commits everything before it.
    admin.call("PATCH /v1/tenants/quiet", json!({ "max_connections": 9 }));
    server.check_peak_memory(TIGHT_MIB);
    server.kill();
    let (server, _) = setup.start_with_tenants(&format!("--device store:512M -m {TIGHT_MIB} -t 1"));
    assert_eq!(count(&mut quiet.connect(&server), 0..5000, 8), 5000);
    assert_eq!(count(&mut noisy.connect(&server), keys - 1000..keys, 8), 1000);
}

#[test]
fn values_that_compress_to_nothing_cannot_take_the_index_either() {
    let setup = Setup::new();
    let (server, admin) =
        setup.start_with_tenants(&format!("--device store:512M -m {TIGHT_MIB} -t 1 --compress"));
    let mut client = admin.create("zeros", "8M").connect(&server);
    (0..20).for_each(|key| client.set(&format!("k{key}"), &[0; 1_000_000]));
    assert!((4..=8).contains(&client.stat("curr_items")));
}

#[test]
fn a_large_change_does_not_evict_the_item_that_it_depends_on() {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device store:64M");
    let (mut client, value) = (admin.create("shop", "1M").connect(&server), noise(1, 600_000));
    client.set("k", &noise(2, 600_000));
    assert_eq!(client.store("add k 0 0", &value), "NOT_STORED");
    assert_eq!(client.store("replace k 0 0", &value), "STORED");
    assert_eq!(client.store("append k 0 0", b"!"), "STORED");
    assert!(client.get("k") == Some([&value[..], b"!"].concat()));
}

#[test]
fn deletion_and_flushes_hold_through_a_kill() {
    let (setup, flags) = (Setup::new(), "--device a:32M --device b:32M --durability always");
    let (server, admin) = setup.start_with_tenants(flags);
    let logins = ["gone", "reborn", "flushed", "emptied", "delayed", "kept"]
        .map(|name| admin.create(name, "2M"));
    logins.iter().for_each(|login| fill(&mut login.connect(&server), 0..100, 64));
    let [gone, old, flushed, emptied, delayed, kept] = &logins;
    let mut open = old.connect(&server);
    admin.call("DELETE /v1/tenants/reborn", Value::Null);
    assert_eq!(open.rest(), b"");
    let reborn = admin.create("reborn", "2M");
    assert_eq!(count(&mut reborn.connect(&server), 0..100, 64), 0);
    admin.call("DELETE /v1/tenants/gone", Value::Null);
    admin.call("POST /v1/tenants/emptied/flush", Value::Null);
    assert_eq!(flushed.connect(&server).ask("flush_all"), "OK");
    fill(&mut flushed.connect(&server), 0..10, 64);
    assert_eq!(delayed.connect(&server).ask("flush_all 6"), "OK");
    let asked = Instant::now();
    fill(&mut delayed.connect(&server), 100..110, 64);
    server.kill();

    let (server, admin) = setup.start_with_tenants(flags);
    let heir = admin.create("heir", "2M");
    for login in [gone, old] {
        assert_eq!(login.attempt(&server).1, "CLIENT_ERROR authentication failure");
    }
    let held = |server: &crate::support::Server, login: &Login| {
        count(&mut login.connect(server), 0..120, 64)
    };
    assert_eq!(
        [&heir, &reborn, flushed, emptied, kept].map(|login| held(&server, login)),
        [0, 0, 10, 0, 100]
    );
    // A crash moves the store's clock on by a second.
    assert!(held(&server, delayed) == 110 || asked.elapsed() > Duration::from_secs(3));
    while held(&server, delayed) > 0 {
        std::thread::sleep(Duration::from_millis(200));
    }
    fill(&mut delayed.connect(&server), 110..120, 64);
    server.kill();
    let (server, _) = setup.start_with_tenants(flags);
    assert_eq!([delayed, kept].map(|login| held(&server, login)), [10, 100]);
}

#[test]
fn a_credential_has_its_rights_and_its_revocation_closes_only_its_connections() {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device store:64M");
    let first = admin.create("shop", "4M");
    let issue = |access| {
        Login::of(&admin.call("POST /v1/tenants/shop/credentials", json!({ "access": access })))
    };
    let (reader, writer) = (issue("read-only"), issue("no-flush"));
    let [mut full, mut reading, mut writing] =
        [&first, &reader, &writer].map(|login| login.connect(&server));
    assert_eq!(
        writing.converse("set k 0 0 1|1|md k I|flush_all|"),
        "STORED|HD|CLIENT_ERROR flush_all not allowed|"
    );
    assert_eq!(reading.converse("get k|mg k v R9|"), "VALUE k 0 1|1|END|VA 1 X|1|");
    for request in [
        "set k 0 0 1|x",
        "append k 0 0 1|x",
        "ms k 1|x",
        "incr k 1",
        "ma k",
        "delete k",
        "md k",
        "touch k 1",
        "gat 1 k",
        "mg k T1",
        "mg j N9",
    ] {
        assert_eq!(
            reading.converse(&format!("{request}|")),
            "CLIENT_ERROR permission denied|",
            "{request}"
        );
    }
    assert_eq!(reading.store("set k 0 0", &noise(1, 200_000)), "CLIENT_ERROR permission denied");
    assert_eq!(reading.ask("flush_all"), "CLIENT_ERROR flush_all not allowed");
    assert_eq!(full.converse("mg k v t|mg j|"), "VA 1 t-1 X W|1|EN|");

    admin.call("DELETE /v1/tenants/shop/credentials/1", Value::Null);
    assert_eq!(full.rest(), b"");
    assert_eq!(writing.get("k").unwrap(), b"1");
    server.kill();
    let (server, _) = setup.start_with_tenants("--device store:64M");
    assert_eq!(first.attempt(&server).1, "CLIENT_ERROR authentication failure");
    assert_eq!(reader.connect(&server).ask("delete k"), "CLIENT_ERROR permission denied");
}

/// Only the least time that a limit allows is checked, which a slow machine cannot fail.
#[test]
fn limits_hold_a_tenant_back_and_refuse_no_request() {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device store:64M");
    let login = admin.create("shop", "8M");
    let limit = |limits| admin.call("PATCH /v1/tenants/shop", limits);
    limit(json!({ "max_connections": 2, "max_ops_per_second": 2000 }));
    let (mut first, second) = (login.connect(&server), login.connect(&server));
    assert_eq!(login.attempt(&server).1, "SERVER_ERROR too many connections for this tenant");
    drop(second);
    while login.attempt(&server).1 != "STORED" {}

    let start = Instant::now();
    assert_eq!(first.converse(&format!("get{}|", " k".repeat(1000))), "END|");
    assert!(start.elapsed() > Duration::from_millis(450));
    limit(json!({ "max_ops_per_second": null, "max_bytes_per_second": "2M" }));
    let start = Instant::now();
    first.set("k", &noise(1, 500_000));
    (0..2).for_each(|_| assert!(first.get("k") == Some(noise(1, 500_000))));
    assert!(first.stat("throttled") > 0 && start.elapsed() > Duration::from_millis(650));
}

#[test]
fn a_long_wait_ends_when_the_limit_is_lifted_or_the_client_has_gone() {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device store:64M");
    let login = admin.create("shop", "8M");
    let limit = |limits| admin.call("PATCH /v1/tenants/shop", limits);
    let mut waiting = login.connect(&server);
    waiting.set("k", &noise(1, 60_000));
    limit(json!({ "max_bytes_per_second": 100 }));
    // This uses up ten minutes of the tenant's rate.
    assert!(waiting.get("k").is_some());
    waiting.send("version\r\n");

    let mut impatient = login.connect(&server);
    impatient.send("version\r\n");
    impatient.stream().shutdown(Shutdown::Write).unwrap();
    assert_eq!(impatient.rest(), b"");
    limit(json!({ "max_bytes_per_second": null }));
    assert!(waiting.line().starts_with("VERSION"));
}

#[test]
fn each_step_of_a_prepend_counts_as_an_operation() {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device store:64M");
    let mut client = admin.create("shop", "8M").connect(&server);
    client.set("k", &noise(1, 900_000));
    admin.call("PATCH /v1/tenants/shop", json!({ "max_ops_per_second": 50 }));
    let start = Instant::now();
    assert_eq!(client.store("prepend k 0 0", b"!"), "STORED");
    assert!(start.elapsed() > Duration::from_millis(200));
}

#[test]
fn a_reader_sees_that_an_item_is_stale_and_leaves_its_lease_to_a_writer() {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device store:64M");
    let mut writer = admin.create("shop", "8M").connect(&server);
    let issued = admin.call("POST /v1/tenants/shop/credentials", json!({ "access": "read-only" }));
    let mut reader = Login::of(&issued).connect(&server);
    assert_eq!(writer.converse("ms k 1|a|md k I|"), "HD|HD|");
    assert_eq!(reader.ask("mg k"), "HD X");
    assert_eq!(writer.ask("mg k"), "HD X W");
}

#[test]
fn the_only_connection_can_log_in_again() {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device store:64M");
    let Login(username, password) = admin.create("shop", "8M");
    admin.call("PATCH /v1/tenants/shop", json!({ "max_connections": 1 }));
    let (mut client, message) = (server.client(), format!("\0{username}\0{password}"));
    for _ in 0..2 {
        client.send(packet(0x21, 0, 0, [b"", b"PLAIN", message.as_bytes()]));
        assert_eq!(client.packet()[6..8], [0, 0]);
    }
}

#[test]
fn a_thousand_tenants_last_through_a_kill_and_a_change_of_drives() {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device old:128M --durability always");
    let logins: Vec<_> =
        (0..1024).map(|number| admin.create(&format!("tenant-{number}"), "64K")).collect();
    assert_eq!(
        admin.request("POST /v1/tenants", Some(TOKEN), r#"{"name": "more", "quota": "64K"}"#).0,
        409
    );
    logins.iter().for_each(|login| login.connect(&server).set("k", login.0.as_bytes()));
    assert_eq!(logins[0].connect(&server).ask("flush_all"), "OK");
    assert_eq!(
        admin.request("GET /metrics", Some(TOKEN), "").1.matches("windrow_tenant_items{").count(),
        1024
    );
    assert_eq!(
        admin.call("GET /v1/tenants", Value::Null)["tenants"].as_array().unwrap().len(),
        1024
    );
    server.check_peak_memory(64);
    server.kill();

    setup.run("resize --device new:128M --remove old");
    let (server, _) = setup.start_with_tenants("--device new");
    for (number, login) in logins.iter().enumerate() {
        assert_eq!(
            login.connect(&server).get("k"),
            (number > 0).then(|| login.0.clone().into_bytes())
        );
    }
}

#[test]
fn a_store_is_not_served_in_the_wrong_mode_or_without_its_list() {
    let setup = Setup::new();
    let server = setup.start("--device store:64M");
    server.client().set("k", b"v");
    server.stop();
    assert!(setup.refusal("-p -1 --device store --tenants").contains("--start-empty"));
    let (server, admin) = setup.start_with_tenants("--device store --start-empty");
    let login = admin.create("shop", "1M");
    server.stop();
    assert!(setup.refusal("-p -1 --device store").contains("serve it with --tenants"));

    let damage = |copies: usize| {
        let mut bytes = std::fs::read(setup.path("store")).unwrap();
        let places: Vec<_> = memchr::memmem::find_iter(&bytes, b"shop").take(copies).collect();
        places.into_iter().for_each(|place| bytes[place] ^= 1);
        std::fs::write(setup.path("store"), bytes).unwrap();
    };
    damage(1);
    let (server, _) = setup.start_with_tenants("--device store");
    login.connect(&server);
    server.stop();
    damage(2);
    assert!(setup.refusal("-p -1 --device store --tenants").contains("list of tenants"));
}
