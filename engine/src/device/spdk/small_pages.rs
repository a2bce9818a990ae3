//! Keeps SPDK's tables off transparent huge pages.
//!
//! SPDK allocates tables of 4 MiB and touches a few bytes of each. Where the kernel gives huge
//! pages unasked, as Debian's does, they would cost 14 MiB.

#![allow(unsafe_code)]

use std::ops::Range;

use rustix::mm::{Advice, madvise};
use rustix::thread::{disable_transparent_huge_pages, transparent_huge_pages_are_disabled};

/// Runs `start`, and keeps the memory that the process maps meanwhile on small pages for good. If
/// the kernel refuses a step, that costs only memory.
pub(super) fn with_small_pages<T>(start: impl FnOnce() -> T) -> T {
    if transparent_huge_pages_are_disabled().unwrap_or(true) {
        return start();
    }
    let before = writable_mappings();
    let _ = disable_transparent_huge_pages(true);
    let started = start();
    // SPDK does not say where its tables are, and unmarked the kernel would merge their pages later.
    for mapping in writable_mappings() {
        for new in without(mapping, &before) {
            let first = std::ptr::without_provenance_mut(new.start);
            // SAFETY: this advice changes no contents, whatever is mapped there by now.
            let _ = unsafe { madvise(first, new.len(), Advice::LinuxNoHugepage) };
        }
    }
    let _ = disable_transparent_huge_pages(false);
    started
}

/// The process's private, writable memory, in order.
fn writable_mappings() -> Vec<Range<usize>> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let parse = |line: &str| {
        let (start, end) = line.split_once(" rw-p ")?.0.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    maps.lines().filter_map(parse).collect()
}

/// The parts of `range` outside `holes`, which are in order. The kernel lists adjacent mappings as
/// one, so a new one may show as the growth of an old one.
fn without(range: Range<usize>, holes: &[Range<usize>]) -> Vec<Range<usize>> {
    let starts = std::iter::once(0).chain(holes.iter().map(|hole| hole.end));
    let ends = holes.iter().map(|hole| hole.start).chain([usize::MAX]);
    let parts = starts.zip(ends).map(|(start, end)| start.max(range.start)..end.min(range.end));
    parts.filter(|part| !part.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_new_is_marked() {
        assert_eq!(without(10..50, &[0..5, 8..12, 20..30, 60..70]), [12..20, 30..50]);
        assert!(without(20..30, &[0..5, 20..30]).is_empty());
    }
}
