//! What each kind of connection keeps through an upgrade, at any point of a request or a reply.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::UdpSocket;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::support::{
    Client, PATHS, Server, Setup, TLS, eventually, make_certificates, noise, packet, python,
};

fn set(key: &str, value: &[u8]) -> Vec<u8> {
    [format!("set {key} 0 0 {}\r\n", value.len()).as_bytes(), value, b"\r\n"].concat()
}

/// Returns once the server has made replies that its client's socket does not take.
fn await_backlog(server: &Server) {
    let (mut client, mut last) = (server.client(), 0);
    eventually("the replies back up", || {
        std::thread::sleep(std::time::Duration::from_millis(50));
        let sent = client.stat("bytes_written");
        sent > 100_000 && sent - std::mem::replace(&mut last, sent) < 10_000
    });
}

#[test]
fn a_request_that_is_half_sent_goes_on() {
    for paths in PATHS {
        let setup = Setup::new();
        let mut server = setup.start(&format!("--device store:64M {paths}"));
        let (small, large, oversize) = (noise(1, 30_000), noise(2, 900_000), noise(3, 1_500_000));
        let binary = packet(1, 7, 0, [&[0; 8], b"binary", &large]);
        let mut bad_end = set("bad", &large);
        *bad_end.last_mut().unwrap() = b'!';
        let cases: [(_, &[u8]); 6] = [
            (b"get absent absent\r\n".to_vec(), b"END\r\n"),
            (set("small", &small), b"STORED\r\n"),
            (set("large", &large), b"STORED\r\n"),
            (set("oversize", &oversize), b"SERVER_ERROR object too large for cache\r\n"),
            (bad_end, b"CLIENT_ERROR bad data chunk\r\n"),
            (binary, &[0x81, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 7]),
        ];
        let mut clients = cases.each_ref().map(|_| server.client());
        for third in 0..3 {
            for (client, (request, _)) in clients.iter_mut().zip(&cases) {
                client.send(request.chunks(request.len().div_ceil(3)).nth(third).unwrap());
            }
            if third < 2 {
                // Reclaim goes round the drive, and must keep the chunks that have come.
                let mut other = server.client();
                (0..80).for_each(|_| other.set("filler", &large));
                server.upgrade();
            }
        }
        for (client, (_, reply)) in clients.iter_mut().zip(&cases) {
            assert_eq!(client.bytes(reply.len()), *reply);
        }
        assert_eq!(clients[3].converse("get oversize bad|"), "END|");
        for (key, value) in [("small", &small), ("large", &large), ("binary", &large)] {
            assert!(clients[0].get(key).as_ref() == Some(value), "{key}");
        }
    }
}

#[test]
fn replies_that_are_half_read_go_on_and_so_do_the_requests_behind_them() {
    for paths in PATHS {
        let mut server = Server::fresh(&format!("-I 12m {paths}"));
        let (mut writer, huge) = (server.client(), noise(0, 12_000_000));
        let names: Vec<_> = (0..300).map(|number| format!("k{number}")).collect();
        let value = |number: usize| noise(number as u64, [50_000, 100, 120_000][number % 3]);
        names.iter().enumerate().for_each(|(number, name)| writer.set(name, &value(number)));
        writer.set("huge", &huge);
        writer.set("n", b"0");

        let encoded = BASE64_STANDARD.encode(b"a key\r\n");
        let behind = format!("ms {encoded} 1 b\r\nx\r\nincr n 1\r\nmg {encoded} b k v\r\nquit\r\n");
        let (mut listed, mut streamed) = (server.client(), server.client());
        listed.send(format!("get {}\r\n{behind}", names.join(" ")));
        streamed.send(format!("get huge\r\n{}", behind.replace("incr n 1", "mn")));
        await_backlog(&server);
        // The value that is being sent outlives its key.
        streamed.stream().peek(&mut [0]).unwrap();
        assert_eq!(writer.ask("delete huge"), "DELETED");
        server.upgrade();
        for (number, name) in names.iter().enumerate() {
            let (words, found) = listed.value().unwrap();
            assert!(words[1] == *name && found == value(number), "{name}");
            if number == 50 {
                (0..60).for_each(|_| writer.set("filler", &huge[..1_000_000]));
                server.upgrade();
            }
        }
        assert!(streamed.value().unwrap().1 == huge);
        for (client, middle) in [(&mut listed, "1"), (&mut streamed, "MN")] {
            let rest = String::from_utf8(client.rest()).unwrap();
            assert_eq!(rest, format!("END\r\nHD\r\n{middle}\r\nVA 1 k{encoded} b\r\nx\r\n"));
        }
    }
}

#[test]
fn a_listing_goes_on() {
    let mut server = Server::fresh("");
    let names: BTreeSet<_> = (0..40_000).map(|number| format!("{number:0250}")).collect();
    let sets: String = names.iter().map(|name| format!("set {name} 0 0 0 noreply||")).collect();
    let mut client = server.client();
    assert_eq!(client.converse(&sets), "");
    client.send("lru_crawler mgdump all\r\n");
    await_backlog(&server);
    server.upgrade();
    let lines = std::iter::repeat_with(|| client.line()).take_while(|line| line != "EN");
    assert!(lines.map(|line| line[3..].to_owned()).collect::<BTreeSet<_>>() == names);
}

#[test]
fn logins_stay_and_nobody_gains_one() {
    let setup = Setup::new();
    std::fs::write(setup.path("users"), "ann:secret").unwrap();
    let mut server = setup.start("--device store:32M -Y users");
    let (mut ann, mut stranger) = (server.client(), server.client());
    assert_eq!(ann.converse("set x 0 0 10|ann secret|set k 0 0 1|v|"), "STORED|STORED|");
    server.upgrade();
    assert_eq!(ann.get("k").unwrap(), b"v");
    assert_eq!(stranger.ask("get k"), "CLIENT_ERROR unauthenticated");
}

#[test]
fn tenants_keep_their_logins_their_rights_and_their_accounts() {
    let setup = Setup::new();
    let (mut server, admin) = setup.start_with_tenants("--device store:64M");
    let (ann, bo) = (admin.create("ann", "4M"), admin.create("bo", "4M"));
    let reader = admin
        .call("POST /v1/tenants/ann/credentials", serde_json::json!({ "access": "read-only" }));
    let mut reader = crate::support::Login::of(&reader).connect(&server);
    let (mut ann, mut bo) = (ann.connect(&server), bo.connect(&server));
    (0..300).for_each(|number| ann.set(&format!("k{number}"), &noise(number, 20_000)));
    let upload = set("large", &noise(1, 500_000));
    bo.send(&upload[..300_000]);
    let usage = |client: &mut Client| ["curr_items", "charged_bytes"].map(|name| client.stat(name));
    let before = usage(&mut ann);

    server.upgrade();
    assert_eq!(usage(&mut ann), before);
    assert_eq!((ann.get("k0"), ann.get("k299")), (None, Some(noise(299, 20_000))));
    bo.send(&upload[300_000..]);
    assert_eq!((bo.line().as_str(), bo.get("k299")), ("STORED", None));
    assert!(bo.get("large") == Some(noise(1, 500_000)));
    assert_eq!(reader.ask("delete k299"), "CLIENT_ERROR permission denied");
    (300..600).for_each(|number| ann.set(&format!("k{number}"), &noise(number, 20_000)));
    assert!(ann.get("k298").is_none() && usage(&mut ann)[1] <= 4 << 20);

    admin.call("DELETE /v1/tenants/ann", Value::Null);
    assert_eq!(reader.rest(), b"");
}

#[test]
fn a_tls_connection_is_closed_only_between_requests() {
    let setup = Setup::new();
    let Some(()) = make_certificates(&setup) else { return };
    let Some(mut python) = python("pymemcache", "tls.py") else { return };
    let mut server = setup.start(&format!("--device store:32M {TLS}"));
    python.arg(server.address().port().to_string()).arg("upgrade").current_dir(setup.path(""));
    let mut client = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(client.stdout.take().unwrap()).lines();
    assert_eq!(said.next().unwrap().unwrap(), "half sent");
    server.signal(rustix::process::Signal::USR2);
    server.await_log("upgrading to");
    // Far longer than the last drain waits.
    std::thread::sleep(std::time::Duration::from_secs(1));
    drop(client.stdin.take());
    assert!(client.wait().unwrap().success());
    assert!(server.await_upgrade().ends_with("kept"));
}

#[test]
fn the_unix_socket_and_the_udp_port_stay() {
    let (setup, folder) = (Setup::new(), tempfile::tempdir().unwrap());
    let path = folder.path().join("socket");
    let mut server =
        Server::launch(setup.command(&format!("--device store:16M -s {}", path.display())));
    server.await_log("ready after");
    let old = UnixStream::connect(&path).unwrap();
    server.upgrade();
    for mut stream in [old, UnixStream::connect(&path).unwrap()] {
        let mut reply = [0; 4];
        stream.write_all(b"mn\r\n").and_then(|()| stream.read_exact(&mut reply)).unwrap();
        assert_eq!(&reply, b"MN\r\n");
    }
    server.stop();
    assert!(!path.exists());

    let mut server = setup.start("--device store -U -1");
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.connect(server.await_log("taking UDP").rsplit(' ').next().unwrap()).unwrap();
    socket.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    std::thread::scope(|scope| {
        let upgrader = scope.spawn(|| server.upgrade());
        while !upgrader.is_finished() {
            socket.send(b"\0\0\0\0\0\x01\0\0mn\r\n").unwrap();
            assert_eq!(socket.recv(&mut [0; 100]).unwrap(), 12);
        }
    });
}
