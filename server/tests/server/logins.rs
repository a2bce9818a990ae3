//! `-Y` and `-S`.

use crate::support::{Client, Server, Setup, eventually, packet};

fn start(setup: &Setup, users: &[u8], flags: &str) -> Server {
    std::fs::write(setup.path("users"), users).unwrap();
    let mut command = setup.command(&format!("-p -1 --device store:64M -vv {flags}"));
    command.env("MEMCACHED_SASL_PWDB", "users");
    Server::spawn(command)
}

/// A binary request's status, and the body of its reply.
fn ask(client: &mut Client, opcode: u8, body: [&[u8]; 3]) -> (u8, String) {
    client.send(packet(opcode, 0, 0, body));
    let reply = client.packet();
    (reply[7], String::from_utf8_lossy(&reply[24..]).into_owned())
}

#[test]
fn nothing_works_before_a_login_and_no_password_is_logged() {
    let setup = Setup::new();
    let server = start(&setup, b"ann:first secret\nbo:sec:ond\n", "-Y users");
    let mut client = server.client();
    assert_eq!(client.converse("set x 0 0 16|ann first secret|set k 0 0 1|v|"), "STORED|STORED|");

    let mut stranger = server.client();
    for request in [
        "get k",
        "mg k v",
        "stats",
        "version",
        "flush_all",
        "lru_crawler metadump all",
        "delete k",
        "ms k 1\r\nx",
        "add j 0 0 1\r\nx",
    ] {
        assert_eq!(stranger.ask(request), "CLIENT_ERROR unauthenticated", "{request}");
    }
    assert_eq!(stranger.store("append k 0 0", &[b'x'; 200_000]), "CLIENT_ERROR unauthenticated");
    assert_eq!(
        [16_385, 200_000].map(|bytes| stranger.store("set k 0 0", &vec![b'x'; bytes])),
        ["CLIENT_ERROR auth token too long"; 2]
    );
    assert_eq!(stranger.store("set k 0 0", b"ann"), "CLIENT_ERROR bad authentication token format");
    for wrong in ["ann first", "ann ", "bo first secret", "annf irst secret", " "] {
        assert_eq!(
            stranger.store("set k 0 0", wrong.as_bytes()),
            "CLIENT_ERROR authentication failure"
        );
    }
    // What follows a login in the same packet is judged by its outcome.
    stranger.send("set x 0 0 4\r\nbo x\r\nget k\r\n");
    assert_eq!([stranger.line(), stranger.line()][1], "CLIENT_ERROR unauthenticated");
    assert_eq!(
        stranger.converse("set x 0 0 10 noreply|bo sec:ond|get k x|"),
        "STORED|VALUE k 0 1|v|END|"
    );
    assert_eq!((client.stat("auth_cmds"), client.stat("auth_errors")), (9, 7));

    // As in memcached, -Y alone leaves the binary protocol out.
    let mut binary = server.client();
    binary.send([&packet(0x00, 0, 0, [b"", b"k", b""])[..], b"\r\n"].concat());
    assert_eq!(binary.line(), "CLIENT_ERROR unauthenticated");
    assert!(!server.whole_log().contains("secret"));
}

#[test]
fn sasl_plain_logs_in_on_the_binary_protocol() {
    let setup = Setup::new();
    let server = start(&setup, b"ann:secret", "-S");
    let mut client = server.client();
    let refused = (0x20, "Auth failure.".to_owned());
    assert_eq!(ask(&mut client, 0x20, [b"", b"", b""]), (0, "PLAIN".to_owned()));
    assert_eq!(ask(&mut client, 0x0b, [b"", b"", b""]).0, 0);
    assert_eq!(ask(&mut client, 0x00, [b"", b"k", b""]), refused);
    assert_eq!(ask(&mut client, 0x01, [&[0; 8], b"k", b"ann secret"]), refused);
    assert_eq!(ask(&mut client, 0x21, [b"", b"CRAM-MD5", b"\0ann\0secret"]), refused);
    assert_eq!(ask(&mut client, 0x21, [b"", b"PLAIN", &[0; 100_000]]), refused);
    assert_eq!(
        ask(&mut client, 0x21, [b"", b"PLAIN", b"ann\0ann\0secret"]),
        (0, "Authenticated".to_owned())
    );
    assert_eq!(ask(&mut client, 0x00, [b"", b"k", b""]).0, 1);
    assert_eq!(ask(&mut client, 0x21, [b"", b"PLAIN", b"\0ann\0wrong"]), refused);
    assert_eq!(ask(&mut client, 0x00, [b"", b"k", b""]), refused);
}

#[test]
fn a_sasl_file_may_have_realms_and_remarks_and_needs_no_signal() {
    let setup = Setup::new();
    let host = rustix::system::uname().nodename().to_str().unwrap().to_owned();
    let text = format!(
        "# users\nthe app\napp@{host}:a\nweb@{host}.example:b\nfar@not-{host}:c\nbo b:d:e\n"
    );
    let mut server = start(&setup, text.as_bytes(), "-S");
    server.await_log("line 2 of");
    let logs_in = |name: &str, password: &str| {
        let login = format!("\0{name}\0{password}");
        ask(&mut server.client(), 0x21, [b"", b"PLAIN", login.as_bytes()]).0 == 0
    };
    for (name, password, is_admitted) in [
        ("app", "a", true),
        (&format!("app@{host}"), "a", true),
        ("app", "b", false),
        ("web", "b", true),
        ("far", "c", false),
        ("bo b", "d:e", true),
        ("bo b", "d", false),
    ] {
        assert_eq!(logs_in(name, password), is_admitted, "{name} {password}");
    }
    std::fs::write(setup.path("users"), "app:new").unwrap();
    eventually("the file is read again", || logs_in("app", "new"));
    assert!(!logs_in("app", "a"));
}

#[test]
fn a_file_of_users_is_read_however_it_was_saved_and_never_quoted() {
    let setup = Setup::new();
    let text = "\u{feff}ann:sécret \r\n\r\nbo:two\r\n";
    let wide: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &wide] {
        let server = start(&setup, bytes, "-Y users");
        // To memcached, the space is part of the password.
        for login in ["ann sécret", "ann sécret "] {
            assert_eq!(server.client().store("set x 0 0", login.as_bytes()), "STORED");
        }
    }
    start(&setup, b"# none yet\n", "-Y users").await_log("names no user");
    for (text, advice) in
        [("ann:one\nhunter2\n", "line 2 of"), ("ann:\n", "line 1"), ("\0\0a:hunter2", "no sasldb")]
    {
        std::fs::write(setup.path("users"), text).unwrap();
        let message = setup.refusal("-p -1 -Y users");
        assert!(message.contains(advice) && !message.contains("hunter2"), "{message}");
    }
}

#[test]
fn a_password_that_is_not_utf_8_logs_in_with_exactly_its_bytes() {
    let setup = Setup::new();
    for mark in [&b""[..], b"\xef\xbb\xbf"] {
        // In Latin-1 the last byte is a no-break space, which must not be trimmed.
        let server = start(&setup, &[mark, b"ann:s\xe9cret\xa0\r\n"].concat(), "-Y users");
        let log_in = |login: &[u8]| server.client().store("set x 0 0", login);
        assert_eq!(log_in(b"ann s\xe9cret\xa0"), "STORED");
        for other in [
            "ann sécret\u{a0}".as_bytes(),
            "ann s\u{fffd}cret\u{fffd}".as_bytes(),
            b"ann s\xe9cret",
        ] {
            assert_eq!(log_in(other), "CLIENT_ERROR authentication failure");
        }
        // The tools read the same file as a client's login.
        setup.run(&format!("dump {} --from-login users", server.address()));
    }
}
