//! A seeded simulator: the real engine, on simulated drives and time, against a model.
//!
//! ```text
//! world ── starts, troubles and ends ──► process ── clients ──► the engine ──► machine ── disk
//!                                           └── every answer ──► oracle ── model
//! ```
//!
//! `WINDROW_SIM_SEED` replays one simulation. `WINDROW_SIM_CUTS` sets how many power cuts to run,
//! and `WINDROW_SIM_FIRST` the first seed.

mod client;
mod confinement;
mod disk;
mod encryption;
mod machine;
mod model;
mod oracle;
mod process;
mod scan;
mod scenario;
mod tenants;
mod trouble;
mod version_1;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use scenario::{Load, Scenario, Trouble};
use world::{EventCounts, World};

use crate::base::config::Durability;
use crate::base::failpoint::{ENABLED, Failpoint};

const CUTS_PER_WORLD: u64 = 100;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("a number"))
}

/// Runs the simulation for a seed. Returns its event counts, or the guarantee that it broke.
fn run(seed: u64) -> Result<EventCounts, String> {
    let mut random = Rng::with_seed(seed);
    let scenario = Scenario::draw(&mut random);
    let mut world = World::new(random, scenario.clone());
    match catch_unwind(AssertUnwindSafe(|| world.run(CUTS_PER_WORLD))) {
        Ok(()) => Ok(world.counts.clone()),
        Err(panic) => {
            let text = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref::<&str>().copied());
            let (cause, cuts) = (text.unwrap_or("a panic"), world.counts.power_cuts);
            Err(format!(
                "{cause}, after {cuts} power cuts; replay with WINDROW_SIM_SEED={seed}; {scenario:?}"
            ))
        }
    }
}

#[test]
fn every_promise_holds() {
    if let Some(seed) = setting("WINDROW_SIM_SEED") {
        return println!("{:?}", run(seed).unwrap());
    }
    let first = setting("WINDROW_SIM_FIRST").unwrap_or(0);
    let worlds = setting("WINDROW_SIM_CUTS").unwrap_or(10_000).div_ceil(CUTS_PER_WORLD);
    let (mut all_counts, mut failures) = (Vec::new(), Vec::new());
    for seed in first..first + worlds {
        let outcome = run(seed).inspect_err(|failure| println!("{failure}"));
        outcome.map_or_else(|failure| failures.push(failure), |counts| all_counts.push(counts));
        if failures.len() == 10 {
            break;
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));

    // A simulation that no longer reaches these would pass whatever the engine did.
    let reached = |name: &str, of: fn(&EventCounts) -> u64| {
        let total: u64 = all_counts.iter().map(of).sum();
        println!("{name}: {total}");
        assert!(total > 0, "there were no {name}");
    };
    reached("power cuts", |counts| counts.power_cuts);
    reached("cuts in a format", |counts| counts.cuts_in_format);
    reached("cuts in recovery", |counts| counts.cuts_in_recovery);
    reached("cuts in reclaim", |counts| counts.cuts_in_reclaim);
    reached("cuts in a resize", |counts| counts.cuts_in_resize);
    reached("migrations", |counts| counts.migrations);
    reached("cuts in a migration", |counts| counts.cuts_in_migration);
    reached("conversions", |counts| counts.conversions);
    reached("cuts in a conversion", |counts| counts.cuts_in_conversion);
    reached("changes of the master key", |counts| counts.rotations);
    reached("indexes that were taken over", |counts| counts.inherited_indexes);
    reached("resizes of the index", |counts| counts.index_resizes);
    reached("requests", |counts| counts.requests);
    reached("key scans", |counts| counts.scans);
    reached("appends that kept chunks", |counts| counts.appends);
    reached("evictions", |counts| counts.evictions);
    reached("copies", |counts| counts.copies);
    reached("hits in RAM", |counts| counts.hot_cache_hits);
    reached("joined reads", |counts| counts.joined_reads);
    reached("values over budget", |counts| counts.unadmitted);
    reached("evictions by quota", |counts| counts.quota_evictions);
    reached("deleted tenants", |counts| counts.deleted_tenants);
    reached("findings of damage", |counts| counts.damaged);
    reached("read errors", |counts| counts.read_errors);
    reached("failed drives", |counts| counts.failed_drives);
    reached("starts with a drive missing", |counts| counts.missing_drives);
}

#[test]
fn a_seed_replays_exactly() {
    let [first, again, other] = [0, 0, 1].map(|seed| run(seed).unwrap());
    assert_eq!(first, again);
    assert_ne!(first, other);
    assert_eq!(other, run(1).unwrap());
}

/// Whether a scenario is worth running in search of a failpoint.
type Suits = fn(&Scenario) -> bool;

/// Each failpoint, with the words of the check that must catch it. Any other panic does not count.
/// The search starts at the given seed. If the test prints a later one, put that here to save time.
const CAUGHT_BY: [(Failpoint, &str, u64, Suits); 15] = [
    (Failpoint::DroppedFlush, LOST, 3, |_| true),
    (Failpoint::SegmentFreedEarly, REFUSED_AS_DAMAGED, 74, |one| !one.evict),
    (Failpoint::EvictedBeforeRetired, RESURRECTED, 10_816, |one| {
        one.index_buckets.is_some()
            && one.load == Load::Heavy
            && one.durability == Durability::Consistent
    }),
    (Failpoint::TombstoneDroppedEarly, RESURRECTED, 3, |_| true),
    (Failpoint::NoteNotAwaited, RESURRECTED, 0, |one| one.durability == Durability::Consistent),
    (Failpoint::OriginalForgotten, RESURRECTED, 58, |one| {
        one.load != Load::Light && one.durability == Durability::Always
    }),
    (Failpoint::PaddingTakenForRecords, RESURRECTED, 700, |one| {
        one.durability == Durability::Consistent && one.unit_bytes > 4096
    }),
    (Failpoint::DamageTakenForTornTail, NEVER_COUNTED, 34, |one| one.trouble == Trouble::Media),
    (Failpoint::SuperblocksWrittenTogether, BOTH_COPIES, 13, |one| one.load == Load::Light),
    (Failpoint::KeyNotCompared, NOT_THE_LATEST, 2, |one| one.tag_mask == 1),
    (Failpoint::FailedFlushRetried, RESURRECTED, 120, |one| one.trouble == Trouble::Failures),
    (Failpoint::StaleDriveTrusted, RESURRECTED, 78, |one| one.trouble == Trouble::Absences),
    (Failpoint::UnadmittedKeepsOld, NOT_THE_LATEST, 7, |one| one.budgeted),
    (Failpoint::ClearingNotAwaited, RESURRECTED, 4, |one| one.tenants),
    (Failpoint::ReadErrorTakenForDamage, REFUSED_AS_DAMAGED, 0, |one| {
        one.trouble == Trouble::Outages
    }),
];
const NEVER_COUNTED: &str = "was lost to damage that was never counted";
const BOTH_COPIES: &str = "both copies of the store's superblock";
const LOST: &str = "was lost from a sound drive";
const RESURRECTED: &str = "with the older value";
const NOT_THE_LATEST: &str = "and not the last of";
const REFUSED_AS_DAMAGED: &str = "--accept-damage";

#[test]
fn every_failpoint_is_caught_by_its_own_check() {
    let check = |(failpoint, words, first, suits): (Failpoint, &str, u64, Suits)| {
        ENABLED.set(Some(failpoint));
        let is_caught = |&seed: &u64| run(seed).is_err_and(|failure| failure.contains(words));
        let seeds = (first..).filter(|&seed| suits(&Scenario::draw(&mut Rng::with_seed(seed))));
        let seed = seeds.take(200).find(is_caught);
        ENABLED.set(None);
        let seed = seed.unwrap_or_else(|| panic!("{failpoint:?} never gave \"{words}\""));
        println!("{failpoint:?} is caught with seed {seed}");
        assert!(run(seed).is_ok(), "seed {seed} fails without {failpoint:?} too");
    };
    std::thread::scope(|scope| {
        for catch in CAUGHT_BY {
            scope.spawn(move || check(catch));
        }
    });
}
