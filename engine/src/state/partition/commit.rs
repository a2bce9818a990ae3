//! A partition's part in group commit: what a reply must wait for, and what a round takes.

use super::PartitionGuard;
use crate::base::hash::KeyHash;
use crate::format::journal::RoundBuffer;
use crate::format::{SegmentId, Stream};
use crate::log::{Busy, Capture, Scope};

/// What a round has taken from a partition.
pub(crate) struct Captured {
    logs: Capture,
    removals: u64,
    /// A later round must commit the partition even if it does not change.
    pub is_unsettled: bool,
}

impl PartitionGuard<'_> {
    /// Readies the partition for a client's change.
    pub fn admit_change(&mut self) -> Result<(), Busy> {
        let state = &mut *self.state;
        while let Some(&tombstone) = state.changing.owed.last() {
            state.logs.append_tombstone(tombstone)?;
            state.changing.owed.pop();
        }
        if state.changing.is_full() { Err(Busy) } else { Ok(()) }
    }

    /// Under `consistent` durability, notes a change that has just been made, and returns the round
    /// that its reply must wait for. `is_exposed` says that it has replaced a record that a crash
    /// could bring back. `ask` asks for a round.
    pub fn note_change(
        &mut self,
        hash: KeyHash,
        is_exposed: bool,
        ask: impl FnOnce() -> u64,
    ) -> u64 {
        let is_exposed = is_exposed || self.state.logs.is_in_doubt();
        self.state.changing.change(hash, is_exposed, ask)
    }

    /// Makes the next round that commits the partition enough for every change so far.
    pub fn settle_next_round(&mut self) {
        self.state.changing.cool();
    }

    /// Whether a recovery would otherwise find more touches in the journal than it has memory for.
    pub fn needs_checkpoint(&self) -> bool {
        self.state.touches.added_since_checkpoint() > 2 * self.state.touches_max
    }

    /// Whether a key that has no entry is sure to stay gone after a crash.
    pub fn are_removals_durable(&self) -> bool {
        self.state.durable_removals == self.state.removals
    }

    /// Adds the partition's items to a round. Returns none if that commits only its notes.
    pub fn capture(&mut self, round: &mut RoundBuffer, scope: Scope) -> Option<Captured> {
        if scope > Scope::Notes {
            self.apply_charges();
        }
        let state = &mut *self.state;
        let logs = (scope > Scope::Notes).then(|| state.logs.capture(round, scope));
        state.touches.capture(round, scope);
        let is_unsettled = state.changing.capture(round, scope, state.logs.log(Stream::New).head());
        Some(Captured { logs: logs?, removals: state.removals, is_unsettled })
    }

    /// Notes that a round is durable, and returns the segments that can now be freed.
    pub fn note_durable(&mut self, captured: Captured) -> Vec<SegmentId> {
        self.state.durable_removals = captured.removals;
        self.state.logs.note_durable(&captured.logs);
        captured.logs.cleared
    }
}
