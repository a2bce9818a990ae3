//! Sorts the segments that the survey found into one chain for each log.

use std::cmp::Reverse;

use super::survey::FoundSegment;
use crate::format::superblock::{Bounds, Superblock};
use crate::format::{Position, Sequence};

/// The segments that may be part of one log. There can be gaps.
pub(super) struct Chain {
    /// In order, from the tail on.
    pub links: Vec<FoundSegment>,
    /// As in the superblock, but with the furthest `flushed` that any link knows of.
    pub bounds: Bounds,
    /// The superblock's own `flushed`.
    pub flushed_by_superblock: Position,
}

/// A chain for each partition. With `empty`, each has its tail moved past all that was found.
pub(super) fn link(
    superblock: &Superblock,
    mut found: Vec<FoundSegment>,
    empty: bool,
) -> Vec<Chain> {
    let chain = |&bounds: &Bounds| Chain {
        links: Vec::new(),
        flushed_by_superblock: bounds.flushed,
        bounds: Bounds { tail: bounds.tail.max(Sequence(1)), ..bounds },
    };
    let mut chains: Vec<_> = superblock.logs.iter().map(chain).collect();
    found.sort_unstable_by_key(|seen| (seen.identity.sequence, Reverse(seen.identity.generation)));
    for seen in found {
        let Some(Chain { links, bounds, .. }) =
            chains.get_mut(usize::from(seen.identity.partition))
        else {
            continue;
        };
        let sequence = seen.identity.sequence;
        // Skip the segments that an earlier recovery cut off. Either the log has since reused their
        // sequence in a later generation (`superseded`), or it has not reached that sequence again
        // (`cut`).
        let superseded = links.last().is_some_and(|last| last.identity.sequence == sequence);
        let cut = sequence > bounds.resumed.sequence
            && seen.identity.generation < superblock.resumed_generation;
        if sequence >= bounds.tail && !superseded && !cut {
            bounds.flushed = bounds.flushed.max(seen.flushed);
            links.push(seen);
        }
    }
    for Chain { links, bounds, .. } in chains.iter_mut().filter(|_| empty) {
        let last = links.last().map_or(Sequence(0), |last| last.identity.sequence);
        let sequence = last.max(bounds.flushed.sequence).max(Sequence(bounds.tail.0 - 1));
        let end = Position { sequence, offset: 0 };
        *bounds = Bounds { tail: sequence.next(), flushed: end, resumed: end };
        links.clear();
    }
    chains
}
