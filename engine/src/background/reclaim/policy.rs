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

/// Nothing is evicted while live data is under this share of the device, or while expired items
/// take this share of it.
const LIVE_PERMILLE_MIN: u64 = 802;
const EXPIRED_PERCENT_MAX: u64 = 8;
/// A segment is compacted even in a full cache if its copies would take less than this share of it.
const CHEAP_COST: f64 = 0.25;
/// Eviction may copy this many bytes for each that it frees, and run this many segments ahead.
const COPIES_PER_BYTE_FREED: u64 = 3;
const DEBT_SEGMENTS_MAX: u64 = 32;
/// Compaction is futile if this many jobs in a row free less than one segment between them.
const FUTILE_JOBS: u32 = 128;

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
        let mut job = survey
            .urgent
            .or_else(|| needs_room.then(|| self.make_room(store, drive, &survey))?)?;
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

    fn make_room(&mut self, store: &StoreState, drive: &Drive, survey: &Survey) -> Option<Job> {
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
        let expired_bytes = survey.expired_bytes + drive.allocator().expired_bytes();
        let is_full = survey.live.bytes
            >= geometry.size_bytes / 1000 * LIVE_PERMILLE_MIN + leaving_bytes
            && expired_bytes < geometry.size_bytes / 100 * EXPIRED_PERCENT_MAX;
        let may_evict = evict && store.tenants().is_none() && (is_full || !has_budget);
        let is_worthwhile = top > 0.0 && self.fruitless_jobs < FUTILE_JOBS;
        if let Some(first) =
            self.sweep.next_step(store, drive, survey, !may_evict && !is_worthwhile)
        {
            return Some(Job::SweepFrom(first));
        }
        if may_evict {
            return self.evict(drive, survey, packing);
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
            return self.evict(drive, survey, packing);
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

    /// A long run of items that have all been read frees nothing. So that writers do not wait for
    /// its end, other segments are evicted from meanwhile, and at worst without keeping anything.
    fn evict(&self, drive: &Drive, survey: &Survey, packing: f64) -> Option<Job> {
        let debt_segments = self.debt_bytes / u64::from(drive.geometry().segment_bytes);
        let at_random = || {
            let idle = candidates(drive, self.decisions, packing)
                .filter(|one| survey.busy >> one.partition & 1 == 0);
            idle.map(|one| one.id).min_by_key(|&id| self.draw(id))
        };
        let segment = match debt_segments >= DEBT_SEGMENTS_MAX {
            true => at_random()?,
            false => survey.queues.next_to_evict(drive)?,
        };
        let keep = if debt_segments >= 2 * DEBT_SEGMENTS_MAX { Keep::None } else { Keep::Read };
        let (partition, ..) = drive.allocator().segment(segment).place();
        Some(Job::Reclaim(Plan { partition, segment, keep, for_index: false }))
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
        let Some(Evacuated { copied_bytes, carried_bytes }) = evacuated else { return };
        self.sweep.note_carried(carried_bytes);
        let segment_bytes = u64::from(drive.geometry().segment_bytes);
        if plan.for_index {
            return;
        }
        if plan.keep == Keep::All {
            self.freed_bytes += segment_bytes as i64 - copied_bytes as i64;
            self.fruitless_jobs += 1;
            if self.freed_bytes >= segment_bytes as i64 || self.fruitless_jobs == FUTILE_JOBS {
                let is_fruitful = std::mem::take(&mut self.freed_bytes) >= segment_bytes as i64;
                self.fruitless_jobs *= u32::from(!is_fruitful);
            }
        } else {
            let earned_bytes = segment_bytes.saturating_sub(copied_bytes) * COPIES_PER_BYTE_FREED;
            self.debt_bytes = (self.debt_bytes + copied_bytes).saturating_sub(earned_bytes);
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
