//! Reclaims one segment: copies what stays, retires it, and drops what is left.

use parking_lot::Mutex;

use super::announce::{Evicted, announce};
use super::liveness::{ENTRIES_PER_TURN, Liveness};
use super::policy::{Keep, Plan, Policy};
use crate::base::failpoint::{Failpoint, is_enabled};
use crate::base::ids::TenantId;
use crate::format::record::Kind;
use crate::format::summary::{ENTRY_BYTES, Entry};
use crate::format::{Position, Stream};
use crate::index::{Pointer, Reads};
use crate::log::entry_reader::EntryReader;
use crate::log::keyring::CoreKeys;
use crate::log::record_reader::read_records;
use crate::log::summary_reader::Unsound;
use crate::log::{Busy, Record};
use crate::state::context::DriveContext;
use crate::state::partition::{Partition, PartitionGuard, Removal};

/// What a victim's records have taken in the main log.
#[derive(Clone, Copy)]
pub(super) struct Evacuated {
    pub copied_bytes: u64,
    /// The part of that which is tombstones.
    pub carried_bytes: u64,
    /// The log that the victim was in.
    pub stream: Stream,
}

/// Why an evacuation is given up.
enum Stop {
    /// A clearing has taken the victim.
    Cleared,
    /// Neither its summary nor its batches can be read, or a record that may not be lost.
    Unsound,
    /// A record that must be kept has no segment to go to.
    NoRoom,
}

pub(super) struct Victim<'a> {
    cx: &'a DriveContext,
    partition: &'a Partition,
    policy: &'a Mutex<Policy>,
    plan: Plan,
    liveness: Liveness<'a>,
    end: u32,
    clearings: u64,
    /// Where its copies start in the main log.
    start: Position,
    carried_bytes: u64,
    /// Some index entries still point into it.
    has_leftovers: bool,
    /// Some of those are of items that should have been kept.
    lacked_room: bool,
}

impl<'a> Victim<'a> {
    /// Waits until the segment can be read. Returns none if it has left the logs.
    pub async fn begin(
        cx: &'a DriveContext,
        policy: &'a Mutex<Policy>,
        plan: Plan,
    ) -> Option<Self> {
        let partition = &cx.drive().partitions()[plan.partition];
        let sealed = cx.wait_until(|| {
            let mut guard = partition.lock();
            let Some((codec, end)) = guard.logs().codec(plan.segment) else { return Some(None) };
            // Only a crowded index makes an open segment the victim.
            let log = guard.logs_mut().log_mut(codec.identity.stream);
            if log.is_open_at(codec.start) {
                log.seal().ok()?;
            }
            cx.drive().allocator().segment(plan.segment).is_reclaimable().then(|| {
                guard.logs_mut().begin_evacuation(plan.segment);
                let main = guard.log(Stream::Main);
                let next_segment = Position { sequence: main.current(), offset: 0 };
                Some((codec, end, guard.logs().clearings(), main.head().max(next_segment)))
            })
        });
        let (codec, end, clearings, start) = sealed.await?;
        Some(Self {
            cx,
            partition,
            policy,
            plan,
            liveness: Liveness::new(cx, codec),
            end,
            clearings,
            start,
            carried_bytes: 0,
            has_leftovers: false,
            lacked_room: false,
        })
    }

    /// Copies what stays to the main log. Returns none if the victim cannot be retired.
    pub async fn evacuate(&mut self) -> Option<Evacuated> {
        let (mut reader, drive) = (self.reader(), self.cx.drive());
        let outcome = async {
            while let Some(entries) = reader.next().await.map_err(|Unsound| Stop::Unsound)? {
                self.keep_some(&entries).await?;
            }
            Ok(())
        };
        let outcome = outcome.await;
        let mut guard = self.lock().ok()?;
        guard.logs_mut().log_mut(Stream::Main).close_batch();
        if reader.scan.is_some() {
            self.cx.counters().damaged.add(1);
            tracing::warn!("a summary on {} is damaged; read its segment instead", drive.name());
        }
        match outcome {
            Ok(()) => {
                let offset = |at: Position| {
                    at.sequence.0 * u64::from(drive.geometry().segment_bytes) + u64::from(at.offset)
                };
                let copied_bytes =
                    offset(guard.log(Stream::Main).head()).saturating_sub(offset(self.start));
                let (carried_bytes, stream) =
                    (self.carried_bytes, self.liveness.codec.identity.stream);
                return Some(Evacuated { copied_bytes, carried_bytes, stream });
            }
            Err(Stop::Cleared) => {}
            Err(Stop::Unsound) => self.give_up_partition(guard),
            Err(Stop::NoRoom) => {
                drop(guard);
                self.policy.lock().note_stuck(drive, self.plan);
            }
        }
        None
    }

    /// Takes the victim out of its log for good, and frees it.
    pub async fn retire(mut self) {
        let (cx, drive, id) = (self.cx, self.cx.drive(), self.plan.segment);
        let partitions = 1 << self.plan.partition;
        let commit = async || cx.await_round(drive.group_commit().ask_for_flush(partitions)).await;
        if is_enabled(Failpoint::EvictedBeforeRetired) {
            self.drop_leftovers().await;
        }
        // The copies must be durable first, and so must whatever has replaced the dead records.
        let copied = self.partition.lock().log(Stream::Main).progress();
        commit().await;
        let Ok(()) = self.lock().map(|mut guard| guard.logs_mut().retire(id, copied)) else {
            return;
        };
        if !is_enabled(Failpoint::SegmentFreedEarly) {
            commit().await;
        }
        self.drop_leftovers().await;
        self.partition.lock().end_evacuation(id);
        drive.release(&[id]);
        cx.counters().reclaimed_segments.add(1);
    }

    /// Copies the entries that stay.
    async fn keep_some(&mut self, entries: &[Entry]) -> Result<(), Stop> {
        let mut keep = Vec::new();
        for turn in entries.chunks(ENTRIES_PER_TURN) {
            self.partition.index().prefetch(turn.iter().map(Entry::index_hash));
            for entry in turn {
                if let Some(tombstone) = self.liveness.needed_tombstone(entry) {
                    self.append(|guard| guard.carry(&tombstone.into())).await?;
                    self.carried_bytes += u64::from(entry.size_bytes) + ENTRY_BYTES as u64;
                }
                let Some(pointer) = self.indexed(entry) else { continue };
                let reads = match entry.kind {
                    Kind::Chunk => self.liveness.reads_of_owner(entry).await,
                    _ if self.liveness.drop_if_dead(entry) => continue,
                    _ => Some(pointer)
                        .filter(|_| !self.liveness.is_hidden(entry))
                        .map(|one| one.reads),
                };
                match reads
                    .is_some_and(|reads| self.keeps(reads) || entry.tenant == TenantId::RESERVED)
                {
                    true => keep.push(*entry),
                    false => self.has_leftovers = true,
                }
            }
            self.cx.pause().await;
        }
        self.copy_all(&keep).await
    }

    fn indexed(&self, entry: &Entry) -> Option<Pointer> {
        (entry.kind.is_item() || entry.kind == Kind::Chunk)
            .then(|| self.liveness.pointer_to(entry))?
    }

    fn keeps(&self, reads: Reads) -> bool {
        match self.plan.keep {
            Keep::All => true,
            Keep::Read => {
                reads > Reads::None
                    && self.cx.drive().writes().budget().admits(reads == Reads::Often)
            }
            Keep::None => false,
        }
    }

    async fn copy_all(&mut self, entries: &[Entry]) -> Result<(), Stop> {
        let (cx, codec) = (self.cx, self.liveness.codec);
        read_records(cx.io(), &codec, entries, async |entry, record| self.copy(entry, record).await)
            .await
    }

    async fn copy(&mut self, entry: &Entry, record: Option<Record<'_>>) -> Result<(), Stop> {
        let (counters, config) = (self.cx.counters(), self.cx.store().config());
        let evict = config.evict;
        // A conversion would go on to overwrite what might yet be read or repaired.
        if record.is_none() && config.encrypts_below.is_some() && !evict && !config.accept_damage {
            return Err(Stop::Unsound);
        }
        let is_whole = |record: &Record<'_>| {
            record.chunks.is_none_or(|chunks| self.partition.has_chunks(entry.hash, &chunks))
        };
        let (core, buffer) = (self.cx.core(), &mut Vec::new());
        let record = match record {
            Some(clear)
                if !clear.header.is_encrypted
                    && core.keys().is_some_and(CoreKeys::is_converting) =>
            {
                core.encrypt(clear, buffer)
            }
            record => record,
        };
        let Some(record) = record.filter(is_whole) else {
            drop(self.lock()?);
            // A value that has lost a chunk to eviction is counted when its manifest is dropped.
            let is_evicted = record.is_some() && evict;
            counters.damaged.add((!is_evicted).into());
            (self.has_leftovers, self.lacked_room) = (true, self.lacked_room || is_evicted);
            return Ok(());
        };
        let attempt = |guard: &mut PartitionGuard<'_>| {
            let Some(old) = guard.entry_in(&self.liveness.codec, entry) else { return Ok(()) };
            // An item that eviction has spared must be read again to be spared the next time.
            let reads = if self.plan.keep == Keep::All { old.pointer.reads } else { Reads::None };
            guard.copy(record, old, reads).map(|()| counters.copies.add(1))
        };
        match self.append(attempt).await {
            Err(Stop::NoRoom) if evict => (self.has_leftovers, self.lacked_room) = (true, true),
            outcome => outcome?,
        }
        Ok(())
    }

    /// Repeats an append to the main log until there is room for it, if there can be.
    async fn append(
        &self,
        attempt: impl Fn(&mut PartitionGuard<'_>) -> Result<(), Busy>,
    ) -> Result<(), Stop> {
        let once = || -> Result<bool, Stop> {
            let mut guard = self.lock()?;
            Ok(attempt(&mut guard).is_ok())
        };
        let settled = || match once() {
            Ok(false) if self.policy.lock().expects_room(self.cx.drive()) => None,
            // The log has an open segment, so only a write buffer is lacking.
            Ok(false) if self.partition.lock().log(Stream::Main).open_records().is_some() => None,
            Ok(false) => Some(once()),
            outcome => Some(outcome),
        };
        self.cx.wait_until(settled).await?.then_some(()).ok_or(Stop::NoRoom)
    }

    /// Removes the entries that still point into the retired victim.
    async fn drop_leftovers(&mut self) {
        if !std::mem::take(&mut self.has_leftovers) {
            return;
        }
        let mut reader = self.reader();
        loop {
            match reader.next().await {
                Ok(Some(entries)) => self.drop_some(&entries).await,
                Ok(None) => break,
                // No index entry may outlive its segment.
                Err(Unsound) => break self.count_lost(),
            }
        }
        self.partition.lock().logs_mut().log_mut(Stream::Main).close_batch();
    }

    async fn drop_some(&mut self, entries: &[Entry]) {
        let listener = self.cx.store().eviction_listener().get();
        let mut pinned = Vec::new();
        for turn in entries.chunks(ENTRIES_PER_TURN) {
            self.partition.index().prefetch(turn.iter().map(Entry::index_hash));
            let (mut guard, mut evicted) = (self.partition.lock(), Vec::new());
            for entry in
                turn.iter().filter(|entry| entry.kind.is_item() || entry.kind == Kind::Chunk)
            {
                // A client may have begun to read the value since the chunk was passed over.
                match entry.kind == Kind::Chunk && guard.pins().holds(entry) {
                    true => pinned.extend(self.indexed(entry).map(|_| *entry)),
                    false => evicted.extend(self.drop_entry(&mut guard, entry)),
                }
            }
            drop(guard);
            let age_seconds = self.age_seconds();
            self.cx.store().eviction_ages().add(evicted.len() as u64, age_seconds);
            if let Some(listener) = listener.filter(|one| one.is_listening()) {
                announce(self.cx, &self.liveness.codec, &evicted, age_seconds, &**listener).await;
            }
            self.cx.pause().await;
        }
        let (cx, codec) = (self.cx, self.liveness.codec);
        for entry in &pinned {
            let mut guard = None;
            let _ = read_records(cx.io(), &codec, &[*entry], async |entry, record| {
                let locked = guard.insert(self.partition.lock());
                let copy = record.zip(locked.entry_in(&codec, entry));
                copy.map_or(Ok(()), |(record, old)| locked.copy(record, old, Reads::None))
            })
            .await;
            self.drop_entry(&mut guard.expect("each entry is passed on"), entry);
        }
    }

    fn age_seconds(&self) -> u32 {
        let opened_at = self.cx.drive().allocator().segment(self.plan.segment).opened_at();
        self.cx.seconds().saturating_sub(opened_at)
    }

    /// Returns the item if this has evicted one.
    fn drop_entry(&self, guard: &mut PartitionGuard<'_>, entry: &Entry) -> Option<Evicted> {
        let old = guard.entry_in(&self.liveness.codec, entry)?;
        guard.remove(old, Removal::Unrecoverable);
        let (counters, index) = (self.cx.counters(), self.partition.index());
        if entry.kind == Kind::Chunk {
            guard.pressure().note_dead_chunk();
        } else if (self.plan.keep != Keep::All || self.lacked_room)
            && !self.liveness.is_hidden(entry)
        {
            if self.plan.for_index { &counters.index_evictions } else { &counters.evictions }
                .add(1);
            index.ghosts().add(entry.hash, index.len());
            let (expiry, reads) = (old.charge.expiry, old.pointer.reads);
            return Some(Evicted { entry: *entry, expiry, reads });
        }
        None
    }

    fn count_lost(&self) {
        self.cx.counters().damaged.add(self.partition.lock().remove_all_in(self.plan.segment));
    }

    /// The victim's tombstones are lost, so any older record of the partition could come back.
    fn give_up_partition(&self, mut guard: PartitionGuard<'_>) {
        let (config, drive) = (self.cx.store().config(), self.cx.drive());
        self.cx.counters().damaged.add(1);
        if !config.evict && !config.accept_damage {
            return self.cx.fail(&std::io::Error::other(
                "damage on it would cost keys; restore it, or accept the loss with --accept-damage",
            ));
        }
        tracing::error!(
            "damage in partition {} of {} cannot be tied to a key, so its {} items are lost",
            self.plan.partition,
            drive.name(),
            guard.live_data().live().items
        );
        guard.clear();
        drive.group_commit().ask_for_flush(1 << self.plan.partition);
    }

    fn reader(&self) -> EntryReader<'a> {
        EntryReader::new(
            self.cx.io(),
            self.cx.store().hasher(),
            (self.liveness.codec, self.end),
            true,
        )
    }

    /// After a clearing the segment may be reused, and its addresses then mean other records.
    fn lock(&self) -> Result<PartitionGuard<'a>, Stop> {
        let guard = self.partition.lock();
        if guard.logs().clearings() == self.clearings { Ok(guard) } else { Err(Stop::Cleared) }
    }
}
