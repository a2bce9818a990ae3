//! Runs a drive's rounds of group commit, and keeps its superblock current.
//!
//! A round closes the open batches of some partitions, waits for their writes, and flushes the device
//! once. Some rounds then write the superblock, which frees the segments that reclaim has retired.

use std::cell::Cell;
use std::io;
use std::sync::Arc;

use super::catalog_file::CatalogFile;
use crate::base::config::Durability;
use crate::base::failpoint::{Failpoint, is_enabled};
use crate::base::task::until;
use crate::device::Buffer;
use crate::format::superblock::{Bounds, SUPERBLOCK_BYTES, State};
use crate::log::group_commit::Round;
use crate::log::ownership::HEARTBEAT_US;
use crate::log::superblock::{SuperblockFile, flush};
use crate::ops::clear::mark_evictions;
use crate::state::context::DriveContext;

/// A change waits this long for its flush to start, which leaves a margin under 100 ms.
const FLUSH_PERIOD_US: u64 = 80_000;

pub(super) async fn superblock_buffer(cx: &DriveContext) -> Arc<Buffer> {
    Arc::new(cx.wait_until(|| cx.drive().writes().pool().take(SUPERBLOCK_BYTES)).await)
}

pub(super) struct Flusher<'a> {
    cx: &'a DriveContext,
    file: SuperblockFile,
    catalog: CatalogFile,
    buffer: Arc<Buffer>,
    /// How many of the queued writes have finished.
    written: &'a Cell<u64>,
    /// How many had finished when the last flush was started.
    flushed_writes: u64,
    dirty_since_us: Option<u64>,
    /// When the round that has just ended began. What became dirty meanwhile may be that old.
    last_round_at_us: Option<u64>,
    superblock_at_us: u64,
}

impl<'a> Flusher<'a> {
    /// Marks the drive as running. Nothing may be appended before this returns.
    pub async fn start(
        cx: &'a DriveContext,
        mut file: SuperblockFile,
        catalog: CatalogFile,
        written: &'a Cell<u64>,
    ) -> io::Result<Self> {
        let buffer = superblock_buffer(cx).await;
        file.superblock.resumed_generation.0 = cx.drive().ids().peek();
        file.superblock.state = match cx.store().config().durability {
            Durability::Shutdown => State::RunningVolatile,
            Durability::Always | Durability::Periodic => State::Running,
        };
        let mut flusher = Self {
            cx,
            file,
            catalog,
            buffer,
            written,
            flushed_writes: 0,
            dirty_since_us: None,
            last_round_at_us: None,
            superblock_at_us: cx.now().monotonic_us,
        };
        // What recovery read may so far be only in the device's cache.
        flush(cx.io(), cx.drive().device()).await?;
        flusher.write_superblock().await?;
        Ok(flusher)
    }

    /// Runs until every core has stopped, and then stops the drive cleanly.
    pub async fn run(mut self) {
        let cx = self.cx;
        let result = async {
            while let Some(round) = until(|| self.next_round()).await {
                self.round(round).await?;
            }
            self.stop().await
        };
        if let Err(cause) = result.await {
            cx.fail(&cause);
        }
    }

    /// Nothing while no round is due, and `Some(None)` once there will be no more.
    fn next_round(&mut self) -> Option<Option<Round>> {
        let (group_commit, now_us) = (self.cx.drive().group_commit(), self.cx.now().monotonic_us);
        if self.cx.store().cores().have_all_stopped() || self.cx.drive().has_failed() {
            return Some(None);
        }
        let since_us = self.last_round_at_us.take().unwrap_or(now_us);
        self.dirty_since_us =
            self.dirty_since_us.or(Some(since_us)).filter(|_| group_commit.is_dirty());
        let flush_at_us = self.dirty_since_us.map_or(u64::MAX, |since| since + FLUSH_PERIOD_US);
        let superblock_at_us = self.superblock_at_us + HEARTBEAT_US;
        let (flush_due, superblock_due) = (now_us >= flush_at_us, now_us >= superblock_at_us);
        if !flush_due && !superblock_due && !group_commit.is_wanted() {
            self.cx.wake_by(flush_at_us.min(superblock_at_us));
            return None;
        }
        let round = group_commit.start(flush_due, superblock_due);
        if flush_due || round.superblock {
            self.dirty_since_us = None;
        }
        self.last_round_at_us = Some(now_us);
        Some(Some(round))
    }

    async fn round(&mut self, round: Round) -> io::Result<()> {
        let (cx, drive) = (self.cx, self.cx.drive());
        let partitions = || {
            let numbered = drive.partitions().iter().enumerate();
            numbered.filter(|(number, _)| round.partitions & 1 << number != 0)
        };
        let finish = || {
            drive.group_commit().finish(&round);
            cx.store().cores().wake_waiters();
        };
        if round.superblock {
            // Read before the tails: a clearing that is no longer pending has moved them.
            self.file.superblock.clear_at = drive.clear_at();
            mark_evictions(cx);
        }
        for (number, partition) in partitions() {
            let mut guard = partition.lock();
            guard.log_mut().close_batch();
            // Whatever was copied out of the segments before this tail is now in a closed batch.
            let bounds = &mut self.file.superblock.logs[number];
            *bounds = Bounds { tail: guard.log().tail(), flushed: guard.log().head(), ..*bounds };
            if round.superblock {
                guard.expire(cx.seconds());
                if is_enabled(Failpoint::SegmentFreedEarly) {
                    drive.allocator().release(guard.log_mut().release(bounds.tail));
                }
            }
        }
        self.flush_queued().await?;
        for (number, partition) in partitions() {
            partition.lock().log_mut().note_flushed(self.file.superblock.logs[number].flushed);
        }
        if !round.superblock_awaited {
            finish();
        }
        if round.superblock {
            self.write_superblock().await?;
            finish();
        }
        Ok(())
    }

    /// Waits for every write that has been queued so far, and makes them durable.
    async fn flush_queued(&mut self) -> io::Result<()> {
        let (io, drive) = (self.cx.io(), self.cx.drive());
        let queued = drive.writes().pushed();
        until(|| (self.written.get() >= queued || drive.has_failed()).then_some(())).await;
        if drive.has_failed() {
            return Err(io::Error::other("an earlier write failed"));
        }
        if self.flushed_writes < queued && !is_enabled(Failpoint::DroppedFlush) {
            self.flushed_writes = self.written.get();
            let flushed = flush(io, drive.device()).await;
            if flushed.is_err() && is_enabled(Failpoint::FailedFlushRetried) {
                return flush(io, drive.device()).await;
            }
            flushed?;
        }
        Ok(())
    }

    /// Writes the superblock, with the list of tenants if that has changed, and then frees the
    /// segments that are before its tails.
    async fn write_superblock(&mut self) -> io::Result<()> {
        let (cx, drive, store) = (self.cx, self.cx.drive(), self.cx.store());
        self.catalog.update(cx).await?;
        let (now_us, budget) = (cx.now().monotonic_us, drive.writes().budget());
        budget.earn(now_us - std::mem::replace(&mut self.superblock_at_us, now_us));
        budget.spend(2 * SUPERBLOCK_BYTES);

        let (superblock, reading) = (&mut self.file.superblock, store.clock().reading(cx.now()));
        superblock.written_at =
            store.config().served_until_ms.map_or(reading, |ms| reading.backdated(ms));
        superblock.id_ceiling = drive.ids().next_ceiling(superblock.state == State::Stopped);
        self.file.write(cx.io(), drive.device(), &mut self.buffer).await?;
        drive.ids().note_durable(self.file.superblock.id_ceiling);
        for (partition, bounds) in drive.partitions().iter().zip(&self.file.superblock.logs) {
            let mut guard = partition.lock();
            let retired = guard.log_mut().release(bounds.tail);
            match drive.device().info().discards {
                true => drive.allocator().queue_discard(retired),
                false => drive.allocator().release(retired),
            }
        }
        cx.core().stay_awake();
        drive.allocator().want_reclaim();
        Ok(())
    }

    /// Seals every log, so that the next start reads only summaries.
    async fn stop(&mut self) -> io::Result<()> {
        let (cx, drive) = (self.cx, self.cx.drive());
        self.file.superblock.clear_at = drive.clear_at();
        mark_evictions(cx);
        for (partition, bounds) in drive.partitions().iter().zip(&mut self.file.superblock.logs) {
            let is_sealed = || partition.lock().log_mut().seal().is_ok() || drive.has_failed();
            cx.wait_until(|| is_sealed().then_some(())).await;
            let guard = partition.lock();
            *bounds = Bounds {
                tail: guard.log().tail(),
                flushed: guard.log().head(),
                resumed: guard.log().head(),
            };
        }
        self.flush_queued().await?;
        self.file.superblock.resumed_generation.0 = drive.ids().peek();
        self.file.superblock.state = State::Stopped;
        self.write_superblock().await
    }
}
