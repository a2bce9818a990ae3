//! When the next batch may start: the rate limit, and a request to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::batch::{Capacity, ITEMS_MAX};

/// A low rate is spread over this many batches a second.
const BATCHES_PER_SECOND: u32 = 20;

#[derive(Debug, Args)]
pub struct Rate {
    /// Most items a second; by default there is no limit
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    rate: Option<u32>,
}

pub struct RateLimit {
    rate: Option<u32>,
    last_start: Instant,
    must_stop: Arc<AtomicBool>,
}

impl RateLimit {
    pub fn new(&Rate { rate }: &Rate) -> Self {
        Self { rate, last_start: Instant::now(), must_stop: Arc::default() }
    }

    /// Makes SIGINT and SIGTERM wait for the end of the batch. A second one does not wait.
    pub fn defer_signals(&self) -> Result<()> {
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_conditional_default(signal, self.must_stop.clone())?;
            signal_hook::flag::register(signal, self.must_stop.clone())?;
        }
        Ok(())
    }

    pub fn capacity(&self) -> Capacity {
        Capacity::new(
            self.rate.map_or(ITEMS_MAX, |rate| rate.div_ceil(BATCHES_PER_SECOND) as usize),
        )
    }

    /// Sleeps until a batch of `items` fits the rate. Time lost to a slow batch is not made up with
    /// a burst.
    pub fn finish_batch(&mut self, items: usize) -> Result<()> {
        if let Some(rate) = self.rate {
            let due = Duration::from_secs(items as u64) / rate;
            std::thread::sleep(due.saturating_sub(self.last_start.elapsed()));
            self.last_start = Instant::now();
        }
        ensure!(!self.must_stop.load(Relaxed), "stopped by a signal before the end; run it again");
        Ok(())
    }
}
