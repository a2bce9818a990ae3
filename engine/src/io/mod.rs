//! One core's requests to one device, and the tickets that claim their results.

mod depth;
mod scheduler;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::io;
use std::ops::{Deref, DerefMut};
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

pub(crate) use scheduler::Scheduler;
use scheduler::{Extent, Stage};

use crate::device::{BUFFER_BYTES_MAX, Buffer, Operation};
use crate::doorbell::Doorbell;
use crate::format::{Address, Generation};
use crate::stats::Counters;
use crate::task::{step, until};

/// Errors of one read are often passing ones, and what follows from them is for good.
pub(crate) const READ_ATTEMPTS: u8 = 3;

/// Whom a request is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// The token is reported when the request finishes.
    Client { token: u64 },
    /// The same, for a client that has asked for much else first.
    Bulk { token: u64 },
    /// The store's own work.
    Chore,
}

impl Class {
    fn pool(self) -> usize {
        usize::from(self != Self::Chore)
    }
}

#[derive(Clone)]
pub(crate) struct Io(Rc<RefCell<Scheduler>>);

impl Io {
    pub fn new(scheduler: Scheduler) -> Self {
        Self(Rc::new(RefCell::new(scheduler)))
    }

    /// Starts to read at least `bytes` from `address`, neither of which need be aligned.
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
        let slot = state.add_read(Extent { offset, bytes: (end - offset) as u32, record }, class);
        Ticket { io: self.clone(), slot, skip }
    }

    /// Starts anything but a read.
    pub fn submit(&self, operation: Operation) -> Ticket {
        Ticket { io: self.clone(), slot: self.0.borrow_mut().add_change(operation, false), skip: 0 }
    }

    /// Reads for a task, and tries again after an error.
    pub async fn fetch(&self, address: Address, bytes: usize) -> io::Result<Fetched> {
        self.fetch_started(self.read(address, bytes, Class::Chore)).await
    }

    /// Like [`Self::fetch`], for a read that is on its way.
    pub async fn fetch_started(&self, ticket: Ticket) -> io::Result<Fetched> {
        for _ in 1..READ_ATTEMPTS {
            match until(|| ticket.fetched()).await {
                Ok(fetched) => return Ok(fetched),
                Err(_) => self.0.borrow_mut().want(ticket.slot),
            }
        }
        until(|| ticket.fetched()).await
    }

    /// Runs anything but a read, for a task. It goes before the batches that are waiting.
    pub async fn perform(&self, operation: Operation) -> io::Result<()> {
        let slot = self.0.borrow_mut().add_change(operation, true);
        let ticket = Ticket { io: self.clone(), slot, skip: 0 };
        until(|| ticket.outcome()).await
    }

    /// A buffer from the chores' pool.
    pub fn scratch(&self, bytes: usize) -> Option<Buffer> {
        self.0.borrow().pools[Class::Chore.pool()].take(bytes)
    }

    /// Memory for bytes that do not come from the device, in the clients' pool if it has room.
    pub fn hold(&self, bytes: usize) -> Fetched {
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

    /// Whether the core may sleep until its doorbell rings.
    pub fn arm(&self) -> bool {
        let state = &mut *self.0.borrow_mut();
        !state.changed && state.queue.arm()
    }

    /// Whether no request is left, not even one that was given up.
    pub fn is_idle(&self) -> bool {
        self.0.borrow().slots.is_empty()
    }

    /// Undoes [`Self::new`], if this is idle and has no clone.
    pub fn into_scheduler(self) -> Option<Scheduler> {
        let state = Rc::into_inner(self.0)?.into_inner();
        state.slots.is_empty().then_some(state)
    }

    /// Runs one task to its end, for work that comes before the cores start.
    pub fn block_on<T>(&self, doorbell: &Doorbell, task: impl Future<Output = T>) -> T {
        let mut task = pin!(task);
        loop {
            if let Poll::Ready(output) = step(task.as_mut()) {
                return output;
            }
            if !self.poll(0, &Counters::default(), &mut Vec::new()) && self.arm() {
                doorbell.sleep_unless_rung(|| doorbell.wait(Duration::from_secs(1)));
            }
        }
    }
}

/// A claim on a request's result. Dropping it gives the request up.
pub(crate) struct Ticket {
    io: Io,
    slot: usize,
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

    /// The result of anything else, once.
    pub fn outcome(&self) -> Option<io::Result<()>> {
        self.take().map(|result| result.map(drop))
    }

    fn take(&self) -> Option<io::Result<Option<Buffer>>> {
        let state = &mut *self.io.0.borrow_mut();
        match &mut state.slots[self.slot].stage {
            Stage::Finished(result) => {
                state.changed = true;
                return Some(std::mem::replace(result, Ok(None)));
            }
            Stage::Shed => state.want(self.slot),
            _ => {}
        }
        None
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.io.0.borrow_mut().abandon(self.slot);
    }
}

/// Bytes of the log, from the address that was asked for on.
pub(crate) enum Fetched {
    Pooled { buffer: Buffer, skip: u16 },
    Copied(Box<[u8]>),
}

impl Deref for Fetched {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Pooled { buffer, skip } => &buffer[usize::from(*skip)..],
            Self::Copied(bytes) => bytes,
        }
    }
}

impl DerefMut for Fetched {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Pooled { buffer, skip } => &mut buffer[usize::from(*skip)..],
            Self::Copied(bytes) => bytes,
        }
    }
}
