//! The keys that are changing, which is what lets `consistent` durability answer most changes at
//! once.
//!
//! A change to a key that has a record on the device waits for a note in the journal, which makes
//! the key a miss after a crash. The next round that commits the partition settles the note, unless
//! the key has changed again: then the note is renewed, and the key's changes go on without waiting.

use crate::base::hash::{KeyHash, mix};
use crate::format::Position;
use crate::format::journal::{Item, RoundBuffer};
use crate::format::note::Note;
use crate::log::Scope;

/// A key that finds its slot taken evicts the other key, which then needs a note again.
const SLOTS: usize = 512;
/// Changes wait while this many notes are yet to be journaled.
const UNJOURNALED_MAX: usize = 2048;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Settled,
    Noted,
    /// Changed again since it was noted or renewed.
    Hot,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    hash: [u8; KeyHash::BYTES],
    state: State,
    /// The round that makes the notes of all keys that have had this slot durable.
    round: u64,
}

pub(super) struct ChangingKeys {
    slots: Box<[Slot; SLOTS]>,
    /// The slots that are not settled.
    open: Vec<u16>,
    unjournaled: Vec<KeyHash>,
    /// The latest round of any slot.
    last_round: u64,
    /// The journal has notes that are not settled.
    has_notes: bool,
    /// The tombstones of the keys that recovery dropped for their notes. Those notes stay until
    /// these are in the log, which they must be before any change.
    pub owed: Vec<Note>,
}

impl ChangingKeys {
    pub const MEMORY_BYTES: usize = SLOTS * (size_of::<Slot>() + 2);

    pub fn new(owed: Vec<Note>) -> Self {
        let slots = Box::new([Slot::default(); SLOTS]);
        Self {
            slots,
            open: Vec::new(),
            unjournaled: Vec::new(),
            last_round: 0,
            has_notes: false,
            owed,
        }
    }

    pub fn is_full(&self) -> bool {
        self.unjournaled.len() >= UNJOURNALED_MAX
    }

    /// Notes a change, and returns the round that its reply must wait for. `is_exposed` says that
    /// a crash could otherwise bring an older record back. `ask` asks for a round.
    pub fn change(&mut self, hash: KeyHash, is_exposed: bool, ask: impl FnOnce() -> u64) -> u64 {
        // A load of new keys need not miss the cache for a slot.
        if !is_exposed && self.open.is_empty() {
            return self.last_round;
        }
        let number = mix(hash.place) as usize % SLOTS;
        let slot = &mut self.slots[number];
        if slot.state != State::Settled && slot.hash == hash.to_bytes() {
            slot.state = State::Hot;
        } else if is_exposed {
            if slot.state == State::Settled {
                self.open.push(number as u16);
            }
            self.unjournaled.push(hash);
            self.last_round = ask();
            *slot = Slot { hash: hash.to_bytes(), state: State::Noted, round: self.last_round };
        }
        slot.round
    }

    /// Lets the next round settle every key that does not change again.
    pub fn cool(&mut self) {
        self.open.iter().for_each(|&number| self.slots[usize::from(number)].state = State::Noted);
    }

    /// Adds the notes to a round. Unless its scope is only notes, the round also commits the new
    /// log up to `head`. Returns whether a later round must settle something.
    pub fn capture(&mut self, round: &mut RoundBuffer, scope: Scope, head: Position) -> bool {
        if scope == Scope::Notes {
            self.has_notes |= !self.unjournaled.is_empty();
            self.unjournaled
                .drain(..)
                .for_each(|hash| round.push(&Item::Changing(hash.to_bytes())));
            return false;
        }
        if !self.owed.is_empty() {
            for owed in self.owed.iter().filter(|_| scope == Scope::Checkpoint) {
                round.push(&Item::Changing(owed.encode().0.to_bytes()));
            }
            self.has_notes = true;
            return false;
        }
        if self.has_notes && scope == Scope::Changes {
            round.push(&Item::Settled(head));
        }
        self.unjournaled.clear();
        self.open.retain(|&number| {
            let slot = &mut self.slots[usize::from(number)];
            slot.state = if slot.state == State::Hot { State::Noted } else { State::Settled };
            (slot.state == State::Noted).then(|| round.push(&Item::Changing(slot.hash))).is_some()
        });
        self.has_notes = !self.open.is_empty();
        self.has_notes
    }
}
