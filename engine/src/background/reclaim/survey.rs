//! What the policy knows of a drive when it decides: the state of each partition, and a sample of
//! the segments.

use super::policy::{Job, Keep, Plan};
use crate::base::hash::mix;
use crate::format::{Generation, SegmentId, Stream};
use crate::state::drive::Drive;
use crate::state::live_data::Totals;
use crate::state::partition::{Gauges, PartitionGuard};
use crate::state::store::StoreState;

/// S3-FIFO evicts from the new log while that has this share of the segments.
const NEW_PERCENT_MIN: usize = 10;
/// The main log is also passed over once in this many passes of new items through the device, so
/// that what is no longer read does not keep its place for ever.
const MAIN_LAPS_MAX: u64 = 4;
const SAMPLE_SEGMENTS: usize = 1024;

/// The lengths and oldest segments of some partitions' logs.
#[derive(Default)]
pub(super) struct Queues {
    lengths: [usize; 2],
    oldest: [Option<(Generation, SegmentId)>; 2],
}

impl Queues {
    fn add(&mut self, drive: &Drive, gauges: &Gauges, is_eligible: impl Fn(SegmentId) -> bool) {
        for stream in Stream::BOTH {
            self.lengths[stream as usize] += gauges.segments(stream);
            let own = gauges.oldest(stream).filter(|&id| is_eligible(id));
            let own = own.map(|id| (drive.allocator().segment(id).generation(), id));
            let oldest = &mut self.oldest[stream as usize];
            *oldest = own.into_iter().chain(*oldest).min_by_key(|&(generation, _)| generation);
        }
    }

    /// The segment that S3-FIFO evicts from next. Ids are spent on writes, so they measure age.
    pub fn next_to_evict(&self, drive: &Drive) -> Option<SegmentId> {
        let ([new, main], all) = (self.oldest, self.lengths[0] + self.lengths[1]);
        let age = |(generation, _): (Generation, _)| u128::from(drive.ids().peek() - generation.0);
        let is_stale = new.zip(main).is_some_and(|(new, main)| {
            let lap = age(new) * all as u128 / self.lengths[0].max(1) as u128;
            let is_unproven = drive.allocator().is_unproven(main.1);
            age(main) > if is_unproven { age(new) } else { lap * u128::from(MAIN_LAPS_MAX) }
        });
        let from_main = is_stale || self.lengths[0] * 100 < all * NEW_PERCENT_MIN;
        if from_main { main.or(new) } else { new.or(main) }.map(|(_, id)| id)
    }

    pub fn oldest_of_all(&self) -> Option<SegmentId> {
        self.oldest
            .into_iter()
            .flatten()
            .min_by_key(|&(generation, _)| generation)
            .map(|(_, id)| id)
    }
}

#[derive(Default)]
pub(super) struct Survey {
    pub live: Totals,
    /// The part of `live` that is in the reserved key space.
    pub reserved_bytes: u64,
    /// The items that have expired and are still in the index.
    pub expired_bytes: u64,
    /// The part of `live` that may have expired. Only a sweep can tell.
    pub due_bytes: u64,
    pub now: u32,
    /// A bit for each partition that cannot take a job now.
    pub busy: u64,
    /// Work that is under way may yet free segments: a sweep of an index, or a clearing.
    pub is_in_flux: bool,
    pub queues: Queues,
    /// A job that cannot wait for the drive to need room.
    pub urgent: Option<Job>,
}

impl Survey {
    /// `stuck` are the partitions to leave alone. Only those that may have an urgent job are locked.
    pub fn new(store: &StoreState, drive: &Drive, stuck: u64, now: u32) -> Self {
        let (mut survey, mut fullest) = (Self { now, ..Self::default() }, 0);
        for (number, partition) in drive.partitions().iter().enumerate() {
            let (gauges, index) = (partition.gauges(), partition.index());
            survey.live += gauges.live();
            survey.reserved_bytes += gauges.reserved().bytes;
            survey.expired_bytes += gauges.expired_bytes();
            survey.due_bytes += gauges.due_bytes();
            let is_idle = !gauges.is_claimed() && stuck >> number & 1 == 0;
            survey.busy |= u64::from(!is_idle) << number;
            survey.is_in_flux |= gauges.is_claimed() || gauges.is_clearing();
            let is_eligible = |id| is_idle && drive.allocator().segment(id).is_reclaimable();
            survey.queues.add(drive, gauges, is_eligible);
            if !is_idle || !(gauges.is_urgent() || index.len() > index.capacity().max(fullest)) {
                continue;
            }
            let mut guard = partition.lock();
            let fill =
                if guard.pressure().has_refused_key() { usize::MAX - 1 } else { index.len() };
            if let Some(segment) = guard.logs().overdue() {
                let plan = Plan { partition: number, segment, keep: Keep::All, for_index: false };
                (fullest, survey.urgent) = (usize::MAX, Some(Job::Reclaim(plan)));
            } else if fill > index.capacity().max(fullest)
                && let Some(job) = relieve_index(store, drive, number, &mut guard, now)
            {
                (fullest, survey.urgent) = (fill, Some(job));
            }
        }
        survey
    }
}

/// The job that makes room in a crowded index, if any can.
fn relieve_index(
    store: &StoreState,
    drive: &Drive,
    partition: usize,
    guard: &mut PartitionGuard<'_>,
    now: u32,
) -> Option<Job> {
    let mut queues = Queues::default();
    queues.add(drive, drive.partitions()[partition].gauges(), |_| true);
    let (keep, segment) = match store.tenants() {
        // Quotas cannot fill the index, so removing dead entries is enough and no live item need be
        // evicted.
        Some(_) if !guard.pressure().was_swept_at(now) => return Some(Job::SweepIndex(partition)),
        Some(_) if store.config().evict => (Keep::All, queues.oldest_of_all()),
        None if guard.is_worth_sweeping(now) => return Some(Job::SweepIndex(partition)),
        None if guard.has_dead_chunks() => (Keep::All, queues.oldest_of_all()),
        None if store.config().evict => (Keep::Read, queues.next_to_evict(drive)),
        _ => return None,
    };
    Some(Job::Reclaim(Plan { partition, segment: segment?, keep, for_index: true }))
}

/// A segment that could be compacted.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub id: SegmentId,
    pub partition: usize,
    /// The share of a segment that copies of its live records would take.
    pub cost: f64,
    /// What compacting it frees for each byte copied. An old segment counts for more, as waiting
    /// would free little more of it.
    pub benefit: f64,
}

/// Every segment that could be compacted, or on a large drive an even sample that `seed` picks.
/// `packing` is the space that a byte of live data takes.
pub(super) fn candidates(
    drive: &Drive,
    seed: u64,
    packing: f64,
) -> impl Iterator<Item = Candidate> {
    let (geometry, next_id) = (drive.geometry(), drive.ids().peek());
    let stride = geometry.segments().div_ceil(SAMPLE_SEGMENTS);
    let ids = geometry.log_segments().skip(mix(seed) as usize % stride).step_by(stride);
    ids.filter_map(move |id| {
        let segment = Some(drive.allocator().segment(id)).filter(|one| one.is_reclaimable())?;
        let cost = f64::from(segment.live_bytes()) * packing / f64::from(geometry.segment_bytes);
        let age = next_id.saturating_sub(segment.generation().0) as f64;
        let benefit = (Candidate::COST_MAX - cost) / (cost + 0.001);
        let benefit = if benefit > 0.0 { benefit * (1.0 + age).sqrt() } else { benefit };
        Some(Candidate { id, partition: segment.place().0, cost, benefit })
    })
}

impl Candidate {
    /// Headers, padding and the seal take most of the rest of a full segment.
    pub const COST_MAX: f64 = 0.95;
}
