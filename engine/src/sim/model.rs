//! What each key must hold, now and after a crash.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use crate::base::clock::Expiry;
use crate::ops::item::{Item, Value};

/// Part of a shared buffer, so that making and keeping values costs nothing.
#[derive(Clone)]
pub(super) struct Content(pub Rc<[u8]>, pub Range<usize>);

impl Content {
    pub fn bytes(&self) -> &[u8] {
        &self.0[self.1.clone()]
    }
}

#[derive(Clone)]
pub(super) struct Version {
    pub cas: u64,
    pub flags: u32,
    pub expiry: Expiry,
    pub content: Content,
}

impl Version {
    fn is(&self, item: &Item<'_>) -> bool {
        (self.cas, self.flags, self.expiry) == (item.cas, item.flags, item.expiry)
    }
}

/// A key's state after one change.
struct State {
    number: u64,
    at_us: u64,
    version: Option<Version>,
}

pub(super) struct Model {
    /// For each key, every state that a crash could leave it in. The last is the present one.
    keys: Vec<Vec<State>>,
    changes: u64,
    /// For each CAS: its key, and the change that took it from the key, if any has.
    cas_values: HashMap<u64, (usize, u64)>,
    /// For each key, the change since which it has always had a value.
    present_since: Vec<u64>,
    /// The furthest that the store's clock has been seen. What has expired by it stays expired.
    pub seconds: u32,
    pub live_bytes: u64,
    /// When an acknowledged, delayed clearing is due.
    pub clear_at: Expiry,
}

impl Model {
    pub fn new(keys: usize) -> Self {
        let empty = |_| vec![State { number: 0, at_us: 0, version: None }];
        Self {
            keys: (0..keys).map(empty).collect(),
            changes: 0,
            cas_values: HashMap::new(),
            present_since: vec![0; keys],
            seconds: 0,
            live_bytes: 0,
            clear_at: Expiry::NEVER,
        }
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn name(key: usize) -> Vec<u8> {
        let mut name = key.to_le_bytes()[..2].to_vec();
        name.resize(if key.is_multiple_of(50) { 250 } else { 2 + key % 23 }, b'k');
        name
    }

    /// The key's value, unless it has none or that has expired.
    pub fn current(&self, key: usize) -> Option<&Version> {
        self.stored(key).filter(|version| !version.expiry.has_passed(self.seconds))
    }

    /// Whether a crash could leave the key in more than one state.
    pub fn is_in_doubt(&self, key: usize) -> bool {
        self.keys[key].len() > 1
    }

    /// Returns the change's number.
    pub fn change(&mut self, key: usize, version: Option<Version>, at_us: u64) -> u64 {
        self.live_bytes = self.live_bytes + size(version.as_ref()) - size(self.stored(key));
        self.changes += 1;
        if self.current(key).is_none() {
            self.present_since[key] = self.changes;
        }
        let before = self.stored(key).map(|old| (old.cas, self.changes));
        for (cas, ended_by) in
            before.into_iter().chain(version.as_ref().map(|new| (new.cas, u64::MAX)))
        {
            self.cas_values.insert(cas, (key, ended_by));
        }
        self.keys[key].push(State { number: self.changes, at_us, version });
        self.changes
    }

    /// The number of the last change.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    pub fn check_cas_is_new(&self, cas: u64) {
        assert!(!self.cas_values.contains_key(&cas), "a CAS was given out twice");
    }

    /// The key that has had this CAS at some time since the change `number`.
    pub fn key_with(&self, cas: u64, number: u64) -> Option<usize> {
        self.cas_values.get(&cas).filter(|(_, ended_by)| *ended_by > number).map(|(key, _)| *key)
    }

    /// Whether the key has had a value ever since the change `number`.
    pub fn is_present_since(&self, key: usize, number: u64) -> bool {
        self.current(key).is_some() && self.present_since[key] <= number
    }

    /// Lets a crash make the key a miss if it has changed at `at_us` or later.
    pub fn allow_miss_after(&mut self, key: usize, at_us: u64) {
        if self.keys[key].last().is_some_and(|last| last.at_us >= at_us.max(1)) {
            self.keys[key].insert(0, State { number: 0, at_us: 0, version: None });
        }
    }

    /// Deletes the keys, and returns the number of the last of those changes.
    pub fn clear(&mut self, keys: impl Iterator<Item = usize>, at_us: u64) -> u64 {
        keys.map(|key| self.change(key, None, at_us)).max().unwrap_or(0)
    }

    /// The key can no longer go back to before the change `number`.
    pub fn make_durable(&mut self, key: usize, number: u64) {
        let superseded = self.keys[key].iter().rposition(|state| state.number <= number);
        self.keys[key].drain(..superseded.unwrap_or(0));
    }

    pub fn make_all_durable(&mut self, keys: impl Iterator<Item = usize>, number: u64) {
        keys.for_each(|key| self.make_durable(key, number));
    }

    /// Like [`Self::make_durable`], for the changes made before `at_us`.
    pub fn make_durable_before(&mut self, key: usize, at_us: u64) {
        if let Some(state) = self.keys[key].iter().rfind(|state| state.at_us < at_us) {
            self.make_durable(key, state.number);
        }
    }

    /// Checks a hit of a running store.
    pub fn check_hit(&self, key: usize, item: &Item<'_>, with_value: bool) {
        let version = self.current(key).filter(|version| version.is(item));
        let version = version.unwrap_or_else(|| {
            let (cas, expiry, history) = (item.cas, item.expiry, self.history(key));
            panic!(
                "key {key} has CAS {cas} and {expiry:?} at {} s, and not the last of {history:?}",
                self.seconds
            )
        });
        match item.value {
            Value::Bytes(bytes) => assert!(
                !with_value || bytes == version.content.bytes(),
                "key {key} has wrong bytes"
            ),
            large => assert_eq!(large.size_bytes(), version.content.bytes().len() as u64),
        }
    }

    /// Takes what a key holds after a start as its only state. Returns false for a miss that none
    /// of its possible states explains.
    pub fn settle(&mut self, key: usize, item: Option<&Item<'_>>, at_us: u64) -> bool {
        let mut versions = self.keys[key].iter().map(|state| state.version.as_ref());
        let (version, explained) = match item {
            None => (
                None,
                versions
                    .any(|version| version.is_none_or(|one| one.expiry.has_passed(self.seconds))),
            ),
            Some(item) => {
                let version = versions.flatten().find(|version| version.is(item)).cloned();
                assert!(
                    version.is_some(),
                    "key {key} came back at {at_us} with the older value {}; it may be {:?}",
                    item.cas,
                    self.history(key)
                );
                (version, true)
            }
        };
        // What a start has found does not count as a recent change.
        let number = self.change(key, version, 0);
        self.make_durable(key, number);
        explained
    }

    /// When each possible state began, and its CAS.
    fn history(&self, key: usize) -> Vec<(u64, Option<u64>)> {
        self.keys[key]
            .iter()
            .map(|state| (state.at_us, state.version.as_ref().map(|version| version.cas)))
            .collect()
    }

    /// The key's value, even if it has expired.
    pub fn stored(&self, key: usize) -> Option<&Version> {
        self.keys[key].last()?.version.as_ref()
    }
}

/// An upper bound on the log space that the item takes.
fn size(version: Option<&Version>) -> u64 {
    version.map_or(0, |version| version.content.bytes().len() as u64 * 101 / 100 + 500)
}
