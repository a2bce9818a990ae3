//! Replies on their way out.
//!
//! ```text
//! filling ──► held, until its barrier is reached ──► with the network
//! ```
//!
//! A barrier is the set of writes that must be durable before a reply may be sent. New replies
//! gather apart from the held ones, so a client that never pauses cannot keep extending the barrier
//! that it waits for.

use std::mem::take;
use std::task::Poll;

use windrow_engine::nonblocking::{Barrier, Refusal, Worker};

use super::BufferPool;

const USUAL_BYTES_MAX: usize = 80 << 10;

#[derive(Default)]
pub struct Output {
    pub filling: Vec<u8>,
    /// The writes that must be durable before `filling` is sent. A `noreply` change delays the next
    /// reply.
    pub barrier: Barrier,
    /// The same for the record of changes: the round that must have finished.
    pub round: u64,
    /// Where a reply starts in `filling` that may still be retracted. Nothing of `filling` is sent
    /// meanwhile, which keeps the offset valid.
    withheld_from: Option<usize>,
    held: Vec<u8>,
    held_barrier: Barrier,
    held_round: u64,
    /// The capacity of the buffer that is being sent, or 0 if there is none.
    sending_bytes: usize,
    /// The length of the last buffer sent, which predicts the length of the next.
    usual_bytes: usize,
}

impl Output {
    /// How many bytes of replies have not been handed to the network.
    pub fn backlog_bytes(&self) -> usize {
        self.filling.len() + self.held.len()
    }

    /// Makes room for `more` bytes of replies.
    #[inline]
    pub fn reserve(&mut self, more: usize, buffers: &mut BufferPool) {
        if self.filling.capacity() - self.filling.len() < more {
            self.enlarge(more, buffers);
        }
    }

    fn enlarge(&mut self, more: usize, buffers: &mut BufferPool) {
        let is_new = self.filling.capacity() == 0 && !buffers.budget.is_tight();
        let likely = if is_new { self.usual_bytes.min(USUAL_BYTES_MAX) } else { 0 };
        buffers.reserve(&mut self.filling, more.max(likely));
    }

    /// Under TLS, what is being sent is held a second time, encrypted.
    pub fn capacity(&self, uses_tls: bool) -> usize {
        self.filling.capacity() + self.held.capacity() + (self.sending_bytes << u8::from(uses_tls))
    }

    /// Keeps what is written from now on from being sent, until it is confirmed or retracted.
    pub fn withhold(&mut self) {
        self.withheld_from = Some(self.filling.len());
    }

    pub fn is_withholding(&self) -> bool {
        self.withheld_from.is_some()
    }

    pub fn confirm(&mut self) {
        self.withheld_from = None;
    }

    /// Removes the withheld reply. Returns false if the reply was not withheld, in which case part
    /// of it may have been sent.
    pub fn retract(&mut self) -> bool {
        self.withheld_from.take().map(|start| self.filling.truncate(start)).is_some()
    }

    pub fn is_sending(&self) -> bool {
        self.sending_bytes > 0
    }

    pub fn is_empty(&self) -> bool {
        self.backlog_bytes() == 0 && !self.is_sending()
    }

    /// The next buffer for the network, if there is one. It is pending while it waits for the
    /// device, and an error if what it acknowledges will never be durable. `finished_round` is that
    /// of the record of changes.
    pub fn next(
        &mut self,
        worker: &Worker,
        finished_round: u64,
    ) -> Poll<Result<Option<Vec<u8>>, Refusal>> {
        if self.is_sending() {
            return Poll::Ready(Ok(None));
        }
        if self.held.is_empty() {
            if self.filling.is_empty() || self.is_withholding() {
                return Poll::Ready(Ok(None));
            }
            self.held = take(&mut self.filling);
            std::mem::swap(&mut self.barrier, &mut self.held_barrier);
            self.held_round = self.round;
        }
        if self.held_round > finished_round {
            return Poll::Pending;
        }
        if !self.held_barrier.is_empty() {
            std::task::ready!(worker.reached(&mut self.held_barrier))?;
        }
        (self.sending_bytes, self.usual_bytes) = (self.held.capacity(), self.held.len());
        Poll::Ready(Ok(Some(take(&mut self.held))))
    }

    pub fn sent(&mut self) {
        self.sending_bytes = 0;
    }

    pub fn release(&mut self, buffers: &mut BufferPool) {
        if self.filling.is_empty() {
            buffers.recycle(take(&mut self.filling));
        }
    }
}
