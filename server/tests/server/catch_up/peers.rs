//! Which peers a returning node waits for.

use std::net::TcpListener;

use rustix::process::Signal;

use super::relay::Relay;
use super::{await_only, await_stat, delete_on, hits, pair, store};
use crate::support::{Fleet, Memcached, eventually};

#[test]
fn an_unreachable_node_is_waited_for_until_it_leaves_the_list() {
    let mut fleet = Fleet::running();
    store(&mut fleet.node(1).client(), "deleted untouched");
    fleet.kill(1);
    delete_on(&mut fleet, 2, "deleted");
    fleet.kill(3);
    fleet.start(1, "");
    let gone = fleet.address(3).to_string();
    assert!(fleet.node(1).await_log("stay hidden until").contains(&gone));
    await_stat(&mut fleet, 1, "catch_up_drops", 1);
    let mut own = fleet.node(1).client();
    assert_eq!((own.stat("peers_awaited"), hits(&mut own, "deleted untouched")), (1, "".into()));

    fleet.deploy("cluster.list", &[("192.0.2.3:11211\n", "")]);
    fleet.node(1).signal(Signal::HUP);
    await_only(&mut own, "deleted untouched", "untouched");
}

#[test]
fn a_node_is_known_by_its_store_and_not_by_its_address() {
    let mut fleet = Fleet::running();
    store(&mut fleet.node(1).client(), "deleted untouched");
    fleet.kill(1);
    delete_on(&mut fleet, 3, "deleted");
    fleet.kill(3);
    // Node 3's address leads to node 2 for a while.
    let relay = Relay::default();
    relay.forward(fleet.address(3), fleet.address(2));
    fleet.start(1, "");
    fleet.node(1).await_log("it has the store of");
    assert_eq!(hits(&mut fleet.node(1).client(), "deleted"), "");

    drop(relay);
    eventually("the address is free", || TcpListener::bind(fleet.address(3)).is_ok());
    fleet.start(3, &format!("-l {}", fleet.address(4)));
    await_only(&mut fleet.node(1).client(), "deleted untouched", "untouched");

    fleet.kill(1);
    delete_on(&mut fleet, 3, "untouched");
    fleet.deploy("cluster.list", &[("192.0.2.3", "192.0.2.4")]);
    fleet.start(1, "");
    await_stat(&mut fleet, 1, "catch_up_drops", 1);
}

#[test]
fn servers_that_keep_no_record_are_logged_and_not_waited_for() {
    let Some(memcached) = Memcached::with("-t 1") else { return };
    let mut fleet = Fleet::new();
    let other = memcached.address().to_string();
    fleet.deploy("cluster.list", &[("192.0.2.3:11211", &other)]);
    fleet.start(2, "");
    fleet.start(1, "");
    await_stat(&mut fleet, 1, "peers_in_contact", 1);
    store(&mut fleet.node(1).client(), "untouched");
    fleet.kill(1);
    fleet.stop(2);
    fleet.catches_up = false;
    fleet.start(2, "");
    fleet.catches_up = true;
    fleet.start(1, "");
    for address in [other, fleet.address(2).to_string()] {
        fleet.node(1).await_log(&format!("{address} keeps no record of changes"));
    }
    await_only(&mut fleet.node(1).client(), "untouched", "untouched");
    assert_eq!(fleet.node(1).client().stat("peers_out_of_contact"), 0);
}

#[test]
fn clients_that_use_up_the_connections_do_not_keep_a_peer_out() {
    let mut fleet = pair("-c 3");
    store(&mut fleet.node(1).client(), "deleted untouched");
    fleet.kill(1);
    let mut clients = Vec::new();
    eventually("three clients are in", || {
        let mut client = fleet.node(2).client();
        if client.ask("delete deleted") == "NOT_FOUND" {
            clients.push(client);
        }
        clients.len() == 3
    });
    let mut surplus = fleet.node(2).client();
    assert_eq!(surplus.ask("get k"), "ERROR Too many open connections");
    assert_eq!(surplus.line_unless_closed(), None);
    fleet.start(1, "");
    await_only(&mut fleet.node(1).client(), "deleted untouched", "untouched");
}
