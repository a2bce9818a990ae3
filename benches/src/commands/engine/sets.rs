//! Sets of new keys on two cores, against one. Each turn has a new store.

use std::task::Poll;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use windrow_engine::nonblocking::{
    Attributes, Barrier, Body, Change, Events, Expiry, KeySpace, Now, Refusal, Status, Store,
    UnstartedWorker, Want, Worker,
};
use windrow_engine::{Config, Db};

use super::{KEY_BYTES, Options, config};
use crate::commands::rig::{Rig, Slot};
use crate::comparison::{Cost, Sample, Section, Side};
use crate::host::{Pinned, Usage};
use crate::interrupt;
use crate::load::Dataset;

/// Small, so that the device is not the limit.
const VALUE: &[u8] = &[7; 100];
const HOT_BYTES: u64 = 16 << 20;
/// A worker starts this many lookups together, and is polled after each such batch.
const BATCH_KEYS: usize = 32;

/// Makes a turn's sets on some cores.
type Turn = fn(&Config, &[usize], Duration) -> Result<Sample>;

pub(super) fn blocking(options: &Options, rig: &Rig<'_>, section: &mut Section) -> Result<()> {
    run(options, rig, section, "with `Handle::put`", put_turn)
}

pub(super) fn of_tenant(options: &Options, rig: &Rig<'_>, section: &mut Section) -> Result<()> {
    run(options, rig, section, "for one tenant, with the non-blocking interface", tenant_turn)
}

fn run(
    options: &Options,
    rig: &Rig<'_>,
    section: &mut Section,
    how: &str,
    turn: Turn,
) -> Result<()> {
    let (cores, device_bytes) = (rig.cores.for_server(2)?, 4 * options.data_size);
    section.work =
        format!("New keys with values of {} bytes, {how}, on cores {cores:?}.", VALUE.len());
    let keys = u32::try_from(device_bytes / VALUE.len() as u64).unwrap_or(u32::MAX);
    let dataset = Dataset::new(keys, KEY_BYTES, VALUE.len())?;
    let on = |cores: &[usize], duration| {
        let config = config(
            &rig.kernel_place(Slot::First, device_bytes)?,
            &dataset,
            cores.len(),
            HOT_BYTES,
        )?;
        windrow_engine::tools::format(&config, true)?;
        let _pinned = Pinned::among(cores)?;
        turn(&config, cores, duration)
    };
    let [two, one] = rig.plan.compare([
        Side::new("two cores", |duration| on(&cores, duration)),
        Side::new("one core", |duration| on(&cores[..1], duration)),
    ])?;
    let rate = two.rate_over(&one, "one core");
    section.judge("1.8× one core", rate.value >= 1.8);
    section.figures = vec![rate];
    section.show([two, one]);
    Ok(())
}

fn key(core: usize, number: u64) -> [u8; KEY_BYTES] {
    ((core as u128) << 64 | u128::from(number)).to_le_bytes()
}

fn put_turn(config: &Config, cores: &[usize], duration: Duration) -> Result<Sample> {
    let db = Db::open(config)?;
    let (before, start) = (Usage::of(std::process::id())?, Instant::now());
    let work = |core: usize| {
        let (_pinned, handle, mut sets) = (Pinned::among(&[core])?, db.handle(), 0);
        while sets == 0 || start.elapsed() < duration {
            interrupt::check()?;
            (sets..)
                .take(BATCH_KEYS)
                .try_for_each(|number| handle.put(&key(core, number), VALUE, None))?;
            sets += BATCH_KEYS as u64;
        }
        Ok(sets)
    };
    let sets = std::thread::scope(|scope| {
        let threads: Vec<_> = cores.iter().map(|&core| scope.spawn(move || work(core))).collect();
        threads.into_iter().map(|thread| thread.join().expect("no panic")).sum::<Result<u64>>()
    })?;
    let cost = Cost {
        seconds: start.elapsed().as_secs_f64(),
        usage: Usage::of(std::process::id())?.since(before),
    };
    ensure!(db.handle().stats()?.stores == sets, "not every set was stored");
    Ok(Sample::new(sets, cost))
}

fn tenant_turn(config: &Config, cores: &[usize], duration: Duration) -> Result<Sample> {
    let mut config = config.clone();
    config.tenants = true;
    let (store, workers) = Store::open(&config)?;
    let store = &store;
    let turns = std::thread::scope(|scope| {
        let spawn = |((number, &core), worker): ((usize, &usize), UnstartedWorker)| {
            scope.spawn(move || {
                let mut worker = worker.start();
                let outcome = Pinned::among(&[core]).and_then(|_pinned| {
                    let space = await_tenant(store, &mut worker, number == 0)?;
                    store_for(&mut worker, space, core, duration)
                });
                worker.close()?;
                outcome
            })
        };
        let threads: Vec<_> = cores.iter().enumerate().zip(workers).map(spawn).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("no panic"))
            .collect::<Result<Vec<_>>>()
    })?;
    let sets = turns.iter().map(|&(sets, _)| sets).sum();
    ensure!(store.stats().stores == sets, "not every set was stored");
    Ok(Sample::new(sets, turns[0].1))
}

/// Polls until the store has a tenant, whom one of the workers `creates`.
fn await_tenant(store: &Store, worker: &mut Worker, creates: bool) -> Result<KeySpace> {
    let admin = store.tenants().expect("it was opened with tenants");
    loop {
        worker.poll(Now::read(), &mut Events::default());
        interrupt::check()?;
        ensure!(!matches!(store.status(), Status::Failed), "the store has failed");
        match admin.list().first() {
            Some(tenant) if worker.is_ready() => return Ok(tenant.space),
            None if creates && worker.is_ready() => {
                let space = admin.unused_key_space()?;
                admin.save(space, admin.quotas_bytes_max(), &[], &mut Barrier::default())?;
            }
            _ => {}
        }
    }
}

fn store_for(
    worker: &mut Worker,
    space: KeySpace,
    core: usize,
    duration: Duration,
) -> Result<(u64, Cost)> {
    let (before, start) = (Usage::of(std::process::id())?, Instant::now());
    let (mut sets, mut barrier, mut lookups) = (0, Barrier::default(), Vec::new());
    let change = Change::Store(Attributes::new(0, Expiry::NEVER), Body::Bytes(VALUE));
    let poll = |worker: &mut Worker| worker.poll(Now::read(), &mut Events::default());
    while sets == 0 || start.elapsed() < duration {
        interrupt::check()?;
        let keys = (sets..).take(BATCH_KEYS).map(|number| key(core, number));
        lookups.extend(keys.clone().map(|key| worker.lookup(space, &key, Want::Header, 0)));
        lookups.iter_mut().for_each(|lookup| worker.start(lookup, false));
        for (key, mut lookup) in keys.zip(lookups.drain(..)) {
            loop {
                let is_resolved = worker.resolve(&mut lookup, &key);
                match is_resolved.then(|| worker.commit(&lookup, &key, change, &mut barrier)) {
                    Some(Ok(_)) => break,
                    None | Some(Err(Refusal::Conflict | Refusal::Busy)) => poll(worker),
                    Some(Err(refusal)) => bail!("a set was refused: {refusal:?}"),
                };
            }
        }
        poll(worker);
        while worker.reached(&mut barrier) == Poll::Pending {
            poll(worker);
        }
        sets += BATCH_KEYS as u64;
    }
    let usage = Usage::of(std::process::id())?.since(before);
    Ok((sets, Cost { seconds: start.elapsed().as_secs_f64(), usage }))
}
