//! One core's requests to one device, and the tickets that claim their results.

pub mod deadline;
mod depth;
mod fetched;
mod retry;
mod scheduler;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

pub(crate) use fetched::Fetched;
use fetched::SmallBuffer;
pub(crate) use retry::Tolerance;
use scheduler::{Extent, Stage};
pub(crate) use scheduler::{PoolSizes, Scheduler};

use crate::base::doorbell::Doorbell;
use crate::base::stats::Counters;
use crate::base::task::{step, until};
use crate::device::host::Host;
use crate::device::{BUFFER_BYTES_MAX, Buffer, Operation};
use crate::format::{Address, Generation};

/// Whom a request is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// The token is reported when the request finishes.
    Client { token: u64 },
    /// The same, for a client that has asked for much else first.
    Bulk { token: u64 },
    /// The store's own work.
    Background,
    /// A look at the superblock, to see who has written it. It is not tried again, and not counted.
    Probe,
}

impl Class {
    fn is_for_client(self) -> bool {
        matches!(self, Self::Client { .. } | Self::Bulk { .. })
    }

    fn pool(self) -> usize {
        usize::from(self.is_for_client())
    }
}

#[derive(Clone)]
pub(crate) struct Io(Rc<RefCell<Scheduler>>);

impl Io {
    pub fn new(scheduler: Scheduler) -> Self {
        Self(Rc::new(RefCell::new(scheduler)))
    }

    /// Starts to read at least `bytes` from `address`, neither of which need be aligned. An error
    /// comes only once `retry.rs` has given up.
    pub fn read(&self, address: Address, bytes: usize, class: Class) -> Ticket {
        self.read_record(address, None, bytes, class)
    }

    /// With the `generation` that a record was written in, this joins a read of the same record
    /// that is on its way.
    pub fn read_record(
        &self,
        address: Address,
        generation: Option<Generation>,
        bytes: usize,
        class: Class,
    ) -> Ticket {
        let state = &mut *self.0.borrow_mut();
        let sector_bytes = state.sector_bytes;
        let offset = address.0 & !(sector_bytes - 1);
        let end = (address.0 + bytes as u64 + sector_bytes - 1) & !(sector_bytes - 1);
        let skip = (address.0 - offset) as u16;
        let record = generation.map(|generation| (skip, generation));
        let id = state.add_read(Extent { offset, bytes: (end - offset) as u32, record }, class);
        Ticket { io: self.clone(), id, skip }
    }

    /// Starts anything but a read.
    pub fn submit(&self, operation: Operation) -> Ticket {
        Ticket { io: self.clone(), id: self.0.borrow_mut().add_write(operation, false), skip: 0 }
    }

    /// Reads for a task.
    pub async fn fetch(&self, address: Address, bytes: usize) -> io::Result<Fetched> {
        self.read(address, bytes, Class::Background).wait().await
    }

    /// Runs anything but a read, for a task. It goes before the batches that are waiting.
    pub async fn perform(&self, operation: Operation) -> io::Result<()> {
        let id = self.0.borrow_mut().add_write(operation, true);
        let ticket = Ticket { io: self.clone(), id, skip: 0 };
        until(|| ticket.outcome()).await
    }

    /// A buffer from the background pool.
    pub fn scratch(&self, bytes: usize) -> Option<Buffer> {
        self.0.borrow().pools[Class::Background.pool()].take(bytes)
    }

    /// Memory for bytes that do not come from the device, in the clients' pool if it has room.
    #[inline]
    pub fn hold(&self, bytes: usize) -> Fetched {
        SmallBuffer::take(bytes).map_or_else(|| self.hold_more(bytes), Fetched::Small)
    }

    fn hold_more(&self, bytes: usize) -> Fetched {
        let pool = &self.0.borrow().pools[Class::Client { token: 0 }.pool()];
        match (1..=BUFFER_BYTES_MAX).contains(&bytes).then(|| pool.take(bytes)).flatten() {
            Some(buffer) => Fetched::Pooled { buffer, skip: 0 },
            None => Fetched::Copied(vec![0; bytes].into()),
        }
    }

    /// Starts what can start, and collects what has finished. Returns whether anything did.
    pub fn poll(&self, now_us: u64, counters: &Counters, tokens: &mut Vec<u64>) -> bool {
        self.0.borrow_mut().poll(now_us, counters, tokens)
    }

    /// Whether [`Self::perform`] has been called since the last poll.
    pub fn has_urgent_write(&self) -> bool {
        self.0.borrow().has_urgent_write
    }

    /// Whether the core may sleep until its doorbell rings.
    pub fn arm(&self) -> bool {
        let state = &mut *self.0.borrow_mut();
        !state.changed && state.queue.arm()
    }

    /// When there is next something to do that no completion brings about.
    pub fn wake_at_us(&self) -> u64 {
        self.0.borrow().next_retry_us()
    }

    /// Keeps writes, flushes and discards back from `until_us` on, until this is called again.
    pub fn allow_writes(&self, until_us: u64) {
        self.0.borrow_mut().allow_writes(until_us);
    }

    /// Ends every request with an error, now and from now on, whatever the device does.
    pub fn give_up(&self) {
        self.0.borrow_mut().give_up(io::Error::other("the device has failed"));
    }

    /// Why no request can succeed any more, if none can.
    pub fn failure(&self) -> Option<io::Error> {
        self.0.borrow().failure()
    }

    /// Whether the device has requests that dropping the queue would wait for.
    pub fn awaits_device(&self) -> bool {
        self.0.borrow().awaits_device()
    }

    /// Makes every retry due, for a simulator whose clock stands.
    #[cfg(test)]
    pub fn skip_pauses(&self) {
        self.0.borrow_mut().resume_retries(u64::MAX);
    }

    /// Whether no request is left, not even one that was given up.
    pub fn is_idle(&self) -> bool {
        self.0.borrow().requests.is_empty()
    }

    /// Undoes [`Self::new`], if this is idle and has no clone.
    pub fn into_scheduler(self) -> Option<Scheduler> {
        let state = Rc::into_inner(self.0)?.into_inner();
        state.requests.is_empty().then_some(state)
    }

    /// Runs one task to its end, for work that comes before the cores start.
    pub fn block_on<T>(
        &self,
        host: &dyn Host,
        bell: &Doorbell,
        task: impl Future<Output = T>,
    ) -> T {
        let mut task = pin!(task);
        loop {
            if let Poll::Ready(output) = step(task.as_mut()) {
                return output;
            }
            let now_us = host.now().monotonic_us;
            if self.poll(now_us, &Counters::default(), &mut Vec::new()) {
                continue;
            }
            let retry_in = Duration::from_micros(self.wake_at_us().saturating_sub(now_us));
            let timeout = retry_in.min(Duration::from_secs(1));
            if timeout == retry_in && !self.awaits_device() {
                host.sleep(timeout);
            } else if self.arm() {
                bell.sleep_unless_rung(|| bell.wait(timeout));
            }
        }
    }
}

/// A claim on a request's result. Dropping it gives the request up.
pub(crate) struct Ticket {
    io: Io,
    id: usize,
    /// The bytes that alignment added before those that were asked for.
    skip: u16,
}

impl Ticket {
    /// The result of a read, once.
    pub fn fetched(&self) -> Option<io::Result<Fetched>> {
        let pooled = |buffer: Option<Buffer>| Fetched::Pooled {
            buffer: buffer.expect("the request was a read"),
            skip: self.skip,
        };
        self.take().map(|result| result.map(pooled))
    }

    /// Waits for the result of a read, for a task.
    pub async fn wait(self) -> io::Result<Fetched> {
        until(|| self.fetched()).await
    }

    /// The result of anything else, once.
    pub fn outcome(&self) -> Option<io::Result<()>> {
        self.take().map(|result| result.map(drop))
    }

    fn take(&self) -> Option<io::Result<Option<Buffer>>> {
        let state = &mut *self.io.0.borrow_mut();
        match &mut state.requests[self.id].stage {
            Stage::Finished(result) => {
                state.changed = true;
                return Some(std::mem::replace(result, Ok(None)));
            }
            Stage::BufferTakenBack => state.want(self.id),
            _ => {}
        }
        None
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.io.0.borrow_mut().abandon(self.id);
    }
}
