//! What monitors and `memcached-tool` ask for.

use std::collections::HashMap;
use std::process::Command;

use crate::support::{Client, Server, memcached_tool};

/// The numbers that Prometheus's exporter and Datadog read, by group.
const MONITORED: [(&str, &str); 4] = [
    (
        "",
        "uptime time pointer_size threads rusage_user rusage_system \
         curr_connections total_connections rejected_connections connection_structures \
         accepting_conns conn_yields cmd_get cmd_set cmd_flush get_hits get_misses delete_hits delete_misses \
         incr_hits incr_misses decr_hits decr_misses cas_hits cas_misses cas_badval \
         touch_hits touch_misses store_too_large store_no_memory bytes_read bytes_written \
         bytes limit_maxbytes curr_items total_items evictions reclaimed \
         extstore_limit_maxbytes extstore_bytes_used extstore_bytes_fragmented \
         extstore_bytes_read extstore_bytes_written extstore_pages_free extstore_pages_used \
         extstore_page_reclaims extstore_compact_rescues \
         extstore_objects_used extstore_objects_written extstore_objects_evicted",
    ),
    ("settings", "maxconns maxbytes item_size_max"),
    (
        "items",
        "items:1:number items:1:age items:1:mem_requested items:1:evicted items:1:outofmemory \
         items:1:reclaimed",
    ),
    (
        "slabs",
        "1:chunk_size 1:chunks_per_page 1:total_pages 1:total_chunks 1:used_chunks 1:free_chunks \
         1:get_hits 1:cmd_set 1:delete_hits 1:incr_hits 1:decr_hits 1:cas_hits 1:cas_badval \
         1:touch_hits active_slabs total_malloced",
    ),
];

fn group(client: &mut Client, name: &str) -> HashMap<String, String> {
    let replies = client.converse(&format!("stats {name}|"));
    let pair = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        ["STAT", name, value] => (name.to_owned(), value.to_owned()),
        _ => panic!("{line:?} is no statistic"),
    };
    replies.strip_suffix("END|").unwrap().split_terminator('|').map(pair).collect()
}

fn holds(fields: &HashMap<String, String>, expected: &str) {
    for (name, value) in expected.split(' ').map(|pair| pair.split_once('=').unwrap()) {
        assert_eq!(fields.get(name).map(String::as_str), Some(value), "{name}");
    }
}

#[test]
fn monitors_find_their_fields() {
    let server = Server::fresh("");
    let mut client = server.client();
    client.set("key", b"value");
    for (name, wanted) in MONITORED {
        let fields = group(&mut client, name);
        for field in wanted.split(' ') {
            let value = fields.get(field).unwrap_or_else(|| panic!("no {field} in `stats {name}`"));
            assert!(value.parse::<f64>().is_ok(), "{field} is {value}");
            assert_eq!(value.contains('.'), field.starts_with("rusage_"), "{field} is {value}");
        }
    }
    assert_eq!(client.ask("stats nonsense"), "ERROR");
}

#[test]
fn monitors_find_room_left_when_the_items_outgrow_the_memory() {
    let server = Server::fresh("-m 32");
    let mut client = server.client();
    (0..70).for_each(|number| client.set(&format!("k{number}"), &[0; 500_000]));
    let [memory, used, limit] =
        ["memory_limit_bytes", "bytes", "limit_maxbytes"].map(|name| client.stat(name));
    assert!(memory < used && used < limit && limit == 64 << 20, "{memory}, {used}, {limit}");
    // collectd reads no more than this.
    assert!(client.converse("stats|").replace('|', "\r\n").len() < 4096);
}

#[test]
fn the_one_class_follows_the_items() {
    let server = Server::fresh("");
    let mut client = server.client();
    assert_eq!(client.converse("stats items|stats sizes|"), "END|END|");
    holds(&group(&mut client, "slabs"), "active_slabs=0");

    for (key, bytes) in [("a", 1), ("b", 900), ("c", 900), ("d", 200_000), ("a", 2), ("e", 1)] {
        client.set(key, &vec![b'x'; bytes]);
    }
    assert_eq!(client.ask("delete e"), "DELETED");
    assert!(client.get("b").is_some());
    let bytes = client.stat("bytes");
    let items = group(&mut client, "items");
    holds(&items, &format!("items:1:number=4 items:1:mem_requested={bytes} items:1:evicted=0"));
    assert!(items["items:1:age"].parse::<u64>().unwrap() <= client.stat("uptime") + 1);
    let slabs = group(&mut client, "slabs");
    holds(&slabs, "active_slabs=1 1:used_chunks=4 1:cmd_set=6 1:get_hits=1 1:delete_hits=1");
    holds(&slabs, &format!("1:chunk_size={}", bytes / 4));
    assert_eq!(client.converse("stats sizes|"), "STAT 64 1|STAT 960 2|STAT 212992 1|END|");
    assert_eq!(client.converse("flush_all|stats items|stats sizes|"), "OK|END|END|");
}

#[test]
fn settings_follow_the_command_line() {
    let server =
        Server::fresh("-m 48 -c 77 -I 2m -M -t 1 -l 127.0.0.1 -b 99 -X -o idle_timeout=600");
    let mut client = server.client();
    let expected = "maxbytes=50331648 maxconns=77 item_size_max=2097152 evictions=off num_threads=1 verbosity=0";
    holds(&group(&mut client, "settings"), expected);
    let expected = "inter=127.0.0.1 udpport=0 tcp_backlog=99 dump_enabled=no idle_timeout=600";
    holds(
        &group(&mut client, "settings"),
        &format!("{expected} tcpport={}", server.address().port()),
    );
    assert_eq!(client.ask("verbosity 1"), "OK");
    holds(&group(&mut client, "settings"), "verbosity=1");
}

#[test]
fn a_reset_starts_counts_again_and_leaves_levels() {
    let server = Server::fresh("");
    let (mut client, mut other) = (server.client(), server.client());
    client.set("a", b"1");
    assert_eq!(other.get("b"), None);
    assert_eq!(client.ask("stats reset"), "RESET");
    let expected =
        "cmd_set=0 get_misses=0 total_items=0 total_connections=0 curr_items=1 curr_connections=2";
    holds(&other.stats(), expected);
    other.set("b", b"2");
    holds(&client.stats(), "cmd_set=1 total_items=1 curr_items=2");
}

#[test]
fn connections_are_listed_while_they_are_open() {
    let server = Server::fresh("");
    let (mut client, mut other) = (server.client(), server.client());
    let address = format!("tcp:{}", other.stream().local_addr().unwrap());
    let mut field = |name: &str| {
        let fields = group(&mut client, "conns");
        let (found, _) = fields.iter().find(|(_, value)| **value == address)?;
        Some(fields[&format!("{}:{name}", found.strip_suffix(":addr").unwrap())].clone())
    };
    // The state is noted just after a reply goes, so each is waited for.
    let mut comes_to = |name: &str, value: Option<&str>| {
        assert!((0..100_000).any(|_| field(name).as_deref() == value), "{name} is never {value:?}");
    };
    comes_to("listen_addr", Some(&format!("tcp:{}", server.address())));
    comes_to("state", Some("conn_waiting"));
    other.send("set key 0 0 10\r\nhalf");
    comes_to("state", Some("conn_nread"));
    drop(other);
    comes_to("state", None);
}

#[test]
fn memcached_tool_works() {
    let Some(tool) = memcached_tool() else { return };
    let server = Server::fresh("-c 77");
    let requests = "set a%b/é 5 0 3|one|set later 0 2000000000 3|two|";
    assert_eq!(server.client().converse(requests), "STORED|STORED|");
    let run = |mode: &str| {
        let output =
            Command::new(tool).arg(server.address().to_string()).arg(mode).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let text = String::from_utf8(output.stdout).unwrap();
        text.lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect::<Vec<_>>()
    };
    let display = run("display");
    let row: Vec<_> = display[1].split(' ').collect();
    assert_eq!((row[0], &row[4..]), ("1", &["2", "no", "0", "0", "0"][..]), "{display:?}");
    for (mode, line) in [("stats", "curr_items 2"), ("settings", "maxconns 77"), ("sizes", "64 2")]
    {
        assert!(run(mode).iter().any(|other| other == line), "{mode}");
    }
    let dump = run("dump").join("|");
    assert!(dump.contains("add a%b/é 5 0 3|one"), "{dump}");
    // The store's clock and the wall clock may turn their seconds apart.
    let later = |at| dump.contains(&format!("add later 0 {at} 3|two"));
    assert!((1_999_999_999..=2_000_000_001).any(later), "{dump}");
}
