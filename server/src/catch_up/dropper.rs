//! Drops the copies that a peer's entries name. It runs on core 0.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};

use tokio::sync::oneshot;
use windrow_engine::nonblocking::{
    Barrier, Change, Doorbell, Expiry, KeySpace, Lookup, Refusal, Want, Worker,
};

use super::entry::{Entry, Kind};
use super::peer::Moment;
use super::{CatchUp, lock};
use crate::access::tenants::Registry;
use crate::storage::reserved::TOKEN;

/// How many lookups are in flight, and how many are finished before clients have a turn.
const LOOKUPS_MAX: usize = 256;
const ENTRIES_PER_TURN: usize = 128;

/// A long backlog is read twice, so that the other items need not stay hidden until its drops are made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    /// The only pass.
    Drop,
    /// The first of two, which only makes the keys suspects, and repeats any `flush_all`.
    Hide,
    Deferred,
}

/// How to treat some entries.
pub(super) struct Order {
    pub pass: Pass,
    /// The job is done only once all drops so far are durable.
    pub is_last: bool,
    pub older_than: Moment,
    /// It is this node that was away, and not the peer.
    pub has_returned: bool,
    /// The peer's clock when it sent them.
    pub unix_seconds: u32,
    /// Why the cache must be emptied instead.
    pub reason_to_empty: Option<String>,
}

pub(super) struct Job {
    pub order: Order,
    /// They must be whole.
    pub entries: Vec<u8>,
    /// It is told false if a drive has refused a drop.
    pub done: oneshot::Sender<bool>,
}

/// The jobs that wait for the dropper. Each link has one at most.
pub(super) struct Jobs {
    queue: Mutex<VecDeque<Job>>,
    has_any: AtomicBool,
    doorbell: Arc<Doorbell>,
}

impl Jobs {
    pub fn new(doorbell: Arc<Doorbell>) -> Self {
        Self { queue: Mutex::default(), has_any: AtomicBool::new(false), doorbell }
    }

    pub fn push(&self, job: Job) {
        let mut queue = lock(&self.queue);
        // Clients may be waiting for the others.
        let is_later =
            |other: &Job| other.order.pass == Pass::Deferred && job.order.pass != Pass::Deferred;
        let place = queue.iter().position(is_later).unwrap_or(queue.len());
        queue.insert(place, job);
        self.has_any.store(true, SeqCst);
        self.doorbell.ring();
    }

    fn pop(&self) -> Option<Job> {
        let mut queue = self.has_any.load(SeqCst).then(|| lock(&self.queue))?;
        self.has_any.store(queue.len() > 1, SeqCst);
        queue.pop_front()
    }
}

#[derive(Default)]
pub struct Dropper {
    job: Option<Job>,
    /// How much of the job's entries has been started.
    started_bytes: usize,
    /// The offsets of the entries that are under way, in order, and their keys' spaces.
    lookups: VecDeque<(usize, KeySpace, Option<Lookup>)>,
    barrier: Barrier,
    has_failed: bool,
}

impl Dropper {
    /// Does some of what can be done without waiting. Returns whether there may be more at once.
    pub fn poll(
        &mut self,
        catch_up: &CatchUp,
        worker: &Worker,
        tenants: Option<&Registry>,
    ) -> bool {
        let Some(mut job) = self.job.take().or_else(|| catch_up.jobs.pop()) else { return false };
        if let Some(reason) = job.order.reason_to_empty.take() {
            self.has_failed |= !empty(catch_up, worker, &reason, &mut self.barrier);
        }
        self.start(&job, catch_up, worker, tenants);
        let mut finished = 0;
        while finished < ENTRIES_PER_TURN && self.finish_first(&job, catch_up, worker) {
            finished += 1;
        }
        let is_started = self.started_bytes == job.entries.len();
        if !is_started || !self.lookups.is_empty() {
            self.job = Some(job);
            return finished > 0 || self.lookups.is_empty();
        }
        if job.order.is_last {
            let std::task::Poll::Ready(outcome) = worker.reached(&mut self.barrier) else {
                self.job = Some(job);
                return false;
            };
            self.has_failed |= outcome.is_err();
        }
        // The link may have gone.
        let _ = job.done.send(!std::mem::take(&mut self.has_failed));
        self.started_bytes = 0;
        true
    }

    fn start(
        &mut self,
        job: &Job,
        catch_up: &CatchUp,
        worker: &Worker,
        tenants: Option<&Registry>,
    ) {
        let (first, mut rest) = (self.lookups.len(), &job.entries[self.started_bytes..]);
        let mut last_space = None;
        for _ in first..LOOKUPS_MAX {
            let Some(entry) = Entry::take(&mut rest) else { break };
            let offset = std::mem::replace(&mut self.started_bytes, job.entries.len() - rest.len());
            if last_space.is_none_or(|(name, _)| name != entry.tenant) {
                let default = entry.tenant.is_empty().then_some(KeySpace::DEFAULT);
                let space = tenants.map_or(default, |tenants| tenants.space_of(entry.tenant));
                last_space = Some((entry.tenant, space));
            }
            catch_up.counts.changes.fetch_add((job.order.pass != Pass::Deferred).into(), Relaxed);
            let Some((_, Some(space))) = last_space else { continue };
            match (entry.kind, job.order.pass) {
                (Kind::Flush { .. }, Pass::Deferred) => {}
                (Kind::Flush { .. }, _) => self.lookups.push_back((offset, space, None)),
                (_, Pass::Hide) => catch_up.store.suspect(space, entry.key),
                _ => {
                    let lookup = worker.lookup(space, entry.key, Want::Header, TOKEN);
                    self.lookups.push_back((offset, space, Some(lookup)));
                }
            }
        }
        let lookups = self.lookups.range_mut(first..).flat_map(|(.., lookup)| lookup);
        lookups.for_each(|lookup| worker.start(lookup, true));
    }

    /// Applies the first entry that is under way. Returns false if there is none, or it must wait.
    fn finish_first(&mut self, job: &Job, catch_up: &CatchUp, worker: &Worker) -> bool {
        let Some((offset, space, lookup)) = self.lookups.front_mut() else { return false };
        let entry = Entry::take(&mut &job.entries[*offset..]).expect("it has been read before");
        let (order, barrier) = (&job.order, &mut self.barrier);
        let outcome = loop {
            let Some(lookup) = lookup else {
                break flush(catch_up, worker, (order, entry), *space, barrier);
            };
            if !worker.resolve(lookup, entry.key) || !catch_up.record.has_room(0) {
                return false;
            }
            match drop_copy(catch_up, worker, (order, entry), lookup, barrier) {
                Err(Refusal::Conflict) => {}
                outcome => break outcome,
            }
        };
        match outcome {
            Err(Refusal::Busy) => return false,
            outcome => self.has_failed |= outcome.is_err(),
        }
        self.lookups.pop_front();
        true
    }
}

fn drop_copy(
    catch_up: &CatchUp,
    worker: &Worker,
    (order, entry): (&Order, Entry<'_>),
    lookup: &Lookup,
    barrier: &mut Barrier,
) -> Result<(), Refusal> {
    let expiry = worker.expiry_if_older(lookup, &order.older_than.mark);
    let is_stale = match entry.kind {
        Kind::Return => lookup.item().is_some() || lookup.is_withheld(),
        // The two clocks round differently, so a replica of the touch may seem a second longer.
        Kind::Touch { due } => expiry.is_some_and(|expiry| {
            let wanted = due.saturating_sub(order.unix_seconds);
            worker.seconds_left(expiry).is_none_or(|left| left.saturating_sub(1) > wanted)
        }),
        _ => expiry.is_some(),
    };
    // A record that cannot be read now may be the key's. The delete condemns it, or fails.
    if is_stale || lookup.is_inconclusive() {
        worker.commit(lookup, entry.key, Change::Delete, barrier)?;
        catch_up.counts.drops.fetch_add(1, Relaxed);
    }
    // This node had the key and the peer did not, so the peer's copy is not a replica.
    if is_stale && order.has_returned && entry.was_absent && entry.kind == Kind::Change {
        catch_up.record.add(0, &Entry { kind: Kind::Return, was_absent: false, ..entry });
    }
    Ok(())
}

/// Repeats a `flush_all` that this node has missed.
fn flush(
    catch_up: &CatchUp,
    worker: &Worker,
    (order, entry): (&Order, Entry<'_>),
    space: KeySpace,
    barrier: &mut Barrier,
) -> Result<(), Refusal> {
    let Kind::Flush { due } = entry.kind else { return Ok(()) };
    let own_us = lock(&catch_up.flushed_at_us).get(entry.tenant).copied();
    let seconds = due.saturating_sub(order.unix_seconds);
    if !order.has_returned || (seconds == 0 && own_us >= Some(order.older_than.at_us)) {
        return Ok(());
    }
    tracing::info!("repeating a flush_all that a peer has taken, which is due in {seconds} s");
    catch_up.counts.clearings.fetch_add(1, Relaxed);
    if seconds == 0 {
        note_emptying(catch_up);
    }
    worker.clear(space, worker.expiry_in(seconds.into()), barrier)
}

/// Empties every key space, and keeps the delayed clearings. Returns whether every drive took that.
pub(super) fn empty(
    catch_up: &CatchUp,
    worker: &Worker,
    reason: &str,
    barrier: &mut Barrier,
) -> bool {
    tracing::warn!("this cache starts empty, because {reason}");
    catch_up.counts.clearings.fetch_add(1, Relaxed);
    note_emptying(catch_up);
    let spaces = catch_up.store.tenants().map_or(vec![KeySpace::DEFAULT], |tenants| {
        tenants.list().iter().map(|tenant| tenant.space).collect()
    });
    let mut is_empty = true;
    for space in spaces {
        let pending =
            Some(catch_up.store.pending_clearing(space)).filter(|&at| at != Expiry::NEVER);
        for at in [worker.expiry_in(0)].into_iter().chain(pending) {
            is_empty &= worker.clear(space, at, barrier).is_ok();
        }
    }
    is_empty
}

/// Only without tenants does a clearing take the record along.
fn note_emptying(catch_up: &CatchUp) {
    if catch_up.store.tenants().is_none() {
        catch_up.record.note_emptying();
    }
}
