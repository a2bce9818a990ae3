//! `load`: one workload against a server that is already running.

use std::fmt;
use std::net::ToSocketAddrs;
use std::time::Duration;

use anyhow::{Context, Result};

use super::Outcome;
use super::options::{Client, seconds, size};
use crate::load::{Dataset, Generator, Order, Report, Until, Workload};
use crate::progress::Progress;

#[derive(Debug, clap::Args)]
pub(super) struct Options {
    /// The server. Sets overwrite its keys that are numbers padded with zeros
    #[arg(long, value_name = "HOST:PORT")]
    server: String,
    /// How many keys to use
    #[arg(long, default_value_t = 100_000)]
    keys: u32,
    /// The size of a key
    #[arg(long, value_name = "BYTES", default_value_t = 16)]
    key_size: usize,
    /// The size of a value
    #[arg(long, value_name = "SIZE", default_value = "1K", value_parser = size)]
    value_size: u64,
    /// How to choose keys
    #[arg(long, value_enum, default_value_t = Order::Uniform)]
    order: Order,
    /// The share of requests that are sets
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u8).range(..=100))]
    set_percent: u8,
    /// How long to run
    #[arg(long, default_value = "10", value_parser = seconds)]
    seconds: Duration,
    /// Stop after this many requests instead
    #[arg(long, conflicts_with = "seconds")]
    requests: Option<u64>,
    /// Store every key first
    #[arg(long)]
    fill: bool,
    /// Fail on a miss, as on a wrong or older value
    #[arg(long)]
    no_misses: bool,
    #[command(flatten)]
    client: Client,
}

#[derive(serde::Serialize)]
pub(super) struct Results {
    fill: Option<Report>,
    load: Report,
    #[serde(skip)]
    no_misses: bool,
}

pub(super) fn run(options: &Options) -> Result<Results> {
    let addresses = options.server.to_socket_addrs().ok();
    // `localhost` has both kinds, and servers more often listen on IPv4 alone than on IPv6 alone.
    let server = addresses.and_then(|all| all.min_by_key(|address| address.is_ipv6()));
    let server =
        server.with_context(|| format!("{:?} is not a known HOST:PORT", options.server))?;
    let dataset = Dataset::new(options.keys, options.key_size, options.value_size as usize)?;
    let mut generator = Generator::new(dataset, options.client.seed);
    let mut run = |label, workload| {
        generator.run_showing(server, &options.client.shape(workload), &Progress::new(label))
    };

    let keys = 0..options.keys;
    let fill = options.fill.then(|| run("fill", Workload::fill(keys.clone()))).transpose()?;
    let until = options.requests.map_or(Until::Elapsed(options.seconds), Until::Requests);
    let mix = Workload::uniform(keys, f64::from(options.set_percent) / 100.0, until);
    let load = run("load", Workload { order: options.order, ..mix })?;
    Ok(Results { fill, load, no_misses: options.no_misses })
}

impl Outcome for Results {
    fn check(&self) -> Result<()> {
        if self.no_misses { self.load.check_all_hit() } else { self.load.check() }
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(fill) = &self.fill {
            writeln!(f, "fill: {fill}")?;
        }
        writeln!(f, "load: {}", self.load)
    }
}
