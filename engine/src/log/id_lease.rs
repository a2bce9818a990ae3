//! Keeps ids from repeating after a crash.
//!
//! A drive's superblock records a ceiling, and the next start gives out ids from there on. So an id
//! may be used on a drive only while it is under the ceiling that is durable there.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::group_commit::GroupCommit;
use crate::base::ids::Ids;

/// How far ahead of the counter the ceiling is set, which is also how many ids a crash skips.
const LEASE: u64 = 1 << 22;

pub(crate) struct IdLease {
    /// All drives of a store share the counter.
    ids: Arc<Ids>,
    durable_ceiling: AtomicU64,
    group_commit: Arc<GroupCommit>,
}

impl IdLease {
    pub fn new(ids: Arc<Ids>, group_commit: Arc<GroupCommit>) -> Self {
        Self { ids, durable_ceiling: AtomicU64::new(0), group_commit }
    }

    /// The first of `count` consecutive ids, or none until the superblock has been written again.
    pub fn take(&self, count: u64) -> Option<u64> {
        let first = self.ids.take(count);
        let ceiling = self.durable_ceiling.load(Ordering::Acquire);
        if first + count + LEASE / 2 > ceiling {
            self.group_commit.suggest_superblock();
        }
        (first + count <= ceiling).then_some(first)
    }

    /// An id for something that is written together with the next superblock, whose ceiling will
    /// therefore cover it.
    pub fn take_for_next_superblock(&self) -> u64 {
        self.ids.take(1)
    }

    /// The id that would be given out next.
    pub fn peek(&self) -> u64 {
        self.ids.take(0)
    }

    /// The ceiling for a new superblock. The last one before a clean stop skips no ids.
    pub fn next_ceiling(&self, is_last: bool) -> u64 {
        self.peek() + if is_last { 0 } else { LEASE }
    }

    pub fn note_durable(&self, ceiling: u64) {
        self.durable_ceiling.store(ceiling, Ordering::Release);
    }
}

/// Consecutive ids that one partition has taken ahead, so that sets seldom touch the shared counter.
/// A block is a small part of what the partition has lately used, so few ids go to waste.
#[derive(Default)]
pub(crate) struct IdBlock {
    ids: Range<u64>,
    lately_taken: u64,
}

impl IdBlock {
    const IDS_MAX: u64 = 64;
    const TAKEN_PER_ID: u64 = 16;

    /// An id above all that the partition has had, or none until the superblock is written again.
    #[inline]
    pub fn take(&mut self, lease: &IdLease) -> Option<u64> {
        if self.ids.is_empty() {
            let count = (self.lately_taken / Self::TAKEN_PER_ID).clamp(1, Self::IDS_MAX);
            self.ids = lease.take(count).map(|first| first..first + count)?;
        }
        self.lately_taken += 1;
        self.ids.next()
    }

    /// Makes the next id higher than any that another partition has.
    pub fn discard(&mut self) {
        *self = Self::default();
    }

    pub fn begin_second(&mut self) {
        self.lately_taken /= 2;
    }
}
