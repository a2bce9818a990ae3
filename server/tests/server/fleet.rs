//! Several nodes behind a proxy, behind a client that keeps replicas, and found by discovery.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::process::Signal;

use crate::support::{Fleet, Model, Php, Router, Twemproxy, eventually, python};

/// The node that is killed.
const VICTIM: usize = 2;

#[test]
fn behind_twemproxy_a_killed_node_costs_only_its_own_keys_and_comes_back_warm() {
    let fleet = Fleet::running();
    let Some(proxy) = Twemproxy::start(&fleet, &[]) else { return };
    let outage = kill_under_load(fleet, false, std::array::from_fn(|_| proxy.connect()));
    assert_eq!(outage.missing, outage.victims_keys);
}

#[test]
fn behind_ketama_with_replicas_a_killed_node_costs_no_key_and_comes_back_warm() {
    let fleet = Fleet::running();
    let clients = std::array::from_fn(|_| Php::with_shipped_class(&fleet));
    let [Some(a), Some(b), Some(c), Some(d)] = clients else { return };
    assert_eq!(kill_under_load(fleet, true, [a, b, c, d]).missing, [""; 0]);
}

#[test]
fn the_replicas_built_into_libmemcached_serve_a_killed_nodes_keys() {
    let mut fleet = Fleet::without_catching_up();
    let Some(mut writer) = Php::with_built_in_replicas(&fleet) else { return };
    let model = Model::fill(&mut writer, 0, 60);
    writer.finish();
    assert!(!fleet.held_by(VICTIM, model.keys()).is_empty());
    fleet.kill(VICTIM);
    assert_eq!(model.missing(&mut Php::with_built_in_replicas(&fleet).unwrap()), [""; 0]);
}

/// What became of some keys that were stored once, before the load.
struct Outage {
    victims_keys: Vec<String>,
    /// Those that could not be read while the victim was down.
    missing: Vec<String>,
}

/// Kills a node and starts it again, while three clients send load and check every value. With
/// replicas, the node drops the keys that changed around its outage, as its peers have them too.
fn kill_under_load(
    mut fleet: Fleet,
    has_replicas: bool,
    [mut own, others @ ..]: [impl Router; 4],
) -> Outage {
    let mut resting = Model::fill(&mut own, 0, 60);
    let victims_keys = fleet.held_by(VICTIM, resting.keys());
    assert!((1..60).contains(&victims_keys.len()), "{victims_keys:?}");
    if has_replicas {
        fleet.let_margin_pass();
    }
    let served = [const { AtomicU64::new(0) }; 3];
    let each_client_is_served = || {
        for (count, goal) in served.each_ref().map(|count| (count, count.load(Relaxed) + 100)) {
            eventually("a client is served", || count.load(Relaxed) >= goal);
        }
    };
    let missing = std::thread::scope(|scope| {
        // The load ends when this is dropped, which a failed check does too.
        let running = Arc::new(());
        for (seed, (mut router, count)) in (1..).zip(others.into_iter().zip(&served)) {
            let running = Arc::downgrade(&running);
            scope.spawn(move || {
                let mut model = Model::fill(&mut router, seed, 20);
                while running.strong_count() > 0 {
                    count.fetch_add(model.step(&mut router).into(), Relaxed);
                }
                eventually("every value is there", || {
                    model.missing(&mut router).is_empty() || has_replicas
                });
            });
        }
        each_client_is_served();
        fleet.kill(VICTIM);
        each_client_is_served();
        let missing = resting.missing(&mut own);
        // What the victim cannot hear of is never acknowledged, so it cannot return stale unseen.
        let doomed = &victims_keys[0];
        assert!(!resting.delete(&mut own, doomed));

        fleet.start(VICTIM, "");
        // It drops that key if the failed delete has reached a replica.
        let kept = &victims_keys[1..];
        eventually("the victim has its keys", || fleet.held_by(VICTIM, kept) == kept);
        eventually("every key hits", || resting.missing(&mut own).is_empty());
        eventually("the delete is acknowledged", || resting.delete(&mut own, doomed));
        assert_eq!(Fleet::NODES.map(|n| fleet.node(n).client().get(doomed)), [None, None, None]);
        each_client_is_served();
        missing
    });
    Outage { victims_keys, missing }
}

/// A fleet that does not catch up, behind a twemproxy that ejects. Its victim is down, and has missed
/// two changes.
struct Missed {
    fleet: Fleet,
    client: Box<dyn Router>,
    /// It went from `first` to `second`.
    replaced: String,
    deleted: String,
    _proxy: Twemproxy,
}

impl Missed {
    fn new() -> Option<Self> {
        let mut fleet = Fleet::without_catching_up();
        let ejecting =
            "auto_eject_hosts: true\n  server_failure_limit: 1\n  server_retry_timeout: 200";
        let proxy = Twemproxy::start(&fleet, &[("auto_eject_hosts: false", ejecting)])?;
        let mut client = Box::new(proxy.connect());
        let keys: Vec<_> = (0..50).map(|n| format!("{n}:key")).collect();
        keys.iter().for_each(|key| assert!(client.change(key, Some("first"))));
        let [replaced, deleted] = fleet.held_by(VICTIM, &keys).first_chunk().unwrap().clone();
        fleet.kill(VICTIM);
        eventually("a set is acknowledged", || client.change(&replaced, Some("second")));
        eventually("a delete is acknowledged", || client.change(&deleted, None));
        Some(Self { fleet, client, replaced, deleted, _proxy: proxy })
    }

    /// What the two keys hold once the victim is back in the ring.
    fn after_return(&mut self, flags: &str) -> [Option<String>; 2] {
        self.fleet.start(VICTIM, flags);
        let mut victim = self.fleet.node(VICTIM).client();
        eventually("the proxy asks the victim", || {
            self.client.read(&self.replaced);
            victim.stat("cmd_get") > 0
        });
        [&self.replaced, &self.deleted].map(|key| self.client.read(key))
    }
}

#[test]
fn an_ejected_node_returns_with_values_that_were_replaced_and_deleted() {
    let Some(mut missed) = Missed::new() else { return };
    assert_eq!(missed.after_return(""), [Some("first".into()), Some("first".into())]);
}

#[test]
fn discard_after_empties_the_returning_node_but_not_the_one_that_stood_in() {
    let Some(mut missed) = Missed::new() else { return };
    // The outage is at least this long.
    std::thread::sleep(Duration::from_millis(1100));
    assert_eq!(missed.after_return("--discard-after 1s"), [None, None]);

    let Missed { fleet, client, replaced, .. } = &mut missed;
    assert!(client.change(replaced, Some("third")));
    fleet.kill(VICTIM);
    eventually("the stand-in's copy is back", || {
        client.read(replaced).as_deref() == Some("second")
    });
}

#[test]
fn a_discovery_client_finds_the_nodes_and_follows_a_changed_list() {
    let Some(mut django) = python("django_elastipymemcache", "discovery.py") else { return };
    // These hide nothing, even if a busy machine stalls them.
    let mut fleet = Fleet::new().with_nodes(&Fleet::NODES, "-M");
    django.arg(fleet.address(1).to_string()).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut django = django.spawn().unwrap();
    let mut answers = BufReader::new(django.stdout.take().unwrap()).lines();
    let mut stores_on = |fleet: &mut Fleet, name: &str, nodes: &[usize]| {
        let addresses: Vec<_> = nodes.iter().map(|&n| fleet.address(n).to_string()).collect();
        writeln!(django.stdin.as_mut().unwrap(), "{name} {}", addresses.join(" ")).unwrap();
        assert_eq!(answers.next().expect("the client failed").unwrap(), "done");
        // Django puts its version before each key.
        let keys: Vec<_> = (0..100).map(|n| format!(":1:{name}:{n}")).collect();
        let counts = Fleet::NODES.map(|number| fleet.held_by(number, &keys).len());
        assert_eq!(counts.map(|count| count > 0), Fleet::NODES.map(|n| nodes.contains(&n)));
        assert_eq!(counts.iter().sum::<usize>(), keys.len());
    };
    stores_on(&mut fleet, "all", &[1, 2, 3]);

    fleet.deploy("cluster.list", &[("192.0.2.3:11211\n", "")]);
    fleet.node(1).signal(Signal::HUP);
    stores_on(&mut fleet, "fewer", &[1, 2]);

    let named = format!("node-3.invalid|192.0.2.3|{}", fleet.address(3).port());
    fleet.deploy("cluster.list", &[("192.0.2.3:11211", &named)]);
    fleet.node(1).signal(Signal::HUP);
    stores_on(&mut fleet, "again", &[1, 2, 3]);
    assert!(django.wait().unwrap().success());
}
