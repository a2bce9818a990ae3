//! A share of the keys: their index, their log, and the lock that puts their changes in order.

use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};

use crate::drive::Drive;
use crate::format::record::{Chunks, Kind};
use crate::format::{Address, Position, Sequence};
use crate::hash::KeyHash;
use crate::index::{Index, Pointer, Slot};
use crate::ledger::{Charge, Ledger};
use crate::log::{Busy, Log, Record};
use crate::space::Claimant;
use crate::tenant::{Tab, TenantId};

/// A crowded index is swept for expired items, or compacted for dead chunks, if they are this
/// share of it.
const SWEEP_PERCENT: u64 = 2;

pub(crate) struct Partition {
    /// Among those of all drives.
    pub number: usize,
    pub index: Index,
    books: CachePadded<Mutex<Books>>,
    live_bytes: CachePadded<AtomicU64>,
}

/// What the lock guards, besides changes to the index.
#[derive(Default)]
pub(crate) struct Books {
    pub log: Log,
    pub ledger: Ledger,
    pub cover: Cover,
    /// Large values that have chunks and no head yet.
    pub uploads: Vec<Uploading>,
    /// How often the partition has been emptied.
    pub clearings: u64,
    /// A core is reclaiming here.
    pub reclaiming: bool,
    /// A new key found no room in the index.
    pub refused_key: bool,
    /// The second in which expired items were last swept from the index.
    pub swept_at: u32,
    /// Segments that have been compacted for their dead chunks since one was last found.
    pub fruitless_segments: usize,
    /// Live chunks that the ledger does not know of, as a fruitless lap has shown.
    pub uncounted_chunks: u64,
}

impl Books {
    pub fn uploaded_bytes(&self) -> u64 {
        self.uploads.iter().map(|upload| upload.bytes).sum()
    }

    /// Notes that an entry of an unknown key has left the index. That key is still in the log, so
    /// until the tail has passed it, deletes that miss must write tombstones.
    pub fn cover_unknown_key(&mut self) {
        self.cover.tail = self.cover.tail.max(self.log.head().sequence.next());
    }
}

/// The entry that a new record takes over.
#[derive(Clone, Copy)]
pub(crate) struct Replaced {
    pub slot: Slot,
    /// The count that the new record starts with.
    pub reads: u8,
    pub address: Address,
    pub charge: Charge,
}

pub(crate) struct Uploading {
    pub chunks: Chunks,
    /// How much of the value has come.
    pub bytes: u64,
}

/// What must be durable before a key that is not in the index is sure to stay gone in a crash.
#[derive(Default)]
pub(crate) struct Cover {
    /// The log up to here, for tombstones and expired records.
    pub position: Position,
    /// This tail, for evictions.
    pub tail: Sequence,
}

impl Partition {
    pub fn new(number: usize, index: Index) -> Self {
        Self { number, index, books: CachePadded::default(), live_bytes: CachePadded::default() }
    }

    pub fn lock(&self) -> MutexGuard<'_, Books> {
        self.books.lock()
    }

    pub fn live_bytes(&self) -> u64 {
        self.live_bytes.load(Ordering::Relaxed)
    }

    /// Lets other partitions see how much is live here, without the lock.
    pub fn publish(&self, books: &Books) {
        self.live_bytes
            .store(books.ledger.unlapsed_bytes() + books.uploaded_bytes(), Ordering::Relaxed);
    }

    /// Whether enough has expired that a walk through the summaries would make room in the index.
    pub fn is_worth_sweeping(&self, books: &Books, now: u32) -> bool {
        books.swept_at != now
            && books.ledger.expired(now).items * 100 >= self.index.capacity() as u64 * SWEEP_PERCENT
    }

    /// Whether compacting would make room in the index. The chunks of a value that is gone keep
    /// their entries until reclaim meets them, and recovery would index them again after a sweep.
    pub fn has_dead_chunks(&self, books: &mut Books, now: u32) -> bool {
        let (live, expired) = (books.ledger.live(now), books.ledger.expired(now));
        let uploading: u64 =
            books.uploads.iter().map(|one| Chunks::count_for(one.chunks.value_bytes())).sum();
        let needed = live.items + live.chunks + expired.items + uploading;
        let excess = (self.index.len() as u64).saturating_sub(needed);
        if books.fruitless_segments > books.log.segments().len() {
            (books.fruitless_segments, books.uncounted_chunks) = (0, excess);
        }
        books.uncounted_chunks = books.uncounted_chunks.min(excess);
        (excess - books.uncounted_chunks) * 100 > self.index.capacity() as u64 * SWEEP_PERCENT
    }

    /// Appends a record that is not a tombstone, and points the index at it in place of `old`.
    /// `tab` is the account of its tenant, which may give it an earlier expiry.
    pub fn put(
        &self,
        books: &mut Books,
        drive: &Drive,
        record: &mut Record<'_>,
        old: Option<Replaced>,
        claimant: Claimant,
        tab: Option<Tab<'_>>,
    ) -> Result<Address, Busy> {
        let (hash, tab) = match record.head.kind {
            Kind::Chunk => (record.hash.of_chunk(record.head.cas), None),
            _ => (record.hash, tab),
        };
        let slot = old.map(|old| (old.slot, old.reads));
        let Some((slot, reads)) = slot.or_else(|| Some((self.index.vacancy(hash)?, 0))) else {
            books.refused_key = true;
            return Err(Busy);
        };
        if let Some(tab) = &tab {
            record.head.expiry = tab.cap(record.head.expiry);
        }
        let (address, entry) = books.log.append(drive, record, claimant)?;
        let charge = Charge::of(&entry);
        books.ledger.add(charge, drive.segment_at(address).since());
        if let Some(old) = old {
            books.ledger.remove(old.charge, drive.segment_at(old.address).since());
        }
        // The entry comes before any eviction, so that no reader sees the key without a value.
        self.index.set(slot, hash, Pointer::new(address, entry.read_bytes(), reads));
        if let Some(mut tab) = tab {
            old.inspect(|old| tab.remove(self.number, drive.position_of(old.address), old.charge));
            if claimant != Claimant::Reclaim {
                tab.make_room_for(charge, record.chunks.map_or(0, |chunks| chunks.value_bytes()));
            }
            tab.add(self.number, drive.position_of(address), charge);
        }
        Ok(address)
    }

    /// Takes an entry out of the index and off the books. The caller sees to its cover.
    pub fn remove(
        &self,
        books: &mut Books,
        drive: &Drive,
        slot: Slot,
        address: Address,
        charge: Charge,
    ) {
        self.index.remove(slot);
        books.ledger.remove(charge, drive.segment_at(address).since());
        if let Some(mut tab) = drive.tab(charge.tenant) {
            tab.remove(self.number, drive.position_of(address), charge);
        }
    }

    /// Whether an indexed record is under its tenant's floor.
    #[inline]
    pub fn hides(&self, drive: &Drive, tenant: TenantId, address: Address) -> bool {
        let account = drive.tenants.as_ref().and_then(|tenants| tenants.account(tenant));
        account.is_some_and(|account| account.hides(self.number, drive.position_of(address)))
    }

    /// Forgets every key. That is durable once the root is.
    pub fn clear(&self) {
        let books = &mut *self.lock();
        self.index.clear();
        books.ledger = Ledger::default();
        books.log.retire_all();
        books.cover.tail = books.cover.tail.max(books.log.tail());
        books.clearings += 1;
        self.publish(books);
    }

    /// Whether every chunk of a large value seems to be in the index.
    pub fn has_chunks(&self, hash: KeyHash, chunks: &Chunks) -> bool {
        chunks.ids().all(|id| !self.index.candidates(hash.of_chunk(id)).is_empty())
    }
}
