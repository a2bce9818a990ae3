//! What one flipped bit costs, for each kind of thing that it can hit.

use std::rc::Rc;

use fastrand::Rng;

use super::client::Intent;
use super::model::{Content, Model};
use super::process::Process;
use super::scenario::{Encryption, Load, Scenario, Trouble};
use super::world::{End, SETTLE_US, World};
use crate::api::store::{Status, Store};
use crate::base::clock::Expiry;
use crate::base::config::{Config, Durability};
use crate::base::hash::Hasher;
use crate::base::ids::TenantId;
use crate::format::BLOCK_BYTES;
use crate::format::block::HEADER_BYTES;
use crate::format::journal::JournalRoot;
use crate::format::secret::Secret;
use crate::format::superblock::Superblock;
use crate::log::contents::Want;

const SEGMENT_BYTES: usize = 256 << 10;
const KEYS: usize = 400;
/// A key whose value is in the first segment, and whose tombstone is in the last.
const DELETED: usize = 7;

/// A store of one partition, after a power cut. Its keys were stored in order, so that the first
/// are in a sealed segment and the last in the open one.
fn crashed_store() -> World {
    let scenario = Scenario {
        load: Load::Light,
        trouble: Trouble::None,
        durability: Durability::Periodic,
        evict: true,
        disks: 1,
        disk_bytes: 16 << 20,
        partitions: 1,
        unit_bytes: BLOCK_BYTES,
        keys: KEYS,
        tag_mask: u32::MAX,
        index_buckets: None,
        budgeted: false,
        compresses: false,
        tenants: false,
        encryption: Encryption::Never,
    };
    let mut world = World::new(Rng::with_seed(1), scenario);
    let mut process = world.start(false).expect("the power is on");
    let store = |key: usize| {
        let content = Content(Rc::from(value(key)), 0..1000);
        (key, Intent::Store { flags: 0, expiry: Expiry::NEVER, content })
    };
    for request in (0..KEYS).map(store).chain([(DELETED, Intent::Delete)]) {
        assert!(process.begin(&world.oracle, |_| request));
        process.run_until(&mut world.oracle, usize::MAX, |process| process.is_idle());
    }
    process.rest(&mut world.oracle, SETTLE_US);
    world.end(process, End::PowerCut);
    world
}

fn value(key: usize) -> Vec<u8> {
    format!("<{key:8}>").repeat(100).into_bytes()
}

/// The offsets of the first and the last occurrence of `bytes` on the disk.
fn places(disk: &[u8], bytes: &[u8]) -> (usize, usize) {
    let mut windows = disk[..4 * SEGMENT_BYTES].windows(bytes.len());
    (
        windows.clone().position(|window| window == bytes).unwrap(),
        windows.rposition(|window| window == bytes).unwrap(),
    )
}

/// The keys that are lost when a bit flips at the offset that `aim` picks.
fn lost_by(aim: impl Fn(&[u8]) -> usize) -> Vec<usize> {
    let mut world = crashed_store();
    flip(&mut world, aim);
    let mut process = world.start(false).expect("the power is on");
    let mut lost = Vec::new();
    process.audit(
        &mut world.oracle,
        |_, _| Want::Value,
        |_, key, item, _| {
            assert!(item.is_none() || key != DELETED, "a deleted key came back");
            lost.extend((item.is_none() && key != DELETED).then_some(key));
        },
    );
    assert!(lost.is_empty() || world.oracle.store.as_ref().unwrap().stats().damaged > 0);
    lost
}

fn flip(world: &mut World, aim: impl Fn(&[u8]) -> usize) {
    let disk = &mut world.oracle.machine.state().disks[0].bytes;
    let offset = aim(disk);
    disk[offset] ^= 4;
    world.oracle.harmed = true;
}

fn tombstone(disk: &[u8]) -> usize {
    let Secret::Clear(secret) = Superblock::decode(disk).unwrap().secret else { unreachable!() };
    let hash = Hasher::new(&secret, u32::MAX).hash(TenantId::NONE, &Model::name(DELETED));
    places(disk, &hash.place.to_le_bytes()).1
}

#[test]
fn a_superblock_a_summary_or_a_sealed_batch_header_costs_nothing() {
    let seal = 2 * SEGMENT_BYTES - BLOCK_BYTES;
    let block = seal - BLOCK_BYTES;
    for offset in [
        20,
        BLOCK_BYTES + 20,
        JournalRoot::ANCHOR.0 as usize + 20,
        seal + 9,
        seal + HEADER_BYTES,
        block + 9,
        block + 100,
        SEGMENT_BYTES + 9,
    ] {
        assert_eq!(lost_by(|_| offset), [0; 0], "at {offset}");
    }
}

#[test]
fn a_value_or_a_sealed_record_header_costs_its_key() {
    for (key, from_value) in [(10, 500), (10, -1), (10, -20), (KEYS - 2, 500)] {
        assert_eq!(
            lost_by(|disk| places(disk, &value(key)).0.wrapping_add_signed(from_value)),
            [key]
        );
    }
}

#[test]
fn a_tombstone_in_the_open_segment_costs_all_that_is_older() {
    assert_eq!(lost_by(tombstone).len(), KEYS - 1);
}

#[test]
fn a_store_that_may_not_evict_refuses_that_loss_until_it_is_accepted() {
    let mut world = crashed_store();
    flip(&mut world, tombstone);
    // A shared disk is written to, to claim it, before recovery. That would change the bytes
    // compared below.
    world.oracle.machine.state().disks[0].shared = false;
    let before = world.oracle.machine.state().disks[0].bytes.clone();
    for accept_damage in [false, true] {
        world.oracle.machine.state().instant = true;
        let config = Config { evict: false, accept_damage, ..world.config() };
        let (store, cores) = Store::open_on(&config, &world.oracle.machine).unwrap();
        let mut process = Process::new(cores, 0);
        process.run_until(&mut world.oracle, usize::MAX, |_| {
            !matches!(store.status(), Status::Recovering { .. })
        });
        let refusal = process.worker().outcome().err().map(|error| error.to_string());
        assert_eq!(refusal.is_some_and(|text| text.contains("--accept-damage")), !accept_damage);
        assert_eq!(world.oracle.machine.state().disks[0].bytes == before, !accept_damage);
    }
}
