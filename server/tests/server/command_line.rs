//! The flags.

use std::fs;
use std::net::{SocketAddr, TcpStream};

use windrow_testkit::skip;

use crate::support::{Client, Server, Setup};

#[test]
fn with_no_device_it_keeps_a_file_for_its_port_and_names_it() {
    let setup = Setup::new();
    let mut server = setup.start("");
    let port = server.address().port();
    let path = setup.path(&format!("{port}.windrow"));
    server.await_log(path.to_str().unwrap());
    server.client().set("k", b"value");
    assert_eq!(fs::metadata(&path).unwrap().len(), 1 << 30);
    server.stop();
    // The file keeps its size, though a new one would now be larger.
    assert_eq!(setup.start(&format!("-p {port} -m 512")).client().get("k").unwrap(), b"value");
}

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
fn cores_are_pinned_one_to_a_cpu_and_lowered_to_those_allowed() {
    let mut server = Server::fresh("-t 1000 -m 1024");
    server.await_log("lowering -t from 1000");
    let threads = server.client().stat("threads") as usize;
    // A connection to each core makes sure that all have started.
    let _clients: Vec<_> =
        (0..=threads).map(|_| server.client()).map(|mut one| (one.ask("version"), one)).collect();
    let tasks = fs::read_dir(format!("/proc/{}/task", server.pid())).unwrap();
    let statuses =
        tasks.filter_map(|task| fs::read_to_string(task.unwrap().path().join("status")).ok());
    let cpu_of =
        |status: String| status_field(&status, "Cpus_allowed_list").parse::<usize>().unwrap();
    let cpus =
        statuses.filter(|status| status_field(status, "Name").starts_with("core-")).map(cpu_of);
    assert_eq!(cpus.collect::<std::collections::HashSet<_>>().len(), threads);
}

#[test]
fn root_becomes_the_user_that_it_is_given() {
    if !rustix::process::geteuid().is_root() {
        return skip("only root can change its user");
    }
    let server = Server::fresh("-u nobody --durability always");
    server.client().set("k", b"value");
    let status = fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
    for field in ["Uid", "Gid"] {
        assert!(status_field(&status, field).split('\t').all(|id| id == "65534"), "{status}");
    }
    server.stop();
    assert!(Setup::new().refusal("-p -1 -u no-such-user").contains("no user \"no-such-user\""));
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
        ("--cores 1000", "may not run on CPU 1000"),
        ("--device small:1M", "from 16 MiB"),
        ("--device .", "neither a regular file nor a block device"),
        ("--device absent/store", "No such file"),
        ("--durability sometimes", "always, periodic, shutdown"),
    ] {
        let message = setup.refusal(&format!("-p -1 {flags}"));
        assert!(message.contains(advice), "{flags}: {message}");
    }
}

fn status_field<'a>(status: &'a str, name: &str) -> &'a str {
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t")).unwrap()
}
