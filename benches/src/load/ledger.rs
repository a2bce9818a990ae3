//! Which versions of each key a get may rightly return.
//!
//! Sets of one key that overlap in time may take effect in any order. So they form a *burst*, and
//! once one of them is acknowledged, every version from before the burst is stale. A set that
//! overlaps no other is a burst of its own, and the check is then exact.

pub(super) struct Ledger(Vec<Entry>);

/// Versions start at 1.
#[derive(Clone, Copy, Default)]
struct Entry {
    newest: u32,
    floor: u32,
    burst_start: u32,
    sets_in_flight: u32,
}

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Right,
    Older,
    Wrong,
}

impl Ledger {
    pub fn new(keys: u32) -> Self {
        Self(vec![Entry::default(); keys as usize])
    }

    /// The version that a new set is to store.
    pub fn begin_set(&mut self, key: u32) -> u32 {
        let entry = &mut self.0[key as usize];
        entry.newest += 1;
        if entry.sets_in_flight == 0 {
            entry.burst_start = entry.newest;
        }
        entry.sets_in_flight += 1;
        entry.newest
    }

    pub fn acknowledge_set(&mut self, key: u32) {
        let entry = &mut self.0[key as usize];
        entry.floor = entry.burst_start;
        entry.sets_in_flight -= 1;
    }

    /// Gives up on every set in flight. Each may or may not have taken effect.
    pub fn abandon_sets(&mut self) {
        self.0.iter_mut().for_each(|entry| entry.sets_in_flight = 0);
    }

    /// The oldest version that a get sent now may return. A get must also see a set that is ahead
    /// of it on its own connection, acknowledged or not.
    pub fn floor(&self, key: u32, follows_set: impl FnOnce() -> bool) -> u32 {
        let entry = &self.0[key as usize];
        if entry.sets_in_flight > 0 && follows_set() { entry.burst_start } else { entry.floor }
    }

    /// Judges an intact value, for a get that was sent with `floor`.
    pub fn judge(&self, key: u32, floor: u32, version: u32) -> Verdict {
        if version < floor {
            Verdict::Older
        } else if floor > 0 && version > self.0[key as usize].newest {
            // Until this ledger has stored a key, it may hold any version from another process.
            Verdict::Wrong
        } else {
            Verdict::Right
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Older, Right, Wrong};
    use super::*;

    /// The verdicts on versions 1 to 4 of key 0, for a get sent now.
    fn verdicts(ledger: &Ledger, follows_set: bool) -> [Verdict; 4] {
        let floor = ledger.floor(0, || follows_set);
        [1, 2, 3, 4].map(|version| ledger.judge(0, floor, version))
    }

    fn stored_once() -> Ledger {
        let mut ledger = Ledger::new(1);
        ledger.begin_set(0);
        ledger.acknowledge_set(0);
        ledger
    }

    #[test]
    fn a_set_binds_its_own_connection_at_once_and_others_when_acknowledged() {
        let mut ledger = stored_once();
        ledger.begin_set(0);
        assert_eq!(verdicts(&ledger, false), [Right, Right, Wrong, Wrong]);
        assert_eq!(verdicts(&ledger, true), [Older, Right, Wrong, Wrong]);
        ledger.acknowledge_set(0);
        assert_eq!(verdicts(&ledger, false), [Older, Right, Wrong, Wrong]);
    }

    #[test]
    fn either_of_two_overlapping_sets_may_win() {
        let mut ledger = stored_once();
        ledger.begin_set(0);
        ledger.begin_set(0);
        ledger.acknowledge_set(0);
        ledger.acknowledge_set(0);
        assert_eq!(verdicts(&ledger, false), [Older, Right, Right, Wrong]);
    }

    #[test]
    fn an_abandoned_set_is_in_doubt_until_the_next() {
        let mut ledger = stored_once();
        ledger.begin_set(0);
        ledger.abandon_sets();
        assert_eq!(verdicts(&ledger, false), [Right, Right, Wrong, Wrong]);
        ledger.begin_set(0);
        ledger.acknowledge_set(0);
        assert_eq!(verdicts(&ledger, false), [Older, Older, Right, Wrong]);
    }
}
