//! One core's requests to one device: their buffers, their order, and who waits for them.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::ops::Deref;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use slab::Slab;

use crate::budget::CorePools;
use crate::device::{Buffer, Completion, Device, Operation, Pool, Queue, QueueSetup, Request};
use crate::doorbell::Doorbell;
use crate::error::Result;
use crate::format::Address;
use crate::stats::Counters;
use crate::task::{step, until};

const QUEUE_DEPTH: usize = 256;
/// Errors of one read are often passing ones, and background work acts on them for good.
const READ_ATTEMPTS: usize = 3;

/// Whom a request is for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Class {
    /// The token is reported when the request finishes.
    Client { token: u64 },
    /// The store's own work. There is little of it in flight, so it goes first.
    Chore,
}

impl Class {
    fn line(self) -> usize {
        usize::from(matches!(self, Self::Client { .. }))
    }
}

/// What an [`Io`] is made from. Unlike it, this can move between threads.
pub(crate) struct IoParts {
    queue: Box<dyn Queue>,
    pools: [Arc<Pool>; 2],
    sector_bytes: u64,
}

impl IoParts {
    pub fn new(
        device: &dyn Device,
        sizes: CorePools,
        write_pool: Option<&Arc<Pool>>,
        doorbell: &Arc<Doorbell>,
    ) -> Result<Self> {
        let chores = Pool::new(device.allocate(sizes.chores_bytes)?);
        let reads = Pool::new(device.allocate(sizes.reads_bytes)?);
        let pools: Vec<_> = [&reads, &chores].into_iter().chain(write_pool).cloned().collect();
        let setup =
            QueueSetup { depth: QUEUE_DEPTH, pools: &pools, doorbell: Arc::clone(doorbell) };
        let sector_bytes = device.info().sector_bytes.into();
        Ok(Self { queue: device.queue(setup)?, pools: [chores, reads], sector_bytes })
    }
}

enum Stage {
    /// A read that has no buffer yet.
    Wanted,
    Ready(Operation),
    InFlight,
    Finished(io::Result<Option<Buffer>>),
    /// A read whose buffer was taken back before anyone looked. It is read again on demand.
    Shed,
    /// Its ticket is gone, but a line or the device still names it.
    Abandoned,
}

struct Slot {
    stage: Stage,
    class: Class,
    /// The sectors of a read.
    offset: u64,
    bytes: u32,
}

struct State {
    parts: IoParts,
    slots: Slab<Slot>,
    /// The slots that wait for a buffer or for room in the queue, by [`Class::line`]. Each has a
    /// ticket or had one, so what bounds the tickets bounds these.
    lines: [VecDeque<usize>; 2],
    reads_in_flight: [usize; 2],
    completions: Vec<Completion>,
    /// Whether a request may be able to start that could not at the last poll.
    changed: bool,
}

#[derive(Clone)]
pub(crate) struct Io(Rc<RefCell<State>>);

impl Io {
    pub fn new(parts: IoParts) -> Self {
        Self(Rc::new(RefCell::new(State {
            parts,
            slots: Slab::new(),
            lines: Default::default(),
            reads_in_flight: [0; 2],
            completions: Vec::with_capacity(QUEUE_DEPTH),
            changed: false,
        })))
    }

    /// Starts to read at least `bytes` from `address`, neither of which need be aligned.
    pub fn read(&self, address: Address, bytes: usize, class: Class) -> Ticket {
        let sector_bytes = self.0.borrow().parts.sector_bytes;
        let offset = address.0 & !(sector_bytes - 1);
        let end = (address.0 + bytes as u64 + sector_bytes - 1) & !(sector_bytes - 1);
        let slot = Slot { stage: Stage::Wanted, class, offset, bytes: (end - offset) as u32 };
        self.start(slot, (address.0 - offset) as u16)
    }

    /// Starts anything but a read.
    pub fn submit(&self, operation: Operation) -> Ticket {
        self.start(
            Slot { stage: Stage::Ready(operation), class: Class::Chore, offset: 0, bytes: 0 },
            0,
        )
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
                Err(_) => self.0.borrow_mut().want_again(ticket.slot),
            }
        }
        until(|| ticket.fetched()).await
    }

    /// Runs anything but a read, for a task.
    pub async fn perform(&self, operation: Operation) -> io::Result<()> {
        let ticket = self.submit(operation);
        until(|| ticket.outcome()).await
    }

    /// A buffer from the chores' pool.
    pub fn scratch(&self, bytes: usize) -> Option<Buffer> {
        self.0.borrow().parts.pools[Class::Chore.line()].take(bytes)
    }

    /// Holds a copy of bytes that never reached the device, in the clients' pool if it has room.
    pub fn keep(&self, bytes: &[u8]) -> Fetched {
        match self.0.borrow().parts.pools[1].take(bytes.len()) {
            Some(mut buffer) => {
                buffer.copy_from_slice(bytes);
                Fetched::Pooled { buffer, skip: 0 }
            }
            None => Fetched::Copied(bytes.into()),
        }
    }

    /// Starts what can start, and collects what has finished. Returns whether anything did.
    pub fn poll(&self, counters: &Counters, tokens: &mut Vec<u64>) -> bool {
        let state = &mut *self.0.borrow_mut();
        state.changed = false;
        for line in 0..state.lines.len() {
            state.dispatch(line);
        }
        let mut completions = std::mem::take(&mut state.completions);
        state.parts.queue.poll(&mut completions);
        let any = !completions.is_empty();
        for completion in completions.drain(..) {
            state.finish(completion, counters, tokens);
        }
        state.completions = completions;
        any
    }

    /// Whether the core may sleep until its doorbell rings.
    pub fn arm(&self) -> bool {
        let state = &mut *self.0.borrow_mut();
        !state.changed && state.parts.queue.arm()
    }

    /// Whether no request is left, not even one that was given up.
    pub fn is_idle(&self) -> bool {
        self.0.borrow().slots.is_empty()
    }

    /// Undoes [`Self::new`], if this is idle and has no clone.
    pub fn into_parts(self) -> Option<IoParts> {
        let state = Rc::into_inner(self.0)?.into_inner();
        state.slots.is_empty().then_some(state.parts)
    }

    /// Runs one task to its end, for work that comes before the cores start.
    pub fn block_on<T>(&self, doorbell: &Doorbell, task: impl Future<Output = T>) -> T {
        let mut task = pin!(task);
        loop {
            if let Poll::Ready(output) = step(task.as_mut()) {
                return output;
            }
            if !self.poll(&Counters::default(), &mut Vec::new()) && self.arm() {
                doorbell.sleep_unless_rung(|| doorbell.wait(Duration::from_secs(1)));
            }
        }
    }

    fn start(&self, slot: Slot, skip: u16) -> Ticket {
        let state = &mut *self.0.borrow_mut();
        let line = slot.class.line();
        let slot = state.slots.insert(slot);
        state.lines[line].push_back(slot);
        state.changed = true;
        Ticket { io: self.clone(), slot, skip }
    }
}

impl State {
    fn dispatch(&mut self, line: usize) {
        while let Some(&key) = self.lines[line].front() {
            let slot = &mut self.slots[key];
            let operation = match std::mem::replace(&mut slot.stage, Stage::InFlight) {
                Stage::Ready(operation) => operation,
                Stage::Wanted => match self.parts.pools[line].take(slot.bytes as usize) {
                    Some(buffer) => Operation::Read { offset: slot.offset, buffer },
                    None => {
                        slot.stage = Stage::Wanted;
                        if self.reads_in_flight[line] == 0 && self.shed(line) {
                            continue;
                        }
                        return;
                    }
                },
                _ => {
                    self.slots.remove(key);
                    self.lines[line].pop_front();
                    continue;
                }
            };
            let is_read = matches!(operation, Operation::Read { .. });
            if let Err(request) = self.parts.queue.submit(Request { tag: key as u64, operation }) {
                self.slots[key].stage = Stage::Ready(request.operation);
                return;
            }
            self.reads_in_flight[line] += usize::from(is_read);
            self.lines[line].pop_front();
        }
    }

    /// Takes back the buffers of finished reads that nobody has collected, such as those of a
    /// client that does not read its replies. Returns whether there were any.
    fn shed(&mut self, line: usize) -> bool {
        let mut any = false;
        for (_, slot) in self.slots.iter_mut().filter(|(_, slot)| slot.class.line() == line) {
            if matches!(slot.stage, Stage::Finished(Ok(Some(_)))) {
                slot.stage = Stage::Shed;
                any = true;
            }
        }
        any
    }

    fn want_again(&mut self, key: usize) {
        self.slots[key].stage = Stage::Wanted;
        self.lines[self.slots[key].class.line()].push_back(key);
        self.changed = true;
    }

    fn finish(&mut self, completion: Completion, counters: &Counters, tokens: &mut Vec<u64>) {
        let key = completion.request.tag as usize;
        let slot = &mut self.slots[key];
        let mut read = None;
        match completion.request.operation {
            Operation::Read { buffer, .. } => {
                counters.reads.add(1);
                counters.read_bytes.add(buffer.len() as u64);
                self.reads_in_flight[slot.class.line()] -= 1;
                read = Some(buffer);
            }
            Operation::Write { buffer, .. } => {
                counters.writes.add(1);
                counters.written_bytes.add(buffer.len() as u64);
            }
            Operation::Flush => counters.flushes.add(1),
            Operation::Discard { bytes, .. } => counters.discarded_bytes.add(bytes),
        }
        self.changed = true;
        if matches!(slot.stage, Stage::Abandoned) {
            self.slots.remove(key);
            return;
        }
        slot.stage = Stage::Finished(completion.result.map(|()| read));
        if let Class::Client { token } = slot.class
            && tokens.last() != Some(&token)
        {
            tokens.push(token);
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
            Stage::Shed => state.want_again(self.slot),
            _ => {}
        }
        None
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let state = &mut *self.io.0.borrow_mut();
        state.changed = true;
        match state.slots[self.slot].stage {
            Stage::Finished(_) | Stage::Shed => drop(state.slots.remove(self.slot)),
            _ => state.slots[self.slot].stage = Stage::Abandoned,
        }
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
