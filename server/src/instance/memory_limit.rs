//! `-m`, which `cache_memlimit` changes while the server runs.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::Instance;

/// How long a change waits for the index, which is long enough for a small one.
const RESIZE_WAIT: Duration = Duration::from_millis(500);

pub struct MemoryLimit {
    bytes: AtomicU64,
    /// The part that is not the engine's.
    own_bytes: u64,
}

impl MemoryLimit {
    pub fn new(bytes: u64, engine_bytes: u64) -> Self {
        Self { bytes: bytes.into(), own_bytes: bytes - engine_bytes }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }
}

impl Instance {
    /// This blocks.
    pub fn set_memory_limit(&self, bytes: u64) -> Result<()> {
        ensure!(self.limits.item_bytes <= bytes / 2, "-I would be more than half of the limit");
        self.store.set_memory_limit(bytes.saturating_sub(self.memory_limit.own_bytes))?;
        let old_bytes = self.memory_limit.bytes.swap(bytes, Ordering::Relaxed);
        tracing::info!("a client has changed -m from {} to {}", old_bytes >> 20, bytes >> 20);
        let deadline = Instant::now() + RESIZE_WAIT;
        while self.store.is_resizing_index() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}
