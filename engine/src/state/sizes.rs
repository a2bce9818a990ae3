//! How many items there are of each size.

use serde::{Deserialize, Serialize};

/// Steps are this wide at least, and otherwise an eighth of the power of two below them.
const STEP_BYTES_MIN: u32 = 32;
const STEPS_PER_DOUBLING: u32 = 8;
const STEPS: usize = step_of(u32::MAX) + 1;

/// A histogram of the log space that items take.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Sizes(Box<[u64]>);

impl Default for Sizes {
    fn default() -> Self {
        Self([0; STEPS].into())
    }
}

impl Sizes {
    /// The largest size in each step that has items, and their count, from small to large.
    pub fn counts(&self) -> impl Iterator<Item = (u64, u64)> {
        let steps = self.0.iter().enumerate().filter(|&(_, &count)| count > 0);
        steps.map(|(step, &count)| (end_of(step as u32), count))
    }

    pub(crate) fn add(&mut self, size_bytes: u32, items: u64) {
        self.0[step_of(size_bytes)] += items;
    }

    /// Saturates, because an unreadable record is subtracted with an estimated size.
    pub(crate) fn remove(&mut self, size_bytes: u32, items: u64) {
        let count = &mut self.0[step_of(size_bytes)];
        *count = count.saturating_sub(items);
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(count, more)| *count += more);
    }
}

const fn step_of(size_bytes: u32) -> usize {
    let units = size_bytes.saturating_sub(1) / STEP_BYTES_MIN;
    let doublings = ((units / STEPS_PER_DOUBLING) | 1).ilog2();
    (doublings * STEPS_PER_DOUBLING + (units >> doublings)) as usize
}

fn end_of(step: u32) -> u64 {
    let doublings = (step / STEPS_PER_DOUBLING).saturating_sub(1);
    u64::from((step - doublings * STEPS_PER_DOUBLING + 1) * STEP_BYTES_MIN) << doublings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_leave_no_gaps_and_are_narrow() {
        for step in 1..STEPS as u32 - 1 {
            let (after, end) = (end_of(step - 1), end_of(step));
            assert_eq!([after as u32 + 1, end as u32].map(step_of), [step as usize; 2]);
            assert!(end - after <= (after / 8).max(32));
        }
    }
}
