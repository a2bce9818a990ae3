//! Which changes count, and which copies are dropped for them.

use super::failover::{Dalli, Failover};
use super::{await_only, await_stat, delete_on, hits, pair, store};
use crate::support::{Fleet, PATHS, eventually, packet};

#[test]
fn sessions_that_were_deleted_during_a_restart_stay_deleted() {
    let mut fleet = pair("");
    let Some(mut rails) = Dalli::start(&fleet, &[1, 2]) else { return };
    let keys = |name| (0..100).map(|number| format!("{name}:{number}")).collect::<Vec<_>>();
    let (sessions, pages) = (keys("session"), keys("page"));
    sessions.iter().chain(&pages).for_each(|key| assert!(rails.change(key, Some("value"))));
    let held = fleet.held_by(2, &pages);
    assert!(!held.is_empty() && !fleet.held_by(2, &sessions).is_empty());

    fleet.stop(2);
    sessions.iter().for_each(|key| assert!(rails.change(key, None)));
    fleet.start(2, "");
    eventually("every page is back", || pages.iter().all(|key| rails.read(key).value.is_some()));
    assert!(sessions.iter().all(|key| rails.read(key).value.is_none()));
}

#[test]
fn every_change_counts_even_if_it_fails_on_the_stand_in() {
    let changed = "early set delete big replace append cas incr touch gat md ms ma binary base64";
    let kept = "untouched read lengthened forever";
    for paths in PATHS {
        let flags = format!("--durability consistent {paths}");
        let mut fleet = pair(&flags);
        let (mut own, mut stand_in) = (fleet.node(1).client(), fleet.node(2).client());
        store(&mut own, &format!("{changed} {kept}"));
        assert_eq!(own.ask("touch lengthened 1000"), "TOUCHED");
        // Nobody has noticed an outage yet, and the node sees the record grow past this.
        assert_eq!(stand_in.ask("delete early"), "NOT_FOUND");
        std::thread::sleep(std::time::Duration::from_millis(400));
        fleet.stop(1);

        stand_in.converse(
            "set set 0 0 1|2|delete delete noreply|replace replace 0 0 1|2|append append 0 0 1|2|\
             cas cas 0 0 1 9|2|incr incr 1|touch touch 1000|gat -1 gat|md md I|ms ms 1|2|ma ma|\
             md YmFzZTY0 b|get read|touch lengthened 2000|touch forever 0|",
        );
        assert!(stand_in.store("set big 0 0", &[0; 2 << 20]).starts_with("SERVER_ERROR"));
        let mut binary = fleet.node(2).client();
        binary.send(packet(0x04, 0, 0, [b"", b"binary", b""]));
        binary.packet();

        fleet.start(1, &flags);
        let mut own = fleet.node(1).client();
        await_only(&mut own, &format!("{changed} {kept}"), kept);
        assert_eq!(own.stat("catch_up_drops"), changed.split(' ').count() as u64);
        // The drops are durable.
        fleet.kill(1);
        fleet.catches_up = false;
        fleet.start(1, &flags);
        assert_eq!(hits(&mut fleet.node(1).client(), &format!("{changed} {kept}")), kept);
    }
}

#[test]
fn a_flush_all_counts_whether_it_is_due_or_still_to_come() {
    let mut fleet = pair("");
    store(&mut fleet.node(1).client(), "old");
    fleet.kill(1);
    assert_eq!(fleet.node(2).client().ask("flush_all 1000"), "OK");
    fleet.start(1, "");
    let line = fleet.node(1).await_log("repeating a flush_all");
    assert!(line.contains("due in 1000 s") || line.contains("due in 9"), "{line}");
    await_only(&mut fleet.node(1).client(), "old", "old");

    fleet.kill(1);
    assert_eq!(fleet.node(2).client().ask("flush_all"), "OK");
    fleet.kill(2);
    fleet.start(2, "");
    fleet.start(1, "");
    assert_eq!(hits(&mut fleet.node(1).client(), "old"), "");
    fleet.await_caught_up(1);
    assert_eq!(fleet.node(1).client().stat("curr_items"), 0);
}

#[test]
fn a_flush_all_on_a_busy_peer_reaches_a_node_that_has_just_returned() {
    let mut fleet = pair("");
    store(&mut fleet.node(1).client(), "old");
    fleet.kill(1);
    fleet.start(1, "");
    await_only(&mut fleet.node(1).client(), "old", "old");
    // Each burst fills a page of the record, so the flush's entry is in neither the first nor the last.
    let burst = format!("delete {} noreply|", "k".repeat(200)).repeat(400);
    fleet.node(2).client().converse(&format!("{burst}flush_all|{burst}"));
    let mut own = fleet.node(1).client();
    eventually("the flush is repeated", || hits(&mut own, "old").is_empty());
}

#[test]
fn a_client_that_comes_back_late_finds_its_last_change_applied() {
    let mut fleet = pair("");
    let keys: Vec<_> = (0..30).map(|number| format!("key:{number}")).collect();
    store(&mut fleet.node(1).client(), &format!("{} untouched", keys.join(" ")));
    fleet.kill(1);
    fleet.start(1, "");
    await_only(&mut fleet.node(1).client(), "untouched", "untouched");
    for key in &keys {
        delete_on(&mut fleet, 2, key);
        assert_eq!(fleet.node(1).client().get(key), None);
    }
    await_only(&mut fleet.node(1).client(), "untouched", "untouched");
}

#[test]
fn a_stand_in_drops_its_copies_of_the_keys_that_a_returned_node_has() {
    let mut fleet = pair("");
    store(&mut fleet.node(1).client(), "had");
    fleet.kill(1);
    await_stat(&mut fleet, 2, "peers_out_of_contact", 1);
    let mut stand_in = fleet.node(2).client();
    store(&mut stand_in, "had changed own");
    fleet.start(1, "");
    eventually("the stand-in has dropped one", || hits(&mut stand_in, "had changed") == "changed");
    // A copy that is as new as the change may be its replica, so the change is repeated.
    let mut own = fleet.node(1).client();
    eventually("the stand-in has dropped both", || {
        store(&mut own, "changed");
        hits(&mut stand_in, "had changed own") == "own"
    });
}

#[test]
fn survivors_keep_their_replicas_and_a_returned_node_keeps_its_new_ones() {
    let mut fleet = Fleet::running();
    let replicate = |fleet: &mut Fleet, nodes: &[usize], keys| {
        nodes.iter().for_each(|&number| store(&mut fleet.node(number).client(), keys));
    };
    replicate(&mut fleet, &[1, 2, 3], "before during");
    fleet.kill(1);
    await_stat(&mut fleet, 2, "peers_out_of_contact", 1);
    replicate(&mut fleet, &[2, 3], "during new");
    fleet.start(1, "");
    fleet.await_caught_up(1);
    assert_eq!(fleet.node(1).client().get("during"), None);

    await_stat(&mut fleet, 2, "peers_followed", 1);
    // After a slow start, what is stored in the first moments may have been given up by its client.
    std::thread::sleep(std::time::Duration::from_millis(700));
    let read = |fleet: &mut Fleet| [1, 2].map(|n| fleet.node(n).client().stat("catch_up_changes"));
    let before = read(&mut fleet);
    replicate(&mut fleet, &[2, 1], "after");
    eventually("each has read the other's change", || {
        read(&mut fleet).into_iter().zip(before).all(|(now, before)| now > before)
    });
    await_only(&mut fleet.node(1).client(), "after", "after");
    let all = "before during new after";
    await_only(&mut fleet.node(2).client(), all, all);
}

#[test]
fn a_store_that_evicts_nothing_hides_and_drops_nothing_but_keeps_a_record() {
    let mut fleet = pair("");
    fleet.stop(1);
    fleet.start(1, "-M");
    store(&mut fleet.node(1).client(), "stored");
    store(&mut fleet.node(2).client(), "cached other");
    fleet.kill(1);
    delete_on(&mut fleet, 2, "stored");
    fleet.kill(2);
    fleet.start(1, "-M");
    let mut own = fleet.node(1).client();
    assert_eq!(hits(&mut own, "stored"), "stored");
    delete_on(&mut fleet, 1, "cached");
    fleet.start(2, "");
    await_only(&mut fleet.node(2).client(), "cached other", "other");
    await_stat(&mut fleet, 1, "peers_in_contact", 1);
    assert_eq!((hits(&mut own, "stored"), own.stat("catch_up_changes")), ("stored".into(), 0));
}

#[test]
fn a_client_that_outvotes_stale_copies_sees_hidden_items_and_drops_nobodys() {
    let mut fleet = pair("");
    store(&mut fleet.node(1).client(), "voted deleted");
    fleet.kill(1);
    assert_eq!(fleet.node(2).client().converse("ms voted 1 Lquorum|2|"), "HD|");
    delete_on(&mut fleet, 2, "deleted");
    fleet.node(2).signal(rustix::process::Signal::STOP);
    fleet.start(1, "");
    let (mut plain, mut voter) = (fleet.node(1).client(), fleet.node(1).client());
    assert_eq!(hits(&mut plain, "voted deleted"), "");
    assert_eq!(voter.converse("mg voted v Lquorum|get voted|"), "VA 1|1|VALUE voted 0 1|1|END|");
    fleet.node(2).signal(rustix::process::Signal::CONT);
    await_only(&mut plain, "voted deleted", "voted");
}
