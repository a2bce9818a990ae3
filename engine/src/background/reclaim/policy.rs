//! When to reclaim, where, and what to keep.

use crate::log::allocator::Purpose;
use crate::state::drive::Drive;
use crate::state::store::StoreState;

/// Everything live is kept while it is under this share of the device. The documented guarantee is
/// 50%; the margin allows for what changes while a segment is being reclaimed.
const KEEP_ALL_PERCENT: u64 = 55;
/// Above that, reinsertion may copy this share of the bytes reclaimed.
const REINSERTION_PERCENT: u64 = 15;
const CREDIT_BYTES_MAX: u64 = 256 << 20;

/// A piece of reclaim, in a partition that has been claimed for it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Job {
    pub partition: usize,
    pub kind: JobKind,
    /// The job makes room in the index, not in the log.
    pub for_index: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum JobKind {
    /// Retire the oldest segment, and copy all that is live in it.
    Compact,
    /// Retire the oldest segment, and copy only the items that qualify for reinsertion.
    Evict,
    /// Remove expired items, and those that tenants have evicted or cleared, from the index. The
    /// log is not changed.
    Sweep,
}

#[derive(Default)]
pub(crate) struct Policy {
    /// The reinsertion credit that has been spent and not yet earned back by eviction jobs.
    debt_bytes: u64,
    /// How many jobs are running.
    running: usize,
    /// The most room that reclaim has made so far, in segments, and the jobs since it last rose.
    best_room: u64,
    fruitless_jobs: usize,
}

/// A snapshot of all partitions of a drive.
#[derive(Default)]
struct DriveUsage {
    live_bytes: u64,
    client_bytes: u64,
    retired: usize,
    /// The idle partition whose oldest segment is the drive's oldest.
    oldest: Option<usize>,
    /// The idle partition with the fullest index, if that is crowded.
    crowded: Option<Job>,
}

impl DriveUsage {
    fn new(store: &StoreState, drive: &Drive, now: u32) -> Self {
        let evict = store.config().evict;
        let mut usage = Self::default();
        let (mut oldest, mut fullest) = (None, 0);
        for (number, partition) in drive.partitions().iter().enumerate() {
            let mut guard = partition.lock();
            usage.live_bytes += guard.live_data().live(now).bytes + guard.uploaded_bytes();
            usage.client_bytes += guard.log().client_bytes();
            usage.retired += guard.log().retired();
            let tail = guard.log().tail();
            let Some(member) = guard.log().member(tail).filter(|_| !guard.is_claimed()) else {
                continue;
            };
            let age = Some(drive.allocator().segment(member.id).generation());
            if !guard.log().is_open(tail) && (oldest.is_none() || age < oldest) {
                (oldest, usage.oldest) = (age, Some(number));
            }
            let index = partition.index();
            let fill = if guard.pressure().has_refused_key() { usize::MAX } else { index.len() };
            if fill > index.capacity().max(fullest) {
                let kind = match store.tenants() {
                    // Quotas cannot fill the index, so removing dead entries is enough and no live
                    // item need be evicted.
                    Some(_) if !guard.pressure().was_swept_at(now) => Some(JobKind::Sweep),
                    Some(_) => evict.then_some(JobKind::Compact),
                    None if guard.is_worth_sweeping(now) => Some(JobKind::Sweep),
                    None if guard.has_dead_chunks(now) => Some(JobKind::Compact),
                    None => evict.then_some(JobKind::Evict),
                };
                if let Some(kind) = kind {
                    (fullest, usage.crowded) =
                        (fill, Some(Job { partition: number, kind, for_index: true }));
                }
            }
        }
        usage
    }
}

impl Policy {
    /// Claims the job that is most needed, if any is.
    pub(super) fn claim(&mut self, store: &StoreState, drive: &Drive, now: u32) -> Option<Job> {
        let (allocator, geometry, evict) =
            (drive.allocator(), drive.geometry(), store.config().evict);
        let usage = DriveUsage::new(store, drive, now);
        // Each superblock write costs two flushes, so it waits until it frees several segments,
        // unless writers are short of room.
        let short = allocator.free() <= allocator.min_free(Purpose::Store);
        if usage.retired >= allocator.margin() / 2 || (usage.retired > 0 && short) {
            drive.group_commit().suggest_superblock();
        }

        let keep_all = usage.live_bytes * 100 < geometry.size_bytes * KEEP_ALL_PERCENT
            && drive.writes().budget().admits(false);
        let mut target = allocator.min_free(Purpose::Store) + allocator.margin();
        if keep_all {
            // Compacting a long run of live segments frees nothing, so writers need more free
            // segments to last through it.
            let unused =
                (geometry.size_bytes - usage.live_bytes) / u64::from(geometry.segment_bytes);
            target = target.max(unused as usize / 8);
        }
        let coming = allocator.free() + allocator.dead() + usage.retired + self.running;
        let needed =
            coming < target && (evict || !drive.fullness().should_rest(drive.live_bytes()));
        let for_room = usage.oldest.filter(|_| needed);
        // Quotas are reservations, so nothing is evicted, unless values fit segments so badly that
        // a full pass of reclaim makes no room.
        let reserved = store.tenants().is_some() && self.fruitless_jobs <= geometry.segments();
        let kind = if keep_all || !evict || reserved { JobKind::Compact } else { JobKind::Evict };
        let job = usage.crowded.or(for_room.map(|partition| Job {
            partition,
            kind,
            for_index: false,
        }))?;
        // A job may need two segments for its copies before it frees one.
        if self.running >= allocator.reserve() / 2 {
            return None;
        }
        self.running += 1;
        if (!evict || store.tenants().is_some()) && !keep_all && !job.for_index {
            self.watch_for_exhaustion(
                drive,
                evict,
                coming as u64 + usage.client_bytes / u64::from(geometry.segment_bytes),
            );
        }
        drive.partitions()[job.partition].lock().try_claim();
        if job.kind == JobKind::Evict {
            let earned = u64::from(geometry.segment_bytes) * REINSERTION_PERCENT / 100;
            self.debt_bytes = self.debt_bytes.saturating_sub(earned);
        }
        Some(job)
    }

    /// Counts a job. If a full pass over the drive has made no room, the drive is as full as it can
    /// be.
    fn watch_for_exhaustion(&mut self, drive: &Drive, evict: bool, room: u64) {
        self.fruitless_jobs += 1;
        if room > self.best_room {
            (self.best_room, self.fruitless_jobs) = (room, 0);
        } else if self.fruitless_jobs > drive.geometry().segments() && !evict {
            (self.best_room, self.fruitless_jobs) = (0, 0);
            let hysteresis =
                drive.allocator().margin() as u64 * u64::from(drive.geometry().segment_bytes);
            drive.fullness().exhaust(drive.live_bytes().saturating_sub(hysteresis).max(1));
        }
    }

    pub(super) fn finish(&mut self, drive: &Drive, job: Job) {
        self.running -= 1;
        let mut guard = drive.partitions()[job.partition].lock();
        if job.for_index && job.kind == JobKind::Compact {
            guard.pressure().note_search_for_chunks();
        }
        guard.release_claim();
    }

    /// Whether to reinsert an item of `size_bytes`. If so, `part_bytes`, the size of the record at
    /// hand, is charged to the reinsertion credit. Items that were read only once may not use the
    /// last half of the credit.
    pub(super) fn grants_reinsertion(
        &mut self,
        drive: &Drive,
        reads: u8,
        size_bytes: u64,
        part_bytes: u64,
    ) -> bool {
        let needed = match reads {
            0 => return false,
            1 => size_bytes + credit_max(drive) / 2,
            _ => size_bytes,
        };
        let granted = self.debt_bytes + needed <= credit_max(drive)
            && drive.writes().budget().admits(reads > 1);
        if granted {
            self.debt_bytes += part_bytes;
        }
        granted
    }

    /// Whether a copy that finds no free segment can expect one to be freed.
    pub(super) fn expects_room(drive: &Drive) -> bool {
        let retired =
            drive.partitions().iter().any(|partition| partition.lock().log().retired() > 0);
        if retired && drive.allocator().free() == 0 {
            drive.group_commit().suggest_superblock();
        }
        retired || drive.allocator().dead() > 0 || drive.allocator().free() > 0
    }
}

fn credit_max(drive: &Drive) -> u64 {
    (drive.geometry().size_bytes / 10).min(CREDIT_BYTES_MAX)
}
