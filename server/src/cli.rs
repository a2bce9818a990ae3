//! The command line.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgAction, Args, Parser};
use windrow_engine::{Config, DeviceSpec, Durability, KernelBackend, parse_size};

use crate::cpus::CpuList;
use crate::net::NetChoice;
use crate::tools::Tool;

/// A memcached server whose data lives on flash and survives a power cut.
#[derive(Debug, Parser)]
#[command(version, args_conflicts_with_subcommands = true, args_override_self = true)]
pub struct Cli {
    #[command(flatten)]
    pub serve: ServeOptions,
    #[command(subcommand)]
    pub tool: Option<Tool>,
}

#[derive(Debug, Args)]
pub struct ServeOptions {
    /// TCP port; -1 takes any free one, and logs it
    #[arg(short, long, default_value = "11211", allow_negative_numbers = true, value_parser = port)]
    pub port: u16,

    /// Addresses to listen on, each HOST or HOST:PORT [default: loopback]
    #[arg(short, long, value_name = "ADDRESS", value_delimiter = ',')]
    pub listen: Vec<String>,

    /// RAM for the whole process, in MiB or with a unit
    #[arg(short, long, value_name = "MIB", default_value = "64", value_parser = mebibytes)]
    pub memory_limit: u64,

    /// Cores to serve on [default: 4, or as many as are allowed]
    #[arg(short, long, value_parser = count::<{ Config::CORES_MAX }>)]
    pub threads: Option<usize>,

    /// Most connections at once
    #[arg(short, long, value_name = "COUNT", default_value = "1024", value_parser = count::<{ 1 << 20 }>)]
    pub conn_limit: usize,

    /// Largest item, with its key and about 60 bytes of header
    #[arg(short = 'I', long, value_name = "SIZE", default_value = "1m", value_parser = item_size)]
    pub max_item_size: u64,

    /// User to run as, once the devices and ports are open; only root heeds this
    #[arg(short, long)]
    pub user: Option<String>,

    /// Refuse new items when full, instead of evicting old ones
    #[arg(short = 'M', long)]
    pub disable_evictions: bool,

    /// Log more; twice logs every connection
    #[arg(short, long, action = ArgAction::Count)]
    pub verbose: u8,

    #[command(flatten)]
    pub storage: StorageOptions,

    /// Network path; auto tries io_uring, then epoll
    #[arg(long, value_enum, default_value = "auto")]
    pub net: NetChoice,

    /// What survives a crash: every acknowledged write, all but the last 100 ms, or nothing
    #[arg(long, default_value = "periodic", value_parser = named(&[
        ("always", Durability::Always),
        ("periodic", Durability::Periodic),
        ("shutdown", Durability::Shutdown),
    ]))]
    pub durability: Durability,

    /// Start empty after an outage longer than this, as in 90s, 15m or 2h
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub discard_after: Option<Duration>,

    /// Start empty, even without a majority of the drives
    #[arg(long)]
    pub start_empty: bool,

    /// With -M, start although damage has cost keys
    #[arg(long)]
    pub accept_damage: bool,

    /// Cap on values cached in RAM; this release caches none, which meets any cap
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub hot_cache: Option<u64>,

    /// Cores to pin to, as in 0,2-5 [default: the first -t of those allowed]
    #[arg(long, value_name = "LIST")]
    pub cores: Option<CpuList>,
}

#[derive(Debug, Args)]
pub struct StorageOptions {
    /// A file or block device as PATH[:SIZE], or spdk:0000:5e:00.0, or spdk:tcp://HOST:PORT/NQN;
    /// repeat it for several drives
    #[arg(long)]
    pub device: Vec<DeviceSpec>,

    /// Kernel storage path; auto tries io_uring, then AIO
    #[arg(long, default_value = "auto", value_parser = named(&[
        ("auto", KernelBackend::Auto),
        ("uring", KernelBackend::Uring),
        ("aio", KernelBackend::Aio),
    ]))]
    pub backend: KernelBackend,
}

impl StorageOptions {
    pub fn config(&self) -> Config {
        let mut config = Config::new(self.device.clone());
        config.backend = self.backend;
        config
    }
}

fn named<T: Copy + Send + Sync + 'static>(
    choices: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().map(|(name, _)| *name)).map(|given| {
        choices.iter().find(|(name, _)| *name == given).expect("clap checked the name").1
    })
}

/// Port 0 asks the kernel for any port. To memcached's users 0 means no TCP, and -1 any port.
fn port(text: &str) -> Result<u16, String> {
    match text.trim() {
        "-1" => Ok(0),
        text => text.parse().ok().filter(|&port| port != 0).ok_or("give 1 to 65535, or -1".into()),
    }
}

fn count<const MAX: usize>(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|count| (1..=MAX).contains(count));
    count.ok_or_else(|| format!("give a number from 1 to {MAX}"))
}

pub fn mebibytes(text: &str) -> Result<u64, String> {
    let bytes = match text.trim().parse::<u32>() {
        Ok(count) => u64::from(count) << 20,
        Err(_) => parse_size(text).map_err(|error| error.to_string())?,
    };
    Some(bytes).filter(|bytes| (1 << 20..=1 << 44).contains(bytes)).ok_or("give 1M to 16T".into())
}

/// A bare number is seconds.
fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse().map(Duration::from_secs);
    seconds
        .or_else(|_| humantime::parse_duration(text.trim()))
        .map_err(|_| "give a time such as 90s, 15m or 2h".into())
}

fn item_size(text: &str) -> Result<u64, String> {
    let bytes = parse_size(text).map_err(|error| error.to_string())?;
    let limits = 1024..=windrow_engine::VALUE_BYTES_MAX;
    Some(bytes).filter(|bytes| limits.contains(bytes)).ok_or("give 1k to 512m".into())
}
