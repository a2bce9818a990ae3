//! Snapshots of counters, and the baseline that `stats reset` subtracts from them.

use std::sync::Mutex;

/// Counts, by name.
pub struct Counts(Vec<(&'static str, u64)>);

impl Counts {
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.0.iter().copied()
    }

    pub fn get(&self, name: &str) -> u64 {
        self.iter().find(|&(other, _)| other == name).expect("the name is a count's").1
    }

    /// The count of each kind of command. A `gat` is a touch, as in memcached.
    pub fn commands(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.iter().filter_map(|(name, count)| Some((name.strip_prefix("cmd_")?, count)))
    }

    pub fn requests(&self) -> u64 {
        self.commands().map(|(_, count)| count).sum()
    }

    /// The keys that were asked for and found, also by a `gat`.
    pub fn hits(&self) -> u64 {
        self.get("get_hits") + self.get("gat_hits")
    }

    pub fn misses(&self) -> u64 {
        self.get("get_misses") + self.get("gat_misses")
    }

    pub fn gets(&self) -> u64 {
        self.hits() + self.misses()
    }
}

impl FromIterator<(&'static str, u64)> for Counts {
    fn from_iter<I: IntoIterator<Item = (&'static str, u64)>>(counts: I) -> Self {
        Self(counts.into_iter().collect())
    }
}

/// The counts at the last reset. Only its own core may write a counter, so none is ever zeroed.
#[derive(Default)]
pub struct Baseline(Mutex<Vec<u64>>);

impl Baseline {
    pub fn reset(&self, totals: &Counts) {
        *self.0.lock().expect("a panic aborts") = totals.iter().map(|(_, total)| total).collect();
    }

    /// What has been counted since the last reset.
    pub fn since(&self, mut totals: Counts) -> Counts {
        for ((_, count), base) in totals.0.iter_mut().zip(&*self.0.lock().expect("a panic aborts"))
        {
            // A reset on another core may be later than these totals.
            *count = count.saturating_sub(*base);
        }
        totals
    }
}
