//! Finds the writes that a target has lost behind the kernel's back.
//!
//! The kernel reconnects to a target that has crashed, sends the pending flush again, and reports
//! success. It tells nobody that the writes before that flush are gone. But a crash and a new
//! connection take time. So a flush that ends soon after its writes began has covered them, and
//! after any other flush they are read back and compared.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Label, READ_BACK_TAG, TargetQueue};
use crate::device::{
    BUFFER_BYTES_MAX, Buffer, Completion, Operation, Pool, Queue, Region, Request, is_media_error,
};

/// No target crashes, starts and is connected to again in less. Linux's NVMe driver alone waits a
/// second or more before it reconnects.
pub(in crate::device) const RESTART_TIME_MIN: Duration = Duration::from_millis(50);
/// A target that loses writes at so many flushes in a row is not merely restarting.
const LOSSES_IN_A_ROW_MAX: u32 = 5;

pub(in crate::device) struct ReadBack {
    inner: Box<dyn Queue>,
    depth: usize,
    label: Arc<Label>,
    /// Whether the target has anything to lose. If not, its flushes end here.
    volatile_cache: bool,
    restart_time_min: Duration,
    pool: Arc<Pool>,
    /// The tag of each write in flight, and when it was submitted.
    writing: Vec<(u64, Instant)>,
    /// The writes that have ended since the last flush was submitted.
    unflushed: Vec<Written>,
    flush: Option<Flush>,
    cache_losses: u64,
    losses_in_a_row: u32,
    ended: Vec<Completion>,
}

struct Written {
    offset: u64,
    buffer: Arc<Buffer>,
    submitted_at: Instant,
}

/// The one flush that has been taken and not handed back.
struct Flush {
    /// None while the kernel has it.
    completion: Option<Completion>,
    /// The writes that it covers, until they are read back.
    unread: Vec<Written>,
    reading: Vec<Written>,
    has_lost_writes: bool,
}

impl ReadBack {
    /// `inner` takes `depth` requests at once.
    pub fn new(
        inner: Box<dyn Queue>,
        depth: usize,
        label: Arc<Label>,
        volatile_cache: bool,
        restart_time_min: Duration,
    ) -> io::Result<Self> {
        Ok(Self {
            inner,
            depth,
            label,
            volatile_cache,
            restart_time_min,
            pool: Pool::new(Region::anonymous(BUFFER_BYTES_MAX)?),
            writing: Vec::new(),
            unflushed: Vec::new(),
            flush: None,
            cache_losses: 0,
            losses_in_a_row: 0,
            ended: Vec::new(),
        })
    }

    fn submit_flush(&mut self, request: Request) -> Result<(), Request> {
        let completion = match self.volatile_cache {
            _ if self.flush.is_some() => return Err(request),
            true => self.inner.submit(request).map(|()| None)?,
            false => Some(Completion { request, result: Ok(()) }),
        };
        let unread = std::mem::take(&mut self.unflushed);
        self.flush =
            Some(Flush { completion, unread, reading: Vec::new(), has_lost_writes: false });
        Ok(())
    }

    fn receive(&mut self, completion: Completion, done: &mut Vec<Completion>) {
        let Completion { request: Request { tag, operation }, result } = &completion;
        match (operation, &mut self.flush) {
            (Operation::Flush, Some(flush)) => {
                let is_in_doubt = |write: &Written| {
                    result.is_ok() && write.submitted_at.elapsed() >= self.restart_time_min
                };
                flush.unread.retain(is_in_doubt);
                flush.completion = Some(completion);
                return;
            }
            (Operation::Read { offset, buffer }, Some(flush)) if *tag == READ_BACK_TAG => {
                let place = flush.reading.iter().position(|write| {
                    write.offset == *offset && write.buffer.len() == buffer.len()
                });
                let write = flush.reading.swap_remove(place.expect("it was asked for"));
                flush.has_lost_writes |= result.is_err() || **buffer != **write.buffer;
                return;
            }
            (Operation::Write { offset, buffer }, _) if self.volatile_cache => {
                let place = self.writing.iter().position(|(other, _)| other == tag);
                let (_, submitted_at) = self.writing.swap_remove(place.expect("it was submitted"));
                if result.is_ok() {
                    let (offset, buffer) = (*offset, Arc::clone(buffer));
                    self.unflushed.push(Written { offset, buffer, submitted_at });
                }
            }
            _ => {}
        }
        done.push(completion);
    }

    /// Reads back as much as there is room for, and returns the flush once all has been compared.
    fn advance_flush(&mut self) -> Option<Completion> {
        let flush = self.flush.as_mut().filter(|flush| flush.completion.is_some())?;
        while let Some(write) = flush.unread.last() {
            let buffer = self.pool.take(write.buffer.len())?;
            let operation = Operation::Read { offset: write.offset, buffer };
            self.inner.submit(Request { tag: READ_BACK_TAG, operation }).ok()?;
            flush.reading.extend(flush.unread.pop());
        }
        let flush = self.flush.take_if(|flush| flush.reading.is_empty())?;
        let mut completion = flush.completion?;
        self.cache_losses += u64::from(flush.has_lost_writes);
        self.losses_in_a_row = if flush.has_lost_writes { self.losses_in_a_row + 1 } else { 0 };
        if self.losses_in_a_row >= LOSSES_IN_A_ROW_MAX {
            completion.result = Err(io::Error::other("its target keeps losing flushed writes"));
        }
        Some(completion)
    }
}

impl Queue for ReadBack {
    fn submit(&mut self, request: Request) -> Result<(), Request> {
        match request.operation {
            Operation::Flush => self.submit_flush(request),
            Operation::Write { .. } if self.volatile_cache => {
                let write = (request.tag, Instant::now());
                self.inner.submit(request).inspect(|()| self.writing.push(write))
            }
            _ => self.inner.submit(request),
        }
    }

    fn poll(&mut self, done: &mut Vec<Completion>) {
        let mut ended = std::mem::take(&mut self.ended);
        self.inner.poll(&mut ended);
        ended.drain(..).for_each(|completion| self.receive(completion, done));
        self.ended = ended;
        done.extend(self.advance_flush());
    }

    fn arm(&mut self) -> bool {
        (self.volatile_cache || self.flush.is_none()) && self.inner.arm()
    }

    fn abandon(&mut self) {
        self.inner.abandon();
    }
}

impl TargetQueue for ReadBack {
    fn depth(&self) -> usize {
        self.depth
    }

    fn label(&self) -> &Label {
        &self.label
    }

    fn cache_losses(&self) -> u64 {
        self.cache_losses
    }

    /// The kernel retries what may pass. It fails a read when it finds that the volume has changed.
    fn is_harmless(&self, read_error: &io::Error) -> bool {
        is_media_error(read_error)
    }
}
