//! The queue that carries writes from a drive's logs, on any core, to the drive's writer.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_queue::SegQueue;
use crossbeam_utils::CachePadded;

use super::write_budget::WriteBudget;
use crate::base::doorbell::Doorbell;
use crate::device::{Buffer, Pool};
use crate::format::{Address, Stream};

/// A batch, a run of summary blocks or a seal.
pub(crate) struct Write {
    pub partition: u16,
    pub stream: Stream,
    pub address: Address,
    pub buffer: Arc<Buffer>,
}

pub(crate) struct WriteQueue {
    /// Every write's buffer comes from here, which bounds the queue.
    pool: Arc<Pool>,
    /// Each partition's writes are in the order of its log.
    writes: SegQueue<Write>,
    pushed: CachePadded<AtomicU64>,
    budget: WriteBudget,
    writer: Arc<Doorbell>,
}

impl WriteQueue {
    pub fn new(pool: Arc<Pool>, budget: WriteBudget, writer: Arc<Doorbell>) -> Self {
        Self { pool, writes: SegQueue::new(), pushed: CachePadded::default(), budget, writer }
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub fn budget(&self) -> &WriteBudget {
        &self.budget
    }

    pub fn push(&self, write: Write) {
        self.budget.spend(write.buffer.len());
        // Counted before the push, so that a count which includes a group commit's own writes also
        // includes every write ahead of them.
        self.pushed.fetch_add(1, Ordering::SeqCst);
        self.writes.push(write);
        self.writer.ring();
    }

    pub fn pop(&self) -> Option<Write> {
        self.writes.pop()
    }

    /// How many writes have ever been pushed.
    pub fn pushed(&self) -> u64 {
        self.pushed.load(Ordering::SeqCst)
    }
}
