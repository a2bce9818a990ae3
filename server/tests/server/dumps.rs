//! Listings of keys.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::os::unix::fs::FileExt;

use socket2::{Domain, Socket, Type};

use crate::support::{Client, PATHS, Server, Setup, noise};

/// Long, so that a listing is far more than the sockets' buffers hold.
fn key(number: usize) -> String {
    format!("{number:0>240}")
}

fn fill(client: &mut Client, numbers: impl Iterator<Item = usize>, value: &str) {
    let set = |number| format!("set {} 0 0 {} noreply|{value}|", key(number), value.len());
    assert_eq!(client.converse(&numbers.map(set).collect::<String>()), "");
}

/// The keys that `mgdump` lists, in order.
fn listed(client: &mut Client) -> Vec<String> {
    let replies = client.converse("lru_crawler mgdump all|");
    let lines = replies.strip_suffix("EN|").unwrap().split_terminator('|');
    let mut keys: Vec<_> = lines.map(|line| line.strip_prefix("mg ").unwrap().to_owned()).collect();
    keys.sort();
    keys
}

/// An `mgdump` whose client has read one line, and so holds it up.
struct Stalled(BufReader<TcpStream>);

impl Stalled {
    fn start(server: &Server) -> Self {
        let socket =
            Socket::new(Domain::for_address(server.address()), Type::STREAM, None).unwrap();
        socket.set_recv_buffer_size(64 << 10).unwrap();
        socket.connect(&server.address().into()).unwrap();
        socket.send(b"lru_crawler mgdump all\r\n").unwrap();
        let mut reader = BufReader::new(TcpStream::from(socket));
        assert!(reader.fill_buf().unwrap().starts_with(b"m"));
        Self(reader)
    }

    fn finish(mut self) -> BTreeSet<String> {
        let next = || {
            let mut line = String::new();
            self.0.read_line(&mut line).unwrap();
            (line != "EN\r\n").then(|| line.strip_prefix("mg ").unwrap().trim_end().to_owned())
        };
        std::iter::from_fn(next).collect()
    }
}

#[test]
fn each_live_item_is_listed_once_wherever_it_lies() {
    for paths in PATHS {
        let setup = Setup::new();
        let arguments = format!("--device a:16M --device b:48M {paths}");
        let server = setup.start(&arguments);
        let mut client = server.client();
        assert!(listed(&mut client).is_empty());
        fill(&mut client, 0..20_000, "old");
        fill(&mut client, (0..20_000).step_by(3), "new");
        let deletes: String = (0..500).map(|n| format!("delete {} noreply|", key(n))).collect();
        assert_eq!(client.converse(&format!("{deletes}set expired 0 -1 1|x|")), "STORED|");
        client.set(&key(20_000), &noise(1, 300_000));
        fill(&mut client, 20_001..20_100, &"wide".repeat(5000));
        let expected: Vec<_> = (500..20_100).map(key).collect();
        assert!(listed(&mut client) == expected);

        server.stop();
        let server = setup.start(&arguments);
        assert!(listed(&mut server.client()) == expected);
        assert_eq!(server.client().stat("badcrc_from_extstore"), 0);
    }
}

#[test]
fn small_items_are_listed_from_the_summary_of_an_open_segment() {
    let server = Server::fresh("");
    let mut client = server.client();
    let mut expected: Vec<_> = (0..9000).map(|number| number.to_string()).collect();
    let sets: String = expected.iter().map(|key| format!("set {key} 0 0 1 noreply|x|")).collect();
    client.send(sets.replace('|', "\r\n"));
    expected.sort();
    assert!(listed(&mut client) == expected);
}

#[test]
fn lines_and_refusals_are_memcacheds() {
    let server = Server::fresh("");
    let mut client = server.client();
    assert_eq!(client.store("set a%b/é 7 100", &noise(1, 100_000)), "STORED");
    let (_, cas) = client.gets("a%b/é").unwrap();
    let mut dumper = server.client();
    dumper.send("lru_crawler metadump 1,2\r\nquit\r\n");
    let line = String::from_utf8(dumper.rest()).unwrap();
    let fields = line.strip_suffix("\nEND\r\n").unwrap().split(' ');
    let fields: HashMap<_, _> = fields.map(|field| field.split_once('=').unwrap()).collect();
    let exact = ["key", "cas", "fetch", "cls", "size", "flags"].map(|name| fields[name]);
    assert_eq!(exact, ["a%25b%2F%C3%A9", &cas.to_string(), "yes", "1", "100069", "7"]);
    let (now, uptime) = (client.stat("time"), client.stat("uptime"));
    let since_start = now - uptime - 3..=now + 1;
    assert!(since_start.contains(&fields["la"].parse().unwrap()), "{line}");
    assert!(since_start.contains(&(fields["exp"].parse::<u64>().unwrap() - 100)), "{line}");

    assert_eq!(client.converse("flush_all|set k 0 0 2|hi|"), "OK|STORED|");
    for (requests, replies) in [
        ("stats cachedump 1 0|", "ITEM k [2 b; 0 s]|END|"),
        ("stats cachedump 2 0|", "END|"),
        ("stats cachedump 64 0|", "CLIENT_ERROR Illegal slab id|"),
        ("stats cachedump 1|", "CLIENT_ERROR bad command line|"),
        ("stats cachedump 1 x|", "CLIENT_ERROR bad command line format|"),
        ("lru_crawler mgdump hash|get k|", "mg k|EN|VALUE k 0 2|hi|END|"),
        ("lru_crawler metadump 2|", "END|"),
        ("lru_crawler metadump 0|", "BADCLASS invalid class id|"),
        ("lru_crawler metadump|", "ERROR|"),
        // The key is "a b".
        ("delete k|ms YSBi 1 b|x|lru_crawler mgdump 1|", "DELETED|HD|mg YSBi b|EN|"),
        ("stats cachedump 1 0|", "END|"),
    ] {
        assert_eq!(client.converse(requests), replies, "{requests}");
    }
    fill(&mut client, 0..10_000, "x");
    assert_eq!(client.converse("stats cachedump 1 5|").matches("ITEM ").count(), 5);
    let line_bytes = format!("ITEM {} [1 b; 0 s]\r\n", key(0)).len();
    let count = client.converse("stats cachedump 1 0|").matches("ITEM ").count();
    assert_eq!(count, (2_usize << 20).div_ceil(line_bytes));
}

#[test]
fn a_stalled_listing_misses_nothing_that_reclaim_or_a_client_moves() {
    let server = Server::fresh("-t 1");
    let mut client = server.client();
    // Reclaim takes the segments that are least alive, so the keys are stored among dead values.
    let filler = noise(1, 30_000);
    for first in (0..60_000).step_by(75) {
        fill(&mut client, first..first + 75, "old");
        client.set(&format!("dead{first}"), &filler);
        assert_eq!(client.ask(&format!("delete dead{first}")), "DELETED");
    }
    let stalled = Stalled::start(&server);
    fill(&mut client, (0..60_000).step_by(7), "new");
    let mut random = fastrand::Rng::with_seed(1);
    for number in (0..1000).chain((0..2500).map(|_| random.u32(..1000))) {
        client.set(&format!("filler{number}"), &filler);
    }
    // Those that the client has moved are in segments with nothing dead.
    let copies = client.stat("extstore_compact_rescues");
    assert!(copies >= 60_000 / 7 * 6, "only {copies} records were copied");
    assert_eq!(client.stat("evictions"), 0);
    assert_eq!(client.get(&key(7)).unwrap(), b"new");

    let keys = stalled.finish();
    assert!(keys.iter().any(|key| key.starts_with("filler")), "the listing was not held up");
    assert!((0..60_000).all(|number| keys.contains(&key(number))));
    assert_eq!(client.stat("badcrc_from_extstore"), 0);
    server.check_peak_memory(64);
}

#[test]
fn a_stalled_listing_outlives_a_flush_and_the_reuse_of_its_segment() {
    let server = Server::fresh("-t 1");
    let mut client = server.client();
    fill(&mut client, 0..60_000, "old");
    let (stalled, abandoned) = (Stalled::start(&server), Stalled::start(&server));
    assert_eq!(client.ask("flush_all"), "OK");
    drop(abandoned);
    let filler = noise(1, 60_000);
    (0..1500).for_each(|_| client.set("filler", &filler));

    let mut keys = stalled.finish();
    keys.remove("filler");
    assert!(keys.len() < 60_000, "the listing was not held up");
    assert!(keys.iter().all(|listed| *listed == key(listed.parse().unwrap())));
    assert_eq!(listed(&mut client), ["filler"]);
    assert_eq!(client.stat("badcrc_from_extstore"), 0);
}

#[test]
fn a_listing_that_damage_cuts_short_says_so() {
    const SEGMENT_BYTES: u64 = 256 << 10;
    let setup = Setup::new();
    let server = setup.start("--device store:64M");
    let mut client = server.client();
    fill(&mut client, 0..20_000, "x");
    client.settle();
    let store = File::options().write(true).open(setup.path("store")).unwrap();
    for end in (2 * SEGMENT_BYTES..=64 << 20).step_by(SEGMENT_BYTES as usize) {
        store.write_all_at(&[0; 4096], end - 4096).unwrap();
    }
    store.sync_all().unwrap();

    client.send("lru_crawler mgdump all\r\n");
    let replies = String::from_utf8(client.rest()).unwrap();
    assert!(replies.lines().last().unwrap().starts_with("SERVER_ERROR damage"));
    assert!(server.client().stat("badcrc_from_extstore") > 0);
    assert_eq!(server.client().get(&key(0)).unwrap(), b"x");
}

#[test]
fn listings_can_be_forbidden() {
    let server = Server::fresh("-X");
    let mut client = server.client();
    client.set("secret", b"x");
    for (request, reply) in [
        ("lru_crawler metadump all|", "ERROR metadump not allowed|"),
        ("lru_crawler mgdump all|", "ERROR key dump not allowed|"),
        ("stats cachedump 1 0|", "CLIENT_ERROR stats cachedump not allowed|"),
    ] {
        assert_eq!(client.converse(request), reply);
    }
}
