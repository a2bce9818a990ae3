//! What reclaim has learnt about making room in one partition's index.

/// A crowded index is swept for expired items, or compacted for dead chunks, if those take at least
/// this share of it. It is less than the index's reserve, which dead chunks could otherwise use up.
const WORTHWHILE_PERCENT: u64 = 1;

#[derive(Default)]
pub(crate) struct IndexPressure {
    /// A new key has found no room since reclaim last ran.
    has_refused_key: bool,
    /// Reclaim has been told that the index is crowded.
    has_requested: bool,
    /// The second in which expired items were last swept from the index.
    swept_at: u32,
    /// How many segments have been compacted in search of dead chunks since one was last found.
    fruitless_segments: usize,
    /// Chunks that survived a full compaction pass, so they are not counted as garbage.
    uncounted_chunks: u64,
}

impl IndexPressure {
    pub fn has_refused_key(&self) -> bool {
        self.has_refused_key
    }

    pub fn set_refused_key(&mut self, has_refused_key: bool) {
        self.has_refused_key = has_refused_key;
    }

    /// Whether reclaim is yet to be told that the index is crowded. It is told once a second, and
    /// once after each job, not for each new key.
    pub fn should_request(&mut self) -> bool {
        !std::mem::replace(&mut self.has_requested, true)
    }

    pub fn forget_request(&mut self) {
        self.has_requested = false;
    }

    pub fn was_swept_at(&self, now: u32) -> bool {
        self.swept_at == now
    }

    pub fn note_sweep(&mut self, now: u32) {
        self.swept_at = now;
    }

    pub fn note_search_for_chunks(&mut self) {
        self.fruitless_segments += 1;
    }

    pub fn note_dead_chunk(&mut self) {
        self.fruitless_segments = 0;
    }

    pub fn is_worth_sweeping(&self, expired_items: u64, capacity: usize, now: u32) -> bool {
        !self.was_swept_at(now) && expired_items * 100 >= capacity as u64 * WORTHWHILE_PERCENT
    }

    /// `excess` is the count of entries that no item accounts for, and `segments` the log's length.
    pub fn has_dead_chunks(&mut self, excess: u64, capacity: usize, segments: usize) -> bool {
        if self.fruitless_segments > segments {
            (self.fruitless_segments, self.uncounted_chunks) = (0, excess);
        }
        self.uncounted_chunks = self.uncounted_chunks.min(excess);
        (excess - self.uncounted_chunks) * 100 > capacity as u64 * WORTHWHILE_PERCENT
    }
}
