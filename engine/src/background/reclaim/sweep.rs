//! Sweeps: reading summaries to find what has died without a change to its key. That is items that
//! have expired or that their tenants have evicted, the chunks of such items, and tombstones whose
//! records are gone. A sweep writes nothing.

use super::liveness::{ENTRIES_PER_TURN, Liveness};
use super::survey::Survey;
use crate::base::clock::Expiry;
use crate::format::record::Kind;
use crate::format::summary::{ENTRY_BYTES, Entry};
use crate::format::{SegmentId, Sequence, Stream};
use crate::log::summary_reader::{SummaryReader, Unsound};
use crate::state::context::DriveContext;
use crate::state::drive::Drive;
use crate::state::store::StoreState;

/// A pass over the drive starts when it may find this share of the device to be dead.
const WORTHWHILE_PERCENT: u64 = 4;
/// A step of a pass reads this many summaries at most. Reclaim has a turn after each step.
const STEP_SEGMENTS: usize = 256;
/// What a pass has found is trusted for this many times as long as it took, and for a second.
const TRUST_FACTOR: u32 = 4;

/// The progress of the passes over a drive.
#[derive(Default)]
pub(super) struct Sweep {
    /// Where the pass goes on, if there is one.
    next: Option<SegmentId>,
    is_running: bool,
    has_just_stepped: bool,
    /// No pass is called for but by what it may find. The first one is, as recovery counts every
    /// chunk as live.
    has_passed: bool,
    /// When the last pass began, and until when its findings about expiry are trusted.
    began_at: u32,
    trusted_until: u32,
    /// What has been carried since the last pass began, and what tenants had hidden by then.
    carried_bytes: u64,
    hidden_bytes: u64,
    /// The expired items that the last pass left, in open segments.
    expired_bytes: u64,
}

impl Sweep {
    pub fn is_running(&self) -> bool {
        self.is_running
    }

    /// Whether items may have expired since the last pass.
    pub fn is_stale(&self, now: u32) -> bool {
        now >= self.trusted_until
    }

    /// Lets the next step begin a pass, unless one is under way.
    pub fn want_pass(&mut self) {
        self.has_passed &= self.next.is_some();
    }

    pub fn note_carried(&mut self, bytes: u64) {
        self.carried_bytes += bytes;
    }

    /// Where to sweep next, if that is due. If reclaim `is_at_a_loss`, any find is worth it.
    pub fn next_step(
        &mut self,
        store: &StoreState,
        drive: &Drive,
        survey: &Survey,
        is_at_a_loss: bool,
    ) -> Option<SegmentId> {
        if self.is_running || (std::mem::take(&mut self.has_just_stepped) && !is_at_a_loss) {
            return None;
        }
        let hidden_bytes = store.tenants().map_or(0, |tenants| tenants.hidden_bytes());
        self.expired_bytes = self.expired_bytes.min(survey.expired_bytes);
        let unfound_bytes = (hidden_bytes - self.hidden_bytes) / store.drives().len() as u64
            + (survey.expired_bytes - self.expired_bytes)
            + self.carried_bytes;
        let least_bytes =
            if is_at_a_loss { 1 } else { drive.geometry().size_bytes / 100 * WORTHWHILE_PERCENT };
        if self.next.is_none() && (unfound_bytes >= least_bytes || !self.has_passed) {
            (self.hidden_bytes, self.carried_bytes, self.has_passed) = (hidden_bytes, 0, true);
            self.began_at = survey.now;
            self.next = drive.geometry().log_segments().next();
        }
        self.is_running = self.next.is_some();
        self.next
    }

    pub fn note_step(&mut self, drive: &Drive, next: Option<SegmentId>, now: u32) {
        (self.next, self.is_running, self.has_just_stepped) = (next, false, next.is_some());
        if next.is_none() {
            self.trusted_until = now + 1 + TRUST_FACTOR * now.saturating_sub(self.began_at + 1);
            self.expired_bytes =
                drive.partitions().iter().map(|one| one.gauges().expired_bytes()).sum();
        }
    }
}

/// Sweeps the segments from `first` on that may hold something dead, for one step. Returns where to
/// go on.
pub(super) async fn some_segments(cx: &DriveContext, first: SegmentId) -> Option<SegmentId> {
    await_floors(cx).await;
    let may_have_dead = |&id: &SegmentId| {
        let segment = cx.drive().allocator().segment(id);
        let has_others = cx.store().tenants().is_some() || segment.other_bytes.get() > 0;
        segment.is_reclaimable() && (has_others || segment.first_expiry().has_passed(cx.seconds()))
    };
    let ids = first.0..cx.drive().geometry().segments() as u32;
    let mut ids = ids.map(SegmentId).filter(may_have_dead);
    for id in ids.by_ref().take(STEP_SEGMENTS) {
        if cx.store().upkeep().is_paused() {
            return Some(id);
        }
        segment(cx, id).await;
    }
    ids.next()
}

/// Removes the dead items of a claimed partition from its index.
pub(super) async fn partition(cx: &DriveContext, number: usize) {
    await_floors(cx).await;
    let partition = &cx.drive().partitions()[number];
    for stream in Stream::BOTH {
        let (mut from, last) = (Sequence(0), partition.lock().log(stream).head().sequence);
        let next = |from| partition.lock().log(stream).members(from..).next();
        while let Some((sequence, member)) = next(from).filter(|&(sequence, _)| sequence <= last) {
            if cx.store().upkeep().is_paused() {
                return;
            }
            segment(cx, member.id).await;
            from = sequence.next();
        }
    }
    partition.lock().pressure().note_sweep(cx.seconds());
}

/// The entries of the items that tenants have evicted may go only once the journal says so.
async fn await_floors(cx: &DriveContext) {
    if cx.store().tenants().is_some() {
        cx.await_round(cx.drive().group_commit().ask_for_flush(0)).await;
    }
}

async fn segment(cx: &DriveContext, id: SegmentId) {
    let segment = cx.drive().allocator().segment(id);
    let partition = &cx.drive().partitions()[segment.place().0];
    let Some((codec, end)) = partition.lock().logs().codec(id).filter(|_| segment.is_reclaimable())
    else {
        return;
    };
    // A touch may bring the first expiry forward at any time, so it is worked out anew from here on.
    let before = partition.lock().logs().codec(id).map(|_| segment.take_first_expiry());
    let (mut liveness, mut other_bytes, mut first_expiry) =
        (Liveness::new(cx, codec), 0, Expiry::NEVER);
    let swept = async {
        let mut reader = SummaryReader::open(cx.io(), codec, end).await?;
        while let Some(entries) = reader.next().await? {
            for turn in entries.chunks(4 * ENTRIES_PER_TURN) {
                for entry in turn {
                    if entry.kind.is_item() && !liveness.drop_if_dead(entry) {
                        first_expiry = first_expiry.earlier(partition.expiry_of(&codec, entry));
                    } else if is_other_needed(&mut liveness, entry).await {
                        other_bytes += entry.size_bytes + ENTRY_BYTES as u32;
                    }
                }
                cx.pause().await;
            }
        }
        Ok::<(), Unsound>(())
    };
    let swept = swept.await;
    let _guard = partition.lock();
    if segment.generation() == codec.identity.generation {
        segment.note_expiry(first_expiry);
        match swept {
            Ok(()) => segment.other_bytes.set(other_bytes),
            // What lies behind a damaged summary stays until the segment is reclaimed.
            Err(Unsound) => segment.note_expiry(before.unwrap_or(Expiry::NEVER)),
        }
    }
}

/// Whether the entry is a chunk or a carried tombstone that is still needed.
async fn is_other_needed(liveness: &mut Liveness<'_>, entry: &Entry) -> bool {
    match entry.kind {
        Kind::Chunk => {
            liveness.pointer_to(entry).is_some() && liveness.reads_of_owner(entry).await.is_some()
        }
        _ => {
            liveness.codec.identity.stream == Stream::Main
                && liveness.needed_tombstone(entry).is_some()
        }
    }
}
