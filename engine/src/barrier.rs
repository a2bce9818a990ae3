//! Waiting until changes are durable.

use std::task::Poll;

use crate::refusal::Refusal;
use crate::shared::Shared;
use crate::worker::Worker;

/// What must be durable before some changes may be acknowledged.
#[derive(Debug, Default)]
pub struct Barrier {
    /// The round to wait for, by drive.
    rounds: Vec<u64>,
}

impl Barrier {
    /// Whether there is nothing to wait for.
    pub fn is_empty(&self) -> bool {
        self.rounds.is_empty()
    }

    pub(crate) fn add(&mut self, drive: usize, round: u64) {
        if self.rounds.len() <= drive {
            self.rounds.resize(drive + 1, 0);
        }
        self.rounds[drive] = round;
    }

    pub(crate) fn poll(&mut self, store: &Shared) -> Poll<Result<(), Refusal>> {
        let mut behind = store
            .drives
            .iter()
            .zip(&self.rounds)
            .filter(|(drive, round)| !drive.rounds.has_finished(**round));
        let outcome = match behind.next() {
            None => Ok(()),
            Some((drive, _)) if !drive.service.is_up() => Err(Refusal::Failed),
            Some(_) => return Poll::Pending,
        };
        self.rounds.clear();
        Poll::Ready(outcome)
    }
}

impl Worker {
    /// Adds to `barrier` every change that any core has made so far, whatever the durability.
    pub fn flush(&self, barrier: &mut Barrier) {
        for (number, drive) in self.turn.store.drives.iter().enumerate() {
            barrier.add(number, drive.rounds.ask_for_flush(u64::MAX));
            drive.writer_bell.ring();
        }
    }

    /// Whether the changes behind `barrier` may be acknowledged. If so, or if they never may, it
    /// is emptied. Otherwise ask again when [`Events::retry`](crate::Events::retry) is set.
    pub fn reached(&self, barrier: &mut Barrier) -> Poll<Result<(), Refusal>> {
        let outcome = barrier.poll(&self.turn.store);
        if outcome.is_pending() {
            self.turn.expect_progress();
        }
        outcome
    }
}
