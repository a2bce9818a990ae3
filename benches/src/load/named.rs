//! The workloads that have names.
//!
//! The `twitter` ones are synthetic. They follow the published statistics of Twitter's cache traces
//! (github.com/twitter/cache-trace, CC BY 4.0; Yang, Yue and Rashmi, OSDI 2020), and replay none.

use super::{Dataset, Mix, Order, Until, Workload};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Named {
    /// memaslap's defaults: 64-byte keys, 1 KiB values, 10% sets, 128 clients
    Memaslap,
    /// Uniform gets of 1 KiB values, 32 connections 16 deep
    #[value(name = "flash-1k")]
    Flash1k,
    /// The same with 8 KiB values
    #[value(name = "flash-8k")]
    Flash8k,
    /// flash-1k with 10% overwrites, at a fixed rate
    Overwrite,
    /// Sets of 1 KiB from 128 clients, for a server that waits for the disk
    Durable,
    /// Store 10,226,086 records of 137 bytes, and read each back
    Import,
    /// Synthetic, after Twitter's cluster 52: small items, with add, gets and cas
    #[value(name = "twitter-52")]
    Twitter52,
    /// Synthetic, after Twitter's cluster 14: 22% deletes
    #[value(name = "twitter-14")]
    Twitter14,
    /// Synthetic, after Twitter's cluster 12: 80% sets, which live for 300 s
    #[value(name = "twitter-12")]
    Twitter12,
    /// Synthetic, after Twitter's cluster 37: values of 20 KB
    #[value(name = "twitter-37")]
    Twitter37,
}

/// Any server that reads flash keeps up with this, on one core.
const OVERWRITE_RATE: f64 = 10_000.0;

impl Named {
    /// How many keys it has unless told otherwise, and the bytes of a key and of a value.
    pub fn sizes(self) -> (u32, usize, usize) {
        match self {
            Self::Memaslap => (100_000, 64, 1024),
            Self::Flash1k | Self::Overwrite | Self::Durable => (1_000_000, 16, 1024),
            Self::Flash8k => (125_000, 16, 8192),
            Self::Import => (10_226_086, 16, 121),
            Self::Twitter52 => (1_000_000, 20, 273),
            Self::Twitter14 => (1_000_000, 96, 414),
            Self::Twitter12 => (1_000_000, 44, 1030),
            Self::Twitter37 => (50_000, 72, 20_134),
        }
    }

    /// Whether every key is stored before the run.
    pub fn fills(self) -> bool {
        self != Self::Durable
    }

    pub fn workload(self, dataset: &Dataset, until: Until) -> Workload {
        let keys = 0..dataset.keys();
        let sets = |share| Workload::uniform(keys.clone(), share, until).pipelined(32, 16);
        let twitter = |mix, alpha| Workload { mix, order: Order::Zipf(alpha), ..sets(0.0) };
        match self {
            Self::Memaslap => sets(0.1).pipelined(128, 1),
            Self::Flash1k | Self::Flash8k => sets(0.0),
            Self::Overwrite => Workload { rate: Some(OVERWRITE_RATE), ..sets(0.1) },
            Self::Durable => sets(1.0).pipelined(128, 1),
            Self::Import => Workload::read_back(keys.clone()).pipelined(32, 16),
            // 91 gets, 4 adds and 2 `gets` are drawn; the 2 `cas` follow from the last.
            Self::Twitter52 => {
                twitter(Mix { add: 4.0 / 97.0, gets_then_cas: 2.0 / 97.0, ..Mix::sets(0.0) }, 1.21)
            }
            Self::Twitter14 => twitter(Mix { delete: 0.22, ..Mix::sets(0.13) }, 1.30),
            Self::Twitter12 => Workload { ttl_seconds: 300, ..twitter(Mix::sets(0.8), 0.30) },
            Self::Twitter37 => twitter(Mix::sets(0.37), 0.43),
        }
    }
}
