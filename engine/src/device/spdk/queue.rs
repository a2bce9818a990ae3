//! One core's requests to an SPDK device, and the watch that ends them if the device does not.

#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use super::controller::Controller;
use super::pair::{DISCARD_STEP_BYTES, Pair};
use crate::device::{Completion, Operation, Queue, Request};

/// Enough for one core to keep a drive busy. Over PCIe each slot costs a page of the driver's.
pub(super) const DEPTH_MAX: usize = 128;
/// How often the admin queue is served and the requests' ages are checked.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// A longer gap between polls is the process's stall, and is not held against the device.
const GAP_MAX: Duration = Duration::from_secs(1);

struct InFlight {
    request: Request,
    /// On the queue's `clock`.
    started: Duration,
    /// How much of a discard's range is done.
    discarded_bytes: u64,
}

pub(super) struct SpdkQueue {
    /// None once the controller has failed.
    pair: Option<Pair>,
    controller: Arc<Controller>,
    depth: usize,
    in_flight: Slab<InFlight>,
    /// Slots whose results the next poll hands back.
    ended: Vec<(usize, io::Result<()>)>,
    /// How long the queue has been watched.
    clock: Duration,
    last_watch: Instant,
}

impl SpdkQueue {
    pub fn new(controller: Arc<Controller>, depth: usize) -> io::Result<Self> {
        if let Some(failure) = controller.failure() {
            return Err(failure);
        }
        let depth = depth.clamp(1, DEPTH_MAX);
        Ok(Self {
            pair: Some(Pair::new(Arc::clone(&controller), depth as u16)?),
            controller,
            depth,
            in_flight: Slab::with_capacity(depth),
            ended: Vec::with_capacity(depth),
            clock: Duration::ZERO,
            last_watch: Instant::now(),
        })
    }

    /// Gives a slot's next command to the driver. False means that it needs none.
    fn start(&mut self, slot: usize) -> io::Result<bool> {
        let Some(pair) = &mut self.pair else { return Ok(false) };
        let InFlight { request, started, discarded_bytes } = &mut self.in_flight[slot];
        if !needs_command(self.controller.namespace(), &request.operation)? {
            return Ok(false);
        }
        *started = self.clock;
        // SAFETY: the slab's keys are below `depth`, and this one has no command. A request with a
        // command leaves the slab only when the pair returns its slot, or in `abandon`.
        unsafe { pair.start(slot as u16, &mut request.operation, *discarded_bytes) }?;
        Ok(true)
    }

    /// Starts a discard's next step. False means that the request is finished.
    fn advance(&mut self, slot: usize) -> io::Result<bool> {
        let InFlight { request, discarded_bytes, .. } = &mut self.in_flight[slot];
        let Operation::Discard { bytes, .. } = request.operation else { return Ok(false) };
        *discarded_bytes += DISCARD_STEP_BYTES;
        if *discarded_bytes < bytes { self.start(slot) } else { Ok(false) }
    }

    fn watch(&mut self) {
        let now = Instant::now();
        let gap = now - self.last_watch;
        if gap < WATCH_INTERVAL {
            return;
        }
        self.last_watch = now;
        self.clock += gap.min(GAP_MAX);
        self.controller.poll_admin();
        let timeout = self.controller.timeout();
        if self.in_flight.iter().any(|(_, entry)| self.clock - entry.started > timeout) {
            let what_happened = format!("has not answered a command in {timeout:?}");
            self.controller.fail(io::ErrorKind::TimedOut, &what_happened);
        }
    }

    /// Ends every request of a controller that has failed.
    fn abandon(&mut self, done: &mut Vec<Completion>) {
        // Failing cut a PCIe controller off from the buffers. This does the same to a socket.
        self.pair = None;
        self.ended.clear();
        done.extend(self.in_flight.drain().map(|InFlight { request, .. }| {
            let failure = self.controller.failure().expect("the controller has failed");
            Completion { request, result: Err(failure) }
        }));
    }
}

/// Refuses a range that is not whole sectors of the namespace.
fn needs_command(namespace: &spdk_sys::Namespace, operation: &Operation) -> io::Result<bool> {
    let (offset, bytes, needed) = match operation {
        Operation::Read { offset, buffer } => (*offset, buffer.len() as u64, true),
        Operation::Write { offset, buffer } => (*offset, buffer.len() as u64, true),
        Operation::Discard { offset, bytes } => {
            (*offset, *bytes, namespace.deallocates && *bytes > 0)
        }
        Operation::Flush => return Ok(namespace.volatile_cache),
    };
    let shift = namespace.sector_bytes.ilog2();
    let aligned = (offset | bytes).trailing_zeros() >= shift;
    if aligned && offset.checked_add(bytes).is_some_and(|end| end >> shift <= namespace.sectors) {
        return Ok(needed);
    }
    let message = format!("{bytes} bytes at {offset} are not whole sectors within the device");
    Err(io::Error::new(io::ErrorKind::InvalidInput, message))
}

impl Queue for SpdkQueue {
    fn submit(&mut self, request: Request) -> Result<(), Request> {
        if self.in_flight.len() == self.depth {
            return Err(request);
        }
        let entry = InFlight { request, started: self.clock, discarded_bytes: 0 };
        let slot = self.in_flight.insert(entry);
        match self.start(slot) {
            Ok(true) => {}
            Err(cause)
                if cause.kind() == io::ErrorKind::OutOfMemory && self.in_flight.len() > 1 =>
            {
                return Err(self.in_flight.remove(slot).request);
            }
            outcome => self.ended.push((slot, outcome.map(drop))),
        }
        Ok(())
    }

    fn poll(&mut self, done: &mut Vec<Completion>) {
        // Over TCP a poll is a system call, which an idle queue can do without.
        if let Some(pair) = self.pair.as_mut().filter(|_| !self.in_flight.is_empty()) {
            pair.poll(&mut self.ended);
        }
        if !self.controller.has_failed() {
            let mut ended = std::mem::take(&mut self.ended);
            for (slot, result) in ended.drain(..) {
                match result.and_then(|()| self.advance(slot)) {
                    Ok(true) => {}
                    outcome => {
                        let request = self.in_flight.remove(slot).request;
                        done.push(Completion { request, result: outcome.map(drop) });
                    }
                }
            }
            self.ended = ended;
            self.watch();
        }
        if self.controller.has_failed() {
            self.abandon(done);
        }
    }

    /// Completions raise no interrupt, so a core may sleep only when none is due.
    fn arm(&mut self) -> bool {
        self.in_flight.is_empty()
    }
}

impl Drop for SpdkQueue {
    fn drop(&mut self) {
        let mut done = Vec::new();
        while !self.in_flight.is_empty() {
            self.poll(&mut done);
        }
    }
}
