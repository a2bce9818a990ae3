//! Rebuilds the index from the device, on all cores.
//!
//! ```text
//!   a drive's writer core:  survey ──► a job for each partition ──► checkpoint ──► ready
//!   every core:                         └─ chain ─► tail ─► replay ─┘
//! ```
//!
//! A clean start and one after a crash take the same path. Until the checkpoint is written, nothing
//! on the device changes but batches and summaries that were missing, so recovery can itself be cut
//! short. A drive that is taken over from a running store goes straight to the checkpoint.

mod chain;
pub(crate) mod dry_run;
mod indexing;
mod partition;
mod recorded;
mod replay;
mod restart;
mod survey;
mod tail;
mod version_1;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use dry_run::RecoveredLogs;
use parking_lot::Mutex;
pub(crate) use recorded::Recorded;
use recorded::RecordedPartition;
pub(super) use restart::Restart;
use survey::FoundSegment;

use crate::base::clock::Expiry;
use crate::base::error::{Doing, Error, Result};
use crate::base::task::unless;
use crate::format::Generation;
use crate::format::membership::SHARES;
use crate::format::superblock::{Root, State, Superblock};
use crate::index::Rebuild;
use crate::log::superblock::SuperblockFile;
use crate::state::context::DriveContext;
use crate::state::drive::Drive;
use crate::state::partition::PartitionSnapshot;
use crate::state::store::StoreState;

/// For each share of the keys that the drive holds, the first generation whose records are valid.
type HeldShares = [Option<Generation>; SHARES];

/// What has been read of a drive before its cores start.
pub(crate) struct Stored {
    pub file: SuperblockFile,
    pub recorded: Recorded,
    /// By partition, if the drive is taken over with its index.
    pub snapshots: Option<Vec<PartitionSnapshot>>,
}

/// One partition to recover.
struct Job {
    drive: usize,
    partition: usize,
    found: Vec<FoundSegment>,
    recorded: RecordedPartition,
    /// The first generation of the last run.
    run: Generation,
    shares: Arc<HeldShares>,
    migrated_at: u32,
}

struct Work {
    /// By drive, until its writer takes it.
    stored: Vec<Option<Stored>>,
    jobs: VecDeque<Job>,
    /// By drive: the partitions that have been recovered.
    replayed: Vec<Vec<(usize, RecoveredLogs)>>,
    /// The memory available to index rebuilds: the spare memory, and that of the indexes not yet
    /// filled.
    memory_bytes: usize,
    running: usize,
    drives_left: usize,
    error: Option<Error>,
}

pub(crate) struct Recovery {
    work: Mutex<Work>,
    failed: AtomicBool,
    is_dry_run: AtomicBool,
    /// By drive: the format that it was found in.
    versions: Vec<u32>,
    has_snapshots: bool,
    /// The progress so far. Each segment counts one step for the survey, and [`REPLAY_STEPS`] when
    /// it is replayed or skipped.
    steps_done: AtomicUsize,
    steps: usize,
}

const REPLAY_STEPS: usize = 9;

impl Recovery {
    pub fn new(stored: Vec<Stored>, drives: &[Drive], recovery_bytes: usize) -> Self {
        let indexes = drives.iter().map(|drive| drive.partitions().len() * index_bytes(drive));
        let versions = stored.iter().map(|drive| drive.file.superblock.version()).collect();
        let has_snapshots = stored.iter().all(|drive| drive.snapshots.is_some());
        let work = Work {
            stored: stored.into_iter().map(Some).collect(),
            jobs: VecDeque::new(),
            replayed: drives.iter().map(|_| Vec::new()).collect(),
            memory_bytes: recovery_bytes + indexes.sum::<usize>(),
            running: 0,
            drives_left: drives.len(),
            error: None,
        };
        Self {
            work: Mutex::new(work),
            failed: AtomicBool::new(false),
            is_dry_run: AtomicBool::new(false),
            versions,
            has_snapshots,
            steps_done: AtomicUsize::new(0),
            steps: drives
                .iter()
                .map(|drive| drive.geometry().segments() * (1 + REPLAY_STEPS))
                .sum(),
        }
    }

    /// How much of the work is done, from 0 to 100.
    pub fn percent(&self) -> u8 {
        (self.steps_done.load(Ordering::Relaxed) * 100 / self.steps).min(100) as u8
    }

    /// Whether the index was taken over, and so is not rebuilt.
    pub fn has_snapshots(&self) -> bool {
        self.has_snapshots
    }

    pub fn take_error(&self) -> Option<Error> {
        self.work.lock().error.take()
    }

    /// For a drive's writer.
    pub fn take_stored(&self, drive: usize) -> Stored {
        self.work.lock().stored[drive].take().expect("a drive has one writer")
    }

    fn is_dry_run(&self) -> bool {
        self.is_dry_run.load(Ordering::Relaxed)
    }

    fn is_version_1(&self, drive: usize) -> bool {
        self.versions[drive] == 1
    }

    /// Whether the store will never become ready. A drive that fails ends recovery, because its
    /// read errors would be mistaken for damage.
    pub fn has_failed(&self, store: &StoreState) -> bool {
        self.failed.load(Ordering::Acquire)
            || (!store.is_ready() && store.drives().iter().any(Drive::has_failed))
    }

    /// Ends a drive's recovery, with the outcome of writing its superblock.
    pub(super) fn finish_drive<T>(&self, cx: &DriveContext, written: io::Result<T>) -> Option<T> {
        let started = written.doing(|| format!("write to {}", cx.drive().name()));
        let started = started.map_err(|error| self.fail(cx, error)).ok()?;
        let mut work = self.work.lock();
        work.drives_left -= 1;
        if work.drives_left == 0 {
            cx.store().mark_ready();
        }
        cx.store().cores().wake_waiters();
        Some(started)
    }

    fn fail(&self, cx: &DriveContext, error: Error) {
        self.work.lock().error.get_or_insert(error);
        self.failed.store(true, Ordering::Release);
        cx.store().cores().wake_all();
    }

    fn advance(&self, steps: usize) {
        self.steps_done.fetch_add(steps, Ordering::Relaxed);
    }

    /// The next job, if there is memory for it. One job at a time is always allowed.
    fn take_job(&self, store: &StoreState) -> Option<Job> {
        let work = &mut *self.work.lock();
        let drive = &store.drives()[work.jobs.front()?.drive];
        let needed = index_bytes(drive) + rebuild_bytes(store, drive);
        if needed > work.memory_bytes && work.running > 0 {
            return None;
        }
        work.memory_bytes = work.memory_bytes.saturating_sub(needed);
        work.running += 1;
        work.jobs.pop_front()
    }
}

fn index_bytes(drive: &Drive) -> usize {
    drive.partitions()[0].index().bytes_max()
}

/// What rebuilding one partition's index takes besides the index.
fn rebuild_bytes(store: &StoreState, drive: &Drive) -> usize {
    (index_bytes(drive) as f64 * Rebuild::size_factor(store.tenants().is_some())) as usize
}

/// Recovers a drive, as its writer. Returns none if recovery has failed or the store is being
/// stopped.
pub(super) async fn recover_drive(
    recovery: &Recovery,
    cx: &DriveContext,
    mut stored: Stored,
) -> Option<Restart> {
    match stored.snapshots.take() {
        Some(snapshots) => {
            let partitions = cx.drive().partitions().iter().zip(snapshots).enumerate();
            for (number, (partition, snapshot)) in partitions {
                partition.lock().restore(number, snapshot, cx.seconds());
            }
        }
        None => drop(recover_partitions(recovery, cx, &mut stored).await?),
    }
    Restart::new(cx.drive(), stored).map_err(|error| recovery.fail(cx, error)).ok()
}

async fn recover_partitions(
    recovery: &Recovery,
    cx: &DriveContext,
    stored: &mut Stored,
) -> Option<Vec<RecoveredLogs>> {
    let (drive, Stored { file: SuperblockFile { superblock, .. }, recorded, .. }) =
        (cx.drive(), stored);
    let abandoned = || recovery.has_failed(cx.store()) || cx.core().is_stopping();
    unless(abandoned, await_turn(recovery, cx)).await?;
    let found = unless(abandoned, survey::survey(cx, recovery, recorded)).await?;
    if let Root::Version1(root) = &superblock.root {
        version_1::record(root, &found, drive.geometry().segments(), recorded);
        recorded.migrated_at = cx.seconds();
    }

    // In a store with tenants, a pending store-wide clearing dates from before it had any. It is
    // applied now, so that it cannot delete their items later.
    let now = if cx.store().tenants().is_some() { u32::MAX } else { cx.seconds() };
    let is_cleared = superblock.clear_at.has_passed(now);
    if is_cleared {
        superblock.clear_at = Expiry::NEVER;
        drive.cancel_clearing();
    }
    let is_emptied = must_start_empty(cx, superblock) || is_cleared;
    if recorded.is_damaged && !is_emptied {
        refuse_damage(cx).map_err(|error| recovery.fail(cx, error)).ok()?;
        cx.counters().damaged.add(1);
        tracing::error!("the journal of {} is damaged, so its items are lost", drive.name());
    }
    if is_emptied || recorded.is_damaged {
        recorded.run = Generation(u64::MAX);
        recorded.partitions.fill_with(RecordedPartition::default);
    }

    let logs = recorded.partitions.iter().flat_map(|partition| &partition.logs);
    let listed: usize = logs.map(|log| log.ends.len()).sum();
    recovery.advance(drive.geometry().segments().saturating_sub(listed) * REPLAY_STEPS);
    let (membership, run, migrated_at) =
        (&superblock.membership, recorded.run, recorded.migrated_at);
    let since =
        |share| (membership.holder(share) == drive.salt()).then(|| membership.shares[share].since);
    let shares = Arc::new(std::array::from_fn(since));
    let job = |(partition, (found, recorded))| Job {
        drive: cx.number(),
        partition,
        found,
        recorded,
        run,
        shares: Arc::clone(&shares),
        migrated_at,
    };
    let jobs = found.into_iter().zip(recorded.partitions.drain(..)).enumerate().map(job);
    recovery.work.lock().jobs.extend(jobs);
    cx.store().cores().wake_waiters();

    let replayed = cx.wait_until(|| {
        let replayed = &mut recovery.work.lock().replayed[cx.number()];
        let whole = replayed.len() == drive.partitions().len();
        (whole || abandoned()).then(|| whole.then(|| std::mem::take(replayed)))
    });
    let mut replayed = replayed.await?;
    replayed.sort_by_key(|&(partition, _)| partition);
    Some(replayed.into_iter().map(|(_, logs)| logs).collect())
}

/// In a resize, the drives that give keys are recovered last. The others' indexes have room for
/// those keys, so they take the most memory to rebuild.
async fn await_turn(recovery: &Recovery, cx: &DriveContext) {
    let resizing = cx.store().config().resizing.as_ref();
    if let Some(all) = resizing.filter(|all| all[cx.number()].gives()) {
        let givers = all.iter().filter(|counts| counts.gives()).count();
        cx.wait_until(|| (recovery.work.lock().drives_left <= givers).then_some(())).await;
    }
}

fn refuse_damage(cx: &DriveContext) -> Result<()> {
    if cx.store().config().evict || cx.store().config().accept_damage {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "damage on {} would cost keys, and the store was left as it is; restore it, or accept the \
         loss with --accept-damage",
        cx.drive().name()
    )))
}

/// Logs how the drive was last stopped, and returns whether its contents must be dropped.
fn must_start_empty(cx: &DriveContext, superblock: &Superblock) -> bool {
    if superblock.state == State::Stale || !superblock.has_run() {
        return superblock.state == State::Stale;
    }
    let (config, name, down) =
        (cx.store().config(), cx.drive().name(), superblock.written_at.age(cx.now()));
    let how = if superblock.state == State::Stopped { "a clean stop" } else { "a crash" };
    match down {
        Some(down) => {
            tracing::info!("{name} was down for {:.1} s, after {how}", down.as_secs_f64())
        }
        None => tracing::warn!(
            "{name} was down for an unknown time, after {how}: the clock has gone back"
        ),
    }
    let reason = if config.start_empty {
        "--start-empty was given"
    } else if config.discard_after.is_some_and(|limit| down.is_none_or(|down| down > limit)) {
        "it may have been down for longer than --discard-after"
    } else if superblock.state == State::RunningVolatile {
        "it crashed under `shutdown` durability"
    } else {
        return false;
    };
    tracing::warn!("{name} starts empty, because {reason}");
    true
}

/// Replays partitions, on any core, until recovery is over.
pub(super) async fn replay_partitions(recovery: &Recovery, contexts: &[DriveContext]) {
    let store = contexts[0].store();
    let next = || match store.is_ready() || recovery.has_failed(store) {
        true => Some(None),
        false => recovery.take_job(store).map(Some),
    };
    while let Some(job) = contexts[0].wait_until(next).await {
        let (cx, partition) = (&contexts[job.drive], job.partition);
        let recovered =
            unless(|| recovery.has_failed(store), partition::recover(cx, recovery, job));
        let Some(recovered) = recovered.await else { return };
        match recovered {
            Ok(logs) => {
                let work = &mut *recovery.work.lock();
                work.replayed[cx.number()].push((partition, logs));
                work.memory_bytes += rebuild_bytes(store, cx.drive());
                work.running -= 1;
            }
            Err(error) => recovery.fail(cx, error),
        }
        store.cores().wake_waiters();
    }
}
