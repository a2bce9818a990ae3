//! The record of changes: what it survives, its bounds, and its gaps.

use std::io::Write;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::relay::{own_list, with_a_relay};
use super::{await_only, await_stat, delete_on, hits, pair, store};
use crate::support::{Client, Fleet, eventually};

/// Deletes of absent keys, which take about 200 bytes of the record each.
fn add_entries(client: &mut Client, count: usize) {
    let delete = |number| format!("delete {number:0200} noreply|");
    client.converse(&(0..count).map(delete).collect::<String>());
}

/// Fills the record more than once.
fn overflow(client: &mut Client) {
    add_entries(client, 20_000);
    eventually("the record is trimmed", || client.stat("change_record_bytes") <= (64 << 20) / 50);
}

fn check_starts_empty(fleet: &mut Fleet, reason: &str) {
    fleet.start(1, "");
    assert_eq!(hits(&mut fleet.node(1).client(), "old"), "");
    let line = fleet.node(1).await_log("this cache starts empty");
    assert!(line.contains(reason) && line.contains(&fleet.address(2).to_string()), "{line}");
    fleet.await_caught_up(1);
    assert_eq!(fleet.node(1).client().stat("curr_items"), 0);
}

#[test]
fn a_neighbours_crashes_and_resize_lose_nothing_of_its_record() {
    let flags = "--durability consistent";
    let mut fleet = pair(flags);
    let keys: Vec<_> = (0..400).map(|number| format!("key:{number}")).collect();
    let all = format!("{} untouched", keys.join(" "));
    store(&mut fleet.node(1).client(), &all);
    fleet.stop(1);
    await_stat(&mut fleet, 2, "peers_out_of_contact", 1);
    // One change at a time fills several pages with pieces, and goes round the slots.
    for (number, part) in [&keys[..1], &keys[1..350], &keys[350..]].into_iter().enumerate() {
        let mut stand_in = fleet.node(2).client();
        add_entries(&mut stand_in, number * 500);
        part.iter().for_each(|key| assert_eq!(stand_in.ask(&format!("delete {key}")), "NOT_FOUND"));
        fleet.kill(2);
        fleet.start(2, flags);
    }
    fleet.stop(2);
    fleet.setup().run("check --device store-2");
    fleet.start(2, "--device second:64M");
    assert_eq!(fleet.node(2).client().stat("devices"), 2);
    fleet.start(1, flags);
    await_only(&mut fleet.node(1).client(), &all, "untouched");
}

#[test]
fn a_change_that_a_stand_in_took_just_before_its_crash_counts() {
    for (flags, change) in [("consistent", "set"), ("consistent", "delete"), ("periodic", "delete")]
    {
        let flags = format!("--durability {flags}");
        let mut fleet = pair(&flags);
        store(&mut fleet.node(1).client(), "changed untouched");
        // The stand-in must have got over the start, and has no time to notice the outage.
        std::thread::sleep(Duration::from_millis(2100));
        let mut stand_in = fleet.node(2).client();
        fleet.node(1).signal(Signal::STOP);
        match change {
            "set" => store(&mut stand_in, "changed"),
            _ => assert_eq!(stand_in.ask("delete changed"), "NOT_FOUND"),
        }
        [2, 1].into_iter().for_each(|number| fleet.kill(number));
        [2, 1].into_iter().for_each(|number| fleet.start(number, &flags));
        await_only(&mut fleet.node(1).client(), "changed untouched", "untouched");
    }
}

#[test]
fn a_long_backlog_is_hidden_first_and_dropped_for_good_afterwards() {
    let mut fleet = pair("");
    let requests = |request: &dyn Fn(String) -> String| {
        (0..5000).map(|number| request(format!("{number:0200}"))).collect::<String>()
    };
    let mut own = fleet.node(1).client();
    own.converse(&requests(&|key| format!("set {key} 0 0 1 noreply|1|")));
    store(&mut own, "untouched");
    fleet.kill(1);
    fleet.node(2).client().converse(&requests(&|key| format!("delete {key} noreply|")));
    let gets = requests(&|key| format!("mg {key} q|"));
    // The first return is likely to be cut short in the middle of its drops.
    for waits in [false, true] {
        fleet.start(1, "--hot-cache 0");
        let mut own = fleet.node(1).client();
        await_only(&mut own, "untouched", "untouched");
        if waits {
            assert_eq!(own.converse(&gets), "");
            eventually("all are dropped", || own.stat("catch_up_dropping") == 0);
            assert_eq!(own.stat("curr_items"), 1);
        }
        fleet.kill(1);
    }
    fleet.catches_up = false;
    fleet.start(1, "");
    assert_eq!(fleet.node(1).client().converse(&gets), "");
}

#[test]
fn the_record_outlasts_eviction_and_no_client_sees_it() {
    let mut fleet = pair("--durability consistent");
    store(&mut fleet.node(1).client(), "deleted untouched");
    fleet.stop(1);
    delete_on(&mut fleet, 2, "deleted");
    let mut stand_in = fleet.node(2).client();
    add_entries(&mut stand_in, 1000);
    eventually("the record is stored", || stand_in.stat("change_record_bytes") > 200_000);
    let counts = ["curr_items", "total_items", "bytes"].map(|name| stand_in.stat(name));
    assert_eq!(counts, [0; 3]);
    assert_eq!(stand_in.converse("lru_crawler metadump all|mg cwA= b|stats sizes|"), "END|EN|END|");

    let value = "v".repeat(60_000);
    (0..2000).for_each(|key| stand_in.send(format!("set {key} 0 0 60000 noreply\r\n{value}\r\n")));
    assert!(stand_in.stat("evictions") > 500);
    fleet.start(1, "");
    await_only(&mut fleet.node(1).client(), "deleted untouched", "untouched");
}

#[test]
fn a_node_that_the_record_does_not_reach_back_to_starts_empty() {
    let mut fleet = pair("");
    store(&mut fleet.node(1).client(), "old");
    store(&mut fleet.node(2).client(), "theirs");
    // The gap that emptying leaves in its own record must not empty a peer that saw it fall silent.
    add_entries(&mut fleet.node(1).client(), 1000);
    fleet.node(1).signal(Signal::STOP);
    await_stat(&mut fleet, 2, "peers_out_of_contact", 1);
    fleet.kill(1);
    let mut stand_in = fleet.node(2).client();
    overflow(&mut stand_in);
    check_starts_empty(&mut fleet, "does not reach back far enough");
    await_stat(&mut fleet, 2, "peers_in_contact", 1);
    await_only(&mut stand_in, "theirs", "theirs");
}

#[test]
fn a_neighbour_that_has_run_without_its_record_or_lost_its_store_is_found_out() {
    let mut fleet = pair("");
    store(&mut fleet.node(1).client(), "old");
    add_entries(&mut fleet.node(2).client(), 1000);
    fleet.kill(1);
    fleet.stop(2);
    fleet.catches_up = false;
    fleet.start(2, "");
    fleet.node(2).await_log("erasing the record");
    delete_on(&mut fleet, 2, "old");
    fleet.stop(2);
    fleet.catches_up = true;
    fleet.start(2, "");
    check_starts_empty(&mut fleet, "has lost its record");

    store(&mut fleet.node(1).client(), "old");
    fleet.stop(1);
    fleet.kill(2);
    std::fs::remove_file(fleet.setup().path("store-2")).unwrap();
    fleet.start(2, "");
    check_starts_empty(&mut fleet, "has lost its record");
}

#[test]
fn a_flush_all_or_an_overflow_counts_on_a_peer_that_was_cut_off_and_has_restarted() {
    for (command, entries) in [("flush_all", 1000), ("flush_all 1", 1000), ("version", 20_000)] {
        let (mut fleet, relay) = with_a_relay(&Fleet::NODES, |pair| !pair.contains(&3));
        store(&mut fleet.node(1).client(), "old");
        relay.cut(true);
        await_stat(&mut fleet, 1, "peers_out_of_contact", 1);
        let mut other = fleet.node(2).client();
        add_entries(&mut other, 1000);
        store(&mut other, "theirs");
        other.ask(command);
        add_entries(&mut other, entries);
        eventually("any flush is over", || command == "version" || other.get("theirs").is_none());
        fleet.node(1).upgrade();
        fleet.stop(2);
        fleet.start(2, &own_list(2));
        relay.cut(false);
        let mut own = fleet.node(1).client();
        eventually("the cache is emptied", || hits(&mut own, "old").is_empty());
    }
}

#[test]
fn an_overflow_counts_although_that_peer_has_emptied_itself_since() {
    let (mut fleet, relay) = with_a_relay(&Fleet::NODES, |pair| !pair.contains(&3));
    store(&mut fleet.node(1).client(), "old");
    relay.cut(true);
    await_stat(&mut fleet, 1, "peers_out_of_contact", 1);
    delete_on(&mut fleet, 2, "old");
    overflow(&mut fleet.node(2).client());
    fleet.stop(2);
    // This empties only the node that is away.
    fleet.stop(3);
    fleet.start(3, &format!("{} --start-empty", own_list(3)));
    fleet.start(2, &own_list(2));
    fleet.node(2).await_log("this cache starts empty");
    relay.cut(false);
    fleet.node(1).await_log("does not reach back far enough");
    let mut own = fleet.node(1).client();
    eventually("the cache is emptied", || own.stat("curr_items") == 0);
}

#[test]
fn a_node_that_repeats_a_flush_all_does_not_empty_its_peer_again() {
    // Node 2 reads node 1's record only once that has been cleared.
    let (mut fleet, relay) = with_a_relay(&[1, 2], |[from, _]| from == 2);
    relay.cut(true);
    await_stat(&mut fleet, 2, "peers_out_of_contact", 1);
    fleet.kill(1);
    let mut other = fleet.node(2).client();
    assert_eq!(other.ask("flush_all"), "OK");
    store(&mut other, "deleted untouched");
    fleet.start(1, &own_list(1));
    fleet.node(1).await_log("repeating a flush_all");
    fleet.await_caught_up(1);
    delete_on(&mut fleet, 1, "deleted");
    relay.cut(false);
    let keys = "deleted untouched";
    eventually("only the stale copy is dropped", || hits(&mut other, keys) == "untouched");
}

#[test]
fn a_flush_all_that_waits_for_a_neighbours_recovery_does_not_hide_the_end_of_its_record() {
    let mut fleet = pair("");
    store(&mut fleet.node(1).client(), "old");
    store(&mut fleet.node(2).client(), &["filler"; 40].join(" "));
    fleet.let_margin_pass();
    [1, 2].into_iter().for_each(|number| fleet.kill(number));
    let address = fleet.address(2);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // It does not sleep between attempts, as the recovery takes only milliseconds.
            let deadline = Instant::now() + Duration::from_secs(60);
            while TcpStream::connect(address).and_then(|mut it| it.write(b"flush_all\r\n")).is_err()
            {
                assert!(Instant::now() < deadline, "the node does not listen");
            }
        });
        fleet.start(2, "");
    });
    let mut other = fleet.node(2).client();
    eventually("the flush is carried out", || other.stat("cmd_flush") == 1);
    // These reach past where the record ended before.
    store(&mut other, &["filler"; 50].join(" "));
    fleet.start(1, "");
    fleet.await_caught_up(1);
    assert_eq!(hits(&mut fleet.node(1).client(), "old"), "");
}
