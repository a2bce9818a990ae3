//! Core 0's part in the dashboard's history: reading it from the store, and writing it there.

use windrow_engine::nonblocking::{Events, Now, Worker};

use super::Core;
use crate::net::Net;

/// How long a stop or an upgrade waits for the last periods to be written.
const CLOSING_US: u64 = 50_000;

impl<N: Net> Core<'_, N> {
    /// Returns whether all that is due has been written.
    #[inline]
    pub(super) fn keep_history(&mut self, worker: &Worker) -> bool {
        let (Some(archivist), Some(history)) = (&mut self.archivist, &self.instance.history) else {
            return true;
        };
        !worker.is_ready() || archivist.poll(history, &self.instance.store, worker)
    }

    pub(super) fn close_history(&mut self, worker: &mut Worker) {
        self.instance.history.iter().filter(|_| self.number == 0).for_each(|it| it.ask_to_save());
        while !self.keep_history(worker) && Now::read().monotonic_us() < self.now_us + CLOSING_US {
            worker.poll(Now::read(), &mut Events::default());
        }
    }
}
