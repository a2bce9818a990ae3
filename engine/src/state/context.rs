//! One core's view of the store, and of each drive. Operations and background tasks get the latter
//! as `cx`.

use std::cell::{Cell, RefCell, RefMut};
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use super::drive::Drive;
use super::store::StoreState;

use crate::base::clock::Now;
use crate::base::doorbell::Doorbell;
use crate::base::prefetch::Prefetches;
use crate::base::stats::Counters;
use crate::base::task::{next_turn, until};
use crate::device::io::Io;
use crate::format::compression::Compressor;
use crate::log::Record;
use crate::log::keyring::CoreKeys;

/// Devices are checked at least this often, and a delayed clearing is due on the second.
const SLEEP_US_MAX: u64 = 500_000;
/// This many new keys without a read are a bulk load.
const LOAD_STORES_MIN: u32 = 4096;

/// What a core keeps to itself: the time of the current turn of its loop, and whether it may sleep
/// afterwards.
pub(crate) struct CoreContext {
    number: usize,
    now: Cell<Now>,
    /// When a task's timer is next due.
    wake_at_us: Cell<u64>,
    /// There is work for another turn, so the core must not sleep.
    has_work: Cell<bool>,
    /// The core has asked to be woken by other cores' progress.
    is_waiting: Cell<bool>,
    /// It has only just asked, and may have missed that progress.
    must_recheck: Cell<bool>,
    /// Recovery was over when this turn began, so the clock is current.
    is_ready: Cell<bool>,
    is_stopping: Cell<bool>,
    /// How many new keys the core has stored since a client last read one.
    unread_stores: Cell<u32>,
    compressor: RefCell<Compressor>,
    keys: Option<CoreKeys>,
    encrypted: RefCell<Vec<u8>>,
    bucket_prefetches: Prefetches,
    cache_prefetches: Prefetches,
    store: Arc<StoreState>,
}

impl CoreContext {
    pub fn new(store: Arc<StoreState>, number: usize) -> Self {
        Self {
            number,
            now: Cell::default(),
            wake_at_us: Cell::new(0),
            has_work: Cell::new(true),
            is_waiting: Cell::new(false),
            must_recheck: Cell::new(false),
            is_ready: Cell::new(false),
            is_stopping: Cell::new(false),
            unread_stores: Cell::new(0),
            compressor: RefCell::default(),
            keys: store.keyring().cloned().map(CoreKeys::new),
            encrypted: RefCell::default(),
            bucket_prefetches: Prefetches::default(),
            cache_prefetches: Prefetches::default(),
            store,
        }
    }

    pub fn number(&self) -> usize {
        self.number
    }

    pub fn store(&self) -> &Arc<StoreState> {
        &self.store
    }

    pub fn into_store(self) -> Arc<StoreState> {
        self.store
    }

    pub fn doorbell(&self) -> &Arc<Doorbell> {
        self.store.cores().doorbell(self.number)
    }

    pub fn now(&self) -> Now {
        self.now.get()
    }

    /// Starts a turn of the loop.
    pub fn begin_turn(&self, now: Now) {
        self.now.set(now);
        self.wake_at_us.set(now.monotonic_us + SLEEP_US_MAX);
        self.is_ready.set(self.store.is_ready());
        if self.is_ready() {
            self.store.advance(now);
        }
    }

    /// Whether what the core has been waiting for is worth trying again. Call it after the turn's
    /// tasks have run, as they are what it waits for.
    pub fn take_retry(&self) -> bool {
        let was_woken = self.is_waiting.get() && !self.store.cores().is_waiting(self.number);
        if was_woken {
            self.is_waiting.set(false);
        }
        let is_worthwhile = self.must_recheck.take() || was_woken;
        if is_worthwhile {
            self.stay_awake();
        }
        is_worthwhile
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready.get()
    }

    /// Keeps the core from sleeping before its next turn.
    pub fn stay_awake(&self) {
        self.has_work.set(true);
    }

    /// Whether [`Self::stay_awake`] has been called since the last call of this.
    pub fn take_work(&self) -> bool {
        self.has_work.take()
    }

    /// Until when the core may sleep, if it may.
    pub fn sleep_until_us(&self) -> Option<u64> {
        (!self.has_work.get() && !self.must_recheck.get()).then(|| self.wake_at_us.get())
    }

    /// Asks to be woken when a write, a flush or reclaim has got further.
    pub fn wake_on_progress(&self) {
        self.is_waiting.set(true);
        if self.store.cores().start_waiting(self.number) {
            self.must_recheck.set(true);
        }
    }

    /// Notes that the core makes no more changes.
    pub fn begin_stop(&self) {
        if !self.is_stopping.replace(true) {
            self.store.cores().note_stopped();
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.get()
    }

    pub fn note_read(&self) {
        self.unread_stores.set(0);
    }

    /// Notes that a new key is stored. Returns whether that is part of a bulk load.
    pub fn note_new_key(&self) -> bool {
        self.unread_stores.replace(self.unread_stores.get().saturating_add(1)) >= LOAD_STORES_MIN
    }

    /// None unless new values are to be compressed.
    pub fn compressor(&self) -> Option<RefMut<'_, Compressor>> {
        self.store.config().compress.then(|| self.compressor.borrow_mut())
    }

    /// None unless the store is encrypted.
    pub fn keys(&self) -> Option<&CoreKeys> {
        self.keys.as_ref()
    }

    /// A buffer for [`Self::encrypt`], which must be given up within the turn.
    pub fn encryption_buffer(&self) -> RefMut<'_, Vec<u8>> {
        self.encrypted.borrow_mut()
    }

    /// The record as it is to be stored. None if its tenant has been deleted.
    #[inline]
    pub fn encrypt<'a>(&self, record: Record<'a>, buffer: &'a mut Vec<u8>) -> Option<Record<'a>> {
        match &self.keys {
            Some(keys) => keys.encrypt(record, buffer),
            None => Some(record),
        }
    }

    /// The cache lines that new lookups will search.
    pub fn bucket_prefetches(&self) -> &Prefetches {
        &self.bucket_prefetches
    }

    /// The hot cache's items that started lookups will copy, and the index's rows for new keys.
    pub fn cache_prefetches(&self) -> &Prefetches {
        &self.cache_prefetches
    }
}

/// One core's way to one drive: the drive's shared state, and the core's own I/O queue to it.
#[derive(Clone)]
pub(crate) struct DriveContext {
    // Declared first, so that the queue is dropped before the device.
    io: Io,
    drive: usize,
    core: Rc<CoreContext>,
}

impl DriveContext {
    pub fn new(core: Rc<CoreContext>, drive: usize, io: Io) -> Self {
        Self { io, drive, core }
    }

    pub fn core(&self) -> &CoreContext {
        &self.core
    }

    pub fn store(&self) -> &StoreState {
        &self.core.store
    }

    /// The drive's number in the store.
    pub fn number(&self) -> usize {
        self.drive
    }

    pub fn drive(&self) -> &Drive {
        &self.store().drives()[self.drive]
    }

    /// Whether this core runs the drive's writer.
    pub fn is_writer(&self) -> bool {
        self.store().cores().writer_of(self.drive) == self.core.number
    }

    pub fn io(&self) -> &Io {
        &self.io
    }

    pub fn into_io(self) -> Io {
        self.io
    }

    pub fn counters(&self) -> &Counters {
        self.store().cores().counters(self.core.number)
    }

    pub fn now(&self) -> Now {
        self.core.now()
    }

    /// The second that expiry is judged by.
    pub fn seconds(&self) -> u32 {
        self.store().clock().seconds()
    }

    pub fn wake_by(&self, monotonic_us: u64) {
        self.core.wake_at_us.set(self.core.wake_at_us.get().min(monotonic_us));
    }

    /// Whether that time has come. If not, the core wakes for it.
    pub fn has_come(&self, monotonic_us: u64) -> bool {
        let has_come = self.now().monotonic_us >= monotonic_us;
        if !has_come {
            self.wake_by(monotonic_us);
        }
        has_come
    }

    /// Does the drive's I/O, and follows its state. Returns whether anything has finished.
    pub fn poll(&self, tokens: &mut Vec<u64>) -> bool {
        let (drive, now_us) = (self.drive(), self.now().monotonic_us);
        if drive.has_failed() {
            self.io.give_up();
        }
        let worked = self.io.poll(now_us, self.counters(), tokens);
        if !drive.has_failed()
            && let Err(cause) = self.check_device(now_us)
        {
            self.fail(&cause);
        }
        worked
    }

    fn check_device(&self, now_us: u64) -> io::Result<()> {
        let (device, service) = (self.drive().device(), self.drive().service());
        if service.set_disconnected(device.is_disconnected()) {
            self.store().cores().wake_waiters();
        }
        if service.is_disconnected() && self.core.is_stopping() {
            return Err(io::Error::other("it is still disconnected at the stop"));
        }
        self.io.failure().map_or(Ok(()), Err)?;
        if service.is_check_due(now_us) { device.check() } else { Ok(()) }
    }

    /// Waits for something that another core's progress may bring about.
    pub async fn wait_until<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        until(|| {
            let found = check();
            if found.is_none() {
                self.core.wake_on_progress();
            }
            found
        })
        .await
    }

    /// Waits until a round of the drive's group commit has finished.
    pub async fn await_round(&self, round: u64) {
        self.wait_until(|| self.drive().group_commit().has_finished(round).then_some(())).await;
    }

    /// Lets the core serve its clients for a turn.
    pub async fn pause(&self) {
        self.core.stay_awake();
        next_turn().await;
    }

    pub fn fail(&self, cause: &io::Error) {
        self.drive().fail(cause);
        self.store().cores().wake_waiters();
        self.store().cores().wake_all();
        self.core.stay_awake();
    }
}
