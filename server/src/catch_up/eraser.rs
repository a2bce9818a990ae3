//! Gives up the record of changes in a run that does not keep it. It would otherwise seem whole to a
//! peer later, and take room meanwhile.

use std::ops::Range;
use std::task::{Poll, ready};

use windrow_engine::nonblocking::Worker;

use super::reopening::Reopening;
use super::stored::{State, StateReader};
use crate::storage::reserved::{Key, Writer};

const PAGES_PER_TURN: usize = 64;

enum Phase {
    Reading(StateReader),
    Reopening(Reopening),
    /// The state that gives the record up is on its way to the device.
    Marking(State),
    Deleting(State, Range<u64>),
    Ending,
}

/// It runs on core 0.
pub struct Eraser {
    phase: Phase,
    writer: Writer,
}

impl Eraser {
    pub fn new() -> Self {
        Self { phase: Phase::Reading(StateReader::default()), writer: Writer::default() }
    }

    /// Takes one step, unless that must wait for the engine. Returns whether there are more.
    pub fn poll(&mut self, worker: &Worker) -> Poll<bool> {
        if !self.writer.poll(worker) {
            return Poll::Pending;
        }
        self.phase = match &mut self.phase {
            Phase::Reading(reader) => match ready!(reader.poll(worker)) {
                Some(state) if state.record != 0 || state.first < state.settled => {
                    Phase::Reopening(Reopening::new(state))
                }
                _ => return Poll::Ready(false),
            },
            Phase::Reopening(reopening) => {
                ready!(reopening.poll(worker));
                tracing::info!("erasing the record of changes, as this run does not catch up");
                let State { writes, first, settled, stamp, .. } = reopening.state;
                let mut state = State { writes, first, settled, stamp, ..State::default() };
                state.save(&mut self.writer);
                Phase::Marking(state)
            }
            Phase::Marking(state) => {
                worker.hasten(&self.writer.barrier);
                // A drive that has failed takes no changes either.
                let _ = ready!(worker.reached(&mut self.writer.barrier));
                (0..=u8::MAX).for_each(|slot| self.writer.delete(Key::Slot(slot)));
                Phase::Deleting(state.clone(), state.first..state.settled)
            }
            Phase::Deleting(state, pages) if pages.is_empty() => {
                state.first = state.settled;
                state.save(&mut self.writer);
                Phase::Ending
            }
            Phase::Deleting(_, pages) => {
                pages.take(PAGES_PER_TURN).for_each(|page| self.writer.delete(Key::Page(page)));
                return Poll::Ready(true);
            }
            Phase::Ending => return Poll::Ready(false),
        };
        Poll::Ready(true)
    }
}
