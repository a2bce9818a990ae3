//! The keys that one core has lately put in the record, so that a counter or a lock need not wait
//! for a flush at each change.
//!
//! A node that returns reads a peer's record from some seconds before its outage. It therefore meets
//! a key's earlier entry even if a crash has lost the later one.

use super::entry::Kind;

const SLOTS: usize = 1024;
/// How long an entry stands for later ones. This shortens the margin of a node that returns.
const COVER_US: u64 = 500_000;

#[derive(Clone, Copy, Default)]
struct Slot {
    fingerprint: u64,
    /// When the key must be gone, by the entry.
    due: u32,
    until_us: u64,
    round: u64,
}

pub(super) struct Recent(Box<[Slot]>);

impl Recent {
    pub const MEMORY_BYTES: usize = SLOTS * size_of::<Slot>();

    pub fn new() -> Self {
        Self(vec![Slot::default(); SLOTS].into())
    }

    /// The round that makes this entry durable, or an earlier one that says as much. `ask` asks for a
    /// round.
    #[inline]
    pub fn round_for(
        &mut self,
        (fingerprint, kind): (u64, Kind),
        now_us: u64,
        ask: impl FnOnce() -> u64,
    ) -> u64 {
        let due = if let Kind::Touch { due } = kind { due } else { 0 };
        let slot = &mut self.0[(fingerprint >> 32) as usize % SLOTS];
        if slot.fingerprint != fingerprint || slot.due > due || slot.until_us <= now_us {
            *slot = Slot { fingerprint, due, until_us: now_us + COVER_US, round: ask() };
        }
        slot.round
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_stands_only_for_soon_and_no_stricter_ones_of_its_key() {
        let (mut recent, touch) = (Recent::new(), |due| Kind::Touch { due });
        let steps = [
            ((1, touch(50)), 0, 1),
            ((1, touch(60)), 1, 1),
            ((1, touch(40)), 2, 3),
            ((1, Kind::Change), 3, 4),
            ((1, touch(30)), 4, 4),
            ((1, Kind::Change), 2 + COVER_US, 4),
            ((1, Kind::Change), 3 + COVER_US, 7),
            ((2, Kind::Change), 4 + COVER_US, 8),
        ];
        for (next, (entry, now_us, round)) in (1..).zip(steps) {
            assert_eq!(recent.round_for(entry, now_us, || next), round, "step {next}");
        }
    }
}
