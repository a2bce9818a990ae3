//! Decides whether a record is the one that a lookup is after, and whether it still counts.

use std::ops::Range;

use super::{Candidate, Lookup, Progress, Target, Verdict};
use crate::base::failpoint::{Failpoint, is_enabled};
use crate::base::hash::KeyHash;
use crate::base::ids::TenantId;
use crate::cache::{OfferedOn, RecordView};
use crate::device::io::Fetched;
use crate::format::RecordId;
use crate::format::manifest::Chunks;
use crate::format::record::{Kind, RecordHeader};
use crate::format::summary::Entry;
use crate::index::{Pointer, Reads};
use crate::log::contents::{Contents, Want};
use crate::state::context::DriveContext;
use crate::state::live_data::Charge;
use crate::state::partition::{Partition, Removal, Touches};

/// The record that a lookup has found.
pub(crate) struct Found {
    pub record_id: RecordId,
    pub header: RecordHeader,
    pub chunks: Option<Chunks>,
    /// Kept only if the value was wanted.
    pub(super) bytes: Option<Fetched>,
    /// The value's range in `bytes`.
    pub(super) value: Range<u32>,
    /// The wanted parts of the record are valid and, for a large value, all its chunks are indexed.
    pub(super) is_intact: bool,
    /// Its tenant has evicted or cleared it.
    pub(super) hidden: bool,
    /// The caller has hidden it for now, as it is older than a mark.
    pub(super) is_withheld: bool,
    pub(super) is_from_hot_cache: bool,
    pub reads: Reads,
    pub(super) age_seconds: u32,
}

impl Found {
    #[inline]
    pub fn charge(&self, hash: KeyHash) -> Charge {
        Charge::of(&Entry::new(hash, &self.header, self.chunks, 0), self.record_id.generation)
    }

    #[inline]
    pub fn value(&self) -> &[u8] {
        match (&self.chunks, &self.bytes) {
            (Some(chunks), _) => chunks.encoded(),
            (None, Some(bytes)) => &bytes[self.value.start as usize..self.value.end as usize],
            (None, None) => &[],
        }
    }
}

impl Lookup {
    /// Checks a record from the log, and offers it to the hot cache.
    pub(super) fn examine_stored(
        &mut self,
        cx: &DriveContext,
        candidate: Candidate,
        bytes: Fetched,
        key: &[u8],
    ) {
        let record_id = candidate.record_id;
        let binding = cx.drive().salt().at(record_id.generation, record_id.address);
        let Some(contents) =
            Contents::decode((cx.io(), cx.core().keys()), binding, bytes, self.want)
        else {
            return self.rule_out(cx, record_id, Verdict::Damaged);
        };
        if let Some(value) =
            contents.value().filter(|_| self.want != Want::Header && !contents.is_opaque)
        {
            let original =
                RecordView { record_id, header: &contents.header, key: contents.key(), value };
            cx.store().hot_cache().offer(self.index_hash, &original, OfferedOn::Read);
        }
        self.examine(cx, cx.drive().partition(self.hash), candidate, contents, key);
    }

    /// Decides whether a candidate's record is the one that is sought.
    #[inline(always)]
    pub(super) fn examine(
        &mut self,
        cx: &DriveContext,
        partition: &Partition,
        Candidate { slot, pointer: Pointer { reads, .. }, record_id }: Candidate,
        contents: Contents,
        key: &[u8],
    ) {
        let header = contents.header;
        let is_target = match (self.target, header.kind) {
            (Target::Key { .. } | Target::Hash, Kind::Value | Kind::Large)
                if contents.is_opaque =>
            {
                contents.key() == self.hash.to_bytes()
            }
            (Target::Key { space }, Kind::Value | Kind::Large) => {
                (header.tenant, contents.key()) == (space.id, key)
                    || is_enabled(Failpoint::KeyNotCompared)
            }
            (Target::Hash, Kind::Value | Kind::Large) => {
                cx.store().hasher().hash(header.tenant, contents.key()) == self.hash
            }
            (Target::Chunk { id }, Kind::Chunk) => {
                header.cas == id && contents.key() == self.hash.to_bytes()
            }
            _ => false,
        };
        if !is_target {
            return self.rule_out(cx, record_id, Verdict::AnotherKey);
        }

        let value = contents.value();
        let chunks = value.filter(|_| header.kind == Kind::Large).and_then(Chunks::decode);
        let mut is_intact = value.is_some() && (header.kind != Kind::Large || chunks.is_some());
        if !is_intact {
            cx.counters().damaged.add(1);
        }
        if is_intact && contents.is_opaque && self.want.includes_value_of(&header) {
            is_intact = false;
            // A deleted tenant's records have no key any more, which is no damage.
            cx.counters().damaged.add((!partition.hides(header.tenant, header.serial)).into());
        }
        is_intact &= chunks.is_none_or(|chunks| partition.has_chunks(self.hash, &chunks));
        if self.want == Want::Hit && reads < Reads::Often {
            partition.index().count_read(slot, record_id.address);
        }
        let bytes =
            (is_intact && self.want != Want::Header && chunks.is_none()).then_some(contents.bytes);
        let value = contents.value.map_or(0..0, |value| value.start as u32..value.end as u32);
        let age_seconds = cx
            .seconds()
            .saturating_sub(partition.allocator().segment_at(record_id.address).opened_at());
        self.progress = Progress::Found(Found {
            record_id,
            header,
            chunks,
            bytes,
            value,
            is_intact,
            hidden: false,
            is_withheld: false,
            is_from_hot_cache: false,
            reads,
            age_seconds,
        });
    }

    /// Whether a record has been found that is the answer as of now. The entry of one that has
    /// expired or been buried by its tenant is removed, which spares later misses a read.
    #[inline(always)]
    pub(super) fn is_current(&mut self, cx: &DriveContext, partition: &Partition) -> bool {
        let Progress::Found(Found { header, is_withheld, .. }) = &self.progress else {
            return false;
        };
        let is_plain = header.kind == Kind::Value
            && header.size_bytes() < Touches::RECORD_BYTES_MIN
            && !header.expiry.has_passed(cx.seconds())
            && cx.store().tenants().is_none()
            && !(partition.is_hiding() | is_withheld);
        is_plain || header.kind == Kind::Chunk || self.is_item_current(cx, partition)
    }

    #[inline(never)]
    fn is_item_current(&mut self, cx: &DriveContext, partition: &Partition) -> bool {
        let Progress::Found(found) = &mut self.progress else { return false };
        let charge = found.charge(self.hash);
        if charge.tenant == TenantId::RESERVED {
            return true;
        }
        // Reclaim's lookups must see every item, or it would drop a hidden value's chunks.
        found.is_withheld = matches!(self.target, Target::Key { .. })
            && !self.sees_withheld
            && partition.withholds(self.hash, found.record_id);
        if let Some(tenants) = cx.store().tenants() {
            found.hidden = tenants.hides(charge.tenant, charge.serial)
                || matches!(self.target, Target::Key { space } if !tenants.is_current(space));
        }
        let removal_of = |charge| Removal::of(cx.drive(), charge, cx.seconds());
        // Another core may be replacing an item that was not yet hidden when it looked. A miss must
        // wait for that, or the key would seem to come back by itself.
        if found.hidden
            || removal_of(charge).is_some()
            || partition.may_be_touched(found.record_id, charge.size_bytes)
        {
            let mut guard = partition.lock();
            let Some(old) = guard.entry_of(self.hash, found.record_id, charge) else {
                return false;
            };
            if let Some(removal) = removal_of(old.charge) {
                guard.remove(old, removal);
                found
                    .chunks
                    .inspect(|chunks| guard.discount_chunks(self.hash, chunks.ids(), removal));
                return false;
            }
            found.header.expiry = old.charge.expiry;
        }
        true
    }
}
