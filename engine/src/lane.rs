//! What a core's tasks and operations work with.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use crate::clock::Now;
use crate::drive::Drive;
use crate::format::compression::Compressor;
use crate::io::Io;
use crate::memory::Prefetches;
use crate::shared::Shared;
use crate::stats::Counters;
use crate::task::until;

/// The state of one core's turn.
pub(crate) struct Turn {
    pub core: usize,
    pub now: Cell<Now>,
    /// When a task's timer is next due.
    pub wake_at_us: Cell<u64>,
    /// There is work for another turn, so the core must not sleep.
    pub again: Cell<bool>,
    /// This core has asked to be woken by others' progress.
    pub waiting: Cell<bool>,
    /// It has only just asked, and may have missed that progress.
    pub recheck: Cell<bool>,
    /// Recovery was over when this turn began, so the clock is current.
    pub ready: Cell<bool>,
    /// The core makes no more changes.
    pub stopping: Cell<bool>,

    pub compressor: RefCell<Compressor>,
    /// What new lookups will search, and what started ones will copy.
    pub buckets_ahead: Prefetches,
    pub copies_ahead: Prefetches,
    pub store: Arc<Shared>,
}

impl Turn {
    /// Asks to be woken when a write, a flush or reclaim has got further.
    pub fn expect_progress(&self) {
        self.waiting.set(true);
        if self.store.cores[self.core].start_waiting() {
            self.recheck.set(true);
        }
    }
}

/// One core's way to one drive.
#[derive(Clone)]
pub(crate) struct Lane {
    // Declared first, so that the queue is dropped before the device.
    io: Io,
    drive: usize,
    pub turn: Rc<Turn>,
}

impl Lane {
    pub fn new(turn: Rc<Turn>, drive: usize, io: Io) -> Self {
        Self { io, drive, turn }
    }

    pub fn store(&self) -> &Shared {
        &self.turn.store
    }

    /// The drive's number in the store.
    pub fn number(&self) -> usize {
        self.drive
    }

    pub fn drive(&self) -> &Drive {
        &self.turn.store.drives[self.drive]
    }

    pub fn io(&self) -> &Io {
        &self.io
    }

    pub fn counters(&self) -> &Counters {
        &self.turn.store.cores[self.turn.core].counters
    }

    pub fn now(&self) -> Now {
        self.turn.now.get()
    }

    /// The second that expiry is judged by.
    pub fn seconds(&self) -> u32 {
        self.turn.store.clock.seconds()
    }

    pub fn wake_by(&self, monotonic_us: u64) {
        self.turn.wake_at_us.set(self.turn.wake_at_us.get().min(monotonic_us));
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
        let Drive { device, service, .. } = self.drive();
        if service.set_disconnected(device.is_disconnected()) {
            self.store().wake_waiters();
        }
        if service.is_disconnected() && self.turn.stopping.get() {
            return Err(io::Error::other("it is still disconnected at the stop"));
        }
        self.io.failure().map_or(Ok(()), Err)?;
        if service.is_check_due(now_us) { device.check() } else { Ok(()) }
    }

    /// Waits for something that another core's progress may bring about.
    pub async fn patiently<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        until(|| {
            let found = check();
            if found.is_none() {
                self.turn.expect_progress();
            }
            found
        })
        .await
    }

    /// Lets the core serve its clients for a turn.
    pub async fn pause(&self) {
        self.turn.again.set(true);
        let mut paused = false;
        until(|| std::mem::replace(&mut paused, true).then_some(())).await;
    }

    pub fn fail(&self, cause: &io::Error) {
        self.drive().fail(cause);
        self.store().recovery.note_failed_drive(self);
        self.store().wake_waiters();
        self.store().wake_all();
        self.turn.again.set(true);
    }
}
