//! One thread's share of a store: the turn of its loop, and the operations on keys.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::store::{Status, Store};
use crate::background::Tasks;
use crate::base::clock::{Expiry, Now};
use crate::base::doorbell::Doorbell;
use crate::base::error::Error;
use crate::base::error::Result;
use crate::base::hash::KeyHash;
use crate::base::ids::KeySpace;
use crate::base::limits::KEY_BYTES_MAX;
use crate::base::task::step;
use crate::device::host::{Host, System};
use crate::device::io::{Io, Scheduler};
use crate::log::contents::Want;
use crate::ops::barrier::Barrier;
use crate::ops::clear;
use crate::ops::commit::{self, Change};
use crate::ops::key_scan::{KeyScan, ScanStep, ScannedItem};
use crate::ops::large::{LargeReader, Lost, Replacing, SuspendedRead, SuspendedUpload, Upload};
use crate::ops::lookup::Lookup;
use crate::ops::refusal::Refusal;
use crate::state::context::{CoreContext, DriveContext};
use crate::state::drive::Drive;
use crate::state::store::StoreState;

/// A worker that belongs to no thread yet. Send it to one, and start it there.
pub struct UnstartedWorker {
    // Declared first, so that the queues are dropped before the devices.
    queues: Vec<Scheduler>,
    store: Store,
    /// Starting and stopping move this, so that blocking calls write to no shared reference count.
    state: Arc<StoreState>,
    number: usize,
}

impl UnstartedWorker {
    pub(crate) fn new(store: Store, number: usize, queues: Vec<Scheduler>) -> Self {
        Self { queues, state: Arc::clone(store.state()), store, number }
    }

    /// What wakes this worker from [`Worker::sleep`].
    pub fn doorbell(&self) -> Arc<Doorbell> {
        Arc::clone(self.store.state().cores().doorbell(self.number))
    }

    /// Binds the worker to the calling thread.
    pub fn start(self) -> Worker {
        let mut worker = self.start_without_tasks();
        worker.tasks = Tasks::new(worker.store.background(), &worker.drives);
        worker
    }

    /// Like [`Self::start`], but the worker does no background work, not even a writer's.
    pub(crate) fn start_without_tasks(self) -> Worker {
        let core = Rc::new(CoreContext::new(self.state, self.number));
        let context = |(drive, queue)| DriveContext::new(Rc::clone(&core), drive, Io::new(queue));
        let drives = self.queues.into_iter().enumerate().map(context).collect();
        Worker {
            tasks: Tasks::default(),
            drives,
            core,
            renewing: RefCell::default(),
            store: self.store,
        }
    }
}

/// What a turn of [`Worker::poll`] has brought.
#[derive(Debug, Default)]
pub struct Events {
    /// The tokens of the lookups, readers and scans whose reads have finished. The caller must
    /// empty this list.
    pub tokens: Vec<u64>,
    /// Whatever was [`Refusal::Busy`], or waited for a barrier, is worth trying again.
    pub retry: bool,
}

/// A running worker. No call blocks but [`Self::sleep`] and [`Self::close`].
pub struct Worker {
    tasks: Tasks,
    drives: Vec<DriveContext>,
    core: Rc<CoreContext>,
    /// The tokens of the lookups that wait for room to renew a tenant's item.
    renewing: RefCell<BTreeSet<u64>>,
    store: Store,
}

/// The loop.
impl Worker {
    /// Does the worker's I/O and background work. Returns whether there was any.
    pub fn poll(&mut self, now: Now, events: &mut Events) -> bool {
        self.core.begin_turn(now);
        let mut worked = self.core.take_work();
        for cx in &self.drives {
            worked |= cx.poll(&mut events.tokens);
        }
        self.tasks.poll();
        // A round of group commit takes several requests in a row, and none should wait a turn.
        for cx in self.drives.iter().filter(|cx| cx.io().has_urgent_write()) {
            worked |= cx.poll(&mut events.tokens);
        }
        events.retry = self.core.take_retry();
        if events.retry {
            events.tokens.extend(self.renewing.take());
        }
        worked || events.retry
    }

    /// Whether recovery is over. Keys may not be looked up or changed before.
    pub fn is_ready(&self) -> bool {
        self.core.is_ready()
    }

    /// Calls `wait` unless the worker has work. `wait` must return when the timeout is over or the
    /// [`Doorbell`] is readable, and may return sooner.
    pub fn sleep(&mut self, wait: impl FnOnce(Duration)) {
        if let Some(timeout) = self.may_sleep() {
            self.core.doorbell().sleep_unless_rung(|| wait(timeout));
        }
    }

    /// Like [`Self::sleep`], for a thread that has nothing else to wait for.
    pub fn idle(&mut self) {
        let doorbell = Arc::clone(self.core.doorbell());
        self.sleep(|timeout| doorbell.wait(timeout));
    }

    /// Stops this worker. The store is stopped cleanly, with everything durable, once all its
    /// workers have returned from this. Some do not return until all have called it.
    pub fn close(self) -> Result<()> {
        self.close_on(&System)
    }
}

/// Reading.
impl Worker {
    /// Begins to look for a key. [`Self::poll`] reports `token` each time that a read of this lookup
    /// finishes.
    ///
    /// # Panics
    /// If the key is longer than [`KEY_BYTES_MAX`].
    #[inline(always)]
    pub fn lookup(&self, space: KeySpace, key: &[u8], want: Want, token: u64) -> Lookup {
        assert!(key.len() <= KEY_BYTES_MAX, "a key is at most {KEY_BYTES_MAX} bytes");
        Lookup::of_key(&self.core, space, key, want, token)
    }

    /// Starts the read that a new lookup will need, so that it overlaps others. This is optional. A
    /// `bulk` read has a lower priority than other reads.
    #[inline]
    pub fn start(&self, lookup: &mut Lookup, bulk: bool) {
        if bulk {
            lookup.lower_priority();
        }
        self.core.bucket_prefetches().issue();
        lookup.start(self.drive_of(lookup.hash));
    }

    /// Brings a lookup of `key` up to date. True means that [`Lookup::item`] is the answer as of
    /// now. False means that it waits for the device.
    #[inline]
    pub fn resolve(&self, lookup: &mut Lookup, key: &[u8]) -> bool {
        self.core.cache_prefetches().issue();
        let cx = self.drive_of(lookup.hash);
        if !lookup.resolve(cx, key) {
            return false;
        }
        let is_done = self.state().tenants().is_none() || commit::renew(cx, lookup, key);
        if !is_done {
            self.renewing.borrow_mut().extend(lookup.token());
        }
        is_done
    }

    /// The next chunk of a large value, which is empty at the end. It stays the same until
    /// [`LargeReader::advance`].
    pub fn read_large<'a>(&self, reader: &'a mut LargeReader) -> Poll<Result<&'a [u8], Lost>> {
        reader.chunk(self.drive_of(reader.hash()))
    }

    /// Advances a key scan by one short step, and passes the items that it finds to `each`.
    pub fn scan(&self, scan: &mut KeyScan, each: impl FnMut(ScannedItem<'_>)) -> ScanStep {
        scan.step(&self.drives, each)
    }
}

/// Changing.
impl Worker {
    /// Makes a change, if the key still is as `lookup` last resolved it. Returns the item's CAS, or
    /// 0 for a delete. The change is visible at once, and may be acknowledged when `barrier` has been
    /// [reached](Self::reached).
    pub fn commit(
        &self,
        lookup: &Lookup,
        key: &[u8],
        change: Change<'_>,
        barrier: &mut Barrier,
    ) -> Result<u64, Refusal> {
        commit::commit(self.drive_of(lookup.hash), lookup, key, change, barrier)
    }

    /// Starts a large value for `key`, of at most [`Store::value_bytes_max`].
    pub fn begin_upload(
        &self,
        space: KeySpace,
        key: &[u8],
        value_bytes: u64,
    ) -> Result<Upload, Refusal> {
        let hash = self.state().hasher().hash(space.id, key);
        Upload::begin(self.drive_of(hash), (space, hash), value_bytes, None)
    }

    /// Like [`Self::begin_upload`], for a value that is to replace the item that `lookup` has
    /// resolved. A full store that does not evict takes it if it is no larger.
    pub fn begin_replacement(&self, lookup: &Lookup, value_bytes: u64) -> Result<Upload, Refusal> {
        self.begin_upload_over(lookup, value_bytes, false)
    }

    /// Like [`Self::begin_replacement`], for a value that starts with the item's. The upload takes
    /// only what comes after its [`Upload::kept_bytes`]. It must be dropped, and begun again, if the
    /// key's value changes before the commit.
    pub fn begin_append(&self, lookup: &Lookup, value_bytes: u64) -> Result<Upload, Refusal> {
        self.begin_upload_over(lookup, value_bytes, true)
    }

    fn begin_upload_over(
        &self,
        lookup: &Lookup,
        value_bytes: u64,
        appends: bool,
    ) -> Result<Upload, Refusal> {
        let replacing = lookup.item().and(lookup.found()).map(|found| Replacing { found, appends });
        Upload::begin(
            self.drive_of(lookup.hash),
            (lookup.space(), lookup.hash),
            value_bytes,
            replacing,
        )
    }

    /// Adds the next [`Upload::wants_bytes`] of the value.
    pub fn upload(&self, upload: &mut Upload, value: &[u8]) -> Result<(), Refusal> {
        upload.append(self.drive_of(upload.large().hash), value)
    }

    /// Empties a key space at `at`, or now if that has passed. It replaces a clearing that is still
    /// to come.
    pub fn clear(&self, space: KeySpace, at: Expiry, barrier: &mut Barrier) -> Result<(), Refusal> {
        self.core.stay_awake();
        self.core.wake_on_progress();
        clear::clear(self.state(), space, at, barrier)
    }

    /// Adds to `barrier` every change that any worker has made so far, whatever the durability.
    pub fn flush(&self, barrier: &mut Barrier) {
        barrier.add_all(self.state());
    }

    /// Whether the changes behind `barrier` may be acknowledged. The barrier is emptied once the
    /// answer is ready, even if that is an error. Otherwise ask again when [`Events::retry`] is
    /// set.
    pub fn reached(&self, barrier: &mut Barrier) -> Poll<Result<(), Refusal>> {
        let outcome = barrier.poll(self.state());
        if outcome.is_pending() {
            self.core.wake_on_progress();
        }
        outcome
    }
}

/// Going on with what was suspended for a handover. No worker may have been polled yet, or reclaim
/// could take the chunks.
impl Worker {
    /// None if the read cannot go on. `token` is as for [`LargeReader::new`].
    pub fn resume_read(&self, read: &SuspendedRead, token: u64) -> Option<LargeReader> {
        LargeReader::resume(&self.drives, read, token)
    }

    /// None if the upload cannot go on.
    pub fn resume_upload(&self, space: KeySpace, upload: &SuspendedUpload) -> Option<Upload> {
        Upload::resume(&self.drives, space, upload)
    }
}

/// Expiry, which runs on the store's own clock.
impl Worker {
    /// The expiry that is `seconds` from now, which is at once if that is not above zero.
    pub fn expiry_in(&self, seconds: i64) -> Expiry {
        Expiry::after(self.state().clock().seconds(), seconds)
    }

    /// The expiry at a Unix time.
    pub fn expiry_at(&self, unix_seconds: i64) -> Expiry {
        let wall_ms = self.state().clock().reading(self.core.now()).wall_ms;
        self.expiry_in(unix_seconds.saturating_sub((wall_ms / 1000) as i64))
    }

    /// How long is left until `expiry`, or none if that is never.
    #[inline]
    pub fn seconds_left(&self, expiry: Expiry) -> Option<u32> {
        (expiry != Expiry::NEVER).then(|| expiry.0.saturating_sub(self.state().clock().seconds()))
    }
}

/// For the blocking interface, the tools and the simulator.
impl Worker {
    pub(crate) fn store(&self) -> &Store {
        &self.store
    }

    pub(crate) fn state(&self) -> &StoreState {
        self.core.store()
    }

    #[cfg(test)]
    pub(crate) fn core(&self) -> &CoreContext {
        &self.core
    }

    pub(crate) fn drives(&self) -> &[DriveContext] {
        &self.drives
    }

    pub(crate) fn drive_of(&self, hash: KeyHash) -> &DriveContext {
        &self.drives[self.state().drive_of(hash)]
    }

    /// For how long the worker has nothing to do, unless its doorbell rings.
    pub(crate) fn may_sleep(&self) -> Option<Duration> {
        let until_us =
            self.core.sleep_until_us().filter(|_| self.drives.iter().all(|cx| cx.io().arm()))?;
        let until_us = self.drives.iter().map(|cx| cx.io().wake_at_us()).fold(until_us, u64::min);
        Some(Duration::from_micros(until_us.saturating_sub(self.core.now().monotonic_us)))
    }

    /// Undoes [`UnstartedWorker::start_without_tasks`]. No request may be left in its queues.
    pub(crate) fn into_unstarted(self) -> UnstartedWorker {
        let Self { tasks, drives, core, store, .. } = self;
        drop(tasks);
        let queue = |cx: DriveContext| cx.into_io().into_scheduler().expect("no request is left");
        let (queues, number) = (drives.into_iter().map(queue).collect(), core.number());
        let state = Rc::into_inner(core).expect("its drives are gone").into_store();
        UnstartedWorker { queues, store, state, number }
    }

    /// Runs the worker until `task` ends, and calls `each_turn` meanwhile. Returns none if recovery
    /// or a drive fails first.
    pub(crate) fn block_on<T>(
        &mut self,
        host: &dyn Host,
        task: impl Future<Output = T>,
        mut each_turn: impl FnMut(),
    ) -> Option<T> {
        let mut task = std::pin::pin!(task);
        loop {
            let worked = self.poll(host.now(), &mut Events::default());
            if matches!(self.store.status(), Status::Failed)
                || self.state().drives().iter().any(Drive::has_failed)
            {
                return None;
            }
            if let Poll::Ready(output) = step(task.as_mut()) {
                return Some(output);
            }
            each_turn();
            if !worked {
                self.idle();
            }
        }
    }

    pub(crate) fn close_on(mut self, host: &dyn Host) -> Result<()> {
        while !self.wind_down() {
            if !self.poll(host.now(), &mut Events::default()) && !self.wind_down() {
                self.idle();
            }
        }
        self.outcome()
    }

    /// Gives up background work. Returns whether the worker has nothing left to poll for.
    pub(crate) fn wind_down(&mut self) -> bool {
        let have_ended = self.tasks.wind_down();
        self.core.begin_stop();
        have_ended && !self.drives.iter().any(|cx| cx.io().awaits_device())
    }

    /// The error, if recovery has failed or a drive that this worker writes to has.
    pub(crate) fn outcome(&self) -> Result<()> {
        let failed = self.drives.iter().find(|cx| cx.is_writer() && cx.drive().has_failed());
        let failure = || failed.map(|cx| Error::Failed(cx.drive().name().to_owned()));
        self.store.background().recovery().take_error().or_else(failure).map_or(Ok(()), Err)
    }
}
