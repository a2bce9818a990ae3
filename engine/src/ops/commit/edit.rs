//! The part of a commit that holds its partition's lock.

use super::Body;
use crate::format::RecordId;
use crate::format::summary::Entry;
use crate::index::Pointer;
use crate::log::allocator::Purpose;
use crate::log::{Busy, Record};
use crate::ops::lookup::{Lookup, Verdict};
use crate::ops::refusal::{Refusal, check_room, no_room, request_room};
use crate::state::context::DriveContext;
use crate::state::live_data::Charge;
use crate::state::partition::{OldEntry, Partition, PartitionGuard};
use crate::state::removals::Removal;

/// One change, under its partition's lock.
pub(super) struct Edit<'a> {
    pub cx: &'a DriveContext,
    pub lookup: &'a Lookup,
    pub partition: &'a Partition,
    pub guard: PartitionGuard<'a>,
    /// Where the key's new record is.
    pub written: Option<RecordId>,
}

impl Edit<'_> {
    pub fn store(
        &mut self,
        record: &mut Record<'_>,
        body: Body<'_>,
        value: &[u8],
    ) -> Result<(), Refusal> {
        let old = self.validate()?;
        if let Body::Upload(upload) = body
            && upload.was_evicted(&self.guard)
        {
            return Err(Refusal::Full);
        }
        // A new value starts with a read count of 0.
        self.replace(old.map(|(old, _)| old), 0, record)?;
        let value_bytes = record.chunks.map_or(value.len() as u64, |all| all.value_bytes());
        self.cx.counters().stores.add(1);
        self.cx.counters().stored_bytes.add(record.key.len() as u64 + value_bytes);
        Ok(())
    }

    pub fn amend(&mut self, record: &mut Record<'_>) -> Result<(), Refusal> {
        let old = self.validate()?;
        self.replace(old.map(|(old, _)| old), old.map_or(0, |(_, reads)| reads), record)
    }

    /// Returns whether the partition must be flushed for the key to stay gone.
    pub fn delete(&mut self, tombstone: &Record<'_>) -> Result<bool, Refusal> {
        let old = self.validate()?.map(|(old, _)| old);
        self.guard.delete(tombstone, old).map_err(|Busy| request_room(self.cx))
    }

    fn replace(
        &mut self,
        old: Option<OldEntry>,
        reads: u8,
        record: &mut Record<'_>,
    ) -> Result<(), Refusal> {
        if !self.cx.store().config().evict {
            // An upload's chunks were admitted as they came.
            let new = Charge::of(&Entry::new(record.hash, &record.header, None, 0)).totals().bytes;
            let old = old.map_or(0, |old| old.charge.totals().bytes);
            let growth_bytes = if record.chunks.is_some() { 0 } else { new.saturating_sub(old) };
            check_room(self.cx, growth_bytes)?;
        }

        // The account's lock keeps the tenant's floors from moving, and the tenant from being
        // deleted.
        let account = self.partition.lock_account(record.header.tenant);
        if let Some(account) = &account {
            self.check_tenant()?;
            if !account.could_hold(Charge::of(&Entry::new(
                record.hash,
                &record.header,
                record.chunks,
                0,
            ))) {
                return Err(Refusal::Full);
            }
        }
        let put = self.guard.put(record, old, reads, Purpose::Store, account);
        let address = put.map_err(|Busy| no_room(self.cx, &mut self.guard))?;
        self.written = Some(self.cx.drive().allocator().record_at(address));
        Ok(())
    }

    /// Refuses a change whose tenant has been deleted, or has evicted or cleared the item that the
    /// lookup saw.
    fn check_tenant(&self) -> Result<(), Refusal> {
        let space = self.lookup.space();
        let Some(tenants) = self.cx.store().tenants() else { return Ok(()) };
        let seen = self.lookup.found().filter(|_| self.lookup.item().is_some());
        if !tenants.is_current(space) {
            Err(Refusal::Full)
        } else if seen.is_some_and(|seen| self.partition.hides(space.id, seen.record_id.address)) {
            Err(Refusal::Conflict)
        } else {
            Ok(())
        }
    }

    /// The key's entry and its count of reads, if the index is as the lookup saw it.
    pub fn validate(&mut self) -> Result<Option<(OldEntry, u8)>, Refusal> {
        self.check_tenant()?;
        let candidates = self.partition.index().candidates(self.lookup.hash);
        let record_id = |pointer: &Pointer| self.cx.drive().allocator().record_at(pointer.address);
        if let Some(found) = self.lookup.found() {
            let entry =
                candidates.into_iter().find(|(_, pointer)| record_id(pointer) == found.record_id);
            let (slot, Pointer { address, reads, .. }) = entry.ok_or(Refusal::Conflict)?;
            return Ok(Some((
                OldEntry { slot, address, charge: found.charge(self.lookup.hash) },
                reads,
            )));
        }
        if candidates
            .iter()
            .any(|(_, pointer)| self.lookup.verdict_on(record_id(pointer)).is_none())
        {
            self.lookup.skips_hidden.set(false);
            return Err(Refusal::Conflict);
        }
        // An entry that cannot be read may be this key's, and a key must never have two entries.
        let verdict = |pointer: &Pointer| self.lookup.verdict_on(record_id(pointer));
        if candidates
            .iter()
            .any(|(_, one)| verdict(one) == Some(Verdict::Unreadable { may_be_dropped: false }))
        {
            return Err(Refusal::Failed);
        }
        for (slot, pointer) in candidates {
            let verdict = verdict(&pointer);
            if verdict != Some(Verdict::AnotherKey) {
                self.cx.counters().damaged.add((verdict != Some(Verdict::Damaged)).into());
                let old =
                    OldEntry { slot, address: pointer.address, charge: Charge::guess(pointer) };
                self.guard.remove(old, Removal::OfUnknownKey);
            }
        }
        Ok(None)
    }
}
