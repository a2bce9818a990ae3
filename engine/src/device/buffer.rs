//! Pools of memory that a device can reach directly.

#![allow(unsafe_code)]

use std::io;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use crossbeam_utils::CachePadded;

use crate::base::memory::{Array, Pages};

pub(crate) const PAGE_BYTES: usize = 4096;
/// A buffer's pages lie within one word of its pool's bitmap.
pub(crate) const BUFFER_BYTES_MAX: usize = 64 * PAGE_BYTES;

/// A stretch of memory, and whatever frees it.
pub(crate) struct Region {
    start: NonNull<u8>,
    bytes: usize,
    _owner: Box<dyn Send + Sync>,
}

// SAFETY: a region is plain memory, reached only through buffers that never overlap.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// # Safety
    /// `start` must be page-aligned and point to `bytes` of initialised memory, which nothing else
    /// uses and which stays valid until `owner` is dropped.
    pub unsafe fn new(start: NonNull<u8>, bytes: usize, owner: Box<dyn Send + Sync>) -> Self {
        Self { start, bytes, _owner: owner }
    }

    /// Ordinary memory, which is all that the kernel's back ends need. On a huge page a buffer is
    /// one piece to the device, and not one for each 4 KiB.
    pub fn anonymous(bytes: usize) -> io::Result<Self> {
        let array = Array::<AtomicU8>::zeroed(bytes, Pages::Huge)?;
        // SAFETY: a new array is aligned, zeroed and unshared, and it is its own owner.
        Ok(unsafe { Self::new(array.start(), bytes, Box::new(array)) })
    }
}

/// Hands out runs of pages from a region, to any thread.
#[repr(align(128))]
pub(crate) struct Pool {
    region: Region,
    /// A set bit is a free page. No two cores' pools may share a cache line.
    free: Box<[CachePadded<AtomicU64>]>,
}

impl Pool {
    /// The region's size must be a multiple of [`BUFFER_BYTES_MAX`].
    pub fn new(region: Region) -> Arc<Self> {
        assert!(region.bytes.is_multiple_of(BUFFER_BYTES_MAX));
        let free =
            (0..region.bytes / BUFFER_BYTES_MAX).map(|_| AtomicU64::new(u64::MAX).into()).collect();
        Arc::new(Self { region, free })
    }

    /// A buffer of `bytes` that holds whatever its pages last held, or none if the pool has no
    /// such run free. The lowest run is taken, which keeps the pages in use few and warm.
    pub fn take(self: &Arc<Self>, bytes: usize) -> Option<Buffer> {
        assert!((1..=BUFFER_BYTES_MAX).contains(&bytes));
        let pages = bytes.div_ceil(PAGE_BYTES);
        self.free.iter().enumerate().find_map(|(index, word)| {
            let mut first = 0;
            word.fetch_update(Ordering::Acquire, Ordering::Relaxed, |free| {
                first = first_run(free, pages)?;
                Some(free & !run_mask(first, pages))
            })
            .ok()?;
            let first_page = (index * 64 + first) as u32;
            Some(Buffer { pool: Arc::clone(self), first_page, bytes: bytes as u32 })
        })
    }

    /// The pool's memory, for a back end to register.
    pub fn span(&self) -> (*mut u8, usize) {
        (self.region.start.as_ptr(), self.region.bytes)
    }

    fn release(&self, first_page: usize, pages: usize) {
        self.free[first_page / 64].fetch_or(run_mask(first_page % 64, pages), Ordering::Release);
    }
}

/// Where the lowest run of `len` set bits starts.
fn first_run(mut bits: u64, len: usize) -> Option<usize> {
    let mut proven = 1;
    while proven < len && bits != 0 {
        let step = proven.min(len - proven);
        bits &= bits >> step;
        proven += step;
    }
    (bits != 0).then(|| bits.trailing_zeros() as usize)
}

fn run_mask(first: usize, len: usize) -> u64 {
    (u64::MAX >> (64 - len)) << first
}

/// Page-aligned bytes that go back to their pool when dropped.
pub(crate) struct Buffer {
    pool: Arc<Pool>,
    first_page: u32,
    bytes: u32,
}

impl Buffer {
    /// Keeps the first `bytes`, and frees the pages after them.
    pub fn truncate(&mut self, bytes: usize) {
        assert!((1..=self.len()).contains(&bytes));
        let (had, kept) = (self.len().div_ceil(PAGE_BYTES), bytes.div_ceil(PAGE_BYTES));
        if kept < had {
            self.pool.release(self.first_page as usize + kept, had - kept);
        }
        self.bytes = bytes as u32;
    }

    pub fn is_from(&self, pool: &Arc<Pool>) -> bool {
        Arc::ptr_eq(&self.pool, pool)
    }

    fn start(&self) -> *mut u8 {
        self.pool.region.start.as_ptr().wrapping_add(self.first_page as usize * PAGE_BYTES)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the pages lie in the pool's region, which the `Arc` keeps, and the bitmap gave
        // them to this buffer alone.
        unsafe { std::slice::from_raw_parts(self.start(), self.bytes as usize) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` shuts out every other borrow.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.bytes as usize) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool.release(self.first_page as usize, (self.bytes as usize).div_ceil(PAGE_BYTES));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_never_overlap_and_all_pages_come_back() {
        let pool = Pool::new(Region::anonymous(3 * BUFFER_BYTES_MAX).unwrap());
        let mut random = fastrand::Rng::with_seed(1);
        let mut held: Vec<(Buffer, u8)> = Vec::new();
        for _ in 0..3000 {
            if let Some(mut buffer) = pool.take(random.usize(1..=BUFFER_BYTES_MAX / 3)) {
                let mark = random.u8(..);
                buffer.fill(mark);
                buffer.truncate(random.usize(1..=buffer.len()));
                held.push((buffer, mark));
            } else {
                let (buffer, mark) = held.swap_remove(random.usize(..held.len()));
                assert!(buffer.iter().all(|&byte| byte == mark));
            }
        }
        drop(held);
        let whole: Vec<_> = std::iter::from_fn(|| pool.take(BUFFER_BYTES_MAX)).collect();
        assert_eq!(whole.len(), 3);
    }
}
