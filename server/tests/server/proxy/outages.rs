//! Copies that are down, that return without a key, or that missed a change while they ran.

use rustix::process::Signal;

use super::process::{PATIENT, Proxy, bring_back, copies, copy};
use crate::support::{Fleet, eventually};

#[test]
fn a_lock_a_session_a_counter_and_a_token_outlive_each_copy_in_turn() {
    let Some(mut fleet) = copies() else { return };
    let proxy = Proxy::start(&fleet);
    let mut client = proxy.client();
    fleet.kill(1);
    let stored = client.converse("add lock 0 0 1|a|set session 7 5000 2|me|add count 0 0 1|0|");
    assert_eq!(stored, "STORED|STORED|STORED|");
    let (_, token) = client.gets("session").unwrap();
    let mut count = 0;
    let mut check = || {
        count += 1;
        assert_eq!(
            client.converse("add lock 0 0 1|b|get lock|gat 5000 session|incr count 1|"),
            format!("NOT_STORED|VALUE lock 0 1|a|END|VALUE session 7 2|me|END|{count}|")
        );
    };
    for number in Fleet::NODES {
        if number > 1 {
            fleet.kill(number);
        }
        check();
        bring_back(&mut fleet, number, "--start-empty", &[&proxy]);
        check();
    }
    let swap = format!("cas session 0 0 3 {token}|you|");
    assert_eq!(client.converse(&swap.repeat(2)), "STORED|EXISTS|");
}

#[test]
fn what_was_deleted_during_an_outage_can_be_added_after_it() {
    let Some(mut fleet) = copies() else { return };
    let proxy = Proxy::start(&fleet);
    let mut client = proxy.client();
    assert_eq!(client.converse("add lock 0 0 1|a|add count 0 0 1|7|"), "STORED|STORED|");
    let (_, token) = client.gets("lock").unwrap();
    fleet.kill(1);
    assert_eq!(client.converse(&format!("md lock C{token}|delete count|")), "HD|DELETED|");
    assert_eq!(client.converse("delete count|"), "NOT_FOUND|");
    bring_back(&mut fleet, 1, "", &[&proxy]);
    assert_eq!(copy(&mut fleet, 1).get("lock").unwrap(), b"a");
    assert_eq!(client.converse("get lock|add lock 0 0 1|b|"), "END|STORED|");
    assert_eq!(client.converse("incr count 1|ma count v N0 J1|"), "NOT_FOUND|VA 1|1|");
}

#[test]
fn repairs_that_run_together_copy_each_key_its_own_value() {
    let Some(mut fleet) = copies() else { return };
    let proxy = Proxy::start(&fleet);
    let (mut client, mut node) = (proxy.client(), copy(&mut fleet, 1));
    let keys: Vec<_> = (0..30).map(|number| format!("key:{number}")).collect();
    for (number, key) in keys.iter().enumerate() {
        let value = number.to_string().repeat(number * 10);
        assert_eq!(client.store(&format!("set {key} {number} 0"), value.as_bytes()), "STORED");
    }
    let multiget = format!("gets {}|", keys.join(" "));
    let whole = node.converse(&multiget);
    assert_eq!(node.ask("flush_all"), "OK");
    // Before memcached 1.6.40, each multiget repairs only some of its keys.
    for _ in &keys {
        assert_eq!(client.converse(&multiget), whole);
    }
    assert_eq!(node.converse(&multiget), whole);
}

#[test]
fn a_repair_keeps_the_shortest_life_that_a_copy_has() {
    let Some(mut fleet) = copies() else { return };
    let (whole, cut_off) = (Proxy::start(&fleet), Proxy::cut_off_from(&fleet, 1));
    whole.client().set("key", b"1");
    assert_eq!(cut_off.client().ask("touch key 5000"), "TOUCHED");
    let mut node = copy(&mut fleet, 3);
    assert_eq!(node.ask("delete key"), "DELETED");
    assert_eq!(whole.client().get("key").unwrap(), b"1");
    let ttl_s: i64 = node.ask("mg key t").strip_prefix("HD t").unwrap().parse().unwrap();
    assert!((4000..=5000).contains(&ttl_s), "{ttl_s}");
}

#[test]
fn a_copy_that_missed_changes_while_it_ran_brings_no_old_value_back() {
    for (stale, other) in [(1, 2), (2, 3), (3, 1)] {
        let Some(mut fleet) = copies() else { return };
        let (whole, cut_off) = (Proxy::start(&fleet), Proxy::cut_off_from(&fleet, stale));
        let mut client = whole.client();
        ["deleted", "expired", "replaced", "count"].iter().for_each(|key| client.set(key, b"1"));
        let (_, token) = client.gets("replaced").unwrap();
        let changes = "delete deleted|set expired 0 -1 1|2|set replaced 0 0 1|2|incr count 1|";
        assert_eq!(cut_off.client().converse(changes), "DELETED|STORED|STORED|2|");
        assert_eq!(copy(&mut fleet, stale).get("deleted").unwrap(), b"1");

        // The first of these hears only the stale copy and one other.
        for proxy in [&Proxy::cut_off_from(&fleet, other), &whole] {
            let mut client = proxy.client();
            for _ in 0..10 {
                let replies = client.converse("get deleted expired replaced count|");
                assert_eq!(replies, "VALUE replaced 0 1|2|VALUE count 0 1|2|END|");
            }
            let changes = format!("touch deleted 0|gat 0 expired|cas replaced 0 0 1 {token}|3|");
            assert_eq!(client.converse(&changes), "NOT_FOUND|END|EXISTS|");
        }
        assert_eq!(copy(&mut fleet, stale).get("replaced").unwrap(), b"2");
    }
}

#[test]
fn a_counter_goes_on_from_the_newer_of_two_copies_and_never_from_one_alone() {
    let Some(mut fleet) = copies() else { return };
    let impatient = [PATIENT, ("_MS = 1000", "_MS = 10")];
    let (proxy, cut_off) = (Proxy::with(&fleet, &impatient), Proxy::cut_off_from(&fleet, 1));
    let mut client = proxy.client();
    client.set("count", b"10");
    assert_eq!(cut_off.client().converse("incr count 5|add lone 0 0 1|7|"), "15|STORED|");
    fleet.kill(3);
    assert_eq!(client.converse("incr count 1|"), "16|");
    assert_eq!([1, 2].map(|number| copy(&mut fleet, number).get("count").unwrap()), [b"16"; 2]);

    // The key is either held or deleted, and the copy that could tell is down.
    assert_eq!(client.converse("get lone|add lone 0 0 1|0|"), "END|NOT_STORED|");
    assert!(client.ask("incr lone 1").starts_with("SERVER_ERROR no two copies agree"));
    assert_eq!(client.converse("delete lone|add lone 0 0 1|0|"), "NOT_FOUND|STORED|");
}

#[test]
fn with_two_copies_down_every_request_fails_and_changes_nothing() {
    let Some(mut fleet) = copies() else { return };
    let proxy = Proxy::start(&fleet);
    let mut client = proxy.client();
    client.set("key", b"1");
    fleet.kill(2);
    fleet.kill(3);
    for request in ["get key", "set key 0 0 1|2", "add new 0 0 1|2", "incr key 1", "delete key"] {
        assert_eq!(client.converse(&format!("{request}|")), "SERVER_ERROR backend failure|");
    }
    assert_eq!(copy(&mut fleet, 1).converse("get key new|"), "VALUE key 0 1|1|END|");
}

#[test]
fn a_paused_copy_is_left_out_after_the_timeout() {
    let Some(mut fleet) = copies() else { return };
    let proxy = Proxy::with(&fleet, &[]);
    let mut client = proxy.client();
    // With the real timeout, a busy machine can fail any request.
    let mut retry = |request: &str| {
        let mut replies = String::new();
        eventually("the proxy answers", || {
            replies = client.converse(request);
            !replies.starts_with("SERVER_ERROR ")
        });
        replies
    };
    assert_eq!(retry("set session 0 0 2|me|"), "STORED|");
    fleet.node(1).signal(Signal::STOP);
    retry("delete session|");
    assert_eq!(retry("set other 0 0 1|1|"), "STORED|");
    fleet.node(1).signal(Signal::CONT);
    proxy.await_node(&mut fleet, 1);
    assert_eq!(retry("get session|"), "END|");
    eventually("the new key hits", || retry("get other|") == "VALUE other 0 1|1|END|");
}
