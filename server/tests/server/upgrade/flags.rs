//! An upgrade reads the config file again.

use std::fs;
use std::net::TcpListener;

use crate::support::{Client, Server, Setup, noise};

fn configure(setup: &Setup, flags: &str) {
    fs::write(setup.path("conf"), flags.replace(", ", "\n")).unwrap();
}

fn start(setup: &Setup, flags: &str) -> Server {
    configure(setup, flags);
    setup.start("--config conf")
}

#[test]
fn flags_that_could_not_start_leave_the_old_server_serving() {
    let (setup, usual) = (Setup::new(), "--device store:128M, -m 32, -t 1, -M");
    let mut server = start(&setup, usual);
    let mut client = server.client();
    client.set("k", b"value");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = format!("-l 127.0.0.1,{}", taken.local_addr().unwrap());
    for (more, cause) in [
        ("--no-such-flag", "line 5"),
        ("-Z, -o ssl_chain_cert=absent.pem", "absent.pem"),
        ("-Y absent", "absent"),
        ("--cluster absent", "list of nodes"),
        (&taken, "cannot listen on"),
        ("-s absent/socket", "cannot listen at"),
        ("--device other:16M", "the devices or their sizes have changed"),
        ("-m 12", "too low"),
        ("-m 28", "-M gives up no keys"),
        ("-m 128, -I 60m", "lower -I"),
    ] {
        configure(&setup, &format!("{usual}, {more}"));
        let line = server.try_upgrade();
        assert!(line.contains("not upgraded") && line.contains(cause), "{more}: {line}");
        assert_eq!(client.get("k").unwrap(), b"value");
    }
    for (flags, cause) in [
        ("--device store:256M", "their sizes"),
        ("-m 32", "the devices"),
        ("--device store, --tenants", "--tenants"),
    ] {
        configure(&setup, flags);
        assert!(server.try_upgrade().contains(cause), "{flags}");
    }
    assert!(!setup.path("other").exists());
    configure(&setup, usual);
    server.upgrade();
    assert_eq!(client.get("k").unwrap(), b"value");
}

#[test]
fn new_flags_take_effect_and_an_index_of_another_size_is_rebuilt() {
    let setup = Setup::new();
    let mut server = start(&setup, "--device store:256M, -m 40, -t 1, --start-empty");
    let (mut client, mut uploader, large) = (server.client(), server.client(), noise(1, 900_000));
    client.set("k", b"value");
    uploader.send([b"set large 0 0 900000\r\n", &large[..500_000]].concat());
    let capacity = client.stat("index_capacity");

    configure(
        &setup,
        "--device store, -m 64, -t 2, -I 100k, --net uring, --backend aio, --start-empty",
    );
    assert!(server.try_upgrade().ends_with("the index was rebuilt"));
    let stats = client.stats();
    assert_eq!(["net_backend", "io_backend"].map(|name| &stats[name]), ["uring", "aio"]);
    assert!(client.stat("index_capacity") > capacity);
    assert_eq!(client.get("k").unwrap(), b"value");
    // A request keeps the limit that it began under.
    uploader.send([&large[500_000..], b"\r\n"].concat());
    assert_eq!(uploader.line(), "STORED");
    assert!(client.get("large").as_ref() == Some(&large));
    assert!(uploader.store("set other 0 0", &large).contains("too large"));
}

#[test]
fn a_connection_ends_if_the_new_flags_would_not_have_let_it_in() {
    let setup = Setup::new();
    let mut server = start(&setup, "--device store:16M, -l 127.0.0.1,127.0.0.2");
    let connect = |host| Client::connect(([127, 0, 0, host], server.address().port()).into());
    let (mut first, mut second, port) = (connect(1), connect(2), server.address().port());
    second.set("k", b"value");
    configure(&setup, "--device store:16M, -l 127.0.0.1,127.0.0.3");
    server.upgrade();
    assert_eq!((first.get("k").unwrap(), second.rest()), (b"value".to_vec(), Vec::new()));
    assert!(Client::connect(([127, 0, 0, 3], port).into()).get("k").is_some());

    fs::write(setup.path("users"), "ann:secret").unwrap();
    configure(&setup, "--device store:16M, -l 127.0.0.1, -Y users");
    server.upgrade();
    assert_eq!(first.rest(), b"");
}

#[test]
fn the_default_store_and_a_store_that_lacks_a_drive_go_on() {
    let setup = Setup::new();
    let drives = "--device a:16M --device b:16M --device c:16M";
    setup.start(drives).stop();
    fs::remove_file(setup.path("c")).unwrap();
    for flags in ["-m 30", drives] {
        let mut server = setup.start(flags);
        let mut client = server.client();
        (0..20).for_each(|key| client.set(&key.to_string(), b"value"));
        (0..2).for_each(|_| server.upgrade());
        assert!((0..20).all(|key| client.get(&key.to_string()).is_some()));
    }
}
