//! Copies the live records of the shares that change drives.
//!
//! A cache whose drive has no room for all that it gets leaves the oldest behind. Each partition's
//! index is freed once its keys have been copied, so the move needs no more memory than serving does.

use std::cell::Cell;

use crate::api::worker::Worker;
use crate::base::error::{Error, Result};
use crate::base::ids::TenantId;
use crate::base::task::until;
use crate::device::host::Host;
use crate::device::io::Class;
use crate::format::Stream;
use crate::format::compression::Compressor;
use crate::format::manifest::Chunks;
use crate::format::membership::{Membership, SHARES};
use crate::format::record::Kind;
use crate::format::summary::{Codec, Entry};
use crate::index::Reads;
use crate::log::Record;
use crate::log::contents::Want;
use crate::log::record_reader::read_records;
use crate::log::summary_reader::SummaryReader;
use crate::ops::lookup::{Lookup, Target};
use crate::state::context::DriveContext;
use crate::state::live_data::Charge;
use crate::state::partition::{Pin, Use};
use crate::state::store::StoreState;
use crate::state::tenant::Origin;

/// A cache's drive is filled up to this share of its log, which is about where eviction starts.
const FILL_PERCENT_MAX: u64 = 85;

/// Recovers the store, copies, and stops it cleanly, which makes the copies durable.
pub(super) fn move_keys(
    mut worker: Worker,
    old: &Membership,
    new: &Membership,
    host: &dyn Host,
    progress: &mut dyn FnMut(f64),
) -> Result<()> {
    let contexts = worker.drives().to_vec();
    let context_of =
        |salt| contexts.iter().find(|cx| cx.drive().salt() == salt).expect("holders are present");
    let target =
        |share| (old.holder(share) != new.holder(share)).then(|| context_of(new.holder(share)));
    let mover = Mover {
        targets: (0..SHARES).map(target).collect(),
        left_behind: contexts.iter().map(|_| Cell::new(0.0)).collect(),
        done: Cell::new(0.0),
    };
    let gives = |cx: &&DriveContext| {
        (0..SHARES)
            .any(|share| old.holder(share) == cx.drive().salt() && mover.targets[share].is_some())
    };
    // Reclaim must leave these alone for good, as each loses its index once it has been copied.
    let mut partitions = Vec::new();
    for source in contexts.iter().filter(gives) {
        for (number, partition) in source.drive().partitions().iter().enumerate() {
            assert!(partition.lock().try_claim(), "reclaim starts only after recovery");
            partitions.push((source, number));
        }
    }
    // In the order of the keys' hashes, the targets' indexes fill one after the other.
    partitions.sort_by_key(|&(source, number)| (number << 16) / source.drive().partitions().len());
    let work = async {
        until(|| contexts[0].store().is_ready().then_some(())).await;
        check_entries(contexts[0].store())?;
        for target in contexts.iter().filter(|cx| cx.store().config().evict) {
            mover.left_behind[target.number()].set(excess(target, &contexts, old, new));
        }
        for &(source, number) in &partitions {
            mover.partition(source, number, 1.0 / partitions.len() as f64).await?;
        }
        Ok(())
    };
    let moved = worker.block_on(host, work, || progress(mover.done.get()));
    worker.close_on(host)?;
    moved.unwrap_or(Ok(()))
}

/// Refuses to move keys that may not be evicted, if the server could not index them afterwards.
fn check_entries(store: &StoreState) -> Result<()> {
    let partitions = store.drives().iter().flat_map(|drive| drive.partitions());
    let entries: usize = partitions.map(|partition| partition.index().len()).sum();
    if store.config().evict || entries <= store.config().resized_entries_max {
        return Ok(());
    }
    Err(Error::Invalid(
        "these drives would leave the index too little memory for the keys, so raise the memory \
         limit; the store keeps its old drives"
            .to_owned(),
    ))
}

/// The part of the data coming to `target` that it has no room for, from 0 to 1.
fn excess(target: &DriveContext, all: &[DriveContext], old: &Membership, new: &Membership) -> f64 {
    let drive = target.drive();
    let bytes_from = |source: &DriveContext| {
        let held = (0..SHARES).filter(|&share| old.holder(share) == source.drive().salt());
        let given = held.clone().filter(|&share| new.holder(share) == drive.salt());
        source.drive().packed_bytes() * given.count() as u64 / held.count().max(1) as u64
    };
    let coming_bytes: u64 =
        all.iter().filter(|source| source.number() != target.number()).map(bytes_from).sum();
    let room_bytes =
        (drive.log_bytes() / 100 * FILL_PERCENT_MAX).saturating_sub(drive.packed_bytes());
    coming_bytes.saturating_sub(room_bytes) as f64 / coming_bytes.max(1) as f64
}

/// How far the walk through a partition's live items, from old to new, has come.
struct Walk {
    passed_bytes: u64,
    live_bytes: u64,
}

struct Mover<'a> {
    /// Where each share goes, if it moves.
    targets: Vec<Option<&'a DriveContext>>,
    /// By drive: the oldest part of each partition, from 0 to 1, that is not copied to it.
    left_behind: Vec<Cell<f64>>,
    done: Cell<f64>,
}

impl Mover<'_> {
    /// `weight` is the partition's part of all the work.
    async fn partition(&self, source: &DriveContext, number: usize, weight: f64) -> Result<()> {
        let partition = &source.drive().partitions()[number];
        let members = source.wait_until(|| {
            let mut guard = partition.lock();
            Stream::BOTH
                .into_iter()
                .try_for_each(|stream| guard.logs_mut().log_mut(stream).seal())
                .ok()?;
            let members = Stream::BOTH.into_iter().flat_map(|stream| guard.log(stream).members(..));
            let ids: Vec<_> = members.map(|(_, member)| member.id).collect();
            ids.iter()
                .all(|&id| source.drive().allocator().segment(id).is_reclaimable())
                .then_some(ids)
        });
        let mut ids = members.await;
        ids.sort_by_key(|&id| source.drive().allocator().segment(id).generation());
        let live_bytes = partition.gauges().live().bytes;
        let mut walk = Walk { passed_bytes: 0, live_bytes };
        let step = weight / (ids.len() + 1) as f64;
        for id in ids {
            let Some((codec, end)) = partition.lock().logs().codec(id) else { continue };
            self.segment(source, codec, end, &mut walk).await?;
            self.done.set(self.done.get() + step);
        }
        self.done.set(self.done.get() + step);
        partition.index().clear();
        while partition.index().release_some() {}
        Ok(())
    }

    async fn segment(
        &self,
        source: &DriveContext,
        codec: Codec,
        end: u32,
        walk: &mut Walk,
    ) -> Result<()> {
        let partition = &source.drive().partitions()[usize::from(codec.identity.partition)];
        let unsound = |_| {
            Error::Invalid(format!(
                "a summary on {} cannot be read; run this again",
                source.drive().name()
            ))
        };
        let mut reader = SummaryReader::open(source.io(), codec, end).await.map_err(unsound)?;
        while let Some(entries) = reader.next().await.map_err(unsound)? {
            let is_indexed = |entry: &&Entry| {
                entry.kind.is_item()
                    && partition.index().find(entry.hash, codec.address_of(entry)).is_some()
                    && !partition.hides(entry.tenant, entry.serial(codec.identity.generation))
            };
            let moves = |entry: &&Entry| {
                if !partition.expiry_of(&codec, entry).has_passed(source.seconds()) {
                    walk.passed_bytes +=
                        Charge::of(entry, codec.identity.generation).totals().bytes;
                }
                self.targets[entry.hash.share()].map(DriveContext::number).is_some_and(|target| {
                    let older_bytes = self.left_behind[target].get() * walk.live_bytes as f64;
                    let is_kept = walk.passed_bytes as f64 >= older_bytes
                        || entry.tenant == TenantId::RESERVED;
                    target != source.number() && is_kept
                })
            };
            let entries: Vec<_> =
                entries.iter().filter(is_indexed).filter(moves).copied().collect();
            read_records(source.io(), &codec, &entries, async |entry, mut record| {
                if let Some(Record { header, .. }) = &mut record {
                    header.expiry = partition.expiry_of(&codec, entry);
                    header.serial = entry.serial(codec.identity.generation);
                }
                let target = self.targets[entry.hash.share()].expect("it moves");
                match record {
                    Some(record @ Record { chunks: Some(chunks), .. }) => {
                        copy_large(source, target, record, chunks).await
                    }
                    Some(record) => put(target, &record).await,
                    None => damaged(source),
                }
            })
            .await?;
        }
        Ok(())
    }
}

async fn copy_large(
    source: &DriveContext,
    target: &DriveContext,
    header: Record<'_>,
    chunks: Chunks,
) -> Result<()> {
    let hash = header.hash;
    // Eviction could not make room for such a value, as its own chunks are pinned.
    let is_too_large = target.store().config().evict
        && chunks.value_bytes() > target.drive().geometry().size_bytes / 4;
    if is_too_large || !source.drive().partition(hash).has_chunks(hash, &chunks) {
        return Ok(());
    }
    // Registering an upload keeps reclaim from dropping the chunks before the manifest has been copied.
    let partition = target.drive().partition(hash);
    let pin = partition.lock().pin(Pin { hash, chunks, usage: Use::Upload, growth_bytes: 0 });
    let copied = async {
        for id in chunks.ids() {
            let mut lookup =
                Lookup::new(hash, Target::Chunk { id }, Want::Value, Class::Client { token: 0 });
            until(|| lookup.resolve(source, &[]).then_some(())).await;
            let Some(found) = lookup.found().filter(|_| lookup.item().is_some()) else {
                return match lookup.is_inconclusive() {
                    true => Err(Error::OutOfService(source.drive().name().to_owned())),
                    false => damaged(source),
                };
            };
            let (key, compressor) = (&hash.to_bytes(), &mut Compressor::default());
            let compressor = found.header.compressed.then_some(compressor);
            let mut record = Record::new(hash, Kind::Chunk, key, found.value(), compressor);
            (record.header.tenant, record.header.cas) = (header.header.tenant, id);
            let buffer = &mut Vec::new();
            let Some(record) = target.core().encrypt(record, buffer) else { return Ok(()) };
            put(target, &record).await?;
        }
        put(target, &header).await
    };
    let outcome = copied.await;
    partition.lock().unpin(pin);
    outcome
}

async fn put(target: &DriveContext, record: &Record<'_>) -> Result<()> {
    let drive = target.drive();
    let partition = drive.partition(record.hash);
    // In a cache, reclaim makes room by evicting.
    let may_fill_up = !target.store().config().evict;
    let refuse = |what| {
        Some(Err(Error::Invalid(format!(
            "{} {what}; the store keeps its old drives",
            drive.name()
        ))))
    };
    target
        .wait_until(|| {
            let mut guard = partition.lock();
            // A delayed clearing that came due after the record was read has deleted it, so it is
            // not copied.
            if guard.logs().clearings() > 0
                || (guard.admit_change().is_ok()
                    && guard.put(record, None, Reads::None, Origin::Client).is_ok())
            {
                Some(Ok(()))
            } else if may_fill_up && guard.pressure().has_refused_key() {
                refuse("would have more keys than its index holds, so raise the memory limit")
            } else if drive.fullness().is_exhausted(drive.packed_bytes()) {
                refuse("is too small for its share of the data, so make it larger")
            } else {
                drive.fullness().starve();
                drive.allocator().want_reclaim();
                None
            }
        })
        .await
}

/// A record that cannot be read is a miss already. Leaving it behind makes that final.
fn damaged(source: &DriveContext) -> Result<()> {
    let name = source.drive().name();
    if source.store().config().evict || source.store().config().accept_damage {
        tracing::warn!("an item on {name} is damaged, and was left behind");
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "an item on {name} is damaged; leave such items behind with --accept-damage"
    )))
}
