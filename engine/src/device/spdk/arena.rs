//! Memory that a PCIe controller can reach.
//!
//! It is taken from DPDK in one piece, because DPDK rounds each large allocation and its header up
//! to whole huge pages.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;

use super::env::Env;
use crate::device::{PAGE_BYTES, Region};

pub(super) struct Arena {
    start: NonNull<u8>,
    bytes: usize,
    /// The offsets that regions hold, in order.
    lent: Mutex<Vec<Range<usize>>>,
}

// SAFETY: an arena is plain memory, reached only through regions that never overlap.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

impl Arena {
    /// It is on `node` if that has the pages.
    pub fn new(_: Env, bytes: usize, node: Option<usize>) -> io::Result<Arc<Self>> {
        let bytes = whole_pages(bytes);
        // SAFETY: the environment runs.
        let start =
            unsafe { spdk_sys::windrow_dma_allocate(bytes, node.map_or(-1, |node| node as i32)) };
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Arc::new(Self { start, bytes, lent: Mutex::default() }))
    }

    /// Zeroed memory from the first gap that is large enough.
    pub fn take(self: &Arc<Self>, bytes: usize) -> io::Result<Region> {
        let span = whole_pages(bytes);
        let mut lent = self.lent.lock();
        let gap_starts = std::iter::once(0).chain(lent.iter().map(|range| range.end));
        let gap_ends = lent.iter().map(|range| range.start).chain([self.bytes]);
        let (index, (offset, _)) = gap_starts
            .zip(gap_ends)
            .enumerate()
            .find(|(_, (start, end))| end - start >= span)
            .ok_or(io::ErrorKind::OutOfMemory)?;
        lent.insert(index, offset..offset + span);
        let loan = Box::new(Loan { arena: Arc::clone(self), offset });
        // SAFETY: the span is whole pages inside the arena. `lent` gives it to this region alone
        // until the loan, which keeps the arena, is dropped.
        unsafe {
            let start = self.start.add(offset);
            start.write_bytes(0, bytes);
            Ok(Region::new(start, bytes, loan))
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: the memory came from `windrow_dma_allocate`, and every loan has ended.
        unsafe { spdk_sys::windrow_dma_free(self.start.as_ptr().cast()) }
    }
}

struct Loan {
    arena: Arc<Arena>,
    offset: usize,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.arena.lent.lock().retain(|range| range.start != self.offset);
    }
}

fn whole_pages(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of(PAGE_BYTES)
}
