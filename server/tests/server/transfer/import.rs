//! `windrow import`.

use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::items::{self, COUNT, DAY};
use super::{fails, scripted, succeeds, windrow};
use crate::support::{Memcached, Server, noise, packet};

fn import(from: impl std::fmt::Display, to: &Server) -> String {
    format!("import {from} --to {}", to.address())
}

#[test]
fn every_kind_of_item_goes_from_memcached_to_windrow_and_on() {
    let Some(memcached) = Memcached::with("") else { return };
    let (first, second) = (Server::fresh(""), Server::fresh(""));
    let stored_at = items::store(&mut memcached.client());
    let all = format!(" {COUNT} copied, 0 already there");
    succeeds(&import(memcached.address(), &first), &all);
    succeeds(&import(first.address(), &second), &all);
    items::verify(&mut second.client(), stored_at);
    assert_eq!(memcached.client().converse("mg k500 h|"), "HD h0|", "the LRU was disturbed");
    succeeds(&import(memcached.address(), &first), &format!(" 0 copied, {COUNT} already there"));
}

#[test]
fn values_come_out_of_extstore() {
    // memcached may run as another user, who cannot reach the build's folder.
    let path = std::env::temp_dir().join(format!("windrow-extstore-{}", std::process::id()));
    let flags = "ext_page_size=8,ext_wbuf_size=2,ext_item_age=0,ext_max_sleep=1000";
    let Some(memcached) = Memcached::with(&format!("-o {flags},ext_path={}:64M", path.display()))
    else {
        return;
    };
    std::fs::remove_file(path).unwrap();
    let (mut client, target) = (memcached.client(), Server::fresh(""));
    let stored_at = items::store(&mut client);
    while client.stat("extstore_objects_written") < 100 {
        assert!(items::now() < stored_at + 30, "extstore took nothing");
        std::thread::sleep(Duration::from_millis(20));
    }
    succeeds(&import(memcached.address(), &target), &format!(" {COUNT} copied"));
    items::verify(&mut target.client(), stored_at);
    assert!(client.stat("get_extstore") >= 100);
}

#[test]
fn local_values_stay_and_refused_items_are_named() {
    let (source, target) = (Server::fresh(""), Server::fresh("-I 1k"));
    let mut client = source.client();
    for (key, len) in [("small", 9), ("mine", 9), ("mine-large", 2000), ("large\x1b", 2000)] {
        client.set(key, &noise(0, len));
    }
    client.set("fits", &noise(0, 1024 - 59 - 4));
    let mut binary = source.client();
    binary.send(packet(1, 0, 0, [&[0; 8], &[b' '; 187], b"x"]));
    assert_eq!(binary.packet()[6..8], [0, 0]);
    let mut client = target.client();
    client.set("mine", b"new");
    client.set("mine-large", b"new");

    let command = import(source.address(), &target);
    fails(&command, " 2 copied, 2 already there, 0 expired or gone, 0 stale, 0 taken back, 2 ref");
    fails(&command, "refused \"large\\x1b\": it is too large; raise the target's -I to 2065");
    fails(&command, "only the binary protocol");
    assert_eq!(client.converse("mg mine v|mg mine-large v|"), "VA 3|new|VA 3|new|");
}

#[test]
fn a_full_target_fails_the_import_and_loses_nothing() {
    let (Some(target), source) = (Memcached::with("-m 2 -M"), Server::fresh("")) else { return };
    target.client().set("0", b"mine");
    (0..20).for_each(|n| source.client().set(&n.to_string(), &noise(n, 400_000)));
    let command = format!("import {} --to {}", source.address(), target.address());
    fails(&command, "SERVER_ERROR out of memory");
    fails(&command, "SERVER_ERROR out of memory");
    assert_eq!(target.client().get("0").unwrap(), b"mine");
}

#[test]
fn stale_items_and_placeholders_are_left_with_their_leases() {
    let Some(memcached) = Memcached::with("") else { return };
    let (windrow, target) = (Server::fresh(""), Server::fresh(""));
    for (address, mut client) in
        [(memcached.address(), memcached.client()), (windrow.address(), windrow.client())]
    {
        let requests = "ms stale 1|x|md stale I|mg awaited N100|ms due 1 T100|x|mg due R200|";
        assert_eq!(client.converse(requests), "HD|HD|HD W|HD|HD W|");
        succeeds(&import(address, &target), " 1 copied, 0 already there, 0 expired or gone, 2 st");
        assert_eq!(client.ask("mg stale s"), "HD s1 X W");
        assert_eq!(target.client().converse("mg stale|mg awaited|md due|"), "EN|EN|HD|");
    }
}

#[test]
fn a_copy_is_taken_back_if_the_source_has_changed() {
    let target = Server::fresh("");
    let mut client = target.client();
    let keys = "same deleted changed touched stale rewritten expiring wrapped lost";
    let source = scripted::source(keys, move |key, wants_value| {
        match (key, wants_value) {
            ("expiring", _) => "VA 1 s1 f0 c5 t0 @|x|",
            ("wrapped", _) => "VA 1 s1 f0 c5 t4294967295 @|x|",
            ("lost", _) => "EN|",
            (_, true) => "VA 1 s1 f0 c5 t-1 @|x|",
            ("same", _) => "HD s1 f0 c5 t-1 @|",
            ("deleted", _) => "EN @|",
            ("touched", _) => "HD s1 f0 c5 t60 @|",
            ("stale", _) => "HD s1 f0 c5 t-1 @ Z X|",
            ("changed", _) => "HD s1 f0 c6 t-1 @|",
            _ => {
                assert_eq!(client.get(key).unwrap(), b"x");
                client.set(key, b"new");
                "HD s3 f0 c6 t-1 @|"
            }
        }
        .to_owned()
    });
    let counts = " 1 copied, 1 already there, 3 expired or gone, 0 stale, 4 taken back, 0 refused";
    succeeds(&import(source, &target), counts);
    let found = target.client().converse(&format!("get {keys}|"));
    assert_eq!(found, "VALUE same 0 1|x|VALUE rewritten 0 3|new|END|");
}

#[test]
fn a_source_without_cas_is_checked_by_its_values() {
    let (target, mut reads) = (Server::fresh(""), 0);
    let source = scripted::source("same changed", move |_, _| {
        reads += 1;
        format!("VA 1 s1 f0 c0 t-1 @|{}|", if reads == 4 { 'y' } else { 'x' })
    });
    succeeds(&import(source, &target), " 1 taken back");
    assert_eq!(target.client().converse("get same changed|"), "VALUE same 0 1|x|END|");
}

#[test]
fn nothing_stays_from_a_batch_in_which_the_source_fails() {
    let target = Server::fresh("");
    for (read, check, cause) in [
        ("VA 1 s1 f0 c5 t-1 @|x|", "!", "3 taken back"),
        ("VA 9 s9 f0 c5 t-1 @|x!", "", "127.0.0.1"),
        ("VA 1 s1 f0 c5 t-1 O0|x|", "", "answered \"VA 1 s1 f0 c5 t-1 O0\""),
    ] {
        let reply = move |_: &str, wants_value| if wants_value { read } else { check }.to_owned();
        fails(&import(scripted::source("a b c", reply), &target), cause);
        assert_eq!(target.client().stat("curr_items"), 0);
    }
}

#[test]
fn values_that_outgrow_their_listing_come_in_later_batches() {
    let (target, value) = (Server::fresh(""), "x".repeat(1_000_000));
    let keys = (0..20).map(|n| n.to_string()).collect::<Vec<_>>().join(" ");
    let (asked, reads) = channel();
    let source = scripted::source(&keys, move |_, wants_value| match wants_value {
        true => {
            asked.send(()).map(|()| format!("VA 1000000 s1000000 f0 c5 t-1 @|{value}|")).unwrap()
        }
        false => "HD s1000000 f0 c5 t-1 @|".to_owned(),
    });
    succeeds(&import(source, &target), " 20 copied");
    assert_eq!((reads.try_iter().count(), target.client().stat("curr_items")), (23, 20));
}

#[test]
fn expiries_follow_the_targets_clock() {
    const CLOCK: i64 = 1_000_000_000;
    let (source, (sent, stores)) = (Server::fresh(""), channel());
    let requests = format!("ms a 1 T100|x|ms b 1 T{}|x|", items::now() + 90 * DAY);
    assert_eq!(source.client().converse(&requests), "HD|HD|");
    let target = scripted::serve(move |line| match line.split(' ').collect::<Vec<_>>()[..] {
        ["stats", ..] => format!("STAT time {CLOCK}|END|"),
        ["me", _] => "EN|".to_owned(),
        ["ms", key, .., exptime] => {
            sent.send((key.to_owned(), exptime[1..].parse::<i64>().unwrap())).unwrap();
            String::new()
        }
        _ => "HD c1|".to_owned(),
    });
    succeeds(&format!("import {} --to {target}", source.address()), " 2 copied");
    for (key, exptime) in stores.iter().take(2) {
        let life = if key == "a" { 100 } else { 90 * DAY };
        assert!((life - 10..=life).contains(&(exptime - CLOCK)), "{key} {exptime}");
    }
}

#[test]
fn a_busy_crawler_is_waited_for_and_a_listing_must_be_whole() {
    let target = Server::fresh("");
    let listing = |replies: &'static [&str]| {
        let mut replies = replies.iter();
        let source = scripted::serve(move |line| match line {
            "stats" => "END|".to_owned(),
            _ => replies.next().unwrap().to_string(),
        });
        import(source, &target)
    };
    succeeds(&listing(&["BUSY crawling|", "OK|ERROR locked try again later|", "END|"]), "waiting");
    fails(&listing(&["key=a size=1|!"]), "cut short after 1 keys");
    fails(&listing(&["key=a size=1|SERVER_ERROR damage|"]), "broke off with \"SERVER_ERROR dam");
    fails(&import(Server::fresh("-X").address(), &target), "without -X");
    let Some(memcached) = Memcached::start() else { return };
    fails(&import(memcached.address(), &target), "no_lru_crawler");
}

#[test]
fn the_rate_is_kept_and_a_signal_stops_between_batches() {
    let (source, target) = (Server::fresh(""), Server::fresh(""));
    items::store(&mut source.client());
    let command = import(source.address(), &target);
    let slow = Server::launch(windrow(&format!("{command} --rate 20")));
    let started = Instant::now();
    while target.client().stat("curr_items") == 0 {
        assert!(started.elapsed() < Duration::from_secs(60), "nothing was copied");
        std::thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(slow.stop_with(Signal::INT).code(), Some(1));
    let (copied, started) = (target.client().stat("curr_items"), Instant::now());
    succeeds(&format!("{command} --rate 2000"), &format!(" {copied} already there"));
    assert!(started.elapsed() >= Duration::from_millis(500) && copied < 500);
}
