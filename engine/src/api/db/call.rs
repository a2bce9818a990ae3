//! One blocking call, which polls a borrowed worker until it has its answer.

use std::collections::VecDeque;
use std::task::Poll;
use std::time::Duration;

use crate::api::store::Store;
use crate::api::worker::{Events, UnstartedWorker, Worker};
use crate::base::clock::{Expiry, Now};
use crate::base::error::{Error, Result};
use crate::base::ids::KeySpace;
use crate::format::record::INLINE_BYTES_MAX;
use crate::log::contents::Want;
use crate::ops::barrier::Barrier;
use crate::ops::commit::{Attributes, Body, Change};
use crate::ops::item::{Item, Value};
use crate::ops::key_scan::{KeyScan, ScanStep};
use crate::ops::large::{Large, LargeReader, Lost, Upload};
use crate::ops::lookup::Lookup;
use crate::ops::refusal::Refusal;

/// How many keys of a batch are looked up ahead of the one being answered.
const LOOKUPS_IN_FLIGHT: usize = 256;
/// Keys are hashed this many at a time, so that their cache misses overlap.
const BATCH_KEYS: usize = 16;
/// A scan gives its worker back once it has found this many keys.
const SCAN_BATCH_KEYS: usize = 1024;

pub(super) struct Call {
    worker: Worker,
}

impl Call {
    pub fn begin(worker: UnstartedWorker) -> Self {
        let mut worker = worker.start_without_tasks();
        // This moves the store's clock on, which expiry is judged by.
        worker.poll(Now::read(), &mut Events::default());
        Self { worker }
    }

    /// Gives the worker back, with nothing in flight.
    pub fn end(mut self) -> UnstartedWorker {
        self.wait(|worker| worker.drives().iter().all(|cx| cx.io().is_idle()).then_some(()));
        self.worker.into_unstarted()
    }

    pub fn store(&self) -> &Store {
        self.worker.store()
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
                    batch.iter().map(|key| {
                        self.worker.lookup(KeySpace::DEFAULT, key.as_ref(), Want::Hit, 0)
                    }),
                );
                started.range_mut(first..).for_each(|lookup| self.worker.start(lookup, false));
            }
            let lookup = started.front_mut().expect("each key has a lookup");
            self.value(lookup, key, |value| each(number, value))?;
            started.pop_front();
        }
        Ok(())
    }

    pub fn get_with_cas(&mut self, key: &[u8]) -> Result<Option<(Vec<u8>, u64)>> {
        let mut lookup = self.worker.lookup(KeySpace::DEFAULT, key, Want::Hit, 0);
        let mut found = None;
        self.value(&mut lookup, key, |value| found = value.map(<[u8]>::to_vec))?;
        Ok(found.zip(lookup.item().map(|item| item.cas)))
    }

    /// Stores the value if `allows` accepts the key's current CAS, which is none if the key has no
    /// value. Returns that CAS.
    pub fn put_if(
        &mut self,
        key: &[u8],
        value: &[u8],
        time_to_live: Option<Duration>,
        allows: impl Fn(Option<u64>) -> bool,
    ) -> Result<Option<u64>> {
        let (value_bytes, limit_bytes) = (value.len() as u64, self.store().value_bytes_max());
        if value_bytes > limit_bytes {
            return Err(Error::ValueTooLarge { value_bytes, limit_bytes });
        }
        let upload =
            (value.len() > INLINE_BYTES_MAX).then(|| self.upload(key, value)).transpose()?;
        let body = upload.as_ref().map_or(Body::Bytes(value), Body::Upload);
        let change = Change::Store(self.attributes(time_to_live), body);
        self.change(key, Want::Header, |item| allows(item.map(|item| item.cas)).then_some(change))
    }

    pub fn touch(&mut self, key: &[u8], time_to_live: Option<Duration>) -> Result<bool> {
        let Attributes { expiry, .. } = self.attributes(time_to_live);
        let amend = |item: Item<'_>| Change::Amend(Attributes { expiry, ..item.attributes() });
        // Another thread's delete may not be durable yet, and this one must be.
        let on_miss = (time_to_live == Some(Duration::ZERO)).then_some(Change::Delete);
        Ok(self.change(key, Want::Value, |item| item.map(amend).or(on_miss))?.is_some())
    }

    pub fn delete(&mut self, key: &[u8]) -> Result<bool> {
        Ok(self.change(key, Want::Header, |_| Some(Change::Delete))?.is_some())
    }

    pub fn clear(&mut self) -> Result<()> {
        let mut barrier = Barrier::default();
        let outcome = self.worker.clear(KeySpace::DEFAULT, self.worker.expiry_in(0), &mut barrier);
        self.reach(barrier)?;
        outcome.map_err(|_| self.out_of_service())
    }

    /// Adds a batch of keys to `keys`. Returns whether the scan goes on.
    pub fn scan(&mut self, scan: &mut KeyScan, keys: &mut VecDeque<Vec<u8>>) -> Result<bool> {
        let ended = self.wait(|worker| {
            loop {
                match worker.scan(scan, |item| keys.push_back(item.key.to_vec())) {
                    ScanStep::Paused if keys.len() < SCAN_BATCH_KEYS => {}
                    // Only when paused does the scan hold none of this worker's buffers.
                    ScanStep::Paused => return Some(None),
                    ScanStep::Reading | ScanStep::Busy => return None,
                    ScanStep::Ended { whole } => return Some(Some(whole)),
                }
            }
        });
        let all_are_up = self.worker.state().drives().iter().all(|drive| drive.is_serving());
        match ended {
            _ if !all_are_up => Err(self.out_of_service()),
            Some(false) => Err(Error::IncompleteScan),
            _ => Ok(ended.is_none()),
        }
    }

    pub fn flush(&mut self) -> Result<()> {
        let mut barrier = Barrier::default();
        self.worker.flush(&mut barrier);
        self.reach(barrier)
    }

    /// Runs the worker until `check` gives a value.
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
                // Chunks are also lost when their value is replaced, so the key is resolved again
                // in case it has a newer value.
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
        let mut lookup = self.worker.lookup(KeySpace::DEFAULT, key, Want::Header, 0);
        let mut upload = self.insist(key, |worker| {
            worker
                .resolve(&mut lookup, key)
                .then(|| worker.begin_replacement(&lookup, value.len() as u64))
        })?;
        while let Some(chunk) =
            value.split_off(..upload.wants_bytes()).filter(|chunk| !chunk.is_empty())
        {
            self.insist(key, |worker| Some(worker.upload(&mut upload, chunk)))?;
        }
        Ok(upload)
    }

    /// Makes the change, if any, that `decide` gives for the key's present item. Returns that
    /// item's CAS once the change may be acknowledged.
    fn change<'a>(
        &mut self,
        key: &[u8],
        want: Want,
        decide: impl Fn(Option<Item<'_>>) -> Option<Change<'a>>,
    ) -> Result<Option<u64>> {
        let mut lookup = self.worker.lookup(KeySpace::DEFAULT, key, want, 0);
        let mut barrier = Barrier::default();
        self.insist(key, |worker| {
            worker.resolve(&mut lookup, key).then(|| match decide(lookup.item()) {
                Some(change) => worker.commit(&lookup, key, change, &mut barrier).map(drop),
                None if lookup.is_inconclusive() => Err(Refusal::Failed),
                None => Ok(()),
            })
        })?;
        self.reach(barrier)?;
        Ok(lookup.item().map(|item| item.cas))
    }

    /// Repeats `attempt` until it succeeds or fails for good. `attempt` returns none while it waits
    /// for a read.
    fn insist<T>(
        &mut self,
        key: &[u8],
        mut attempt: impl FnMut(&Worker) -> Option<std::result::Result<T, Refusal>>,
    ) -> Result<T> {
        let outcome = self.wait(|worker| {
            loop {
                match attempt(worker)? {
                    Err(Refusal::Conflict) => {}
                    // This worker does not reclaim, so it wakes the drive's writer, which does.
                    Err(Refusal::Busy) => {
                        let hash = worker.state().hasher().hash(KeySpace::DEFAULT.id, key);
                        worker.drive_of(hash).drive().group_commit().wake_writer();
                        return None;
                    }
                    outcome => return Some(outcome),
                }
            }
        });
        outcome.map_err(|refusal| self.error(key, refusal))
    }

    fn reach(&mut self, mut barrier: Barrier) -> Result<()> {
        self.wait(|worker| ready(worker.reached(&mut barrier))).map_err(|_| self.out_of_service())
    }

    fn out_of_service(&self) -> Error {
        let drives = self.worker.state().drives().iter();
        let down: Vec<_> =
            drives.filter(|drive| !drive.is_serving()).map(|drive| drive.name()).collect();
        Error::OutOfService(down.join(" and "))
    }

    fn error(&self, key: &[u8], refusal: Refusal) -> Error {
        let hash = self.worker.state().hasher().hash(KeySpace::DEFAULT.id, key);
        let name = self.worker.drive_of(hash).drive().name().to_owned();
        if refusal == Refusal::Failed { Error::OutOfService(name) } else { Error::Full(name) }
    }

    fn attributes(&self, time_to_live: Option<Duration>) -> Attributes {
        Attributes::new(0, time_to_live.map_or(Expiry::NEVER, |time| self.expiry_after(time)))
    }

    /// Expiry is in whole seconds, and rounding up keeps an item for all of its time.
    fn expiry_after(&self, time: Duration) -> Expiry {
        if time.is_zero() {
            return self.worker.expiry_in(0);
        }
        let now_ms = self.worker.state().clock().reading(Now::read()).store_ms;
        let second = (u128::from(now_ms) + time.as_millis() + 1).div_ceil(1000);
        Expiry(second.try_into().unwrap_or(u32::MAX))
    }
}

fn ready<T>(poll: Poll<T>) -> Option<T> {
    if let Poll::Ready(value) = poll { Some(value) } else { None }
}
