//! Runs a drive's rounds of group commit, and keeps its superblock current.
//!
//! A round appends to the journal what some partitions have that is new, waits for the writes that
//! their logs have queued, and flushes the device once. Some rounds then write the superblock.

use std::cell::Cell;
use std::io;
use std::sync::Arc;

use super::catalog_file::CatalogFile;
use super::recovery::Restart;
use crate::base::config::Durability;
use crate::base::failpoint::{Failpoint, is_enabled};
use crate::base::ids::TenantId;
use crate::base::task::until;
use crate::device::Buffer;
use crate::format::Generation;
use crate::format::journal::{Item, JournalRoot, RoundBuffer, TenantFloor};
use crate::format::secret::Secret;
use crate::format::superblock::{Root, SUPERBLOCK_BYTES, State};
use crate::log::Scope;
use crate::log::group_commit::Round;
use crate::log::journal::Journal;
use crate::log::ownership::HEARTBEAT_US;
use crate::log::superblock::{SuperblockFile, flush};
use crate::state::context::DriveContext;
use crate::state::partition::Captured;

/// How long a change waits for its round to start. Under `periodic` durability that leaves a margin
/// under 100 ms. Under `consistent` a key settles within two rounds, and so under 250 ms.
const PERIODIC_US: u64 = 80_000;
const CONSISTENT_US: u64 = 100_000;

pub(super) async fn superblock_buffer(cx: &DriveContext) -> Arc<Buffer> {
    Arc::new(cx.wait_until(|| cx.drive().writes().pool().take(SUPERBLOCK_BYTES)).await)
}

/// A buffer from the drive's write pool, unless the drive fails first.
pub(super) async fn write_buffer(cx: &DriveContext, bytes: usize) -> io::Result<Buffer> {
    let failed = || cx.drive().has_failed().then(|| Err(io::Error::other("a write failed")));
    cx.wait_until(|| cx.drive().writes().pool().take(bytes).map(Ok).or_else(failed)).await
}

/// What one or more rounds have taken from the store, which is told once they are durable.
#[derive(Default)]
struct Taken {
    partitions: Vec<(usize, Captured)>,
    floors: Vec<(TenantId, TenantFloor)>,
    needs_checkpoint: bool,
}

pub(super) struct Flusher<'a> {
    cx: &'a DriveContext,
    file: SuperblockFile,
    catalog: CatalogFile,
    journal: Journal,
    /// The first generation of this run.
    run: Generation,
    buffer: Arc<Buffer>,
    /// How many of the queued writes have finished.
    written: &'a Cell<u64>,
    /// How many had finished when the last flush was started.
    flushed_writes: u64,
    period_us: u64,
    dirty_since_us: Option<u64>,
    /// When the round that has just ended began. What became dirty meanwhile may be that old.
    last_round_at_us: Option<u64>,
    /// When a reply last waited for notes.
    noted_at_us: u64,
    superblock_at_us: u64,
}

impl<'a> Flusher<'a> {
    /// Marks the drive as running. Nothing may be appended before this returns.
    pub async fn start(
        cx: &'a DriveContext,
        Restart { file, journal }: Restart,
        catalog: CatalogFile,
        written: &'a Cell<u64>,
    ) -> io::Result<Self> {
        let durability = cx.store().config().durability;
        let mut flusher = Self {
            cx,
            file,
            catalog,
            journal,
            run: Generation(cx.drive().ids().peek()),
            buffer: superblock_buffer(cx).await,
            written,
            flushed_writes: 0,
            period_us: if durability == Durability::Periodic { PERIODIC_US } else { CONSISTENT_US },
            dirty_since_us: None,
            last_round_at_us: None,
            noted_at_us: 0,
            superblock_at_us: cx.now().monotonic_us,
        };
        // What recovery read may so far be only in the device's cache.
        flush(cx.io(), cx.drive().device()).await?;
        // Format 1 must first give up the segments that the journal is about to take.
        if let Root::Version1(_) = flusher.file.superblock.root {
            flusher.file.write(cx.io(), cx.drive().device(), &mut flusher.buffer).await?;
        }
        // Both halves of a new journal are written, as either may hold an old checkpoint.
        if flusher.journal.is_new() {
            flusher.checkpoint(Taken::default()).await?;
        }
        flusher.checkpoint(Taken::default()).await?;
        flusher.file.superblock.state = if durability == Durability::Shutdown {
            State::RunningVolatile
        } else {
            State::Running
        };
        flusher.journal.root.flushed = flusher.journal.head();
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
        let flush_at_us = self.dirty_since_us.map_or(u64::MAX, |since| since + self.period_us);
        let superblock_at_us = self.superblock_at_us + HEARTBEAT_US;
        let (flush_due, superblock_due) = (now_us >= flush_at_us, now_us >= superblock_at_us);
        if !flush_due && !superblock_due && !group_commit.is_wanted() {
            self.cx.wake_by(flush_at_us.min(superblock_at_us));
            return None;
        }
        // A lone change is committed whole, which spares a second round to settle its note.
        let is_lone = group_commit.has_notes() && now_us > self.noted_at_us + self.period_us;
        let round = group_commit.start(flush_due || is_lone, superblock_due);
        if flush_due || is_lone || round.superblock {
            self.dirty_since_us = None;
        }
        if round.noted != 0 {
            self.noted_at_us = now_us;
        }
        self.last_round_at_us = Some(now_us);
        Some(Some(round))
    }

    async fn round(&mut self, round: Round) -> io::Result<()> {
        let (cx, drive) = (self.cx, self.cx.drive());
        let finish = || {
            drive.group_commit().finish(&round);
            cx.store().cores().wake_waiters();
        };
        if round.superblock {
            // Read before the partitions: a clearing that is no longer pending has emptied them.
            self.file.superblock.clear_at = drive.settled_clear_at();
        }
        let scope_of = |number: usize| match round.partitions >> number & 1 {
            1 => Some(Scope::Changes),
            _ => (round.noted >> number & 1 == 1).then_some(Scope::Notes),
        };
        let (mut buffer, mut taken) = (RoundBuffer::default(), Taken::default());
        self.capture(&mut buffer, &mut taken, scope_of, false);
        if !taken.needs_checkpoint && self.journal.has_room_for(&buffer, drive.unit_bytes()) {
            let queued = if taken.partitions.is_empty() { 0 } else { drive.writes().pushed() };
            self.commit(buffer, queued).await?;
            self.note_durable(taken);
        } else {
            self.checkpoint(taken).await?;
        }
        if !round.superblock_awaited {
            finish();
        }
        if round.superblock {
            self.journal.root.flushed = self.journal.head();
            self.write_superblock().await?;
            finish();
        }
        Ok(())
    }

    /// Starts the other half of the journal. It also makes durable what has been `taken` before.
    async fn checkpoint(&mut self, mut taken: Taken) -> io::Result<()> {
        let mut buffer = RoundBuffer::default();
        buffer.push(&Item::Run(self.run));
        self.capture(&mut buffer, &mut taken, |_| Some(Scope::Checkpoint), true);
        self.commit(RoundBuffer::default(), self.cx.drive().writes().pushed()).await?;
        self.journal.switch(self.run);
        self.commit(buffer, 0).await?;
        self.note_durable(taken);
        Ok(())
    }

    fn capture(
        &self,
        buffer: &mut RoundBuffer,
        taken: &mut Taken,
        scope_of: impl Fn(usize) -> Option<Scope>,
        all_floors: bool,
    ) {
        let drive = self.cx.drive();
        for (number, partition) in drive.partitions().iter().enumerate() {
            let Some(scope) = scope_of(number) else { continue };
            let captured = buffer.about(number as u16, |buffer| {
                let mut guard = partition.lock();
                taken.needs_checkpoint |= guard.needs_checkpoint();
                guard.capture(buffer, scope)
            });
            if captured.as_ref().is_some_and(|captured| captured.is_unsettled) {
                drive.group_commit().mark_dirty(number);
            }
            taken.partitions.extend(captured.map(|captured| (number, captured)));
        }
        // After the partitions, so that no item is committed without a clearing that came before it.
        let Some(tenants) = self.cx.store().tenants() else { return };
        for (id, floor) in tenants.take_floors(self.cx.number(), all_floors) {
            buffer.push(&Item::Tenant(id.0, floor));
            taken.floors.push((id, floor));
        }
    }

    /// Makes a round durable, together with the first `queued` writes of the logs.
    async fn commit(&mut self, round: RoundBuffer, queued: u64) -> io::Result<()> {
        let (cx, drive) = (self.cx, self.cx.drive());
        let has_items = !round.is_empty();
        if has_items {
            let take = async |bytes| write_buffer(cx, bytes).await;
            let bytes = self.journal.append(cx.io(), round, drive.unit_bytes(), take).await?;
            drive.writes().budget().spend(bytes);
        }
        until(|| (self.written.get() >= queued || drive.has_failed()).then_some(())).await;
        if drive.has_failed() {
            return Err(io::Error::other("an earlier write failed"));
        }
        if (has_items || self.flushed_writes < queued) && !is_enabled(Failpoint::DroppedFlush) {
            self.flushed_writes = self.written.get();
            let flushed = flush(cx.io(), drive.device()).await;
            if flushed.is_err() && is_enabled(Failpoint::FailedFlushRetried) {
                return flush(cx.io(), drive.device()).await;
            }
            flushed?;
        }
        Ok(())
    }

    fn note_durable(&self, Taken { partitions, floors, .. }: Taken) {
        let drive = self.cx.drive();
        floors.into_iter().for_each(|(id, floor)| drive.note_durable_floor(id, floor.serial));
        for (number, captured) in partitions {
            let cleared = drive.partitions()[number].lock().note_durable(captured);
            if !cleared.is_empty() {
                drive.release(&cleared);
                self.cx.core().stay_awake();
            }
        }
    }

    /// Writes the superblock, with the list of tenants if that has changed.
    async fn write_superblock(&mut self) -> io::Result<()> {
        let (cx, drive, store) = (self.cx, self.cx.drive(), self.cx.store());
        self.catalog.update(cx).await?;
        let (now_us, budget) = (cx.now().monotonic_us, drive.writes().budget());
        budget.earn(now_us - std::mem::replace(&mut self.superblock_at_us, now_us));
        self.file.superblock.copies().iter().for_each(|_| budget.spend(SUPERBLOCK_BYTES));

        let (superblock, reading) = (&mut self.file.superblock, store.clock().reading(cx.now()));
        superblock.written_at = store
            .config()
            .served_until_ms
            .map_or(reading, |ms| store.clock().backdated(cx.now(), ms));
        superblock.id_ceiling = drive.ids().next_ceiling(superblock.state == State::Stopped);
        superblock.root = Root::Journal(JournalRoot::clone(&self.journal.root));
        // A new master key reaches the superblock only after the catalog.
        if let Some(keyring) = store.keyring() {
            superblock.secret = Secret::Wrapped(keyring.wrapped.clone());
        }
        self.file.write(cx.io(), drive.device(), &mut self.buffer).await?;
        drive.ids().note_durable(self.file.superblock.id_ceiling);
        cx.core().stay_awake();
        drive.allocator().want_reclaim();
        Ok(())
    }

    /// Seals every log, so that the next start reads only summaries.
    async fn stop(&mut self) -> io::Result<()> {
        let (cx, drive) = (self.cx, self.cx.drive());
        self.file.superblock.clear_at = drive.clear_at();
        for partition in drive.partitions() {
            let is_sealed = || partition.lock().logs_mut().seal().is_ok() || drive.has_failed();
            cx.wait_until(|| is_sealed().then_some(())).await;
            partition.lock().settle_next_round();
        }
        // Either half will do for the next start, so damage to one costs nothing.
        self.checkpoint(Taken::default()).await?;
        self.journal.root.flushed = self.journal.head();
        self.checkpoint(Taken::default()).await?;
        self.file.superblock.state = State::Stopped;
        self.write_superblock().await.map(|()| drive.note_stopped(self.file.superblock.counter))
    }
}
