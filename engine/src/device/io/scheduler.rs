//! Decides which request goes to the device next, and hands results to those who wait.
//!
//! | line | goes |
//! |---|---|
//! | writes, flushes, discards | up to a few MiB at a time, and less the more clients read |
//! | clients' reads | up to the tuned depth |
//! | bulk reads | within that depth, and take one place in four while both wait |
//! | the store's own reads | a few at a time while clients read |
//!
//! A read that fails goes back in its line after a pause (`retry.rs`).

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::io;
use std::sync::Arc;

use slab::Slab;

use super::Class;
use super::deadline::Deadline;
use super::depth::{DEPTH_MAX, Depth};
use super::retry::{Failures, RetryPolicy, Tolerance, Verdict};
use crate::base::doorbell::Doorbell;
use crate::base::error::Result;
use crate::base::hash::mix;
use crate::base::stats::Counters;
use crate::device::{Buffer, Completion, Device, Operation, Pool, Queue, QueueSetup, Request};
use crate::format::Generation;

/// Clients cannot fill the queue.
const QUEUE_DEPTH: usize = DEPTH_MAX + 32;
const WRITE_BYTES_MAX: usize = 4 << 20;
/// The limit falls to this as clients' reads fill their depth.
const WRITE_BYTES_BESIDE_CLIENTS_MAX: usize = 512 << 10;
const BACKGROUND_BESIDE_CLIENTS_MAX: usize = 2;
const BULK_EVERY: usize = 4;
/// Two reads that share a place here are not joined, which costs only the second read.
const LEADERS: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Priority {
    Write,
    Client,
    Bulk,
    Background,
}

pub(super) enum Stage {
    /// A read that has no buffer yet.
    Wanted,
    Ready(Operation),
    InFlight,
    /// A read that has failed, and waits to be tried again.
    Pausing,
    /// It waits for another read of the same record.
    Following,
    Finished(io::Result<Option<Buffer>>),
    /// A read that was left without a buffer before anyone looked. It is read again on demand.
    BufferTakenBack,
}

/// The sizes of one core's pools of read buffers, for one drive.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PoolSizes {
    /// For clients' reads.
    pub reads_bytes: usize,
    /// For reclaim and recovery, so that they never wait for a client to give a buffer back.
    pub background_bytes: usize,
}

impl PoolSizes {
    pub fn total_bytes(self) -> usize {
        self.reads_bytes + self.background_bytes
    }
}

/// What a read asks for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Extent {
    pub offset: u64,
    pub bytes: u32,
    /// If it is of a record that has been written in this use of its segment. Such bytes never
    /// change, so one read serves all who want them.
    pub record: Option<(u16, Generation)>,
}

pub(super) struct Pending {
    pub stage: Stage,
    class: Class,
    extent: Extent,
    sent_at_us: u64,
    failures: Failures,
    /// The next of the reads that share one leader.
    follower: Option<usize>,
    /// Its ticket is gone, but a line, a leader or the device still names it.
    abandoned: bool,
}

/// What an [`Io`](super::Io) is made from. Unlike it, this can move between threads.
pub(crate) struct Scheduler {
    // Declared first, so that what is in flight ends before anything else goes.
    pub(super) queue: Box<dyn Queue>,
    /// By [`Class::pool`].
    pub(super) pools: [Arc<Pool>; 2],
    pub(super) sector_bytes: u64,
    pub(super) requests: Slab<Pending>,
    /// Whether a request may be able to start that could not at the last poll.
    pub(super) changed: bool,
    pub(super) has_urgent_write: bool,
    /// Each pending here has a ticket or had one, so what bounds the tickets bounds these.
    waiting: [VecDeque<usize>; 4],
    /// By [`Class::pool`].
    reads_in_flight: [usize; 2],
    write_bytes_in_flight: usize,
    write_unit_bytes: u64,
    depth: Depth,
    reads_sent: usize,
    /// The requests of recent reads, by a hash of their offsets.
    leaders: Box<[u32; LEADERS]>,
    completions: Vec<Completion>,
    in_flight: usize,
    retry_policy: RetryPolicy,
    /// When each read that is pausing is due.
    retries: BinaryHeap<Reverse<(u64, usize)>>,
    /// None if the back end has its own.
    deadline: Option<Deadline>,
    writes_until_us: u64,
    /// Once this is set, the device gets no more requests, and its completions mean nothing.
    failure: Option<io::Error>,
}

impl Scheduler {
    pub fn new(
        device: &dyn Device,
        sizes: PoolSizes,
        write_pool: Option<&Arc<Pool>>,
        doorbell: &Arc<Doorbell>,
        tolerance: Tolerance,
    ) -> Result<Self> {
        let background = Pool::new(device.allocate(sizes.background_bytes)?);
        let reads = Pool::new(device.allocate(sizes.reads_bytes)?);
        let pools: Vec<_> = [&reads, &background].into_iter().chain(write_pool).cloned().collect();
        let setup =
            QueueSetup { depth: QUEUE_DEPTH, pools: &pools, doorbell: Arc::clone(doorbell) };
        Ok(Self {
            queue: device.queue(setup)?,
            pools: [background, reads],
            sector_bytes: device.info().sector_bytes.into(),
            requests: Slab::new(),
            changed: false,
            has_urgent_write: false,
            waiting: Default::default(),
            reads_in_flight: [0; 2],
            write_bytes_in_flight: 0,
            write_unit_bytes: device.write_unit_bytes() as u64,
            depth: Depth::default(),
            reads_sent: 0,
            leaders: Box::new([0; LEADERS]),
            completions: Vec::with_capacity(QUEUE_DEPTH),
            in_flight: 0,
            retry_policy: RetryPolicy::new(tolerance),
            retries: BinaryHeap::new(),
            deadline: (!device.info().times_out).then(Deadline::default),
            writes_until_us: u64::MAX,
            failure: None,
        })
    }

    pub(super) fn add_write(&mut self, operation: Operation, urgent: bool) -> usize {
        let bytes = if let Operation::Write { buffer, .. } = &operation { buffer.len() } else { 0 };
        let extent = Extent { bytes: bytes as u32, ..Extent::default() };
        let id = self.insert(Stage::Ready(operation), Class::Background, extent);
        self.has_urgent_write |= urgent;
        match urgent {
            true => self.waiting[Priority::Write as usize].push_front(id),
            false => self.waiting[Priority::Write as usize].push_back(id),
        }
        self.changed = true;
        id
    }

    pub(super) fn add_read(&mut self, extent: Extent, class: Class) -> usize {
        let id = self.insert(Stage::Following, class, extent);
        if extent.record.is_some() && class.is_for_client() {
            let known = &mut self.leaders[mix(extent.offset) as usize % LEADERS];
            let leads = |leader: &&mut Pending| match leader.stage {
                _ if leader.extent != extent => false,
                Stage::InFlight => true,
                // Nobody waits in a slower line than their own.
                Stage::Wanted => {
                    priority_of(leader.class) == Priority::Client
                        || priority_of(class) == Priority::Bulk
                }
                _ => false,
            };
            if let Some(leader) = self.requests.get_mut(*known as usize).filter(leads) {
                self.requests[id].follower = leader.follower.replace(id);
                return id;
            }
            *known = id as u32;
        }
        self.want(id);
        id
    }

    /// Puts a read in its line.
    pub(super) fn want(&mut self, id: usize) {
        self.requests[id].stage = Stage::Wanted;
        match self.requests[id].class {
            // A commit may be waiting for it.
            Class::Probe => self.waiting[Priority::Background as usize].push_front(id),
            class => self.waiting[priority_of(class) as usize].push_back(id),
        }
        self.changed = true;
    }

    pub(super) fn abandon(&mut self, id: usize) {
        self.changed = true;
        match self.requests[id].stage {
            Stage::Finished(_) | Stage::BufferTakenBack => drop(self.requests.remove(id)),
            _ => self.requests[id].abandoned = true,
        }
    }

    pub(super) fn poll(&mut self, now_us: u64, counters: &Counters, tokens: &mut Vec<u64>) -> bool {
        self.has_urgent_write = false;
        self.resume_retries(now_us);
        if self.failure.is_none() && std::mem::take(&mut self.changed) {
            self.dispatch(now_us);
        }
        let mut completions = std::mem::take(&mut self.completions);
        self.queue.poll(&mut completions);
        let mut any = !completions.is_empty();
        self.in_flight -= completions.len();
        for completion in completions.drain(..) {
            if self.failure.is_none() {
                self.finish(completion, now_us, counters, tokens);
            }
        }
        self.completions = completions;
        let sent =
            self.requests.iter().filter(|(_, pending)| matches!(pending.stage, Stage::InFlight));
        if let Some(deadline) = &mut self.deadline
            && let Err(cause) = deadline.check(now_us, sent.map(|(_, pending)| pending.sent_at_us))
        {
            self.give_up(cause);
        }
        if self.failure.is_some() && std::mem::take(&mut self.changed) {
            any |= self.fail_all(tokens);
        }
        any
    }

    pub(super) fn resume_retries(&mut self, now_us: u64) {
        while let Some(&Reverse((_, id))) = self.retries.peek().filter(|first| first.0.0 <= now_us)
        {
            self.retries.pop();
            self.want(id);
        }
    }

    pub(super) fn next_retry_us(&self) -> u64 {
        self.retries.peek().map_or(u64::MAX, |&Reverse((due_us, _))| due_us)
    }

    pub(super) fn allow_writes(&mut self, until_us: u64) {
        (self.writes_until_us, self.changed) = (until_us, true);
    }

    /// The next poll ends every request.
    pub(super) fn give_up(&mut self, cause: io::Error) {
        if self.failure.is_none() {
            (self.failure, self.changed) = (Some(cause), true);
            self.queue.abandon();
        }
    }

    pub(super) fn failure(&self) -> Option<io::Error> {
        self.failure.as_ref().map(|cause| io::Error::new(cause.kind(), cause.to_string()))
    }

    pub(super) fn awaits_device(&self) -> bool {
        self.in_flight > 0 && self.failure.is_none()
    }

    fn insert(&mut self, stage: Stage, class: Class, extent: Extent) -> usize {
        self.requests.insert(Pending {
            stage,
            class,
            extent,
            sent_at_us: 0,
            failures: Failures::default(),
            follower: None,
            abandoned: false,
        })
    }

    fn dispatch(&mut self, now_us: u64) {
        let waits = |this: &Self, line: Priority| !this.waiting[line as usize].is_empty();
        let (background, clients) = (Class::Background.pool(), Class::Client { token: 0 }.pool());
        let reads = self.reads_in_flight[clients] + self.waiting[Priority::Client as usize].len();
        let (alone, depth) = (reads == 0, self.depth.limit());
        let write_bytes_max = WRITE_BYTES_MAX
            - (WRITE_BYTES_MAX - WRITE_BYTES_BESIDE_CLIENTS_MAX) * reads.min(depth) / depth;
        while self.write_bytes_in_flight < write_bytes_max
            && now_us < self.writes_until_us
            && self.send_first(Priority::Write, now_us)
        {}
        while (alone || self.reads_in_flight[background] < BACKGROUND_BESIDE_CLIENTS_MAX)
            && self.send_first(Priority::Background, now_us)
        {}
        loop {
            let line = match (waits(self, Priority::Client), waits(self, Priority::Bulk)) {
                (false, false) => return,
                (true, true) if self.reads_sent.is_multiple_of(BULK_EVERY) => Priority::Bulk,
                (true, _) => Priority::Client,
                (false, true) => Priority::Bulk,
            };
            if !self.depth.admits(self.reads_in_flight[clients]) || !self.send_first(line, now_us) {
                return;
            }
            self.reads_sent += 1;
        }
    }

    /// Returns whether the line has moved on.
    fn send_first(&mut self, line: Priority, now_us: u64) -> bool {
        let Some(&id) = self.waiting[line as usize].front() else { return false };
        let pending = &mut self.requests[id];
        if pending.abandoned && pending.follower.is_none() {
            self.requests.remove(id);
            return self.waiting[line as usize].pop_front().is_some();
        }
        let (pool, Extent { offset, bytes, .. }) = (pending.class.pool(), pending.extent);
        let operation = match std::mem::replace(&mut pending.stage, Stage::InFlight) {
            Stage::Ready(operation) => operation,
            _ => match self.pools[pool].take(bytes as usize) {
                Some(buffer) => Operation::Read { offset, buffer },
                None => {
                    pending.stage = Stage::Wanted;
                    return self.reads_in_flight[pool] == 0
                        && self.shed(pool)
                        && self.send_first(line, now_us);
                }
            },
        };
        pending.sent_at_us = now_us;
        if let Err(request) = self.queue.submit(Request { tag: id as u64, operation }) {
            // A read gives its buffer back, as the line that goes next may need it.
            pending.stage = if line == Priority::Write {
                Stage::Ready(request.operation)
            } else {
                Stage::Wanted
            };
            return false;
        }
        self.in_flight += 1;
        match line {
            Priority::Write => self.write_bytes_in_flight += bytes as usize,
            _ => self.reads_in_flight[pool] += 1,
        }
        self.waiting[line as usize].pop_front().is_some()
    }

    /// Takes back the buffers of finished reads that nobody has collected, such as those of a
    /// client that does not read its replies. Returns whether there were any.
    fn shed(&mut self, pool: usize) -> bool {
        let mut any = false;
        for (_, pending) in
            self.requests.iter_mut().filter(|(_, pending)| pending.class.pool() == pool)
        {
            if matches!(pending.stage, Stage::Finished(Ok(Some(_)))) {
                pending.stage = Stage::BufferTakenBack;
                any = true;
            }
        }
        any
    }

    fn finish(
        &mut self,
        done: Completion,
        now_us: u64,
        counters: &Counters,
        tokens: &mut Vec<u64>,
    ) {
        let id = done.request.tag as usize;
        let pending = &mut self.requests[id];
        let mut read = None;
        match done.request.operation {
            Operation::Read { buffer, .. } => {
                if pending.class != Class::Probe {
                    counters.reads.add(1);
                    counters.read_bytes.add(buffer.len() as u64);
                }
                self.reads_in_flight[pending.class.pool()] -= 1;
                if pending.class.is_for_client() && done.result.is_ok() {
                    let latency_us = now_us.saturating_sub(pending.sent_at_us);
                    self.depth.note_read(latency_us);
                    counters.read_latency.record(latency_us);
                }
                read = Some(buffer);
            }
            Operation::Write { offset, buffer } => {
                counters.writes.add(1);
                self.write_bytes_in_flight -= buffer.len();
                // The drive writes every unit that is touched whole.
                let reach = offset % self.write_unit_bytes + buffer.len() as u64;
                counters.written_bytes.add(reach.next_multiple_of(self.write_unit_bytes));
            }
            Operation::Flush => {
                counters.flushes.add(1);
                counters.flush_latency.record(now_us.saturating_sub(pending.sent_at_us));
            }
            Operation::Discard { bytes, .. } => counters.discarded_bytes.add(bytes),
        }
        self.changed = true;
        if let (Some(_), Err(cause)) = (&read, &done.result) {
            counters.read_errors.add((cause.kind() != io::ErrorKind::NotConnected).into());
            if self.retries_or_fails_drive(id, cause, now_us) {
                return;
            }
        }
        let (result, mut next) = (done.result.map(|()| read), self.requests[id].follower.take());
        while let Some(follower) = next {
            let pending = &mut self.requests[follower];
            next = pending.follower.take();
            let original = result.as_ref().ok().and_then(Option::as_ref);
            let copy = original.and_then(|original| {
                let mut copy = self.pools[pending.class.pool()].take(original.len())?;
                copy.copy_from_slice(original);
                counters.joined_reads.add(1);
                Some(copy)
            });
            self.deliver(
                follower,
                copy.map_or(Stage::BufferTakenBack, |copy| Stage::Finished(Ok(Some(copy)))),
                tokens,
            );
        }
        self.deliver(id, Stage::Finished(result), tokens);
    }

    /// Returns false if a read's error is to be reported.
    fn retries_or_fails_drive(&mut self, id: usize, cause: &io::Error, now_us: u64) -> bool {
        let pending = &mut self.requests[id];
        if pending.abandoned && pending.follower.is_none() {
            return false;
        }
        match self.retry_policy.judge(pending.class, cause, &mut pending.failures, now_us) {
            Verdict::Report => return false,
            Verdict::RetryAt(due_us) => {
                pending.stage = Stage::Pausing;
                self.retries.push(Reverse((due_us, id)));
            }
            Verdict::FailDrive => {
                let offset = pending.extent.offset;
                self.give_up(io::Error::other(format!(
                    "reads at byte {offset} keep failing ({cause}), and the keys there are given \
                     up only with --accept-damage"
                )));
            }
        }
        true
    }

    /// Ends every request that has not ended. The queue keeps the buffers of those in flight.
    fn fail_all(&mut self, tokens: &mut Vec<u64>) -> bool {
        self.waiting.iter_mut().for_each(VecDeque::clear);
        self.retries.clear();
        let open = self
            .requests
            .iter()
            .filter(|(_, pending)| !matches!(pending.stage, Stage::Finished(_)));
        let ids: Vec<_> = open.map(|(id, _)| id).collect();
        for &id in &ids {
            let failure = self.failure().expect("the device has been given up");
            self.deliver(id, Stage::Finished(Err(failure)), tokens);
        }
        !ids.is_empty()
    }

    fn deliver(&mut self, id: usize, stage: Stage, tokens: &mut Vec<u64>) {
        let pending = &mut self.requests[id];
        if pending.abandoned {
            self.requests.remove(id);
            return;
        }
        pending.stage = stage;
        if let Class::Client { token } | Class::Bulk { token } = pending.class
            && tokens.last() != Some(&token)
        {
            tokens.push(token);
        }
    }
}

fn priority_of(class: Class) -> Priority {
    match class {
        Class::Client { .. } => Priority::Client,
        Class::Bulk { .. } => Priority::Bulk,
        Class::Background | Class::Probe => Priority::Background,
    }
}
