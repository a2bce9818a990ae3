//! Rebuilds the index from the device, on all cores.
//!
//! ```text
//!   a drive's writer core:  survey ──► a job for each partition ──► superblock ──► ready
//!   every core:                         └─ chain ─► replay ─┘
//! ```
//!
//! A clean start and one after a crash take the same path. Until the superblock is written, nothing on
//! the device changes but summaries that were missing, so recovery can itself be cut short.

mod chain;
pub(crate) mod dry_run;
mod replay;
mod survey;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::base::clock::Expiry;
use crate::base::error::{Doing, Error};
use crate::base::task::unless;
use crate::format::superblock::{Bounds, State, Superblock};
use crate::index::Rebuild;
use crate::log::superblock::SuperblockFile;
use crate::state::context::DriveContext;
use crate::state::drive::Drive;
use crate::state::store::StoreState;
use chain::Chain;
use replay::{HeldShares, Replay};

/// One partition to replay.
struct Job {
    drive: usize,
    partition: usize,
    chain: Chain,
    shares: Arc<HeldShares>,
}

struct Work {
    /// By drive, until its writer takes it.
    files: Vec<Option<SuperblockFile>>,
    jobs: VecDeque<Job>,
    /// By drive: the bounds of each replayed partition's log.
    replayed: Vec<Vec<(usize, Bounds)>>,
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
    /// The progress so far. Each segment counts one step for the survey, and [`REPLAY_STEPS`] when
    /// it is replayed or skipped.
    steps_done: AtomicUsize,
    steps: usize,
}

const REPLAY_STEPS: usize = 9;

impl Recovery {
    pub fn new(files: Vec<SuperblockFile>, drives: &[Drive], recovery_bytes: usize) -> Self {
        let indexes = drives.iter().map(|drive| drive.partitions().len() * index_bytes(drive));
        let work = Work {
            files: files.into_iter().map(Some).collect(),
            jobs: VecDeque::new(),
            replayed: vec![Vec::new(); drives.len()],
            memory_bytes: recovery_bytes + indexes.sum::<usize>(),
            running: 0,
            drives_left: drives.len(),
            error: None,
        };
        Self {
            work: Mutex::new(work),
            failed: AtomicBool::new(false),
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

    pub fn take_error(&self) -> Option<Error> {
        self.work.lock().error.take()
    }

    /// A drive's superblock, for its writer.
    pub fn take_file(&self, drive: usize) -> SuperblockFile {
        self.work.lock().files[drive].take().expect("a drive has one writer")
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
    fn take_job(&self, drives: &[Drive]) -> Option<Job> {
        let work = &mut *self.work.lock();
        let needed = index_bytes(&drives[work.jobs.front()?.drive]) * (1 + Rebuild::SIZE_FACTOR);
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

/// Recovers a drive, as its writer. Returns the superblock to write, or none if recovery has failed or
/// the store is being stopped.
pub(super) async fn recover_drive(
    recovery: &Recovery,
    cx: &DriveContext,
    mut file: SuperblockFile,
) -> Option<SuperblockFile> {
    let drive = cx.drive();
    let abandoned = || recovery.has_failed(cx.store()) || cx.core().is_stopping();
    let found = unless(abandoned, survey::survey(cx, recovery)).await?;

    let lost = must_start_empty(cx, &file.superblock);
    // In a store with tenants, a pending store-wide clearing dates from before it had any. It is
    // applied now, so that it cannot delete their items later.
    let cleared = file.superblock.clear_at.has_passed(if cx.store().tenants().is_some() {
        u32::MAX
    } else {
        cx.seconds()
    });
    if cleared {
        file.superblock.clear_at = Expiry::NEVER;
        drive.cancel_clearing();
    }
    let chains = chain::link(&file.superblock, found, lost || cleared);
    let linked: usize = chains.iter().map(|chain| chain.links.len()).sum();
    recovery.advance((drive.geometry().segments() - linked) * REPLAY_STEPS);
    let membership = &file.superblock.membership;
    let since =
        |share| (membership.holder(share) == drive.salt()).then(|| membership.shares[share].since);
    let shares = Arc::new(std::array::from_fn(since));
    let job = |(partition, chain)| Job {
        drive: cx.number(),
        partition,
        chain,
        shares: Arc::clone(&shares),
    };
    recovery.work.lock().jobs.extend(chains.into_iter().enumerate().map(job));
    cx.store().cores().wake_waiters();

    let replayed = cx.wait_until(|| {
        let replayed = &mut recovery.work.lock().replayed[cx.number()];
        let whole = replayed.len() == drive.partitions().len();
        (whole || abandoned()).then(|| whole.then(|| std::mem::take(replayed)))
    });
    let mut used = vec![false; drive.geometry().segments()];
    for (partition, bounds) in replayed.await? {
        file.superblock.logs[partition] = bounds;
        drive.partitions()[partition]
            .lock()
            .log()
            .segments()
            .for_each(|id| used[id.0 as usize] = true);
    }
    drive.allocator().release(drive.geometry().log_segments().filter(|id| !used[id.0 as usize]));
    Some(file)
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
        false => recovery.take_job(store.drives()).map(Some),
    };
    while let Some(job) = contexts[0].wait_until(next).await {
        let cx = &contexts[job.drive];
        let replay = async {
            Replay::new(cx, job.partition, &job.chain, &job.shares)?.run(&job.chain, recovery).await
        };
        let Some(replayed) = unless(|| recovery.has_failed(store), replay).await else { return };
        match replayed {
            Ok(bounds) => {
                let work = &mut *recovery.work.lock();
                work.replayed[job.drive].push((job.partition, bounds));
                work.memory_bytes += index_bytes(cx.drive()) * Rebuild::SIZE_FACTOR;
                work.running -= 1;
            }
            Err(error) => recovery.fail(cx, error),
        }
        store.cores().wake_waiters();
    }
}
