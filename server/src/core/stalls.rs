//! Finds the clients that hold memory and make no progress.

use std::collections::HashMap;

/// How long such a client is left alone, even if others need its memory.
const STALL_US: u64 = 20_000_000;

/// Numbers of which one changes whenever the client sends or reads anything.
pub(super) type Progress = [u64; 3];

/// By connection id: the progress that was last seen, and since when.
#[derive(Default)]
pub(super) struct Stalls(HashMap<usize, (Progress, u64)>);

impl Stalls {
    pub fn is_stalled(&mut self, id: usize, progress: Progress, now_us: u64) -> bool {
        let (seen, since_us) = self.0.entry(id).or_insert((progress, now_us));
        if std::mem::replace(seen, progress) != progress {
            *since_us = now_us;
        }
        now_us >= *since_us + STALL_US
    }

    pub fn forget(&mut self, id: usize) {
        self.0.remove(&id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_now_and_then_is_progress_and_a_new_connection_starts_afresh() {
        let mut stalls = Stalls::default();
        for second in 0..100 {
            let now_us = second * 1_000_000;
            assert!(!stalls.is_stalled(0, [0, second / 19, 0], now_us));
            assert_eq!(stalls.is_stalled(1, [7, 0, 0], now_us), second >= 20);
        }
        stalls.forget(1);
        assert!(!stalls.is_stalled(1, [7, 0, 0], 100_000_000));
    }
}
