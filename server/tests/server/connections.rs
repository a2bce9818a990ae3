//! Many clients, slow clients, and clients that leave.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use crate::support::{Client, PATHS, Server, Setup, noise};

#[test]
fn a_client_that_does_not_read_is_held_back_and_loses_nothing() {
    for paths in PATHS {
        let server = Server::fresh(&format!("-m 32 -t 1 {paths}"));
        let (mut slow, mut other) = (server.client(), server.client());
        slow.set("k", &noise(1, 60_000));
        slow.settle();
        slow.send("get k\r\n".repeat(3000));

        // The server stops of its own accord, with most of the 180 MB still to send.
        let mut served = 0;
        while std::mem::replace(&mut served, other.stat("get_hits")) != served || served == 0 {
            std::thread::sleep(Duration::from_millis(200));
        }
        assert!(served < 1000, "{served} replies were made for a client that reads none");
        assert_eq!(other.get("k"), Some(noise(1, 60_000)));
        for _ in 0..3000 {
            assert!(
                slow.value().is_some_and(|(_, value)| value.len() == 60_000)
                    && slow.value().is_none()
            );
        }
        server.check_peak_memory(32);
    }
}

#[test]
fn stalled_clients_neither_exhaust_memory_nor_shut_others_out() {
    for paths in PATHS {
        let server = Server::fresh(&format!("-m 32 -t 1 {paths}"));
        let mut client = server.client();
        client.set("big", &noise(1, 1_000_000));
        let stall = |number| {
            let mut stalled = server.client();
            stalled.stream().set_write_timeout(Some(Duration::from_millis(5))).unwrap();
            match number % 2 {
                0 => stalled.send("get big\r\n".repeat(100)),
                _ => drop(
                    stalled.stream().write(&[&b"set x 0 0 60000\r\n"[..], &[0; 50_000]].concat()),
                ),
            }
            stalled
        };
        let _stalled: Vec<_> = (0..100).map(stall).collect();
        client.set("small", b"value");
        assert_eq!(client.get("small").unwrap(), b"value");
        assert!(client.get("big") == Some(noise(1, 1_000_000)));
        server.check_peak_memory(32);
    }
}

#[test]
fn requests_are_carried_out_though_the_client_has_left() {
    for paths in PATHS {
        let server = Server::fresh(paths);
        let mut quits = server.client();
        quits.send("set a 0 0 1 noreply\r\n1\r\nquit\r\nset b 0 0 1\r\n2\r\n");
        assert_eq!(quits.rest(), b"");
        let mut hangs_up = server.client();
        hangs_up.send("get a b\r\nget a");
        hangs_up.stream().shutdown(Shutdown::Write).unwrap();
        assert_eq!(hangs_up.rest(), b"VALUE a 0 1\r\n1\r\nEND\r\n");
    }
}

#[test]
fn endless_lines_and_web_requests_are_cut_off() {
    let server = Server::fresh("");
    for input in [&b"x".repeat(20_000)[..], b"POST / HTTP/1.1\r\n\r\nset k 0 0 1\r\na\r\n"] {
        let mut client = server.client();
        client.send(input);
        assert_eq!(client.rest(), b"");
    }
    assert_eq!(server.client().get("k"), None);
}

#[test]
fn connections_past_the_limit_are_told_so() {
    for paths in PATHS {
        let server = Server::fresh(&format!("-c 3 {paths}"));
        let mut clients = [(); 3].map(|()| server.client());
        assert_eq!(server.client().rest(), b"ERROR Too many open connections\r\n");
        clients[2].send("quit\r\n");
        while clients[0].stat("curr_connections") > 2 {}
        assert_eq!(server.client().stat("rejected_connections"), 1);
    }
}

#[test]
fn concurrent_increments_and_appends_are_each_counted_once() {
    let server = Server::fresh("-t 2");
    server.client().converse("set n 0 0 1|0|set s 0 0 0||");
    let address = server.address();
    let mut counts: Vec<u64> = std::thread::scope(|scope| {
        let work = || {
            let mut client = Client::connect(address);
            let replies = client.converse(&"incr n 1|append s 0 0 1 noreply|x|".repeat(2000));
            replies.split_terminator('|').map(|count| count.parse().unwrap()).collect::<Vec<_>>()
        };
        [(); 4]
            .map(|()| scope.spawn(work))
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .collect()
    });
    counts.sort_unstable();
    assert!(counts.into_iter().eq(1..=8000));
    assert_eq!(server.client().get("s").unwrap().len(), 8000);
}

#[test]
fn many_long_lines_at_once_are_all_answered_within_the_memory_limit() {
    let setup = Setup::new();
    // A large device, so that the index leaves the connections only their share.
    let server = setup.start("--device store:1G -m 32 -t 1");
    let (address, line) =
        (server.address(), format!("get{}\r\n", format!(" {:0250}", 0).repeat(7500)));
    let answered = std::thread::scope(|scope| {
        let ask = || {
            let client = Client::connect(address);
            let sent = line.as_bytes().chunks(16 << 10).try_for_each(|piece| {
                std::thread::sleep(Duration::from_millis(1));
                client.stream().write_all(piece)
            });
            let mut reply = [0; 5];
            sent.and_then(|()| client.stream().read_exact(&mut reply)).is_ok()
                && reply == *b"END\r\n"
        };
        [(); 60]
            .map(|()| scope.spawn(ask))
            .into_iter()
            .filter_map(|thread| thread.join().ok())
            .filter(|&ok| ok)
            .count()
    });
    assert_eq!(answered, 60);
    server.check_peak_memory(32);
}
