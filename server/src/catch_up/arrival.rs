//! A connection's first requests after the node has returned.
//!
//! A client that comes back to a node may have sent its last change to a stand-in a moment before.
//! So the requests of its first second wait until the peers have been asked again. And a request that
//! has lain in a socket through the outage may long have been overtaken by others.

use super::peers::GRACE_US;
use super::signals::Gate;
use super::{CatchUp, now_us};

const FIRST_US: u64 = 1_000_000;
/// After this long a request goes on, and all items are hidden until the peers have answered.
pub(super) const WAIT_US: u64 = 300_000;
/// A node that has served a request this lately is not cut off.
const IDLE_US: u64 = 500_000;

#[derive(Default)]
pub struct Arrival {
    /// The connection's first turn, and its first with input since the return that it has seen.
    opened_us: u64,
    first_us: u64,
    returned_us: u64,
    /// The count of the connection's bytes when it began to wait, and the time.
    waiting: (u64, u64),
    is_abandoned: bool,
}

impl Arrival {
    /// That of a connection from before an upgrade.
    pub fn resumed(is_abandoned: bool) -> Self {
        Self { is_abandoned, ..Self::default() }
    }

    /// Returns whether the turn's requests must each be [admitted](Self::admits).
    #[inline]
    pub fn begin_turn(
        &mut self,
        catch_up: &CatchUp,
        now_us: u64,
        has_input: bool,
        has_hung_up: impl FnOnce() -> bool,
    ) -> bool {
        let returned_us = catch_up.signals.returned_us();
        if self.opened_us == 0 {
            self.opened_us = now_us;
        }
        if std::mem::replace(&mut self.returned_us, returned_us) != returned_us {
            self.first_us = 0;
        }
        if self.first_us == 0 && has_input {
            self.first_us = now_us;
        }
        if now_us < self.first_us + FIRST_US
            && self.opened_us < returned_us + FIRST_US
            && now_us < returned_us + GRACE_US
            && catch_up.signals.had_queue()
        {
            self.is_abandoned = self.is_abandoned || has_hung_up();
        }
        catch_up.signals.gate() != Gate::Open
    }

    /// Whether the client has given up on requests that it may have sent during the outage.
    #[inline]
    pub fn is_abandoned(&self) -> bool {
        self.is_abandoned
    }

    /// Whether a request for a key may go on. `moved_bytes` changes whenever input arrives. If not,
    /// ask again when [`CatchUp::progress`] changes, or in a moment.
    pub fn admits(&mut self, catch_up: &CatchUp, moved_bytes: u64, turn_us: u64) -> bool {
        let signals = &catch_up.signals;
        let (gate, last_us) = (signals.gate(), self.first_us + FIRST_US);
        let is_exempt = match gate {
            Gate::Open | Gate::Hiding => return true,
            Gate::Returned => signals.asked_us() >= last_us,
            Gate::Alone => turn_us >= last_us || turn_us < signals.served_us() + IDLE_US,
        };
        let is_admitted = is_exempt || self.has_waited(catch_up, gate, moved_bytes);
        if is_admitted && gate == Gate::Alone && turn_us > signals.served_us() + IDLE_US / 10 {
            signals.note_served(turn_us);
        }
        is_admitted
    }

    fn has_waited(&mut self, catch_up: &CatchUp, gate: Gate, moved_bytes: u64) -> bool {
        let now_us = now_us();
        if self.waiting.0 != moved_bytes {
            self.waiting = (moved_bytes, now_us);
        }
        let needed_us = self.waiting.1.min(self.first_us + FIRST_US);
        if catch_up.signals.asked_us() >= needed_us {
            return true;
        }
        catch_up.signals.demand(needed_us);
        let is_overdue = now_us >= self.waiting.1 + WAIT_US;
        if is_overdue && gate == Gate::Returned {
            catch_up.peers().hide_until_asked(needed_us);
        }
        is_overdue
    }
}
