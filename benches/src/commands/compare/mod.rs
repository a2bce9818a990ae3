//! `compare`: windrow against its peers, on the same cores and disk.

mod bench;
mod curves;
mod encryption;
mod flash;
mod hit_ratio;
mod idle;
mod mixes;
mod neighbour;
mod overwrite;
mod ram;
mod writes;

use std::path::PathBuf;

use anyhow::Result;
use clap::{ValueEnum, value_parser};

use super::options::{Client, size};
use super::rig;
use crate::comparison::Findings;
use crate::load::Named::{Flash1k, Flash8k, Twitter12, Twitter14, Twitter37, Twitter52};
use crate::peers::fio::Fio;
use crate::peers::windrow::Windrow;
use bench::Bench;
use ram::{PIPELINED, PLAIN, Shape};

#[derive(Debug, clap::Args)]
pub(super) struct Options {
    /// The scenarios to run [default: all]
    #[arg(long, value_enum, value_name = "NAMES", value_delimiter = ',')]
    only: Vec<Scenario>,
    /// The size of the values that a server holds on flash. The other sizes follow from it
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = size)]
    data_size: u64,
    /// How many items the load scenario stores
    #[arg(long, value_name = "COUNT", default_value_t = 2_000_000)]
    load_items: u32,
    /// Each server's -m [default: what the scenario's peer needs]
    #[arg(long, value_name = "MIB")]
    memory: Option<u64>,
    /// Counts of extstore's I/O threads, and of Kvrocks's workers, to try. The fastest is compared
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "2,8,32")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    ext_threads: Vec<u32>,
    /// The memcached to run
    #[arg(long, value_name = "PATH", default_value = "memcached")]
    memcached: PathBuf,
    /// The memcaslap to run
    #[arg(long, value_name = "PATH", default_value = "memcaslap")]
    memcaslap: PathBuf,
    /// The Redis to run
    #[arg(long, value_name = "PATH", default_value = "redis-server")]
    redis: PathBuf,
    /// A Valkey to run as well, in the scenarios ram, ram-small and durable
    #[arg(long, value_name = "PATH")]
    valkey: Option<PathBuf>,
    /// The Kvrocks to run. Without it, its scenario is left out
    #[arg(long, value_name = "PATH")]
    kvrocks: Option<PathBuf>,
    #[command(flatten)]
    fio: Fio,
    #[command(flatten)]
    rig: rig::Options,
    #[command(flatten)]
    client: Client,
    #[command(flatten)]
    windrow: Windrow,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Scenario {
    /// Gets of 1 KiB from the device, 32 connections 16 deep, against extstore and fio
    #[value(name = "flash-1k")]
    Flash1k,
    /// The same without pipelining
    #[value(name = "flash-1k-plain")]
    Flash1kPlain,
    /// Gets of 8 KiB from the device, 32 connections 16 deep
    #[value(name = "flash-8k")]
    Flash8k,
    /// The same without pipelining
    #[value(name = "flash-8k-plain")]
    Flash8kPlain,
    /// Gets of 1 KiB from the device, and sets, with --key-file and without
    Encryption,
    /// Gets of 1 KiB from more data than RAM holds, against Kvrocks
    Kvrocks,
    /// memcaslap with 128 clients against memcached in RAM, with the hot cache and without
    Memaslap,
    /// Pipelined gets of 1 KiB that hit RAM, against memcached
    Ram,
    /// The same with values of 100 bytes
    RamSmall,
    /// Gets of 16 such values each, which is memcached's best case
    RamMultiget,
    /// Small items, with some add, gets and cas, against memcached
    #[value(name = "twitter-52")]
    Twitter52,
    /// A mix with 22% deletes, against memcached
    #[value(name = "twitter-14")]
    Twitter14,
    /// A mix with 80% sets, against memcached and fio
    #[value(name = "twitter-12")]
    Twitter12,
    /// Values of 20 KB with 37% sets, against memcached and fio
    #[value(name = "twitter-37")]
    Twitter37,
    /// Storing many items of 1 KiB, against extstore
    Load,
    /// Sets that wait for the disk, against Redis with appendfsync always
    Durable,
    /// The p99 of gets at a fixed rate, with overwrites and reclaim, against extstore
    Overwrite,
    /// The hit ratio of a look-aside cache, against an exact LRU
    HitRatio,
    /// The p99 of a quiet tenant's gets, beside a neighbour at full blast
    Neighbour,
    /// --net uring against --net epoll, pipelined
    Net,
    /// The same without pipelining
    NetPlain,
    /// The CPU that an idle server takes
    Idle,
    /// Latency against throughput for gets from the device, beside extstore
    CurveFlash,
    /// Latency against throughput for gets that hit RAM, beside memcached
    CurveRam,
}

pub(super) fn run(options: &Options) -> Result<Findings> {
    let can_run = |one: &Scenario| !matches!(one, Scenario::Kvrocks) || options.kvrocks.is_some();
    let all: Vec<_> = Scenario::value_variants().iter().copied().filter(can_run).collect();
    options.rig.run(
        if options.only.is_empty() { &all } else { &options.only },
        |scenario, rig, section| {
            let bench = &Bench { options, rig };
            match scenario {
                Scenario::Flash1k => flash::run(bench, Flash1k, 16, section),
                Scenario::Flash1kPlain => flash::run(bench, Flash1k, 1, section),
                Scenario::Flash8k => flash::run(bench, Flash8k, 16, section),
                Scenario::Flash8kPlain => flash::run(bench, Flash8k, 1, section),
                Scenario::Encryption => encryption::run(bench, section),
                Scenario::Kvrocks => flash::kvrocks(bench, section),
                Scenario::Memaslap => ram::memaslap(bench, section),
                Scenario::Ram => {
                    ram::gets(bench, Shape { value_bytes: 1024, ..PIPELINED }, section)
                }
                Scenario::RamSmall => ram::gets(bench, PIPELINED, section),
                Scenario::RamMultiget => {
                    ram::gets(bench, Shape { depth: 1, multiget: 16, ..PIPELINED }, section)
                }
                Scenario::Twitter52 => mixes::run(bench, Twitter52, section),
                Scenario::Twitter14 => mixes::run(bench, Twitter14, section),
                Scenario::Twitter12 => mixes::run(bench, Twitter12, section),
                Scenario::Twitter37 => mixes::run(bench, Twitter37, section),
                Scenario::Load => writes::load(bench, section),
                Scenario::Durable => writes::durable(bench, section),
                Scenario::Overwrite => overwrite::run(bench, section),
                Scenario::HitRatio => hit_ratio::run(bench, section),
                Scenario::Neighbour => neighbour::run(bench, section),
                Scenario::Net => ram::net(bench, PIPELINED, section),
                Scenario::NetPlain => ram::net(bench, PLAIN, section),
                Scenario::Idle => idle::run(bench, section),
                Scenario::CurveFlash => curves::flash(bench, section),
                Scenario::CurveRam => curves::ram(bench, section),
            }
        },
    )
}
