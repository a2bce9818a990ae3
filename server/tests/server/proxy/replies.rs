//! The proxy's replies, beside those of a single server.

use super::process::{Proxy, copies};
use crate::support::{Client, Server, noise};

/// `K` stands for a key, and `|` for a line end. `bjE=` is the key `n1`, in base64.
const COMMANDS: &[&str] = &[
    "get K",
    "get t0 n0 absent t1 n1",
    "gat 1000 K absent K",
    "gat -1 K",
    "set K 7 0 2|41",
    "set K 4294967295 1000 1 noreply|5",
    "set K 0 -1 1|6",
    "add K 3 0 3|100",
    "add K 0 1000 1 noreply|9",
    "replace K 1 0 2|77",
    "cas K 0 0 1 18446744073709551615|8",
    "append t0 0 0 2|ab",
    "prepend t1 0 0 2 noreply|cd",
    "incr n0 7",
    "incr n1 18446744073709551615",
    "decr n0 50",
    "decr n1 1 noreply",
    "touch K 1000",
    "touch K -1",
    "delete K",
    "delete K noreply",
    "mg K v f",
    "mg K v f k q s Oabc",
    "mg K k Oabc T1000",
    "mg bjE= b v k",
    "ms K 2 F5 T0 MS|12",
    "ms K 2 q|13",
    "ms K 2 ME k O1|14",
    "ms K 2 MR q|15",
    "ms bjE= 1 b k ME|3",
    "ms t0 1 MA s|x",
    "ms t1 1 MP q|y",
    "ms K 1 c C18446744073709551615|2",
    "md K",
    "md K q k O2",
    "md K C18446744073709551615",
    "ma n0 v D3 MI",
    "ma n1 v D2 J10 N0 MD",
    "ma n0 q N1000",
    "mn",
];

/// Sends pipelines of random commands, whose order the proxy must keep.
fn compare(random: &mut fastrand::Rng, proxy: &mut Client, server: &mut Client) {
    for _ in 0..20 {
        let mut command = || {
            let key = random.choice(["t0", "t1", "n0", "n1"]).unwrap();
            random.choice(COMMANDS).unwrap().replace('K', key) + "|"
        };
        let pipeline: String = (0..10).map(|_| command()).collect();
        assert_eq!(proxy.converse(&pipeline), server.converse(&pipeline), "{pipeline}");
    }
}

#[test]
fn they_agree_with_three_copies_and_with_two() {
    let Some(mut fleet) = copies() else { return };
    let (proxy, server) = (Proxy::start(&fleet), Server::fresh(""));
    let (mut client, mut random) = (proxy.client(), fastrand::Rng::with_seed(1));
    compare(&mut random, &mut client, &mut server.client());
    fleet.kill(1);
    compare(&mut random, &mut client, &mut server.client());

    let large = noise(1, 900_000);
    client.set("large", &large);
    assert_eq!(client.store("append large 0 0", b"end"), "STORED");
    assert_eq!(client.get("large"), Some([&large[..], b"end"].concat()));
}

#[test]
fn what_would_make_the_copies_differ_is_refused() {
    let Some(fleet) = copies() else { return };
    let proxy = Proxy::start(&fleet);
    let mut client = proxy.client();
    client.set("key", b"word");
    let refused = [
        "mg key v N10",
        "mg key v R10",
        "ms key 1 E5|x",
        "ms key 1 I C1|x",
        "md key I",
        "md key x",
        "me key",
        "ms key 1 MX|x",
        "set key x 0 1|x",
        "touch key 2147483648",
        "incr key 18446744073709551616",
        "mg k*y= b",
        "incr key 1",
    ];
    for request in refused {
        let replies = client.converse(&format!("{request}|get key|"));
        let (error, rest) = replies.split_once('|').unwrap();
        assert!(error.starts_with("CLIENT_ERROR "), "{request}: {error}");
        assert_eq!(rest, "VALUE key 0 4|word|END|", "{request}");
    }

    client.send("flush_all\r\n");
    assert!(client.line_unless_closed().is_none_or(|reply| reply.starts_with("CLIENT_ERROR ")));
}
