//! How much is asked of a server at once.
//!
//! A batch's reads are all written before a reply is taken. That cannot deadlock, because its keys
//! are few and short enough for a socket's buffer.

use super::item::Key;

pub const ITEMS_MAX: usize = 256;
const KEY_BYTES: usize = 16 << 10;
const VALUE_BYTES: usize = 4 << 20;

/// What a batch can still take. Its last item may go over.
pub struct Capacity {
    items: usize,
    key_bytes: usize,
    value_bytes: usize,
}

impl Capacity {
    pub fn new(items: usize) -> Self {
        Self { items: items.min(ITEMS_MAX), key_bytes: KEY_BYTES, value_bytes: VALUE_BYTES }
    }

    pub fn is_left(&self) -> bool {
        self.items > 0 && self.key_bytes > 0 && self.value_bytes > 0
    }

    pub fn take(&mut self, key: &Key, value_bytes: usize) {
        self.items = self.items.saturating_sub(1);
        self.key_bytes = self.key_bytes.saturating_sub(key.bytes().len());
        self.value_bytes = self.value_bytes.saturating_sub(value_bytes);
    }
}
