//! When to reclaim, where, and what to keep.
//!
//! Dead data goes first: reclaim compacts the segment that frees most for least. Only when the
//! device is full of live data does it evict, in S3-FIFO's order.

use super::survey::{Candidate, Survey, candidates};
use super::sweep::Sweep;
use super::victim::Evacuated;
use crate::base::hash::mix;
use crate::format::{SegmentId, Stream};
use crate::log::allocator::Purpose;
use crate::state::drive::Drive;
use crate::state::partition::Partition;
use crate::state::store::StoreState;

/// Nothing is evicted while expired items take this share of the device.
const EXPIRED_PERCENT_MAX: u64 = 8;
/// A segment is compacted even in a full cache if its copies would take less than this share of it.
const CHEAP_COST: f64 = 0.25;
/// Eviction may copy this many bytes for each that it frees, and run this many segments ahead.
const COPIES_PER_BYTE_FREED: u64 = 3;
const DEBT_SEGMENTS_MAX: u64 = 32;
/// Compaction is futile if this many jobs in a row free less than one segment between them, and none
/// frees this fraction of one.
const FUTILE_JOBS: u32 = 128;
const FRUITFUL_DIVISOR: i64 = 10;

#[derive(Clone, Copy, Debug)]
pub(super) enum Job {
    Reclaim(Plan),
    /// Removes dead entries from the index of a partition, which has been claimed for that.
    SweepIndex(usize),
    /// Finds out what is dead in some segments, from this one on.
    SweepFrom(SegmentId),
}

/// The reclaiming of one segment, in a partition that has been claimed for it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub partition: usize,
    pub segment: SegmentId,
    pub keep: Keep,
    /// The job makes room in the index, not on the device.
    pub for_index: bool,
}

/// Which live items are copied. The others are evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Keep {
    All,
    Read,
    None,
}

#[derive(Default)]
pub(crate) struct Policy {
    pub(super) sweep: Sweep,
    /// How many segments are being reclaimed, and of how many the records are still being copied.
    running: usize,
    copying: usize,
    decisions: u64,
    /// What eviction has copied beyond its allowance.
    debt_bytes: u64,
    /// The compactions since they last added up to a free segment, and what they have freed.
    fruitless_jobs: u32,
    freed_bytes: i64,
    /// A bit for each partition whose victim found no free segment to be copied to.
    stuck: u64,
}

impl Policy {
    /// Claims the job that is most needed, if any is.
    pub(super) fn claim(&mut self, store: &StoreState, drive: &Drive, now: u32) -> Option<Job> {
        let allocator = drive.allocator();
        if allocator.free() > 0 {
            self.stuck = 0;
        }
        if allocator.free() > allocator.min_free(Purpose::Store) {
            drive.fullness().set_exhausted(None);
        }
        if allocator.restore_reserve() {
            drive.fullness().set_limit(None);
        }
        if self.copying >= allocator.victims_max() {
            return None;
        }
        self.decisions += 1;
        let survey = Survey::new(store, drive, self.stuck, now);
        let coming = allocator.free() + allocator.dead() + self.running;
        let needs_room = coming < allocator.free_target();
        let is_in_doubt = self.sweep.is_stale(now) && may_seem_full(store, drive, &survey);
        if is_in_doubt {
            self.sweep.want_pass();
        }
        let mut job = match survey.urgent {
            Some(Job::Reclaim(plan)) if plan.keep == Keep::Read => {
                Job::Reclaim(self.heed_debt(drive, plan, |partition| partition == plan.partition))
            }
            Some(job) => job,
            None if needs_room => (self.make_room(store, drive, &survey, is_in_doubt))
                .or_else(|| conversion(store, drive, &survey))?,
            None if is_in_doubt => {
                Job::SweepFrom(self.sweep.next_step(store, drive, &survey, true)?)
            }
            None => conversion(store, drive, &survey)?,
        };
        match &mut job {
            Job::Reclaim(plan) => {
                let mut guard = drive.partitions()[plan.partition].lock();
                guard.try_claim().then_some(())?;
                // Something may have become overdue since the survey.
                let wanted = guard.logs().overdue().unwrap_or(plan.segment);
                plan.segment = guard.logs().first_before(wanted);
                (self.running, self.copying) = (self.running + 1, self.copying + 1);
            }
            Job::SweepIndex(partition) => {
                drive.partitions()[*partition].lock().try_claim().then_some(())?
            }
            Job::SweepFrom(_) => {}
        }
        Some(job)
    }

    fn make_room(
        &mut self,
        store: &StoreState,
        drive: &Drive,
        survey: &Survey,
        is_in_doubt: bool,
    ) -> Option<Job> {
        let (geometry, evict) = (drive.geometry(), store.config().evict);
        let packing = survey.live.packed_bytes(geometry.segment_bytes).max(1) as f64
            / survey.live.bytes.max(1) as f64;
        let (mut best, mut top) = (None::<Candidate>, f64::MIN);
        for mut candidate in candidates(drive, self.decisions, packing) {
            if store.config().shuffles_victims && candidate.cost < 0.7 {
                candidate.benefit = 1e9 + f64::from(self.draw(candidate.id) as u16);
            }
            top = top.max(candidate.benefit);
            if survey.busy >> candidate.partition & 1 == 0
                && best.is_none_or(|best| candidate.benefit > best.benefit)
            {
                best = Some(candidate);
            }
        }
        let compact = |Candidate { partition, id, .. }| {
            Job::Reclaim(Plan { partition, segment: id, keep: Keep::All, for_index: false })
        };
        let has_budget = drive.writes().budget().admits(false);
        if let Some(best) =
            best.filter(|best| best.cost <= if has_budget { CHEAP_COST } else { 0.0 })
        {
            return Some(compact(best));
        }

        // Quotas are reservations, so with tenants the device is never full of live data.
        let leaving_bytes = (self.running as u64 + 1) * u64::from(geometry.segment_bytes);
        let is_full = !is_in_doubt && is_full(drive, survey, leaving_bytes, 0);
        let may_evict = evict && store.tenants().is_none() && (is_full || !has_budget);
        let is_worthwhile = top > 0.0 && self.fruitless_jobs < FUTILE_JOBS;
        if let Some(first) =
            self.sweep.next_step(store, drive, survey, !may_evict && !is_worthwhile)
        {
            return Some(Job::SweepFrom(first));
        }
        if may_evict {
            return self.evict(drive, survey);
        }
        if is_worthwhile {
            // A much better segment is worth waiting for its partition.
            return best.filter(|best| best.benefit * 4.0 >= top || self.running == 0).map(compact);
        }
        if survey.is_in_flux || self.sweep.is_running() {
            return None;
        }
        // The values fit the segments so badly that the drive is as full as it can be.
        if evict {
            self.fruitless_jobs = self.fruitless_jobs.saturating_sub(1);
            return self.evict(drive, survey);
        }
        self.squeeze(store, drive, best.is_some()).then_some(best?).map(compact)
    }

    /// Does what is left when a change waits for room in a drive that may not evict, and no segment
    /// is worth compacting. Returns whether to compact one all the same.
    fn squeeze(&mut self, store: &StoreState, drive: &Drive, has_candidate: bool) -> bool {
        let (allocator, fullness) = (drive.allocator(), drive.fullness());
        if !fullness.take_starved()
            || fullness.is_exhausted(drive.packed_bytes())
            || allocator.free() > allocator.min_free(Purpose::Store)
        {
            return false;
        }
        // The unused ends of open segments may be all the room that there is.
        let seal = |partition: &Partition| {
            let mut guard = partition.lock();
            let log = guard.logs_mut().log_mut(Stream::New);
            log.open_records().map(|_| log.seal())
        };
        if allocator.is_cramped() && drive.partitions().iter().filter_map(seal).count() > 0 {
            return false;
        }
        if has_candidate && self.fruitless_jobs < FUTILE_JOBS {
            return true;
        }
        self.fruitless_jobs = 0;
        if allocator.is_cramped() {
            fullness.set_exhausted(Some(drive.packed_bytes()));
        } else {
            fullness.set_limit(Some(drive.packed_bytes()));
            allocator.cramp();
        }
        store.cores().wake_waiters();
        false
    }

    fn evict(&self, drive: &Drive, survey: &Survey) -> Option<Job> {
        let segment = survey.queues.next_to_evict(drive)?;
        let (partition, ..) = drive.allocator().segment(segment).place();
        let plan = Plan { partition, segment, keep: Keep::Read, for_index: false };
        Some(Job::Reclaim(self.heed_debt(drive, plan, |other| survey.busy >> other & 1 == 0)))
    }

    /// A long run of items that have all been read frees nothing. So that writers do not wait for
    /// its end, other segments are evicted from meanwhile, and at worst without keeping anything.
    /// Those of new items go first, as the items that were just copied have had no time to be read.
    fn heed_debt(&self, drive: &Drive, plan: Plan, is_eligible: impl Fn(usize) -> bool) -> Plan {
        let debt_segments = self.debt_bytes / u64::from(drive.geometry().segment_bytes);
        if debt_segments < DEBT_SEGMENTS_MAX {
            return plan;
        }
        let others =
            candidates(drive, self.decisions, 1.0).filter(|one| is_eligible(one.partition));
        let (partition, segment) = others
            .min_by_key(|one| (!drive.allocator().is_unproven(one.id), self.draw(one.id)))
            .map_or((plan.partition, plan.segment), |one| (one.partition, one.id));
        let keep = if debt_segments >= 2 * DEBT_SEGMENTS_MAX { Keep::None } else { Keep::Read };
        Plan { partition, segment, keep, ..plan }
    }

    /// A segment's random number for this decision.
    fn draw(&self, id: SegmentId) -> u64 {
        mix(self.decisions << 32 | u64::from(id.0))
    }

    /// Whether a copy that finds no free segment can expect one to be freed.
    pub(super) fn expects_room(&self, drive: &Drive) -> bool {
        self.running > self.copying || drive.allocator().dead() > 0 || drive.allocator().free() > 0
    }

    pub(super) fn note_stuck(&mut self, drive: &Drive, plan: Plan) {
        self.stuck |= 1 << plan.partition;
        if self.stuck.count_ones() as usize == drive.partitions().len() {
            tracing::error!(
                "{} has no free segment to reclaim with, so it takes no changes; enlarge it with `windrow resize`",
                drive.name()
            );
            drive.fullness().set_exhausted(Some(0));
        }
    }

    pub(super) fn end_copying(&mut self, drive: &Drive, plan: Plan, evacuated: Option<Evacuated>) {
        self.copying -= 1;
        let Some(Evacuated { copied_bytes, carried_bytes, stream }) = evacuated else { return };
        self.sweep.note_carried(carried_bytes);
        let segment_bytes = u64::from(drive.geometry().segment_bytes);
        if plan.keep == Keep::All {
            // The new log's tombstones are not counted as live, so they say nothing of how well live
            // data compacts.
            let unforeseen_bytes = if stream == Stream::New { carried_bytes } else { 0 };
            let freed_bytes = (segment_bytes + unforeseen_bytes) as i64 - copied_bytes as i64;
            if !plan.for_index {
                self.note_compaction(freed_bytes, segment_bytes as i64);
            }
        } else {
            let earned_bytes = segment_bytes.saturating_sub(copied_bytes) * COPIES_PER_BYTE_FREED;
            self.debt_bytes = (self.debt_bytes + copied_bytes).saturating_sub(earned_bytes);
        }
    }

    fn note_compaction(&mut self, freed_bytes: i64, segment_bytes: i64) {
        self.freed_bytes += freed_bytes;
        self.fruitless_jobs += 1;
        if self.freed_bytes >= segment_bytes || freed_bytes >= segment_bytes / FRUITFUL_DIVISOR {
            (self.freed_bytes, self.fruitless_jobs) = (0, 0);
        } else if self.fruitless_jobs == FUTILE_JOBS {
            self.freed_bytes = 0;
        }
    }

    pub(super) fn finish(&mut self, drive: &Drive, plan: Plan) {
        self.running -= 1;
        let mut guard = drive.partitions()[plan.partition].lock();
        if plan.for_index && plan.keep == Keep::All {
            guard.pressure().note_search_for_chunks();
        }
        guard.release_claim();
    }
}

/// The next segment to rewrite, while the store is being encrypted.
fn conversion(store: &StoreState, drive: &Drive, survey: &Survey) -> Option<Job> {
    let (below, segment) = (store.config().encrypts_below?, survey.queues.oldest_of_all()?);
    let oldest = drive.allocator().segment(segment);
    let plan = Plan { partition: oldest.place().0, segment, keep: Keep::All, for_index: false };
    (oldest.generation().0 < below).then_some(Job::Reclaim(plan))
}

/// Whether live data is enough to evict, even without `leaving_bytes` and if `due_bytes` of it have
/// expired.
fn is_full(drive: &Drive, survey: &Survey, leaving_bytes: u64, due_bytes: u64) -> bool {
    let size_bytes = drive.geometry().size_bytes;
    let expired_bytes = survey.expired_bytes + drive.allocator().expired_bytes() + due_bytes;
    let item_bytes = survey.live.bytes.saturating_sub(survey.reserved_bytes);
    item_bytes >= drive.evicting_bytes() + leaving_bytes + due_bytes
        && expired_bytes < size_bytes / 100 * EXPIRED_PERCENT_MAX
}

/// Whether the drive may count as full only because of items that have just expired.
fn may_seem_full(store: &StoreState, drive: &Drive, survey: &Survey) -> bool {
    let segment_bytes = u64::from(drive.geometry().segment_bytes);
    survey.due_bytes > 0
        && match store.config().evict {
            true => {
                is_full(drive, survey, 0, 0)
                    && !is_full(drive, survey, segment_bytes, survey.due_bytes)
            }
            false => !drive.has_room_for(segment_bytes),
        }
}
