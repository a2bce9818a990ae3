//! Rebuilds the index from the device, on all cores.
//!
//! ```text
//!   a drive's writer core:  survey ──► a job for each partition ──► root ──► ready
//!   every core:                         └─ chain ─► replay ─┘
//! ```
//!
//! A clean start and one after a crash take the same path. Until the root is written, nothing on
//! the device changes but summaries that were missing, so recovery can itself be cut short.

mod chain;
pub(crate) mod rehearsal;
mod replay;
mod survey;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::clock::Expiry;
use crate::drive::Drive;
use crate::error::{Doing, Error};
use crate::format::root::{Bounds, Root, State};
use crate::index::Rebuild;
use crate::lane::Lane;
use crate::root_file::RootFile;
use crate::store::Status;
use crate::task::unless;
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
    files: Vec<Option<RootFile>>,
    jobs: VecDeque<Job>,
    /// By drive: how each replayed partition's log now stands.
    replayed: Vec<Vec<(usize, Bounds)>>,
    /// What side notes may use: the spare memory, and the indexes that are still untouched.
    memory_bytes: usize,
    running: usize,
    drives_left: usize,
    error: Option<Error>,
}

pub(crate) struct Recovery {
    work: Mutex<Work>,
    ready: AtomicBool,
    failed: AtomicBool,
    /// Each segment is one step to survey and [`REPLAY_STEPS`] to replay or pass over.
    steps_done: AtomicUsize,
    steps: usize,
}

const REPLAY_STEPS: usize = 9;

impl Recovery {
    pub fn new(files: Vec<RootFile>, drives: &[Drive], recovery_bytes: usize) -> Self {
        let indexes = drives.iter().map(|drive| drive.partitions.len() * index_bytes(drive));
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
            ready: AtomicBool::new(false),
            failed: AtomicBool::new(false),
            steps_done: AtomicUsize::new(0),
            steps: drives.iter().map(|drive| drive.geometry.segments() * (1 + REPLAY_STEPS)).sum(),
        }
    }

    pub fn is_ready(&self) -> bool {
        self.ready.load(Ordering::Acquire)
    }

    pub fn status(&self) -> Status {
        if self.is_ready() {
            Status::Ready
        } else if self.has_failed() {
            Status::Failed
        } else {
            let percent = self.steps_done.load(Ordering::Relaxed) * 100 / self.steps;
            Status::Recovering { percent: percent.min(100) as u8 }
        }
    }

    pub fn take_error(&self) -> Option<Error> {
        self.work.lock().error.take()
    }

    /// A drive's root, for its writer.
    pub fn take_file(&self, drive: usize) -> RootFile {
        self.work.lock().files[drive].take().expect("a drive has one writer")
    }

    /// Ends recovery, unless it is over. What the drive no longer gives would pass for damage.
    pub fn note_failed_drive(&self, lane: &Lane) {
        if !self.is_ready() {
            self.fail(lane, Error::OutOfService(lane.drive().name().to_owned()));
        }
    }

    fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Acquire)
    }

    fn fail(&self, lane: &Lane, error: Error) {
        self.work.lock().error.get_or_insert(error);
        self.failed.store(true, Ordering::Release);
        lane.store().wake_all();
    }

    fn advance(&self, steps: usize) {
        self.steps_done.fetch_add(steps, Ordering::Relaxed);
    }

    /// The next job, if there is memory for it. There always is for one at a time.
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
    drive.partitions[0].index.bytes_max()
}

/// Recovers a drive, as its writer. Returns the root to write, or none if recovery has failed or
/// the store is being stopped.
pub(crate) async fn lead(lane: &Lane, mut file: RootFile) -> Option<RootFile> {
    let (drive, recovery) = (lane.drive(), &lane.store().recovery);
    let abandoned = || recovery.has_failed() || lane.turn.stopping.get();
    let sightings = unless(abandoned, survey::survey(lane)).await?;

    let lost = is_forfeit(lane, &file.root);
    // A clearing of the whole store is from before it had tenants, and must not reach their items.
    let cleared = file.root.clear_at.has_passed(if drive.tenants.is_some() {
        u32::MAX
    } else {
        lane.seconds()
    });
    if cleared {
        file.root.clear_at = Expiry::NEVER;
        drive.cancel_clearing();
    }
    let chains = chain::link(&file.root, sightings, lost || cleared);
    let linked: usize = chains.iter().map(|chain| chain.links.len()).sum();
    recovery.advance((drive.geometry.segments() - linked) * REPLAY_STEPS);
    let membership = &file.root.membership;
    let since =
        |share| (membership.holder(share) == drive.salt).then(|| membership.shares[share].since);
    let shares = Arc::new(std::array::from_fn(since));
    let job = |(partition, chain)| Job {
        drive: lane.number(),
        partition,
        chain,
        shares: Arc::clone(&shares),
    };
    recovery.work.lock().jobs.extend(chains.into_iter().enumerate().map(job));
    lane.store().wake_waiters();

    let replayed = lane.patiently(|| {
        let replayed = &mut recovery.work.lock().replayed[lane.number()];
        let whole = replayed.len() == drive.partitions.len();
        (whole || abandoned()).then(|| whole.then(|| std::mem::take(replayed)))
    });
    let mut used = vec![false; drive.geometry.segments()];
    for (partition, bounds) in replayed.await? {
        file.root.logs[partition] = bounds;
        drive.partitions[partition].lock().log.segments().for_each(|id| used[id.0 as usize] = true);
    }
    drive.space.release(drive.geometry.log_segments().filter(|id| !used[id.0 as usize]));
    Some(file)
}

/// Logs how the drive was left, and decides whether its contents must go.
fn is_forfeit(lane: &Lane, root: &Root) -> bool {
    if root.state == State::Stale || !root.has_run() {
        return root.state == State::Stale;
    }
    let (config, name, down) =
        (&lane.store().config, lane.drive().name(), root.written_at.age(lane.now()));
    let how = if root.state == State::Stopped { "a clean stop" } else { "a crash" };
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
    } else if root.state == State::RunningVolatile {
        "it crashed under `shutdown` durability"
    } else {
        return false;
    };
    tracing::warn!("{name} starts empty, because {reason}");
    true
}

/// Ends a drive's recovery, with the outcome of writing its root.
pub(crate) fn conclude<T>(lane: &Lane, written: io::Result<T>) -> Option<T> {
    let recovery = &lane.store().recovery;
    let started = written.doing(|| format!("write to {}", lane.drive().name()));
    let started = started.map_err(|error| recovery.fail(lane, error)).ok()?;
    let mut work = recovery.work.lock();
    work.drives_left -= 1;
    if work.drives_left == 0 {
        lane.store().tenants.iter().for_each(|tenants| tenants.settle());
        recovery.ready.store(true, Ordering::Release);
        lane.store().wake_all();
    }
    Some(started)
}

/// Replays partitions, on any core, until recovery is over.
pub(crate) async fn help(lanes: Vec<Lane>) {
    let store = lanes[0].store();
    let recovery = &store.recovery;
    let next = || match recovery.is_ready() || recovery.has_failed() {
        true => Some(None),
        false => recovery.take_job(&store.drives).map(Some),
    };
    while let Some(job) = lanes[0].patiently(next).await {
        let lane = &lanes[job.drive];
        let replay = async {
            Replay::new(lane, job.partition, &job.chain, &job.shares)?.run(&job.chain).await
        };
        let Some(replayed) = unless(|| recovery.has_failed(), replay).await else { return };
        match replayed {
            Ok(bounds) => {
                let work = &mut *recovery.work.lock();
                work.replayed[job.drive].push((job.partition, bounds));
                work.memory_bytes += index_bytes(lane.drive()) * Rebuild::SIZE_FACTOR;
                work.running -= 1;
            }
            Err(error) => recovery.fail(lane, error),
        }
        store.wake_waiters();
    }
}
