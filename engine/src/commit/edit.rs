//! The part of a commit that holds its partition's lock.

use super::Body;
use crate::format::summary::Entry;
use crate::index::{Pointer, Slot};
use crate::lane::Lane;
use crate::ledger::Charge;
use crate::log::{Busy, Record};
use crate::lookup::{Lookup, Other};
use crate::partition::{Books, Partition, Replaced};
use crate::planted::{Fault, planted};
use crate::refusal::{Refusal, admit, busy, no_room};
use crate::space::Claimant;
use crate::spot::Spot;

/// One change, under its partition's lock.
pub(super) struct Edit<'a> {
    pub lane: &'a Lane,
    pub lookup: &'a Lookup,
    pub partition: &'a Partition,
    pub books: &'a mut Books,
    /// Where the key's new record is.
    pub written: Option<Spot>,
}

impl Edit<'_> {
    pub fn store(
        &mut self,
        record: &mut Record<'_>,
        body: Body<'_>,
        value: &[u8],
    ) -> Result<(), Refusal> {
        let old = self.entry()?;
        if let Body::Upload(upload) = body
            && upload.was_evicted(self.partition, self.books)
        {
            return Err(Refusal::Full);
        }
        // A new value has yet to be read.
        self.replace(old.map(|(slot, _)| (slot, 0)), record)?;
        let value_bytes = record.chunks.map_or(value.len() as u64, |all| all.value_bytes());
        self.lane.counters().stores.add(1);
        self.lane.counters().stored_bytes.add(record.key.len() as u64 + value_bytes);
        Ok(())
    }

    pub fn amend(&mut self, record: &mut Record<'_>) -> Result<(), Refusal> {
        let old = self.entry()?;
        self.replace(old.map(|(slot, pointer)| (slot, pointer.reads)), record)
    }

    /// Returns whether the partition must be flushed for the key to stay gone.
    pub fn delete(&mut self, tombstone: &Record<'_>) -> Result<bool, Refusal> {
        let (old, drive) = (self.entry()?, self.lane.drive());
        // A key that is not in the index may still be in the log, if it was evicted only just now.
        let exposed = self.books.log.flushed_tail() < self.books.cover.tail;
        if old.is_some() || (exposed && !planted(Fault::MissWritesNoTombstone)) {
            self.books
                .log
                .append(drive, tombstone, Claimant::Delete)
                .map_err(|Busy| busy(self.lane))?;
            self.books.cover.position = self.books.log.head();
        }
        if let (Some((slot, pointer)), Some(found)) = (old, self.lookup.found()) {
            self.partition.remove(
                self.books,
                drive,
                slot,
                pointer.address,
                found.charge(self.lookup.hash),
            );
        }
        Ok(self.books.log.flushed() < self.books.cover.position)
    }

    /// `slot` is the key's entry, with its count of reads.
    fn replace(
        &mut self,
        slot: Option<(Slot, u8)>,
        record: &mut Record<'_>,
    ) -> Result<(), Refusal> {
        let drive = self.lane.drive();
        if !self.lane.store().config.evict {
            // An upload's chunks were admitted as they came.
            let new = Charge::of(&Entry::new(record.hash, &record.head, None, 0)).tally().bytes;
            let old =
                self.lookup.found().map_or(0, |found| found.charge(record.hash).tally().bytes);
            let growth_bytes = if record.chunks.is_some() { 0 } else { new.saturating_sub(old) };
            admit(self.lane, growth_bytes)?;
        }

        let old = slot.zip(self.lookup.found()).map(|((slot, reads), found)| Replaced {
            slot,
            reads,
            address: found.spot.address,
            charge: found.charge(record.hash),
        });
        // Floors move under this lock, and tenants are deleted under it.
        let tab = drive.tab(record.head.tenant);
        if let Some(tab) = &tab {
            self.check_tenant()?;
            if !tab.could_hold(Charge::of(&Entry::new(record.hash, &record.head, record.chunks, 0)))
            {
                return Err(Refusal::Full);
            }
        }
        let put = self.partition.put(self.books, drive, record, old, Claimant::Store, tab);
        let address = put.map_err(|Busy| no_room(self.lane, self.partition, self.books))?;
        self.written = Some(Spot::at(self.lane, address));
        if old.is_none() && self.partition.index.is_crowded() {
            drive.want_reclaim();
        }
        Ok(())
    }

    /// Refuses a change whose tenant has been deleted, or has given up the item that was seen.
    fn check_tenant(&self) -> Result<(), Refusal> {
        let (drive, tenant) = (self.lane.drive(), self.lookup.tenant());
        let Some(tenants) = &drive.tenants else { return Ok(()) };
        let seen = self.lookup.found().filter(|_| self.lookup.item().is_some());
        if !tenants.is_current(tenant) {
            Err(Refusal::Full)
        } else if seen.is_some_and(|seen| self.partition.hides(drive, tenant.id, seen.spot.address))
        {
            Err(Refusal::Stale)
        } else {
            Ok(())
        }
    }

    /// The key's entry, if the index is as the lookup saw it.
    pub fn entry(&mut self) -> Result<Option<(Slot, Pointer)>, Refusal> {
        self.check_tenant()?;
        let candidates = self.partition.index.candidates(self.lookup.hash);
        let spot = |pointer: &Pointer| Spot::of(self.lane, *pointer);
        if let Some(found) = self.lookup.found() {
            let entry = candidates.into_iter().find(|(_, pointer)| spot(pointer) == found.spot);
            return entry.map(Some).ok_or(Refusal::Stale);
        }
        if candidates.iter().any(|(_, pointer)| self.lookup.verdict_on(spot(pointer)).is_none()) {
            self.lookup.skips_hidden.set(false);
            return Err(Refusal::Stale);
        }
        // An entry that cannot be read may be this key's, and a key must never have two.
        let verdict = |pointer: &Pointer| self.lookup.verdict_on(spot(pointer));
        if candidates
            .iter()
            .any(|(_, one)| verdict(one) == Some(Other::Unreadable { may_go: false }))
        {
            return Err(Refusal::Failed);
        }
        for (slot, pointer) in candidates {
            let verdict = verdict(&pointer);
            if verdict != Some(Other::AnotherKey) {
                self.lane.counters().damaged.add((verdict != Some(Other::Damaged)).into());
                let guess = Charge::guess(pointer);
                self.partition.remove(self.books, self.lane.drive(), slot, pointer.address, guess);
                self.books.cover_unknown_key();
            }
        }
        Ok(None)
    }
}
