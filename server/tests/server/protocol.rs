//! The text protocol, as transcripts. `|` stands for a line end.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::support::{Client, Memcached, PATHS, Server, installed, noise};

const BAD_FORMAT: &str = "CLIENT_ERROR bad command line format|";

/// Each starts from an empty store.
fn transcripts() -> Vec<(String, String)> {
    let long_key = "k".repeat(251);
    let fixed = [
        ("set k 5 0 2|ab|get k|", "STORED|VALUE k 5 2|ab|END|"),
        (
            "set k 4294967295 0 0||get k x k|",
            "STORED|VALUE k 4294967295 0||VALUE k 4294967295 0||END|",
        ),
        ("add k 0 0 1|a|add k 0 0 1|b|get k|", "STORED|NOT_STORED|VALUE k 0 1|a|END|"),
        (
            "replace k 0 0 1|a|set k 0 0 1|b|replace k 1 0 1|c|get k|",
            "NOT_STORED|STORED|STORED|VALUE k 1 1|c|END|",
        ),
        ("append k 0 0 1|a|prepend k 0 0 1|a|get k|", "NOT_STORED|NOT_STORED|END|"),
        (
            "set k 4 0 1|b|append k 9 0 1|c|prepend k 9 -1 1|a|get k|",
            "STORED|STORED|STORED|VALUE k 4 3|abc|END|",
        ),
        ("cas k 0 0 1 0|a|set k 0 0 1|a|cas k 0 0 1 0|b|", "NOT_FOUND|STORED|EXISTS|"),
        ("incr k 1|decr k 1|touch k 1|delete k|", "NOT_FOUND|NOT_FOUND|NOT_FOUND|NOT_FOUND|"),
        ("set k 3 0 1|9|incr k 1|decr k 3|get k|decr k 99|", "STORED|10|7|VALUE k 3 2|7 |END|0|"),
        ("set k 0 0 20|18446744073709551615|incr k 2|", "STORED|1|"),
        (
            "set k 0 0 2|-1|incr k 1|",
            "STORED|CLIENT_ERROR cannot increment or decrement non-numeric value|",
        ),
        (
            "set k 0 0 2|1a|incr k 1|set k 0 0 0||incr k 1|",
            "STORED|CLIENT_ERROR cannot increment or decrement non-numeric value|\
             STORED|CLIENT_ERROR cannot increment or decrement non-numeric value|",
        ),
        ("set k 0 0 1|a|delete k|delete k 0|get k|", "STORED|DELETED|NOT_FOUND|END|"),
        (
            "set k 0 0 1|a|touch k 100|gat 100 k x|touch k -1|get k|",
            "STORED|TOUCHED|VALUE k 0 1|a|END|TOUCHED|END|",
        ),
        ("set k 0 0 1|a|gat -1 k|get k|", "STORED|VALUE k 0 1|a|END|END|"),
        ("set k 0 0 1|a|set k 0 -1 1|b|get k|add k 0 0 1|c|", "STORED|STORED|END|STORED|"),
        (
            "set k 0 2592001 1|a|get k|set k 0 2592000 1|b|get k|",
            "STORED|END|STORED|VALUE k 0 1|b|END|",
        ),
        (
            "set k 0 0 1|a|flush_all|get k|set k 0 0 1|b|get k|",
            "STORED|OK|END|STORED|VALUE k 0 1|b|END|",
        ),
        ("set k 0 0 1 noreply|a|add k 0 0 1 noreply|b|get k|", "VALUE k 0 1|a|END|"),
        ("set k 0 0 1|a|incr k 1 noreply|delete k noreply|get k|", "STORED|END|"),
        (
            "set k 0 0 1|a|delete k noreply|set k 0 0 1 noreply|b|get k|",
            "STORED|VALUE k 0 1|b|END|",
        ),
        (
            "set noreply 0 0 1|a|delete noreply|flush_all noreply|verbosity 0 noreply|",
            "STORED|DELETED|",
        ),
        ("set \x10\x7f\t 0 0 1\na|  get   \x10\x7f\t  \n", "STORED|VALUE \x10\x7f\t 0 1|a|END|"),
        ("|bogus|GET k|get|set k 0 0|incr k|verbosity|stats bogus|", &"ERROR|".repeat(8)),
        ("set k 0 0 1|abc|get k|", "CLIENT_ERROR bad data chunk|ERROR|END|"),
        (
            "set k x 0 1|set k 0 x 1|set k 0 0 -1|set k -1 0 1|cas k 0 0 1 x|verbosity x|",
            &BAD_FORMAT.repeat(6),
        ),
        ("set k x 0 1 noreply|incr k x noreply|touch k x noreply|", ""),
        (
            "incr k x|decr k -1|incr k 18446744073709551616|",
            &"CLIENT_ERROR invalid numeric delta argument|".repeat(3),
        ),
        ("touch k x|gat x k|flush_all x|", &"CLIENT_ERROR invalid exptime argument|".repeat(3)),
        ("delete k 1|", "CLIENT_ERROR bad command line format.  Usage: delete <key> [noreply]|"),
        (
            &format!("set {long_key} 0 0 1|incr {long_key} 1|delete {long_key}|"),
            &BAD_FORMAT.repeat(3),
        ),
        (&format!("get a {long_key}|"), BAD_FORMAT),
        (&format!("set {0} 0 0 1|a|delete {0}|", &long_key[1..]), "STORED|DELETED|"),
    ];
    fixed.map(|(requests, replies)| (requests.to_owned(), replies.to_owned())).into()
}

fn check_transcripts(client: &mut Client, mut send: impl FnMut(&mut Client, &[u8])) {
    for (requests, replies) in transcripts() {
        assert_eq!(client.ask("flush_all"), "OK");
        send(client, format!("{requests}version|").replace('|', "\r\n").as_bytes());
        assert_eq!(client.replies(), replies, "in reply to {requests:?}");
    }
}

#[test]
fn transcripts_hold_whole_and_in_pieces() {
    for paths in PATHS {
        let server = Server::fresh(paths);
        check_transcripts(&mut server.client(), |client, bytes| client.send(bytes));
        check_transcripts(&mut server.client(), |client, bytes| {
            for piece in bytes.chunks(1 + bytes.len() / 100) {
                client.send(piece);
                std::thread::sleep(Duration::from_micros(100));
            }
        });
    }
}

#[test]
fn memcached_agrees_with_the_transcripts() {
    let Some(memcached) = Memcached::start() else { return };
    check_transcripts(&mut Client::connect(memcached.address()), |client, bytes| {
        client.send(bytes)
    });
}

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
        ("limit_maxbytes", "33554432"),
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
