//! `fairness`: whether crowds, slow clients and stalled ones are all served, within `-m`.

mod scenarios;
mod trial;

use std::path::PathBuf;

use anyhow::Result;
use clap::value_parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::options::size;
use super::rig::{self, Rig};
use crate::comparison::Findings;
use crate::peers::windrow::Windrow;

#[derive(Debug, clap::Args)]
#[command(mut_arg("rounds", |rounds| rounds.default_value("3")))]
pub(super) struct Options {
    /// The scenarios to run [default: all]
    #[arg(long, value_enum, value_name = "NAMES", value_delimiter = ',')]
    only: Vec<Scenario>,
    /// The size of windrow's store
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = size)]
    device_size: u64,
    /// windrow's -m, which burst-4000 doubles
    #[arg(long, value_name = "MIB", default_value_t = 64, value_parser = value_parser!(u32).range(1..))]
    memory: u32,
    /// The number of clients, as a percentage of each scenario's own, up to 100
    #[arg(long, value_name = "PERCENT", default_value_t = 100, value_parser = value_parser!(u32).range(1..=100))]
    clients: u32,
    /// Fill the index first instead of the hot cache, so that connections can borrow no memory
    #[arg(long)]
    full_index: bool,
    /// The memcached to run
    #[arg(long, value_name = "PATH", default_value = "memcached")]
    memcached: PathBuf,
    #[command(flatten)]
    rig: rig::Options,
    #[command(flatten)]
    windrow: Windrow,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Scenario {
    /// The tail of 900 clients that get and set 100 KB
    Crowd,
    /// A fast client's gets, beside 100 clients that upload slowly
    Uploaders,
    /// 100 clients that read 1 MB slowly
    SlowReaders,
    /// 100 clients that ask for 10 MB each, and start to read late
    LateReaders,
    /// Peak memory when 1,000 connections each send a set and a get at once
    Burst,
    /// The same with 4,000 connections, and twice the memory
    #[value(name = "burst-4000")]
    Burst4000,
    /// How much of its limit on bytes a tenant gets with 80 connections
    TenantRate,
    /// A fast client's gets, beside 200 clients that stall for good
    Stalled,
}

/// What every scenario is given.
#[derive(Clone, Copy)]
struct Bench<'a> {
    options: &'a Options,
    rig: &'a Rig<'a>,
}

impl Bench<'_> {
    /// How many clients stand for a scenario's `count`.
    fn clients(self, count: u32) -> u32 {
        (count * self.options.clients).div_ceil(100)
    }
}

pub(super) fn run(options: &Options) -> Result<Findings> {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    options.rig.run(&options.only, |scenario, rig, section| {
        let bench = Bench { options, rig };
        match scenario {
            Scenario::Crowd => scenarios::crowd(bench, section),
            Scenario::Uploaders => scenarios::uploaders(bench, section),
            Scenario::SlowReaders => scenarios::slow_readers(bench, section),
            Scenario::LateReaders => scenarios::late_readers(bench, section),
            Scenario::Burst => scenarios::burst(bench, (1000, 20_000), 1, section),
            Scenario::Burst4000 => scenarios::burst(bench, (4000, 15_000), 2, section),
            Scenario::TenantRate => scenarios::tenant_rate(bench, section),
            Scenario::Stalled => scenarios::stalled(bench, section),
        }
    })
}
