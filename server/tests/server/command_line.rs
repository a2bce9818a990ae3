//! The flags.

use std::fs;
use std::net::{SocketAddr, TcpStream};

use rustix::process::Signal;

use crate::support::{Client, Server, Setup, packet};

#[test]
fn it_listens_on_loopback_unless_told_where() {
    let at = |host: [u8; 4], server: &Server| SocketAddr::from((host, server.address().port()));
    let server = Server::fresh("");
    assert!(TcpStream::connect(at([127, 0, 0, 2], &server)).is_err());
    let server = Server::fresh("-l 127.0.0.2,127.0.0.3 -l 127.0.0.4");
    for last in 2..=4 {
        Client::connect(at([127, 0, 0, last], &server)).set("k", b"value");
    }
}

#[test]
fn each_address_may_have_its_own_protocol() {
    let server = Server::fresh(
        "-B ascii -l 127.0.0.1;proto[binary]:tag[a]:127.0.0.2,proto[negotiating]:tag_b_:127.0.0.3,",
    );
    let client = |last| Client::connect(([127, 0, 0, last], server.address().port()).into());
    let binary_version = [&packet(0x0b, 0, 0, [b"", b"", b""])[..], b"\r\n"].concat();
    for (last, reply_start) in [(1, b'E'), (2, 0x81), (3, 0x81)] {
        let mut client = client(last);
        client.send(&binary_version);
        assert_eq!(client.bytes(1), [reply_start], "127.0.0.{last}");
    }
    assert!(client(3).ask("version").starts_with("VERSION"));
    let mut text = client(2);
    text.send("version\r\n".repeat(3));
    assert!(!text.rest().starts_with(b"VERSION"));
}

#[test]
fn stray_words_are_ignored_but_a_subcommand_never_starts_a_server() {
    let setup = Setup::new();
    fs::write(setup.path("conf"), "-c 7 >> /var/log/memcached.log\n").unwrap();
    for (start, words) in [
        ("-m 80 >> LOG 2>&1", r#"[">>", "LOG", "2>&1"]"#),
        ("memcached --memory-lim 80 --verbose=2 yes", r#"["memcached", "yes"]"#),
        ("--config conf -m 80", r#"[">>", "/var/log/memcached.log"]"#),
    ] {
        let mut server = Server::spawn(setup.command(&format!("{start} -p -1 --device store:16M")));
        assert!(server.await_log("no flags").ends_with(words), "{start}");
        assert_eq!(server.client().stat("memory_limit_bytes"), 80 << 20);
    }
    for (words, advice) in [
        ("chekc -p -1", "for `windrow check`"),
        ("-p -1 resize", "before the flags"),
        ("-p -1 help", "before the flags"),
        ("verify -p -1", "lists the subcommands"),
    ] {
        let message = setup.refusal(&format!("{words} --device new:16M"));
        assert!(message.contains(advice) && !setup.path("new").exists(), "{message}");
    }
}

#[test]
fn bad_flags_are_refused_with_the_way_out() {
    let setup = Setup::new();
    let server = Server::fresh("");
    for (flags, advice) in [
        ("-p 70000", "1 to 65535"),
        (&format!("-p {}", server.address().port()), "change -l or -p"),
        ("-m 2", "raise it by"),
        ("-m lots", "is not a size"),
        ("-t 0", "from 1 to"),
        ("-I 10", "1k to 512m"),
        ("-I 8m --device store:16M", "lower -I"),
        ("-I 33m", "more than half of -m"),
        ("-p 0", "nothing to listen on"),
        ("-U 65536", "1 to 65535"),
        ("-c 0", "from 1 to"),
        ("-R 0", "from 1 to"),
        ("-f 1", "above 1"),
        ("-a 0778", "in octal"),
        ("-B meta", "auto, ascii, binary"),
        ("-q", "unexpected argument"),
        ("-o modern,no_such_thing", "no such option"),
        ("-o idle_timeout", "whole seconds"),
        ("-o ext_path=file", "a size with its unit"),
        ("-o ext_path=file:64", "a size with its unit"),
        ("-S", "name:password lines in MEMCACHED_SASL_PWDB"),
        ("-Y passwords", "/passwords: No such file"),
        ("-Z", "add -o ssl_chain_cert"),
        ("-Z -o ssl_chain_cert=absent.pem", "/absent.pem: No such file"),
        ("-o ssl_key=key.pem", "no effect without -Z"),
        ("-Z -o ssl_verify_mode=7", "2 (require)"),
        ("--tenants -U 21211", "UDP has neither logins nor TLS"),
        ("-l mtls:127.0.0.1", "needs -Z"),
        ("-l proto[ascii]:127.0.0.1 -S", "leave proto[] out"),
        ("-l 127.0.0.1,proto[ascii]:127.0.0.1", "in two ways"),
        ("-S -B ascii", "leave -B out"),
        ("--tenants -M", "cannot be used with"),
        ("--tenants --admin 127.0.0.1:0", "needs a token"),
        ("--admin nowhere", "give --admin a HOST:PORT"),
        ("-o drop_privileges", "does not filter"),
        ("--config absent.conf", "cannot read absent.conf"),
        ("--cores 1000", "may not run on CPU 1000"),
        ("--device small:1M", "from 16 MiB"),
        ("--device .", "neither a regular file nor a block device"),
        ("--device absent/store", "No such file"),
        ("--durability sometimes", "always, consistent, periodic, shutdown"),
    ] {
        let message = setup.refusal(&format!("-p -1 {flags}"));
        assert!(message.contains(advice), "{flags}: {message}");
    }
}

#[test]
fn grafanas_flags_work_though_each_shares_an_argument_with_its_value() {
    let setup = Setup::new();
    let mut command = setup.command("-p -1 --device store:64M");
    command.args(["-m 1024", "--extended=modern,track_sizes", "-I 5m", "-c 16384", "-v"]);
    // Root heeds the flag, and needs a user that exists.
    command.arg(if rustix::process::geteuid().is_root() { "-u 65534" } else { "-u 11211" });
    let mut server = Server::spawn(command);
    let mut client = server.client();
    client.set("k", &vec![1; 4 << 20]);
    assert_eq!(
        ["memory_limit_bytes", "max_connections"].map(|name| client.stat(name)),
        [1 << 30, 16384]
    );
    server.await_log("-o modern");
}

#[test]
fn long_forms_are_taken_and_tuning_is_ignored_in_one_line() {
    let mut server = Server::fresh(
        "--memory-limit=80 --conn-limit=9 --threads=1 --max-item-size=2m --listen=127.0.0.1 \
         --udp-port=0 --unix-mask=0700 --listen-backlog=8 --protocol=ascii --max-reqs-per-event=1 \
         --disable-cas --disable-evictions --disable-flush-all --enable-shutdown --disable-dumping \
         --verbose --slab-growth-factor=1.1 -n 72 -Lk -o hashpower=20, -o slab_sizes=100-200",
    );
    let mut client = server.client();
    assert_eq!(
        ["memory_limit_bytes", "max_connections"].map(|name| client.stat(name)),
        [80 << 20, 9]
    );
    assert!(server.await_log("ignoring").ends_with("-f, -n, -L, -k, -o hashpower, -o slab_sizes"));
}

#[test]
fn flags_reach_the_commands_that_they_govern() {
    let usual = Server::fresh("");
    assert_eq!(usual.client().ask("flush_all"), "OK");
    assert_eq!(usual.client().ask("shutdown"), "SERVER_ERROR: shutdown not enabled");

    let mut server = Server::fresh("-C -F -A -R 1");
    let mut client = server.client();
    assert_eq!(
        client.converse("set k 0 0 1|a|flush_all|gets k|"),
        "STORED|CLIENT_ERROR flush_all not allowed|VALUE k 0 1 0|a|END|"
    );
    client.send("shutdown\r\n");
    server.await_log("stopped cleanly");
}

#[test]
fn help_version_and_licence_are_printed() {
    let setup = Setup::new();
    assert!(setup.run("-h").contains("--unix-socket"));
    assert_eq!(setup.run("-V"), concat!("windrow ", env!("CARGO_PKG_VERSION"), "\n"));
    assert!(setup.run("-i").contains("Apache-2.0"));
}

#[test]
fn a_memory_file_places_the_store_and_sigusr1_keeps_it() {
    let (setup, flags) = (Setup::new(), "-e memory_file --durability shutdown");
    fs::write(setup.path("memory_file"), "memcached's").unwrap();
    let server = setup.start(flags);
    server.signal(Signal::HUP);
    server.client().set("k", b"value");
    assert!(server.stop_with(Signal::USR1).success());
    assert!(setup.path("memory_file.windrow").exists());
    assert_eq!(fs::read(setup.path("memory_file")).unwrap(), b"memcached's");
    assert_eq!(setup.start(flags).client().get("k").unwrap(), b"value");
}

#[test]
fn a_config_file_gives_flags_that_the_command_line_overrides() {
    let setup = Setup::new();
    let text = "\u{feff}# memcached\r\n-d\r\nlogfile log\r\n\r\n -m  80 # RAM\r\n-c 7\r\n\
        -p 11211\r\n--device store:64M";
    fs::write(setup.path("conf"), text).unwrap();
    let server = setup.start("--config conf -c 9");
    let stats =
        ["memory_limit_bytes", "max_connections", "pid"].map(|name| server.client().stat(name));
    assert_eq!(stats, [80 << 20, 9, server.pid().into()]);

    fs::write(setup.path("conf"), "-m 64\n-c many\n").unwrap();
    assert!(setup.refusal("--config conf").contains("conf: line 2: invalid value 'many'"));
}
