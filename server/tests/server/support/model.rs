//! Load for a fleet, from a client that knows what each of its keys may hold.

use super::Router;

/// It must be the only writer of its keys.
pub struct Model {
    keys: Vec<String>,
    /// For each key, the last change that was acknowledged, and those that have failed since.
    possible: Vec<Vec<Option<String>>>,
    random: fastrand::Rng,
}

impl Model {
    /// Stores `count` keys of its own, which `seed` names.
    pub fn fill(router: &mut dyn Router, seed: u64, count: usize) -> Self {
        let mut model = Self {
            keys: (0..count).map(|index| format!("{seed}:{index}:key")).collect(),
            possible: vec![Vec::new(); count],
            random: fastrand::Rng::with_seed(seed),
        };
        (0..count).for_each(|index| assert!(model.set(router, index)));
        model
    }

    pub fn keys(&self) -> &[String] {
        &self.keys
    }

    /// Sends a random request. Returns whether it was a hit, or an acknowledged change.
    pub fn step(&mut self, router: &mut dyn Router) -> bool {
        let index = self.random.usize(..self.keys.len());
        match self.random.u8(..10) {
            0 => self.change(router, index, None),
            1..=3 => self.set(router, index),
            _ => self.hits(router, index),
        }
    }

    /// Returns whether it was acknowledged.
    pub fn delete(&mut self, router: &mut dyn Router, key: &str) -> bool {
        let index = self.keys.iter().position(|own| own == key).expect("the key is its own");
        self.change(router, index, None)
    }

    /// The keys that surely have a value, and do not give it.
    pub fn missing(&self, router: &mut dyn Router) -> Vec<String> {
        let is_missing =
            |&index: &usize| !self.hits(router, index) && !self.possible[index].contains(&None);
        (0..self.keys.len()).filter(is_missing).map(|index| self.keys[index].clone()).collect()
    }

    /// Panics at a value that the key cannot have.
    fn hits(&self, router: &mut dyn Router, index: usize) -> bool {
        let (key, possible) = (&self.keys[index], &self.possible[index]);
        let found = router.read(key);
        assert!(found.is_none() || possible.contains(&found), "{key}: {found:?}, not {possible:?}");
        found.is_some()
    }

    fn set(&mut self, router: &mut dyn Router, index: usize) -> bool {
        let value = (0..self.random.usize(20..1000)).map(|_| self.random.alphanumeric()).collect();
        self.change(router, index, Some(value))
    }

    fn change(&mut self, router: &mut dyn Router, index: usize, value: Option<String>) -> bool {
        let is_acknowledged = router.change(&self.keys[index], value.as_deref());
        if is_acknowledged {
            self.possible[index].clear();
        }
        self.possible[index].push(value);
        is_acknowledged
    }
}
