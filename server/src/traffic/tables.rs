//! Each key space's busiest keys, largest values and traffic by prefix.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Mutex, MutexGuard};

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use windrow_engine::nonblocking::KeySpace;
use windrow_engine::tenants::TENANTS_MAX;

use super::top::Top;
use super::{Action, Event};

/// A table has this many rows, until the key spaces must share `SHARED_ROWS`.
const ROWS_MAX: usize = 256;
const SHARED_ROWS: usize = 2048;
const ROWS_MIN: usize = 4;
/// The longest listing of keys.
const LISTED_MAX: usize = 100;
/// The busiest keys are those of the current window and the one before.
const WINDOW_SECONDS: u32 = 30;
const LARGEST_SECONDS: u32 = 3600;
const MEMO_SLOTS: usize = 2048;

/// A key or a prefix as one word of ASCII.
pub fn escape(key: &[u8]) -> String {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');
    percent_encode(key, ESCAPED).to_string()
}

/// A line of a listing.
pub struct Row<T> {
    pub space: KeySpace,
    pub name: Box<[u8]>,
    pub figure: T,
}

#[derive(Default)]
struct Requests {
    last_window: u64,
    this_window: u64,
    /// Since [`Tables::take_busiest`].
    untaken: u64,
}

#[derive(Default)]
struct Space {
    busiest: Top<Requests>,
    /// The score is the size, and the row has the second at which the key was last seen.
    largest: Top<u32>,
    /// Gets, hits, sets and deletes.
    prefixes: Top<[u64; 4]>,
    /// None until `stats detail` has set it.
    counts_prefixes: Option<bool>,
}

struct State {
    spaces: HashMap<KeySpace, Space>,
    rows_max: usize,
    window: u32,
    random: fastrand::Rng,
}

pub struct Tables {
    keeps_keys: bool,
    /// The delimiter of `-D`, which also has prefixes counted from the start.
    delimiter: Option<u8>,
    /// The size that a value must exceed to be among the largest, by the number of its key space.
    floors: Box<[AtomicU32]>,
    /// Half of a fingerprint, and the size with which its key was offered in this window. This keeps
    /// a busy key with a large value away from the lock.
    memo: Box<[AtomicU64]>,
    state: Mutex<State>,
}

impl Tables {
    pub fn new(keeps_keys: bool, delimiter: Option<u8>) -> Self {
        let random = fastrand::Rng::with_seed(1);
        Self {
            keeps_keys,
            delimiter,
            floors: (0..=TENANTS_MAX).map(|_| AtomicU32::new(0)).collect(),
            memo: (0..MEMO_SLOTS).map(|_| AtomicU64::new(0)).collect(),
            state: State { spaces: HashMap::new(), rows_max: ROWS_MAX, window: 0, random }.into(),
        }
    }

    /// Whether a value must be [added](Self::add) even if its request is no sample.
    #[inline]
    pub fn may_be_largest(&self, space: KeySpace, fingerprint: u64, size_bytes: u64) -> bool {
        self.keeps_keys && size_bytes > self.floors[space.number()].load(Relaxed).into() && {
            let offered = self.memo_of(fingerprint).load(Relaxed);
            offered >> 32 != fingerprint >> 32 || size_bytes > (offered as u32).into()
        }
    }

    fn memo_of(&self, fingerprint: u64) -> &AtomicU64 {
        &self.memo[fingerprint as usize % MEMO_SLOTS]
    }

    pub(super) fn add(&self, event: &Event<'_>, weight: u32) {
        let Event { space, key, fingerprint, now, action, value } = *event;
        let is_kept = !matches!(action, Action::Delete { .. });
        let size_bytes = value.filter(|_| is_kept).map_or(0, |value| value.size_bytes);
        let is_large = self.may_be_largest(space, fingerprint, size_bytes);
        if !is_large && (weight == 0 || !self.keeps_keys) {
            return;
        }
        let state = &mut *self.lock(now);
        state.open(space);
        let (State { spaces, rows_max, random, .. }, weight) = (state, u64::from(weight));
        let (tables, rows_max) = (spaces.get_mut(&space).expect("it was opened"), *rows_max);
        // A store that was turned down says nothing of the key's value.
        if value.is_some() || !matches!(action, Action::Store { drops_old: false, .. }) {
            let rows_max = rows_max.min(LISTED_MAX);
            if let Some(seen_at) = tables.largest.set((key, fingerprint), size_bytes, rows_max) {
                *seen_at = now;
            }
            // These are written only if they change, as every core reads them.
            let (floor, memo) = (&self.floors[space.number()], self.memo_of(fingerprint));
            let (lowest, offered) =
                (tables.largest.floor(rows_max) as u32, fingerprint >> 32 << 32 | size_bytes);
            if floor.load(Relaxed) != lowest {
                floor.store(lowest, Relaxed);
            }
            if is_large || (1..=u64::from(u32::MAX)).contains(&(memo.load(Relaxed) ^ offered)) {
                memo.store(offered, Relaxed);
            }
        }
        if weight == 0 {
            return;
        }
        if let Some(row) = tables.busiest.add((key, fingerprint), weight, (rows_max, random)) {
            row.this_window += weight;
            row.untaken += weight;
        }
        if tables.counts_prefixes.unwrap_or(self.delimiter.is_some())
            && let Some(end) = memchr::memchr(self.delimiter(), key)
        {
            let hash = std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::new()
                .hash_one(&key[..end]);
            let columns = match action {
                Action::Get | Action::Touch => 0..1 + usize::from(value.is_some()),
                Action::Store { .. } => 2..3,
                Action::Delete { .. } => 3..4,
            };
            if let Some(row) = tables.prefixes.add((&key[..end], hash), weight, (rows_max, random))
            {
                row[columns].iter_mut().for_each(|count| *count += weight);
            }
        }
    }

    /// Brings the tables up to this second of the store's clock.
    fn lock(&self, now: u32) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().expect("a panic aborts");
        let windows = (now / WINDOW_SECONDS).saturating_sub(state.window);
        if windows > 0 {
            state.window += windows;
            let rows_max = state.rows_max.min(LISTED_MAX);
            for (space, Space { busiest, largest, .. }) in &mut state.spaces {
                busiest.rescore(|_, row| {
                    row.last_window =
                        std::mem::take(&mut row.this_window) * u64::from(windows == 1);
                    row.last_window
                });
                let is_recent = |seen_at: u32| now.saturating_sub(seen_at) < LARGEST_SECONDS;
                largest.rescore(|size, seen_at| if is_recent(*seen_at) { size } else { 0 });
                self.floors[space.number()].store(largest.floor(rows_max) as u32, Relaxed);
            }
            self.memo.iter().for_each(|slot| slot.store(0, Relaxed));
        }
        state
    }

    /// The keys with the most requests lately, in one key space or in all.
    pub fn busiest(&self, space: Option<KeySpace>, now: u32) -> Vec<Row<u64>> {
        let requests = |_, row: &mut Requests| row.last_window + row.this_window;
        self.lock(now).list(space, LISTED_MAX, |all| &mut all.busiest, requests, |&count| count)
    }

    /// The `most` keys with the most requests since the last call.
    pub fn take_busiest(&self, most: usize) -> Vec<Row<u64>> {
        let requests = |_, row: &mut Requests| std::mem::take(&mut row.untaken);
        self.lock(0).list(None, most, |all| &mut all.busiest, requests, |&count| count)
    }

    pub fn largest(&self, space: Option<KeySpace>, now: u32) -> Vec<Row<u64>> {
        self.lock(now).list(space, LISTED_MAX, |all| &mut all.largest, |size, _| size, |&size| size)
    }

    /// Each prefix's gets, hits, sets and deletes.
    pub fn prefixes(&self, space: Option<KeySpace>) -> Vec<Row<[u64; 4]>> {
        let requests = |[gets, _, sets, deletes]: &[u64; 4]| gets + sets + deletes;
        self.lock(0).list(space, ROWS_MAX, |all| &mut all.prefixes, |_, row| *row, requests)
    }

    pub fn delimiter(&self) -> u8 {
        self.delimiter.unwrap_or(b':')
    }

    pub fn counts_prefixes(&self, space: KeySpace) -> bool {
        let own = self.lock(0).spaces.get(&space).and_then(|tables| tables.counts_prefixes);
        self.keeps_keys && own.unwrap_or(self.delimiter.is_some())
    }

    pub fn count_prefixes(&self, space: KeySpace, is_on: bool) {
        self.lock(0).open(space).counts_prefixes = Some(is_on);
    }

    /// Empties a key space's tables.
    pub fn reset(&self, space: KeySpace) {
        if let Some(tables) = self.lock(0).spaces.get_mut(&space) {
            (tables.busiest, tables.prefixes) = Default::default();
        }
        self.forget_values(space);
    }

    pub(super) fn forget_values(&self, space: KeySpace) {
        let mut state = self.lock(0);
        if let Some(tables) = state.spaces.get_mut(&space) {
            tables.largest = Top::default();
        }
        self.floors[space.number()].store(0, Relaxed);
        self.memo.iter().for_each(|slot| slot.store(0, Relaxed));
    }

    pub(super) fn forget(&self, space: KeySpace) {
        self.reset(space);
        self.lock(0).spaces.remove(&space);
    }
}

impl State {
    fn open(&mut self, space: KeySpace) -> &mut Space {
        if !self.spaces.contains_key(&space) {
            let rows_max = SHARED_ROWS / (self.spaces.len() + 1).next_power_of_two();
            self.rows_max = rows_max.clamp(ROWS_MIN, ROWS_MAX);
            for tables in self.spaces.values_mut() {
                tables.busiest.trim(self.rows_max);
                tables.largest.trim(self.rows_max);
                tables.prefixes.trim(self.rows_max);
            }
        }
        self.spaces.entry(space).or_default()
    }

    /// The `most` rows of one kind of table whose figures rank highest, unless they rank 0.
    fn list<T: Default + 'static, F>(
        &mut self,
        only: Option<KeySpace>,
        most: usize,
        table: impl Fn(&mut Space) -> &mut Top<T>,
        figure: impl Fn(u64, &mut T) -> F,
        rank: impl Fn(&F) -> u64,
    ) -> Vec<Row<F>> {
        let mut rows = Vec::new();
        let wanted = |space| only.is_none_or(|only| only == space);
        for (&space, tables) in self.spaces.iter_mut().filter(|one| wanted(*one.0)) {
            let own =
                table(tables).rows().map(|(name, score, row)| (space, name, figure(score, row)));
            rows.extend(own.filter(|row| rank(&row.2) > 0));
        }
        let order = |row: &(_, _, F)| (Reverse(rank(&row.2)), row.1);
        if rows.len() > most {
            rows.select_nth_unstable_by_key(most, order);
            rows.truncate(most);
        }
        rows.sort_unstable_by_key(order);
        rows.into_iter()
            .map(|(space, name, figure)| Row { space, name: name.into(), figure })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::traffic::Value;

    #[test]
    fn a_busy_key_is_listed_for_two_windows_and_a_large_value_for_an_hour() {
        let (tables, space) = (Tables::new(true, None), KeySpace::DEFAULT);
        let get = |number: u64, size_bytes, now, weight| {
            let (key, value) =
                (&number.to_le_bytes(), Some(Value { size_bytes, seconds_left: None }));
            let fingerprint = number << 32 | number;
            tables.add(&Event { space, key, fingerprint, now, action: Action::Get, value }, weight);
        };
        let figures = |rows: Vec<Row<u64>>| Vec::from_iter(rows.iter().map(|row| row.figure));
        (0..200).for_each(|number| get(number, 1000 + number, 10, 0));
        get(0, 1, 10, 5);
        get(0, 1, 40, 2);
        get(1, 1, 40, 3);
        assert_eq!(figures(tables.busiest(None, 59)), [7, 3]);
        assert_eq!(figures(tables.take_busiest(1)), [7]);
        assert_eq!(figures(tables.busiest(None, 60)), [3, 2]);
        assert!(tables.take_busiest(1).is_empty() && tables.busiest(None, 90).is_empty());

        get(150, 1150, 2000, 0);
        assert_eq!(figures(tables.largest(None, 3000)), Vec::from_iter((1100..1200).rev()));
        assert_eq!(figures(tables.largest(None, 3700)), [1150]);
        get(3, 3, 3700, 0);
        assert_eq!(figures(tables.largest(None, 3700)), [1150, 3]);
        get(150, 2, 3700, 1);
        get(3, 0, 3700, 1);
        assert_eq!(figures(tables.largest(None, 3700)), [2]);
    }
}
