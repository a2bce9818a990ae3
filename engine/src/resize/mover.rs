//! Copies the live records of the shares that change drives.

use std::cell::Cell;

use crate::error::{Error, Result};
use crate::format::compression::Compressor;
use crate::format::membership::{Membership, SHARES};
use crate::format::record::{Chunks, Kind};
use crate::format::summary::{Codec, Entry};
use crate::host::Host;
use crate::io::Class;
use crate::item::Want;
use crate::lane::Lane;
use crate::log::Record;
use crate::lookup::{Lookup, Target};
use crate::partition::Uploading;
use crate::record_reader::read_records;
use crate::space::Claimant;
use crate::summary_reader::SummaryReader;
use crate::task::until;
use crate::worker::Worker;

/// Recovers the store, copies, and stops it cleanly, which makes the copies durable.
pub(super) fn move_keys(
    mut worker: Worker,
    old: &Membership,
    new: &Membership,
    host: &dyn Host,
    progress: &mut dyn FnMut(f64),
) -> Result<()> {
    let lanes = worker.lanes.clone();
    let lane_of =
        |salt| lanes.iter().find(|lane| lane.drive().salt == salt).expect("holders are present");
    let target =
        |share| (old.holder(share) != new.holder(share)).then(|| lane_of(new.holder(share)));
    let mover = Mover { targets: (0..SHARES).map(target).collect(), done: Cell::new(0.0) };
    let gives = |lane: &&Lane| {
        (0..SHARES)
            .any(|share| old.holder(share) == lane.drive().salt && mover.targets[share].is_some())
    };
    let sources: Vec<_> = lanes.iter().filter(gives).collect();
    let work = async {
        until(|| lanes[0].store().recovery.is_ready().then_some(())).await;
        let partitions: usize = sources.iter().map(|lane| lane.drive().partitions.len()).sum();
        for source in &sources {
            for partition in 0..source.drive().partitions.len() {
                mover.partition(source, partition, 1.0 / partitions as f64).await?;
            }
        }
        Ok(())
    };
    let moved = worker.block_on(host, work, || progress(mover.done.get()));
    worker.close_on(host)?;
    moved.unwrap_or(Ok(()))
}

struct Mover<'a> {
    /// Where each share goes, if it moves.
    targets: Vec<Option<&'a Lane>>,
    done: Cell<f64>,
}

impl Mover<'_> {
    /// `weight` is the partition's part of all the work.
    async fn partition(&self, source: &Lane, number: usize, weight: f64) -> Result<()> {
        let (drive, partition) = (source.drive(), &source.drive().partitions[number]);
        // Reclaim must not move records from behind the walk to ahead of it, or the reverse.
        source
            .patiently(|| {
                (!std::mem::replace(&mut partition.lock().reclaiming, true)).then_some(())
            })
            .await;
        let last = source.patiently(|| {
            let log = &mut partition.lock().log;
            log.seal(drive).ok()?;
            Some(log.head().sequence).filter(|&last| log.is_written(last))
        });
        let (last, mut sequence) = (last.await, partition.lock().log.tail());
        let step = weight / (last.0 + 2 - sequence.0) as f64;
        while let Some((codec, end)) = {
            let books = partition.lock();
            books.log.codec(drive, sequence)
        } {
            self.segment(source, codec, end).await?;
            self.done.set(self.done.get() + step);
            sequence = sequence.next();
        }
        self.done.set(self.done.get() + step);
        partition.lock().reclaiming = false;
        Ok(())
    }

    async fn segment(&self, source: &Lane, codec: Codec, end: u32) -> Result<()> {
        let partition = &source.drive().partitions[usize::from(codec.identity.partition)];
        let unsound = |_| {
            Error::Invalid(format!(
                "a summary on {} cannot be read; run this again",
                source.drive().name()
            ))
        };
        let mut reader = SummaryReader::open(source.io(), codec, end).await.map_err(unsound)?;
        while let Some(entries) = reader.next().await.map_err(unsound)? {
            let moves = |entry: &&Entry| {
                matches!(entry.kind, Kind::Value | Kind::Large)
                    && self.targets[entry.hash.share()]
                        .is_some_and(|target| target.number() != source.number())
                    && partition.index.find(entry.hash, codec.address_of(entry)).is_some()
                    && !partition.hides(source.drive(), entry.tenant, codec.address_of(entry))
            };
            let entries: Vec<_> = entries.iter().filter(moves).copied().collect();
            read_records(source.io(), &codec, &entries, async |entry, record| {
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

async fn copy_large(source: &Lane, target: &Lane, head: Record<'_>, chunks: Chunks) -> Result<()> {
    let hash = head.hash;
    if !source.drive().partition(hash).has_chunks(hash, &chunks) {
        return Ok(());
    }
    // As an upload, its chunks are safe from reclaim until the head has followed them.
    let partition = target.drive().partition(hash);
    partition.lock().uploads.push(Uploading { chunks, bytes: 0 });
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
            let compressor = found.head.compressed.then_some(compressor);
            let mut record = Record::new(hash, Kind::Chunk, key, found.value(), compressor);
            (record.head.tenant, record.head.cas) = (head.head.tenant, id);
            put(target, &record).await?;
        }
        put(target, &head).await
    };
    let outcome = copied.await;
    partition.lock().uploads.clear();
    outcome
}

async fn put(target: &Lane, record: &Record<'_>) -> Result<()> {
    let drive = target.drive();
    let partition = drive.partition(record.hash);
    let refuse = |what| {
        Some(Err(Error::Invalid(format!(
            "{} {what}; the store keeps its old drives",
            drive.name()
        ))))
    };
    target
        .patiently(|| {
            let books = &mut *partition.lock();
            // A delayed clearing that has come due since the record was read has taken it too.
            if books.clearings > 0
                || partition
                    .put(
                        books,
                        drive,
                        &mut { *record },
                        None,
                        Claimant::Store,
                        drive.tab(record.head.tenant),
                    )
                    .is_ok()
            {
                Some(Ok(()))
            } else if books.refused_key {
                refuse("would have more keys than its index holds, so raise the memory limit")
            } else if drive.fullness.is_exhausted() {
                refuse("is too small for its share of the data, so make it larger")
            } else {
                drive.want_reclaim();
                None
            }
        })
        .await
}

/// A record that cannot be read is a miss already. Leaving it behind makes that final.
fn damaged(source: &Lane) -> Result<()> {
    let name = source.drive().name();
    if source.store().config.accept_damage {
        tracing::warn!("an item on {name} is damaged, and was left behind");
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "an item on {name} is damaged; leave such items behind with --accept-damage"
    )))
}
