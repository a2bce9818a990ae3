//! A returning node does not wait for a peer that was down all along, and learns from the others
//! whether it was.

use std::time::Duration;

use super::relay::{own_list, with_a_relay};
use super::{await_only, await_stat, delete_on, hits, pair_with, store};
use crate::support::{Fleet, eventually};

const KEYS: &str = "deleted untouched";

/// Waits until node 1 has lost a peer, has made sure of that, and has saved what it has found.
fn await_loss(fleet: &mut Fleet) {
    await_stat(fleet, 1, "peers_out_of_contact", 1);
    // That takes another attempt, which may time out, and two questions to the other peer.
    std::thread::sleep(Duration::from_millis(1500));
    store(&mut fleet.node(1).client(), "filler filler");
}

/// Node 3 takes a delete and dies at once. Node 1 then returns, and must wait for it.
fn assert_3_is_waited_for(fleet: &mut Fleet, flags: impl Fn(usize) -> String) {
    delete_on(fleet, 3, "deleted");
    fleet.kill(3);
    await_stat(fleet, 2, "peers_in_contact", 0);
    // What a witness has seen outlasts its own crash.
    fleet.kill(2);
    [2, 1].into_iter().for_each(|number| fleet.start(number, &flags(number)));
    await_stat(fleet, 1, "peers_awaited", 1);
    assert_eq!(hits(&mut fleet.node(1).client(), KEYS), "");
    fleet.start(3, &flags(3));
    await_only(&mut fleet.node(1).client(), KEYS, "untouched");
}

/// A fleet whose node 1 has the keys, and knows that node 3 is down.
fn with_3_down(mut fleet: Fleet) -> Fleet {
    store(&mut fleet.node(1).client(), KEYS);
    fleet.kill(3);
    await_loss(&mut fleet);
    fleet
}

#[test]
fn a_node_that_was_down_all_along_is_not_waited_for_unless_it_has_run_meanwhile() {
    let mut fleet = with_3_down(Fleet::running());
    fleet.kill(1);
    fleet.start(1, "");
    await_only(&mut fleet.node(1).client(), KEYS, KEYS);

    fleet.kill(1);
    fleet.start(3, "");
    assert_3_is_waited_for(&mut fleet, |_| String::new());
}

#[test]
fn a_run_that_no_peer_has_asked_about_is_known_from_its_own_questions() {
    let (fleet, relay) = with_a_relay(&Fleet::NODES, |pair| pair == [2, 3]);
    let mut fleet = with_3_down(fleet);
    relay.cut(true);
    fleet.kill(1);
    fleet.start(3, &own_list(3));
    assert_3_is_waited_for(&mut fleet, own_list);
}

#[test]
fn a_node_that_has_run_for_the_first_time_meanwhile_is_waited_for() {
    let mut fleet = Fleet::new().with_nodes(&[1, 2], "");
    store(&mut fleet.node(1).client(), KEYS);
    fleet.kill(1);
    fleet.start(3, "");
    assert_3_is_waited_for(&mut fleet, |_| String::new());
}

#[test]
fn a_node_that_only_another_could_reach_was_not_down() {
    let (mut fleet, relay) = with_a_relay(&Fleet::NODES, |pair| !pair.contains(&2));
    store(&mut fleet.node(1).client(), KEYS);
    relay.cut(true);
    await_loss(&mut fleet);
    fleet.kill(1);
    relay.cut(false);
    assert_3_is_waited_for(&mut fleet, own_list);
}

#[test]
fn a_node_that_died_before_this_one_first_started_is_not_waited_for() {
    let mut fleet = Fleet::new().with_nodes(&[2, 3], "");
    fleet.kill(3);
    fleet.start(1, "");
    await_stat(&mut fleet, 1, "peers_in_contact", 1);
    store(&mut fleet.node(1).client(), KEYS);
    await_loss(&mut fleet);
    fleet.kill(1);
    fleet.start(1, "");
    await_only(&mut fleet.node(1).client(), KEYS, KEYS);
}

#[test]
fn a_node_that_another_has_reached_again_was_not_down() {
    let (mut fleet, relay) = with_a_relay(&Fleet::NODES, |[_, to]| to == 3);
    store(&mut fleet.node(1).client(), KEYS);
    relay.cut(true);
    await_loss(&mut fleet);
    fleet.kill(1);
    await_stat(&mut fleet, 2, "peers_in_contact", 0);
    relay.cut(false);
    await_stat(&mut fleet, 2, "peers_in_contact", 1);
    assert_3_is_waited_for(&mut fleet, own_list);
}

#[test]
fn a_node_that_has_run_and_lost_its_store_is_found_out_before_its_witness_answers() {
    let mut fleet = with_3_down(Fleet::running());
    fleet.kill(1);
    fleet.start(3, "");
    delete_on(&mut fleet, 3, "deleted");
    [3, 2].into_iter().for_each(|number| fleet.kill(number));
    fleet.start(3, "--start-empty");
    fleet.start(1, "");
    assert!(fleet.node(1).await_log("this cache starts empty").contains("has lost its record"));
}

#[test]
fn the_changes_of_a_run_without_a_witness_are_made_up_for_once_that_node_is_back() {
    for (has_met, change, kept) in [
        (true, "delete deleted", "untouched"),
        (true, "flush_all", ""),
        (false, "delete deleted", "untouched"),
    ] {
        let mut fleet = pair_with(if has_met { &[1, 2] } else { &[1] }, "");
        if has_met {
            fleet.kill(2);
            await_loss(&mut fleet);
        }
        store(&mut fleet.node(1).client(), KEYS);
        fleet.kill(1);
        fleet.start(2, "");
        fleet.node(2).client().ask(change);
        fleet.kill(2);
        fleet.start(1, "");
        fleet.await_caught_up(1);
        fleet.node(1).upgrade();
        fleet.start(2, "");
        let mut own = fleet.node(1).client();
        eventually("the stale copies are dropped", || hits(&mut own, KEYS) == kept);
    }
}
