//! Three nodes under load from clients that fail over, and a seeded series of outages.
//!
//! Each client has keys of its own, and knows what each may hold. A key's own node must never give
//! it anything else. A stand-in may, as `docs/fleet.md` says.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::process::Signal;

use super::failover::{Dalli, Failover, Proxied, signpost};
use crate::support::{Client, Fleet, eventually};

const CLIENTS: usize = 2;
const KEYS: usize = 60;

#[derive(Clone, Copy, Debug)]
enum Action {
    Kill,
    Stop,
    Pause,
    Upgrade,
    /// An upgrade in place of a node that has just returned.
    KillAndUpgrade,
}

const ACTIONS: [Action; 5] =
    [Action::Kill, Action::Stop, Action::Pause, Action::Upgrade, Action::KillAndUpgrade];

/// What one client has done.
#[derive(Default)]
struct Tally {
    /// By a key's own node: the reads that it has answered, and those that a stand-in has.
    at_home: [AtomicU64; 4],
    elsewhere: [AtomicU64; 4],
}

struct Run {
    fleet: Fleet,
    flags: &'static str,
    tallies: Arc<[Tally; CLIENTS]>,
    /// The first stale value that a key's own node has served.
    stale: Arc<Mutex<Option<String>>>,
    random: fastrand::Rng,
}

fn keys(client: usize) -> impl Iterator<Item = String> {
    (0..KEYS).map(move |number| format!("{{{number}-{client}-key}}"))
}

fn signposts() -> Vec<String> {
    (0..CLIENTS).flat_map(keys).map(|key| signpost(&key)).collect()
}

impl Run {
    /// Every node starts with the signposts, which are the keys that nobody touches.
    fn new(catches_up: bool, flags: &'static str) -> Self {
        let mut fleet = Fleet::without_catching_up();
        for number in Fleet::NODES {
            let set = |key| format!("set {key} 0 0 1|{number}|");
            fleet
                .node(number)
                .client()
                .converse(&signposts().into_iter().map(set).collect::<String>());
            fleet.stop(number);
        }
        fleet.catches_up = catches_up;
        let seed = std::env::var("WINDROW_FLEET_SEED").map_or(1, |seed| seed.parse().unwrap());
        Self {
            fleet: fleet.with_nodes(&Fleet::NODES, flags),
            flags,
            tallies: Arc::default(),
            stale: Arc::default(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// Takes each action twice, or until a value is stale. Returns that value's story.
    fn stale_read(mut self, clients: [impl Failover; CLIENTS]) -> Option<String> {
        let mut actions = [ACTIONS, ACTIONS].concat();
        self.random.shuffle(&mut actions);
        std::thread::scope(|scope| {
            // The load ends when this is dropped, which a failed check does too.
            let running = Arc::new(());
            for (number, mut client) in clients.into_iter().enumerate() {
                let mut oracle = Oracle::fill(&mut client, number, self.random.fork());
                let (running, tallies) = (Arc::downgrade(&running), Arc::clone(&self.tallies));
                let stale = Arc::clone(&self.stale);
                scope.spawn(move || {
                    while running.strong_count() > 0 {
                        if let Err(story) = oracle.step(&mut client, &tallies[number]) {
                            stale.lock().unwrap().get_or_insert(story);
                        }
                    }
                });
            }
            for action in actions {
                let victim = self.random.usize(1..=3);
                self.take(action, victim);
                self.fleet.await_caught_up(victim);
                self.await_reads(|tally| &tally.at_home[victim], || false);
                if let Some(story) = self.stale.lock().unwrap().take() {
                    return Some(format!("after {action:?} of node {victim}, {story}"));
                }
            }
            for number in Fleet::NODES {
                let all = signposts();
                eventually("the untouched keys hit", || self.fleet.held_by(number, &all) == all);
            }
            self.stale.lock().unwrap().take()
        })
    }

    fn take(&mut self, action: Action, victim: usize) {
        match action {
            Action::Kill => {
                self.fleet.kill(victim);
                self.await_failover(victim);
                self.fleet.start(victim, self.flags);
            }
            Action::Stop => {
                self.fleet.stop(victim);
                self.await_failover(victim);
                self.fleet.start(victim, self.flags);
            }
            Action::Pause => {
                self.fleet.node(victim).signal(Signal::STOP);
                self.await_failover(victim);
                self.fleet.node(victim).signal(Signal::CONT);
            }
            Action::Upgrade => self.fleet.node(victim).upgrade(),
            Action::KillAndUpgrade => {
                self.take(Action::Kill, victim);
                self.fleet.node(victim).upgrade();
            }
        }
    }

    /// Returns at some moment after every client has gone on without the victim.
    fn await_failover(&mut self, victim: usize) {
        // A client may have been sending the victim another node's keys. That node then hides its
        // items, the signposts too, until the victim is back.
        let others = Fleet::NODES.into_iter().filter(|&number| number != victim);
        let mut others: Vec<_> = others.map(|number| self.fleet.node(number).client()).collect();
        let mut is_hiding = |other: &mut Client| {
            other.stats().get("peers_awaited").is_some_and(|count| count != "0")
        };
        self.await_reads(
            |tally| &tally.elsewhere[victim],
            || others.iter_mut().any(&mut is_hiding),
        );
        std::thread::sleep(Duration::from_millis(self.random.u64(..400)));
    }

    fn await_reads(
        &self,
        count: impl Fn(&Tally) -> &AtomicU64,
        mut is_futile: impl FnMut() -> bool,
    ) {
        let goals = self.tallies.each_ref().map(|tally| count(tally).load(SeqCst) + 20);
        for (tally, goal) in self.tallies.iter().zip(goals) {
            eventually("a client is served", || count(tally).load(SeqCst) >= goal || is_futile());
        }
    }
}

struct Key {
    name: String,
    home: usize,
    /// The last change that was acknowledged, and those that have failed since.
    possible: Vec<Option<String>>,
}

struct Oracle {
    keys: Vec<Key>,
    changes: u64,
    random: fastrand::Rng,
}

impl Oracle {
    fn fill(client: &mut impl Failover, number: usize, random: fastrand::Rng) -> Self {
        let key = |name: String| {
            assert!(client.change(&name, Some("0")));
            let home = client.read(&name).node.expect("every node is up");
            Key { name, home, possible: vec![Some("0".to_owned())] }
        };
        let keys: Vec<_> = keys(number).map(key).collect();
        assert!(Fleet::NODES.iter().all(|&node| keys.iter().any(|key| key.home == node)));
        Self { keys, changes: 0, random }
    }

    fn step(&mut self, client: &mut impl Failover, tally: &Tally) -> Result<(), String> {
        // The load leaves the nodes most of a small machine.
        std::thread::sleep(Duration::from_micros(300));
        let Key { name, home, possible } = &mut self.keys[self.random.usize(..KEYS)];
        let choice = self.random.u8(..10);
        if choice < 4 {
            self.changes += 1;
            let value = (choice > 0).then(|| self.changes.to_string());
            if client.change(name, value.as_deref()) {
                possible.clear();
            }
            possible.push(value);
            return Ok(());
        }
        let found = client.read(name);
        match found.node {
            Some(node) if node != *home => {
                tally.elsewhere[*home].fetch_add(1, SeqCst);
                return Ok(());
            }
            node => tally.at_home[*home].fetch_add(node.is_some().into(), SeqCst),
        };
        match found.value.is_none() || possible.contains(&found.value) {
            true => Ok(()),
            false => Err(format!("{name} was {found:?}, and not one of {possible:?}")),
        }
    }
}

/// The outer none is a test that is skipped.
fn behind_twemproxy(catches_up: bool) -> Option<Option<String>> {
    let run = Run::new(catches_up, "");
    let _proxy = Proxied::start_proxy(&run.fleet)?;
    let clients = std::array::from_fn(|_| Proxied::connect(&run.fleet));
    Some(run.stale_read(clients))
}

fn behind_dalli(catches_up: bool) -> Option<Option<String>> {
    let run = Run::new(catches_up, "--durability consistent");
    let clients =
        [Dalli::start(&run.fleet, &Fleet::NODES)?, Dalli::start(&run.fleet, &Fleet::NODES)?];
    Some(run.stale_read(clients))
}

#[test]
fn behind_twemproxy_no_node_returns_with_a_stale_value() {
    behind_twemproxy(true).into_iter().for_each(|stale| assert_eq!(stale, None));
}

#[test]
fn behind_dalli_no_node_returns_with_a_stale_value() {
    behind_dalli(true).into_iter().for_each(|stale| assert_eq!(stale, None));
}

#[test]
fn without_catching_up_both_read_stale_values() {
    let runs = [behind_twemproxy(false), behind_dalli(false)];
    runs.into_iter().flatten().for_each(|stale| assert!(stale.is_some()));
}
