//! What to ask of a server.

use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// A longer time to live is a date to memcached.
const TTL_SECONDS_MAX: u32 = 30 * 24 * 3600;

/// One run of load.
#[derive(Clone, Debug)]
pub struct Workload {
    /// Which of the dataset's keys to use.
    pub keys: Range<u32>,
    /// How to choose among them.
    pub order: Order,
    /// Which commands to send.
    pub mix: Mix,
    /// How many keys each get names.
    pub multiget: usize,
    /// Whether a miss is followed by a set of its key, as a program that fills a cache does.
    pub look_aside: bool,
    /// The time to live of what is stored, or 0 for none.
    pub ttl_seconds: u32,
    /// Requests a second for an open loop, in which latency counts from when a request was due.
    /// With `None` the loop is closed: each reply is followed by a request.
    pub rate: Option<f64>,
    /// When to stop sending. Replies still due are then waited for.
    pub until: Until,
    /// How many connections to open.
    pub connections: usize,
    /// How many requests each connection may have in flight.
    pub depth: usize,
    /// How many threads send. Each has an equal part of the keys, connections and requests.
    pub threads: usize,
    /// What the server speaks.
    pub protocol: Protocol,
    /// How long one request may take before the run fails.
    pub timeout: Duration,
}

/// How keys are chosen.
#[derive(Clone, Debug, PartialEq)]
pub enum Order {
    /// At random, each as likely as any other.
    Uniform,
    /// From the first to the last, and round again.
    Sequential,
    /// The key of rank n in proportion to n to the power of minus this.
    Zipf(f64),
    /// As listed, and round again, on one connection. A get waits for the answer to an earlier get
    /// of its key, so that pipelining does not turn one miss into two.
    Trace(Arc<[u32]>),
}

/// The share of requests, from 0 to 1, that each command has. The rest are gets.
#[derive(Clone, Copy, Debug)]
pub struct Mix {
    /// `set`.
    pub set: f64,
    /// `add`.
    pub add: f64,
    /// `delete`.
    pub delete: f64,
    /// `gets`, which is followed by a `cas` of the key if it hits.
    pub gets_then_cas: f64,
}

/// The language of requests and replies.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Protocol {
    /// memcached's text protocol
    Memcached,
    /// Redis's protocol, for sets and for gets of one key
    Resp,
}

/// The end of a run. What follows from a reply, a look-aside set or a `cas`, does not count.
#[derive(Clone, Copy, Debug)]
pub enum Until {
    /// This many requests have been sent.
    Requests(u64),
    /// This many sets have been sent, and whatever else fell between them.
    Sets(u64),
    /// This much time has passed.
    Elapsed(Duration),
}

impl Mix {
    /// Sets and gets.
    pub const fn sets(share: f64) -> Self {
        Self { set: share, add: 0.0, delete: 0.0, gets_then_cas: 0.0 }
    }
}

impl FromStr for Order {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "uniform" => Ok(Self::Uniform),
            "sequential" => Ok(Self::Sequential),
            _ => (text.strip_prefix("zipf:").and_then(|alpha| alpha.parse().ok()).map(Self::Zipf))
                .context("write uniform, sequential or zipf:ALPHA, as in zipf:0.9"),
        }
    }
}

impl Workload {
    /// Gets and sets of random keys, in a closed loop on 8 connections 16 deep.
    pub fn uniform(keys: Range<u32>, set_share: f64, until: Until) -> Self {
        Self {
            keys,
            order: Order::Uniform,
            mix: Mix::sets(set_share),
            multiget: 1,
            look_aside: false,
            ttl_seconds: 0,
            rate: None,
            until,
            connections: 8,
            depth: 16,
            threads: 1,
            protocol: Protocol::Memcached,
            timeout: Duration::from_secs(30),
        }
    }

    /// One set of each key.
    pub fn fill(keys: Range<u32>) -> Self {
        Self { mix: Mix::sets(1.0), ..Self::read_back(keys) }
    }

    /// One get of each key.
    pub fn read_back(keys: Range<u32>) -> Self {
        let until = Until::Requests(keys.len() as u64);
        Self { order: Order::Sequential, ..Self::uniform(keys, 0.0, until) }
    }

    /// One get for each key of `trace`, in order, and a set after each miss.
    pub fn replay(keys: Range<u32>, trace: Arc<[u32]>) -> Self {
        let gets = Self::uniform(keys, 0.0, Until::Requests(trace.len() as u64));
        Self { order: Order::Trace(trace), look_aside: true, connections: 1, ..gets }
    }

    /// The same requests, on `connections` connections `depth` deep.
    pub fn pipelined(self, connections: usize, depth: usize) -> Self {
        Self { connections, depth, ..self }
    }

    pub(crate) fn validate(&self, keys: u32) -> Result<()> {
        ensure!(
            !self.keys.is_empty() && self.keys.end <= keys,
            "keys {:?} are not some of the dataset's {keys}",
            self.keys
        );
        ensure!(
            [self.connections, self.depth, self.threads, self.multiget].iter().all(|&n| n > 0),
            "connections, depth, threads and the keys of a get must be above 0"
        );
        let Mix { set, add, delete, gets_then_cas } = self.mix;
        let shares = [set, add, delete, gets_then_cas];
        ensure!(
            shares.iter().all(|&share| share >= 0.0) && shares.iter().sum::<f64>() <= 1.0,
            "the commands other than get must together be from 0 to 100% of the requests"
        );
        ensure!(
            set > 0.0 || !matches!(self.until, Until::Sets(_)),
            "a run with no sets cannot end on a count of sets"
        );
        if let Order::Zipf(alpha) = self.order {
            ensure!(alpha.is_finite() && alpha >= 0.0, "Zipf's alpha must be 0 or more");
        }
        if let Order::Trace(trace) = &self.order {
            ensure!(
                !trace.is_empty() && trace.iter().all(|key| self.keys.contains(key)),
                "a trace must list one or more keys, all among {:?}",
                self.keys
            );
            ensure!(
                self.connections == 1 && self.multiget == 1 && self.rate.is_none(),
                "a trace is replayed on one connection, in a closed loop, with one key a get"
            );
        }
        ensure!(
            self.rate.is_none_or(|rate| rate.is_finite() && rate > 0.0),
            "the rate must be above 0"
        );
        ensure!(self.ttl_seconds <= TTL_SECONDS_MAX, "the time to live must be 30 days at most");
        ensure!(
            self.protocol == Protocol::Memcached
                || (add + delete + gets_then_cas == 0.0
                    && self.multiget == 1
                    && self.ttl_seconds == 0),
            "RESP is spoken only for gets of one key, and for sets with no time to live"
        );
        Ok(())
    }

    /// Each thread's part, in the order of their keys. No two share a key, so they share no state.
    pub(super) fn split(&self) -> Vec<Self> {
        let keys = self.keys.len() as u64;
        let parts = (self.threads.min(self.connections) as u64).min(keys);
        let part = |index: u64| {
            let edge =
                |all: u64, index| (u128::from(all) * u128::from(index) / parts as u128) as u64;
            let share = |all| edge(all, index + 1) - edge(all, index);
            let first = self.keys.start + edge(keys, index) as u32;
            Self {
                keys: first..first + share(keys) as u32,
                connections: share(self.connections as u64) as usize,
                rate: self.rate.map(|rate| rate / parts as f64),
                until: match self.until {
                    Until::Requests(all) => Until::Requests(share(all)),
                    Until::Sets(all) => Until::Sets(share(all)),
                    elapsed @ Until::Elapsed(_) => elapsed,
                },
                threads: 1,
                ..self.clone()
            }
        };
        (0..parts).map(part).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_of_a_fill_store_each_key_once() {
        let parts = Workload { threads: 3, ..Workload::fill(5..15) }.split();
        let keys: Vec<_> = parts.iter().map(|part| part.keys.clone()).collect();
        assert_eq!(keys, [5..8, 8..11, 11..15]);
        for part in &parts {
            assert!(matches!(part.until, Until::Requests(n) if n == part.keys.len() as u64));
        }
        assert_eq!(parts.iter().map(|part| part.connections).sum::<usize>(), 8);
    }
}
