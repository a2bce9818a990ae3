//! Upgrades in place, stalls and changed flags, as the node itself and its peers see them.

use windrow_engine::{Config, DeviceSpec};

use super::*;
use crate::catch_up::messages::Answer;
use crate::catch_up::record::Position;
use crate::catch_up::stored::Known;

const SHORT: Option<Duration> = Some(Duration::from_millis(100));
const PEER: Known = Known { record: 7, stamp: 7, links: 7 };
const SINCE: Position = Position { page: 3, offset: 30 };

fn node() -> Node {
    Node { name: "peer:1".to_owned(), host: "peer".to_owned(), port: 1 }
}

/// A node that has one peer, and had this duty towards it when it stopped.
fn reopened(duty: Duty, paused: Option<Duration>) -> Peers {
    reopened_as(true, duty, paused)
}

fn reopened_as(drops: bool, duty: Duty, paused: Option<Duration>) -> Peers {
    let folder = tempfile::tempdir().unwrap();
    let config = Config::new(vec![DeviceSpec::path(folder.path().join("store"), Some(16 << 20))]);
    let (store, workers) = Store::open(&config).unwrap();
    let mut peers = Peers::new(store, Arc::new(Signals::new(vec![workers[0].doorbell()])), drops);
    peers.set_nodes(vec![node()]);
    let (id, known) = (node().id(), Some(PEER));
    let saved = SavedPeer {
        id,
        known,
        seen: known,
        since: SINCE,
        is_awaited: true,
        is_lost: false,
        is_silent: false,
        reached: SINCE,
        is_excused: false,
        duty,
    };
    let state =
        State { record: 1, is_closed: true, stamp: 5, peers: vec![saved], ..State::default() };
    peers.open(&state, paused, Duration::ZERO);
    peers
}

fn answer(is_witness: bool) -> Answer {
    let (start, head, sightings) = (Position::default(), Position::start_of(9), Vec::new());
    Answer {
        sender: PEER,
        unix_seconds: 0,
        start,
        first: start,
        head,
        emptied: start,
        has_all: true,
        end: None,
        sightings,
        is_witness,
    }
}

/// Has the peer answer from `process`. Returns where the next question reads from.
fn hear_from(peers: &mut Peers, process: u64) -> Option<Position> {
    let (id, answer) = (node().id(), answer(false));
    let asked = peers.ask(id).unwrap();
    assert!(peers.hear((id, process), asked, &answer).is_none());
    peers.advance(id, asked, &answer, false);
    peers.ask(id).unwrap().question.from
}

#[test]
fn a_short_pause_is_no_outage_but_what_was_under_way_goes_on() {
    for (duty, paused, is_outage, reads) in [
        (Duty::None, SHORT, false, false),
        (Duty::StandIn, SHORT, false, true),
        (Duty::Grace, SHORT, false, true),
        (Duty::Backlog, SHORT, true, true),
        (Duty::None, Some(PAUSE), true, true),
        (Duty::None, None, true, true),
    ] {
        let mut peers = reopened(duty, paused);
        assert_eq!((peers.is_hiding, peers.own.stamp > 5), (is_outage, is_outage), "{duty:?}");
        assert_eq!(hear_from(&mut peers, 1), reads.then_some(SINCE), "{duty:?}");
    }
}

#[test]
fn a_peer_that_closes_its_link_was_cut_off_unless_it_is_a_new_process() {
    for (process, was_cut_off) in [(1, true), (2, false)] {
        let mut peers = reopened(Duty::None, SHORT);
        hear_from(&mut peers, 1);
        peers.lose(node().id(), Loss::Refusal, now_us(), "it has closed the connection");
        assert!(!peers.is_hiding && peers.signals.is_apart());
        assert_eq!(hear_from(&mut peers, process), was_cut_off.then_some(SINCE));
        assert_eq!(peers.is_hiding, was_cut_off);
    }
}

#[test]
fn a_cache_that_has_become_a_store_owes_no_backlog() {
    let mut peers = reopened_as(false, Duty::Backlog, None);
    assert_eq!(hear_from(&mut peers, 1), None);
}

#[test]
fn a_stall_is_caught_up_with_from_its_start_however_long_it_lasts() {
    let (mut stalled, mut prompt) = (reopened(Duty::None, SHORT), reopened(Duty::None, SHORT));
    let began_us = now_us();
    while prompt.saved().1[0].since == SINCE {
        prompt.signals.note_prompt(0, now_us());
        [&mut stalled, &mut prompt].into_iter().for_each(|peers| _ = hear_from(peers, 1));
        std::thread::sleep(Duration::from_millis(20));
    }
    stalled.begin_outage(Outage::Stall { began_us });
    assert_eq!(stalled.ask(node().id()).unwrap().question.from, Some(SINCE));
}

#[test]
fn after_each_outage_replies_wait_for_a_witness_of_the_new_stamp() {
    for drops in [true, false] {
        let (mut peers, id) = (reopened_as(drops, Duty::None, SHORT), node().id());
        assert_eq!(peers.held_until_us(), 0);
        let hear = |peers: &mut Peers, run, is_witness| {
            let mut asked = peers.ask(id).unwrap();
            asked.question.unwitnessed = Some(run);
            peers.hear((id, 1), asked, &answer(is_witness));
            peers.held_until_us() == 0
        };
        for outage in [Outage::Pause { began_us: 0 }, Outage::Stall { began_us: 0 }] {
            let before = peers.own;
            peers.begin_outage(outage);
            let run = peers.own;
            assert!(!hear(&mut peers, before, true) && !hear(&mut peers, run, false));
            assert!(hear(&mut peers, run, true));
        }
    }
}

#[test]
fn replies_wait_for_no_witness_once_every_peer_has_refused() {
    let (before_us, mut peers) = (now_us() - 1, reopened(Duty::None, None));
    peers.lose(node().id(), Loss::Refusal, before_us, "connection refused");
    assert_ne!(peers.held_until_us(), 0);
    peers.lose(node().id(), Loss::Refusal, now_us(), "connection refused");
    assert_eq!(peers.held_until_us(), 0);
}

/// A node that has started long ago without its peer, which is now back as a new run.
fn rejoined() -> (Peers, Answer) {
    let (mut peers, id) = (reopened(Duty::None, None), node().id());
    let peer = peers.list.get_mut(&id).unwrap();
    (peer.is_awaited, peer.reached) = (false, Position::start_of(5));
    peers.lose(id, Loss::Refusal, now_us(), "connection refused");
    assert!(!peers.is_hiding);
    peers.returned_us = 0;
    let answer = Answer { sender: Known { stamp: 8, ..PEER }, ..answer(false) };
    assert!(!is_emptied_by(&mut peers, &answer));
    (peers, answer)
}

fn is_emptied_by(peers: &mut Peers, answer: &Answer) -> bool {
    let (id, asked) = (node().id(), peers.ask(node().id()).unwrap());
    let empties = peers.hear((id, 1), asked, answer).is_some_and(|it| it.reason_to_empty.is_some());
    peers.advance(id, asked, answer, empties);
    empties
}

#[test]
fn a_precaution_skips_only_its_margin_and_what_the_peer_lost_by_emptying_itself() {
    for (first, emptied, resumed) in [(0, 0, &[5][..]), (5, 7, &[5, 7]), (6, 7, &[5])] {
        let (mut peers, gap) = rejoined();
        let [first, emptied] = [first, emptied].map(Position::start_of);
        let gap = Answer { first, emptied, ..gap };
        for &page in resumed {
            assert!(!is_emptied_by(&mut peers, &gap));
            assert_eq!(peers.list[&node().id()].cursor, Position::start_of(page));
        }
        assert!(is_emptied_by(&mut peers, &gap));
    }
}

#[test]
fn a_peer_that_was_not_waited_for_may_have_stood_in_however_late_it_is_back() {
    let (mut peers, answer) = rejoined();
    assert!(!is_emptied_by(&mut peers, &Answer { end: Some(answer.head), ..answer }));
    assert_eq!(peers.list[&node().id()].duty, Duty::Grace);
}

#[test]
fn a_stand_in_skips_only_the_pages_that_are_missing() {
    let mut peers = reopened(Duty::StandIn, SHORT);
    assert_eq!(hear_from(&mut peers, 1), Some(SINCE));
    assert!(!is_emptied_by(&mut peers, &answer(false)));
    assert_eq!(peers.list[&node().id()].cursor, Position::start_of(SINCE.page + 1));
}
