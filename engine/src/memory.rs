//! Memory that comes straight from the kernel, so that it is aligned, zeroed, resident only once
//! touched, and given back whole.

#![allow(unsafe_code)]

use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// An anonymous, page-aligned mapping.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    mapped_bytes: usize,
}

// SAFETY: a mapping is plain memory that belongs to no thread, and it hands out only a raw pointer.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps at least `bytes` on ordinary pages.
    pub fn new(bytes: usize) -> io::Result<Self> {
        Self::with_flags(bytes.max(1), MapFlags::empty())
    }

    /// Maps at least `bytes` on reserved huge pages, or else asks for transparent ones.
    fn huge(bytes: usize) -> io::Result<Self> {
        if bytes < HUGE_PAGE_BYTES {
            return Self::new(bytes);
        }
        // Reserved pages come whole, and rounding a small mapping up would waste too much.
        let flags = MapFlags::HUGETLB | MapFlags::HUGE_2MB;
        if bytes >= 16 * HUGE_PAGE_BYTES
            && let Ok(mapping) = Self::with_flags(bytes.next_multiple_of(HUGE_PAGE_BYTES), flags)
        {
            return Ok(mapping);
        }
        let mapping = Self::new(bytes)?;
        // SAFETY: the range is the mapping's own, and this advice changes no contents. A kernel
        // without transparent huge pages refuses it, which costs only speed.
        let _ = unsafe { madvise(mapping.start.as_ptr().cast(), bytes, Advice::LinuxHugepage) };
        Ok(mapping)
    }

    fn with_flags(bytes: usize, flags: MapFlags) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing that exists is replaced.
        let start =
            unsafe { mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE | flags)? };
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { start, mapped_bytes: bytes })
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range was mapped by `with_flags`, and its borrowers are gone.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.mapped_bytes) };
    }
}

/// A large array of atomic words that starts as zeros, on huge pages where there are any.
pub(crate) struct Words {
    mapping: Mapping,
    len: usize,
}

impl Words {
    pub fn zeroed(len: usize) -> io::Result<Self> {
        Ok(Self { mapping: Mapping::huge(len * size_of::<u64>())?, len })
    }

    /// Sets every word to zero. Giving the pages back is much quicker than writing to them.
    pub fn clear(&self) {
        let (start, bytes) = (self.mapping.start.as_ptr().cast(), self.mapping.mapped_bytes);
        // SAFETY: the range is the mapping's own. It is reached only as atomics, and to those this
        // is no different from another thread storing zeros.
        if unsafe { madvise(start, bytes, Advice::LinuxDontNeed) }.is_err() {
            self.iter().for_each(|word| word.store(0, Ordering::Release));
        }
    }
}

impl std::ops::Deref for Words {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, holds `len` words, and zero is a valid `AtomicU64`.
        unsafe { std::slice::from_raw_parts(self.mapping.start.as_ptr().cast(), self.len) }
    }
}

/// Starts to bring `word`'s cache line in.
#[inline]
pub(crate) fn prefetch(word: &AtomicU64) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no effect on the program's state, and every x86-64 has SSE.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(word.as_ptr().cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = word;
}
