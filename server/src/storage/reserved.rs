//! Reads and writes the server's own records, in the store's reserved key space.

use std::collections::VecDeque;
use std::task::Poll;

use arrayvec::ArrayVec;
use windrow_engine::nonblocking::{
    Attributes, Barrier, Body, Change, Expiry, KeySpace, Lookup, Refusal, Value, Want, Worker,
};

/// The token of the reads that belong to no connection.
pub const TOKEN: u64 = u64::MAX;

/// The keys of all such records. `docs/format.md` describes their values.
#[derive(Clone, Copy)]
pub enum Key {
    /// A copy of the state of catching up.
    State(u8),
    /// A page of the record of changes, and a piece of its open page. The slots are used in turn.
    Page(u64),
    Slot(u8),
    /// A page of the dashboard's history.
    History {
        tier: u8,
        slot: u8,
    },
}

impl Key {
    fn bytes(self) -> ArrayVec<u8, 9> {
        match self {
            Self::State(copy) => [b's', copy].into_iter().collect(),
            Self::Page(page) => [b'p'].into_iter().chain(page.to_le_bytes()).collect(),
            Self::Slot(slot) => [b't', slot].into_iter().collect(),
            Self::History { tier, slot } => [b'h', tier, slot].into_iter().collect(),
        }
    }

    /// The history goes by itself once no admin port renews it.
    fn expiry(self, worker: &Worker) -> Expiry {
        match self {
            Self::History { .. } => worker.expiry_in(2 * 24 * 3600),
            _ => Expiry::NEVER,
        }
    }
}

/// Reads one key at a time.
#[derive(Default)]
pub struct Reader(Option<Lookup>);

impl Reader {
    /// Passes the key's value to `take`, or none if it is absent or unreadable. While this is
    /// pending it must be called with the same key.
    pub fn read<T>(
        &mut self,
        (worker, token): (&Worker, u64),
        key: Key,
        take: impl FnOnce(Option<&[u8]>) -> T,
    ) -> Poll<T> {
        let key = key.bytes();
        let new = || worker.lookup(KeySpace::RESERVED, &key, Want::Value, token);
        let lookup = self.0.get_or_insert_with(new);
        if !worker.resolve(lookup, &key) {
            return Poll::Pending;
        }
        let taken = take(match lookup.item().map(|item| item.value) {
            Some(Value::Bytes(bytes)) => Some(bytes),
            _ => None,
        });
        self.0 = None;
        Poll::Ready(taken)
    }
}

/// Writes and deletes keys, in order.
#[derive(Default)]
pub struct Writer {
    queue: VecDeque<(Key, Option<Vec<u8>>)>,
    lookup: Option<Lookup>,
    /// What has been written is durable once this is reached.
    pub barrier: Barrier,
    /// The store has refused a page or a piece.
    pub has_failed: bool,
    /// The last attempt to commit has found no room.
    pub lacks_room: bool,
}

impl Writer {
    pub fn put(&mut self, key: Key, value: Vec<u8>) {
        self.queue.push_back((key, Some(value)));
    }

    pub fn delete(&mut self, key: Key) {
        self.queue.push_back((key, None));
    }

    /// Returns whether all has been committed.
    pub fn poll(&mut self, worker: &Worker) -> bool {
        while let Some((name, value)) = self.queue.front() {
            let key = name.bytes();
            let new = || worker.lookup(KeySpace::RESERVED, &key, Want::Header, TOKEN);
            let lookup = self.lookup.get_or_insert_with(new);
            if !worker.resolve(lookup, &key) {
                return false;
            }
            let store =
                |value| Change::Store(Attributes::new(0, name.expiry(worker)), Body::Bytes(value));
            let change = value.as_deref().map_or(Change::Delete, store);
            let outcome = worker.commit(lookup, &key, change, &mut self.barrier);
            self.lacks_room = outcome == Err(Refusal::Busy);
            match outcome {
                Err(Refusal::Conflict) => continue,
                Err(Refusal::Busy) => return false,
                Err(_) => self.has_failed |= value.is_some() && !matches!(name, Key::State(_)),
                Ok(_) => {}
            }
            self.lookup = None;
            self.queue.pop_front();
        }
        true
    }
}
