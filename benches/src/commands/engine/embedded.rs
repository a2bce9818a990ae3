//! An open store that holds a dataset, and checked gets from it.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use windrow_engine::{Config, Db, Handle, Stats};

use crate::comparison::{Cost, Sample};
use crate::host::{Pinned, Usage};
use crate::interrupt;
use crate::load::Dataset;
use crate::progress::Progress;

const VERSION: u32 = 1;
const PUTS_BETWEEN_CHECKS: u32 = 4096;

pub(super) struct Embedded {
    db: Db,
    dataset: Dataset,
}

impl Embedded {
    /// The store's own threads run on `cores`, so that their work counts against it.
    pub fn open(config: &Config, dataset: Dataset, cores: &[usize]) -> Result<Self> {
        let _pinned = Pinned::among(cores)?;
        Ok(Self { db: Db::open(config)?, dataset })
    }

    /// Erases the device, and stores every key.
    pub fn create(config: &Config, dataset: Dataset, cores: &[usize]) -> Result<Self> {
        windrow_engine::tools::format(config, true)?;
        let store = Self::open(config, dataset, cores)?;
        let (handle, progress) = (store.db.handle(), Progress::new("loading the engine"));
        let (mut name, mut value) = (Vec::new(), Vec::new());
        for key in 0..store.dataset.keys() {
            name.clear();
            value.clear();
            store.dataset.push_key(key, &mut name);
            store.dataset.push_value(key, VERSION, &mut value);
            handle.put(&name, &value, None)?;
            if key % PUTS_BETWEEN_CHECKS == 0 {
                interrupt::check()?;
                progress.show(f64::from(key) / f64::from(store.dataset.keys()));
            }
        }
        handle.flush()?;
        Ok(store)
    }

    pub fn stats(&self) -> Result<Stats> {
        Ok(self.db.handle().stats()?)
    }

    /// Gets each key once.
    pub fn read_back(&self, batch: NonZeroUsize) -> Result<()> {
        let keys: Vec<u32> = (0..self.dataset.keys()).collect();
        let (handle, mut names) = (self.db.handle(), Vec::new());
        keys.chunks(batch.get()).try_for_each(|keys| self.get(&handle, keys, &mut names))
    }

    /// Gets random keys for a time, with a thread on each core.
    pub fn gets(&self, cores: &[usize], batch: NonZeroUsize, duration: Duration) -> Result<Sample> {
        let (before, start) = (Usage::of(std::process::id())?, Instant::now());
        let work = |core: usize| {
            let _pinned = Pinned::among(&[core])?;
            let (handle, mut random) = (self.db.handle(), fastrand::Rng::new());
            let (mut keys, mut names, mut gets) = (vec![0; batch.get()], Vec::new(), 0);
            while gets == 0 || start.elapsed() < duration {
                keys.fill_with(|| random.u32(..self.dataset.keys()));
                self.get(&handle, &keys, &mut names)?;
                gets += keys.len() as u64;
            }
            Ok(gets)
        };
        let gets = std::thread::scope(|scope| {
            let threads: Vec<_> =
                cores.iter().map(|&core| scope.spawn(move || work(core))).collect();
            threads.into_iter().map(|thread| thread.join().expect("no panic")).sum::<Result<u64>>()
        })?;
        let seconds = start.elapsed().as_secs_f64();
        Ok(Sample::new(gets, Cost { seconds, usage: Usage::of(std::process::id())?.since(before) }))
    }

    /// One call, in which every key must have its value. `names` is working room.
    fn get(&self, handle: &Handle, keys: &[u32], names: &mut Vec<u8>) -> Result<()> {
        interrupt::check()?;
        names.clear();
        keys.iter().for_each(|&key| self.dataset.push_key(key, names));
        let names: Vec<&[u8]> = names.chunks(self.dataset.key_bytes()).collect();
        let mut right = 0;
        handle.get_each(&names, |index, value| {
            let version = value.and_then(|value| self.dataset.version_of(keys[index], value));
            right += usize::from(version == Some(VERSION));
        })?;
        ensure!(right == keys.len(), "only {right} of {} values came back right", keys.len());
        Ok(())
    }
}
