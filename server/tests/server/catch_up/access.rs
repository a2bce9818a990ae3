//! The shared secret, with logins, tenants and TLS.

use std::fs;

use rustix::process::Signal;

use super::{await_only, await_stat, hits, pair, store};
use crate::support::{Admin, Client, Fleet, Login, TENANTS, TLS, TOKEN, make_certificates};

const SECRET: &str = "--cluster-secret secret";

/// A fleet that is to have two nodes, with a secret, a password file and an admin token.
fn with_files() -> Fleet {
    let fleet = Fleet::new();
    fleet.deploy("cluster.list", &[("192.0.2.3:11211\n", "")]);
    for (name, text) in [("secret", "0123456789abcdef"), ("users", "ann:pw"), ("token", TOKEN)] {
        fs::write(fleet.setup().path(name), text).unwrap();
    }
    fleet
}

fn log_in(fleet: &mut Fleet, number: usize) -> Client {
    Login("ann".into(), "pw".into()).connect(fleet.node(number))
}

#[test]
fn with_logins_only_a_node_that_has_the_secret_can_read_the_record() {
    let flags = format!("-Y users {SECRET}");
    let mut fleet = with_files().with_nodes(&[1, 2], &flags);
    store(&mut log_in(&mut fleet, 1), "deleted untouched");
    fleet.kill(1);
    let mut client = log_in(&mut fleet, 2);
    assert_eq!(client.ask("delete deleted"), "NOT_FOUND");

    // These are a question for the whole record, a greeting, and a proof of zeros.
    let (question, proof) =
        ("windrow_peer 02010000000000", format!("windrow_peer 01{}", "00".repeat(35)));
    for mut client in [client, fleet.node(2).client()] {
        assert_eq!(client.ask(question), "CLIENT_ERROR permission denied");
        assert_eq!(client.ask("windrow_peer zz"), "CLIENT_ERROR bad command line format");
        let len = client.ask("windrow_peer 00").strip_prefix("PEER ").unwrap().parse().unwrap();
        client.bytes(len);
        assert_eq!(client.ask(question), "CLIENT_ERROR permission denied");
        client.send(format!("{proof}\r\n{question}\r\n"));
        assert_eq!(client.rest(), b"PEER 1\r\n\x02");
    }

    fs::write(fleet.setup().path("other"), "another-secret-altogether").unwrap();
    fleet.start(1, "-Y users --cluster-secret other");
    fleet.node(1).await_log("it has another secret");
    let mut own = log_in(&mut fleet, 1);
    assert_eq!(hits(&mut own, "deleted untouched"), "");
    fs::write(fleet.setup().path("other"), "\u{feff}0123456789abcdef\r\n").unwrap();
    fleet.node(1).signal(Signal::HUP);
    await_only(&mut own, "deleted untouched", "untouched");
}

#[test]
fn a_node_that_needs_a_secret_and_has_none_says_so_and_keeps_no_record() {
    let mut fleet = with_files();
    for flags in ["-Y users", "-X"] {
        fleet.start(1, flags);
        assert!(fleet.node(1).await_log("does not catch up").contains("--cluster-secret"));
        assert_eq!(fleet.node(1).client().ask("windrow_peer 00"), "ERROR");
        fleet.kill(1);
    }
    fs::write(fleet.setup().path("secret"), "short").unwrap();
    let refusal = fleet.setup().refusal(&format!("-p -1 --cluster cluster.list {SECRET}"));
    assert!(refusal.contains("16 or more") && !refusal.contains("short"), "{refusal}");
}

#[test]
fn peers_get_through_tls_with_certificates_and_a_port_for_the_binary_protocol() {
    let mut fleet = with_files();
    let Some(()) = make_certificates(fleet.setup()) else { return };
    for options in ["", ",ssl_ca_cert=ca.pem,ssl_verify_mode=2 -B binary"] {
        let plain = |fleet: &Fleet, number| fleet.address(number + 30);
        let start = |fleet: &mut Fleet, number| {
            let address = format!("notls:proto[ascii]:{}:21312", plain(fleet, number).ip());
            fleet.start(number, &format!("{TLS}{options} {SECRET} -l {address}"));
            Client::connect((plain(fleet, number).ip(), 21312).into())
        };
        let (mut stand_in, mut own) = (start(&mut fleet, 2), start(&mut fleet, 1));
        fleet.node(1).await_log("in contact with");
        store(&mut own, "deleted untouched");
        fleet.kill(1);
        assert_eq!(stand_in.ask("delete deleted"), "NOT_FOUND");
        await_only(&mut start(&mut fleet, 1), "deleted untouched", "untouched");
        [1, 2].into_iter().for_each(|number| fleet.kill(number));
    }
}

#[test]
fn changes_go_to_the_tenant_of_the_same_name() {
    let flags = format!("{TENANTS} {SECRET}");
    let mut fleet = with_files().with_nodes(&[1, 2], &flags);
    // The tenants have other ids on each node.
    let mut create = |number, names: [&str; 3]| {
        let admin = Admin::of(fleet.node(number));
        names.map(|name| admin.create(name, "4M"))
    };
    let (own, [flushing, deleting, _]) = (create(1, ["a", "b", "c"]), create(2, ["c", "a", "d"]));
    own.iter().for_each(|login| store(&mut login.connect(fleet.node(1)), "key other"));
    fleet.kill(1);
    let mut deleting = deleting.connect(fleet.node(2));
    assert_eq!(deleting.ask("delete key"), "NOT_FOUND");
    assert_eq!(deleting.ask("windrow_peer 00"), "CLIENT_ERROR permission denied");
    assert_eq!(flushing.connect(fleet.node(2)).ask("flush_all"), "OK");
    fleet.kill(2);
    fleet.start(2, &flags);
    fleet.start(1, &flags);
    for (login, kept) in own.iter().zip(["other", "key other", ""]) {
        await_only(&mut login.connect(fleet.node(1)), "key other", kept);
    }
    let metrics = Admin::of(fleet.node(1)).request("GET /metrics", Some(TOKEN), "").1;
    assert!(metrics.contains("windrow_catch_up_drops_total 1\n"), "{metrics}");

    fleet.kill(1);
    Admin::of(fleet.node(2)).call("POST /v1/tenants/a/flush", serde_json::Value::Null);
    fleet.start(1, &flags);
    fleet.node(1).await_log("caught up");
    for (login, kept) in own.iter().zip(["", "key other"]) {
        await_only(&mut login.connect(fleet.node(1)), "key other", kept);
    }
}

#[test]
fn a_secret_counts_without_logins_too() {
    let mut fleet = pair("");
    fs::write(fleet.setup().path("secret"), "0123456789abcdef").unwrap();
    fleet.kill(2);
    await_stat(&mut fleet, 1, "peers_in_contact", 0);
    fleet.start(2, SECRET);
    fleet.node(2).await_log("it has another secret");
    assert_eq!(fleet.node(1).client().stat("peers_in_contact"), 0);
}
