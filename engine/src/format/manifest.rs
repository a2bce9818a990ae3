//! The manifest of a large value: which chunks make it up.

use std::ops::Range;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::record::{ALIGN_BYTES, INLINE_BYTES_MAX, VALUE_BYTES_MAX};

/// Four chunks fill a batch.
pub(crate) const CHUNK_BYTES: usize = INLINE_BYTES_MAX - 128;
const LATER_RUNS_MAX: usize = 3;

/// The chunks of a large value, in runs that each have consecutive ids. An append keeps the whole
/// chunks that the value has, and starts a run for the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Chunks {
    first_id: U64,
    value_bytes: U32,
    /// The bytes that compression saved across all chunks.
    saved_bytes: U32,
    /// Those that are not in use are zeros, and are not stored.
    later: [Run; LATER_RUNS_MAX],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Run {
    first_id: U64,
    /// The number, in the value, of its first chunk.
    start: U32,
}

impl Chunks {
    pub fn new(first_id: u64, value_bytes: u64) -> Self {
        let value_bytes = (value_bytes as u32).into();
        Self { first_id: first_id.into(), value_bytes, ..Self::new_zeroed() }
    }

    /// How many of its chunks a longer value keeps. If no run is left for the rest, the last runs
    /// are written again as one, as far back as they are of like length.
    pub fn reusable(&self) -> u64 {
        let whole = self.value_bytes() / CHUNK_BYTES as u64;
        let starts = self.runs().map(|(numbers, _)| numbers.start).filter(|&start| start < whole);
        let mut starts: Vec<_> = starts.collect();
        if starts.len() <= LATER_RUNS_MAX {
            return whole;
        }
        // Writing only the last run again would leave as many, and so cost the next append the same.
        starts.pop();
        let mut kept = starts.pop().expect("there are several");
        while let Some(start) = starts.pop_if(|start| kept - *start <= whole - kept) {
            kept = start;
        }
        kept
    }

    /// A value of `value_bytes` that starts with the [reusable](Self::reusable) chunks of this one.
    pub fn extended(&self, first_id: u64, value_bytes: u64) -> Self {
        let kept @ 1.. = self.reusable() else { return Self::new(first_id, value_bytes) };
        let mut longer = Self::new(self.first_id.get(), value_bytes);
        let runs = self.later().iter().copied().filter(|run| u64::from(run.start.get()) < kept);
        let added = Run { first_id: first_id.into(), start: (kept as u32).into() };
        // An empty append to a whole number of chunks adds none.
        let added = (kept < longer.count()).then_some(added);
        longer.later.iter_mut().zip(runs.chain(added)).for_each(|(place, run)| *place = run);
        // The saving of each chunk is not known, so it is taken to be even.
        let saved_bytes = u64::from(self.saved_bytes.get()) * kept * CHUNK_BYTES as u64;
        longer.note_saving((saved_bytes / self.value_bytes()) as usize);
        longer
    }

    pub fn note_saving(&mut self, bytes: usize) {
        self.saved_bytes += bytes as u32;
    }

    /// The manifest record's value.
    pub fn encoded(&self) -> &[u8] {
        let unused = LATER_RUNS_MAX - self.later().len();
        &self.as_bytes()[..size_of::<Self>() - unused * size_of::<Run>()]
    }

    pub fn decode(value: &[u8]) -> Option<Self> {
        let mut chunks = Self::new_zeroed();
        chunks.as_mut_bytes().get_mut(..value.len())?.copy_from_slice(value);
        let is_sound = chunks.encoded() == value
            && chunks.value_bytes() <= VALUE_BYTES_MAX
            && chunks.saved_bytes <= chunks.value_bytes
            && chunks.runs().all(|(numbers, first_id)| !numbers.is_empty() && first_id < 1 << 63);
        is_sound.then_some(chunks)
    }

    pub fn count_for(value_bytes: u64) -> u64 {
        value_bytes.div_ceil(CHUNK_BYTES as u64)
    }

    pub fn count(&self) -> u64 {
        Self::count_for(self.value_bytes())
    }

    pub fn value_bytes(&self) -> u64 {
        self.value_bytes.get().into()
    }

    pub fn ids(&self) -> impl Iterator<Item = u64> {
        self.runs().flat_map(|(numbers, id)| id..id + (numbers.end - numbers.start))
    }

    /// The id of the chunk with this number in the value.
    pub fn id(&self, number: u64) -> u64 {
        let run = self.runs().find(|(numbers, _)| numbers.contains(&number));
        run.map(|(numbers, first_id)| first_id + number - numbers.start).expect("it is within")
    }

    /// Whether the low half of one of its ids is `low_id`.
    pub fn includes(&self, low_id: u32) -> bool {
        self.runs().any(|(numbers, first_id)| {
            u64::from(low_id.wrapping_sub(first_id as u32)) < numbers.end - numbers.start
        })
    }

    /// How much of the value the chunk with this number holds.
    pub fn bytes_in(&self, number: u64) -> usize {
        let rest = self.value_bytes().saturating_sub(number * CHUNK_BYTES as u64);
        rest.min(CHUNK_BYTES as u64) as usize
    }

    /// The log space that the chunks take, including their headers and summary entries.
    pub fn size_bytes(&self) -> u64 {
        let overheads = self.count() * (INLINE_BYTES_MAX - CHUNK_BYTES) as u64;
        (self.value_bytes() - u64::from(self.saved_bytes.get()) + overheads)
            .next_multiple_of(ALIGN_BYTES as u64)
    }

    fn later(&self) -> &[Run] {
        &self.later[..self.later.iter().take_while(|run| run.start.get() != 0).count()]
    }

    /// The numbers of each run's chunks, and the id of its first.
    fn runs(&self) -> impl Iterator<Item = (Range<u64>, u64)> {
        let later = self.later().iter().map(|run| (u64::from(run.start.get()), run.first_id.get()));
        let ends = later.clone().map(|(start, _)| start).chain([self.count()]);
        let starts = std::iter::once((0, self.first_id.get())).chain(later);
        starts.zip(ends).map(|((start, first_id), end)| (start..end, first_id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn appends_keep_their_prefix_and_write_little_more_than_one_chunk_each() {
        let (mut chunks, mut next_id, appends) = (Chunks::new(1, 300_000), 100, 2000);
        for _ in 0..appends {
            let kept = chunks.reusable();
            let longer = chunks.extended(next_id, chunks.value_bytes() + 1000);
            let fresh = next_id..next_id + longer.count() - kept;
            assert!(longer.ids().eq(chunks.ids().take(kept as usize).chain(fresh.clone())));
            assert!((0..longer.count()).map(|number| longer.id(number)).eq(longer.ids()));
            assert!(longer.ids().all(|id| longer.includes(id as u32)));
            assert!(chunks.ids().skip(kept as usize).all(|id| !longer.includes(id as u32)));
            assert_eq!(Chunks::decode(longer.encoded()), Some(longer));
            (chunks, next_id) = (longer, fresh.end);
        }
        assert!(next_id - 100 < appends * 11 / 10, "{next_id}");
    }

    #[test]
    fn an_empty_append_to_whole_chunks_changes_nothing() {
        let chunks = Chunks::new(1, 2 * CHUNK_BYTES as u64);
        let same = chunks.extended(100, chunks.value_bytes());
        assert_eq!(Chunks::decode(same.encoded()), Some(chunks));
    }
}
