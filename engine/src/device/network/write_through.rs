//! Makes a write to a target end only once it is durable.
//!
//! A target whose connection is lost may have crashed, and forgotten all that was not flushed. Here
//! every such write still has its buffer, and is sent again on the next connection. So the drive
//! comes back with all that the engine was told had been written, and the index stays true.
//!
//! Writes that end together share a flush. Force Unit Access would save that, but SPDK's target, for
//! one, ignores it. They also wait for `witness.rs` to show that they have reached the right volume.

use std::collections::VecDeque;

use super::witness::Witness;
use super::{FLUSH_TAG, TargetQueue, WITNESS_TAG};
use crate::device::{Completion, Operation, Queue, Request};

pub(in crate::device) struct WriteThrough<Q> {
    inner: Q,
    /// All requests but reads that have not been handed back.
    changes: usize,
    /// Writes that no flush has been sent for, and those that one has, each with the inner queue's
    /// count of cache losses just before it ended.
    unflushed: Vec<(u64, Request)>,
    flushing: Vec<(u64, Request)>,
    /// The result of that flush, while the witness has yet to answer.
    flushed: Option<std::io::Result<()>>,
    witness: Witness,
    /// The count of cache losses when the witness was last asked.
    witnessed_losses: u64,
    to_repeat: VecDeque<Request>,
    ended: Vec<Completion>,
}

impl<Q: TargetQueue> WriteThrough<Q> {
    pub fn new(inner: Q, sector_bytes: u32) -> std::io::Result<Self> {
        Ok(Self {
            witness: Witness::new(sector_bytes)?,
            witnessed_losses: 0,
            inner,
            changes: 0,
            unflushed: Vec::new(),
            flushing: Vec::new(),
            flushed: None,
            to_repeat: VecDeque::new(),
            ended: Vec::new(),
        })
    }

    fn ask_witness(&mut self) {
        self.witnessed_losses = self.inner.cache_losses();
        self.witness.ask();
        self.witness.send(&mut self.inner);
    }

    fn end_flush(&mut self, result: &std::io::Result<()>, done: &mut Vec<Completion>) {
        for (cache_losses, request) in self.flushing.drain(..) {
            if result.is_ok() && cache_losses != self.inner.cache_losses() {
                self.to_repeat.push_back(request);
                continue;
            }
            self.inner.label().note(&request.operation, result.is_ok());
            self.changes -= 1;
            let copy =
                |cause: &std::io::Error| std::io::Error::new(cause.kind(), cause.to_string());
            done.push(Completion { request, result: result.as_ref().copied().map_err(copy) });
        }
    }
}

impl<Q: TargetQueue> Queue for WriteThrough<Q> {
    fn submit(&mut self, request: Request) -> Result<(), Request> {
        if matches!(request.operation, Operation::Read { .. }) {
            return self.inner.submit(request);
        }
        // Changes wait out a lost connection, and reads must still find room to be turned away.
        if self.changes >= self.inner.depth().div_ceil(2) {
            return Err(request);
        }
        self.inner.label().note(&request.operation, false);
        self.inner.submit(request).inspect(|()| self.changes += 1)
    }

    fn poll(&mut self, done: &mut Vec<Completion>) {
        let mut ended = std::mem::take(&mut self.ended);
        let cache_losses = self.inner.cache_losses();
        self.inner.poll(&mut ended);
        for completion in ended.drain(..) {
            match (&completion.request.operation, &completion.result) {
                _ if completion.request.tag == FLUSH_TAG => self.flushed = Some(completion.result),
                _ if completion.request.tag == WITNESS_TAG => {
                    self.witness.receive(completion, &self.inner);
                }
                (Operation::Write { .. }, Ok(())) => {
                    self.unflushed.push((cache_losses, completion.request));
                }
                (read @ Operation::Read { .. }, result) => {
                    self.inner.label().note(read, result.is_ok());
                    done.push(completion);
                }
                _ => {
                    self.changes -= 1;
                    done.push(completion);
                }
            }
        }
        self.ended = ended;
        self.witness.send(&mut self.inner);
        // Another host may have taken the volume in the outage, and must not be written over.
        if self.flushed.is_some()
            && self.witness.answer().is_some()
            && self.witnessed_losses != self.inner.cache_losses()
        {
            self.ask_witness();
        }
        if let Some(answer) = self.witness.answer()
            && let Some(flushed) = self.flushed.take()
        {
            self.end_flush(&flushed.and(answer), done);
        }
        let flush = Request { tag: FLUSH_TAG, operation: Operation::Flush };
        if self.flushing.is_empty()
            && !self.unflushed.is_empty()
            && self.inner.submit(flush).is_ok()
        {
            std::mem::swap(&mut self.unflushed, &mut self.flushing);
            self.ask_witness();
        }
        while let Some(request) = self.to_repeat.pop_front() {
            if let Err(request) = self.inner.submit(request) {
                return self.to_repeat.push_front(request);
            }
        }
    }

    fn arm(&mut self) -> bool {
        self.inner.arm()
    }

    fn abandon(&mut self) {
        self.inner.abandon();
    }
}
