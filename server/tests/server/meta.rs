//! What the comparison with memcached cannot show: intended differences, restarts, and flags that
//! change what commands do.

use crate::support::{Server, Setup, noise, packet};

#[test]
fn the_intended_differences_hold() {
    let server = Server::fresh("");
    let mut client = server.client();
    for (requests, replies) in [
        (&format!("get a {}|", "k".repeat(251))[..], "CLIENT_ERROR bad command line format|"),
        ("delete a b c d e|stats s|", "ERROR|ERROR|"),
        ("ms k 1|9|ma k E7|mg k c T-1 t|", "HD|HD|HD c7 t0|"),
        ("ms k 1 E7|a|md k x|mg k C7 v|", "HD|HD|VA 0||"),
        ("mg YQ-== b|", "CLIENT_ERROR error decoding key|"),
        ("ms grows 1 T1000|9|ma grows T0|mg grows t v|", "HD|HD|VA 2 t-1|10|"),
        ("ms k 1|a|mg k h u|mg k h|mg k h|", "HD|HD h0|HD h0|HD h1|"),
        ("ms k 1|a|mg k|ms k 1|b|mg k h|md k|ms k 1|c|mg k h|", "HD|HD|HD|HD h0|HD|HD|HD h0|"),
        (
            "ms IAo= 1 b k|a|mg IAo= b k v|mg IAo b|me !!!! b|",
            "HD kIAo= b|VA 1 kIAo= b|a|CLIENT_ERROR error decoding key|CLIENT_ERROR bad command line format|",
        ),
        (&format!("ms k 1 O{}|a|mg k|", "o".repeat(32)), "CLIENT_ERROR opaque token too long|EN|"),
        ("ms k 1 E7|a|me k|me y|", "HD|ME k exp=-1 la=_ cas=7 fetch=no cls=1 size=61|EN|"),
    ] {
        assert_eq!(client.ask("flush_all"), "OK");
        let got = client.converse(requests);
        let words: Vec<_> = got
            .split(' ')
            .map(|word| if word.starts_with("la=") { "la=_" } else { word })
            .collect();
        assert_eq!(words.join(" "), replies, "in reply to {requests}");
    }
}

#[test]
fn asking_for_every_fact_writes_nothing() {
    let server = Server::fresh("");
    let mut client = server.client();
    client.set("k", &noise(1, 10_000));
    let before = client.stat("extstore_bytes_used");
    client.converse(&"mg k t f l h c s k|".repeat(5000));
    assert_eq!(client.stat("extstore_bytes_used"), before);
}

#[test]
fn a_meta_invalidation_holds_through_a_kill_straight_after() {
    let setup = Setup::new();
    for (invalidation, after) in
        [("md k|", "EN|"), ("md k I|", "VA 3 X W|old|"), ("md k x|", "VA 0||")]
    {
        for flags in ["", "--durability periodic"] {
            let server = setup.start(&format!("--device store:64M {flags}"));
            let mut client = server.client();
            client.set("k", b"old");
            client.make_durable();
            assert_eq!(client.converse(invalidation), "HD|");
            server.kill();
            // By default a key that has just changed may be a miss.
            let found = setup.start("--device store").client().converse("mg k v|");
            assert!(found == after || (flags.is_empty() && found == "EN|"), "{found}");
        }
    }
}

#[test]
fn one_of_many_racing_clients_wins_a_lease() {
    let server = Server::fresh("-t 2");
    let requests: String = (0..500).map(|number| format!("mg k{number} N30\r\n")).collect();
    let mut clients = [(); 4].map(|()| server.client());
    clients.iter_mut().for_each(|client| client.send(format!("{requests}version\r\n")));
    let replies = clients.map(|mut client| client.replies()).concat();
    assert_eq!((replies.matches("HD W|").count(), replies.matches("HD Z|").count()), (500, 1500));
}

#[test]
fn a_malformed_packet_is_answered_and_ends_the_connection() {
    let server = Server::fresh("");
    let get = packet(0x00, 1, 0, [b"", b"k", b""]);
    let mut short_body = get.clone();
    short_body[11] = 0;
    for (request, status) in [
        (packet(0x00, 1, 0, [b"", b"", b""]), 0x04),
        (packet(0x01, 1, 0, [b"1234", b"k", b"v"]), 0x04),
        (packet(0x00, 1, 0, [b"", &[b'k'; 251], b""]), 0x04),
        (short_body, 0x81),
        (packet(0x07, 1, 0, [b"", b"", b""]), 0),
    ] {
        let mut client = server.client();
        client.send([request, get.clone()].concat());
        assert_eq!(client.packet()[6..8], [0, status]);
        assert_eq!(client.rest(), b"");
    }
}

#[test]
fn an_unknown_opcode_is_passed_over_with_its_body() {
    let server = Server::fresh("");
    let mut client = server.client();
    client.send(
        [
            packet(0x21, 1, 0, [b"", b"PLAIN", &noise(1, 100_000)]),
            packet(0x0b, 2, 0, [b"", b"", b""]),
        ]
        .concat(),
    );
    assert_eq!(client.packet()[6..8], [0, 0x81]);
    assert!(client.packet()[24..].starts_with(b"1.6."));
}

#[test]
fn flags_take_commands_away_and_give_them() {
    let replies = Server::fresh("-C -F")
        .client()
        .converse("set k 0 0 1|a|gets k|cas k 0 0 1 0|b|flush_all x|mg k c|ms e 1 E7|b|mg e v C7|");
    assert_eq!(
        replies,
        "STORED|VALUE k 0 1 0|a|END|EXISTS|CLIENT_ERROR flush_all not allowed|HD c0|HD|VA 1|b|"
    );

    let binary = Server::fresh("-B binary");
    let mut client = binary.client();
    client.send("get a-key-that-fills-a-header\r\n");
    assert_eq!(client.rest(), b"");
    let mut text = Server::fresh("-B ascii -A");
    let mut client = text.client();
    let refusals = client.converse("shutdown now|shutdown now graceful|");
    assert_eq!(refusals, "CLIENT_ERROR invalid shutdown mode|".repeat(2));
    client.send("shutdown\r\n");
    text.await_log("stopped cleanly");
}
