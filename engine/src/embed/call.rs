//! One blocking call: it drives a borrowed core until it has its answer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use crate::barrier::Barrier;
use crate::clock::{Expiry, Now};
use crate::commit::{Attributes, Body, Change};
use crate::error::{Error, Result};
use crate::format::record::INLINE_BYTES_MAX;
use crate::item::{Value, Want};
use crate::large::{Large, LargeReader, Lost, Upload};
use crate::lookup::Lookup;
use crate::refusal::Refusal;
use crate::store::Store;
use crate::tenant::Tenant;
use crate::worker::{Core, Events, Worker};

/// How many keys of a batch are looked up ahead of the one being answered.
const LOOKUPS_IN_FLIGHT: usize = 256;
/// They are hashed this many at a time, so that their cache misses overlap.
const BATCH_KEYS: usize = 16;

pub(super) struct Call {
    worker: Worker,
}

impl Call {
    pub fn begin(core: Core) -> Self {
        let mut worker = core.start_bare();
        // This moves the store's clock on, which expiry is judged by.
        worker.poll(Now::read(), &mut Events::default());
        Self { worker }
    }

    /// Gives the core back, with nothing in flight.
    pub fn end(mut self) -> Core {
        self.wait(|worker| worker.lanes.iter().all(|lane| lane.io().is_idle()).then_some(()));
        let (store, number) = (self.store().0, self.worker.turn.core);
        let queues: Vec<_> = self.worker.lanes.iter().map(|lane| lane.io().clone()).collect();
        drop(self);
        let parts =
            queues.into_iter().map(|io| io.into_scheduler().expect("no lookup outlives a call"));
        Core::new(store, number, parts.collect())
    }

    pub fn store(&self) -> Store {
        Store(Arc::clone(&self.worker.turn.store))
    }

    pub fn get_each(
        &mut self,
        keys: &[impl AsRef<[u8]>],
        mut each: impl FnMut(usize, Option<&[u8]>),
    ) -> Result<()> {
        let mut batches = keys.chunks(BATCH_KEYS);
        let mut started = VecDeque::with_capacity(keys.len().min(LOOKUPS_IN_FLIGHT));
        for (number, key) in keys.iter().map(AsRef::as_ref).enumerate() {
            // While answers come from RAM, looking far ahead would only spoil the prefetches.
            let reads = started.front().is_some_and(Lookup::is_reading);
            let ahead = if reads { LOOKUPS_IN_FLIGHT - BATCH_KEYS } else { BATCH_KEYS / 2 };
            while let Some(batch) = (started.len() <= ahead).then(|| batches.next()).flatten() {
                let first = started.len();
                started.extend(
                    batch
                        .iter()
                        .map(|key| self.worker.lookup(Tenant::NONE, key.as_ref(), Want::Hit, 0)),
                );
                started.range_mut(first..).for_each(|lookup| self.worker.start(lookup, false));
            }
            let lookup = started.front_mut().expect("each key has a lookup");
            self.value(lookup, key, |value| each(number, value))?;
            started.pop_front();
        }
        Ok(())
    }

    pub fn put(&mut self, key: &[u8], value: &[u8], time_to_live: Option<Duration>) -> Result<()> {
        let (value_bytes, limit_bytes) = (value.len() as u64, self.store().value_bytes_max());
        if value_bytes > limit_bytes {
            return Err(Error::ValueTooLarge { value_bytes, limit_bytes });
        }
        let upload =
            (value.len() > INLINE_BYTES_MAX).then(|| self.upload(key, value)).transpose()?;
        let body = upload.as_ref().map_or(Body::Bytes(value), Body::Upload);
        let expiry = time_to_live.map_or(Expiry::NEVER, |time| self.expiry_after(time));
        self.change(key, Change::Store(Attributes::new(0, expiry), body)).map(drop)
    }

    pub fn delete(&mut self, key: &[u8]) -> Result<bool> {
        self.change(key, Change::Delete)
    }

    pub fn flush(&mut self) -> Result<()> {
        let mut barrier = Barrier::default();
        self.worker.flush(&mut barrier);
        self.reach(barrier)
    }

    /// Runs the core until `check` gives a value.
    pub fn wait<T>(&mut self, mut check: impl FnMut(&Worker) -> Option<T>) -> T {
        let mut worked = true;
        loop {
            if let Some(found) = check(&self.worker) {
                return found;
            }
            if !worked {
                self.worker.idle();
            }
            worked = self.worker.poll(Now::read(), &mut Events::default());
        }
    }

    fn value(
        &mut self,
        lookup: &mut Lookup,
        key: &[u8],
        give: impl FnOnce(Option<&[u8]>),
    ) -> Result<()> {
        let mut lost = None;
        loop {
            self.wait(|worker| worker.resolve(lookup, key).then_some(()));
            match lookup.item().map(|item| item.value) {
                Some(Value::Bytes(bytes)) => break give(Some(bytes)),
                // Chunks also go when their value is replaced, and then the key has a newer one.
                Some(Value::Large(large)) if lost != Some(large) => match self.read_large(large) {
                    Ok(value) => break give(Some(&value)),
                    Err(Lost::ForGood) => lost = Some(large),
                    Err(Lost::ForNow) => return Err(self.error(key, Refusal::Failed)),
                },
                _ if lookup.is_inconclusive() => {
                    return Err(self.error(key, Refusal::Failed));
                }
                _ => break give(None),
            }
        }
        Ok(())
    }

    fn read_large(&mut self, large: Large) -> std::result::Result<Vec<u8>, Lost> {
        let mut value = Vec::with_capacity(large.chunks.value_bytes() as usize);
        let mut reader = LargeReader::new(large, 0);
        self.wait(|worker| {
            loop {
                match ready(worker.read_large(&mut reader))? {
                    Ok([]) => return Some(Ok(())),
                    Ok(chunk) => value.extend_from_slice(chunk),
                    Err(lost) => return Some(Err(lost)),
                }
                reader.advance();
            }
        })?;
        Ok(value)
    }

    fn upload(&mut self, key: &[u8], mut value: &[u8]) -> Result<Upload> {
        let mut upload = self.insist(key, |worker| {
            Some(worker.begin_upload(Tenant::NONE, key, value.len() as u64))
        })?;
        while let Some(chunk) =
            value.split_off(..upload.wants_bytes()).filter(|chunk| !chunk.is_empty())
        {
            self.insist(key, |worker| Some(worker.upload(&mut upload, chunk)))?;
        }
        Ok(upload)
    }

    /// Returns whether the key had a value, once the change may be acknowledged.
    fn change(&mut self, key: &[u8], change: Change<'_>) -> Result<bool> {
        let (mut lookup, mut barrier) =
            (self.worker.lookup(Tenant::NONE, key, Want::Head, 0), Barrier::default());
        self.insist(key, |worker| {
            let resolved = worker.resolve(&mut lookup, key);
            resolved.then(|| worker.commit(&lookup, key, change, &mut barrier))
        })?;
        self.reach(barrier)?;
        Ok(lookup.item().is_some())
    }

    /// Repeats `attempt` until it succeeds or never can. It gives none while it waits for a read.
    fn insist<T>(
        &mut self,
        key: &[u8],
        mut attempt: impl FnMut(&Worker) -> Option<std::result::Result<T, Refusal>>,
    ) -> Result<T> {
        let outcome = self.wait(|worker| {
            loop {
                match attempt(worker)? {
                    Err(Refusal::Stale) => {}
                    // This core does not reclaim, so the one that does must hear of the need.
                    Err(Refusal::Busy) => {
                        let hash = worker.turn.store.hasher.hash(Tenant::NONE.id, key);
                        worker.lane_of(hash).drive().writer_bell.ring();
                        return None;
                    }
                    outcome => return Some(outcome),
                }
            }
        });
        outcome.map_err(|refusal| self.error(key, refusal))
    }

    fn reach(&mut self, mut barrier: Barrier) -> Result<()> {
        self.wait(|worker| ready(worker.reached(&mut barrier))).map_err(|_| {
            let drives = self.worker.turn.store.drives.iter();
            let failed: Vec<_> =
                drives.filter(|drive| !drive.service.is_up()).map(|drive| drive.name()).collect();
            Error::OutOfService(failed.join(" and "))
        })
    }

    fn error(&self, key: &[u8], refusal: Refusal) -> Error {
        let hash = self.worker.turn.store.hasher.hash(Tenant::NONE.id, key);
        let name = self.worker.lane_of(hash).drive().name().to_owned();
        if refusal == Refusal::Failed { Error::OutOfService(name) } else { Error::Full(name) }
    }

    /// Expiry is in whole seconds, and rounding up keeps an item for all of its time.
    fn expiry_after(&self, time: Duration) -> Expiry {
        if time.is_zero() {
            return self.worker.expiry_in(0);
        }
        let now_ms = self.worker.turn.store.clock.reading(Now::read()).store_ms;
        let second = (u128::from(now_ms) + time.as_millis() + 1).div_ceil(1000);
        Expiry(second.try_into().unwrap_or(u32::MAX))
    }
}

fn ready<T>(poll: Poll<T>) -> Option<T> {
    if let Poll::Ready(value) = poll { Some(value) } else { None }
}
