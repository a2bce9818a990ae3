//! `load`: one workload against a server that is already running.

use std::fmt;
use std::net::ToSocketAddrs;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Context, Result};

use super::Outcome;
use super::options::{Client, seconds, size};
use crate::load::{Dataset, Generator, Mix, Named, Order, Protocol, Report, Until, Workload};
use crate::progress::Progress;

const DURATION: Duration = Duration::from_secs(10);

#[derive(Debug, clap::Args)]
pub(super) struct Options {
    /// The server. Sets overwrite its keys that are numbers padded with zeros
    #[arg(long, value_name = "HOST:PORT")]
    server: String,
    /// The workload, which the options below change
    #[arg(long, value_enum, default_value = "memaslap")]
    workload: Named,
    /// How many keys to use
    #[arg(long)]
    keys: Option<u32>,
    /// The size of a key
    #[arg(long, value_name = "BYTES")]
    key_size: Option<usize>,
    /// The size of a value
    #[arg(long, value_name = "SIZE", value_parser = size)]
    value_size: Option<u64>,
    /// How to choose keys: uniform, sequential or zipf:ALPHA
    #[arg(long)]
    order: Option<Order>,
    /// Send this share of sets, and otherwise gets
    #[arg(long, value_parser = clap::value_parser!(u8).range(..=100))]
    set_percent: Option<u8>,
    /// How many keys each get names
    #[arg(long, value_name = "KEYS", default_value = "1")]
    multiget: NonZeroUsize,
    /// Follow each miss with a set of its key, and store nothing first
    #[arg(long)]
    look_aside: bool,
    /// The time to live of what is stored; 0 is none
    #[arg(long, value_name = "SECONDS")]
    ttl: Option<u32>,
    /// Send this many requests a second, and count latency from when each was due
    #[arg(long)]
    rate: Option<f64>,
    /// How long to run [default: 10]
    #[arg(long, value_parser = seconds)]
    seconds: Option<Duration>,
    /// Stop after this many requests instead
    #[arg(long, conflicts_with = "seconds")]
    requests: Option<u64>,
    /// Threads that send, each with its own part of the keys and connections
    #[arg(long, default_value = "1")]
    threads: NonZeroUsize,
    /// What the server speaks
    #[arg(long, value_enum, default_value = "memcached")]
    protocol: Protocol,
    /// Do not store every key first
    #[arg(long)]
    no_fill: bool,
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
    let named = options.workload;
    let (keys, key_bytes, value_bytes) = named.sizes();
    let dataset = Dataset::new(
        options.keys.unwrap_or(keys),
        options.key_size.unwrap_or(key_bytes),
        options.value_size.map_or(value_bytes, |bytes| bytes as usize),
    )?;
    let workload = options.change(named.workload(&dataset, Until::Elapsed(DURATION)));
    workload.validate(dataset.keys())?;
    let mut generator = Generator::new(dataset, options.client.seed);
    let mut run = |label, workload| generator.run_showing(server, workload, &Progress::new(label));

    let Workload { threads, protocol, ttl_seconds, .. } = workload;
    let fill = Workload { threads, protocol, ttl_seconds, ..Workload::fill(workload.keys.clone()) };
    let fill = options.client.shape(fill);
    let fills = named.fills() && !options.no_fill && !options.look_aside;
    Ok(Results {
        fill: fills.then(|| run("fill", &fill)).transpose()?,
        load: run("load", &workload)?,
        no_misses: options.no_misses || named == Named::Import,
    })
}

impl Options {
    fn change(&self, named: Workload) -> Workload {
        let until = self.requests.map(Until::Requests).or(self.seconds.map(Until::Elapsed));
        self.client.adjust(Workload {
            order: self.order.clone().unwrap_or(named.order),
            mix: self.set_percent.map_or(named.mix, |sets| Mix::sets(f64::from(sets) / 100.0)),
            multiget: self.multiget.get(),
            look_aside: self.look_aside,
            ttl_seconds: self.ttl.unwrap_or(named.ttl_seconds),
            rate: self.rate.or(named.rate),
            until: until.unwrap_or(named.until),
            threads: self.threads.get(),
            protocol: self.protocol,
            ..named
        })
    }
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
        writeln!(f, "load: {}", self.load)?;
        if self.load.misses > 0 {
            writeln!(f, "  hit ratio: {:.2}%", self.load.hit_ratio() * 100.0)?;
        }
        Ok(())
    }
}
