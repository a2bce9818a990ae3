//! Decides which of a core's connections may take memory, and in what order.
//!
//! A connection is *admitted* to the memory for one window of a request or a reply. If there is
//! none, it joins a queue, and its bytes stay in the kernel or on the device meanwhile. A connection
//! that waits for its client, its tenant's rate or the queue is *parked*. What parked connections
//! hold is covered by a loan from the hot cache, as far as that goes.

use std::collections::VecDeque;

use crate::net::{RECEIVE_BYTES, SMALL_BYTES};

/// What a connection may keep of an overdraft, and still give its place to another.
const REMNANT_BYTES: usize = 4 << 10;
const NEEDS: usize = 3;

/// What memory is wanted for. Each kind has a queue of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Work that can end without the client, so that the memory soon comes back.
    Window,
    /// More of a line, which is of no use until the client has sent its end.
    Line,
    /// The same past [`RECEIVE_BYTES`], where the end may be far off.
    LongLine,
}

impl Need {
    const ALL: [Self; NEEDS] = [Self::Window, Self::Line, Self::LongLine];

    /// How many connections at a time are admitted although there is no room. Without them, those
    /// that wait could hold all the memory. An overdraft lasts until it is paid back, and its holder
    /// never queues.
    fn overdrafts_max(self) -> usize {
        match self {
            Self::Window => 4,
            Self::Line => 16,
            Self::LongLine => 1,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Account {
    held_bytes: usize,
    /// What it has been admitted to, and may not have taken yet.
    admitted_bytes: usize,
    is_parked: bool,
    queued: Option<Need>,
    /// By need: what it held when its overdraft began.
    overdrafts: [Option<usize>; NEEDS],
}

impl Account {
    fn used_bytes(&self) -> usize {
        self.held_bytes.max(self.admitted_bytes)
    }

    fn parked_bytes(&self) -> usize {
        if self.is_parked { self.used_bytes() } else { 0 }
    }
}

/// What a connection holds at the end of a turn.
#[derive(Clone, Copy, Default)]
pub struct Holding {
    pub bytes: usize,
    pub is_parked: bool,
    /// It is still at the work that it was admitted for.
    pub stays_admitted: bool,
}

pub struct Budget {
    own_bytes: usize,
    borrowed_bytes: usize,
    used_bytes: usize,
    parked_bytes: usize,
    /// By connection id.
    accounts: Vec<Account>,
    /// By need: each connection's id, and the bytes that it wants.
    queues: [VecDeque<(usize, usize)>; NEEDS],
    overdrafts: [usize; NEEDS],
}

impl Budget {
    pub fn new(own_bytes: usize) -> Self {
        Self {
            own_bytes,
            borrowed_bytes: 0,
            used_bytes: 0,
            parked_bytes: 0,
            accounts: Vec::new(),
            queues: Default::default(),
            overdrafts: [0; NEEDS],
        }
    }

    pub fn open(&mut self, id: usize) {
        self.accounts.resize(self.accounts.len().max(id + 1), Account::default());
    }

    pub fn close(&mut self, id: usize) {
        if let Some(need) = self.accounts[id].queued.take() {
            self.queues[need as usize].retain(|&(other, _)| other != id);
        }
        self.report(id, Holding::default());
    }

    /// Whether a connection may hold `bytes`. If not, it is queued until [`Self::admit`] names it.
    #[inline]
    pub fn grants(&mut self, id: usize, need: Need, bytes: usize) -> bool {
        bytes <= self.accounts[id].admitted_bytes || self.ask(id, need, bytes)
    }

    #[inline]
    pub fn is_admitted(&self, id: usize) -> bool {
        self.accounts[id].admitted_bytes > 0
    }

    fn ask(&mut self, id: usize, need: Need, bytes: usize) -> bool {
        let account = self.accounts[id];
        if account.queued.is_some() {
            return false;
        }
        let is_granted = account.overdrafts[need as usize].is_some()
            || (self.queues[need as usize].is_empty() && self.fits(id, need, bytes));
        self.change(id, |account| account.admitted_bytes = if is_granted { bytes } else { 0 });
        if !is_granted {
            self.accounts[id].queued = Some(need);
            self.queues[need as usize].push_back((id, bytes));
        }
        is_granted
    }

    /// Admits the connections that have waited longest, as far as there is room.
    pub fn admit(&mut self, mut admitted: impl FnMut(usize)) {
        for need in Need::ALL {
            while let Some(&(id, bytes)) = self.queues[need as usize].front() {
                if !self.fits(id, need, bytes) {
                    if self.overdrafts[need as usize] == need.overdrafts_max() {
                        break;
                    }
                    self.overdrafts[need as usize] += 1;
                    let account = &mut self.accounts[id];
                    account.overdrafts[need as usize] = Some(account.held_bytes);
                }
                self.queues[need as usize].pop_front();
                self.change(id, |account| {
                    (account.admitted_bytes, account.queued) = (bytes, None);
                    account.is_parked = false;
                });
                admitted(id);
            }
        }
    }

    #[inline]
    pub fn report(&mut self, id: usize, holding: Holding) {
        self.change(id, |account| {
            (account.held_bytes, account.is_parked) = (holding.bytes, holding.is_parked);
            if !holding.stays_admitted {
                account.admitted_bytes = 0;
            }
        });
        if self.overdrafts != [0; NEEDS] && !self.is_admitted(id) {
            for (overdraft, count) in
                self.accounts[id].overdrafts.iter_mut().zip(&mut self.overdrafts)
            {
                let repaid = overdraft.take_if(|before| holding.bytes <= *before + REMNANT_BYTES);
                *count -= usize::from(repaid.is_some());
            }
        }
    }

    #[inline]
    fn change(&mut self, id: usize, change: impl FnOnce(&mut Account)) {
        let account = &mut self.accounts[id];
        self.used_bytes -= account.used_bytes();
        self.parked_bytes -= account.parked_bytes();
        change(account);
        self.used_bytes += account.used_bytes();
        self.parked_bytes += account.parked_bytes();
    }

    /// The last quarter of the core's memory is left for spare buffers. Lines leave another quarter,
    /// so that clients that stall in one cannot stop the windows.
    fn fits(&self, id: usize, need: Need, bytes: usize) -> bool {
        let more_bytes = bytes.saturating_sub(self.accounts[id].used_bytes());
        let quarters = if need == Need::Window { 3 } else { 2 };
        self.uncovered_bytes() + more_bytes <= self.own_bytes / 4 * quarters
    }

    fn uncovered_bytes(&self) -> usize {
        self.used_bytes - self.parked_bytes.min(self.borrowed_bytes)
    }

    pub fn own_bytes(&self) -> usize {
        self.own_bytes
    }

    pub(super) fn set_own_bytes(&mut self, bytes: usize) {
        self.own_bytes = bytes;
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes
    }

    pub fn parked_bytes(&self) -> usize {
        self.parked_bytes
    }

    pub fn held_by(&self, id: usize) -> usize {
        self.accounts[id].held_bytes
    }

    pub fn set_loan(&mut self, bytes: usize) {
        self.borrowed_bytes = bytes;
    }

    /// Whether replies should be made only for sockets that have room for them, and nothing be read
    /// ahead for them.
    pub fn is_busy(&self) -> bool {
        self.used_bytes > self.own_bytes / 4
    }

    /// Whether connections should keep as little in flight as they can.
    #[inline]
    pub fn is_tight(&self) -> bool {
        self.uncovered_bytes() > self.own_bytes / 2
            || !self.queues[Need::Window as usize].is_empty()
    }

    /// Whether others need the memory of clients that make no progress.
    pub fn is_short(&self) -> bool {
        self.is_tight() || self.queues.iter().any(|queue| !queue.is_empty())
    }

    /// How much a connection may receive without being admitted.
    pub fn receive_bytes(&self) -> usize {
        if self.is_tight() { SMALL_BYTES } else { RECEIVE_BYTES }
    }

    /// Whether there is room for `bytes` that the caller can do without.
    pub fn can_spare(&self, bytes: usize) -> bool {
        self.used_bytes + bytes <= self.own_bytes / 2
    }
}

#[cfg(test)]
mod tests;
