//! Adds replayed records to the index, and removes those that later records or watermarks delete.

use super::Replay;
use crate::base::clock::Expiry;
use crate::base::ids::TenantId;
use crate::format::record::Kind;
use crate::format::summary::{Codec, Entry};
use crate::format::watermark::Watermark;
use crate::format::{Position, Sequence};
use crate::index::{Note, Pointer, Rebuild};
use crate::state::drive::Drive;
use crate::state::live_data::{Charge, LiveData};
use crate::state::tenant::Restoration;

/// How many entries' buckets are fetched together.
const PREFETCH_ENTRIES: usize = 16;

impl Replay<'_> {
    pub(super) fn apply(&mut self, codec: &Codec, entries: &[Entry]) {
        for (index, entry) in entries.iter().enumerate() {
            if index % PREFETCH_ENTRIES == 0 {
                self.rebuild.prefetch(
                    entries[index..].iter().take(PREFETCH_ENTRIES).map(Entry::index_hash),
                );
            }
            if let Some(watermark) = Watermark::of(entry) {
                self.tenants.iter_mut().for_each(|all| all.note(entry.tenant, watermark, self.now));
                continue;
            }
            // The store has no tenants, so this record's tenant has been deleted.
            if self.tenants.is_none() && entry.tenant != TenantId::NONE {
                continue;
            }
            if self.shares[entry.hash.share()].is_none_or(|since| codec.identity.generation < since)
            {
                continue;
            }
            let hash = entry.index_hash();
            if let Some(note) = self.rebuild.remove(hash) {
                self.live_data.remove(unpack(note), self.now);
            }
            if entry.kind == Kind::Tombstone || entry.expiry().has_passed(self.now) {
                continue;
            }
            let pointer = Pointer::new(codec.address_of(entry), entry.read_bytes(), 0);
            let charge = Charge::of(entry);
            loop {
                if codec.identity.sequence < self.tail {
                    self.evictions += charge.totals().items;
                    break;
                } else if self.rebuild.insert(hash, pointer, pack(charge)) {
                    self.live_data.add(charge, self.now);
                    break;
                }
                if !self.drop_hidden() {
                    self.evict_oldest();
                }
            }
        }
    }

    /// Removes the entries that watermarks have deleted. Returns false if no floor has risen since
    /// the last call.
    pub(super) fn drop_hidden(&mut self) -> bool {
        let Some(tenants) = &mut self.tenants else { return false };
        self.met_untenanted = false;
        self.rebuild.remove_if(|pointer, note| {
            let charge = unpack(note);
            self.met_untenanted |= charge.size_bytes > 0 && charge.tenant == TenantId::NONE;
            let doomed =
                tenants.hides(charge.tenant, self.drive.allocator().position_of(pointer.address));
            if doomed {
                self.live_data.remove(charge, self.now);
            }
            doomed
        });
        std::mem::take(&mut tenants.has_new_floors)
    }

    /// Evicts the oldest eighth of the replayed segments. This is needed when the index is smaller
    /// than it was when the log was written.
    fn evict_oldest(&mut self) {
        let count = self.members.len().div_ceil(8);
        self.members.drain(..count);
        self.tail.0 += count as u64;
        let kept = self
            .members
            .front()
            .map(|member| self.drive.allocator().segment(member.id).generation());
        self.rebuild.remove_if(|pointer, note| {
            let doomed = kept.is_none_or(|kept| {
                self.drive.allocator().segment_at(pointer.address).generation() < kept
            });
            if doomed {
                self.live_data.remove(unpack(note), self.now);
                self.evictions += unpack(note).totals().items;
            }
            doomed
        });
    }

    /// Drops all that has been replayed, because of damage before `sequence`.
    pub(super) fn drop_before(&mut self, sequence: Sequence) {
        tracing::error!(
            "damage in partition {} of {} cannot be tied to a key, so the {} items before it are lost",
            self.number,
            self.drive.name(),
            self.live_data.live(self.now).items
        );
        self.cx.counters().damaged.add(1);
        self.damaged = true;
        self.partition.index().clear();
        self.live_data = LiveData::default();
        self.members.clear();
        self.tail = sequence;
    }
}

/// Gives the accounts their items, in the order of the log.
pub(super) fn restore_accounts(
    rebuild: Rebuild<'_>,
    tenants: Restoration<'_>,
    drive: &Drive,
    tail: Sequence,
) {
    // A position relative to the tail fits in 48 bits, which leaves the high bits for the tenant.
    let start = Position { sequence: tail, offset: 0 }.pack();
    let describe = |pointer: Pointer, (word, tenant): Note| {
        let from_start = drive.allocator().position_of(pointer.address).pack() - start;
        (tenant != TenantId::NONE).then(|| [u64::from(tenant.0) << 48 | from_start, word])
    };
    rebuild.sort(describe, |pairs| {
        for run in pairs.chunk_by(|first, second| first[0] >> 48 == second[0] >> 48) {
            let tenant = TenantId((run[0][0] >> 48) as u16);
            let item = |&[place, word]: &[u64; 2]| {
                (Position::unpack(start + place % (1 << 48)), unpack((word, tenant)))
            };
            tenants.admit(tenant, run.iter().map(item));
        }
    });
    tenants.finish();
}

fn pack(charge: Charge) -> Note {
    (u64::from(charge.size_bytes) << 32 | u64::from(charge.expiry.0), charge.tenant)
}

fn unpack((word, tenant): Note) -> Charge {
    Charge { size_bytes: (word >> 32) as u32, expiry: Expiry(word as u32), tenant }
}
