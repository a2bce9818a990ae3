//! A node that returns from an outage drops what was changed on its peers meanwhile.
//!
//! Most tests play a client that fails over, by sending to the node that would stand in.

mod access;
mod changes;
mod failover;
mod faults;
mod outages;
mod peers;
mod record;
mod relay;
mod sightings;
mod upgrades;

use crate::support::{Client, Fleet, eventually};

/// Two nodes that list only each other.
fn pair(flags: &str) -> Fleet {
    pair_with(&[1, 2], flags)
}

fn pair_with(running: &[usize], flags: &str) -> Fleet {
    let fleet = Fleet::new();
    fleet.deploy("cluster.list", &[("192.0.2.3:11211\n", "")]);
    fleet.with_nodes(running, flags)
}

fn store(client: &mut Client, keys: &str) {
    keys.split(' ').for_each(|key| client.set(key, b"1"));
}

/// Those of `keys`, which are apart by spaces, that hit.
fn hits(client: &mut Client, keys: &str) -> String {
    keys.split(' ').filter(|key| client.get(key).is_some()).collect::<Vec<_>>().join(" ")
}

/// Waits until exactly `kept` of the keys hit. None of the others may hit at any time.
fn await_only(client: &mut Client, keys: &str, kept: &str) {
    eventually("the untouched keys hit", || {
        let found = hits(client, keys);
        let stale = found.split_whitespace().find(|&key| kept.split(' ').all(|one| one != key));
        assert_eq!(stale, None, "a stale value was served");
        found == kept
    });
}

/// Deletes a key on a stand-in, which does not have it.
fn delete_on(fleet: &mut Fleet, number: usize, key: &str) {
    assert_eq!(fleet.node(number).client().ask(&format!("delete {key}")), "NOT_FOUND");
}

fn await_stat(fleet: &mut Fleet, number: usize, name: &str, value: u64) {
    let mut client = fleet.node(number).client();
    eventually(&format!("{name} is {value}"), || client.stat(name) == value);
}
