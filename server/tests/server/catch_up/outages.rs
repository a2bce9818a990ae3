//! The kinds of outage, and what a node serves until it has caught up.

use std::time::Duration;

use rustix::process::Signal;

use super::relay::{Relay, own_list, with_a_relay};
use super::{await_only, await_stat, delete_on, hits, pair, store};
use crate::support::{Fleet, eventually};

#[test]
fn items_are_hidden_and_not_erased_until_the_answers_are_in() {
    let mut fleet = pair("");
    let mut own = fleet.node(1).client();
    store(&mut own, "deleted untouched replaced counter touched");
    own.set("large", &[7; 200_000]);
    fleet.kill(1);
    delete_on(&mut fleet, 2, "deleted");
    fleet.node(2).signal(Signal::STOP);
    // A crash while catching up does not forget the outage before it.
    fleet.start(1, "");
    store(&mut fleet.node(1).client(), "filler");
    fleet.kill(1);
    fleet.start(1, "");

    let mut own = fleet.node(1).client();
    assert_eq!((own.stat("catch_up_hiding"), own.stat("curr_items")), (1, 7));
    assert_eq!(
        own.converse(
            "get deleted untouched large|mg untouched v|incr counter 1|touch touched 100|\
             add replaced 0 0 1|2|lru_crawler mgdump all|get replaced|"
        ),
        "END|EN|NOT_FOUND|NOT_FOUND|STORED|mg replaced|EN|VALUE replaced 0 1|2|END|"
    );
    fleet.node(1).await_log("stay hidden until this node hears from");
    fleet.node(2).signal(Signal::CONT);
    // A change that has missed a hidden item would be lost if that came back.
    let keys = "deleted untouched replaced counter touched large";
    await_only(&mut own, keys, "untouched replaced large");
    assert_eq!(own.get("replaced").unwrap(), b"2");
}

#[test]
fn a_paused_node_catches_up_before_it_answers_what_has_waited_in_its_sockets() {
    let mut fleet = pair("");
    let mut waiting = fleet.node(1).client();
    store(&mut waiting, "deleted untouched");
    let mut given_up = [fleet.node(1).client(), fleet.node(1).client()];
    given_up[0].stats();
    fleet.node(1).signal(Signal::STOP);
    await_stat(&mut fleet, 2, "peers_out_of_contact", 1);
    // These clients time out, and go on with the stand-in.
    let late = fleet.node(1).client();
    for (mut client, key) in given_up.into_iter().chain([late]).zip(["a", "b", "c"]) {
        client.send(format!("set {key} 0 0 3\r\nold\r\n"));
        delete_on(&mut fleet, 2, key);
    }
    delete_on(&mut fleet, 2, "deleted");
    waiting.send("get deleted\r\n");

    fleet.node(1).signal(Signal::CONT);
    assert_eq!(waiting.line(), "END");
    eventually("the sets have been carried out", || {
        assert_eq!(hits(&mut waiting, "a b c"), "");
        waiting.stat("cmd_set") == 5
    });
    await_only(&mut waiting, "a b c deleted untouched", "untouched");
}

/// Node 1 reaches the others, and they reach it, only through the relay.
fn behind_a_relay(nodes: &[usize]) -> (Fleet, Relay) {
    with_a_relay(nodes, |pair| pair.contains(&1))
}

#[test]
fn a_node_that_is_cut_off_from_several_hides_its_items_and_they_do_not() {
    let (mut fleet, relay) = behind_a_relay(&Fleet::NODES);
    let (mut own, mut other) = (fleet.node(1).client(), fleet.node(2).client());
    store(&mut own, "deleted untouched");
    store(&mut other, "theirs");
    relay.cut(true);
    delete_on(&mut fleet, 2, "deleted");
    fleet.node(1).await_log("is cut off");
    await_stat(&mut fleet, 2, "peers_out_of_contact", 1);
    assert_eq!(hits(&mut own, "deleted untouched"), "");
    await_only(&mut other, "theirs", "theirs");
    relay.cut(false);
    await_only(&mut own, "deleted untouched", "untouched");
}

#[test]
fn two_nodes_that_lose_each_other_keep_serving_and_both_catch_up() {
    let (mut fleet, relay) = behind_a_relay(&[1, 2]);
    store(&mut fleet.node(1).client(), "first kept");
    store(&mut fleet.node(2).client(), "second also");
    relay.cut(true);
    for (number, keys) in [(1, "first kept"), (2, "second also")] {
        await_stat(&mut fleet, number, "peers_out_of_contact", 1);
        await_only(&mut fleet.node(number).client(), keys, keys);
    }
    delete_on(&mut fleet, 2, "first");
    delete_on(&mut fleet, 1, "second");
    // A node that no client has reached for a while asks before it answers a new one.
    std::thread::sleep(Duration::from_millis(600));
    relay.cut(false);
    await_only(&mut fleet.node(1).client(), "first kept", "kept");
    await_only(&mut fleet.node(2).client(), "second also", "also");
}

#[test]
fn a_node_that_has_lost_one_peer_catches_up_although_that_has_restarted_meanwhile() {
    let (mut fleet, relay) = with_a_relay(&Fleet::NODES, |pair| !pair.contains(&3));
    relay.cut(true);
    await_stat(&mut fleet, 1, "peers_out_of_contact", 1);
    store(&mut fleet.node(1).client(), "deleted kept");
    delete_on(&mut fleet, 2, "deleted");
    fleet.kill(2);
    fleet.start(2, &own_list(2));
    relay.cut(false);
    let mut own = fleet.node(1).client();
    eventually("the stale copy is dropped", || hits(&mut own, "deleted kept") == "kept");
}

#[test]
fn a_key_that_both_sides_change_before_the_returned_node_has_caught_up_is_dropped() {
    for restarts in [false, true] {
        let (mut fleet, relay) = behind_a_relay(&[1, 2]);
        fleet.stop(1);
        relay.cut(true);
        fleet.start(1, &own_list(1));
        fleet.node(1).await_log("stay hidden until this node hears from");
        let mut own = fleet.node(1).client();
        store(&mut own, "both kept");
        // A copy that is only a second older than a change may be its replica.
        std::thread::sleep(Duration::from_millis(1500));
        delete_on(&mut fleet, 2, "both");
        if restarts {
            fleet.stop(2);
            fleet.start(2, &own_list(2));
        }
        relay.cut(false);
        eventually("the stale copy is dropped", || hits(&mut own, "both kept") == "kept");
    }
}

#[test]
fn a_stand_in_that_fails_while_clients_still_use_it_is_waited_for() {
    let mut fleet = pair("");
    store(&mut fleet.node(1).client(), "first last untouched");
    fleet.kill(1);
    fleet.start(1, "");
    fleet.await_caught_up(1);
    delete_on(&mut fleet, 2, "first");
    await_only(&mut fleet.node(1).client(), "first untouched", "untouched");
    delete_on(&mut fleet, 2, "last");
    fleet.kill(2);
    await_stat(&mut fleet, 1, "peers_out_of_contact", 1);
    assert_eq!(hits(&mut fleet.node(1).client(), "last untouched"), "");
    fleet.start(2, "");
    await_only(&mut fleet.node(1).client(), "last untouched", "untouched");
}

#[test]
fn a_whole_fleet_that_is_killed_comes_back_warm() {
    let mut fleet = Fleet::running();
    let keys = |number| (0..50).map(|key| format!("{number}:{key}")).collect::<Vec<_>>().join(" ");
    Fleet::NODES.into_iter().for_each(|n| store(&mut fleet.node(n).client(), &keys(n)));
    Fleet::NODES.into_iter().for_each(|number| fleet.node(number).signal(Signal::STOP));
    Fleet::NODES.into_iter().for_each(|number| fleet.kill(number));
    Fleet::NODES.into_iter().for_each(|number| fleet.start(number, ""));
    for number in Fleet::NODES {
        await_only(&mut fleet.node(number).client(), &keys(number), &keys(number));
    }
}

#[test]
fn a_first_start_with_a_list_keeps_the_items() {
    let mut fleet = Fleet::new();
    fleet.catches_up = false;
    fleet.start(1, "");
    store(&mut fleet.node(1).client(), "old");
    fleet.stop(1);
    fleet.catches_up = true;
    fleet.start(1, "");
    assert_eq!(hits(&mut fleet.node(1).client(), "old"), "old");
}
