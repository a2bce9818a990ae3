//! Waiting until changes are durable.

use std::task::Poll;

use crate::ops::refusal::Refusal;
use crate::state::store::StoreState;

/// What must be durable before some changes may be acknowledged.
#[derive(Debug, Default)]
pub struct Barrier {
    /// The group commit to wait for, by drive.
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
        self.rounds[drive] = round.max(self.rounds[drive]);
    }

    /// Adds every change that any core has made so far.
    pub(crate) fn add_all(&mut self, store: &StoreState) {
        for (number, drive) in store.drives().iter().enumerate() {
            drive.partitions().iter().for_each(|partition| partition.lock().settle_next_round());
            self.add(number, drive.group_commit().ask_for_flush(u64::MAX));
        }
    }

    pub(crate) fn hasten(&self, store: &StoreState) {
        let rounds = store.drives().iter().zip(&self.rounds);
        rounds.for_each(|(drive, &round)| drive.group_commit().hasten(round));
    }

    pub(crate) fn poll(&mut self, store: &StoreState) -> Poll<Result<(), Refusal>> {
        let mut behind = store
            .drives()
            .iter()
            .zip(&self.rounds)
            .filter(|(drive, round)| !drive.group_commit().has_finished(**round));
        let outcome = match behind.next() {
            None => Ok(()),
            Some((drive, _)) if !drive.service().is_up() => Err(Refusal::Failed),
            Some(_) => return Poll::Pending,
        };
        self.rounds.clear();
        Poll::Ready(outcome)
    }
}
