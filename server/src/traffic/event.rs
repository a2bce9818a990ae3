//! A request for one key, once it has been carried out.

use windrow_engine::nonblocking::KeySpace;

pub struct Event<'a> {
    pub space: KeySpace,
    pub key: &'a [u8],
    pub fingerprint: u64,
    /// The second on the store's clock.
    pub now: u32,
    pub action: Action,
    /// What it has found, stored or deleted. There is none for a miss or a refusal.
    pub value: Option<Value>,
}

/// Commands and outcomes are named as in memcached's `watch`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Get,
    Touch,
    Store {
        command: &'static str,
        status: &'static str,
        /// It was refused, and the old value was deleted.
        drops_old: bool,
    },
    Delete {
        command: &'static str,
    },
}

#[derive(Clone, Copy)]
pub struct Value {
    pub size_bytes: u64,
    /// None if it does not expire.
    pub seconds_left: Option<u32>,
}
