//! The figures of one stretch of time.

use std::cmp::Reverse;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The names of a period's counts and levels. The order is stored, so new ones go at the end.
pub const COUNTS: [&str; 18] = [
    "requests",
    "gets",
    "hits",
    "hot_cache_hits",
    "cmd_set",
    "aged_evictions",
    "evicted_age_seconds",
    "extstore_bytes_written",
    "stored_bytes",
    "get_never_stored",
    "get_expired",
    "get_evicted",
    "get_deleted",
    "get_flushed",
    "model_misses_half",
    "model_misses_same",
    "model_misses_2x",
    "model_misses_4x",
];
pub const LEVELS: [&str; 9] = [
    "curr_items",
    "index_capacity",
    "bytes",
    "log_bytes",
    "resident_bytes",
    "memory_limit_bytes",
    "hot_cache_bytes",
    "index_bytes",
    "curr_connections",
];
/// How many tenants and keys a period lists, and how many it follows while it is open.
pub const BUSIEST: usize = 5;
pub const CONTENDERS: usize = 16;

/// A tenant's name if there are tenants, and a key.
pub type KeyName = (Option<Box<str>>, Box<[u8]>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Period {
    /// The Unix time at which it begins.
    pub time: u64,
    /// How long the counts took to gather.
    pub measured_ms: u64,
    /// How often the server was started or upgraded in it.
    pub starts: u32,
    pub counts: Vec<u64>,
    /// As they were at its end.
    pub levels: Vec<u64>,
    /// The gets in each bucket of the histogram of latency.
    pub latencies: Vec<u64>,
    /// With their requests, the busiest first.
    pub tenants: Vec<(Box<str>, u64)>,
    /// Keys are users' data, and are kept in RAM only.
    #[serde(skip)]
    pub keys: Vec<(Arc<KeyName>, u64)>,
}

impl Period {
    /// Adds what came later.
    pub(super) fn absorb(&mut self, later: &Self) {
        self.measured_ms = self.measured_ms.saturating_add(later.measured_ms);
        self.starts = self.starts.saturating_add(later.starts);
        add_each(&mut self.counts, &later.counts);
        add_each(&mut self.latencies, &later.latencies);
        self.levels.clone_from(&later.levels);
        merge(&mut self.tenants, &later.tenants);
        merge(&mut self.keys, &later.keys);
    }

    pub(super) fn close(&mut self) {
        self.tenants.truncate(BUSIEST);
        self.keys.truncate(BUSIEST);
        self.tenants.shrink_to_fit();
        self.keys.shrink_to_fit();
    }

    pub fn count(&self, name: &str) -> u64 {
        let place = COUNTS.iter().position(|&other| other == name).expect("the name is a count's");
        self.counts.get(place).copied().unwrap_or(0)
    }
}

fn add_each(sums: &mut Vec<u64>, more: &[u64]) {
    sums.resize(sums.len().max(more.len()), 0);
    sums.iter_mut().zip(more).for_each(|(sum, more)| *sum = sum.saturating_add(*more));
}

fn merge<T: Clone + PartialEq>(list: &mut Vec<(T, u64)>, more: &[(T, u64)]) {
    for (name, requests) in more {
        match list.iter_mut().find(|(other, _)| other == name) {
            Some((_, sum)) => *sum = sum.saturating_add(*requests),
            None => list.push((name.clone(), *requests)),
        }
    }
    list.sort_by_key(|&(_, requests)| Reverse(requests));
    list.truncate(CONTENDERS);
}
