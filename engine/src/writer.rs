//! A drive's writer: the two tasks, on one core, that put its logs and its root on the device.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::device::{Buffer, Operation};
use crate::drive::Drive;
use crate::format::root::{Bounds, ROOT_BYTES, State};
use crate::ids::LEASE;
use crate::lane::Lane;
use crate::planted::{Fault, planted};
use crate::recovery;
use crate::root_file::{RootFile, flush};
use crate::rounds::Round;
use crate::task::{alongside, unless, until};
use crate::tenant::CatalogFile;

/// A change waits this long for its flush to start, which leaves a margin under 100 ms.
const FLUSH_PERIOD_US: u64 = 80_000;
/// The root is written at least this often. So it tells recovery, to within this time, how far the
/// logs were flushed, how far the clock had run, and when the outage began.
pub(crate) const HEARTBEAT_US: u64 = 1_000_000;

/// The life of a drive, on the core that writes to it.
pub(crate) async fn run(lane: Lane) {
    let file = lane.store().recovery.take_file(lane.number());
    let last = file.last.clone();
    let life = async {
        let Some(file) = recover(&lane, file).await else { return };
        let written = Rc::new(Cell::new(0));
        let started = Flusher::start(lane.clone(), file, Rc::clone(&written)).await;
        let Some(flusher) = recovery::conclude(&lane, started) else { return };
        alongside(flusher.run(), pump(&lane, written)).await;
    };
    match lane.drive().device.info().shared {
        true => alongside(life, last.renew_lease(&lane)).await,
        false => life.await,
    }
}

/// Recovery can take minutes, and other hosts must see meanwhile that the drive is in use.
async fn recover(lane: &Lane, file: RootFile) -> Option<RootFile> {
    let (device, mut stored) = (&*lane.drive().device, file.as_stored());
    let mut recovering = pin!(recovery::lead(lane, file));
    while device.info().shared && !lane.drive().has_failed() {
        let due_us = lane.now().monotonic_us + HEARTBEAT_US;
        if let Some(file) = unless(|| lane.has_come(due_us), recovering.as_mut()).await {
            return file;
        }
        if let Err(cause) = stored.write(lane.io(), device, &mut root_buffer(lane).await).await {
            lane.fail(&cause);
        }
    }
    recovering.await
}

async fn root_buffer(lane: &Lane) -> Arc<Buffer> {
    Arc::new(lane.patiently(|| lane.drive().write_pool.take(ROOT_BYTES)).await)
}

/// Submits what the logs hand over, and tells them in the same order what has been written.
async fn pump(lane: &Lane, written: Rc<Cell<u64>>) {
    let drive = lane.drive();
    let mut in_flight = VecDeque::new();
    let cause = until(|| {
        while let Some(write) = drive.writes.pop() {
            // This write would give a truncated file its size back, and so hide the loss.
            if write.address.0 + write.buffer.len() as u64 == drive.geometry.size_bytes
                && let Err(cause) = drive.device.check()
            {
                return Some(cause);
            }
            let operation = Operation::Write { offset: write.address.0, buffer: write.buffer };
            in_flight.push_back((write.partition, lane.io().submit(operation)));
        }
        let before = written.get();
        while let Some(result) = in_flight.front().and_then(|(_, ticket)| ticket.outcome()) {
            let (partition, _) = in_flight.pop_front().expect("it was just looked at");
            if let Err(cause) = result {
                return Some(cause);
            }
            drive.partitions[usize::from(partition)].lock().log.note_written(drive);
            written.set(written.get() + 1);
        }
        if written.get() != before {
            lane.store().wake_waiters();
        }
        None
    })
    .await;
    lane.fail(&cause);
}

/// Runs the rounds of group commit, and keeps the root current.
struct Flusher {
    lane: Lane,
    file: RootFile,
    catalog: CatalogFile,
    buffer: Arc<Buffer>,
    /// How many writes the pump has seen finish.
    written: Rc<Cell<u64>>,
    /// How many had when the last flush was started.
    flushed_writes: u64,
    dirty_since_us: Option<u64>,
    /// When the round that has just ended began. What became dirty meanwhile may be that old.
    looked_at_us: Option<u64>,
    root_at_us: u64,
}

impl Flusher {
    /// Marks the store as running. Nothing may be appended before this returns.
    async fn start(lane: Lane, file: RootFile, written: Rc<Cell<u64>>) -> io::Result<Self> {
        let buffer = root_buffer(&lane).await;
        let mut flusher = Self {
            catalog: lane.store().catalog_files[lane.number()],
            root_at_us: lane.now().monotonic_us,
            lane,
            file,
            buffer,
            written,
            flushed_writes: 0,
            dirty_since_us: None,
            looked_at_us: None,
        };
        flusher.file.root.resumed_generation.0 = flusher.lane.store().ids.take(0);
        flusher.file.root.state = flusher.lane.store().running_state();
        // What recovery read may so far be only in the device's cache.
        flush(flusher.lane.io(), &*flusher.lane.drive().device).await?;
        flusher.write_root().await?;
        Ok(flusher)
    }

    /// Runs until every core has stopped, and then stops the drive cleanly.
    async fn run(mut self) {
        let lane = self.lane.clone();
        let result = async {
            while let Some(round) = until(|| self.next_round()).await {
                self.round(round).await?;
            }
            self.stop().await
        };
        if let Err(cause) = result.await {
            lane.fail(&cause);
        }
    }

    /// Nothing while no round is due, and `Some(None)` once there will be no more.
    fn next_round(&mut self) -> Option<Option<Round>> {
        let (drive, now_us) = (self.lane.drive(), self.lane.now().monotonic_us);
        if self.lane.store().all_cores_stopped() || drive.has_failed() {
            return Some(None);
        }
        let dirty = drive.rounds.is_dirty();
        self.dirty_since_us = self
            .dirty_since_us
            .or(Some(self.looked_at_us.take().unwrap_or(now_us)))
            .filter(|_| dirty);
        let flush_at_us = self.dirty_since_us.map_or(u64::MAX, |since| since + FLUSH_PERIOD_US);

        let root_at_us = self.root_at_us + HEARTBEAT_US;
        let (flush_due, root_due) = (now_us >= flush_at_us, now_us >= root_at_us);
        if !flush_due && !root_due && !drive.rounds.is_wanted() {
            self.lane.wake_by(flush_at_us.min(root_at_us));
            return None;
        }
        let round = drive.rounds.start(flush_due, root_due);
        if flush_due || round.root {
            self.dirty_since_us = None;
        }
        self.looked_at_us = Some(now_us);
        Some(Some(round))
    }

    async fn round(&mut self, round: Round) -> io::Result<()> {
        let lane = self.lane.clone();
        let drive = lane.drive();
        let members = || {
            let numbered = drive.partitions.iter().enumerate();
            numbered.filter(|(number, _)| round.partitions & 1 << number != 0)
        };
        if round.root {
            // Read before the tails: a clearing that is no longer pending has moved them.
            self.file.root.clear_at = drive.clear_at();
            self.mark_floors();
        }
        for (number, partition) in members() {
            let books = &mut *partition.lock();
            books.log.close_batch(drive);
            // Whatever was copied out of the segments before this tail is now in a closed batch.
            let bounds = &mut self.file.root.logs[number];
            *bounds = Bounds { tail: books.log.tail(), flushed: books.log.head(), ..*bounds };
            if round.root {
                books.ledger.advance(lane.seconds());
                partition.publish(books);
                if planted(Fault::SegmentFreedEarly) {
                    drive.space.release(books.log.release(bounds.tail));
                }
            }
        }
        self.flush_queued(drive).await?;
        for (number, partition) in members() {
            partition.lock().log.note_flushed(self.file.root.logs[number].flushed);
        }
        if !round.root_awaited {
            drive.rounds.finish(&round);
            lane.store().wake_waiters();
        }
        if round.root {
            self.write_root().await?;
            drive.rounds.finish(&round);
            lane.store().wake_waiters();
        }
        Ok(())
    }

    fn mark_floors(&self) {
        let drive = self.lane.drive();
        drive.tenants.iter().for_each(|tenants| tenants.mark(drive, self.lane.number()));
    }

    async fn flush_queued(&mut self, drive: &Drive) -> io::Result<()> {
        let queued = drive.writes_queued.load(Ordering::SeqCst);
        until(|| (self.written.get() >= queued || drive.has_failed()).then_some(())).await;
        if drive.has_failed() {
            return Err(io::Error::other("an earlier write failed"));
        }
        if self.flushed_writes < queued && !planted(Fault::DroppedFlush) {
            self.flushed_writes = self.written.get();
            let flushed = flush(self.lane.io(), &*drive.device).await;
            if flushed.is_err() && planted(Fault::FailedFlushRetried) {
                return flush(self.lane.io(), &*drive.device).await;
            }
            flushed?;
        }
        Ok(())
    }

    /// Writes the root, with the list of tenants if that has changed, and frees the segments that it declares dead.
    async fn write_root(&mut self) -> io::Result<()> {
        self.catalog.update(&self.lane).await?;
        let (drive, store) = (self.lane.drive(), self.lane.store());
        let now_us = self.lane.now().monotonic_us;
        drive.allowance.earn(now_us - std::mem::replace(&mut self.root_at_us, now_us));
        drive.allowance.spend(2 * ROOT_BYTES);

        let reading = store.clock.reading(self.lane.now());
        self.file.root.written_at =
            store.config.served_until_ms.map_or(reading, |ms| reading.backdated(ms));
        let lease = if self.file.root.state == State::Stopped { 0 } else { LEASE };
        self.file.root.id_ceiling = store.ids.take(0) + lease;
        self.file.write(self.lane.io(), &*drive.device, &mut self.buffer).await?;
        drive.id_ceiling.store(self.file.root.id_ceiling, Ordering::Release);
        for (partition, bounds) in drive.partitions.iter().zip(&self.file.root.logs) {
            let log = &mut partition.lock().log;
            if drive.device.info().discards {
                drive.space.bury(log.release(bounds.tail));
            } else {
                drive.space.release(log.release(bounds.tail));
            }
        }
        self.lane.turn.again.set(true);
        drive.want_reclaim();
        Ok(())
    }

    /// Seals every log, so that the next start reads only summaries.
    async fn stop(&mut self) -> io::Result<()> {
        let lane = self.lane.clone();
        let drive = lane.drive();
        self.file.root.clear_at = drive.clear_at();
        self.mark_floors();
        for (partition, bounds) in drive.partitions.iter().zip(&mut self.file.root.logs) {
            let sealed = || partition.lock().log.seal(drive).is_ok() || drive.has_failed();
            lane.patiently(|| sealed().then_some(())).await;
            let log = &partition.lock().log;
            *bounds = Bounds { tail: log.tail(), flushed: log.head(), resumed: log.head() };
        }
        self.flush_queued(drive).await?;
        self.file.root.resumed_generation.0 = lane.store().ids.take(0);
        self.file.root.state = State::Stopped;
        self.write_root().await
    }
}
