//! What commands do, in the text protocol. `|` stands for a line end.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::support::{Server, installed, noise};

#[test]
fn memccapable_passes() {
    let Some(mut memccapable) = installed("memccapable") else { return };
    let server = Server::fresh("");
    let port = server.address().port().to_string();
    let output = memccapable.args(["-t", "30", "-h", "127.0.0.1", "-p", &port]).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.matches("[pass]").count() == 54, "{report}");
}

#[test]
fn every_command_works_on_items_that_are_only_on_the_device() {
    let server = Server::fresh("--hot-cache 0");
    let mut client = server.client();
    let keys = ["add", "replace", "append", "prepend", "cas", "incr", "touch", "gat", "delete"];
    keys.iter().for_each(|key| client.set(key, b"10"));
    let (_, cas) = client.gets("cas").unwrap();
    client.settle();
    let reads = client.stat("device_reads");
    let replies = client.converse(&format!(
        "add add 0 0 1|x|replace replace 0 0 1|x|append append 0 0 1|x|prepend prepend 0 0 1|x|\
         cas cas 0 0 1 {cas}|x|incr incr 1|touch touch 99|gat 99 gat|delete delete|"
    ));
    assert_eq!(
        replies,
        "NOT_STORED|STORED|STORED|STORED|STORED|11|TOUCHED|VALUE gat 0 2|10|END|DELETED|"
    );
    assert_eq!(client.stat("device_reads") - reads, keys.len() as u64);
    let values = keys.map(|key| String::from_utf8(client.get(key).unwrap_or_default()).unwrap());
    assert_eq!(values, ["10", "x", "10x", "x10", "x", "11", "10", "10", ""]);
}

#[test]
fn a_hit_costs_one_read_and_a_miss_none() {
    let server = Server::fresh("--hot-cache 0");
    let mut client = server.client();
    let sizes = [0, 1, 500, 4096, 20_000, 65_536];
    sizes.iter().for_each(|&size| client.set(&format!("k{size}"), &noise(1, size)));
    client.settle();
    let reads = client.stat("device_reads");
    for size in sizes {
        assert_eq!(client.get(&format!("k{size}")), Some(noise(1, size)));
        assert_eq!(client.get(&format!("absent{size}")), None);
    }
    assert_eq!(client.stat("device_reads") - reads, sizes.len() as u64);
}

#[test]
fn a_cas_changes_with_the_value_and_not_with_the_expiry() {
    let server = Server::fresh("");
    let mut client = server.client();
    client.set("k", b"1");
    let (_, first) = client.gets("k").unwrap();
    assert_eq!(
        client.converse("touch k 50|gats 60 k|"),
        format!("TOUCHED|VALUE k 0 1 {first}|1|END|")
    );
    assert_eq!(client.converse(&format!("incr k 1|cas k 0 0 1 {first}|x|")), "2|EXISTS|");
}

#[test]
fn items_expire_and_a_delayed_flush_comes() {
    let server = Server::fresh("");
    let mut client = server.client();
    let soon = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() + 3;
    let stores =
        format!("set a 0 3 1|a|set b 0 {soon} 1|b|set c 0 3 1|c|touch c 0|append a 0 0 1|a|");
    assert_eq!(client.converse(&stores), "STORED|STORED|STORED|TOUCHED|STORED|");
    assert_eq!(client.converse("flush_all 6|get a b|"), "OK|VALUE a 0 2|aa|VALUE b 0 1|b|END|");
    pause_ms(3100);
    assert_eq!(client.converse("get a b c|"), "VALUE c 0 1|c|END|");
    assert_eq!(client.stat("curr_items"), 1);
    pause_ms(3000);
    assert_eq!(client.converse("get c|set d 0 0 1|d|get d|"), "END|STORED|VALUE d 0 1|d|END|");
}

#[test]
fn an_oversize_set_is_swallowed_and_removes_the_old_value() {
    let server = Server::fresh("-I 2k");
    let mut client = server.client();
    let too_large = "SERVER_ERROR object too large for cache";
    // The largest that memcached takes under this limit, with a key of one byte.
    client.set("k", &noise(1, 1988));
    assert_eq!(client.store("replace k 0 0", &noise(2, 1989)), too_large);
    assert_eq!(client.store("append k 0 0", b"x"), "NOT_STORED");
    assert_eq!(client.get("k"), Some(noise(1, 1988)));
    assert_eq!(client.store("set k 0 0", &b"get k\r\n".repeat(1 << 20)), too_large);
    assert_eq!(client.converse("get k|"), "END|");
}

#[test]
fn one_get_answers_thousands_of_keys_in_order() {
    let server = Server::fresh("");
    let mut client = server.client();
    let key = |number: u64| format!("{number:0100}");
    (0..2000).step_by(2).for_each(|number| client.set(&key(number), &noise(number, 300)));
    client.send(format!("get {}\r\n", (0..2000).map(key).collect::<Vec<_>>().join(" ")));
    for number in (0..2000).step_by(2) {
        let (words, value) = client.value().unwrap();
        assert_eq!((&words[1], value), (&key(number), noise(number, 300)));
    }
    assert_eq!(client.value(), None);
}

#[test]
fn stats_count_what_was_done() {
    let server = Server::fresh("-t 1 -m 32");
    let mut client = server.client();
    client.converse("set a 0 0 1|1|set b 0 0 1|2|get a x|delete b|incr a 1|cas a 0 0 1 0|z|");
    let stats = client.stats();
    for (name, value) in [
        ("cmd_get", "2"),
        ("cmd_set", "3"),
        ("get_hits", "1"),
        ("get_misses", "1"),
        ("delete_hits", "1"),
        ("incr_hits", "1"),
        ("cas_badval", "1"),
        ("curr_items", "1"),
        ("curr_connections", "1"),
        ("evictions", "0"),
        ("threads", "1"),
        ("memory_limit_bytes", "33554432"),
        ("pid", &server.pid().to_string()),
        ("windrow_version", env!("CARGO_PKG_VERSION")),
    ] {
        assert_eq!(stats[name], value, "{name}");
    }
    assert_eq!(client.ask("version"), format!("VERSION {}", stats["version"]));
}

fn pause_ms(ms: u64) {
    std::thread::sleep(Duration::from_millis(ms));
}
