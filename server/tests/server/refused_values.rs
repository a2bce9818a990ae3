//! The value that a refused storage command declares is never run as commands. `|` stands for a
//! line end.

use crate::support::{Client, PATHS, Server, Setup, packet};

const BAD_FORMAT: &str = "CLIENT_ERROR bad command line format|";
const BAD_CHUNK: &str = "CLIENT_ERROR bad data chunk|";
const TOO_LARGE: &str = "SERVER_ERROR object too large for cache|";
/// With `-I 512k`, a value of these sizes is buffered, streamed and too large.
const SIZES: [usize; 3] = [100, 100_000, 600_000];

/// A value that deletes the key `victim` if any end of it is run.
fn hostile(bytes: usize) -> String {
    let commands = "\r\ndelete victim".repeat(bytes / 15 + 1);
    commands[commands.len() - bytes..].to_owned()
}

/// Sends the line, with `#` as the length, and then the value.
fn send(client: &mut Client, line: &str, declared_bytes: usize, value: &str) {
    let line = line.replace('#', &declared_bytes.to_string());
    // The server may close the connection before it has taken all of this.
    let request = format!("{line}\r\n{value}\r\nversion\r\n");
    let _ = std::io::Write::write_all(&mut client.stream(), request.as_bytes());
}

fn start(paths: &str) -> Server {
    let server = Server::fresh(&format!("-I 512k {paths}"));
    server.client().set("victim", b"alive");
    server
}

#[test]
fn a_value_of_a_known_length_is_skipped() {
    let long_key = "k".repeat(251);
    let server = start("");
    let mut client = server.client();
    for (line, reply) in [
        (&format!("set {long_key} 0 0 #")[..], BAD_FORMAT),
        (&format!("cas {long_key} 0 0 # 1"), BAD_FORMAT),
        (&format!("ms {long_key} #"), BAD_FORMAT),
        (&format!("set {long_key} 0 0 # noreply"), ""),
        ("add k x 0 #", BAD_FORMAT),
        ("replace k -1 0 #", BAD_FORMAT),
        ("append k 0 1.5 #", BAD_FORMAT),
        ("prepend k 0 99999999999999999999 #", BAD_FORMAT),
        ("cas k 0 0 #", BAD_FORMAT),
        ("cas k 0 0 # -1", BAD_FORMAT),
        ("cas k 0 0 # noreply", ""),
        ("ms k # F4294967296 q", BAD_FORMAT),
        ("ms k # T2147483648", "CLIENT_ERROR bad token in command line format|"),
        ("ms k # y", "CLIENT_ERROR invalid flag|"),
        ("ms k # c c", "CLIENT_ERROR duplicate flag|"),
        ("ms k # MZ", "CLIENT_ERROR invalid mode for ms M token|"),
        ("ms ! # b", "CLIENT_ERROR error decoding key|"),
        (&format!("ms k #{}", " P".repeat(18)), "CLIENT_ERROR options flags are too long|"),
        // memcached runs the values of the rest.
        ("ms k # -1", BAD_FORMAT),
        (" set k 0 0 #", "ERROR|"),
        ("SET k 0 0 #", "ERROR|"),
    ] {
        for bytes in SIZES {
            send(&mut client, line, bytes, &hostile(bytes));
            assert_eq!(client.replies(), reply, "{line}");
            assert_eq!(client.converse("get k victim|"), "VALUE victim 0 5|alive|END|", "{line}");
        }
    }
}

#[test]
fn a_key_with_a_space_ends_the_connection() {
    let server = start("");
    for (line, reply) in [
        ("set a key 0 0 #", BAD_FORMAT),
        ("add a long key 0 0 #", BAD_FORMAT),
        ("add a much longer key 0 0 #", BAD_FORMAT),
        ("cas a key 0 0 # 1", BAD_FORMAT),
        ("ms a key #", BAD_FORMAT),
        ("ms a 0 ! #", BAD_FORMAT),
        ("ms a 0 #", "CLIENT_ERROR invalid flag|"),
    ] {
        let mut client = server.client();
        send(&mut client, line, 30, &hostile(30));
        assert_eq!(client.rest(), reply.replace('|', "\r\n").as_bytes(), "{line}");
        assert!(server.client().get("victim").is_some(), "{line}");
    }
}

#[test]
fn the_next_command_follows_a_value_that_lacks_its_line_end() {
    for paths in PATHS {
        let server = start(paths);
        let mut client = server.client();
        for (bytes, reply) in SIZES.into_iter().zip([BAD_CHUNK, BAD_CHUNK, TOO_LARGE]) {
            // The byte after the declared length is right, or the one after that, or neither.
            for (line, reply, end) in [
                ("set k 0 0 #", reply, "xx"),
                ("set k 0 0 # noreply", "", "\rx"),
                ("ms k # q", reply, "x\n"),
                ("set k x 0 #", BAD_FORMAT, "\rx"),
                ("ms k # Fx", BAD_FORMAT, "x\n"),
            ] {
                send(&mut client, line, bytes, &format!("{}{end}get k victim", hostile(bytes)));
                let replies = format!("{reply}VALUE victim 0 5|alive|END|");
                assert_eq!(client.replies(), replies, "{line} of {bytes}");
            }
        }
    }
}

#[test]
fn a_value_that_is_refused_before_the_login_cannot_log_in() {
    let setup = Setup::new();
    std::fs::write(setup.path("users"), "ann:secret").unwrap();
    let server = setup.start("--device store:64M -I 512k -Y users");
    for line in ["add k 0 0 #", "set k x 0 #", "ms k # y"] {
        for bytes in SIZES {
            let value = format!("{}\r\nset k 0 0 10\r\nann secret", "x".repeat(bytes - 26));
            let mut client = server.client();
            send(&mut client, line, bytes, &value);
            client.send("quit\r\n");
            assert_eq!(client.rest(), b"CLIENT_ERROR unauthenticated\r\n".repeat(2), "{line}");
        }
    }
}

#[test]
fn a_refused_binary_value_is_skipped_or_ends_the_connection() {
    let server = start("");
    let deletes = |bytes: usize| packet(0x04, 0, 0, [b"", b"victim", b""]).repeat(bytes / 30);
    let quit = packet(0x17, 0, 0, [b"", b"", b""]);
    let mut endless = packet(0x01, 0, 0, [&[0; 8], b"k", &deletes(30)]);
    endless[8] = 0x40;
    for (request, status) in [
        (packet(0x01, 0, 0, [&[0; 8], b"k", &deletes(600_000)]), 0x03),
        (packet(0x03, 0, 0, [&[0; 8], b"k", &deletes(100_000)]), 0x01),
        (packet(0x50, 0, 0, [&[0; 8], b"k", &deletes(30)]), 0x81),
        (packet(0x01, 0, 0, [&[0; 8], &[b'k'; 251], &deletes(30)]), 0x04),
        (packet(0x01, 0, 0, [&[0; 4], b"k", &deletes(30)]), 0x04),
        (packet(0x1c, 0, 0, [&[0; 4], b"k", &deletes(30)]), 0x04),
        (endless, 0x04),
    ] {
        let mut client = server.client();
        client.send([request, quit.clone()].concat());
        assert_eq!(client.packet()[6..8], [0, status]);
        assert_eq!(client.rest(), b"");
        assert!(server.client().get("victim").is_some());
    }
}

#[test]
fn a_binary_value_is_not_run_by_a_server_that_speaks_only_text() {
    let server = start("-B ascii");
    let mut client = server.client();
    client.send(packet(0x01, 0, 0, [&[0; 8], b"k", b"\r\ndelete victim\r\n"]));
    assert_eq!(client.rest(), b"ERROR\r\n");
    assert!(server.client().get("victim").is_some());
}
