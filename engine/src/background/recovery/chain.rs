//! Matches the segments that the survey found with those that the journal lists, and cuts the logs
//! where something is lost.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::recorded::RecordedPartition;
use super::survey::FoundSegment;
use crate::format::{Generation, Sequence, Stream};

/// A segment of a log.
#[derive(Clone, Copy)]
pub(super) struct Link {
    pub found: FoundSegment,
    /// Where its batches end.
    pub end: u32,
    /// Whether its summary is known to be flushed, and to describe those batches.
    pub has_summary: bool,
}

impl Link {
    fn generation(&self) -> Generation {
        self.found.identity.generation
    }
}

/// A point in the order of both logs: all that was written before the segment of this generation
/// was opened. A lost segment may have held the tombstone of any older record, so these all go.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cut(Generation);

impl Cut {
    pub const ALL: Self = Self(Generation(u64::MAX));
}

/// One partition's logs.
pub(super) struct Chain {
    /// By log, in order.
    pub links: [Vec<Link>; 2],
    pub next: [Sequence; 2],
    pub floor: Sequence,
    /// The segments that may continue the new log, in order. The first may be listed as open.
    pub tail: Vec<FoundSegment>,
    /// For each listed segment that was not found, the cut that its loss needs.
    pub missing: Vec<Cut>,
    /// The links that cuts have taken.
    pub dropped: Vec<Link>,
}

impl Chain {
    /// `found` are the partition's segments, and `run` is the first generation of the last run.
    pub fn new(
        recorded: &RecordedPartition,
        mut found: Vec<FoundSegment>,
        run: Generation,
    ) -> Self {
        found.sort_unstable_by_key(|one| Reverse(one.identity.generation));
        let (links, next, tail, missing, dropped) = Default::default();
        let mut chain = Self { links, next, floor: recorded.floor, tail, missing, dropped };
        for stream in Stream::BOTH {
            // A sequence that an earlier recovery cut off may have been used again.
            let mut by_sequence = BTreeMap::new();
            for one in found.iter().filter(|one| one.identity.stream == stream) {
                by_sequence.entry(one.identity.sequence).or_insert(*one);
            }
            let (log, last) = (&recorded.logs[stream as usize], by_sequence.keys().next_back());
            chain.next[stream as usize] =
                log.next.max(last.map_or(Sequence(1), |last| last.next()));
            let mut is_after_gap = false;
            for (&sequence, &end) in &log.ends {
                let is_open = log.last_is_open && sequence.next() == log.next;
                let Some(&found) = by_sequence.get(&sequence) else {
                    is_after_gap = true;
                    continue;
                };
                if std::mem::take(&mut is_after_gap) {
                    chain.missing.push(Cut(found.identity.generation));
                }
                match stream {
                    Stream::New if is_open => chain.tail.push(found),
                    // Copies past the listed end belong to an evacuation that was not finished.
                    _ => chain.links[stream as usize].push(Link {
                        found,
                        end,
                        has_summary: !is_open,
                    }),
                }
            }
            chain.missing.extend(is_after_gap.then_some(Cut::ALL));
            let unlisted = by_sequence.range(log.next..).map(|(_, found)| *found);
            let is_current =
                |one: &FoundSegment| stream == Stream::New && one.identity.generation >= run;
            chain.tail.extend(unlisted.filter(is_current));
        }
        chain
    }

    /// The earliest cut that takes a link.
    pub fn cut_after(&self, stream: Stream, number: usize) -> Cut {
        let links = &self.links[stream as usize];
        match stream {
            Stream::New => Cut(Generation(links[number].generation().0 + 1)),
            // The main log's segment stayed open until the next was opened.
            Stream::Main => links.get(number + 1).map_or(Cut::ALL, |next| Cut(next.generation())),
        }
    }

    /// The cut that takes the oldest eighth of the links.
    pub fn oldest_eighth(&self) -> Cut {
        let numbers =
            |stream: Stream| (0..self.links[stream as usize].len()).map(move |at| (stream, at));
        let all = Stream::BOTH.into_iter().flat_map(numbers);
        let mut cuts: Vec<_> = all.map(|(stream, number)| self.cut_after(stream, number)).collect();
        cuts.sort_unstable();
        cuts[(cuts.len() - 1) / 8]
    }

    pub fn cut(&mut self, cut: Cut) {
        for stream in Stream::BOTH {
            let numbers = 0..self.links[stream as usize].len();
            let count = numbers.take_while(|&number| self.cut_after(stream, number) <= cut).count();
            self.dropped.extend(self.links[stream as usize].drain(..count));
        }
        let first = self.links[Stream::New as usize].first();
        self.floor =
            first.map_or(self.next[Stream::New as usize], |link| link.found.identity.sequence);
    }
}
