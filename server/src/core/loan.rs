//! The memory that a core borrows from the hot cache, to cover what its parked connections hold.

use windrow_engine::nonblocking::Store;

use crate::net::buffers::Budget;
use crate::process::heap;

const STEP_BYTES: usize = 1 << 20;
/// A loan shrinks only to the most that was needed in this time, as the hot cache loses values with
/// each new one.
const REVIEW_PERIOD_US: u64 = 1_000_000;

#[derive(Default)]
pub(super) struct Loan {
    bytes: usize,
    /// The most that was asked for since the last review.
    asked_bytes: usize,
    reviewed_at_us: u64,
}

impl Loan {
    pub fn is_open(&self) -> bool {
        self.bytes > 0
    }

    pub fn adjust(&mut self, budget: &mut Budget, store: &Store, now_us: u64) {
        let excess_bytes = budget.parked_bytes().saturating_sub(budget.own_bytes() / 8);
        let wanted_bytes = excess_bytes.next_multiple_of(STEP_BYTES);
        if wanted_bytes > self.asked_bytes {
            self.asked_bytes = wanted_bytes;
            if wanted_bytes > self.bytes {
                self.resize(wanted_bytes, budget, store);
            }
        }
        if now_us >= self.reviewed_at_us + REVIEW_PERIOD_US {
            let asked_bytes = std::mem::replace(&mut self.asked_bytes, 0);
            self.reviewed_at_us = now_us;
            if asked_bytes < self.bytes {
                heap::trim();
            }
            if self.is_open() {
                self.resize(asked_bytes, budget, store);
            }
        }
    }

    fn resize(&mut self, wanted_bytes: usize, budget: &mut Budget, store: &Store) {
        self.bytes = store.resize_loan(self.bytes, wanted_bytes);
        budget.set_loan(self.bytes);
    }
}
