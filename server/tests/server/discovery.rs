//! `config get cluster`.

use rustix::process::Signal;

use crate::support::{Client, Server, Setup};

/// The version, and the nodes.
fn ask(client: &mut Client, line_end: &str) -> (u64, String) {
    client.send(format!("config get cluster{line_end}"));
    let len = client.line().strip_prefix("CONFIG cluster 0 ").unwrap().parse().unwrap();
    let value = String::from_utf8(client.bytes(len)).unwrap();
    assert_eq!([client.line(), client.line()], ["", "END"]);
    let (version, nodes) = value.strip_suffix('\n').unwrap().split_once('\n').unwrap();
    (version.parse().unwrap(), nodes.to_owned())
}

#[test]
fn the_list_is_reread_at_a_hangup_and_a_bad_one_changes_nothing() {
    let setup = Setup::new();
    let write = |text: &str| std::fs::write(setup.path("nodes"), text).unwrap();
    // The server tries to reach these, so they are closed ports of this host.
    write("\u{feff}localhost:1\r\n127.0.0.2:2\r\n");
    let mut server = setup.start("--device store:64M --cluster nodes");
    let mut client = server.client();
    let first = ask(&mut client, "\r\n");
    assert_eq!(first.1, "localhost||1 127.0.0.2|127.0.0.2|2");
    assert_eq!(ask(&mut client, "\n"), first);
    assert_eq!(
        client.converse("config get other|config get cluster x|config|"),
        "ERROR|".repeat(3)
    );

    write("localhost:1\nb\n");
    server.signal(Signal::HUP);
    assert!(server.await_log("keeping the list").contains("line 2"));
    assert_eq!(ask(&mut client, "\r\n"), first);

    write("c|127.0.0.3|3");
    server.signal(Signal::HUP);
    server.await_log("now at version");
    let (version, nodes) = ask(&mut client, "\r\n");
    assert!(version > first.0);
    assert_eq!(nodes, "c|127.0.0.3|3");
}

#[test]
fn without_a_list_the_command_is_unknown_and_a_bad_list_is_refused() {
    assert_eq!(Server::fresh("").client().ask("config get cluster"), "ERROR");
    let setup = Setup::new();
    std::fs::write(setup.path("nodes"), "a:port\n").unwrap();
    assert!(setup.refusal("-p -1 --device store:64M --cluster nodes").contains("nodes: line 1"));
    assert!(!setup.path("store").exists());
}
