//! One core's requests to an SPDK device. It sends them again after a status that may pass and on a
//! new connection, and reports a controller that does not answer.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use super::link::Port;
use super::monitor::Monitor;
use super::pair::Pair;
use super::status::Status;
use crate::device::network::{Label, TargetQueue};
use crate::device::nvme::loss::Loss;
use crate::device::{Completion, Operation, Queue, QueueSetup, Request};

/// Enough for one core to keep a drive busy. Over PCIe each slot costs a page of the driver's.
pub(super) const DEPTH_MAX: usize = 128;
/// How often the commands' ages are checked.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// A longer gap between polls is the process's stall, and is not held against the device.
const GAP_MAX: Duration = Duration::from_secs(1);
/// The pause before a retry doubles from the first of these to the second, unless the controller
/// asks for more.
const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_secs(1));
/// For reads, which the scheduler tries again, and discards, which are only advice. A write or a
/// flush is tried for as long as the time-out, since its failure is the drive's end.
const FEW_RETRIES: u32 = 2;
/// A request that is in flight at so many losses of the connection may be their cause.
const LOSSES_MAX: u32 = 5;

struct Entry {
    request: Request,
    /// When its command was sent, on the queue's `clock`, if one is in flight.
    sent_at: Option<Duration>,
    /// How much of a discard's range is done.
    discarded_bytes: u64,
    retries: u32,
    paused_for: Duration,
    losses: u32,
}

pub(super) struct SpdkQueue {
    port: Arc<Port>,
    commands: Commands,
    monitor: Arc<Monitor>,
}

struct Commands {
    depth: usize,
    entries: Slab<Entry>,
    /// The slots whose next command can be sent, and those that pause until some time.
    ready: VecDeque<usize>,
    pausing: Vec<(Instant, usize)>,
    /// The id of the pair that has the commands in flight, or 0.
    pair: u64,
    /// That pair's loss has been reported.
    is_lost: bool,
    ended: Vec<(usize, Result<(), Status>)>,
    /// Whether the caller heeds [`TargetQueue::cache_losses`].
    repeats_writes: bool,
    cache_losses: u64,
    /// How long the queue has been watched.
    clock: Duration,
    last_watch: Instant,
}

impl SpdkQueue {
    /// Unless the caller `repeats_writes`, a flush that has gone wrong is final: a second could
    /// succeed after the first lost data.
    pub fn new(
        monitor: &Arc<Monitor>,
        setup: QueueSetup<'_>,
        repeats_writes: bool,
    ) -> io::Result<Self> {
        let depth = setup.depth.clamp(1, DEPTH_MAX);
        let commands = Commands {
            depth,
            entries: Slab::with_capacity(depth),
            ready: VecDeque::with_capacity(depth),
            pausing: Vec::new(),
            pair: 0,
            is_lost: false,
            ended: Vec::with_capacity(depth),
            repeats_writes,
            cache_losses: 0,
            clock: Duration::ZERO,
            last_watch: Instant::now(),
        };
        let port = monitor.link.open_port(depth as u16, setup.doorbell)?;
        Ok(Self { port, commands, monitor: Arc::clone(monitor) })
    }
}

impl TargetQueue for SpdkQueue {
    fn depth(&self) -> usize {
        self.commands.depth
    }

    fn label(&self) -> &Label {
        &self.monitor.link.label
    }

    fn cache_losses(&self) -> u64 {
        self.commands.cache_losses
    }

    /// Read errors must not stop writes. A volume that is gone ends the connection, which counts as a
    /// loss of the cache.
    fn is_harmless(&self, _read_error: &io::Error) -> bool {
        true
    }

    fn fail(&self, loss: Loss) {
        self.monitor.report(loss);
    }
}

impl Commands {
    fn drive(
        &mut self,
        pair: &mut Pair,
        timeout: Duration,
        done: &mut Vec<Completion>,
    ) -> Result<(), Loss> {
        let now = Instant::now();
        self.ready
            .extend(self.pausing.extract_if(.., |(due, _)| *due <= now).map(|(_, slot)| slot));
        self.send(pair, done)?;
        pair.poll(&mut self.ended)?;
        while let Some((slot, outcome)) = self.ended.pop() {
            match outcome {
                Ok(()) => self.advance(slot, pair, done),
                Err(status) => self.retry(slot, status, pair, timeout, done)?,
            }
        }
        self.watch(now, timeout)
    }

    fn send(&mut self, pair: &mut Pair, done: &mut Vec<Completion>) -> Result<(), Loss> {
        while let Some(&slot) = self.ready.front() {
            let Entry { request, sent_at, discarded_bytes, .. } = &mut self.entries[slot];
            match needs_command(pair.namespace(), &request.operation) {
                // SAFETY: the slab's keys are below `depth`, and this one has no command. A request
                // with a command leaves the slab only when the pair has returned its slot, or has
                // gone from the port.
                Ok(true) => match unsafe {
                    pair.start(slot as u16, &mut request.operation, *discarded_bytes)
                } {
                    Ok(()) => *sent_at = Some(self.clock),
                    Err(cause) if cause.kind() == io::ErrorKind::OutOfMemory => break,
                    Err(cause) if cause.raw_os_error() == Some(libc::ENXIO) => {
                        return Err(Loss::of_connection());
                    }
                    Err(cause) => self.finish(slot, Err(cause), done),
                },
                outcome => self.finish(slot, outcome.map(drop), done),
            }
            self.ready.pop_front();
        }
        Ok(())
    }

    /// Ends a request whose command has succeeded, unless it is a discard with steps to go.
    fn advance(&mut self, slot: usize, pair: &Pair, done: &mut Vec<Completion>) {
        let entry = &mut self.entries[slot];
        if let Operation::Discard { bytes, .. } = entry.request.operation {
            entry.discarded_bytes += pair.discard_step_bytes();
            if entry.discarded_bytes < bytes {
                entry.sent_at = None;
                return self.ready.push_back(slot);
            }
        }
        self.finish(slot, Ok(()), done);
    }

    fn retry(
        &mut self,
        slot: usize,
        status: Status,
        pair: &Pair,
        timeout: Duration,
        done: &mut Vec<Completion>,
    ) -> Result<(), Loss> {
        status.loss().map_or(Ok(()), Err)?;
        let entry = &mut self.entries[slot];
        let may_lose_cache =
            matches!(entry.request.operation, Operation::Flush) && !status.was_not_carried_out();
        let is_worth_it = match entry.request.operation {
            Operation::Read { .. } | Operation::Discard { .. } => entry.retries < FEW_RETRIES,
            _ if may_lose_cache && !self.repeats_writes => false,
            _ => entry.paused_for < timeout,
        };
        let Some(asked) = status.retry_delay(pair.namespace()).filter(|_| is_worth_it) else {
            self.finish(slot, Err(status.error()), done);
            return Ok(());
        };
        let pause = (PAUSES.0 * (1 << entry.retries.min(16))).min(PAUSES.1).max(asked);
        (entry.sent_at, entry.retries, entry.paused_for) =
            (None, entry.retries + 1, entry.paused_for + pause);
        self.pausing.push((Instant::now() + pause, slot));
        self.cache_losses += u64::from(may_lose_cache);
        Ok(())
    }

    fn watch(&mut self, now: Instant, timeout: Duration) -> Result<(), Loss> {
        let gap = now - self.last_watch;
        if gap < WATCH_INTERVAL {
            return Ok(());
        }
        self.last_watch = now;
        self.clock += gap.min(GAP_MAX);
        let mut sent = self.entries.iter().filter_map(|(_, entry)| entry.sent_at);
        match sent.any(|sent_at| self.clock - sent_at > timeout) {
            true => Err(Loss::of_patience(timeout)),
            false => Ok(()),
        }
    }

    /// Starts over on another pair, or on none. The last one is gone, with its commands.
    fn change_pair(&mut self, pair: u64, done: &mut Vec<Completion>) {
        (self.pair, self.is_lost, self.cache_losses) = (pair, false, self.cache_losses + 1);
        self.ended.clear();
        for (slot, entry) in &mut self.entries {
            if entry.sent_at.take().is_some() {
                entry.losses += 1;
                self.ready.push_back(slot);
            }
        }
        let error = || io::Error::other("the connection is lost each time that a command is sent");
        self.fail_if(|entry| entry.losses >= LOSSES_MAX, error, done);
    }

    /// No command may be in flight.
    fn fail_if(
        &mut self,
        chosen: impl Fn(&Entry) -> bool,
        error: impl Fn() -> io::Error,
        done: &mut Vec<Completion>,
    ) {
        let slots = self.entries.iter().filter(|(_, entry)| chosen(entry)).map(|(slot, _)| slot);
        for slot in slots.collect::<Vec<_>>() {
            self.finish(slot, Err(error()), done);
        }
        self.ready.retain(|&slot| self.entries.contains(slot));
        self.pausing.retain(|&(_, slot)| self.entries.contains(slot));
    }

    fn finish(&mut self, slot: usize, result: io::Result<()>, done: &mut Vec<Completion>) {
        done.push(Completion { request: self.entries.remove(slot).request, result });
    }
}

/// Refuses a range that is not whole sectors of the namespace.
fn needs_command(namespace: &spdk_sys::Namespace, operation: &Operation) -> io::Result<bool> {
    let (offset, bytes, needed) = match operation {
        Operation::Read { offset, buffer } => (*offset, buffer.len() as u64, true),
        Operation::Write { offset, buffer } => (*offset, buffer.len() as u64, true),
        Operation::Discard { offset, bytes } => {
            (*offset, *bytes, namespace.deallocate_sectors_max > 0 && *bytes > 0)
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
        let Commands { entries, ready, depth, .. } = &mut self.commands;
        if entries.len() == *depth {
            return Err(request);
        }
        ready.push_back(entries.insert(Entry {
            request,
            sent_at: None,
            discarded_bytes: 0,
            retries: 0,
            paused_for: Duration::ZERO,
            losses: 0,
        }));
        Ok(())
    }

    fn poll(&mut self, done: &mut Vec<Completion>) {
        let (commands, link) = (&mut self.commands, &self.monitor.link);
        // Over TCP a poll is a system call, which an idle queue can do without.
        if commands.entries.is_empty() {
            return;
        }
        let mut pair = self.port.pair.lock();
        let id = pair.as_ref().map_or(0, |pair| pair.id);
        if id != commands.pair {
            commands.change_pair(id, done);
        }
        match &mut *pair {
            Some(_) if commands.is_lost => {}
            Some(pair) => {
                if let Err(loss) = commands.drive(pair, link.timeout, done) {
                    commands.is_lost = true;
                    self.monitor.report(loss);
                }
            }
            None => {
                let has_failed = link.failure().is_some();
                let is_read =
                    |entry: &Entry| matches!(entry.request.operation, Operation::Read { .. });
                commands.fail_if(|entry| has_failed || is_read(entry), || link.absence(), done);
            }
        }
    }

    /// Completions raise no interrupt, so a core may sleep only when none is due. The link rings
    /// when it takes a pair away, brings one, or fails.
    fn arm(&mut self) -> bool {
        let Commands { entries, pair, is_lost, .. } = &self.commands;
        let is_read =
            |(_, entry): (usize, &Entry)| matches!(entry.request.operation, Operation::Read { .. });
        entries.is_empty()
            || *is_lost
            || (*pair == 0
                && self.monitor.link.failure().is_none()
                && self.port.pair.lock().is_none()
                && !entries.iter().any(is_read))
    }

    fn abandon(&mut self) {
        self.fail(Loss::lasting(io::ErrorKind::Other, "it has been given up"));
    }
}

impl Drop for SpdkQueue {
    fn drop(&mut self) {
        let mut done = Vec::new();
        while !self.commands.entries.is_empty() && self.port.pair.lock().is_some() {
            self.poll(&mut done);
        }
        self.monitor.link.close_port(&self.port);
    }
}
