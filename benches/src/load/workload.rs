//! What to ask of a server, and the stream of requests that follows from it.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// One run of closed-loop load.
#[derive(Clone, Debug)]
pub struct Workload {
    /// Which of the dataset's keys to use.
    pub keys: Range<u32>,
    /// How to choose among them.
    pub order: Order,
    /// The share of requests that are sets, from 0 to 1. The others are gets.
    pub set_share: f64,
    /// When to stop sending. Replies still due are then waited for.
    pub until: Until,
    /// How many connections to open.
    pub connections: usize,
    /// How many requests each connection keeps in flight.
    pub depth: usize,
    /// How long one request may take before the run fails.
    pub timeout: Duration,
}

/// How keys are chosen.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Order {
    /// At random, each as likely as any other.
    Uniform,
    /// From the first to the last, and round again.
    Sequential,
}

/// The end of a run.
#[derive(Clone, Copy, Debug)]
pub enum Until {
    /// This many requests have been sent.
    Requests(u64),
    /// This many sets have been sent, and whatever gets fell between them.
    Sets(u64),
    /// This much time has passed.
    Elapsed(Duration),
}

impl Workload {
    /// Gets and sets of random keys, on 8 connections 16 deep.
    pub fn uniform(keys: Range<u32>, set_share: f64, until: Until) -> Self {
        let timeout = Duration::from_secs(30);
        Self { keys, order: Order::Uniform, set_share, until, connections: 8, depth: 16, timeout }
    }

    /// One set of each key.
    pub fn fill(keys: Range<u32>) -> Self {
        Self { set_share: 1.0, ..Self::read_back(keys) }
    }

    /// One get of each key.
    pub fn read_back(keys: Range<u32>) -> Self {
        let until = Until::Requests(keys.len() as u64);
        Self { order: Order::Sequential, ..Self::uniform(keys, 0.0, until) }
    }

    /// The same requests, on `connections` connections `depth` deep.
    pub fn pipelined(self, connections: usize, depth: usize) -> Self {
        Self { connections, depth, ..self }
    }

    pub(super) fn validate(&self, keys: u32) -> Result<()> {
        ensure!(
            !self.keys.is_empty() && self.keys.end <= keys,
            "keys {:?} are not some of the dataset's {keys}",
            self.keys
        );
        ensure!(self.connections > 0 && self.depth > 0, "connections and depth must be above 0");
        ensure!((0.0..=1.0).contains(&self.set_share), "the share of sets must be from 0 to 1");
        ensure!(
            self.set_share > 0.0 || !matches!(self.until, Until::Sets(_)),
            "a run with no sets cannot end on a count of sets"
        );
        Ok(())
    }
}

pub(super) enum Request {
    Get { key: u32 },
    Set { key: u32 },
}

/// The requests of one run, which its connections draw from in turn.
pub(super) struct Requests<'a> {
    workload: &'a Workload,
    random: fastrand::Rng,
    start: Instant,
    sent: u64,
    sets: u64,
}

impl<'a> Requests<'a> {
    pub fn new(workload: &'a Workload, random: fastrand::Rng, start: Instant) -> Self {
        Self { workload, random, start, sent: 0, sets: 0 }
    }

    pub fn next(&mut self, now: Instant) -> Option<Request> {
        let (done, all) = self.position(now);
        if done >= all {
            return None;
        }
        let keys = self.workload.keys.clone();
        let key = match self.workload.order {
            Order::Uniform => self.random.u32(keys),
            Order::Sequential => keys.start + (self.sent % keys.len() as u64) as u32,
        };
        let set = self.random.f64() < self.workload.set_share;
        self.sent += 1;
        self.sets += u64::from(set);
        Some(if set { Request::Set { key } } else { Request::Get { key } })
    }

    pub fn share_done(&self, now: Instant) -> f64 {
        let (done, all) = self.position(now);
        done as f64 / all.max(1) as f64
    }

    fn position(&self, now: Instant) -> (u128, u128) {
        match self.workload.until {
            Until::Requests(all) => (self.sent.into(), all.into()),
            Until::Sets(all) => (self.sets.into(), all.into()),
            Until::Elapsed(all) => ((now - self.start).as_nanos(), all.as_nanos()),
        }
    }
}
