//! A stopped store, recovered in RAM alone, and the walk over its segments.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::Poll;

use tracing::subscriber::{NoSubscriber, with_default};

use super::shield::Shield;
use crate::config::Config;
use crate::device::Access;
use crate::error::{Error, Result};
use crate::format::root::Root;
use crate::format::summary::{Codec, Entry};
use crate::host::Host;
use crate::lane::Lane;
use crate::muster::{Mounted, Muster};
use crate::placement::Census;
use crate::recovery::rehearsal::{Outline, rehearse};
use crate::roll_call::Roll;
use crate::store::{Status, Store};
use crate::summary_reader::SummaryReader;
use crate::task::step;
use crate::worker::Worker;

/// Of each drive. A segment has one read in flight, and the largest pool holds four.
const SEGMENTS_IN_FLIGHT: usize = 4;

/// One of the store's drives.
pub(super) struct Member {
    pub lane: Lane,
    /// As it is on the device.
    pub root: Root,
    /// By partition.
    pub logs: Vec<Outline>,
}

/// A segment that is not part of a torn tail.
#[derive(Clone, Copy)]
pub(super) struct Stretch {
    pub codec: Codec,
    /// Where its batches end, if anything says so.
    pub end: Option<u32>,
    /// It must have a summary.
    pub summarised: bool,
    /// Recovery keeps its records.
    pub kept: bool,
}

pub(super) struct Subject<'a> {
    pub members: Vec<Member>,
    worker: Worker,
    host: &'a dyn Host,
}

impl<'a> Subject<'a> {
    /// `progress` is told the share of recovery that is done.
    pub fn open(
        config: &Config,
        host: &'a dyn Host,
        mut progress: impl FnMut(f64),
    ) -> Result<Self> {
        let config = Config { accept_damage: true, ..config.for_tool() };
        let drives = mount(&config, &Shield(host))?;
        let roots: Vec<_> = drives.iter().map(|drive| drive.file.root.clone()).collect();
        let (store, mut cores) = Store::start(&config, roll(drives, &roots, host)?, host)?;
        let mut worker = cores.remove(0).start_bare();
        let lanes = worker.lanes.clone();
        let recover = async {
            let mut members = Vec::new();
            for (lane, root) in lanes.iter().zip(roots) {
                let logs = rehearse(&lanes, lane).await?;
                members.push(Member { lane: lane.clone(), root, logs });
            }
            Some(members)
        };
        let report = || {
            if let Status::Recovering { percent } = store.status() {
                progress(f64::from(percent) / 100.0);
            }
        };
        // Recovery logs what it does to the store, and here it does nothing.
        let members = with_default(NoSubscriber::new(), || worker.block_on(host, recover, report));
        worker.verdict()?;
        Ok(Self { members: members.flatten().expect("a failure has a cause"), worker, host })
    }

    pub fn roots(&self) -> Vec<&Root> {
        self.members.iter().map(|member| &member.root).collect()
    }

    /// Runs `each` on all drives at once. It counts the segments that it is done with.
    pub fn walk(
        &mut self,
        mut progress: impl FnMut(f64),
        each: impl AsyncFn(&Member, &Cell<u64>),
    ) -> Result<()> {
        let all: usize = self.members.iter().map(|member| member.stretches().count()).sum();
        let done = Cell::new(0);
        let work = together(usize::MAX, self.members.iter().map(|member| each(member, &done)));
        let report = || progress(done.get() as f64 / all.max(1) as f64);
        self.worker.block_on(self.host, work, report);
        self.worker.verdict()
    }
}

/// The named devices, all of which must be drives of one store.
fn mount(config: &Config, host: &dyn Host) -> Result<Vec<Mounted>> {
    let mut muster = Muster::new(config, host, Access::Read)?;
    muster.unusable.pop().map_or(Ok(()), Err)?;
    if let Some(vacant) = muster.vacant.first() {
        let which = if muster.mounted.is_empty() { "a windrow" } else { "this" };
        return Err(Error::Invalid(format!(
            "{} is not a drive of {which} store; name only the store's drives",
            vacant.spec
        )));
    }
    muster.check_sizes()?;
    Ok(muster.mounted)
}

/// The drives as a start would take them, except that none is emptied for want of the others.
fn roll(drives: Vec<Mounted>, roots: &[Root], host: &dyn Host) -> Result<Roll> {
    let roots: Vec<_> = roots.iter().collect();
    let census = Census::new(&roots);
    if let Some(drive) = drives.iter().find(|drive| !census.is_member(&drive.file.root)) {
        return Err(Error::Invalid(format!(
            "{} is not among the store's present drives; leave it out",
            drive.spec
        )));
    }
    let mut roll = Roll::agree(drives, &census, host, false)?;
    let before = &census.newest.membership;
    let is_current = |share| {
        roots.iter().any(|root| root.salt == before.holder(share) && !census.is_stale(root))
    };
    for share in (0..before.shares.len()).filter(|&share| is_current(share) && !census.is_forked())
    {
        for drive in &mut roll.drives {
            drive.file.root.membership.shares[share].since = before.shares[share].since;
        }
    }
    Ok(roll)
}

impl Member {
    pub fn name(&self) -> String {
        self.lane.drive().name().to_owned()
    }

    /// Runs `each` on every segment, several at once, and counts them in `done`.
    pub async fn each_stretch(&self, done: &Cell<u64>, each: impl AsyncFn(Stretch)) {
        let counted = async |stretch| {
            each(stretch).await;
            done.set(done.get() + 1);
        };
        together(SEGMENTS_IN_FLIGHT, self.stretches().map(&counted)).await;
    }

    /// Whether the index points at the record.
    pub fn is_indexed(&self, codec: &Codec, entry: &Entry) -> bool {
        let index = &self.lane.drive().partitions[usize::from(codec.identity.partition)].index;
        index.find(entry.index_hash(), codec.address_of(entry)).is_some()
    }

    /// The segment's summary, if it must have one and all of it is sound.
    pub async fn summary(&self, stretch: &Stretch) -> Option<Vec<Entry>> {
        let end = stretch.end.filter(|_| stretch.summarised)?;
        let mut reader = SummaryReader::open(self.lane.io(), stretch.codec, end).await.ok()?;
        let mut all = Vec::new();
        while let Some(entries) = reader.next().await.ok()? {
            all.extend_from_slice(entries);
        }
        Some(all)
    }

    fn stretches(&self) -> impl Iterator<Item = Stretch> {
        self.logs.iter().flat_map(|log| (0..log.links.len()).map_while(|at| self.stretch(log, at)))
    }

    fn stretch(&self, log: &Outline, at: usize) -> Option<Stretch> {
        let (link, drive) = (log.links[at], self.lane.drive());
        let (codec, sequence) = (link.codec, link.codec.identity.sequence);
        let kept = sequence >= log.kept.tail;
        let end = if kept {
            let partition = &drive.partitions[usize::from(codec.identity.partition)];
            Some(partition.lock().log.member(sequence)?.end)
        } else {
            let next = log.links.get(at + 1).map(|next| next.codec.identity);
            let stated = next.filter(|next| next.sequence == sequence.next());
            let flushed = [log.found.resumed, log.end(), log.found.flushed]
                .into_iter()
                .find(|position| position.sequence == sequence && position.offset > 0);
            // Past the flushed position a flaw is no damage.
            let sealed = stated.map(|next| next.previous_end).or(link.sealed_end);
            let flushed = flushed.map(|position| position.offset);
            if sequence < log.found.flushed.sequence {
                sealed.or(flushed)
            } else {
                flushed.or(sealed)
            }
        };
        Some(Stretch { codec, end, summarised: log.is_summarised(sequence), kept })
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
