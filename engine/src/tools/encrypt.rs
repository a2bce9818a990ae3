//! Encrypts a stopped store in place.
//!
//! ```text
//! mark the store ─► reclaim copies every segment, encrypted ─► overwrite the rest ─► unmark it
//! ```
//!
//! A marked store is not served. Each step is safe in a power cut, and a second run repeats them.

use std::cell::Cell;
use std::ops::Range;

use crate::api::store::Store;
use crate::base::config::{Config, Durability};
use crate::base::error::{Error, Result};
use crate::base::task::until;
use crate::device::Access;
use crate::device::host::{Host, System};
use crate::device::io::Io;
use crate::format::cipher::RECORD_PREFIX_BYTES;
use crate::format::secret::{Secret, Unwrapped};
use crate::format::summary::Codec;
use crate::format::superblock::{LABEL, Root, SUPERBLOCK_BYTES, Superblock};
use crate::format::{Address, BLOCK_BYTES, Stream, catalog};
use crate::log::journal::Journal;
use crate::open::discovery::{Discovery, StoreDevice};
use crate::open::placement::PresentDrives;
use crate::open::provision::Provisioner;
use crate::open::quorum::Quorum;
use crate::open::unlock::unlock;
use crate::state::drive::Drive;

/// Copying is about this share of the work, and overwriting the rest.
const COPYING_SHARE: f64 = 0.7;
/// A conversion in which no segment is finished for this long has run out of room.
const STALL_US: u64 = 120_000_000;

/// Encrypts the store with [`Config::key`], and overwrites all that it held in the clear. Each record
/// grows by 40 bytes. A store without room for that is refused, unless [`Config::evict`] lets it lose
/// items. `progress` is told the share that is done, from 0 to 1.
pub fn encrypt(config: &Config, progress: &mut dyn FnMut(f64)) -> Result<()> {
    encrypt_on(config, &System, progress)
}

pub(crate) fn encrypt_on(
    config: &Config,
    host: &dyn Host,
    progress: &mut dyn FnMut(f64),
) -> Result<()> {
    let mut config = Config {
        evict: config.evict,
        // Under `Shutdown`, a crash would empty the store.
        durability: Durability::Always,
        encrypts_below: Some(0),
        ..config.for_tool()
    };
    let drives = all_drives(&config, host)?;
    let Some(keyring) = unlock(&config, drives.iter().map(StoreDevice::secret))?.1 else {
        return Err(Error::Invalid("give the key to encrypt with, in --key-file".to_owned()));
    };
    if !keyring.secrets.is_converting && keyring.is_rotating {
        return Err(Error::Invalid(
            "the store is encrypted already, and keeps its old key; to replace that, start the \
             server with both keys"
                .to_owned(),
        ));
    }
    if !keyring.secrets.is_converting {
        return Ok(());
    }
    let superblocks = || drives.iter().map(|drive| &drive.file.superblock);
    config.served_until_ms = superblocks().map(|one| one.written_at.wall_ms).max();
    if !config.evict && superblocks().all(|one| one.secret.wrapped().is_none()) {
        check_room(&config, &drives, host)?;
    }

    let quorum = agree(&drives, host)?;
    config.encrypts_below = Some(quorum.ids.take(0));
    let store = copy_all(&config, quorum, host, &mut |done| progress(done * COPYING_SHARE))?;
    let (state, share) = (store.state(), (1.0 - COPYING_SHARE) / drives.len() as f64);
    let mut files = Vec::new();
    for (number, drive) in state.drives().iter().enumerate() {
        let provisioner = Provisioner::claim(drive.device(), host)?;
        let file = provisioner.reread()?;
        let used = provisioner.read_with(async |io| used_ranges(io, drive, &file.superblock).await);
        let used = used.ok_or_else(|| Error::OutOfService(drive.name().to_owned()))?;
        provisioner.overwrite(&gaps(used, drive.geometry().size_bytes), |done| {
            progress(COPYING_SHARE + share * (number as f64 + done));
        })?;
        files.push(file);
    }

    let keyring = state.keyring().expect("it was opened with a key");
    let secrets = Unwrapped { is_converting: false, ..keyring.secrets.clone() };
    state.drives().iter().zip(files).try_for_each(|(drive, mut file)| {
        file.superblock.secret = Secret::Wrapped(secrets.wrap(&keyring.master));
        Provisioner::new(drive.device(), host)?.write_superblock(&mut file)
    })
}

/// A drive that was left out would keep its data in the clear.
fn all_drives(config: &Config, host: &dyn Host) -> Result<Vec<StoreDevice>> {
    let mut discovery = Discovery::new(config, host, Access::Write)?;
    discovery.unusable.pop().map_or(Ok(()), Err)?;
    if let Some(candidate) = discovery.candidates.first() {
        return Err(Error::Invalid(format!(
            "{} holds no store that has run; a new store needs only --key-file",
            candidate.spec
        )));
    }
    discovery.check_sizes()?;
    let superblocks: Vec<_> = discovery.members.iter().map(|one| &one.file.superblock).collect();
    let present = PresentDrives::new(&superblocks);
    if present.missing() > 0 || !superblocks.iter().all(|one| present.is_member(one)) {
        return Err(Error::Invalid(
            "name all of the store's drives and no others, or first give up the missing ones with \
             `windrow resize --forget-missing`"
                .to_owned(),
        ));
    }
    if present.have_diverged() {
        return Err(Error::Invalid(
            "these drives were used separately and have diverged; start once without -M, which \
             erases them"
                .to_owned(),
        ));
    }
    Ok(discovery.members)
}

fn agree(drives: &[StoreDevice], host: &dyn Host) -> Result<Quorum> {
    let mut drives = drives.to_vec();
    for StoreDevice { device, file, .. } in &mut drives {
        *file = Provisioner::new(&**device, host)?.reread()?;
    }
    let superblocks: Vec<_> = drives.iter().map(|drive| &drive.file.superblock).collect();
    Quorum::agree(drives.clone(), &PresentDrives::new(&superblocks), host, false)
}

/// Refuses a store that is too full, while it can still be served as it is.
fn check_room(config: &Config, drives: &[StoreDevice], host: &dyn Host) -> Result<()> {
    let clear = Config { key: None, encrypts_below: None, ..config.clone() };
    let (store, mut workers) = match Store::with_quorum(&clear, agree(drives, host)?, host) {
        // An earlier run has passed this check, and was cut short after it had written the catalog.
        Err(Error::Locked { .. }) => return Ok(()),
        opened => opened?,
    };
    let (state, mut worker) = (store.state(), workers.remove(0).start());
    worker.block_on(host, until(|| state.is_ready().then_some(())), || {});
    worker.close_on(host)?;
    let is_too_full = |drive: &&Drive| {
        let records: usize = drive.partitions().iter().map(|one| one.index().len()).sum();
        !drive.has_room_for((records * RECORD_PREFIX_BYTES) as u64)
    };
    state.drives().iter().find(is_too_full).map_or(Ok(()), |drive| Err(no_room(drive)))
}

fn no_room(drive: &Drive) -> Error {
    Error::Invalid(format!(
        "{} has no room for its records to grow by {RECORD_PREFIX_BYTES} bytes each; enlarge the \
         store with `windrow resize`, or let a cache lose items with --evict",
        drive.name()
    ))
}

/// Runs the store until reclaim has replaced every older segment, and stops it cleanly.
fn copy_all(
    config: &Config,
    quorum: Quorum,
    host: &dyn Host,
    progress: &mut dyn FnMut(f64),
) -> Result<Store> {
    let (store, mut workers) = Store::with_quorum(config, quorum, host)?;
    let mut worker = workers.remove(0).start();
    let (contexts, done) = (worker.drives().to_vec(), Cell::new(0.0));
    let left_on = |drive: &Drive| {
        let generation = |id| drive.allocator().segment(id).generation().0;
        let is_old = |&id: &_| generation(id) > 0 && Some(generation(id)) < config.encrypts_below;
        drive.geometry().log_segments().filter(is_old).count()
    };
    let work = async {
        let (cx, drives) = (&contexts[0], store.state().drives());
        until(|| cx.core().is_ready().then_some(())).await;
        let all: usize = drives.iter().map(left_on).sum();
        let (mut last, mut deadline_us) = (usize::MAX, 0);
        while let left @ 1.. = drives.iter().map(left_on).sum() {
            let now_us = cx.now().monotonic_us;
            if std::mem::replace(&mut last, left) != left {
                deadline_us = now_us + STALL_US;
            } else if now_us > deadline_us {
                return Err(no_room(drives.iter().max_by_key(|one| left_on(one)).expect("some")));
            }
            done.set(1.0 - left as f64 / all as f64);
            drives.iter().for_each(|drive| drive.allocator().want_reclaim());
            until(|| cx.has_come(now_us + 50_000).then_some(())).await;
        }
        Ok(())
    };
    let copied = worker.block_on(host, work, || progress(done.get()));
    drop(contexts);
    worker.close_on(host)?;
    copied.expect("a failure has a cause").map(|()| store)
}

/// All that a drive which has been stopped cleanly still needs. None if some of it cannot be read.
async fn used_ranges(io: &Io, drive: &Drive, superblock: &Superblock) -> Option<Vec<Range<u64>>> {
    let (salt, geometry) = (superblock.salt, superblock.geometry);
    let Root::Journal(root) = &superblock.root else { return None };
    let mut used = Journal::new(root.clone(), salt, geometry).checkpoints(io).await?;
    let mut keep = |start: Address, bytes: usize| used.push(start.0..start.plus(bytes).0);
    superblock.copies().into_iter().chain([LABEL]).for_each(|copy| keep(copy, SUPERBLOCK_BYTES));
    for start in [0, 1].map(|copy| catalog::address(&geometry, copy)) {
        let stated = catalog::stated_bytes(&io.fetch(start, BLOCK_BYTES).await.ok()?, salt);
        keep(start, stated.unwrap_or(0).next_multiple_of(BLOCK_BYTES));
    }
    for (codec, end) in segments(drive) {
        let seal = io.fetch(codec.seal_address(), BLOCK_BYTES).await.ok()?;
        let summary_bytes = (codec.decode_seal(&seal, end, &mut Vec::new())? + 1) * BLOCK_BYTES;
        keep(codec.start, end as usize);
        keep(codec.start.plus(codec.segment_bytes as usize - summary_bytes), summary_bytes);
    }
    Some(used)
}

/// The segments of a drive's logs, and where their batches end.
fn segments(drive: &Drive) -> Vec<(Codec, u32)> {
    let mut all = Vec::new();
    for guard in drive.partitions().iter().map(|partition| partition.lock()) {
        for log in Stream::BOTH.map(|stream| guard.log(stream)) {
            all.extend(log.members(..).filter_map(|(sequence, _)| log.codec(sequence)));
        }
    }
    all
}

/// What lies between the ranges, up to `end`.
fn gaps(mut ranges: Vec<Range<u64>>, end: u64) -> Vec<Range<u64>> {
    ranges.push(end..end);
    ranges.sort_by_key(|range| range.start);
    let mut reached = 0;
    let gap = |next: Range<u64>| {
        let start = reached;
        reached = next.end.max(start);
        start..next.start
    };
    ranges.into_iter().map(gap).filter(|gap| !gap.is_empty()).collect()
}
