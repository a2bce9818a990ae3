//! A stopped store, recovered in RAM without writing to it, and iteration over its segments.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::Poll;

use tracing::subscriber::{NoSubscriber, with_default};

use super::read_only::ReadOnly;
use crate::api::store::{Status, Store};
use crate::api::worker::Worker;
use crate::background::recovery::dry_run::{RecoveredDrive, RecoveredSegment, dry_run};
use crate::base::config::Config;
use crate::base::error::{Error, Result};
use crate::base::task::step;
use crate::device::Access;
use crate::device::host::Host;
use crate::format::summary::{Codec, Entry};
use crate::format::superblock::Superblock;
use crate::log::summary_reader::SummaryReader;
use crate::open::discovery::{Discovery, StoreDevice};
use crate::open::placement::PresentDrives;
use crate::open::quorum::Quorum;
use crate::state::context::DriveContext;

/// How many segments of each drive are read at once. A segment has one read in flight, and the
/// background pool holds at most four of the largest reads.
const SEGMENTS_IN_FLIGHT: usize = 4;

/// One of the store's drives.
pub(super) struct OfflineDrive {
    pub cx: DriveContext,
    /// The superblock as it is on the device.
    pub superblock: Superblock,
    pub recovered: RecoveredDrive,
}

pub(super) struct OfflineStore<'a> {
    pub members: Vec<OfflineDrive>,
    worker: Worker,
    host: &'a dyn Host,
}

impl<'a> OfflineStore<'a> {
    /// `progress` is told the share of recovery that is done.
    pub fn open(
        config: &Config,
        host: &'a dyn Host,
        mut progress: impl FnMut(f64),
    ) -> Result<Self> {
        let config = Config { accept_damage: true, ..config.for_tool() };
        let drives = mount(&config, &ReadOnly(host))?;
        let superblocks: Vec<_> =
            drives.iter().map(|drive| drive.file.superblock.clone()).collect();
        let (store, mut workers) =
            Store::with_quorum(&config, quorum(drives, &superblocks, host)?, host)?;
        let mut worker = workers.remove(0).start_without_tasks();
        let contexts = worker.drives().to_vec();
        let recover = async {
            let mut members = Vec::new();
            for (cx, superblock) in contexts.iter().zip(superblocks) {
                let recovered = dry_run(store.background().recovery(), &contexts, cx).await?;
                members.push(OfflineDrive { cx: cx.clone(), superblock, recovered });
            }
            Some(members)
        };
        let report = || {
            if let Status::Recovering { percent } = store.status() {
                progress(f64::from(percent) / 100.0);
            }
        };
        // Recovery's log messages describe changes to the store, and a dry run makes none.
        let members = with_default(NoSubscriber::new(), || worker.block_on(host, recover, report));
        worker.outcome()?;
        Ok(Self { members: members.flatten().expect("a failure has a cause"), worker, host })
    }

    pub fn superblocks(&self) -> Vec<&Superblock> {
        self.members.iter().map(|member| &member.superblock).collect()
    }

    /// Runs `each` on all drives at once. `each` must add the segments that it finishes to the
    /// counter.
    pub fn for_each_drive(
        &mut self,
        mut progress: impl FnMut(f64),
        each: impl AsyncFn(&OfflineDrive, &Cell<u64>),
    ) -> Result<()> {
        let all: usize = self.members.iter().map(|member| member.segments().count()).sum();
        let done = Cell::new(0);
        let work = together(usize::MAX, self.members.iter().map(|member| each(member, &done)));
        let report = || progress(done.get() as f64 / all.max(1) as f64);
        self.worker.block_on(self.host, work, report);
        self.worker.outcome()
    }
}

/// The named devices, all of which must be drives of one store.
fn mount(config: &Config, host: &dyn Host) -> Result<Vec<StoreDevice>> {
    let mut discovery = Discovery::new(config, host, Access::Read)?;
    discovery.unusable.pop().map_or(Ok(()), Err)?;
    if let Some(candidate) = discovery.candidates.first() {
        let which = if discovery.members.is_empty() { "a windrow" } else { "this" };
        return Err(Error::Invalid(format!(
            "{} is not a drive of {which} store; name only the store's drives",
            candidate.spec
        )));
    }
    discovery.check_sizes()?;
    Ok(discovery.members)
}

/// The quorum that a start would form, except that no drive is emptied for lack of a majority.
fn quorum(drives: Vec<StoreDevice>, superblocks: &[Superblock], host: &dyn Host) -> Result<Quorum> {
    let superblocks: Vec<_> = superblocks.iter().collect();
    let present = PresentDrives::new(&superblocks);
    if let Some(drive) = drives.iter().find(|drive| !present.is_member(&drive.file.superblock)) {
        return Err(Error::Invalid(format!(
            "{} is not among the store's present drives; leave it out",
            drive.spec
        )));
    }
    let mut quorum = Quorum::agree(drives, &present, host, false)?;
    let before = &present.newest.membership;
    let is_current = |share| {
        superblocks.iter().any(|superblock| {
            superblock.salt == before.holder(share) && !present.is_stale(superblock)
        })
    };
    for share in
        (0..before.shares.len()).filter(|&share| is_current(share) && !present.have_diverged())
    {
        for drive in &mut quorum.drives {
            drive.file.superblock.membership.shares[share].since = before.shares[share].since;
        }
    }
    Ok(quorum)
}

impl OfflineDrive {
    pub fn name(&self) -> String {
        self.cx.drive().name().to_owned()
    }

    /// Runs `each` on every segment, several at once, and counts them in `done`.
    pub async fn each_segment(&self, done: &Cell<u64>, each: impl AsyncFn(RecoveredSegment)) {
        let counted = async |segment| {
            each(segment).await;
            done.set(done.get() + 1);
        };
        together(SEGMENTS_IN_FLIGHT, self.segments().map(&counted)).await;
    }

    /// Whether the index points at the record.
    pub fn is_indexed(&self, codec: &Codec, entry: &Entry) -> bool {
        let index = self.cx.drive().partitions()[usize::from(codec.identity.partition)].index();
        index.find(entry.index_hash(), codec.address_of(entry)).is_some()
    }

    /// The segment's summary, if it must have one and all of it is sound.
    pub async fn summary(&self, segment: &RecoveredSegment) -> Option<Vec<Entry>> {
        let end = segment.has_summary.then_some(segment.end)?;
        let mut reader = SummaryReader::open(self.cx.io(), segment.codec, end).await.ok()?;
        let mut all = Vec::new();
        while let Some(entries) = reader.next().await.ok()? {
            all.extend(entries);
        }
        Some(all)
    }

    fn segments(&self) -> impl Iterator<Item = RecoveredSegment> {
        self.recovered.logs.iter().flat_map(|logs| logs.segments.iter().copied())
    }
}

/// Runs the tasks to their ends, up to `most` at once.
async fn together(most: usize, mut tasks: impl Iterator<Item = impl Future<Output = ()>>) {
    let mut running = Vec::new();
    poll_fn(|_| {
        running.retain_mut(|task| step(std::pin::Pin::as_mut(task)).is_pending());
        while running.len() < most {
            let Some(mut task) = tasks.next().map(Box::pin) else { break };
            if step(task.as_mut()).is_pending() {
                running.push(task);
            }
        }
        if running.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}
