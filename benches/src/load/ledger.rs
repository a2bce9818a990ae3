//! Which versions of each key a get may rightly return.
//!
//! Changes of one key that overlap in time may take effect in any order. So they form a *burst*,
//! and once one of them has taken effect, every version from before the burst is stale. A change
//! that overlaps no other is a burst of its own, and the check is then exact. A delete is a change
//! whose version no value has.

use std::ops::Range;

/// An entry for each of a dataset's keys.
pub(super) struct Ledgers(Vec<Entry>);

/// The entries of one thread's keys.
pub(super) struct Ledger<'a> {
    first: u32,
    entries: &'a mut [Entry],
}

/// Versions start at 1.
#[derive(Clone, Copy, Default)]
struct Entry {
    newest: u32,
    floor: u32,
    burst_start: u32,
    changes_in_flight: u32,
}

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Right,
    Older,
    Wrong,
}

impl Ledgers {
    pub fn new(keys: u32) -> Self {
        Self(vec![Entry::default(); keys as usize])
    }

    /// A ledger for each of some ascending ranges of keys.
    pub fn split(&mut self, ranges: impl IntoIterator<Item = Range<u32>>) -> Vec<Ledger<'_>> {
        let (mut rest, mut taken) = (&mut self.0[..], 0);
        let ledger = |keys: Range<u32>| {
            let entries = rest.split_off_mut(..(keys.end - taken) as usize);
            let entries = &mut entries.expect("known keys")[(keys.start - taken) as usize..];
            taken = keys.end;
            Ledger { first: keys.start, entries }
        };
        ranges.into_iter().map(ledger).collect()
    }

    /// Gives up on every change in flight. Each may or may not have taken effect.
    pub fn abandon_changes(&mut self) {
        self.0.iter_mut().for_each(|entry| entry.changes_in_flight = 0);
    }
}

impl Ledger<'_> {
    /// The version that a new change is to store.
    pub fn begin_change(&mut self, key: u32) -> u32 {
        let entry = &mut self.entries[(key - self.first) as usize];
        entry.newest += 1;
        if entry.changes_in_flight == 0 {
            entry.burst_start = entry.newest;
        }
        entry.changes_in_flight += 1;
        entry.newest
    }

    pub fn end_change(&mut self, key: u32, took_effect: bool) {
        let entry = &mut self.entries[(key - self.first) as usize];
        if took_effect {
            entry.floor = entry.burst_start;
        } else if entry.burst_start == entry.newest {
            // It was alone, so nothing can rightly have its version.
            entry.newest -= 1;
        }
        entry.changes_in_flight -= 1;
    }

    /// Brings some keys' entries into the CPU's cache. Loaded together, their misses overlap.
    pub fn prefetch(&self, keys: &[u32]) {
        let floors = keys.iter().map(|key| self.entries[(key - self.first) as usize].floor);
        std::hint::black_box(floors.fold(0, u32::wrapping_add));
    }

    /// The oldest version that a get sent now may return. A get must also see a set that is ahead
    /// of it on its own connection, acknowledged or not.
    pub fn floor(&self, key: u32, follows_set: impl FnOnce() -> bool) -> u32 {
        let entry = &self.entries[(key - self.first) as usize];
        if entry.changes_in_flight > 0 && follows_set() { entry.burst_start } else { entry.floor }
    }

    /// Judges an intact value, for a get that was sent with `floor`.
    pub fn judge(&self, key: u32, floor: u32, version: u32) -> Verdict {
        // The usual case is told without the entry, which has often left the CPU's cache.
        if version == floor {
            Verdict::Right
        } else if version < floor {
            Verdict::Older
        } else if floor > 0 && version > self.entries[(key - self.first) as usize].newest {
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
    fn verdicts(ledger: &Ledger<'_>, follows_set: bool) -> [Verdict; 4] {
        let floor = ledger.floor(0, || follows_set);
        [1, 2, 3, 4].map(|version| ledger.judge(0, floor, version))
    }

    fn only(ledgers: &mut Ledgers) -> Ledger<'_> {
        ledgers.split(Some(0..1)).remove(0)
    }

    fn stored_once() -> Ledgers {
        let mut ledgers = Ledgers::new(1);
        only(&mut ledgers).begin_change(0);
        only(&mut ledgers).end_change(0, true);
        ledgers
    }

    #[test]
    fn a_change_that_was_declined_leaves_the_value() {
        let mut ledgers = stored_once();
        let mut ledger = only(&mut ledgers);
        ledger.begin_change(0);
        ledger.end_change(0, false);
        assert_eq!(verdicts(&ledger, false), [Right, Wrong, Wrong, Wrong]);
    }

    #[test]
    fn a_set_binds_its_own_connection_at_once_and_others_when_acknowledged() {
        let mut ledgers = stored_once();
        let mut ledger = only(&mut ledgers);
        ledger.begin_change(0);
        assert_eq!(verdicts(&ledger, false), [Right, Right, Wrong, Wrong]);
        assert_eq!(verdicts(&ledger, true), [Older, Right, Wrong, Wrong]);
        ledger.end_change(0, true);
        assert_eq!(verdicts(&ledger, false), [Older, Right, Wrong, Wrong]);
    }

    #[test]
    fn either_of_two_overlapping_sets_may_win() {
        let mut ledgers = stored_once();
        let mut ledger = only(&mut ledgers);
        ledger.begin_change(0);
        ledger.begin_change(0);
        ledger.end_change(0, true);
        ledger.end_change(0, true);
        assert_eq!(verdicts(&ledger, false), [Older, Right, Right, Wrong]);
    }

    #[test]
    fn an_abandoned_set_is_in_doubt_until_the_next() {
        let mut ledgers = stored_once();
        let mut ledger = only(&mut ledgers);
        ledger.begin_change(0);
        ledgers.abandon_changes();
        let mut ledger = only(&mut ledgers);
        assert_eq!(verdicts(&ledger, false), [Right, Right, Wrong, Wrong]);
        ledger.begin_change(0);
        ledger.end_change(0, true);
        assert_eq!(verdicts(&ledger, false), [Older, Older, Right, Wrong]);
    }
}
