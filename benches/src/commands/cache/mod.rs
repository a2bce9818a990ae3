//! `cache`: what windrow keeps and what it writes under ordinary traffic, with default flags.

mod clients;
mod expiry;
mod hot_key;
mod hot_set;
mod nearly_full;
mod sets;
mod small_changes;
mod trial;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::value_parser;

use super::options::{seconds, size};
use super::rig::{self, Rig};
use crate::comparison::Findings;
use crate::peers::windrow::Windrow;

#[derive(Debug, clap::Args)]
#[command(mut_arg("seconds", |seconds| seconds.default_value("1")))]
pub(super) struct Options {
    /// The scenarios to run [default: all]
    #[arg(long, value_enum, value_name = "NAMES", value_delimiter = ',')]
    only: Vec<Scenario>,
    /// The size of windrow's store
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = size)]
    device_size: u64,
    /// The size of a value, up to 512K, where the scenario does not name one
    #[arg(long, value_name = "SIZE", default_value = "4K", value_parser = value_size)]
    value_size: u64,
    /// How many times a flood or a run of rewrites stores the size of the store, up to 100
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u32).range(1..=100))]
    laps: u32,
    /// How long full-locks, full-touches and trickle run, and the most that tenant-expiry waits
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    duration: Duration,
    /// windrow's -m [default: 64, or more if the index needs it]
    #[arg(long, value_name = "MIB")]
    memory: Option<u32>,
    /// The memcached to run
    #[arg(long, value_name = "PATH", default_value = "memcached")]
    memcached: PathBuf,
    #[command(flatten)]
    rig: rig::Options,
    #[command(flatten)]
    windrow: Windrow,
}

fn value_size(text: &str) -> Result<u64> {
    let bytes = size(text)?;
    ensure!(bytes <= 512 << 10, "a value may have 512K at most");
    Ok(bytes)
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Scenario {
    /// Items lost from a store that is 78% full, during lock cycles
    FullLocks,
    /// The same during touches of 20 items
    FullTouches,
    /// The same during rewrites of 100 keys, and their write amplification
    FullRewrites,
    /// How much is kept of a hot set that takes 30% of the store, beside a flood of new keys
    #[value(name = "hot-set-30")]
    HotSet30,
    /// The same with 40%
    #[value(name = "hot-set-40")]
    HotSet40,
    /// Items with long TTLs that are lost while items with short ones expire among them
    MixedTtls,
    /// One client's cycles of add and delete, against memcached
    Locks,
    /// One client's increments of one counter, against memcached
    Counter,
    /// GiB written a day for 100 new items of 100 bytes a second
    Trickle,
    /// Bytes written by a touch of 50 KB
    Touch,
    /// Bytes written by an append of one byte to 300 KB
    Append,
    /// The rate of such appends from 64 clients, against one client and memcached
    Appenders,
    /// Write amplification of a full cache of 1 KiB items, with sets of new keys alone
    SetsNew,
    /// The same with random keys, of which the store can hold about half
    SetsRandom,
    /// hot-set-30 within a tenant's quota
    #[value(name = "tenant-hot-set-30")]
    TenantHotSet30,
    /// hot-set-40 within a tenant's quota
    #[value(name = "tenant-hot-set-40")]
    TenantHotSet40,
    /// Write amplification with all quotas sold and full, and one busy tenant
    TenantWear,
    /// How long expired items count against a quota
    TenantExpiry,
}

/// What every scenario is given.
#[derive(Clone, Copy)]
struct Bench<'a> {
    options: &'a Options,
    rig: &'a Rig<'a>,
}

pub(super) fn run(options: &Options) -> Result<Findings> {
    options.rig.run(&options.only, |scenario, rig, section| {
        let bench = Bench { options, rig };
        match scenario {
            Scenario::FullLocks => nearly_full::locks(bench, section),
            Scenario::FullTouches => nearly_full::touches(bench, section),
            Scenario::FullRewrites => nearly_full::rewrites(bench, section),
            Scenario::HotSet30 => hot_set::in_store(bench, 30, section),
            Scenario::HotSet40 => hot_set::in_store(bench, 40, section),
            Scenario::MixedTtls => expiry::mixed(bench, section),
            Scenario::Locks => hot_key::locks(bench, section),
            Scenario::Counter => hot_key::counter(bench, section),
            Scenario::Trickle => sets::trickle(bench, section),
            Scenario::Touch => small_changes::touch(bench, section),
            Scenario::Append => small_changes::append(bench, section),
            Scenario::Appenders => hot_key::appenders(bench, section),
            Scenario::SetsNew => sets::new_keys(bench, section),
            Scenario::SetsRandom => sets::random_keys(bench, section),
            Scenario::TenantHotSet30 => hot_set::in_quota(bench, 30, section),
            Scenario::TenantHotSet40 => hot_set::in_quota(bench, 40, section),
            Scenario::TenantWear => sets::busy_tenant(bench, section),
            Scenario::TenantExpiry => expiry::tenant(bench, section),
        }
    })
}
