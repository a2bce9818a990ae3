//! The connections that wait for one thing.

/// Connections, each listed at most once.
#[derive(Default)]
pub(super) struct Roster {
    pub ids: Vec<usize>,
    listed: Vec<bool>,
}

impl Roster {
    pub fn add(&mut self, id: usize) {
        if self.listed.len() <= id {
            self.listed.resize(id + 1, false);
        }
        if !std::mem::replace(&mut self.listed[id], true) {
            self.ids.push(id);
        }
    }

    pub fn holds(&self, id: usize) -> bool {
        self.listed.get(id) == Some(&true)
    }

    pub fn drain(&mut self) -> impl Iterator<Item = usize> {
        self.ids.drain(..).inspect(|&id| self.listed[id] = false)
    }
}
