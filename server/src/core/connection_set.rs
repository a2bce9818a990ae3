//! A set of connection ids, such as those that are runnable or that wait for the engine.

use std::collections::VecDeque;

/// Keeps the order of insertion, and holds each id at most once.
#[derive(Default)]
pub(super) struct ConnectionSet {
    ids: VecDeque<usize>,
    listed: Vec<bool>,
}

impl ConnectionSet {
    pub fn add(&mut self, id: usize) {
        if self.listed.len() <= id {
            self.listed.resize(id + 1, false);
        }
        if !std::mem::replace(&mut self.listed[id], true) {
            self.ids.push_back(id);
        }
    }

    /// Takes the one that was added first.
    pub fn pop(&mut self) -> Option<usize> {
        self.ids.pop_front().inspect(|&id| self.listed[id] = false)
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.ids.iter().copied()
    }

    pub fn len(&self) -> usize {
        self.ids.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    /// Moves the first connection to the end.
    pub fn rotate(&mut self) {
        if !self.is_empty() {
            self.ids.rotate_left(1);
        }
    }

    pub fn contains(&self, id: usize) -> bool {
        self.listed.get(id) == Some(&true)
    }

    pub fn drain(&mut self) -> impl Iterator<Item = usize> {
        self.ids.drain(..).inspect(|&id| self.listed[id] = false)
    }
}
