//! The calls that a program makes on a store.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use super::Seat;
use super::call::Call;
use crate::error::{Error, Result};
use crate::format::record::KEY_BYTES_MAX;
use crate::stats::Stats;

/// One thread's way to a [`Db`](super::Db). Every call blocks, and does its reads on the calling
/// thread. A key has from 1 to [`KEY_BYTES_MAX`] bytes, of any values.
pub struct Handle {
    seats: Arc<[Seat]>,
    /// The seat that it tries first, so that threads keep out of each other's way.
    usual: usize,
}

impl Handle {
    pub(super) fn new(seats: Arc<[Seat]>, usual: usize) -> Self {
        Self { seats, usual }
    }

    /// The value of `key`. An item that has expired, was evicted or is damaged has none.
    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        Ok(self.get_many(&[key])?.pop().flatten())
    }

    /// The value of each key, in order. The reads are in flight together. Each answer is that of
    /// some moment during the call, and not all of the same one.
    pub fn get_many(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<Option<Vec<u8>>>> {
        let mut values = Vec::with_capacity(keys.len());
        self.get_each(keys, |_, value| values.push(value.map(<[u8]>::to_vec)))?;
        Ok(values)
    }

    /// Like [`Self::get_many`], but lends each value to `each`, with its key's place in `keys`.
    /// `each` must not call the store, which may have no other queue free.
    pub fn get_each(
        &self,
        keys: &[impl AsRef<[u8]>],
        each: impl FnMut(usize, Option<&[u8]>),
    ) -> Result<()> {
        keys.iter().try_for_each(|key| check_key(key.as_ref()))?;
        self.call(|call| call.get_each(keys, each))
    }

    /// Gives `key` a value of up to [`Self::value_bytes_max`]. With a time to live, the item goes
    /// within a second after that is over, or at once if it is zero.
    ///
    /// It is durable on return under [`Durability::Always`](crate::Durability::Always). After an
    /// error other than [`Error::OutOfService`] the key is as it was.
    pub fn put(&self, key: &[u8], value: &[u8], time_to_live: Option<Duration>) -> Result<()> {
        check_key(key)?;
        self.call(|call| call.put(key, value, time_to_live))
    }

    /// Removes the value of `key`, durably. Returns whether it had one.
    pub fn delete(&self, key: &[u8]) -> Result<bool> {
        check_key(key)?;
        self.call(|call| call.delete(key))
    }

    /// Waits until every change that any handle has made so far is durable.
    pub fn flush(&self) -> Result<()> {
        self.call(Call::flush)
    }

    /// The longest value that the store takes: a quarter of its smallest device, and at most
    /// [`VALUE_BYTES_MAX`](crate::VALUE_BYTES_MAX).
    pub fn value_bytes_max(&self) -> Result<u64> {
        self.call(|call| Ok(call.store().value_bytes_max()))
    }

    /// The store's figures as they are now.
    pub fn stats(&self) -> Result<Stats> {
        self.call(|call| Ok(call.store().stats()))
    }

    /// Runs `work` on a free core, and waits for one if there is none.
    pub(super) fn call<T>(&self, work: impl FnOnce(&mut Call) -> Result<T>) -> Result<T> {
        let (before, from_usual) = self.seats.split_at(self.usual);
        let free = from_usual.iter().chain(before).find_map(Seat::try_lock);
        let mut seat = free.unwrap_or_else(|| self.seats[self.usual].lock());
        let mut call = Call::begin(seat.take().ok_or(Error::Closed)?);
        // A caller's closure may panic, and its seat must not go with it.
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut call)));
        *seat = Some(call.end());
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}

fn check_key(key: &[u8]) -> Result<()> {
    if (1..=KEY_BYTES_MAX).contains(&key.len()) { Ok(()) } else { Err(Error::KeyLength(key.len())) }
}
