//! The calls that a program makes on a store.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use super::call::Call;
use super::{Keys, SharedWorker};
use crate::base::error::{Error, Result};
use crate::base::limits::KEY_BYTES_MAX;
use crate::base::stats::Stats;

/// The outcome of [`Handle::compare_and_swap`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Swap {
    /// The key has the new value.
    Stored,
    /// The key has been given another value since, and keeps it.
    Changed,
    /// The key has no value.
    NotFound,
}

/// One thread's handle to a [`Db`](super::Db). Every call blocks, and does its reads on the calling
/// thread. A key has from 1 to [`KEY_BYTES_MAX`] bytes, of any values.
pub struct Handle {
    workers: Arc<[SharedWorker]>,
    /// The worker that it tries first, so that threads keep out of each other's way.
    usual: usize,
}

impl Handle {
    pub(super) fn new(workers: Arc<[SharedWorker]>, usual: usize) -> Self {
        Self { workers, usual }
    }

    /// The value of `key`. An item that has expired, was evicted or is damaged has none.
    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        Ok(self.get_many(&[key])?.pop().flatten())
    }

    /// Like [`Self::get`], with the item's CAS: a number that differs for each value that the key
    /// has had, for [`Self::compare_and_swap`].
    pub fn get_with_cas(&self, key: &[u8]) -> Result<Option<(Vec<u8>, u64)>> {
        check_key(key)?;
        self.call(|call| call.get_with_cas(key))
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

    /// Gives `key` a value of up to [`Self::value_bytes_max`]. With a time to live, the item
    /// expires within a second after that is over, or at once if it is zero.
    ///
    /// What a crash can undo after the return depends on the [`Durability`](crate::Durability).
    /// After an error other than [`Error::OutOfService`] the key is as it was.
    pub fn put(&self, key: &[u8], value: &[u8], time_to_live: Option<Duration>) -> Result<()> {
        check_key(key)?;
        self.call(|call| call.put_if(key, value, time_to_live, |_| true)).map(drop)
    }

    /// Like [`Self::put`], but only if `key` has no value. Returns whether it has stored this one.
    pub fn add(&self, key: &[u8], value: &[u8], time_to_live: Option<Duration>) -> Result<bool> {
        check_key(key)?;
        let found = self.call(|call| call.put_if(key, value, time_to_live, |cas| cas.is_none()))?;
        Ok(found.is_none())
    }

    /// Like [`Self::put`], but only if `key` still has the value that [`Self::get_with_cas`] gave
    /// with `cas`.
    pub fn compare_and_swap(
        &self,
        key: &[u8],
        cas: u64,
        value: &[u8],
        time_to_live: Option<Duration>,
    ) -> Result<Swap> {
        check_key(key)?;
        let is_same = |found| found == Some(cas);
        Ok(match self.call(|call| call.put_if(key, value, time_to_live, is_same))? {
            found if is_same(found) => Swap::Stored,
            Some(_) => Swap::Changed,
            None => Swap::NotFound,
        })
    }

    /// Gives the item of `key` a new time to live, or none, and keeps its value and its CAS.
    /// Returns whether there was an item.
    pub fn touch(&self, key: &[u8], time_to_live: Option<Duration>) -> Result<bool> {
        check_key(key)?;
        self.call(|call| call.touch(key, time_to_live))
    }

    /// Removes the value of `key`, durably. Returns whether it had one.
    pub fn delete(&self, key: &[u8]) -> Result<bool> {
        check_key(key)?;
        self.call(|call| call.delete(key))
    }

    /// Removes every item, durably.
    pub fn clear(&self) -> Result<()> {
        self.call(Call::clear)
    }

    /// The keys of all items, in no order. The store may be used and changed meanwhile, from this
    /// thread too. An item that stays as it is throughout is listed; one that is changed or removed
    /// may be. A key may come more than once, as reclaim moves items.
    pub fn keys(&self) -> Keys<'_> {
        Keys::new(self)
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

    /// Runs `work` on a free worker, and waits for one if there is none.
    pub(super) fn call<T>(&self, work: impl FnOnce(&mut Call) -> Result<T>) -> Result<T> {
        let (before, from_usual) = self.workers.split_at(self.usual);
        let free = from_usual.iter().chain(before).find_map(|worker| worker.try_lock());
        let mut worker = free.unwrap_or_else(|| self.workers[self.usual].lock());
        let mut call = Call::begin(worker.take().ok_or(Error::Closed)?);
        // A caller's closure may panic, and the worker must still be put back.
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut call)));
        *worker = Some(call.end());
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
