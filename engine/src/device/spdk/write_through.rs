//! Makes a write over TCP end only once it is durable.
//!
//! A target whose connection is lost may have crashed, and forgotten all that was not flushed. Here
//! every such write still has its buffer, and is sent again on the next connection. So the drive
//! comes back with all that the engine was told had been written, and the index stays true.
//!
//! Writes that end together share a flush. Force Unit Access would save that, but not every target
//! heeds it. They also wait for `witness.rs` to show that they have reached the right volume.

use std::collections::VecDeque;

use super::queue::SpdkQueue;
use super::witness::Witness;
use crate::device::{Completion, Operation, Queue, Request};

/// The engine's tags are small numbers.
const OWN_FLUSH: u64 = u64::MAX;
const OWN_READ: u64 = u64::MAX - 1;

pub(super) struct WriteThrough {
    inner: SpdkQueue,
    /// All requests but reads that have not been handed back.
    changes: usize,
    /// Writes that no flush has been sent for, and those that one has, each with the inner queue's
    /// count of cache losses just before it ended.
    unflushed: Vec<(u64, Request)>,
    flushing: Vec<(u64, Request)>,
    /// The result of that flush, while the witness has yet to answer.
    flushed: Option<std::io::Result<()>>,
    witness: Witness,
    to_repeat: VecDeque<Request>,
    ended: Vec<Completion>,
}

impl WriteThrough {
    pub fn new(inner: SpdkQueue) -> std::io::Result<Self> {
        Ok(Self {
            witness: Witness::new(OWN_READ, inner.link().namespace.sector_bytes)?,
            inner,
            changes: 0,
            unflushed: Vec::new(),
            flushing: Vec::new(),
            flushed: None,
            to_repeat: VecDeque::new(),
            ended: Vec::new(),
        })
    }

    fn end_flush(&mut self, result: &std::io::Result<()>, done: &mut Vec<Completion>) {
        for (cache_losses, request) in self.flushing.drain(..) {
            if result.is_ok() && cache_losses != self.inner.cache_losses() {
                self.to_repeat.push_back(request);
                continue;
            }
            self.inner.link().label.note(&request.operation, result.is_ok());
            self.changes -= 1;
            let copy =
                |cause: &std::io::Error| std::io::Error::new(cause.kind(), cause.to_string());
            done.push(Completion { request, result: result.as_ref().copied().map_err(copy) });
        }
    }
}

impl Queue for WriteThrough {
    fn submit(&mut self, request: Request) -> Result<(), Request> {
        if matches!(request.operation, Operation::Read { .. }) {
            return self.inner.submit(request);
        }
        // Changes wait out a lost connection, and reads must still find room to be turned away.
        if self.changes >= self.inner.depth().div_ceil(2) {
            return Err(request);
        }
        self.inner.link().label.note(&request.operation, false);
        self.inner.submit(request).inspect(|()| self.changes += 1)
    }

    fn poll(&mut self, done: &mut Vec<Completion>) {
        let mut ended = std::mem::take(&mut self.ended);
        let cache_losses = self.inner.cache_losses();
        self.inner.poll(&mut ended);
        for completion in ended.drain(..) {
            match (&completion.request.operation, &completion.result) {
                _ if completion.request.tag == OWN_FLUSH => self.flushed = Some(completion.result),
                _ if completion.request.tag == OWN_READ => {
                    self.witness.receive(completion, &self.inner);
                }
                (Operation::Write { .. }, Ok(())) => {
                    self.unflushed.push((cache_losses, completion.request));
                }
                (operation, _) => {
                    self.changes -= usize::from(!matches!(operation, Operation::Read { .. }));
                    done.push(completion);
                }
            }
        }
        self.ended = ended;
        self.witness.send(&mut self.inner);
        if let Some(answer) = self.witness.answer()
            && let Some(flushed) = self.flushed.take()
        {
            self.end_flush(&flushed.and(answer), done);
        }
        let flush = Request { tag: OWN_FLUSH, operation: Operation::Flush };
        if self.flushing.is_empty()
            && !self.unflushed.is_empty()
            && self.inner.submit(flush).is_ok()
        {
            std::mem::swap(&mut self.unflushed, &mut self.flushing);
            self.witness.ask();
            self.witness.send(&mut self.inner);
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
