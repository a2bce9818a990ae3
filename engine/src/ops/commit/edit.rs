//! The part of a commit that holds its partition's lock.

use crate::base::clock::Expiry;
use crate::base::config::Durability;
use crate::base::failpoint::{Failpoint, is_enabled};
use crate::format::summary::Entry;
use crate::format::{Generation, RecordId, Stream};
use crate::index::{Pointer, Reads};
use crate::log::allocator::Purpose;
use crate::log::{Busy, Record};
use crate::ops::barrier::Barrier;
use crate::ops::large::Upload;
use crate::ops::lookup::{Lookup, Verdict};
use crate::ops::refusal::{Refusal, check_index_room, check_room, no_room, request_room};
use crate::state::context::DriveContext;
use crate::state::live_data::Charge;
use crate::state::partition::{OldEntry, Partition, PartitionGuard, Removal};
use crate::state::tenant::{Origin, Tenants};

/// Why a record is written.
#[derive(Clone, Copy)]
pub(super) enum Reason<'a> {
    /// The key has a new value, which came in this upload if it is large.
    Store(Option<&'a Upload>),
    Amend,
    /// A tenant's item has been read, and would otherwise soon be evicted.
    Renewal,
}

/// One change to a key that is still as its lookup saw it.
pub(super) struct Edit<'a> {
    cx: &'a DriveContext,
    lookup: &'a Lookup,
    number: usize,
    partition: &'a Partition,
    guard: PartitionGuard<'a>,
    /// The key's entry before the change.
    old: Option<OldEntry>,
    is_touch: bool,
    /// The key had no entry, and has none.
    is_miss: bool,
}

impl<'a> Edit<'a> {
    pub fn begin(cx: &'a DriveContext, lookup: &'a Lookup) -> Result<Self, Refusal> {
        let number = cx.drive().partition_of(lookup.hash);
        let partition = &cx.drive().partitions()[number];
        let guard = partition.lock();
        let mut edit = Self {
            cx,
            lookup,
            number,
            partition,
            guard,
            old: None,
            is_touch: false,
            is_miss: false,
        };
        edit.check_tenant()?;
        edit.guard.admit_change().map_err(|Busy| request_room(cx, Purpose::Delete))?;
        edit.old = edit.validate()?;
        Ok(edit)
    }

    /// The partition's lock makes a key's CAS values rise.
    pub fn take_id(&mut self) -> Result<u64, Refusal> {
        let id = self.guard.ids().take(self.cx.drive().ids());
        id.ok_or_else(|| request_room(self.cx, Purpose::Reclaim))
    }

    /// An id that makes a tenant's item one of its newest. The tenant is checked afterwards, so a
    /// clearing or a deletion either refuses the change or hides its item.
    fn take_serial(&mut self, tenants: &Tenants, charge: Charge) -> Result<u64, Refusal> {
        if !tenants.is_light(charge) {
            self.guard.ids().discard();
        }
        loop {
            let serial = self.take_id()?;
            if tenants.accepts_serial(charge.tenant, serial) {
                self.check_tenant()?;
                return tenants.could_hold(charge).then_some(serial).ok_or(Refusal::Full);
            }
            self.guard.ids().discard();
        }
    }

    /// Appends the key's new record, and gives it a CAS if it `needs_cas`.
    pub fn write(
        &mut self,
        record: &mut Record<'_>,
        needs_cas: bool,
        reason: Reason<'_>,
    ) -> Result<RecordId, Refusal> {
        let (cx, hash, old) = (self.cx, record.hash, self.old);
        let upload = if let Reason::Store(upload) = reason { upload } else { None };
        if upload.is_some_and(Upload::has_lost_chunk) {
            return Err(Refusal::Full);
        }
        check_index_room(cx, &mut self.guard, (old.is_none() && upload.is_none()).into())?;
        let charge_of = |record: &Record<'_>| {
            Charge::of(&Entry::new(hash, &record.header, record.chunks, 0), Generation(0))
        };
        let is_reserved = self.lookup.is_reserved();
        let id = match cx.store().tenants().filter(|_| !is_reserved) {
            Some(tenants) => {
                // Any serial number gives the record its size.
                record.header.serial = 1;
                record.header.serial = self.take_serial(tenants, charge_of(record))?;
                record.header.serial
            }
            None if needs_cas => self.take_id()?,
            None => 0,
        };
        record.header.cas = if needs_cas { id } else { record.header.cas };
        if !cx.store().config().evict && !is_reserved {
            let packed =
                |charge: Charge| charge.totals().packed_bytes(cx.drive().geometry().segment_bytes);
            let granted =
                old.map_or(0, |old| packed(old.charge)) + upload.map_or(0, Upload::growth_bytes);
            check_room(cx, packed(charge_of(record)).saturating_sub(granted))?;
        }

        let reads = match old {
            // The chunks that an append keeps are older than the value.
            _ if upload.is_some_and(|upload| upload.kept_bytes() > 0) => Reads::Inherited,
            Some(old) if matches!(reason, Reason::Store(_)) => old.pointer.reads.inherited(),
            Some(old) => old.pointer.reads,
            None if self.partition.index().ghosts().take(hash) => Reads::Inherited,
            None => Reads::None,
        };
        let origin = if let Reason::Renewal = reason { Origin::Renewal } else { Origin::Client };
        let put = self.guard.put(record, old, reads, origin);
        let address = put.map_err(|Busy| no_room(cx, &mut self.guard))?;
        match reason {
            Reason::Store(_) => self.discount_chunks(upload.map_or(0, Upload::commit)),
            Reason::Amend => {}
            Reason::Renewal => self.guard.logs_mut().log_mut(Stream::New).end_volatility(),
        }
        Ok(cx.drive().allocator().record_at(address))
    }

    /// Changes only the item's expiry. Returns false if its record must be written for that.
    pub fn touch(&mut self, expiry: Expiry) -> bool {
        let old = self.old.expect("the lookup found an item");
        self.is_touch = old.charge.expiry == expiry || self.guard.touch(old, expiry);
        self.is_touch
    }

    pub fn delete(&mut self) -> Result<(), Refusal> {
        let deleted = self.guard.delete(self.lookup.hash, self.old);
        deleted.map_err(|Busy| request_room(self.cx, Purpose::Delete))?;
        self.discount_chunks(0);
        self.is_miss = self.old.is_none();
        Ok(())
    }

    /// Adds to `barrier` what the reply to the change must wait for.
    pub fn finish(mut self, invalidates: bool, barrier: &mut Barrier) {
        let (cx, number, group_commit) = (self.cx, self.number, self.cx.drive().group_commit());
        let round = match cx.store().config().effective_durability() {
            _ if self.lookup.is_reserved() => group_commit.join_next_round(number),
            Durability::Shutdown => 0,
            Durability::Consistent => {
                let is_volatile =
                    |old: OldEntry| self.guard.log(Stream::New).is_volatile(old.pointer.address);
                let is_exposed = self.old.is_some_and(|old| self.is_touch || !is_volatile(old));
                group_commit.mark_dirty(number);
                let ask = || group_commit.ask_for_notes(number);
                let round = self.guard.note_change(self.lookup.hash, is_exposed, ask);
                if is_enabled(Failpoint::NoteNotAwaited) { 0 } else { round }
            }
            _ if self.is_miss && self.guard.are_removals_durable() => 0,
            Durability::Periodic if !invalidates => {
                group_commit.mark_dirty(number);
                0
            }
            _ => group_commit.ask_for_flush(1 << number),
        };
        if round > 0 && !group_commit.has_finished(round) {
            barrier.add(cx.number(), round);
        }
        cx.core().stay_awake();
    }

    /// Notes that the old value's chunks are dead, but for the first `kept`.
    fn discount_chunks(&mut self, kept: u64) {
        if let Some(chunks) = self.lookup.found().and_then(|found| found.chunks.as_ref()) {
            let ids = chunks.ids().skip(kept as usize);
            self.guard.discount_chunks(self.lookup.hash, ids, Removal::Unrecoverable);
        }
    }

    /// Refuses a change whose tenant has been deleted, or has evicted or cleared the item that the
    /// lookup saw.
    fn check_tenant(&self) -> Result<(), Refusal> {
        let space = self.lookup.space();
        let tenants = self.cx.store().tenants().filter(|_| self.lookup.is_of_a_client());
        let Some(tenants) = tenants else { return Ok(()) };
        let seen = self.lookup.found().filter(|_| self.lookup.item().is_some());
        if !tenants.is_current(space) {
            Err(Refusal::Full)
        } else if seen
            .is_some_and(|seen| tenants.hides(space.id, seen.charge(self.lookup.hash).serial))
        {
            Err(Refusal::Conflict)
        } else {
            Ok(())
        }
    }

    /// The key's entry, if the index is as the lookup saw it.
    fn validate(&mut self) -> Result<Option<OldEntry>, Refusal> {
        let (cx, lookup) = (self.cx, self.lookup);
        if let Some(found) = lookup.found() {
            let old = self.guard.entry_of(lookup.hash, found.record_id, found.charge(lookup.hash));
            let untouched = old.filter(|old| old.charge.expiry == found.header.expiry);
            return untouched.map(Some).ok_or(Refusal::Conflict);
        }
        // Under the lock no entry moves.
        if self.partition.index().glance(lookup.hash, |_, _| Some(())).is_none() {
            return Ok(None);
        }
        let candidates = self.partition.index().candidates(lookup.hash);
        let verdict =
            |pointer: Pointer| lookup.verdict_on(cx.drive().allocator().record_at(pointer.address));
        let any = |wanted| candidates.iter().any(|&(_, pointer)| verdict(pointer) == wanted);
        if any(None) {
            return Err(Refusal::Conflict);
        }
        // An entry that cannot be read may be this key's, and a key must never have two entries.
        if any(Some(Verdict::Unreadable { may_be_dropped: false })) {
            return Err(Refusal::Failed);
        }
        for &(slot, pointer) in &candidates {
            let verdict = verdict(pointer);
            if verdict != Some(Verdict::AnotherKey) {
                let old = OldEntry { hash: None, slot, pointer, charge: Charge::guess(pointer) };
                self.guard.condemn(old).map_err(|Busy| request_room(cx, Purpose::Delete))?;
                cx.counters().damaged.add((verdict != Some(Verdict::Damaged)).into());
            }
        }
        Ok(None)
    }
}
